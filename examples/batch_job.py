"""Answers a JSON Lines file at low priority: python examples/batch_job.py INPUT [MODEL] > OUTPUT

Each line is an object with a "prompt". It is printed again, in order, with an "answer" or an "error".
MODEL may be a running server's address, whose other callers then go first.
"""

import argparse
import asyncio
import json
import re
import sys
from collections import deque
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from callboard import CallboardError, Client, Engine, InvalidRequestError

LOW_PRIORITY = 10


def read_rows(path: Path) -> list[dict]:
    """Checks the whole file first, so that a bad line does not stop the job after an hour."""
    data = path.read_bytes()
    rows = []
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data))), 1):
        if not line.strip():
            continue
        try:
            rows.append(json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}, column {error.colno}, is not JSON: {error.msg}") from None
        if not isinstance(rows[-1], dict) or not isinstance(rows[-1].get("prompt"), str):
            raise ValueError(f'line {number} is not an object with a "prompt" string')
    if not rows:
        raise ValueError("the file is empty")
    return rows


async def answer(engine: Engine | Client, row: dict, max_tokens: int) -> dict:
    messages = [{"role": "user", "content": row["prompt"]}]
    try:
        reply = await engine.chat(messages, max_tokens=max_tokens, temperature=0, priority=LOW_PRIORITY)
    except InvalidRequestError as error:
        return row | {"error": str(error)}
    return row | {"answer": reply.text, "finish_reason": reply.finish_reason}


async def run(engine: Engine | Client, rows: list[dict], max_tokens: int) -> None:
    async with engine, asyncio.TaskGroup() as tasks:
        # Enough requests to keep every slot busy, and few enough to leave room in the queue.
        ahead = 4 * engine.model.slots
        started = (tasks.create_task(answer(engine, row, max_tokens)) for row in rows)
        window = deque(islice(started, ahead))
        for _ in tqdm(rows, unit="row"):
            print(json.dumps(await window.popleft()), flush=True)
            window.extend(islice(started, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=256)
    arguments = parser.parse_args()
    try:
        rows = read_rows(arguments.input)
    except (OSError, ValueError) as error:
        sys.exit(f"{arguments.input}: {error}")
    remote = arguments.model.startswith(("http://", "https://", "tcp://", "unix:"))
    try:
        asyncio.run(run((Client if remote else Engine)(arguments.model), rows, arguments.max_tokens))
    except* CallboardError as errors:
        print(errors.exceptions[0], file=sys.stderr)
        raise SystemExit(1) from None


if __name__ == "__main__":
    main()
