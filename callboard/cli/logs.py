"""What a command writes to standard error: readable on a terminal, and JSON lines anywhere else."""

import logging
import sys
import time
from typing import Any, Self

import structlog
from tqdm import tqdm

from callboard.engine.log import get_logger

log = get_logger("callboard.cli")

_REPORT_SECONDS = 5.0


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), file=sys.stderr)
        except Exception:
            self.handleError(record)


def configure_logging(level: str) -> None:
    terminal = sys.stderr.isatty()
    processors: list[Any] = [
        structlog.stdlib.add_log_level,
        structlog.stdlib.ExtraAdder(),
        structlog.stdlib.ProcessorFormatter.remove_processors_meta,
        # As plain text: richer tracebacks show local variables, and with them prompts.
        structlog.processors.format_exc_info,
        structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal),
        structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback, sort_keys=False)
        if terminal
        else structlog.processors.JSONRenderer(),
    ]
    handler = _AboveBars() if terminal else logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=processors))
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, logging.getLevelName(level.upper())))
    logging.getLogger("callboard").setLevel(level.upper())
    logging.captureWarnings(True)


class LoadingProgress:
    """An `on_progress` callback: a bar on a terminal, and elsewhere a log event every few seconds."""

    def __init__(self) -> None:
        self._stage: tuple[str, int] | None = None
        self._bar: tqdm[Any] | None = None
        self._report_due = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        # A download may learn its size only once it has begun.
        if (stage, total) != self._stage:
            self.close()
            self._stage, self._report_due = (stage, total), 0.0
            self._bar = _new_bar(stage, total) if sys.stderr.isatty() else None
        if self._bar is not None:
            if done and not total:
                self._bar.bar_format = "{desc}: {n_fmt}B"
            self._bar.update(done - self._bar.n)
        elif time.monotonic() >= self._report_due:
            self._report_due = time.monotonic() + _REPORT_SECONDS
            log.info("progress", stage=stage, done=done, total=total)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _new_bar(stage: str, total: int) -> "tqdm[Any]":
    # Stages count bytes, apart from loading, which counts to 100.
    layout = {0: "{desc}", 100: "{l_bar}{bar}|"}.get(total)
    return tqdm(desc=stage, total=total or None, unit="B", unit_scale=True, leave=False, bar_format=layout)
