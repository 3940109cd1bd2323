"""`callboard bench`."""

import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
from tqdm import tqdm

from callboard.bench.catalog import NAMES, REPLAYS, Workload
from callboard.bench.chart import render_chart
from callboard.bench.client import BenchError
from callboard.bench.plan import DEFAULT_MODEL, Job, Options, plan
from callboard.bench.results import Results, load, save
from callboard.bench.runner import Runner
from callboard.bench.shapes import SHAPES
from callboard.bench.table import render_table
from callboard.protocols.errors import CallboardError

from .engine_options import Seconds

_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
_INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
_POSITIVE = click.IntRange(min=1)


@click.command(epilog=f"Workloads: {', '.join([*NAMES, *REPLAYS])}.\n\nShapes: {', '.join(SHAPES)}.")
@click.option(
    "--model",
    "-m",
    help=f"The model, or random:SHAPE for random weights. [default: {DEFAULT_MODEL}, or the first that --url lists]",
)
@click.option("--url", help="Measure this OpenAI-compatible server instead of starting Callboard.")
@click.option("--api-key", help="The key for --url.")
@click.option("--peer", type=_INPUT, help="A llama-server program to compare with.")
@click.option(
    "--threads", "-t", type=_POSITIVE, default=2, show_default=True, help="For each server started."
)
@click.option("--pairs", type=_POSITIVE, default=5, show_default=True, help="How often each side runs.")
@click.option("--only", multiple=True, metavar="NAMES", help="Run only these workloads, separated by commas.")
@click.option("--clients", type=click.IntRange(1, 512), help="Simulate this many behind one system prompt.")
@click.option(
    "--trace", type=_INPUT, help="Replay the arrivals in this CSV, in the format of Azure's traces."
)
@click.option(
    "--stretch",
    type=Seconds(0, 1000),
    default=2.0,
    show_default=True,
    help="Seconds for each of the trace's.",
)
@click.option("--conversations", type=_INPUT, help="Replay the conversations in this JSON file.")
@click.option("--json", "json_path", type=_OUTPUT, help="Write the settings and every run to this file.")
@click.option("--chart", type=_OUTPUT, help="Draw the results in this SVG file.")
@click.option("--load", "saved", type=_INPUT, help="Report on a file from --json, and run nothing.")
def bench(
    only: tuple[str, ...],
    peer: Path | None,
    json_path: Path | None,
    chart: Path | None,
    saved: Path | None,
    **settings: Any,
) -> None:
    """Measure Callboard or another server, alone or alternating with llama-server.

    Exits with 1 if a workload could not be measured.
    """
    names = tuple(name.strip() for listed in only for name in listed.split(","))
    options = Options(only=names, peer=peer and peer.absolute(), **settings)
    try:
        for path in filter(None, (json_path, chart)):
            if not path.parent.is_dir():
                raise BenchError(f"cannot write {path}: there is no such folder")
        results = load(saved) if saved else _measure(options, json_path)
        click.echo(render_table(results))
        if json_path:
            save(results, json_path)
        if chart:
            chart.write_text(render_chart(results), encoding="utf-8")
    except (BenchError, CallboardError, OSError) as error:
        raise click.ClickException(str(error)) from None
    if not saved and any(run.errors for run in results.runs):
        sys.exit(1)


def _measure(options: Options, json_path: Path | None) -> Results:
    jobs = plan(options)
    # Being terminated must unwind as Ctrl-C does, or the server under test would be left running.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with TemporaryDirectory() as folder:
            runner = Runner(options, jobs, Path(folder))
            _run_jobs(runner, jobs, json_path)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return runner.results


def _run_jobs(runner: Runner, jobs: list[Job], json_path: Path | None) -> None:
    """Shows a bar on a terminal, and a line for each job anywhere. What is done so far is always saved."""
    results = runner.results
    with tqdm(jobs, unit="run", leave=False, disable=None, smoothing=0) as bar:

        def announce(job: Job, workload: Workload) -> None:
            bar.set_description(f"{results.label(job.side)}: {workload.name}")

        for job in bar:
            run = runner.execute(job, announce)
            outcome = "".join(f"\n  {name} failed: {message}" for name, message in run.errors.items())
            heading = f"pair {job.pair + 1}/{results.pairs}, {job.group.name}, {results.label(job.side)}"
            bar.write(f"{heading}: {run.seconds:.1f} s{outcome}", file=sys.stderr)
            if json_path:
                save(results, json_path)
