"""Puts turns in an order that a template takes.

Each change depends only on a message and its neighbours, so that a new turn leaves the earlier prompt as it was.
"""

from callboard.protocols.requests import JsonObject

# For a turn that a template insists on and nobody took. Some refuse an empty one.
_FILLER = "..."
_NO_RESULT = "(no result)"


def joined(messages: list[JsonObject], role: str) -> JsonObject:
    def texts(field: str) -> str:
        return "\n\n".join(filter(None, (each.get(field) for each in messages)))

    calls = [call for each in messages for call in each.get("tool_calls", ())]
    extras = {"reasoning_content": texts("reasoning_content"), "tool_calls": calls}
    return {"role": role, "content": texts("content")} | {
        key: value for key, value in extras.items() if value
    }


def pair_results(messages: list[JsonObject]) -> list[JsonObject]:
    """Puts one result after each call, in the calls' order, because many templates match them by place."""
    result: list[JsonObject] = []
    callers: list[JsonObject] = []
    later: list[JsonObject] = []
    for message in messages:
        # Calls that are sent as a message each, with all the results after them, are one turn.
        if message["role"] == "assistant" and later:
            result += _exchange(callers, later)
            callers, later = [], []
        is_caller = "tool_calls" in message or (message["role"] == "assistant" and bool(callers))
        (callers if is_caller else later).append(message)
    return result + _exchange(callers, later)


def _exchange(callers: list[JsonObject], later: list[JsonObject]) -> list[JsonObject]:
    if not any(each["role"] == "tool" for each in later):
        # Words after a call that got no result are an answer of their own.
        end = max((at + 1 for at, each in enumerate(callers) if "tool_calls" in each), default=0)
        callers, later = callers[:end], callers[end:] + later
    calls = [call for caller in callers for call in caller.get("tool_calls", ())]
    unused = {at: each for at, each in enumerate(later) if each["role"] == "tool"}
    answers: dict[int, JsonObject] = {}
    # By id, then by name, then by place: some clients send no ids, or ids of their own making.
    for field, wanted in (
        ("tool_call_id", [call["id"] for call in calls]),
        ("name", [call["function"]["name"] for call in calls]),
        ("role", ["tool"] * len(calls)),
    ):
        places: dict[object, list[int]] = {}
        for at, each in reversed(unused.items()):
            places.setdefault(each.get(field), []).append(at)
        for number, value in enumerate(wanted):
            if number not in answers and places.get(value):
                answers[number] = unused.pop(places[value].pop())
    results = [
        {"role": "tool", "content": _NO_RESULT, "name": call["function"]["name"]}
        | answers.get(number, {})
        | {"tool_call_id": call["id"]}
        for number, call in enumerate(calls)
    ]
    rest = [
        _as_report(each) if at in unused else each
        for at, each in enumerate(later)
        if at in unused or each["role"] != "tool"
    ]
    return [*([joined(callers, "assistant")] if callers[1:] else callers), *results, *rest]


def _as_report(result: JsonObject) -> JsonObject:
    """A result with no call, as is left when a client trims its history."""
    return {"role": "user", "content": f"Result of {result.get('name', 'a tool')}:\n{result['content']}"}


def alternate(messages: list[JsonObject]) -> list[JsonObject]:
    """The user speaks first, and again only after an answer in words. Calls and results may come between."""
    runs: list[list[JsonObject]] = []
    answered = True
    for message in messages:
        role, last = message["role"], runs[-1][-1]["role"] if runs else "system"
        # Some templates leave out the words beside a call, so an answer is not joined to one.
        if role == last and role in ("user", "assistant") and "tool_calls" not in message:
            runs[-1].append(message)
            continue
        if role == "user" and not answered:
            runs.append([{"role": "assistant", "content": _FILLER}])
        elif role == "assistant" and answered:
            runs.append([{"role": "user", "content": _FILLER}])
        runs.append([message])
        if role in ("user", "assistant"):
            answered = role == "assistant" and "tool_calls" not in message
    return [joined(run, run[0]["role"]) if run[1:] else run[0] for run in runs]


def with_a_user(messages: list[JsonObject]) -> list[JsonObject]:
    if any(message["role"] == "user" for message in messages):
        return messages
    lead = leading_systems(messages)
    return [*messages[:lead], {"role": "user", "content": _FILLER}, *messages[lead:]]


def without_blanks(messages: list[JsonObject]) -> list[JsonObject]:
    """The last message is let be: it may be a thought to continue."""
    return [each | {"content": _FILLER} if _is_blank(each) else each for each in messages[:-1]] + messages[
        -1:
    ]


def _is_blank(message: JsonObject) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def leading_systems(messages: list[JsonObject]) -> int:
    return next((at for at, each in enumerate(messages) if each["role"] != "system"), len(messages))
