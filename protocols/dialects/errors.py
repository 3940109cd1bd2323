"""Each dialect's shape for an error, and the status that goes with it."""

import msgspec

from ..events import ErrorCode, Failed
from ..requests import JsonObject

STATUSES: dict[ErrorCode, int] = {
    "invalid_request": 400,
    "context_overflow": 400,
    "unsupported": 400,
    "unauthorized": 401,
    "not_found": 404,
    "too_large": 413,
    "internal": 500,
    "overloaded": 503,
    "unavailable": 503,
    "timeout": 504,
}

_LLAMA_ROUTES = frozenset(
    {"health", "props", "slots", "metrics", "completion", "infill", "embedding"}
    | {"tokenize", "detokenize", "apply-template"}
)
_OPENAI_CODES = {
    "context_overflow": "context_length_exceeded",
    "unauthorized": "invalid_api_key",
    "not_found": "model_not_found",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_LLAMA_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    503: "unavailable_error",
    504: "timeout_error",
}


def _sizes(failure: Failed) -> JsonObject:
    """The sizes of an overflow, under llama-server's names."""
    if failure.max_length is None:
        return {}
    return {"n_prompt_tokens": failure.usage.prompt_tokens, "n_ctx": failure.max_length}


def openai_error(failure: Failed, status: int) -> JsonObject:
    return {
        "error": {
            "message": failure.message,
            "type": "server_error" if status >= 500 else "invalid_request_error",
            "param": failure.path or None,
            "code": _OPENAI_CODES.get(failure.code, failure.code),
            **_sizes(failure),
        }
    }


def anthropic_error(failure: Failed, status: int) -> JsonObject:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    message = failure.message
    if failure.code == "context_overflow":
        # Anthropic's clients recognise an overflow by these words, and read the sizes from them.
        message = f"prompt is too long: {failure.usage.prompt_tokens} tokens > {failure.max_length} maximum. {message}"
    error = {"type": kind, "message": message, **_sizes(failure)}
    return {"type": "error", "error": error, "request_id": failure.id}


def llama_error(failure: Failed, status: int) -> JsonObject:
    kind = _LLAMA_TYPES.get(status, "invalid_request_error")
    if failure.code == "context_overflow":
        kind = "exceed_context_size_error"
    return {"error": {"code": status, "message": failure.message, "type": kind, **_sizes(failure)}}


def error_response_for(path: str, failure: Failed, status: int | None = None) -> tuple[int, bytes]:
    """The status and JSON body in the dialect of `path`. `status` replaces the one that the code implies."""
    status = status or STATUSES[failure.code]
    # Only the end of the path is looked at, because a host may mount the app under a prefix.
    name = path.rstrip("/").removesuffix("/count_tokens").rpartition("/")[2]
    shape = anthropic_error if name == "messages" else llama_error if name in _LLAMA_ROUTES else openai_error
    return status, msgspec.json.encode(shape(failure, status))
