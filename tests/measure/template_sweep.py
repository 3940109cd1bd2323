"""Tries every chat template in a folder on awkward histories and ordinary schemas.

    python -m tests.measure.template_sweep path/to/llama.cpp/models/templates

Prints each template's format and what it failed. For a native format, it also gives the parser a call as the
template itself writes it.
"""

import sys
from pathlib import Path

from callboard.engine.chat import ChatFormatter
from callboard.protocols.errors import CallboardError
from tests.support.chat_fixtures import TOOLS, USER, VOCABULARY, call, decoded, parse, request, said
from tests.support.histories import HISTORIES, SCHEMAS, missing_words, tool_with

ARGUMENTS = {"city": "Oslo, 1\n<b>", "days": 2}


def problem(formatter, form, messages, tools):
    try:
        prompt = formatter.format(request(messages, tools=tools))
    except CallboardError as error:
        return str(error)
    if prompt.layout.calls.name != form:
        return "falls back to the generic format"
    missing = missing_words(messages, prompt.text)
    return f"leaves out {missing}" if missing else None


def reads_its_own_call(formatter):
    prompt = formatter.format(request(tools=TOOLS))
    form = prompt.layout.calls
    caller = said("assistant", "", tool_calls=[call("a", "weather", ARGUMENTS)])
    text = formatter.format(request([USER, caller, said("tool", "Sunny")], tools=TOOLS)).text
    before = text[: text.index("Oslo")]
    start = max(
        before.rfind(mark) for mark in (*form.openers, *[form.delimiters[0]] * form.bare, " to=functions.")
    )
    closer = prompt.layout.reasoning.closer if prompt.layout.start == "reasoning" else ""
    return decoded(parse(prompt, [closer, text[start : text.index("Sunny")]])[2])[:1] == [
        ("weather", ARGUMENTS)
    ]


def sweep(source):
    """The template's format of calls, and its failures by case."""
    try:
        formatter = ChatFormatter(VOCABULARY, source)
        form = formatter.format(request(tools=TOOLS)).layout.calls.name
    except CallboardError as error:
        return "none", {"a plain question": str(error)}
    found = {}
    for name, messages in HISTORIES.items():
        found[name] = problem(formatter, form, messages, [])
        found[f"{name}, with tools"] = problem(formatter, form, messages, TOOLS)
    for name, schema in SCHEMAS.items():
        found[name] = problem(formatter, form, [USER], [tool_with(schema)])
    if form != "generic" and not reads_its_own_call(formatter):
        found["its own call"] = "is misread"
    return form, {name: cause for name, cause in found.items() if cause}


def main(folder):
    results = {path.stem: sweep(path.read_text("utf-8")) for path in sorted(Path(folder).glob("*.jinja"))}
    for name, (form, failures) in results.items():
        print(f"{name}: {form}")
        for case, cause in failures.items():
            print(f"    {case}: {cause[:120]}")
    native = sum(form not in ("generic", "none") for form, _ in results.values())
    failing = sum(bool(failures) for _, failures in results.values())
    print(f"{len(results)} templates, {native} with a native format, {failing} with failures")


if __name__ == "__main__":
    main(sys.argv[1])
