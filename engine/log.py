"""Structured logging that stays silent until the host configures `logging`."""

import logging

import structlog

logging.getLogger("callboard").addHandler(logging.NullHandler())


def get_logger(name: str) -> structlog.stdlib.BoundLogger:
    """Events become records of the standard logger `name`, with their fields as `extra`."""
    return structlog.stdlib.BoundLogger(
        logging.getLogger(name),
        processors=[structlog.stdlib.filter_by_level, structlog.stdlib.render_to_log_kwargs],
        context={},
    )
