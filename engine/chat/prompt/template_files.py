"""Finds the chat template in the text that a user has given as one."""

import json
import re

from callboard.protocols.errors import ModelError

_DOCUMENT = re.compile(
    r"\s*(?:<!--.*?-->\s*)?(?:<!doctype html|<html|<\?xml|\{\\rtf|```)", re.IGNORECASE | re.DOTALL
)
_JSON_KEY = re.compile(r"""["']chat_template["']\s*:""")


def template_in(text: str) -> str:
    """Jinja source is returned as it is. A repository keeps it in `chat_template.json` or `tokenizer_config.json`."""
    text = text.removeprefix("\ufeff")
    if _DOCUMENT.match(text):
        raise ModelError(
            "The chat template is inside a web page, a document or a code fence. Save the raw text alone."
        )
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        if _JSON_KEY.search(text):
            raise ModelError(f"The chat template is in JSON that cannot be read: {error}") from None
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
