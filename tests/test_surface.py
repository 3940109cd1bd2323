import inspect

import docstring_parser
import pytest

import callboard.testing
from tests import surface

OLD = """\
Client,Engine chat(messages, *, n=1) async
callboard Client(address='here')
callboard Engine()
command serve(-m --model, --port)
route:GET /health
"""


def test_the_snapshot_is_current():
    assert surface.SNAPSHOT.read_text() == surface.snapshot(), "if this is meant, run python -m tests.surface"


@pytest.mark.parametrize(
    ("before", "after", "name", "removal"),
    [
        ("Client,Engine", "Engine", "client.chat()", "Client chat"),
        ("address='here'", "", "Client(address=...)", "callboard Client(address)"),
        (", --port", "", "--port", "command serve(--port)"),
        ("/health", "/healthy", "GET /health", "route:GET /health"),
        (
            ",Engine chat(messages, *, n=1) async\ncallboard Client(address='here')\ncallboard Engine()",
            " chat(messages, *, n=1) async\ncallboard Client(address='here')",
            "Engine",
            "callboard Engine",
        ),
    ],
)
def test_a_removal_needs_its_name_in_the_newest_section_of_the_changelog(before, after, name, removal):
    new = OLD.replace(before, after)
    stale = f"# Changelog\n## 2\n{name}\n## 1\n`{name}`"
    assert list(surface.unannounced_removals(OLD, new, stale)) == [removal]
    assert not list(surface.unannounced_removals(OLD, new, f"# Changelog\n## 2\n`{name}` has gone"))


def test_a_new_name_or_default_is_not_a_removal():
    new = OLD.replace("n=1", "n=2, seed=None")
    assert not list(surface.unannounced_removals(OLD, new, "# Changelog\n## 2\n"))


def test_every_public_class_and_call_has_a_docstring():
    for module in (callboard, callboard.protocols, callboard.testing):
        for value in (getattr(module, name) for name in module.__all__):
            if inspect.isclass(value) or inspect.isfunction(value):
                members = [each for name, each in inspect.getmembers(value) if not name.startswith("_")]
                calls = [each for each in members if inspect.isfunction(each) or isinstance(each, property)]
                assert [each for each in (value, *calls) if not each.__doc__] == []


def test_the_engines_docstring_describes_exactly_its_arguments():
    described = [each.arg_name for each in docstring_parser.parse(callboard.Engine.__doc__).params]
    assert described == list(inspect.signature(callboard.Engine).parameters)
