"""Checks a finished answer against the parts of its schema that no grammar holds."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from callboard.protocols.requests import JsonObject

from ..machine import available_cores
from .patterns import Pattern

# A pattern can backtrack, and nested alternatives can multiply, without end.
_MAX_SECONDS = 0.5
# A collection of the host's garbage runs on whichever thread allocates, and in a large heap takes all of that time.
_MAX_SECONDS_BETWEEN_KEYWORDS = 0.05
_FIRST_TRY_SECONDS = 0.02
_MARGIN = 2
_MAX_GROWTH = 4
_MAX_PATTERN_SIZE = 50_000

Keyword = Callable[[Any, Any, Any, Any], Iterator[ValidationError]]


def compiled(source: str) -> regex.Pattern[str]:
    """Raises `ValueError`."""
    pattern = Pattern(source)
    if pattern.size() > _MAX_PATTERN_SIZE:
        raise ValueError("it is too complex")
    try:
        return regex.compile(pattern.exact(), regex.VERSION0, cache_pattern=False)
    except (regex.error, OverflowError) as error:
        raise ValueError(str(error)) from None


def fits(text: str, schema: JsonObject) -> bool:
    """Raises `TimeoutError`, or whatever a malformed schema causes."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return _Check().passes(value, schema)


class _Check:
    """jsonschema's validator with a deadline. Its own patterns cannot be interrupted, so these replace them."""

    def __init__(self) -> None:
        self._left = _MAX_SECONDS
        self._counted_until = time.thread_time()
        self._patterns: dict[str, regex.Pattern[str]] = {}

    def passes(self, value: object, schema: JsonObject) -> bool:
        keywords: dict[str, Any] = {
            **Draft202012Validator.VALIDATORS,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "multipleOf": _multiple_of,
            "uniqueItems": _unique_items,
        }
        kind = validators.create({}, {name: self._timed(keyword) for name, keyword in keywords.items()})
        # The default registry would fetch a URL that the schema names.
        return bool(kind(schema, registry=Registry()).is_valid(value))

    def _timed(self, keyword: Keyword) -> Keyword:
        def timed(validator: Any, rule: Any, value: Any, schema: JsonObject) -> Iterator[ValidationError]:
            self._seconds_left()
            return keyword(validator, rule, value, schema)

        return timed

    def _seconds_left(self, most_used: float = _MAX_SECONDS_BETWEEN_KEYWORDS) -> float:
        """Counts this thread's time since the last call, up to `most_used`."""
        before, self._counted_until = self._counted_until, time.thread_time()
        self._left -= min(self._counted_until - before, most_used)
        if self._left <= 0:
            raise TimeoutError
        return self._left

    def _matches(self, source: str, text: str) -> bool:
        if source not in self._patterns:
            self._patterns[source] = compiled(source)
        # The pattern's timeout counts the time of every thread. A short try shows how much of that is ours.
        timeout, left = _FIRST_TRY_SECONDS, self._seconds_left()
        while True:
            with suppress(TimeoutError):
                return bool(self._patterns[source].search(text, concurrent=True, timeout=timeout))
            before, left = left, self._seconds_left(most_used=math.inf)
            our_share = max((before - left) / timeout, 1 / (_MARGIN * available_cores()))
            # The other threads may stop, which leaves the whole timeout to us.
            timeout = min(_MARGIN * left / our_share, _MAX_GROWTH * max(left, timeout))

    def _pattern(
        self, validator: Any, source: str, value: Any, schema: JsonObject
    ) -> Iterator[ValidationError]:
        if isinstance(value, str) and not self._matches(source, value):
            yield ValidationError("pattern")

    def _pattern_properties(
        self, validator: Any, rules: JsonObject, value: Any, schema: JsonObject
    ) -> Iterator[ValidationError]:
        for key in value if isinstance(value, dict) else ():
            for source, rule in rules.items():
                if self._matches(source, key):
                    yield from validator.descend(value[key], rule)

    def _additional_properties(
        self, validator: Any, rule: Any, value: Any, schema: JsonObject
    ) -> Iterator[ValidationError]:
        listed, sources = schema.get("properties", {}), schema.get("patternProperties", {})
        for key in value if isinstance(value, dict) else ():
            if key not in listed and not any(self._matches(source, key) for source in sources):
                yield from validator.descend(value[key], rule)


def _multiple_of(validator: Any, step: float, value: Any, schema: JsonObject) -> Iterator[ValidationError]:
    """By the digits as written: in floating point, 0.21 is no multiple of 0.07."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError("multipleOf")


def _unique_items(validator: Any, unique: bool, value: Any, schema: JsonObject) -> Iterator[ValidationError]:
    """jsonschema compares every pair of objects."""
    if unique and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError("uniqueItems")


def _hashable(value: object) -> object:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value
