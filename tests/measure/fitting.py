"""Our default context and llama-server's, on models of real shapes and stand-in cards of 8 and 16 GB.

    python -m tests.measure.fitting path/to/llama-server

The weights are holes in the file, but the card holds them, so this takes up to 16 GB of memory. llama-server has to be
built with -DGGML_RPC=ON. It is stopped as soon as it has chosen.
"""

import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from callboard.bench.random_models import write_random_model
from callboard.bench.shapes import SHAPES
from callboard.engine.llama.files import ModelFiles, files_of
from callboard.engine.llama.parts import open_parts
from callboard.engine.settings import Settings
from tests.support.card import card, free_address


def ours(path, address):
    with ExitStack() as cleanup:
        parts = open_parts(
            ModelFiles(files_of(path)), Settings(rpc=[address]), lambda *progress: None, cleanup
        )
        plan, placement = parts.plan, parts.contexts[0].model.placement
        free = placement.devices[0].device.now().free // 2**20
        return plan.ctx_size, plan.slots, *placement.offload, plan.traits.rollback, free


def theirs(program, path, address):
    command = [program, "--rpc", address, "-m", path, "--port", free_address().split(":")[1], "--verbose"]
    found = {}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as peer:
        for line in peer.stdout:
            if match := re.search(
                r"context size reduced from \d+ to (\d+)|llama_context: n_ctx += (\d+)", line
            ):
                found["context"] = int(match[1] or match[2])
            if match := re.search(r"offloaded (\d+)/", line):
                found["layers"] = int(match[1])
            if "successfully fit params" in line:
                break
        peer.kill()
    return found["context"], found["layers"]


def main(program, *names):
    print(
        "| Shape | GB | Card | Context | Slots | GPU layers | CPU experts | Rollback | Free MiB | Peer | Its layers |"
    )
    with TemporaryDirectory() as folder:
        for name in names or SHAPES:
            path = write_random_model(Path(folder, "model.gguf"), SHAPES[name], empty=True)
            for size in (8, 16):
                with card(size * 1024, threads=2) as device:
                    row = *ours(path, device.address), *theirs(program, path, device.address)
                print("", name, f"{path.stat().st_size / 1e9:.1f}", size, *row, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
