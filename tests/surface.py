"""The public surface, as one line for each promise. `python -m tests.surface` records new lines."""

import inspect
import typing
from pathlib import Path

import click
import msgspec
from prometheus_client.parser import text_string_to_metric_families

import callboard
import callboard.protocols
import callboard.testing
from callboard.actors.ingress.http import api
from callboard.actors.metrics import Metrics
from callboard.cli import main
from callboard.client.remote import RemoteChannel
from callboard.protocols import CacheStatus, Status

RECORD = Path(__file__).with_name("surface.txt")
PROTOCOL_METHODS = ("__init__", "__aenter__", "__aiter__")


def signature_lines(name, function):
    yield name + (" async" if inspect.iscoroutinefunction(function) else "")
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            options = typing.get_args(parameter.annotation)[0]
            yield from (f"{name}({key}=)" for key in (typing.get_origin(options) or options).__annotations__)
        elif parameter.name != "self":
            place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{position}: "
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name}({place}{parameter.name}{default})"


def field_lines(name, struct):
    if tag := struct.__struct_config__.tag:
        yield f"{name} has the type {tag!r}"
    for field in msgspec.structs.fields(struct):
        yield f"{name}.{field.name}" + (" required" if field.required else "")
        if not field.required:
            default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
            # A nested struct's own fields have their own lines, and may grow.
            shown = f"{type(default).__name__}()" if isinstance(default, msgspec.Struct) else repr(default)
            yield f"{name}.{field.name} defaults to {shown}"
        if typing.get_origin(field.type) is typing.Literal:
            yield from (f"{name}.{field.name} may be {value!r}" for value in typing.get_args(field.type))


def class_lines(name, kind):
    if issubclass(kind, msgspec.Struct):
        yield from field_lines(name, kind)
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-3])
        error = kind("message")
        for attribute in set(dir(error)) - set(dir(Exception("message"))):
            if not attribute.startswith("_"):
                yield f"{name}().{attribute}"
        yield f"{name}().code is {error.code!r}"
    for member, value in inspect.getmembers(kind):
        # Users get channels and streams from an engine, and never construct them.
        if member == "__init__" and kind in (callboard.Channel, callboard.Stream, RemoteChannel):
            continue
        if member in PROTOCOL_METHODS or not member.startswith("_"):
            if inspect.isfunction(value):
                yield from signature_lines(f"{name}.{member}", value)
            elif isinstance(value, property):
                yield f"{name}.{member}"


def metric_lines():
    status = Status(phase="idle", slots=[], queue=0, paused=0, cache=CacheStatus(cells=1))
    for family in text_string_to_metric_families(Metrics(lambda: status, lambda: 0).render().decode()):
        if not family.name.endswith("_created"):
            yield f"metric {family.name} is a {family.type}"


def lines():
    for module in (callboard, callboard.protocols, callboard.testing):
        for export in module.__all__:
            name, value = f"{module.__name__}.{export}", getattr(module, export)
            yield name
            if inspect.isclass(value):
                yield from class_lines(name, value)
            elif inspect.isfunction(value):
                yield from signature_lines(name, value)
    yield from class_lines("callboard.Client.connect()", RemoteChannel)
    yield from metric_lines()
    context = click.Context(main)
    for command in main.list_commands(context):
        yield f"command {command}"
        for option in main.get_command(context, command).params:
            yield from (f"command {command} {flag}" for flag in option.opts + option.secondary_opts)
    for route in callboard.create_app(callboard.Engine()).routes:
        if isinstance(route, api._Api):
            yield from (f"route POST /{path}" for path in api._POSTS)
            yield from (f"route GET /{path}" for path in route._gets)
        else:
            yield f"route {route.path}"


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | set(lines()))))
