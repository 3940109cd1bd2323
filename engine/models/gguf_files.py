"""What GGUF file names mean: shards, quantisations, and companions that are not models."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from callboard.protocols.errors import ModelError

from .quants import canonical

_SHARD = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_PROJECTOR = re.compile(r"(^|[-_.])mmproj", re.IGNORECASE)
# Heads for speculative decoding, which cannot run alone.
_DRAFT_HEAD = re.compile(r"^(mtp|eagle3|dflash|dspark)[-_.]", re.IGNORECASE)
_IMATRIX = re.compile(r"(^|[-_.])imatrix\.gguf$", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|MXFP4(?:_MOE)?)(?![A-Z0-9])"
)
# The usual balance of size and quality first, then its neighbours, then the large ones.
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_K", "Q4_0", "IQ4_XS", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16")
_PREFERRED_PROJECTORS = ("F16", "BF16", "Q8_0", "F32")
# As in "mmproj-F16.gguf" and "mmproj-model-f16.gguf", which name no model.
GENERIC_FAMILIES = frozenset({"", "MODEL"})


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


def projectors_among(names: Iterable[str]) -> list[str]:
    files = {name: PurePosixPath(name).name for name in names}
    return sorted(name for name, file in files.items() if _is_gguf(file) and _PROJECTOR.search(file))


def _is_gguf(name: str) -> bool:
    return not name.startswith(".") and name.lower().endswith(".gguf")


def _is_model(name: str) -> bool:
    if not _is_gguf(name) or _PROJECTOR.search(name) or _DRAFT_HEAD.search(name):
        return False
    # "model-Q4_K_M-imatrix.gguf" is a model that was made with an importance matrix.
    return not _IMATRIX.search(name) or bool(_QUANT.search(name.upper()))


def stem_of(name: str) -> str:
    return PurePosixPath(_SHARD.sub(r"\2", name)).stem


def quant_of(name: str) -> str:
    """The quantisation in a file's name or folder, or else the name itself."""
    found: list[str] = _QUANT.findall(name.upper())
    return found[-1] if found else stem_of(name)


def family_of(name: str) -> str:
    """What a model's files and its projectors have in common."""
    return family_in(stem_of(name))


def family_in(title: str) -> str:
    return re.sub(r"[\W_]", "", _QUANT.sub("", title.upper()).replace("MMPROJ", ""))


def _first_of(names: list[str], quants: Iterable[str]) -> str | None:
    by_length = sorted(names, key=len)
    for quant in quants:
        wanted = quant.upper().removesuffix(".GGUF")
        exact = [name for name in by_length if wanted in (quant_of(name).upper(), stem_of(name).upper())]
        if found := exact or [name for name in by_length if _plain(quant_of(name)) == canonical(wanted)]:
            return found[0]
    return None


def _plain(quant: str) -> str:
    """The name without a variant's marks. A variant stands in where the plain quantisation is missing."""
    return canonical(quant.removeprefix("UD-").removesuffix("_MOE"))


def choose_projector(projectors: list[str], model: str) -> str | None:
    """The projector that bears the model's name, or else any, unless the projectors are for several models."""
    own = [name for name in projectors if family_of(name) == family_of(model)]
    if not own and len({family_of(name) for name in projectors} - GENERIC_FAMILIES) > 1:
        return None
    return _first_of(own or projectors, _PREFERRED_PROJECTORS) or min(own or projectors, default=None)


def choose_quant(repo: str, models: list[str], quant: str | None) -> str:
    if chosen := _first_of(models, [quant] if quant else _PREFERRED):
        return chosen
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
