"""The string formats that JSON Schema, pydantic, msgspec and zod name, as patterns."""

_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_LOCAL_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?"
_TIME = f"{_LOCAL_TIME}(?:Z|[+-]{_MINUTE})"
_HEX = "[0-9a-fA-F]"
_INTEGER = "-?(?:0|[1-9][0-9]*)"

# llguidance knows the first three too, but allows leap seconds and days that no calendar has.
PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "partial-time": _LOCAL_TIME,
    "date-time-local": f"{_DATE}T{_LOCAL_TIME}",
    "decimal": rf"{_INTEGER}(?:\.[0-9]+)?",
    "fraction": f"{_INTEGER}(?:/[1-9][0-9]*)?",
    "base64": "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
}
# For the keys of an object, where llguidance takes no format.
KEY_PATTERNS = PATTERNS | {"integer": _INTEGER, "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"}

_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = f"{_HEX}{{1,4}}"
_URI_CHARACTER = f"(?:[A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_CLOCK = "T(?:[0-9]+H(?:[0-9]+M)?(?:[0-9]+S)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_CALENDAR = "(?:[0-9]+Y(?:[0-9]+M)?(?:[0-9]+D)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"


def _groups(least: int, most: int) -> str:
    some = f"{_GROUP}(?::{_GROUP}){{{max(0, least - 1)},{most - 1}}}"
    return "" if not most else some if least else f"(?:{some})?"


# llguidance knows these, so the patterns are only for a string that is not in JSON's quotes.
BUILT_IN = {
    "duration": f"P(?:{_CALENDAR}(?:{_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "email": rf"[A-Za-z0-9_%+'-]+(?:\.[A-Za-z0-9_%+'-]+)*@{_LABEL}\.{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [_groups(8, 8), *(f"{_groups(left, left)}::{_groups(0, 7 - left)}" for left in range(8))]
    ),
    "uuid": KEY_PATTERNS["uuid"],
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_CHARACTER}*(?:#{_URI_CHARACTER}*)?",
}
