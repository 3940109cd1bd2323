"""Finds the chat template in the text that a user has given as one."""

import json
import re

from callboard.protocols.errors import ModelError

_WEB_PAGE = re.compile(r"\s*(<!--.*?-->\s*)?<(!doctype html|html)", re.IGNORECASE | re.DOTALL)


def template_in(text: str) -> str:
    """Jinja source is returned as it is. A repository keeps it in `chat_template.json` or `tokenizer_config.json`."""
    text = text.removeprefix("\ufeff")
    if _WEB_PAGE.match(text):
        raise ModelError(
            "The chat template is a web page. Save the raw file, and not the page that shows it."
        )
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if isinstance(found, dict):
        found = found.get("chat_template")
    if isinstance(found, list):
        # A repository with several templates names them.
        named = (each for each in found if isinstance(each, dict) and each.get("name") == "default")
        found = next(named, {}).get("template")
    if not isinstance(found, str):
        raise ModelError(
            'The chat template is JSON, and has no "chat_template" in it, or none named "default".'
        )
    return found
