"""`callboard chat`. The terminal has the main thread, with its line editing and Ctrl-C, and the loop has another."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from importlib import import_module
from io import TextIOWrapper
from typing import Any

import click
from anyio.from_thread import BlockingPortal, start_blocking_portal
from click.core import ParameterSource

from callboard.client import Client
from callboard.local import Engine
from callboard.protocols import Chat, Delta, Done, Failed, Finished, Progress
from callboard.protocols.channel import Channel
from callboard.protocols.errors import CallboardError, ContextOverflowError, error_from

from .engine_options import ENGINE_FLAGS, EngineCommand, engine_options
from .logs import LoadingProgress, configure_logging

_HELP = "Ctrl-C stops an answer, /new forgets the conversation, Ctrl-D or /exit leaves, and a final \\ adds a line."
# A model must not be able to send commands to the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CLEAR_LINE = "\r\x1b[K"


@click.command(cls=EngineCommand)
@engine_options
@click.option("--connect", metavar="ADDRESS", help="Talk to a running server, such as http://127.0.0.1:8080.")
@click.option("--api-key", envvar="CALLBOARD_API_KEY", show_envvar=True, help="The server's key.")
@click.option("--system", metavar="TEXT", help="The system prompt.")
@click.option("--temperature", type=click.FloatRange(min=0), help="By default the model's.")
@click.option("--max-tokens", type=click.IntRange(min=1), help="The longest answer.")
def chat(
    engine_arguments: list[dict[str, Any]],
    connect: str | None,
    api_key: str | None,
    system: str | None,
    **options: Any,
) -> None:
    """Chat in the terminal. Ctrl-C stops the answer and keeps the conversation."""
    configure_logging("warning")
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        with ExitStack() as opened:
            with LoadingProgress() as progress:
                engine = _engine(engine_arguments[-1], connect, api_key, progress)
                portal = opened.enter_context(start_blocking_portal())
                opened.enter_context(portal.wrap_async_context_manager(engine))
            if "generate" not in engine.model.tasks:
                raise click.ClickException(f"{engine.model.name} cannot generate text")
            _Conversation(portal, engine, system, options).run()
    except CallboardError as error:
        raise click.ClickException(_printable(str(error))) from None


def _engine(
    arguments: dict[str, Any], address: str | None, api_key: str | None, progress: LoadingProgress
) -> Engine | Client:
    source_of = click.get_current_context().get_parameter_source
    if address and any(source_of(name) is ParameterSource.COMMANDLINE for name in ENGINE_FLAGS):
        raise click.UsageError("with --connect, the server has chosen the model and its settings")
    try:
        return Client(address, api_key=api_key) if address else Engine(**arguments, on_progress=progress)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


class _Conversation:
    def __init__(
        self, portal: BlockingPortal, engine: Engine | Client, system: str | None, options: dict[str, Any]
    ) -> None:
        self._portal = portal
        self._engine = engine
        self._options = options
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []
        self._interactive = sys.stdin.isatty() and sys.stdout.isatty()

    def run(self) -> None:
        if self._interactive:
            with suppress(ImportError):
                import_module("readline")
            _remark(f"{self._engine.model.name}\n{_HELP}")
        while True:
            try:
                if not self._handle_line(self._read()):
                    return
            except KeyboardInterrupt:
                if not self._interactive:
                    raise
                _remark("\nCtrl-D leaves.")
            except CallboardError as error:
                if not self._interactive:
                    raise
                advice = " /new starts again." if isinstance(error, ContextOverflowError) else ""
                click.secho(f"{_CLEAR_LINE}{_printable(str(error))}{advice}", fg="red", err=True)

    def _read(self) -> str:
        try:
            lines = [input("\n> " if self._interactive else "")]
            while lines[-1].endswith("\\"):
                lines[-1:] = [lines[-1][:-1], input("  " if self._interactive else "")]
        except EOFError:
            click.echo(nl=self._interactive)
            return "/exit"
        return "\n".join(lines).strip()

    def _handle_line(self, line: str) -> bool:
        if line == "/new":
            self._turns = []
            _remark("The conversation is forgotten.")
        elif line == "/help":
            _remark(_HELP)
        elif line and line != "/exit":
            self._ask({"role": "user", "content": line})
        return line != "/exit"

    def _ask(self, question: dict[str, str]) -> None:
        messages = [*self._system, *self._turns, question]
        request = Chat(id="answer", messages=messages, progress=self._interactive, **self._options)
        pieces: list[str] = []
        try:
            with ExitStack() as opened:
                self._show(self._events(request, opened), pieces)
        except KeyboardInterrupt:
            if not self._interactive:
                raise
            _remark("\nStopped.")
        self._turns += [question, {"role": "assistant", "content": "".join(pieces)}]

    def _events(self, request: Chat, opened: ExitStack) -> Iterator[object]:
        """Each answer has a channel of its own, because closing one cancels its request without any waiting."""
        connect: Callable[[], Channel] = self._engine.connect
        channel = self._portal.call(connect)
        opened.callback(self._portal.call, channel.close)
        self._portal.call(channel.send, request)
        while not isinstance(event := self._portal.call(channel.receive), Done):
            if isinstance(event, Failed):
                raise error_from(event)
            yield event

    def _show(self, events: Iterator[object], pieces: list[str]) -> None:
        erase = ""
        for event in events:
            if isinstance(event, Progress) and not pieces:
                erase = _CLEAR_LINE
                click.secho(f"{erase}Reading {event.processed} of {event.total} tokens", dim=True, nl=False)
            elif isinstance(event, Delta):
                pieces.append(event.text)
                thought = click.style(_printable(event.reasoning), dim=True) if event.reasoning else ""
                click.echo(erase + (thought if self._interactive else "") + _printable(event.text), nl=False)
                erase = ""
            elif isinstance(event, Finished):
                click.echo()
                if self._interactive:
                    _remark(_figures(event))


def _figures(end: Finished) -> str:
    tokens, seconds = end.usage.completion_tokens, end.usage.generation_seconds
    speed = f", {(tokens - 1) / seconds:.1f} tokens/s" if tokens > 1 and seconds else ""
    return f"{tokens} tokens{speed}{', cut off at the limit' if end.finish_reason == 'length' else ''}"


def _remark(text: str) -> None:
    click.secho(_printable(text), dim=True, err=True)


def _printable(text: str) -> str:
    return _CONTROL.sub("", text)
