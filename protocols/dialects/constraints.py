"""The fields that constrain an answer, under our names and those of OpenAI, vLLM and SGLang."""

from typing import Any

from ..decoding import decode_object
from ..errors import InvalidRequestError, about
from ..limits import Limits
from .fields import Body, RequestBuilder

# Each native field, its key in vLLM's `structured_outputs`, and its other keys in the body.
_ALIASES = {
    "json_schema": ("json", ["guided_json"]),
    "grammar": ("grammar", ["ebnf", "guided_grammar"]),
    "regex": ("regex", ["guided_regex"]),
    "choice": ("choice", ["guided_choice"]),
}
CONSTRAINT_FIELDS = frozenset(_ALIASES)


def read_constraints(body: Body, builder: RequestBuilder[Any]) -> None:
    body.refuse({"structural_tag": (), "guided_whitespace_pattern": (), "grammar_lazy": (False,)})
    nested = body.child("structured_outputs")
    nested.refuse(
        {
            "structural_tag": (),
            "whitespace_pattern": (),
            "disable_any_whitespace": (False,),
            "disable_additional_properties": (False,),
        }
    )
    for field, (nested_key, keys) in _ALIASES.items():
        for holder, key in [(body, field), *((body, key) for key in keys), (nested, nested_key)]:
            value, name = holder.raw(key), holder.name(key)
            if field == "json_schema" and isinstance(value, str):
                value = _parsed_schema(value, name)
            # llama-server's clients send an empty grammar for none.
            if value is not None and (field, value) != ("grammar", ""):
                _set_once(builder, field, value, name)
    if nested.flag("json_object"):
        _set_once(builder, "json_schema", {"type": "object"}, nested.name("json_object"))


def read_format(builder: RequestBuilder[Any], *forms: Body) -> None:
    """OpenAI's `response_format`, also with the schema beside `type`. The first of `forms` that is given counts."""
    form = next((form for form in forms if form.values), None)
    if form is None or (kind := form.need("type", str)) == "text":
        return
    if kind not in ("json_object", "json_schema"):
        raise form.wrong_type("only text, json_object and json_schema are supported")
    holder = schema_holder(form)
    schema = holder.need("schema", dict) if kind == "json_schema" else holder.get("schema", dict)
    _set_once(builder, "json_schema", {"type": "object"} if schema is None else schema, form.place)


def schema_holder(form: Body) -> Body:
    """Chat completions nest the schema and its name under `json_schema`, and responses do not."""
    return form if form.raw("json_schema") is None else form.child("json_schema")


def _set_once(builder: RequestBuilder[Any], field: str, value: object, name: str) -> None:
    if builder.values.get(field, value) != value:
        raise InvalidRequestError(
            f"conflicts with `{builder.names.get(field, field)}`: give one, not both", path=name
        )
    builder.set(field, value, name)


def _parsed_schema(text: str, name: str) -> object:
    """vLLM and SGLang take a schema as JSON text."""
    try:
        return decode_object(text.encode(), Limits())
    except InvalidRequestError as error:
        raise about(name, error) from None
