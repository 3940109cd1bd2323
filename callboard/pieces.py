"""Any number of inputs to embed or rerank, sent as requests that each fit the engine's limits."""

import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from callboard.protocols.errors import InvalidRequestError, about, error_from, failure_from, renamed
from callboard.protocols.limits import Limits
from callboard.protocols.replies import Choice

from .bulk import QueueQuota, Results, Window

# One runs while the next waits.
_AT_ONCE = 2
# Enough to fill every slot, and few enough that the vectors in flight take little memory.
_MOST_INPUTS = 256
# The most that a character or a token id takes in JSON, rounded up.
_BYTES_EACH = 8


async def send_all(
    send: Callable[[list[Any], Mapping[str, Any]], Awaitable[list[Choice]]],
    field: str,
    inputs: list[Any],
    options: Mapping[str, Any],
    quota: QueueQuota,
    limits: Limits,
) -> list[Choice]:
    began, timeout = time.monotonic(), options.get("timeout")

    async def send_piece(span: slice) -> list[Choice]:
        given = options
        if span.start and isinstance(timeout, int | float):
            # The timeout is the whole call's. A piece that starts too late still gets the engine's own error.
            given = {**options, "timeout": max(1e-6, began + timeout - time.monotonic())}
        try:
            return await send(inputs[span], given)
        except InvalidRequestError as error:
            places = [f"{field}[{index}]" for index in range(span.start, span.stop)]
            if not error.path and len(places) == 1 < len(inputs):
                raise about(places[0], error) from None
            names = {f"{field}[{index}]": place for index, place in enumerate(places)}
            raise error_from(renamed(failure_from(error, None), names)) from None

    most_inputs = max(1, min(_MOST_INPUTS, limits.max_prompts, quota.prompts // _AT_ONCE))
    spans = _spans(inputs, most_inputs, limits.max_body_bytes // _BYTES_EACH)
    async with Results(send_piece, spans, Window(_AT_ONCE, True, False), quota) as results:
        return [choice async for choices in results for choice in choices]


def listed(inputs: Iterable[Any], name: str) -> list[Any]:
    refuse_table(inputs, name)
    if isinstance(inputs, Mapping):
        raise InvalidRequestError(
            "is a mapping, which would give only its keys. Pass a list of texts.", path=name
        )
    return list(inputs.tolist() if hasattr(inputs, "tolist") else inputs)


def refuse_table(items: object, name: str) -> None:
    """Iterating over a table of pandas, Polars or Arrow gives its columns or their names, and not its rows."""
    if hasattr(type(items), "columns") and hasattr(type(items), "shape"):
        raise InvalidRequestError(
            f'is a {type(items).__name__}. Pass one column, as in table["text"], or a list of its rows.',
            path=name,
        )


def _spans(inputs: list[Any], most_inputs: int, most_size: int) -> Iterator[slice]:
    start = size = 0
    for index, item in enumerate(inputs):
        length = 1 + (len(item) if isinstance(item, Sized) else 0)
        if index - start == most_inputs or (index > start and size + length > most_size):
            yield slice(start, index)
            start, size = index, 0
        size += length
    yield slice(start, len(inputs))
