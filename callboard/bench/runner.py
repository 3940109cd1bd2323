"""Carries out a plan's jobs. A workload that fails is recorded, and the rest go on."""

import asyncio
import json
import platform
import secrets
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from . import pictures, servers
from .catalog import Workload
from .client import BenchError, Client
from .plan import DEFAULT_MODEL, Job, Options
from .results import Results, Run, this_hardware
from .session import Session

Announce = Callable[[Job, Workload], None]


class Runner:
    """Finds the models and checks the URL and the peer at once, so that a mistake costs no time."""

    def __init__(self, options: Options, jobs: list[Job], folder: Path) -> None:
        """`folder` takes a model with random weights."""
        self._options = options
        self._remote = Client(options.url, options.api_key) if options.url else None
        # A server behind a URL remembers earlier benchmarks, so it must get prompts that it has not seen.
        self._seed = secrets.randbits(31) if self._remote else 0
        versions = {name: version(name) for name in ("callboard", "llama-cpp-python")}
        versions["python"] = platform.python_version()
        if options.peer:
            versions["llama-server"] = servers.peer_version(options.peer)
        name = options.model or DEFAULT_MODEL
        models = {job.group.name: job.group.model(name) for job in jobs if not self._is_remote(job)}
        found = {model: _resolve(model, folder) for model in dict.fromkeys(models.values())}
        self._files = {group: found[model] for group, model in models.items()}
        self._model = asyncio.run(self._remote_model(self._remote)) if self._remote else name
        self.results = Results(
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            hardware=this_hardware(),
            versions=versions,
            model=_portable(self._model),
            url=self._remote.url if self._remote else None,
            threads=options.threads,
            pairs=options.pairs,
            clients=options.clients,
        )

    def execute(self, job: Job, announce: Announce) -> Run:
        seed = hash((self._seed, job.pair, sum(job.group.name.encode()))) % 2**31
        run = Run(pair=job.pair, group=job.group.name, side=job.side, seed=seed)
        started = perf_counter()
        try:
            if self._remote and self._is_remote(job):
                asyncio.run(self._drive(job, run, announce, self._remote, self._model, None))
            elif all(workload.run for workload in job.workloads):
                self._on_own_server(job, run, announce)
            else:
                self._in_process(job, run, announce)
        except BenchError as error:
            for workload in job.workloads:
                if not any(metric.partition(".")[0] == workload.name for metric in run.metrics):
                    run.errors.setdefault(workload.name, str(error))
        run.seconds = round(perf_counter() - started, 2)
        self.results.runs.append(run)
        return run

    def _is_remote(self, job: Job) -> bool:
        return self._remote is not None and job.side == "subject"

    async def _remote_model(self, client: Client) -> str:
        # With a peer, --model names the peer's file, and the server says what it calls its own.
        model = None if self._options.peer else self._options.model
        async with bounded(min(30, self._options.workload_seconds)):
            return (await Session.open(client, model, self._seed)).model

    def _on_own_server(self, job: Job, run: Run, announce: Announce) -> None:
        model, threads = self._files[job.group.name], self._options.threads
        if self._options.peer and job.side != "subject":
            command = servers.peer_command(self._options.peer, job.side, job.group, model, threads)
        else:
            command = servers.own_command(job.group, model, threads)
        if job.group.vision:
            command += ["--mmproj", str(_projector())]
        with TemporaryDirectory() as cache:
            if job.group.chat_template:
                (template := Path(cache, "template.jinja")).write_text(
                    job.group.chat_template, encoding="utf-8"
                )
                command += ["--chat-template-file", str(template)]
            if earlier := job.group.earlier:
                command += ["--cache-dir", cache] if job.side == "subject" else []
                workloads = tuple(replace(workload, run=earlier) for workload in job.workloads)
                self._serve(command, replace(job, workloads=workloads), run, announce)
            run.command = [_portable(argument) for argument in command]
            self._serve(command, job, run, announce)

    def _serve(self, command: list[str], job: Job, run: Run, announce: Announce) -> None:
        with servers.serving(command) as server:
            asyncio.run(self._drive(job, run, announce, server.client, None, server.resident_mb))
            with suppress(BenchError):
                run.resident_mb = round(server.resident_mb(), 1)

    async def _drive(
        self,
        job: Job,
        run: Run,
        announce: Announce,
        client: Client,
        model: str | None,
        resident_mb: Callable[[], float] | None,
    ) -> None:
        limit, generates = self._options.workload_seconds, not job.group.embedding
        async with bounded(limit):
            session = await Session.open(client, model, run.seed, resident_mb)
            if job.group.vision:
                session = pictures.with_text_prompts(session, run.seed)
            if generates:
                await session.warm_up()
        run.exact_tokens = session.tokenizes or job.group.vision
        for workload in job.workloads:
            assert workload.run
            announce(job, workload)
            if generates:
                async with bounded(limit):
                    await session.settle()
            try:
                async with bounded(limit):
                    run.metrics |= await workload.run(session)
            except BenchError as error:
                run.errors[workload.name] = str(error)

    def _in_process(self, job: Job, run: Run, announce: Announce) -> None:
        limit = self._options.workload_seconds
        for workload in job.workloads:
            announce(job, workload)
            command = [
                sys.executable,
                "-m",
                "callboard.bench.inprocess",
                workload.name,
                str(self._files[job.group.name]),
            ]
            try:
                done = subprocess.run(command, capture_output=True, text=True, timeout=limit, check=True)
                run.metrics |= json.loads(done.stdout)
            except subprocess.CalledProcessError as error:
                run.errors[workload.name] = f"exit status {error.returncode}: {error.stderr[-300:].strip()}"
            except subprocess.TimeoutExpired:
                run.errors[workload.name] = f"not finished after {limit:g} s"


@asynccontextmanager
async def bounded(seconds: float) -> AsyncIterator[None]:
    """Raises a hang, or the failures of several requests at once, as one `BenchError`."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise BenchError(f"not finished after {seconds:g} s") from None
    except ExceptionGroup as group:
        first: Exception = group
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        raise first from None


def _resolve(name: str, folder: Path) -> Path:
    # Imported late: a benchmark of a URL needs none of the engine.
    from callboard.engine.llama.files import find_model

    from . import random_models

    if name.startswith(random_models.PREFIX):
        return random_models.write_named(name, folder)
    return find_model(name, lambda *progress: None)


def _projector() -> Path | None:
    from callboard.engine.models.projectors import resolve_projector

    return resolve_projector(pictures.VISION_MODEL)


def _portable(argument: str) -> str:
    """Results get published, so they name files without their folders."""
    return Path(argument).name if Path(argument).is_absolute() else argument
