"""A stand-in for a graphics card of a given size: llama.cpp's RPC worker on loopback, computing on the CPU.

To llama.cpp it is a GPU: it has memory of its own, runs whole graphs, and ignores the abort flag.
Run as a program, it takes a port, a size in MiB and a number of threads.
"""

import ctypes
import socket
import subprocess
import sys
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_size_t, c_void_p
from typing import NamedTuple


class Card(NamedTuple):
    address: str
    process: subprocess.Popen


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def card(mebibytes, threads=1):
    from tests.support.probes import wait_until

    address = free_address()
    command = [sys.executable, "-P", __file__, address, str(mebibytes), str(threads)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: process.poll() is not None or _listens(address))
            assert process.poll() is None, "llama.cpp was built without its RPC backend"
            yield Card(address, process)
        finally:
            process.kill()


def _listens(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def _serve(address, capacity, threads):
    import llama_cpp

    def function(name, result, *arguments):
        return CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))

    def table(pointer):
        """Devices, buffer types and buffers each begin with their functions."""
        return ctypes.cast(pointer, POINTER(c_void_p))

    cpu = function("ggml_backend_dev_by_type", c_void_p, ctypes.c_int)(0)
    buffer_type = function("ggml_backend_cpu_buffer_type", c_void_p)()
    allocation, release = CFUNCTYPE(c_void_p, c_void_p, c_size_t), CFUNCTYPE(None, c_void_p)
    really_allocate, buffers = allocation(table(buffer_type)[1]), {}

    def free_bytes():
        return capacity - sum(size for size, _ in buffers.values())

    @CFUNCTYPE(None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
    def report(device, free, total):
        free[0], total[0] = free_bytes(), capacity

    @release
    def give_back(buffer):
        buffers.pop(buffer)[1](buffer)

    @allocation
    def allocate(kind, size):
        if buffer := size <= free_bytes() and really_allocate(kind, size):
            buffers[buffer] = size, release(table(buffer)[0])
            table(buffer)[0] = ctypes.cast(give_back, c_void_p)
        return buffer or None

    table(cpu)[2], table(buffer_type)[1] = ctypes.cast(report, c_void_p), ctypes.cast(allocate, c_void_p)
    start = function("ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)
    start(address.encode(), None, threads, 1, (c_void_p * 1)(cpu))


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]) * 2**20, int(sys.argv[3]))
