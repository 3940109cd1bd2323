"""The Jinja environment that chat templates are written for: that of transformers."""

import json
import threading
import time
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, Undefined, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from ...preparation import checkpoint

# Some published templates take quadratic time in the number of messages.
MAX_CPU_SECONDS = 5.0
_CLOCK_INTERVAL = 0.005


class TooSlowError(TemplateError):
    pass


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


def _added(left: Any, right: Any) -> Any:
    """Templates add a default or an enum's value to a string, as if every such value were one."""
    if isinstance(left, str) == isinstance(right, str) or Undefined in (type(left), type(right)):
        return left + right
    return "".join(each if isinstance(each, str) else _to_json(each) for each in (left, right))


class Sandbox(SandboxedEnvironment):
    """A template may change its lists, as Kimi's does, so give it a copy of the data."""

    intercepted_binops = frozenset("+")

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self._rendering = threading.local()
        self.binop_table["+"] = _added
        self.filters["tojson"] = _to_json
        # Asking for the context keeps the compiler from working it out in advance.
        self.filters["timed"] = pass_context(lambda _, value: self._timed(value))
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    def load(self, source: str) -> Template:
        """Compiles the template, with a look at the clock in each round of each loop."""
        self.start_clock()
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.test = loop.test and nodes.Filter(loop.test, "timed", [], [], None, None)
            loop.body.insert(0, nodes.ExprStmt(nodes.Filter(nodes.Const(0), "timed", [], [], None, None)))
        tree.set_lineno(1).set_environment(self)
        return self.from_string(tree)

    def start_clock(self) -> None:
        """Bounds the processor time of the rendering that this thread is about to do."""
        self._rendering.deadline = time.thread_time() + MAX_CPU_SECONDS
        self._rendering.next_look = 0.0

    def _timed(self, value: Any) -> Any:
        # The thread's clock costs a system call, and the wall's does not.
        if (now := time.monotonic()) >= self._rendering.next_look:
            self._rendering.next_look = now + _CLOCK_INTERVAL
            checkpoint()
            if time.thread_time() > self._rendering.deadline:
                raise TooSlowError(f"it ran for over {MAX_CPU_SECONDS:g} seconds on this conversation")
        return value

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        return super().call(context, self._timed(function), *arguments, **options)

    # `map`, `select` and their kin loop by themselves, through these three.
    def call_filter(self, *arguments: Any, **options: Any) -> Any:
        return self._timed(super().call_filter(*arguments, **options))

    def call_test(self, *arguments: Any, **options: Any) -> Any:
        return self._timed(super().call_test(*arguments, **options))

    def getitem(self, obj: Any, argument: Any) -> Any:
        return self._timed(super().getitem(obj, argument))

    def getattr(self, obj: Any, attribute: str) -> Any:
        # A namespace holds only what the template put there. The full check would be most of a long loop's time.
        if type(obj) is Namespace and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)
