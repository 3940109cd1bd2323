"""Which of a model's layers go onto which device. This is arithmetic on sizes, and does not call the library.

As llama.cpp counts them, a model's layers are its blocks and then its output. The last ones go onto the devices, a run
of them on each. A mixture's experts are most of its weights, and a token uses few of them, so they are the first to
stay on the CPU. Whole layers come next.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..models.header import Value, read_header
from .files import GgufFiles

EXPERTS = r"ffn_(up|down|gate|gate_up)_(ch|)exps"
_BLOCK = re.compile(r"blk\.(\d+)\.(.*)")
_SPLIT_TRIALS = 16


class Layer(NamedTuple):
    """The bytes of one layer's weights."""

    dense: int
    experts: int = 0


class Offload(NamedTuple):
    """How much of a model is on devices."""

    gpu_layers: int
    cpu_expert_layers: int = 0
    """The first so many layers have their experts on the CPU."""

    def weights(self, layers: Sequence[Layer]) -> list[int]:
        """The bytes on a device, for each layer that is on one."""
        return [
            layer.dense + (layer.experts if index >= self.cpu_expert_layers else 0)
            for index, layer in enumerate(layers)
            if index >= len(layers) - self.gpu_layers
        ]


def read_layers(files: GgufFiles) -> list[Layer]:
    """The embeddings of the input are left out, since they always stay on the CPU."""
    sizes: dict[str, int] = {}
    values: dict[str, Value] = {}
    for path in files.stamps:
        header = read_header(path)
        values |= header.values
        tensors = sorted(header.tensors.items(), key=lambda item: item[1].offset)
        ends = [*(tensor.offset for _, tensor in tensors[1:]), path.stat().st_size - header.data_start]
        sizes |= {name: end - tensor.offset for (name, tensor), end in zip(tensors, ends, strict=False)}
    blocks = files.outline.layers
    # The blocks that predict further tokens count as layers, but are not loaded.
    unused = values.get(f"{values.get('general.architecture')}.nextn_predict_layers")
    loaded = blocks - (unused if isinstance(unused, int) else 0)
    dense, experts = [0] * (blocks + 1), [0] * (blocks + 1)
    for name, size in sizes.items():
        if block := _BLOCK.fullmatch(name):
            if (index := int(block[1])) < loaded:
                (experts if re.match(EXPERTS, block[2]) else dense)[index] += size
        elif "embd" not in name or (name == "token_embd.weight" and "output.weight" not in sizes):
            dense[-1] += size
    return list(map(Layer, dense, experts))


def retreats(layers: Sequence[Layer]) -> Iterator[Offload]:
    """Every way to have less than the whole model on devices, the quickest first. The last has nothing there."""
    with_experts = [index + 1 for index, layer in enumerate(layers) if layer.experts]
    yield from (Offload(len(layers), count) for count in with_experts)
    yield from (Offload(count, max(with_experts, default=0)) for count in range(len(layers) - 1, 0, -1))
    yield Offload(0)


def split(sizes: Sequence[float], rooms: Sequence[float]) -> list[int] | None:
    """How many of these layers each device takes, so that all are about equally full. None if they do not fit."""
    rooms = [max(0, room) for room in rooms]
    if sum(sizes) > sum(rooms):
        return None
    fullness = sum(sizes) / (sum(rooms) or 1)
    for trial in range(_SPLIT_TRIALS + 1):
        limit = fullness + (1 - fullness) * trial / _SPLIT_TRIALS
        if sum(counts := _filled(sizes, [room * limit for room in rooms])) == len(sizes):
            return counts
    return None


def _filled(sizes: Sequence[float], rooms: Sequence[float]) -> list[int]:
    counts, taken = [], 0
    for room in rooms:
        first = taken
        while taken < len(sizes) and (room := room - sizes[taken]) >= 0:
            taken += 1
        counts.append(taken - first)
    return counts
