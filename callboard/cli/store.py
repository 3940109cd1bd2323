"""`callboard pull`, `list` and `rm`: the models that are kept on this machine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import click
from tqdm import tqdm

from callboard.engine.cache.disk.summary import summarize
from callboard.engine.llama.files import files_of
from callboard.engine.llama.quantising import quantise
from callboard.engine.models import store
from callboard.protocols.errors import CallboardError

from .logs import LoadingProgress, configure_logging


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
def pull(models: Sequence[str]) -> None:
    """Download, convert and update models, without loading them."""
    configure_logging("info")
    for model in models:
        with _explained(), LoadingProgress() as progress:
            path, is_updated, is_unchecked = store.pull(model, progress, quantise)
            size = files_of(path).size
        if is_unchecked:
            click.echo(f"Warning: the hub did not offer {model}, so this copy may be out of date.", err=True)
        click.echo(f"{model} ({_size(size)}) {'was updated, and ' if is_updated else ''}is at {path}")


@click.command("list")
@click.option(
    "--cache-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Also show the prompts that this folder holds.",
)
def list_models(cache_dir: Path | None) -> None:
    """Show the downloaded and converted models, with their sizes."""
    with _explained():
        rows = [(each.name, each.kind, _size(each.size)) for each in store.stored()]
        _print_table(("MODEL", "KIND", "SIZE"), rows, "No model has been downloaded or converted.")
        if cache_dir:
            prompts = [
                (
                    each.model,
                    f"{each.tokens:,}",
                    _size(each.size),
                    f"{datetime.fromtimestamp(each.used):%Y-%m-%d %H:%M}",
                )
                for each in summarize(cache_dir)
            ]
            click.echo()
            _print_table(
                ("PROMPTS OF", "TOKENS", "SIZE", "LAST USED"), prompts, f"{cache_dir} holds no prompts."
            )


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
def rm(models: Sequence[str]) -> None:
    """Remove models, by the names that `list` shows."""
    for model in models:
        with _explained():
            for each in store.remove(model):
                click.echo(f"Removed {each.name} ({each.kind}, {_size(each.size)})")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (CallboardError, OSError) as error:
        raise click.ClickException(str(error)) from None


def _print_table(header: Sequence[str], rows: Sequence[Sequence[str]], if_empty: str) -> None:
    if not rows:
        click.echo(if_empty)
        return
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _size(size: int) -> str:
    return str(tqdm.format_sizeof(size, "B"))
