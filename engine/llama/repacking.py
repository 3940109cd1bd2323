"""Gives large batches the weights as the file has them, and small ones the repacked copy.

On a CPU the library copies some quantised weights into a layout that suits a few tokens at a time. That hides them
from its tiled matrix kernel, which can be much quicker on a prompt. The file stays mapped all the same, and the
library picks the kernel for every operation from two fields of the weight's tensor. So setting those before a
decode has the gains of both layouts. Which weights gain is measured when the model loads.
"""

import ctypes
import math
import time
from contextlib import ExitStack
from ctypes import c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..machine import available_memory
from ..models.header import read_header
from . import library
from .library import llama
from .log import capture_log, flush_log
from .model import Model

_TRIALS = 3
_WORTHWHILE = 0.95
_SCRATCH_BYTES = 2**24
# The library dies if it cannot have the memory for the measurements.
_MEASURING_BYTES = 2**28
_F32 = 0
_HOLDS_WEIGHTS = 1

_buffer_name = library.bind("ggml_backend_buffer_name", c_char_p, c_void_p)
_buffer_usage = library.bind("ggml_backend_buffer_get_usage", c_int, c_void_p)
_operation_name = library.bind("ggml_op_name", c_char_p, c_int)
_new_matrix = library.bind("ggml_new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
_multiply = library.bind("ggml_mul_mat", c_void_p, c_void_p, c_void_p, c_void_p)
_new_graph = library.bind("ggml_new_graph", c_void_p, c_void_p)
_add_to_graph = library.bind("ggml_build_forward_expand", None, c_void_p, c_void_p)


class _Tensor(ctypes.Structure):
    """`ggml_tensor`."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("shape", c_int64 * 4),
        ("strides", c_size_t * 4),
        ("operation", c_int),
        ("parameters", c_int32 * 16),
        ("flags", c_int32),
        ("sources", c_void_p * 10),
        ("view_source", c_void_p),
        ("view_offset", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),
        ("padding", c_char * 8),
    )


class _Weight(NamedTuple):
    tensor: _Tensor
    repacked: tuple[int, int]
    plain: tuple[int, None]
    """Each is the tensor's `data` and `extra`."""

    def use(self, plain: bool) -> None:
        self.tensor.data, self.tensor.extra = self.plain if plain else self.repacked


class WeightLayouts:
    """Switches weights between their two layouts. Only the decode thread may do that, between decodes."""

    def __init__(self, weights: list[_Weight], min_tokens: int) -> None:
        self._weights = weights
        self._min_tokens = min_tokens
        self._plain = False

    def select_for(self, tokens: int) -> None:
        if (plain := tokens >= self._min_tokens) != self._plain:
            self._plain = plain
            for weight in self._weights:
                weight.use(plain)


def weight_layouts(model: Model, tokens: int) -> WeightLayouts:
    """Finds the repacked weights that are quicker as they were, on batches of `tokens` or more."""
    by_type: dict[int, list[_Weight]] = {}
    # Both copies are then in use, so the file's has to stay in the page cache.
    has_room = available_memory() > 1.5 * llama.llama_model_size(model.pointer) + _MEASURING_BYTES
    if model.is_repacked and has_room and not model.on_gpu and library.has("ggml_graph_compute_with_ctx"):
        for weight in _repacked_weights(model):
            by_type.setdefault(weight.tensor.type, []).append(weight)
    gaining = [weights for weights in by_type.values() if _gains(weights, 2 * tokens)]
    return WeightLayouts([weight for weights in gaining for weight in weights], tokens)


def _repacked_weights(model: Model) -> list[_Weight]:
    """The repacked weights whose bytes are still mapped. The library unmaps only the two ends of a file."""
    multiplied, others = _weights_in_use(model)
    repacked = [
        tensor for tensor in multiplied if tensor.extra and _buffer_name(tensor.buffer) == b"CPU_REPACK"
    ]
    mapped = [tensor for tensor in multiplied + others if _buffer_name(tensor.buffer) == b"CPU_Mapped"]
    offsets = _file_offsets(model) if repacked else {}
    known = {tensor.data: offsets[tensor.name] for tensor in mapped if tensor.name in offsets}
    starts = {address - offset for address, offset in known.items()}
    if len(starts) != 1:
        return []
    start, still_mapped = starts.pop(), range(min(known.values()), max(known.values()))
    return [
        _Weight(tensor, (tensor.data, tensor.extra), (start + offsets[tensor.name], None))
        for tensor in repacked
        # The output layer sees only a few of a batch's tokens.
        if tensor.name.startswith(b"blk.") and offsets.get(tensor.name, -1) in still_mapped
    ]


def _weights_in_use(model: Model) -> tuple[list[_Tensor], list[_Tensor]]:
    """The weights that are only ever the matrix of a plain product, and the other weights.

    The library has no list of a model's tensors, but shows each operation of a decode to a callback.
    """
    multiplied: set[int] = set()
    others: set[int] = set()

    def note(address: int, asking: bool, _: object) -> bool:
        node = _Tensor.from_address(address)
        first, *rest = node.sources
        (multiplied if _operation_name(node.operation) == b"MUL_MAT" else others).add(first)
        others.update(rest)
        return False

    def weights(addresses: set[int]) -> list[_Tensor]:
        # The rest belong to the context, and go with it.
        tensors = map(_Tensor.from_address, filter(None, addresses))
        return [
            t for t in tensors if t.buffer and not t.view_source and _buffer_usage(t.buffer) == _HOLDS_WEIGHTS
        ]

    with ExitStack() as cleanup:
        # The decode is aborted from the start, because only its plan is of interest.
        raised_flag = library.ggml_init(library.GgmlInitParams(no_alloc=True))
        cleanup.callback(library.ggml_free, raised_flag)
        capture_log()
        cleanup.callback(flush_log, expected=True)
        params = llama.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = 8
        params.n_threads = params.n_threads_batch = 1
        params.cb_eval = llama.ggml_backend_sched_eval_callback(note)
        if context := llama.llama_init_from_model(model.pointer, params):
            cleanup.callback(llama.llama_free, context)
            library.set_abort_callback(context, library.ABORT_CALLBACK, raised_flag)
            token = (c_int32 * 1)(0)
            llama.llama_decode(context, llama.llama_batch_get_one(token, 1))
        return weights(multiplied - others), weights(others)


def _file_offsets(model: Model) -> dict[bytes, int]:
    header = read_header(model.path)
    return {name.encode(): header.data_start + tensor.offset for name, tensor in header.tensors.items()}


def _gains(weights: list[_Weight], tokens: int) -> bool:
    """Times one product in both layouts, alternately and on one thread. The two results also have to agree."""
    weight = sorted(weights, key=lambda each: each.tensor.shape[0] * each.tensor.shape[1])[len(weights) // 2]
    width, height = weight.tensor.shape[:2]
    compute = library.bind("ggml_graph_compute_with_ctx", c_int, c_void_p, c_void_p, c_int)
    # Each run takes its scratch memory from the context, and the library dies if that runs out.
    size = (
        4 * tokens * (width + height) + 2 * _TRIALS * (4 * tokens * width + _SCRATCH_BYTES) + _SCRATCH_BYTES
    )
    context = library.ggml_init(library.GgmlInitParams(mem_size=size))
    seconds, results = {False: math.inf, True: math.inf}, {}
    try:
        inputs, graph = _new_matrix(context, _F32, width, tokens), _new_graph(context)
        _floats(inputs)[:] = np.sin(np.arange(width * tokens))
        product = _multiply(context, ctypes.addressof(weight.tensor), inputs)
        _add_to_graph(graph, product)
        for plain in (True, False) * _TRIALS:
            weight.use(plain)
            began = time.thread_time()
            compute(context, graph, 1)
            seconds[plain] = min(seconds[plain], time.thread_time() - began)
            results[plain] = _floats(product).copy()
    finally:
        weight.use(False)
        library.ggml_free(context)
    agree = np.linalg.norm(results[True] - results[False]) <= 0.05 * np.linalg.norm(results[False])
    return bool(agree) and seconds[True] < _WORTHWHILE * seconds[False]


def _floats(address: int) -> NDArray[np.float32]:
    tensor = _Tensor.from_address(address)
    values = (ctypes.c_float * (tensor.shape[0] * tensor.shape[1])).from_address(tensor.data)
    return np.frombuffer(values, np.float32)
