"""The options that the dialects share. As in llama-server, every route for text takes all of them."""

from typing import Any

from ..errors import InvalidRequestError
from ..requests import Generation, JsonObject, Offset
from .fields import Body, RequestBuilder, checked, unsupported

_BANNED = -1e6
# Every other field of `Generation` is read under its own name.
_READ_APART = {
    "id",
    "model",
    "progress",
    "logprobs",
    "max_tokens",
    "max_generation_time",
    "id_slot",
    "grammar",
    "stop",
    "logit_bias",
}
_OTHER_NAMES = {"n": ["n_cmpl"], "repeat_penalty": ["repetition_penalty"]}
# In the order that they run, each with the settings that turn it off.
_SAMPLERS: dict[str, JsonObject] = {
    "penalties": {"repeat_last_n": 0},
    "dry": {"dry_multiplier": 0.0},
    "top_k": {"top_k": 0},
    "typ_p": {"typical_p": 1.0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    "xtc": {"xtc_probability": 0.0},
    "temperature": {"temperature": 1.0},
}
# Editors name `infill` in every request, and the other two are off unless a refused field turns them on.
_ABSENT_SAMPLERS = ("infill", "top_n_sigma", "adaptive_p")
_HARMLESS: dict[str, tuple[object, ...]] = {
    "dynatemp_range": (0,),
    "top_n_sigma": (-1, 0),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "post_sampling_probs": (False,),
    "lora": ([],),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    **dict.fromkeys(
        ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()
    ),
}


def read_scheduling(body: Body, builder: RequestBuilder[Any]) -> None:
    for field in ("priority", "timeout", "tenant"):
        builder.take(body, field)


def read_generation(body: Body, builder: RequestBuilder[Any], *length_keys: str) -> None:
    """`length_keys` are the dialect's names for `max_tokens`."""
    body.refuse(_HARMLESS)
    for field in Generation.__struct_fields__:
        if field not in _READ_APART:
            builder.take(body, field, field, *_OTHER_NAMES.get(field, ()))
    builder.set("grammar", body.get("grammar", str) or None)
    # To llama-server, a negative length is no limit, and slot -1 is any slot.
    length_key = body.spelling(*length_keys, "max_tokens", "n_predict")
    if (length := body.get(length_key, int)) not in (-1, -2):
        builder.set("max_tokens", length, length_key)
    if (slot := body.get("id_slot", int)) != -1:
        builder.set("id_slot", slot)
    if (milliseconds := body.get("t_max_predict_ms", float) or 0) > 0:
        builder.set("max_generation_time", milliseconds / 1000, "t_max_predict_ms")
    stop_key = body.spelling("stop", "stop_sequences")
    stop = body.raw(stop_key)
    builder.set("stop", [stop] if isinstance(stop, str) else stop, stop_key)
    builder.set("logit_bias", _logit_bias(body.raw("logit_bias")))
    _read_samplers(body, builder)


def read_format(form: Body, builder: RequestBuilder[Any]) -> None:
    """OpenAI's `response_format`, also with the schema beside `type`, as the other dialects have it."""
    kind = form.need("type", str) if form.values else "text"
    if kind == "text":
        return
    if kind not in ("json_object", "json_schema"):
        raise form.wrong_type("only text, json_object and json_schema are supported")
    if "json_schema" in builder.values:
        raise InvalidRequestError(f"give `{form.place}` or `json_schema`, not both")
    holder = form if form.raw("json_schema") is None else form.child("json_schema")
    schema = holder.need("schema", dict) if kind == "json_schema" else holder.get("schema", dict)
    builder.set("json_schema", {"type": "object"} if schema is None else schema, form.place)


def read_template_arguments(
    body: Body, builder: RequestBuilder[Any], effort: str | None, thinking: bool | None = None
) -> None:
    """How much to reason is the chat template's business, under the two names that templates use."""
    implied: JsonObject = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
    implied = {"enable_thinking": thinking} | implied | (body.get("chat_template_kwargs", dict) or {})
    builder.set("chat_template_kwargs", {name: value for name, value in implied.items() if value is not None})
    builder.take(body, "continue_final_message")


def only_one_choice(builder: RequestBuilder[Any]) -> None:
    if builder.values.get("n", 1) != 1:
        raise unsupported(builder.names.get("n", "n"), "this route returns one answer")


def _logit_bias(given: object) -> dict[int, float] | None:
    """An object, or llama-server's list of pairs, where `false` bans a token."""
    if given is None:
        return None
    pairs = given.items() if isinstance(given, dict) else checked(given, list[tuple[Any, Any]], "logit_bias")
    biases = {}
    for token, bias in pairs:
        try:
            token = checked(token, int, "logit_bias")
        except InvalidRequestError:
            raise InvalidRequestError(f"`logit_bias` takes token ids, not {token!r:.40}") from None
        if bias is not None:
            biases[token] = _BANNED if bias is False else checked(bias, Offset, "logit_bias")
    return biases


def _read_samplers(body: Body, builder: RequestBuilder[Any]) -> None:
    if (names := body.get("samplers", list[str])) is None:
        return
    names = [name for name in names if name not in _ABSENT_SAMPLERS]
    if names != [name for name in _SAMPLERS if name in names]:
        raise unsupported("samplers", f"it may only leave some out of {', '.join(_SAMPLERS)}, in this order")
    for name, off in _SAMPLERS.items():
        if name not in names:
            builder.values.update(off)
