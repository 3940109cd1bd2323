"""The Jinja environment that chat templates are written for: that of transformers."""

import json
import threading
import time
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, Undefined, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

# Some published templates take quadratic time in the number of messages.
MAX_CPU_SECONDS = 5.0


class _GenerationTag(Extension):
    """Marks the assistant's text for training, which changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _listed(value: object) -> object:
    if isinstance(value, Undefined):
        return None
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"{type(value).__name__} is not JSON")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_listed, **options)


class Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self._rendering = threading.local()
        self.filters["tojson"] = _to_json
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    def start_clock(self) -> None:
        """Bounds the processor time of the rendering that this thread is about to do."""
        self._rendering.deadline = time.thread_time() + MAX_CPU_SECONDS

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if time.thread_time() > self._rendering.deadline:
            raise TemplateError(f"it ran for over {MAX_CPU_SECONDS:g} seconds on this conversation")
        return super().call(context, function, *arguments, **options)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # A namespace holds only what the template put there. The full check would be most of a long loop's time.
        if type(obj) is Namespace and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)
