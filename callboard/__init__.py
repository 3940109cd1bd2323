"""Share one llama.cpp model between many callers, on asyncio or trio.

What this module, `callboard.protocols` and `callboard.testing` export is public. The rest is internal.
"""

from callboard.engine.hooks import Hooks
from callboard.engine.policy import Job, Policy

from .asgi import create_app
from .calls import Ranked
from .client import Client
from .in_process import http_client
from .local import Engine
from .protocols.channel import Channel
from .protocols.errors import (
    CallboardError,
    ContextOverflowError,
    InvalidOutputError,
    InvalidRequestError,
    ModelError,
    OverloadedError,
    RequestTimeoutError,
    ToolError,
    UnavailableError,
)
from .protocols.limits import Limits
from .protocols.replies import Choice, Reply
from .streams import Stream
from .sync.calls import SyncClient, SyncEngine
from .sync.results import SyncChannel, SyncReply, SyncStream

__version__ = "0.2.0"

__all__ = [
    "CallboardError",
    "Channel",
    "Choice",
    "Client",
    "ContextOverflowError",
    "Engine",
    "Hooks",
    "InvalidOutputError",
    "InvalidRequestError",
    "Job",
    "Limits",
    "ModelError",
    "OverloadedError",
    "Policy",
    "Ranked",
    "Reply",
    "RequestTimeoutError",
    "Stream",
    "SyncChannel",
    "SyncClient",
    "SyncEngine",
    "SyncReply",
    "SyncStream",
    "ToolError",
    "UnavailableError",
    "create_app",
    "http_client",
]
