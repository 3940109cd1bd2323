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
BUILT_IN = ("duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
