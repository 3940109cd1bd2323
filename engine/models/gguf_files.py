"""What GGUF file names mean: shards, quantisations, and companions that are not models."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from callboard.protocols.errors import ModelError

_SHARD = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|^mtp-|(^|[-_.])imatrix\.gguf$", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|MXFP4(?:_MOE)?)(?![A-Z0-9])"
)
# The usual balance of size and quality first, then its neighbours, then the large ones.
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_K", "Q4_0", "IQ4_XS", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16")


def shards_of(name: str) -> list[str]:
    """Every file of the model that `name` is part of, in order."""
    match = _SHARD.search(name)
    if match is None or int(match[1]) == 0:
        return [name]
    stem = name[: match.start()]
    return [f"{stem}-{number:05}-of-{match[1]}{match[2]}" for number in range(1, int(match[1]) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """One name for each model: its only file, or its first shard."""
    return sorted({shards_of(name)[0] for name in names if _is_model(PurePosixPath(name).name)})


def _is_model(name: str) -> bool:
    if name.startswith(".") or not name.lower().endswith(".gguf"):
        return False
    # "model-Q4_K_M-imatrix.gguf" is a model that was made with an importance matrix.
    return not _COMPANION.search(name) or ("imatrix" in name.lower() and bool(_QUANT.search(name.upper())))


def stem_of(name: str) -> str:
    return PurePosixPath(_SHARD.sub(r"\2", name)).stem


def quant_of(name: str) -> str:
    """The quantisation in a file's name or folder, or else the name itself."""
    found: list[str] = _QUANT.findall(name.upper())
    return found[-1] if found else stem_of(name)


def choose_quant(repo: str, models: list[str], quant: str | None) -> str:
    by_length = sorted(models, key=len)
    for wanted in [quant.upper()] if quant else _PREFERRED:
        for name in by_length:
            if wanted.removesuffix(".GGUF") in (quant_of(name).upper(), stem_of(name).upper()):
                return name
    if quant is None and len(models) == 1:
        return models[0]
    available = ", ".join(sorted({quant_of(name) for name in models}))
    problem = f"has no {quant} file" if quant else "has none of the usual quantisations"
    raise ModelError(f"{repo} {problem}. Write {repo}:QUANT with one of: {available}.")


def first_shard(path: Path) -> Path:
    """Check that all of a model's files are there and are GGUF, and return the one to load."""
    shards = [path.with_name(name) for name in shards_of(path.name)]
    for shard in shards:
        if not shard.is_file():
            raise ModelError(f"The model is split into {len(shards)} files, and {shard} is missing.")
        _check_magic(shard)
    return shards[0]


def _check_magic(path: Path) -> None:
    with path.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"GGUF"):
        return
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if path.suffix in (".safetensors", ".json"):
        raise ModelError(f"{path} is not a GGUF file. To convert a safetensors model, give its folder.")
    raise ModelError(
        f"{path} is not a GGUF file: {'it starts with other bytes' if start else 'it is empty'}."
    )
