"""The flags that set up an engine, for every command that loads a model."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from callboard.engine.settings import DEFAULT_MODEL, DEFAULT_STEP_BUDGET, MAX_SLOTS, CacheType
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
_OF_ONE_MODEL = ("chat_template", "draft_model", "projector", "adapters")
_OTHER_SPELLINGS = {"max_tokens": ("--n-predict", "--predict", "-n")}
_ORDER = "callboard.flag_order"

ENGINE_FLAGS = {
    "model": click.option(
        "model",
        "--model",
        "-m",
        default=[DEFAULT_MODEL],
        multiple=True,
        metavar="MODEL",
        help="A GGUF file, a safetensors folder, or a Hugging Face repo as org/repo[:quant].",
    ),
    "slots": click.option(
        "slots",
        "--slots",
        "--parallel",
        "-np",
        type=click.IntRange(1, MAX_SLOTS),
        help="Choices that run at once. By default 8, or 128 inputs for a model that embeds or reranks.",
    ),
    "ctx_size": click.option(
        "ctx_size",
        "--ctx-size",
        "-c",
        type=click.IntRange(min=0),
        callback=lambda _context, _option, size: size or None,
        help="Tokens in the pool that all slots share. By default, or with 0, sized to the model and to memory.",
    ),
    "threads": click.option(
        "threads", "--threads", "-t", type=_POSITIVE, help="Compute threads. By default the usable cores."
    ),
    "gpu_layers": click.option(
        "gpu_layers",
        "--gpu-layers",
        "--n-gpu-layers",
        "-ngl",
        type=click.IntRange(min=-1),
        help="Layers to offload, if the build has a GPU backend. By default all.",
    ),
    "cache_type": click.option(
        "cache_type",
        "--cache-type",
        type=click.Choice(get_args(CacheType)),
        default="f16",
        help="The number format of the pool.",
    ),
    "cache_ram": click.option(
        "cache_ram",
        "--cache-ram",
        "-cram",
        type=click.IntRange(min=0),
        help="MiB of host memory for evicted sequences. By default an eighth of what is free, up to 2048.",
    ),
    "cache_dir": click.option(
        "cache_dir",
        "--cache-dir",
        # As a `Path`, the empty value of an unset variable would be the current folder.
        type=click.Path(file_okay=False),
        help="A folder in which computed prompts outlive the process. Its files reveal the prompts.",
    ),
    "cache_disk": click.option(
        "cache_disk", "--cache-disk", type=_POSITIVE, help="MiB that --cache-dir may hold."
    ),
    "flash_attention": click.option(
        "flash_attention",
        "--flash-attn",
        "--flash-attention",
        "-fa",
        type=click.Choice(["on", "off", "auto"]),
        is_flag=False,
        flag_value="on",
        callback=lambda _context, _option, value: {"on": True, "off": False}.get(value),
        help="Whether to use flash attention. By default wherever the backend has it.",
    ),
    "repack": click.option(
        "repack",
        "--repack/--no-repack",
        " /-nr",
        default=None,
        help="Whether to copy quantised weights into a layout that suits small batches on a CPU.",
    ),
    "mmap": click.option(
        "mmap",
        "--mmap/--no-mmap",
        default=None,
        help="Whether to map the model's file. By default only where overwriting the file can do no harm.",
    ),
    "step_budget": click.option(
        "step_budget",
        "--step-budget",
        type=_SECONDS,
        default=DEFAULT_STEP_BUDGET,
        help="Seconds that a step may spend on prompts while streams wait.",
    ),
    "chat_template": click.option(
        "chat_template",
        "--chat-template-file",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        multiple=True,
        callback=lambda _context, _option, paths: list(map(_read_template, paths)),
        help="A Jinja template, or a repository's JSON file with one, to use in place of the model's own.",
    ),
    "chat_template_kwargs": click.option(
        "chat_template_kwargs",
        "--chat-template-kwargs",
        default="{}",
        metavar="JSON",
        callback=lambda _context, _option, text: _read_variables(text),
        help='Variables for the template, such as {"enable_thinking": false}. Those of a request win.',
    ),
    "speculation": click.option(
        "speculation",
        "--no-speculation",
        is_flag=True,
        callback=lambda _context, _option, off: not off,
        help="Never guess tokens ahead.",
    ),
    "draft_model": click.option(
        "draft_model",
        "--draft-model",
        "--model-draft",
        "-md",
        multiple=True,
        metavar="MODEL",
        help="A smaller model to guess with, in place of n-grams.",
    ),
    "projector": click.option(
        "projector",
        "--mmproj",
        "-mm",
        multiple=True,
        metavar="FILE",
        help="The GGUF file that lets the model see pictures. By default the one that comes with the model.",
    ),
    "adapters": click.option(
        "adapters",
        "--adapter",
        multiple=True,
        metavar="NAME=SOURCE",
        help="A LoRA adapter, as a file or a repo, that requests choose by its name. May be repeated.",
    ),
}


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
    by_source: dict[str, dict[str, Any]] = {source: {"adapters": []} for source in model}
    sources, own = iter(model), by_source[model[0]]
    for name in click.get_current_context().meta[_ORDER]:
        if name == "model":
            own = by_source[next(sources)]
        elif name == "adapters":
            own[name].append(next(given[name]))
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
        options[field.name] = click.option(
            field.name,
            f"--{field.name.replace('_', '-')}",
            *_OTHER_SPELLINGS.get(field.name, ()),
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


def _read_variables(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise click.BadParameter(f"it must be a JSON object: {error}") from None


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise click.BadParameter(f"{path} cannot be read as text: {error}") from None
