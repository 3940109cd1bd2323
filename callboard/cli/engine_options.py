"""The flags that set up an engine, for every command that loads a model."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import click
import docstring_parser
import msgspec

from callboard.engine.settings import DEFAULT_MODEL, RANGES, CacheType, EngineArguments, Pooling
from callboard.local import Engine
from callboard.protocols.limits import Limits

Command = Callable[..., Any]


class Seconds(click.FloatRange):
    """A range alone lets NaN through."""

    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(seconds := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return seconds


_POSITIVE = click.IntRange(min=1)
_SECONDS = Seconds(min=0, min_open=True)

# Each of these belongs to the model that it follows. The other flags apply to all models.
_OF_ONE_MODEL = (
    "chat_template",
    "draft_model",
    "projector",
    "no_projector",
    "adapters",
    "rpc",
    "pooling",
    "embedding_prompts",
)
_ORDER = "callboard.flag_order"
# Arguments that are Python objects, or that a command sets itself.
_WITHOUT_FLAG = ("policy", "hooks", "limits", "progress", "on_progress")
# A flag has its argument's name, unless it is listed here. Most of these names are llama-server's.
_SPELLINGS = {
    "model": "--model -m",
    "slots": "--slots --parallel -np",
    "ctx_size": "--ctx-size -c",
    "threads": "--threads -t",
    "gpu_layers": "--gpu-layers --n-gpu-layers -ngl",
    "cache_ram": "--cache-ram -cram",
    "chat_template": "--chat-template-file",
    "speculation": "--speculation/--no-speculation",
    "work_ahead": "--work-ahead/--no-work-ahead",
    "draft_model": "--draft-model --model-draft -md",
    "flash_attention": "--flash-attn --flash-attention -fa",
    "repack": "--repack/--no-repack /-nr",
    "mmap": "--mmap/--no-mmap",
    "projector": "--mmproj -mm",
    "no_projector": "--no-mmproj",
    "adapters": "--adapter",
    "idle_unload": "--idle-unload --sleep-idle-seconds",
    "max_tokens": "--max-tokens --n-predict --predict -n",
}
# How a flag is read, where its argument's range and default do not say.
_READINGS: dict[str, dict[str, Any]] = {
    "model": {"default": [DEFAULT_MODEL], "metavar": "MODEL"},
    "ctx_size": {"type": click.IntRange(min=0), "callback": lambda _context, _option, size: size or None},
    "cache_type": {"type": click.Choice(get_args(CacheType))},
    "step_budget": {"type": _SECONDS},
    "idle_unload": {"type": _SECONDS},
    # As a `Path`, the empty value of an unset variable would be the current folder.
    "cache_dir": {"type": click.Path(file_okay=False)},
    "flash_attention": {
        "type": click.Choice(["on", "off", "auto"]),
        "is_flag": False,
        "flag_value": "on",
        "callback": lambda _context, _option, value: {"on": True, "off": False}.get(value),
    },
    "chat_template": {
        "type": click.Path(exists=True, dir_okay=False, path_type=Path),
        "callback": lambda _context, _option, paths: list(map(_read_template, paths)),
    },
    "chat_template_kwargs": {
        "metavar": "JSON",
        "callback": lambda _context, _option, text: _read_object(text or "{}", dict[str, Any]),
    },
    "pooling": {"type": click.Choice(get_args(Pooling))},
    "embedding_prompts": {
        "metavar": "JSON",
        "callback": lambda _context, _option, texts: [_read_object(text, dict[str, str]) for text in texts],
    },
    "draft_model": {"metavar": "MODEL"},
    "projector": {"metavar": "FILE"},
    "adapters": {"metavar": "NAME=SOURCE"},
    "rpc": {"metavar": "HOST:PORT,..."},
}


def _flag(name: str, **reading: Any) -> Callable[[Command], Command]:
    spellings = _SPELLINGS.get(name, f"--{name.replace('_', '-')}").split()
    # To click, a leading space marks another name for the flag that turns an option off.
    return click.option(name, *[f" {each}" if each[0] == "/" else each for each in spellings], **reading)


def _engine_flags() -> Iterator[tuple[str, Callable[[Command], Command]]]:
    meanings = {each.arg_name: each.description for each in docstring_parser.parse(Engine.__doc__).params}
    for field in msgspec.structs.fields(EngineArguments):
        if (name := field.name) not in _WITHOUT_FLAG:
            reading = {
                "type": click.IntRange(*RANGES[name]) if name in RANGES else None,
                "default": field.default,
                "multiple": name == "model" or name in _OF_ONE_MODEL,
                "help": meanings.get(name),
            }
            yield name, _flag(name, **reading | _READINGS.get(name, {}))
    yield "no_projector", _flag("no_projector", is_flag=True, multiple=True, help="Serve only text.")


ENGINE_FLAGS = dict(_engine_flags())


class EngineCommand(click.Command):
    """Remembers the order of its flags, which click's values do not show."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        *_, order = self.make_parser(ctx).parse_args(list(args))
        ctx.meta[_ORDER] = [option.name for option in order]
        return super().parse_args(ctx, args)


def engine_options(command: Command) -> Command:
    """Adds the flags to an `EngineCommand`. It gets `engine_arguments`: for each model, a dict for `Engine`."""
    return _gathered(command, "engine_arguments", _for_each_model, ENGINE_FLAGS)


def _for_each_model(model: Sequence[str], **values: Any) -> list[dict[str, Any]]:
    given = {name: iter(values.pop(name)) for name in _OF_ONE_MODEL}
    by_source: dict[str, dict[str, Any]] = {source: {"adapters": [], "rpc": []} for source in model}
    sources, own = iter(model), by_source[model[0]]
    for name in click.get_current_context().meta[_ORDER]:
        if name == "model":
            own = by_source[next(sources)]
        elif name == "adapters":
            own[name].append(next(given[name]))
        elif name == "rpc":
            own[name] += filter(None, map(str.strip, next(given[name]).split(",")))
        elif name == "no_projector":
            own["projector"] = False
        elif name in given:
            own[name] = next(given[name])
    if values["cache_ram"]:
        values["cache_ram"] //= len(by_source)
    return [
        {**values, **own, "model": source, "adapters": _named_adapters(own["adapters"])}
        for source, own in by_source.items()
    ]


def limit_options(command: Command) -> Command:
    """Adds a flag for each field of `Limits`. The command gets them as `limits`."""
    options = {}
    for field in msgspec.structs.fields(Limits):
        kind, meta = get_args(field.type)
        options[field.name] = _flag(
            field.name,
            type=_SECONDS if kind is float else _POSITIVE if field.name.startswith("max_") else click.INT,
            default=field.default,
            help=meta.description,
        )
    return _gathered(command, "limits", Limits, options)


def _gathered(command: Command, name: str, build: Callable[..., object], options: dict[str, Any]) -> Command:
    @functools.wraps(command)
    def gather(*arguments: Any, **values: Any) -> Any:
        gathered = build(**{key: values.pop(key) for key in options})
        return command(*arguments, **values, **{name: gathered})

    return _decorated(gather, options.values())


def _decorated(command: Command, options: Iterable[Callable[[Command], Command]]) -> Command:
    for option in reversed(list(options)):
        command = option(command)
    return command


def _named_adapters(pairs: Iterable[str]) -> dict[str, str]:
    adapters = {}
    for pair in pairs:
        name, _, source = pair.partition("=")
        if not (name and source):
            raise click.BadParameter(
                f"{pair!r} is not NAME=SOURCE, such as sql=org/repo", param_hint="--adapter"
            )
        if name in adapters:
            raise click.BadParameter(f"two adapters are named {name!r}", param_hint="--adapter")
        adapters[name] = source
    return adapters


def _read_object(text: str, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise click.BadParameter(f"it must be a JSON object: {error}") from None


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise click.BadParameter(f"{path} cannot be read as text: {error}") from None
