"""A snapshot of what is public: exports with their parameters and fields, flags, routes and metrics.

`python -m tests.surface` writes it anew, unless that would drop a name which the changelog's newest section lacks.
A line is `owners member(parts) remark`. A member that several classes inherit has one line, which names them all.
"""

import inspect
import re
import sys
import typing
from collections import defaultdict
from pathlib import Path

import click
import msgspec

import callboard
import callboard.protocols
import callboard.testing
from callboard.actors.ingress.http import api
from callboard.actors.metrics import Metrics
from callboard.cli import main
from callboard.protocols import CacheStatus, Status

SNAPSHOT = Path(__file__).with_name("surface.txt")
CHANGELOG = SNAPSHOT.parent.with_name("CHANGELOG.md")
SPECIAL_METHODS = ("__aenter__", "__aiter__", "__enter__", "__iter__")
NEVER_CONSTRUCTED = ("Channel", "Stream", "SyncChannel", "SyncStream", "SyncReply")


def with_default(name, default):
    # A nested struct has its own line.
    return f"{name}={type(default).__name__ + '()' if isinstance(default, msgspec.Struct) else repr(default)}"


def parameters(function, option_sets):
    """Adds to `option_sets` the typed dict that stands for the function's keywords."""
    parts, marked = [], False
    for each in inspect.signature([function, *typing.get_overloads(function)][-1]).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not marked:
            parts.append("*")
        marked |= each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL)
        if typing.get_origin(each.annotation) is typing.Unpack:
            (options,) = typing.get_args(each.annotation)
            option_sets.add(options := typing.get_origin(options) or options)
            parts.append(f"**{options.__name__}")
        elif each.default is ...:
            parts.append(f"{each.name}=...")
        elif each.default is not each.empty:
            parts.append(with_default(each.name, each.default))
        elif each.name != "self":
            parts.append(str(each.replace(annotation=each.empty)))
    return f"({', '.join(parts)})" + " async" * inspect.iscoroutinefunction(function)


def fields(struct):
    parts = [f"type: {tag!r}"] if (tag := struct.__struct_config__.tag) else []
    for field in msgspec.structs.fields(struct):
        name = field.name
        if typing.get_origin(field.type) is typing.Literal:
            name += ": " + " | ".join(map(repr, typing.get_args(field.type)))
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        parts.append(name if field.required else with_default(name, default))
    return f"({', '.join(parts)})"


def definition(name, value, option_sets):
    if inspect.isclass(value) and issubclass(value, msgspec.Struct):
        return fields(value)
    if inspect.isclass(value) and issubclass(value, Exception):
        error = value("message")
        attributes = [with_default("code", error.code), *sorted(vars(error).keys() - {"code"})]
        return f"({', '.join(attributes)}) extends {', '.join(base.__name__ for base in value.__bases__)}"
    if (inspect.isclass(value) or inspect.isfunction(value)) and name not in NEVER_CONSTRUCTED:
        return parameters(value, option_sets)
    return ""


def export_lines():
    owners, option_sets = defaultdict(list), set()
    for module in (callboard, callboard.protocols, callboard.testing):
        for export in module.__all__:
            value = getattr(module, export)
            yield f"{module.__name__} {export}{definition(export, value, option_sets)}"
            for name, member in inspect.getmembers(value) if inspect.isclass(value) else ():
                is_public = name in SPECIAL_METHODS or not name.startswith("_")
                if is_public and (inspect.isfunction(member) or isinstance(member, property)):
                    owners[name, member].append(export)
    for (name, member), classes in owners.items():
        yield f"{','.join(sorted(set(classes)))} {name}{definition(name, member, option_sets)}"
    for options in option_sets:
        yield f"options {options.__name__}({', '.join(sorted(options.__annotations__))})"


def command_lines():
    context = click.Context(main)
    for command in main.list_commands(context):
        options = main.get_command(context, command).params
        yield f"command {command}({', '.join(' '.join(each.opts + each.secondary_opts) for each in options)})"


def route_lines():
    for route in callboard.create_app(callboard.Engine()).routes:
        if isinstance(route, api._Api):
            yield from (f"route:POST /{path}" for path in (*api._POSTS, api._UPDATE))
            yield from (f"route:GET /{path}" for path in route._gets)
        else:
            yield f"route {route.path}"


def metric_lines():
    status = Status(phase="idle", slots=[], queue=0, paused=0, cache=CacheStatus(cells=1))
    for family in Metrics(lambda: status, lambda: 0).registry.collect():
        if not family.name.endswith("_created"):
            yield f"metric {family.name}{'_total' * (family.type == 'counter')} {family.type}"


def snapshot():
    lines = {*export_lines(), *command_lines(), *route_lines(), *metric_lines()}
    return "".join(f"{line}\n" for line in sorted(lines))


def names_in(text):
    """The names of the parts, by owner and member. Defaults are not names."""
    names = defaultdict(set)
    for owners, member, parts in re.findall(r"^(\S+) ([^\s(]+)(\(.*\))?", text, re.MULTILINE):
        for owner in owners.split(","):
            names[owner, member].update(re.findall(r"[\w-]+", re.sub(r"=[^,]*", "", parts)))
    return names


def unannounced_removals(old, new, changelog):
    """What `new` has dropped, unless the changelog's newest section has its name between backticks."""
    code = " ".join(re.findall(r"`([^`]+)`", changelog.split("\n## ")[1]))
    kept = names_in(new)
    for (owner, member), parts in names_in(old).items():
        if (owner, member) in kept:
            gone = {part: f"{owner} {member}({part})" for part in sorted(parts - kept[owner, member])}
        else:
            # A class that has gone takes its members with it.
            owner_has_gone = owner[0].isupper() and not any(owner == name for _, name in kept)
            gone = {} if owner_has_gone else {member: f"{owner} {member}"}
        for name, whole in gone.items():
            if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", code):
                yield whole


if __name__ == "__main__":
    new = snapshot()
    if removals := list(unannounced_removals(SNAPSHOT.read_text(), new, CHANGELOG.read_text("utf-8"))):
        sys.exit("\n  ".join(["Name these between backticks in CHANGELOG.md's newest section:", *removals]))
    SNAPSHOT.write_text(new)
