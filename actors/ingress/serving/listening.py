"""Opens listening sockets. They are bound before the model loads, so that a taken address fails at once."""

import errno
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_BACKLOG = 2048
# A peer that takes nothing of what we send for this long is dropped.
_STALLED_MILLISECONDS = 120_000
_OWNER_ONLY = 0o600


def listen_on_tcp(host: str, port: int) -> socket.socket:
    """Accepted connections inherit the options."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    both = host == "::" and socket.has_dualstack_ipv6()
    listener = socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        with suppress(OSError):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_MILLISECONDS)
    return listener


@contextmanager
def listen_on_unix(path: str) -> Iterator[socket.socket]:
    """Only the owner can connect. The file is removed on the way out."""
    if not hasattr(socket, "AF_UNIX"):
        raise OSError(errno.EAFNOSUPPORT, "This system has no Unix sockets: use --protocol-port")
    _remove_if_stale(path)
    with socket.socket(socket.AF_UNIX) as listener:
        # Linux creates the file with this mode. Elsewhere it is enough that nobody gets in before `listen`.
        with suppress(OSError):
            os.fchmod(listener.fileno(), _OWNER_ONLY)
        listener.bind(path)
        ours = os.stat(path)
        try:
            os.chmod(path, _OWNER_ONLY)
            listener.listen(_BACKLOG)
            yield listener
        finally:
            with suppress(OSError):
                if os.path.samestat(ours, os.stat(path)):
                    os.unlink(path)


def _remove_if_stale(path: str) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise OSError(errno.EEXIST, "It exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    os.unlink(path)
