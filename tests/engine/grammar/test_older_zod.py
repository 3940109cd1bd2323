"""What earlier releases of zod 4 write."""

from tests.support.constraints import compiled, follows


def test_a_definition_may_bear_its_name():
    schema = {"items": {"$ref": "#/$defs/U"}, "$defs": {"U": {"id": "U", "type": "string"}}}
    assert follows(compiled(None, json_schema=schema), '["a"]')
    assert not follows(compiled(None, json_schema=schema), "[1]")


def test_a_pattern_outweighs_a_format_that_rules_it_out():
    schema = {"type": "string", "format": "time", "pattern": r"^[0-2]\d:[0-5]\d$"}
    assert follows(compiled(None, json_schema=schema), '"10:15"')
