"""The quantisations that a conversion can end in."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from callboard.protocols.errors import ModelError

from ..progress import Progress

Quantiser = Callable[[Path, Path, int, Progress], None]
"""Called with a full-precision GGUF, the file to write, and llama.cpp's number for the file type."""

# The smaller ones need an importance matrix.
CONVERTIBLE = (
    *("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M"),
    *("Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16", "F32"),
)
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "FP16": "F16", "FP32": "F32"}


class Quantisation(NamedTuple):
    name: str
    quantise: Quantiser


def canonical(quant: str) -> str:
    return _ALIASES.get(quant.upper(), quant.upper())


def no_quantiser(source: Path, target: Path, file_type: int, progress: Progress) -> None:
    raise ModelError(f"Making {target.name} needs llama.cpp's quantiser, and none was given.")


def quantisation(source: str, quant: str | None, quantise: Quantiser) -> Quantisation | None:
    if quant is None:
        return None
    if canonical(quant) not in CONVERTIBLE:
        raise ModelError(
            f"{source} has no GGUF files, and cannot be converted to {quant}. "
            f"Leave out :{quant}, or write one of: {', '.join(CONVERTIBLE)}."
        )
    return Quantisation(canonical(quant), quantise)
