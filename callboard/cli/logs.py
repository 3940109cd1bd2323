"""What a command writes to standard error: readable on a terminal, and JSON lines anywhere else."""

import logging
import sys
import time
from typing import Any, Self

import structlog
from tqdm import tqdm

from callboard.engine.log import get_logger
from callboard.progress_bar import ProgressBar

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


class LoadingProgress(ProgressBar):
    """Where there is no terminal for a bar, it logs an event every few seconds."""

    _reported: tuple[str, float] = ("", 0.0)

    def __call__(self, stage: str, done: int, total: int) -> None:
        last_stage, at = self._reported
        if sys.stderr.isatty():
            super().__call__(stage, done, total)
            if done == total == 100:
                # After `--idle-unload`, nothing else would take the bar away.
                self.close()
        elif stage != last_stage or time.monotonic() >= at + _REPORT_SECONDS:
            self._reported = stage, time.monotonic()
            log.info("progress", stage=stage, done=done, total=total)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
