"""The options that the dialects share. As in llama-server, every route for text takes all of them."""

import re
from typing import Any

from ..requests import Generation, JsonObject, Offset
from .constraints import CONSTRAINT_FIELDS, read_constraints
from .fields import Body, RequestBuilder, read_as, unsupported

_BANNED = -1e6
_TOKEN_ID = re.compile(r"-?(0|[1-9][0-9]*)")
# Every other field of `Generation` is read under its own name.
_READ_APART = {
    "id",
    "model",
    "progress",
    "logprobs",
    "max_tokens",
    "id_slot",
    "stop",
    "logit_bias",
    *CONSTRAINT_FIELDS,
}
_OTHER_NAMES = {
    "n": ["n_cmpl"],
    "repeat_penalty": ["repetition_penalty"],
    "cache_salt": ["extra_key"],
    "min_tokens": ["min_new_tokens"],
}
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
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "dynatemp_range": (0,),
    "top_n_sigma": (-1, 0),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "post_sampling_probs": (False,),
    "lora": ([],),
    "image_data": ([],),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    # vLLM's.
    "allowed_token_ids": (None, []),
    "bad_words": ([],),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # SGLang's.
    "custom_logit_processor": (),
    "custom_params": ({},),
    "input_ids": (),
    "lora_path": (None, ""),
    "no_stop_trim": (False,),
    "return_hidden_states": (False,),
    "session_params": ({},),
    "stop_regex": ([], ""),
    "watermark": (False,),
    # NVIDIA's, which holds constraints too.
    "nvext": ({},),
}


def read_scheduling(body: Body, builder: RequestBuilder[Any]) -> None:
    for field in ("priority", "timeout", "tenant"):
        builder.take(body, field)


def read_generation(body: Body, builder: RequestBuilder[Any], *length_keys: str) -> None:
    """`length_keys` are the dialect's names for `max_tokens`."""
    body.refuse(_UNSUPPORTED)
    for field in Generation.__struct_fields__:
        if field not in _READ_APART:
            builder.take(body, field, field, *_OTHER_NAMES.get(field, ()))
    read_constraints(body, builder)
    read_length(body, builder, *length_keys)
    if only_fills_cache(body):
        builder.values.update(max_tokens=0, min_tokens=0)
    # To llama-server, slot -1 is any slot.
    if (slot := body.get("id_slot", int)) != -1:
        builder.set("id_slot", slot)
    if (milliseconds := body.get("t_max_predict_ms", float) or 0) > 0:
        builder.set("max_generation_time", milliseconds / 1000, "t_max_predict_ms")
    stop_key = body.alias("stop", "stop_sequences")
    stop = body.raw(stop_key)
    builder.set("stop", [stop] if isinstance(stop, str) else stop, stop_key)
    _read_biases(body, builder)
    _read_samplers(body, builder)


def only_fills_cache(body: Body) -> bool:
    return body.child("prompt_cache_options").flag("prewarm")


def read_length(body: Body, builder: RequestBuilder[Any], *keys: str) -> None:
    """To llama-server, a negative length is no limit."""
    key = body.alias(*keys, "max_tokens", "n_predict")
    if (length := body.get(key, int)) not in (-1, -2):
        builder.set("max_tokens", length, key)


def only_one_choice(builder: RequestBuilder[Any]) -> None:
    if builder.values.get("n", 1) != 1:
        raise unsupported(builder.names.get("n", "n"), "this route returns one answer")


def _read_biases(body: Body, builder: RequestBuilder[Any]) -> None:
    """An object, or llama-server's list of pairs. A key is a token id or a text, and `false` bans it."""
    if (given := body.raw("logit_bias")) is None:
        return
    pairs = given.items() if isinstance(given, dict) else read_as(given, list[tuple[Any, Any]], "logit_bias")
    by_id, by_text = {}, {}
    for key, bias in pairs:
        if bias is None:
            continue
        bias = _BANNED if bias is False else read_as(bias, Offset, "logit_bias")
        if isinstance(key, str) and not _TOKEN_ID.fullmatch(key):
            by_text[key] = bias
        else:
            by_id[read_as(key, int, "logit_bias")] = bias
    builder.set("logit_bias", by_id)
    if by_text:
        builder.set("text_bias", builder.values.get("text_bias", {}) | by_text, "logit_bias")


def _read_samplers(body: Body, builder: RequestBuilder[Any]) -> None:
    if (names := body.get("samplers", list[str])) is None:
        return
    names = [name for name in names if name not in _ABSENT_SAMPLERS]
    if names != [name for name in _SAMPLERS if name in names]:
        raise unsupported("samplers", f"it may only leave some out of {', '.join(_SAMPLERS)}, in this order")
    for name, off in _SAMPLERS.items():
        if name not in names:
            builder.values.update(off)
