"""`callboard doctor`: what Callboard would run on, and what to do about each problem."""

import os
import platform
import shutil
import sys
from pathlib import Path
from typing import Any

import click
import psutil
from click.core import ParameterSource
from huggingface_hub.constants import HF_HUB_CACHE

from callboard import __version__
from callboard.engine import machine
from callboard.engine.llama import binding
from callboard.engine.llama.child import ChildDiedError
from callboard.engine.llama.files import ModelFiles, find_files
from callboard.engine.llama.inspection import Library, inspect_library
from callboard.engine.llama.mapping import Lease
from callboard.engine.llama.starting import fitted_to_memory
from callboard.engine.llama.trial import try_model
from callboard.engine.models.cache import cache_root
from callboard.engine.settings import Settings
from callboard.protocols.errors import ModelError

from .engine_options import EngineCommand, engine_options
from .logs import LoadingProgress, configure_logging

# llama.cpp's names for instruction sets, and Linux's.
_FLAGS = {
    **{
        name: name.lower()
        for name in ("SSSE3", "AVX", "AVX2", "F16C", "FMA", "BMI2", "AVX_VNNI", "SVE", "SME")
    },
    **{name: name.lower() for name in ("AVX512_VNNI", "AVX512_BF16", "AMX_INT8")},
    "SSE3": "pni",
    "AVX512": "avx512f",
    "AVX512_VBMI": "avx512vbmi",
    "NEON": "asimd",
    "FP16_VA": "asimdhp",
    "DOTPROD": "asimddp",
    "MATMUL_INT8": "i8mm",
}
_WORTH_A_BUILD = ("AVX2", "AVX512", "AMX_INT8", "DOTPROD", "MATMUL_INT8")
_BACKENDS_WITHOUT_GPU = ("CPU", "BLAS", "RPC")
# A file that a GPU's driver makes, with the maker and the option that builds a backend for it.
_DRIVERS = (
    ("/dev/nvidiactl", "NVIDIA", "GGML_CUDA=ON"),
    ("/usr/lib/wsl/lib/libcuda.so", "NVIDIA", "GGML_CUDA=ON"),
    ("C:/Windows/System32/nvcuda.dll", "NVIDIA", "GGML_CUDA=ON"),
    ("/dev/kfd", "AMD", "GGML_VULKAN=ON"),
)
_LITTLE_MEMORY = 2**30
_LITTLE_DISK = 2 * 2**30


class _Report:
    def __init__(self) -> None:
        self.problems = 0

    def fact(self, label: str, text: object) -> None:
        click.echo(f"{label:<18}{text}")

    def advice(self, text: str) -> None:
        """For what works, but could work better."""
        click.secho(f"  Advice: {text}", fg="yellow")

    def problem(self, text: object) -> None:
        self.problems += 1
        click.secho(f"  Problem: {text}", fg="red")


@click.command(cls=EngineCommand)
@click.argument("source", metavar="[MODEL]", required=False)
@engine_options
def doctor(source: str | None, engine_arguments: list[dict[str, Any]]) -> None:
    """Check the installation and the machine, and try MODEL in a child process.

    The flags are those of `serve`, so that the trial has the same settings. Exits with 1 if there is a problem.
    """
    has_flag = click.get_current_context().get_parameter_source("model") is not ParameterSource.DEFAULT
    if source and has_flag:
        raise click.UsageError("give the model once, as MODEL or with --model")
    try:
        models = [Settings(**{**each, "model": source or each["model"]}) for each in engine_arguments]
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    configure_logging("warning")
    report = _Report()
    report.fact(
        "Callboard", f"{__version__}, on Python {platform.python_version()} and {platform.platform()}"
    )
    _check_library(report)
    _check_machine(report)
    _check_folder(report, "Model cache", cache_root(), "CALLBOARD_CACHE")
    _check_folder(report, "Download cache", Path(HF_HUB_CACHE), "HF_HOME")
    if folder := models[0].cache_dir:
        _check_folder(report, "Prompt cache", Path(folder).expanduser().absolute(), "--cache-dir")
    for settings in models if source or has_flag else []:
        _check_model(report, settings)
    if report.problems:
        click.echo(f"Found {report.problems} problem{'s' * (report.problems > 1)}.")
        sys.exit(1)
    click.echo("Found no problem." + ("" if source or has_flag else " To try a model too, give its name."))


def _check_library(report: _Report) -> None:
    try:
        library = inspect_library()
    except ModelError as error:
        report.fact(binding.NAME, "does not work")
        report.problem(f"{error}. {_rebuild()}" if isinstance(error, ChildDiedError) else error)
        return
    report.fact(binding.NAME, f"{library.version}, in {binding.files()[-1].parent}")
    report.fact("Backends", ", ".join(library.backends))
    _check_gpus(report, library)
    report.fact("Instruction sets", ", ".join(name for name in library.features if name in _FLAGS) or "none")
    if flags := machine.processor().flags:
        if missing := [name for name in library.features if name in _FLAGS and _FLAGS[name] not in flags]:
            report.problem(f"llama.cpp uses {', '.join(missing)}, which this processor lacks. {_rebuild()}")
        elif unused := [
            name for name in _WORTH_A_BUILD if _FLAGS[name] in flags and name not in library.features
        ]:
            report.advice(
                f"llama.cpp would be quicker with this processor's {', '.join(unused)}. {_rebuild()}"
            )


def _check_gpus(report: _Report, library: Library) -> None:
    for name, free, total in library.gpus:
        report.fact("GPU", f"{name}, with {_size(free)} free of {_size(total)}")
    if library.gpus:
        return
    report.fact("GPU", "none")
    if backends := [name for name in library.backends if name not in _BACKENDS_WITHOUT_GPU]:
        report.advice(
            f"llama.cpp has a backend for {' and '.join(backends)}, but finds no device. Check the driver, that a "
            "container is given the GPU, and variables such as CUDA_VISIBLE_DEVICES."
        )
    elif driver := next((each for each in _DRIVERS if os.path.exists(each[0])), None):
        report.advice(
            f"llama.cpp was built without a backend for this {driver[1]} GPU. {_rebuild(driver[2])}"
        )
    else:
        report.fact("", "llama.cpp was built without a GPU backend, and no GPU's driver was seen")


def _check_machine(report: _Report) -> None:
    report.fact("Processor", machine.processor().name)
    report.fact("Cores", f"{machine.available_cores()} for computing, of {os.cpu_count()} logical ones")
    free = machine.available_memory()
    report.fact(
        "Memory", f"{_size(free)} available to this process, of {_size(psutil.virtual_memory().total)}"
    )
    if free < _LITTLE_MEMORY:
        report.advice("only small models fit. Close other programs, or raise the container's limit.")


def _check_folder(report: _Report, label: str, folder: Path, setting: str) -> None:
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    free = shutil.disk_usage(existing).free
    report.fact(label, f"{folder}, with {_size(_bytes_in(folder))} used and {_size(free)} free")
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        report.problem(f"nothing can be written there. Choose another folder with {setting}.")
    elif free < _LITTLE_DISK:
        report.advice(
            f"the disk is nearly full. Free some with `callboard rm`, or move the folder with {setting}."
        )


def _check_model(report: _Report, settings: Settings) -> None:
    report.fact("Model", settings.model)
    try:
        with LoadingProgress() as progress:
            files = find_files(settings, progress)
            tried = try_model(files, fitted_to_memory(files, settings), progress, again=True)
    except (ModelError, OSError) as error:
        report.problem(error)
        return
    report.fact("Trial", f"passed, with {_listed(tried.files)}")
    if tried.warning:
        report.problem(tried.warning)
    if files.projector and not tried.files.projector:
        report.problem(
            f"the model takes no images, because {files.projector.path} failed. Get that file again."
        )
    if settings.mmap is None:
        try:
            Lease(files.weights.path).close()
        except OSError as error:
            report.advice(
                f"the weights are read into memory and not mapped, because the file cannot be leased ({error}). "
                "If it is never overwritten, --mmap starts sooner and shares them between processes."
            )


def _listed(files: ModelFiles) -> str:
    return " and ".join(f"{each.path} ({_size(each.size)})" for each in files.all())


def _rebuild(*options: str) -> str:
    return f"To build it again, run: {binding.rebuild_command(*options)}"


def _bytes_in(folder: Path) -> int:
    """A link counts as nothing, since the Hugging Face cache has one to each of its files."""
    paths = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    return sum(path.stat().st_size for path in paths if path.is_file() and not path.is_symlink())


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
