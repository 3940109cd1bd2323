"""What the server says of itself: `/v1/models`, `/props` and `/slots`."""

import zlib
from datetime import UTC, datetime

import msgspec

from ..events import ModelInfo, Status
from ..requests import Generation, JsonObject


def model_card(model: ModelInfo, created: int, adapter: str | None = None) -> JsonObject:
    """OpenAI and Anthropic use the same path, so this has the fields of both, and those that size a context."""
    return {
        "id": adapter or model.name,
        "object": "model",
        "created": created,
        "owned_by": "callboard",
        "type": "model",
        "display_name": adapter or model.name,
        "parent": adapter and model.name,
        "tasks": model.tasks,
        "created_at": datetime.fromtimestamp(created, UTC),
        "lifecycle": "active",
        "max_input_tokens": model.max_length,
        "max_model_len": model.max_length,
        "meta": {"n_ctx": model.max_length, "n_vocab": model.vocab_size, "n_embd": model.embedding_size},
    }


def fingerprint(model: ModelInfo) -> str:
    """Changes with the model's name, template, sizes, sampling defaults and devices."""
    return f"fp_{zlib.crc32(msgspec.json.encode(model)):08x}"


def model_list(models: list[ModelInfo], created: int) -> JsonObject:
    cards = [model_card(model, created, adapter) for model in models for adapter in (None, *model.adapters)]
    pages = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return {"object": "list", "data": cards, **pages}


def generation_settings(model: ModelInfo, request: Generation) -> JsonObject:
    sampling = {
        name: default if (given := getattr(request, name, None)) is None else given
        for name, default in model.sampling_defaults.items()
    }
    return {
        **sampling,
        "n_predict": -1 if request.max_tokens is None else request.max_tokens,
        "seed": -1 if request.seed is None else request.seed,
        "n_probs": request.logprobs or 0,
        "ignore_eos": request.ignore_eos,
    }


def props(model: ModelInfo) -> JsonObject:
    defaults = generation_settings(model, Generation(id="defaults"))
    return {
        "default_generation_settings": {"n_ctx": model.max_length, "params": defaults},
        "total_slots": model.slots,
        "model_alias": model.name,
        # Clients show this one. Where the file lies is none of their business.
        "model_path": model.name,
        "chat_template": model.chat_template or "",
        "bos_token": model.bos_token,
        "eos_token": model.eos_token,
        "modalities": {"vision": model.vision, "audio": False},
        "tasks": model.tasks,
        "devices": model.devices,
    }


def slots(model: ModelInfo, status: Status) -> list[JsonObject]:
    return [
        {
            "id": slot.id,
            "id_task": -1 if slot.job is None else slot.job,
            "n_ctx": model.max_length,
            "is_processing": slot.state != "idle" and not slot.ahead,
            "state": slot.state,
            "priority": slot.priority,
            "prompt_tokens": slot.prompt_tokens,
            "computed_tokens": slot.computed_tokens,
            "generated_tokens": slot.generated_tokens,
        }
        for slot in status.slots
    ]
