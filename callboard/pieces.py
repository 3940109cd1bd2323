"""Any number of inputs to embed or rerank, sent as requests that each fit the engine's limits."""

import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.limits import Limits
from callboard.protocols.replies import Choice

from .bulk import Results, Share, Window

# One runs while the next waits.
_AT_ONCE = 2
# Enough to fill every slot, and few enough that the vectors in flight take little memory.
_MOST_INPUTS = 256
# The most that a character or a token id takes in JSON, rounded up.
_BYTES_EACH = 8
_INDEX = re.compile(r"^input (\d+): ")
_PLACE = re.compile(r" - at `\$\.(?:inputs|documents)\[(\d+)\].*`$")


async def send_all(
    send: Callable[[list[Any], Mapping[str, Any]], Awaitable[list[Choice]]],
    inputs: list[Any],
    options: Mapping[str, Any],
    share: Share,
    limits: Limits,
) -> list[Choice]:
    began, timeout = time.monotonic(), options.get("timeout")

    async def send_piece(span: slice) -> list[Choice]:
        given = options
        if span.start and isinstance(timeout, int | float):
            # The timeout is the whole call's. A piece that starts too late still gets the engine's own error.
            given = {**options, "timeout": max(1e-6, began + timeout - time.monotonic())}
        try:
            return await send(without_arrays(inputs[span]), given)
        except InvalidRequestError as error:
            if found := _INDEX.match(str(error)):
                error.args = (f"input {span.start + int(found[1])}: {str(error)[found.end() :]}",)
            elif found := _PLACE.search(str(error)):
                error.args = (f"input {span.start + int(found[1])}: {str(error)[: found.start()]}",)
            elif span.stop - span.start == 1 < len(inputs):
                error.args = (f"input {span.start}: {error}",)
            elif span.start:
                error.args = (f"counting from input {span.start}: {error}",)
            raise

    most_inputs = max(1, min(_MOST_INPUTS, limits.max_prompts, share.prompts // _AT_ONCE))
    spans = _spans(inputs, most_inputs, limits.max_body_bytes // _BYTES_EACH)
    async with Results(send_piece, spans, Window(_AT_ONCE, True, False), share) as results:
        return [choice async for choices in results for choice in choices]


def listed(inputs: Iterable[Any], name: str) -> list[Any]:
    refuse_table(inputs, name)
    if isinstance(inputs, Mapping):
        raise InvalidRequestError(
            f"`{name}` is a mapping, which would give only its keys. Pass a list of texts."
        )
    return list(inputs)


def refuse_table(items: object, name: str) -> None:
    """Iterating over a table of pandas, Polars or Arrow gives its columns or their names, and not its rows."""
    if hasattr(type(items), "columns") and hasattr(type(items), "shape"):
        raise InvalidRequestError(
            f'`{name}` is a {type(items).__name__}. Pass one column, as in table["text"], or a list of its rows.'
        )


def without_arrays(value: Any, depth: int = 2) -> Any:
    """NumPy's arrays and scalars become lists, strings and numbers, as far down as inputs have them."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if depth and isinstance(value, list | tuple) and not set(map(type, value)) <= {str, int}:
        return [without_arrays(item, depth - 1) for item in value]
    return value


def _spans(inputs: list[Any], most_inputs: int, most_size: int) -> Iterator[slice]:
    start = size = 0
    for index, item in enumerate(inputs):
        length = 1 + (len(item) if isinstance(item, Sized) else 0)
        if index - start == most_inputs or (index > start and size + length > most_size):
            yield slice(start, index)
            start, size = index, 0
        size += length
    yield slice(start, len(inputs))
