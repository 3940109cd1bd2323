"""A model's weights and what its metadata says."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from callboard.protocols.errors import ModelError
from callboard.protocols.requests import Generation

from ..machine import available_memory
from ..models.header import read_value
from ..models.resolve import resolve_model
from ..output.sampling import SamplingSettings
from ..prepare.layouts import RerankLayout
from ..settings import ModelSource, ProgressCallback
from ..vocabulary import DOCUMENT_OFFSET_KEY
from . import library
from .library import llama
from .log import capture_log, flush_log, start_library
from .quantising import quantise

_SAMPLING_KEYS = {
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    **{
        name: name
        for name in (
            "top_k",
            "top_p",
            "min_p",
            "xtc_probability",
            "xtc_threshold",
            "mirostat",
            "mirostat_tau",
            "mirostat_eta",
        )
    },
}
# The vocabulary normalises WordPiece's input itself.
_NORMALISER_KEYS = (b"tokenizer.ggml.normalizer.lowercase", b"tokenizer.ggml.normalizer.strip_accents")

# For each open model, its file and the bytes of it that the system still counts as available memory.
_mapped: dict[int, tuple[Path, int]] = {}


class Model:
    def __init__(self, pointer: int, path: Path, on_gpu: bool, on_host: bool) -> None:
        self.pointer = pointer
        self.path = path
        self.on_gpu = on_gpu
        self.on_host = on_host
        self.trained_length: int = llama.llama_model_n_ctx_train(pointer)
        self.window: int = llama.llama_model_n_swa(pointer)
        self.vocab_size: int = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(pointer))

    def metadata(self, key: str) -> str | None:
        buffer = ctypes.create_string_buffer(256)
        found = llama.llama_model_meta_val_str(self.pointer, key.encode(), buffer, len(buffer)) >= 0
        return buffer.value.decode(errors="replace") if found else None

    def template(self, name: str | None = None) -> str | None:
        source: bytes | None = llama.llama_model_chat_template(self.pointer, name.encode() if name else None)
        return source.decode(errors="replace") if source else None

    def sampling_defaults(self) -> SamplingSettings:
        settings = SamplingSettings()
        for key, name in _SAMPLING_KEYS.items():
            if (value := self.metadata(f"general.sampling.{key}")) is not None:
                # A value that a request could not have is ignored.
                with suppress(ValueError, msgspec.ValidationError):
                    number = type(getattr(settings, name))(value)
                    settings = settings.overridden_by(msgspec.convert({"id": "-", name: number}, Generation))
        return settings

    def rerank_layout(self) -> RerankLayout:
        offset = self.metadata(DOCUMENT_OFFSET_KEY) or ""
        return RerankLayout(self.template("rerank"), int(offset) if offset.isdigit() else 0)

    def has_classifier(self) -> bool:
        file = library.gguf_open(os.fsencode(self.path), library.GgufInitParams(no_alloc=True))
        if not file:
            return False
        found = any(
            library.gguf_find_tensor(file, name) >= 0 for name in (b"cls.weight", b"cls.output.weight")
        )
        library.gguf_free(file)
        return found


def find_model(source: ModelSource, progress: ProgressCallback) -> Path:
    return resolve_model(source, progress, quantise)


def mapped_weights() -> int:
    """The system would hand this memory out, and every step would then read the weights from disk."""
    return sum(dict(_mapped.copy().values()).values())


@contextmanager
def open_model(
    path: Path, gpu_layers: int | None, progress: ProgressCallback, *, mmap: bool = True, repack: bool = True
) -> Iterator[Model]:
    start_library()
    interruptions: list[BaseException] = []

    def report(fraction: float, _: object) -> bool:
        try:
            progress("loading", round(100 * fraction), 100)
        except BaseException as interruption:
            interruptions.append(interruption)
        return not interruptions

    params = llama.llama_model_default_params()
    params.n_gpu_layers = -1 if gpu_layers is None else gpu_layers
    params.use_extra_bufts = repack
    if not mmap:
        params.load_mode = llama.LLAMA_LOAD_MODE_NONE
    if read_value(path, "tokenizer.ggml.model") == "bert":
        params.kv_overrides = _switched_off(_NORMALISER_KEYS)
    params.progress_callback = llama.llama_progress_callback(report)
    free_before = available_memory()
    capture_log()
    pointer = llama.llama_model_load_from_file(os.fsencode(path), params)
    reason = flush_log(expected=not pointer)
    if not pointer:
        raise interruptions[0] if interruptions else ModelError(f"cannot load {path}: {reason}")
    try:
        if llama.llama_model_is_diffusion(pointer) or (
            llama.llama_model_has_encoder(pointer) and llama.llama_model_has_decoder(pointer)
        ):
            raise ModelError(f"{path} is an encoder-decoder or diffusion model, which Callboard cannot serve")
        on_gpu = bool(params.n_gpu_layers) and llama.llama_supports_gpu_offload()
        on_host = not on_gpu or 0 <= params.n_gpu_layers < llama.llama_model_n_layer(pointer)
        if mmap and on_host:
            # Weights that were repacked are copies, which have left the available memory already.
            copied = max(0, free_before - available_memory())
            layers = max(1, llama.llama_model_n_layer(pointer))
            host_layers = layers - params.n_gpu_layers if on_gpu else layers
            _mapped[pointer] = path, max(0, llama.llama_model_size(pointer) * host_layers // layers - copied)
        yield Model(pointer, path, on_gpu, on_host)
    finally:
        _mapped.pop(pointer, None)
        llama.llama_model_free(pointer)


def _switched_off(keys: tuple[bytes, ...]) -> object:
    """Overrides of a file's metadata. The array ends with an empty key, and a zeroed value is false."""
    overrides = (llama.llama_model_kv_override * (len(keys) + 1))()
    for override, key in zip(overrides, keys, strict=False):
        override.tag, override.key = llama.LLAMA_KV_OVERRIDE_TYPE_BOOL, key
    return overrides
