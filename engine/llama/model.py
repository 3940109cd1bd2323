"""A model's weights and what its metadata says."""

import ctypes
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from callboard.protocols.errors import ModelError
from callboard.protocols.requests import Generation

from ..machine import available_memory
from ..models.header import read_header, read_value
from ..output.sampling import SamplingSettings
from ..prepare.layouts import RerankLayout
from ..settings import ProgressCallback
from ..vocabulary import DOCUMENT_OFFSET_KEY
from .devices import Device
from .files import GgufFiles
from .library import bind, llama
from .log import capture_log, flush_log, reservations, start_library
from .mapping import Lease, lease_all
from .memory import model_overhead, require_memory
from .placement import EXPERTS, Offload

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

_MROPE_TYPES = (llama.LLAMA_ROPE_TYPE_MROPE, llama.LLAMA_ROPE_TYPE_IMROPE)

# For each open model, its file and the bytes of it that the system still counts as available memory.
_mapped: dict[int, tuple[Path, int]] = {}


_cpu_buffer_type = bind("ggml_backend_cpu_buffer_type", ctypes.c_void_p)


class OnDevice(NamedTuple):
    device: Device
    layers: int
    share: float
    """The part of a context's state that is on this device."""


class Placement(NamedTuple):
    """Where a model's layers are, and the bytes that were planned for it on devices."""

    devices: tuple[OnDevice, ...] = ()
    offload: Offload = Offload(0)
    device_weights: int = 0
    state_bytes: int = 0
    compute_bytes: int = 0
    """On each device, for the shortest default context."""
    compute_bytes_per_token: float = 0.0

    def on(self, device: Device) -> list[OnDevice]:
        return [part for part in self.devices if part.device.pointer == device.pointer]

    @property
    def host_share(self) -> float:
        """The part of a context's state that belongs to layers on the CPU."""
        return round(1 - sum(part.share for part in self.devices), 6)

    @property
    def share_of_host_memory(self) -> float:
        """The same, with the layers on devices whose memory is the host's."""
        return self.host_share + sum(part.share for part in self.devices if part.device.shares_host_memory)


ON_HOST = Placement()


class _BufferOverride(ctypes.Structure):
    """`llama_model_tensor_buft_override`."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class Model:
    def __init__(
        self,
        pointer: int,
        path: Path,
        placement: Placement,
        is_repacked: bool,
        leases: list[Lease],
        is_dry_run: bool,
    ) -> None:
        self.pointer = pointer
        self.path = path
        self.placement = placement
        self.on_gpu = bool(placement.devices)
        self.is_dry_run = is_dry_run
        """The model has no weights, and its contexts have no memory. They only say what they would take."""
        self.is_stateful: bool = llama.llama_model_is_recurrent(pointer) or llama.llama_model_is_hybrid(
            pointer
        )
        self.uses_mrope = llama.llama_model_rope_type(pointer) in _MROPE_TYPES
        self.is_repacked = is_repacked
        self._leases = leases
        self.trained_length: int = llama.llama_model_n_ctx_train(pointer)
        self.window: int = llama.llama_model_n_swa(pointer)
        self.vocab_size: int = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(pointer))

    def check_whole(self) -> None:
        """Raises if the weights were lost. Call this after a decode, whose results would then be worthless."""
        for lease in self._leases:
            if lease.is_lost:
                raise ModelError(f"{lease.path} was overwritten, and its weights could not be kept in memory")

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
        return not {"cls.weight", "cls.output.weight"}.isdisjoint(read_header(self.path).tensors)


def mapped_weights() -> int:
    """The bytes of mapped weights, which look available. If they were taken, every step would read the disk."""
    return sum(dict(_mapped.copy().values()).values())


@contextmanager
def open_model(
    files: GgufFiles,
    placement: Placement = ON_HOST,
    progress: ProgressCallback = lambda *progress: None,
    *,
    mmap: bool | None = None,
    repack: bool = True,
    is_dry_run: bool = False,
) -> Iterator[Model]:
    """Loads a model. By default its files are mapped only under a lease, so that overwriting them does no harm."""
    start_library()
    path, host_weights = files.path, 0 if is_dry_run else max(0, files.size - placement.device_weights)
    with ExitStack() as cleanup:
        leases = [] if mmap is False or is_dry_run else lease_all(files.stamps, cleanup)
        mapped = bool(mmap or leases)
        _require_memory(files, host_weights, mapped, repack)
        free_before, params = available_memory(), _parameters(path, mapped, repack)
        params.no_alloc = is_dry_run
        # The model keeps these pointers.
        cleanup.callback(_place(params, placement).clear)
        with _all_of(lease.mapping() for lease in leases):
            pointer = _load(path, params, leases, progress)
            cleanup.callback(_free, pointer, leases)
        if llama.llama_model_is_diffusion(pointer) or (
            llama.llama_model_has_encoder(pointer) and llama.llama_model_has_decoder(pointer)
        ):
            raise ModelError(f"{path} is an encoder-decoder or diffusion model, which Callboard cannot serve")
        if llama.llama_model_n_ctx_train(pointer) <= 0:
            raise ModelError(f"cannot load {path}: its context length is not a positive number")
        if mapped:
            # Weights that were repacked are copies, which have left the available memory already.
            copied = max(0, free_before - available_memory())
            _mapped[pointer] = (
                path,
                max(0, llama.llama_model_size(pointer) - placement.device_weights - copied),
            )
        yield Model(pointer, path, placement, reservations().has_repacked, leases, is_dry_run)


def _require_memory(files: GgufFiles, host_weights: int, mapped: bool, repack: bool) -> None:
    """Raises unless the copied weights fit. The system can drop mapped weights and read them again."""
    copied = host_weights if repack or not mapped else 0
    advice = (
        ("set repack=False" if mapped else "set mmap=True, and never overwrite the file") if copied else ""
    )
    require_memory(model_overhead(files) + copied, f"loading {files.path}", advice)


def _parameters(path: Path, mapped: bool, repack: bool) -> Any:
    params = llama.llama_model_default_params()
    params.use_extra_bufts = repack
    if not mapped:
        # Tensors that are read lazily would be mapped all the same.
        params.load_mode, params.lazy_mode = llama.LLAMA_LOAD_MODE_NONE, llama.LLAMA_LAZY_MODE_OFF
    if read_value(path, "tokenizer.ggml.model") == "bert":
        params.kv_overrides = _switched_off(_NORMALISER_KEYS)
    return params


def _place(params: Any, placement: Placement) -> list[object]:
    """Returns the arrays that the parameters now point to. Each ends with a null."""
    parts, (gpu_layers, cpu_expert_layers) = placement.devices, placement.offload
    devices = (ctypes.c_void_p * (len(parts) + 1))(*(part.device.pointer for part in parts))
    counts = (ctypes.c_float * max(len(parts), llama.llama_max_devices()))(*(part.layers for part in parts))
    overrides = (_BufferOverride * 2)()
    if cpu_expert_layers:
        pattern = rf"blk\.({'|'.join(map(str, range(cpu_expert_layers)))})\.{EXPERTS}"
        overrides[0].pattern, overrides[0].buffer_type = pattern.encode(), _cpu_buffer_type()
        params.tensor_buft_overrides = ctypes.addressof(overrides)
    params.devices, params.tensor_split, params.n_gpu_layers = ctypes.addressof(devices), counts, gpu_layers
    return [devices, counts, overrides]


def _load(path: Path, params: Any, leases: list[Lease], progress: ProgressCallback) -> int:
    interruptions: list[BaseException] = []

    def report(fraction: float, _: object) -> bool:
        try:
            progress("loading", round(100 * fraction), 100)
            if any(lease.is_ending for lease in leases):
                raise ModelError(f"{path} was opened for writing while it was being loaded")
        except BaseException as interruption:
            interruptions.append(interruption)
        return not interruptions

    params.progress_callback = llama.llama_progress_callback(report)
    capture_log()
    pointer: int = llama.llama_model_load_from_file(os.fsencode(path), params)
    reason = flush_log(expected=not pointer)
    if not pointer:
        raise interruptions.pop() if interruptions else ModelError(f"cannot load {path}: {reason}")
    return pointer


def _free(pointer: int, leases: list[Lease]) -> None:
    _mapped.pop(pointer, None)
    with _all_of(lease.unmapping() for lease in leases):
        llama.llama_model_free(pointer)


@contextmanager
def _all_of(managers: Iterable[AbstractContextManager[None]]) -> Iterator[None]:
    with ExitStack() as entered:
        for manager in managers:
            entered.enter_context(manager)
        yield


def _switched_off(keys: tuple[bytes, ...]) -> object:
    """Overrides of a file's metadata. The array ends with an empty key, and a zeroed value is false."""
    overrides = (llama.llama_model_kv_override * (len(keys) + 1))()
    for override, key in zip(overrides, keys, strict=False):
        override.tag, override.key = llama.LLAMA_KV_OVERRIDE_TYPE_BOOL, key
    return overrides
