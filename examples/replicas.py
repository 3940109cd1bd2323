"""Two replicas behind vllm-router, all on loopback: python examples/replicas.py [--model M] [--port P]

Needs the `router` extra. Other flags go to `callboard serve`. Ctrl-C stops everything.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress

REPLICAS = 2
ROUTER_START_SECONDS = 60


def start(cleanup: ExitStack, *arguments: str, stdout: int) -> subprocess.Popen[str]:
    process = cleanup.enter_context(
        subprocess.Popen([sys.executable, "-m", *arguments], stdout=stdout, text=True)
    )
    cleanup.callback(process.terminate)
    return process


def start_replica(cleanup: ExitStack, flags: list[str]) -> str:
    # Replicas on one machine must split its cores: compute threads that compete are many times slower.
    threads = str(max(1, (os.cpu_count() or 1) // (2 * REPLICAS)))
    process = start(
        cleanup, "callboard", "serve", "--port", "0", "--threads", threads, *flags, stdout=subprocess.PIPE
    )
    assert process.stdout
    announcement = process.stdout.readline()
    if not announcement:
        sys.exit("a replica did not start")
    url = announcement.split()[-1]
    print(f"replica {url} has process id {process.pid}", flush=True)
    return url


def start_router(cleanup: ExitStack, port: int, replicas: list[str]) -> subprocess.Popen[str]:
    flags = f"--host 127.0.0.1 --port {port} --policy cache_aware --log-level warning"
    flags += f" --prometheus-host 127.0.0.1 --prometheus-port {free_port()} --worker-startup-check-interval 1"
    # By default the router would use up a request's retries on a dead replica before it gave up on it.
    flags += " --cb-failure-threshold 2 --cb-timeout-duration-secs 5 --health-check-interval-secs 2"
    router = start(cleanup, "vllm_router.launch_router", *flags.split(), "--worker-urls", *replicas, stdout=2)
    deadline = time.monotonic() + ROUTER_START_SECONDS
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while router.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health", timeout=1):
            return router
        time.sleep(0.1)
    sys.exit('the router did not start; install it with: pip install ".[router]"')


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080, help="the router's port; 0 picks a free one")
    options, serve_flags = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        replicas = [start_replica(cleanup, serve_flags) for _ in range(REPLICAS)]
        port = options.port or free_port()
        router = start_router(cleanup, port, replicas)
        print(f"router http://127.0.0.1:{port}", flush=True)
        router.wait()


if __name__ == "__main__":
    main()
