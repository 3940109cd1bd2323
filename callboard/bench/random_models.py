"""Writes a model of a real shape with random weights. It writes nonsense, at the real model's cost in time and
memory."""

import math
import shutil
import string
from collections.abc import Iterator, Sequence
from itertools import count, islice, product
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter, TokenType
from numpy.typing import NDArray

from .client import BenchError
from .shapes import SHAPES, Shape

PREFIX = "random:"
_CONTROLS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# A block of Q4_0 is a scale in float16, and 32 values from -8 to 7.
_BLOCK_VALUES, _BLOCK_BYTES = 32, 18
_SPREAD_OF_VALUES = 4.6
_SPARE_DISK_BYTES = 2**28


def write_named(name: str, folder: Path) -> Path:
    """`name` is `PREFIX` and one of `SHAPES`."""
    if (shape := SHAPES.get(short := name.removeprefix(PREFIX))) is None:
        raise BenchError(
            f"no shape is called {short!r}. Choose from {', '.join(PREFIX + each for each in SHAPES)}"
        )
    size = sum(math.prod(each) for each in shape.tensors().values()) * _BLOCK_BYTES // _BLOCK_VALUES
    if size + _SPARE_DISK_BYTES > (free := shutil.disk_usage(folder).free):
        raise BenchError(
            f"{name} takes {size / 1e9:.1f} GB, and {folder.parent} has {free / 1e9:.1f}. Set TMPDIR to another folder."
        )
    return write_random_model(folder / f"random-{short}.gguf", shape)


def write_random_model(
    path: Path, shape: Shape, *, quantised: bool = True, empty: bool = False, controls: Sequence[str] = ()
) -> Path:
    """With `empty` the quantised weights are holes in the file, which is enough to measure memory with."""
    writer = GGUFWriter(path, shape.architecture)
    writer.add_name(path.stem)
    for key, value in shape.metadata().items():
        kind = GGUFValueType.UINT32 if isinstance(value, int) else GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, kind)
    _add_vocabulary(writer, shape.vocab_size, [*_CONTROLS, *controls])
    tensors = {
        name: (sizes, quantised and _is_quantised(name, sizes)) for name, sizes in shape.tensors().items()
    }
    for name, (sizes, is_quantised) in tensors.items():
        encoding = GGMLQuantizationType.Q4_0 if is_quantised else GGMLQuantizationType.F32
        writer.add_tensor_info(name, sizes, np.dtype(np.float32), _bytes(sizes, is_quantised), encoding)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    random = np.random.default_rng(0)
    with path.open("r+b") as file:
        end = path.stat().st_size
        for name, (sizes, is_quantised) in tensors.items():
            file.seek(start := writer.ggml_pad(end, writer.data_alignment))
            if not (empty and is_quantised):
                file.write((_blocks(sizes, random) if is_quantised else _floats(name, sizes, random)).data)
            end = start + _bytes(sizes, is_quantised)
        file.truncate(writer.ggml_pad(end, writer.data_alignment))
    return path


def _is_quantised(name: str, sizes: tuple[int, ...]) -> bool:
    is_matrix = len(sizes) > 1 and not name.endswith(".bias")
    return is_matrix and sizes[-1] % _BLOCK_VALUES == 0 and "gate_inp" not in name


def _bytes(sizes: tuple[int, ...], is_quantised: bool) -> int:
    return math.prod(sizes) // _BLOCK_VALUES * _BLOCK_BYTES if is_quantised else 4 * math.prod(sizes)


def _blocks(sizes: tuple[int, ...], random: np.random.Generator) -> NDArray[Any]:
    """Scales of both signs give the weights a mean of 0."""
    size = _bytes(sizes, is_quantised=True)
    blocks = (
        random.bit_generator.random_raw(size // 8 + 1)
        .view(np.uint16)[: size // 2]
        .reshape(-1, _BLOCK_BYTES // 2)
    )
    scale = np.float16(sizes[-1] ** -0.5 / _SPREAD_OF_VALUES).view(np.uint16)
    blocks[:, 0] = blocks[:, 0] & 0x8000 | scale
    return blocks


def _floats(name: str, sizes: tuple[int, ...], random: np.random.Generator) -> NDArray[np.float32]:
    if name.endswith("ssm_a"):
        # The rates at which a recurrent state fades.
        return -np.geomspace(0.002, 0.5, sizes[0], dtype=np.float32)
    if len(sizes) == 1 and not name.endswith(".bias"):
        return np.ones(sizes, np.float32)
    return random.standard_normal(sizes, np.float32) * np.float32(sizes[-1] ** -0.5)


def _add_vocabulary(writer: GGUFWriter, size: int, controls: list[str]) -> None:
    """A token for each byte, then short runs of letters, then the control tokens."""
    stand_ins = map(chr, count(256))
    alphabet = [
        chr(byte) if chr(byte).isprintable() and byte != 32 else next(stand_ins) for byte in range(256)
    ]
    words = list(islice(_words(alphabet[32]), size - len(alphabet) - len(controls)))
    tokens = [*alphabet, *words, *controls]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.NORMAL] * (size - len(controls)) + [TokenType.CONTROL] * len(controls))
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(tokens.index("<|endoftext|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(_TEMPLATE)


def _words(space: str) -> Iterator[str]:
    for length in count(1):
        for letters in product(space + string.ascii_lowercase, *[string.ascii_lowercase] * length):
            yield "".join(letters)
