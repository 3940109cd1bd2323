"""Keeps a mapped model whole when its file is overwritten.

A mapping shows whatever the file holds now, so `cp` over a loaded model changes its answers or ends the process with
SIGBUS. Linux can lease a file to a reader. Whoever then opens that file for writing waits, for up to 45 s, and the
reader is told. In that time we copy the mapped pages into our own memory, move the copy to the same addresses, and
end the lease. The library notices nothing, not even in the middle of a decode.

Only the user that a file belongs to gets a lease, and not on every file system. Without a lease, a model is by
default read and not mapped.
"""

import ctypes
import mmap
import os
import signal
import struct
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from ctypes import c_int, c_long, c_size_t, c_void_p
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from ..log import get_logger
from ..machine import available_memory

if sys.platform == "linux":
    import fcntl

    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = _libc.mremap.restype = c_void_p
    _libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
    _libc.mremap.argtypes = (c_void_p, c_size_t, c_size_t, c_int, c_void_p)
    _libc.munmap.argtypes = (c_void_p, c_size_t)

log = get_logger(__name__)

_F_SETOWN_EX, _F_OWNER_TID = 15, 0
_MAP_FIXED = 0x10
_MREMAP_TO_ADDRESS = 3
_MAP_FAILED = c_void_p(-1).value
_PIECE_BYTES = 2**26
# The kernel's wait is 45 s by default. The rest is for the decode that is running.
_COPY_SECONDS = 35.0
_HEADROOM_BYTES = 64 * 2**20

_leased_files = weakref.WeakSet[FileIO]()


class _Region(NamedTuple):
    address: int
    size: int
    offset: int


class Lease:
    """The lease on one file, with the thread that waits for its end. Raises `OSError` if there is none to be had."""

    def __init__(self, path: Path) -> None:
        if sys.platform != "linux":
            raise OSError("only Linux has leases")
        self.path = path
        self.is_ending = False
        """Whether someone wants to write to the file."""
        self.is_lost = False
        """Whether the weights could not be copied, and now read as zeros."""
        self.lock = threading.Lock()
        """Held while the library maps or unmaps the file."""
        self._regions: list[_Region] = []
        self._file = path.open("rb", buffering=0)
        self._size = os.fstat(self._file.fileno()).st_size
        _leased_files.add(self._file)
        self._closing, self._listening = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="callboard-lease", daemon=True)
        try:
            self._thread.start()
            self._listening.wait()
            # The kernel would send SIGIO to the process. This signal is ignored by default, and goes to our thread.
            fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self._file, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, self._thread.native_id))
            self._mapped_regions()
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def mapping(self) -> Iterator[None]:
        """What the block maps of the file, and leaves mapped, is protected from then on."""
        with self.lock:
            before = self._mapped_regions()
            yield
            self._regions = [region for region in self._mapped_regions() if region not in before]

    @contextmanager
    def unmapping(self) -> Iterator[None]:
        with self.lock:
            self._regions = []
            yield

    def close(self) -> None:
        self._closing.set()
        if self._thread.ident:
            signal.pthread_kill(self._thread.ident, signal.SIGURG)
            self._thread.join()
        self._release()
        self._file.close()

    def _watch(self) -> None:
        """The lease's thread. It waits for a signal: from the kernel for a writer, or from `close` to end."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
        self._listening.set()
        while signal.sigwait([signal.SIGURG]) and not self._closing.is_set():
            if not self.is_ending and fcntl.fcntl(self._file, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
                self.is_ending = True
                with self.lock:
                    self._detach()
                self._release()

    def _detach(self) -> None:
        try:
            self._copy_all()
            log.info("the model's file is being written to, so its weights are now in memory", file=self.path)
        except OSError as error:
            self.is_lost = True
            for address, size, _ in self._regions:
                _new_pages(size, mmap.PROT_READ, address)
            log.error("the model's file is being written to, and its weights are lost", reason=str(error))

    def _copy_all(self) -> None:
        if sum(region.size for region in self._regions) + _HEADROOM_BYTES > available_memory():
            raise OSError("there is no memory for a copy")
        deadline = time.monotonic() + _COPY_SECONDS
        for address, size, offset in self._regions:
            for start in range(0, size, _PIECE_BYTES):
                self._copy(_Region(address + start, min(_PIECE_BYTES, size - start), offset + start))
                if time.monotonic() > deadline:
                    raise OSError("a copy takes too long")

    def _copy(self, region: _Region) -> None:
        """Replaces a region by a copy, read from the file: if we were stopped, the writer may have gone ahead."""
        copy = _new_pages(region.size, mmap.PROT_READ | mmap.PROT_WRITE)
        try:
            count = os.preadv(
                self._file.fileno(), [(ctypes.c_char * region.size).from_address(copy)], region.offset
            )
            # The kernel lists the lease until it ends. The file's times prove nothing: `touch` does not wait.
            if b"LEASE" not in Path(f"/proc/self/fdinfo/{self._file.fileno()}").read_bytes():
                raise OSError("the writer has not waited")
            if count != min(region.size, self._size - region.offset):
                raise OSError("the file could not be read")
            _checked(_libc.mremap(copy, region.size, region.size, _MREMAP_TO_ADDRESS, region.address))
        except OSError:
            _libc.munmap(copy, region.size)
            raise

    def _release(self) -> None:
        # Closing the file is not enough while a new child process still has it too.
        with suppress(OSError):
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _mapped_regions(self) -> list[_Region]:
        name = os.readlink(b"/proc/self/fd/%d" % self._file.fileno()).replace(b"\n", b"\\012")
        regions = []
        for line in Path("/proc/self/maps").read_bytes().split(b"\n"):
            if line.endswith(b" " + name):
                span, _, offset = line.split()[:3]
                start, end = (int(each, 16) for each in span.split(b"-"))
                regions.append(_Region(start, end - start, int(offset, 16)))
        return regions


def lease_all(paths: Iterable[Path], cleanup: ExitStack) -> list[Lease]:
    """A lease on each of a model's files, or on none."""
    with ExitStack() as taken:
        try:
            leases = [taken.enter_context(closing(Lease(path))) for path in paths]
        except OSError as error:
            log.info("the model's file cannot be leased", reason=str(error))
            return []
        cleanup.push(taken.pop_all())
        return leases


def _new_pages(size: int, protection: int, address: int | None = None) -> int:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (_MAP_FIXED if address else 0)
    return _checked(_libc.mmap(address, size, protection, flags, -1, 0))


def _checked(address: int) -> int:
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def _close_inherited_files() -> None:
    """Runs in a forked child, which would keep a lease alive after its parent, with no thread to end the lease."""
    for file in list(_leased_files):
        file.close()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_close_inherited_files)
