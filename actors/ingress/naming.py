"""The ways in which callers write a model's name."""

from msgspec.structs import replace

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.events import ModelInfo
from callboard.protocols.requests import Generation, Request


def is_name_of(given: str, name: str) -> bool:
    """Whether `given` is `name` in any case, with or without its organisation or folder, `.gguf` and `:quant`.

    A part that is given has to agree: another organisation, folder or quantisation means another model.
    """
    short, full = (_plain(each) for each in (given, name))
    if ":" not in short.rpartition("/")[2]:
        folder, slash, last = full.rpartition("/")
        full = folder + slash + last.partition(":")[0].removesuffix(".gguf")
    return f"/{full}".endswith(f"/{short}")


def unknown_name(given: str, names: list[str]) -> InvalidRequestError:
    listed = ", ".join(map(repr, dict.fromkeys(names)))
    return InvalidRequestError(
        f"is {given!r:.200}, and has to name one of: {listed}", "not_found", path="model"
    )


def with_named_adapter(request: Request, info: ModelInfo, source: str) -> Request:
    """Reads `model` for one engine. If the engine has adapters, it must name one of them or the model."""
    name = request.model
    if not (info.adapters and isinstance(request, Generation) and isinstance(name, str)) or name in (
        "",
        info.name,
    ):
        return request
    if name in info.adapters:
        return with_adapter(request, name)
    if request.adapter or is_name_of(name, info.name) or is_name_of(name, source):
        return request
    raise unknown_name(name, [info.name, *info.adapters])


def with_adapter(request: Request, named: str) -> Request:
    """For a request whose `model` names an adapter."""
    if (given := getattr(request, "adapter", None)) not in (None, named):
        raise InvalidRequestError(
            f"names the adapter {named!r}, but `adapter` is {given!r:.200}", path="model"
        )
    return replace(request, adapter=named)


def _plain(name: str) -> str:
    return name.casefold().replace("\\", "/").strip("/").removeprefix("./").removesuffix(".gguf")
