"""Structured logging that stays silent until the host configures `logging`."""

import logging
import warnings

import structlog

logging.getLogger("callboard").addHandler(logging.NullHandler())


def get_logger(name: str) -> structlog.stdlib.BoundLogger:
    """Events become records of the standard logger `name`, with their fields as `extra`."""
    return structlog.stdlib.BoundLogger(
        logging.getLogger(name),
        processors=[structlog.stdlib.filter_by_level, structlog.stdlib.render_to_log_kwargs],
        context={},
    )


def warn(message: str) -> None:
    """For what the user has to know. Where nothing reads our log, it is a `RuntimeWarning` too."""
    get_logger("callboard.engine").warning(message)
    loggers = map(logging.getLogger, ("callboard.engine", "callboard", None))
    if all(isinstance(handler, logging.NullHandler) for logger in loggers for handler in logger.handlers):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
