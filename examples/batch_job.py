"""Answers a JSON Lines file at low priority: python examples/batch_job.py INPUT [MODEL] [--output FILE]

Each line is an object with a "prompt". It is written again, in order, with an "answer" or an "error".
A field of the input that has such a name is kept, as "input_answer" for example.
Rows that FILE already has are skipped, so the same command resumes a job that was stopped.
MODEL may be a running server's address, whose other callers then go first.
"""

import argparse
import json
import os
import re
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from callboard import CallboardError, InvalidRequestError, SyncClient, SyncEngine

LOW_PRIORITY = 10
RENAMED = {name: f"input_{name}" for name in ("answer", "error", "finish_reason")}


def parse_rows(data: bytes) -> list[dict]:
    """Checks the whole file first, so that a bad line does not stop the job after an hour."""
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
    return rows


def resume(output: Path, rows: list[dict]) -> int:
    """Returns how many rows are done, and removes a last line that a crash left unfinished."""
    data = output.read_bytes() if output.exists() else b""
    whole, newline, rest = data.rpartition(b"\n")
    done = parse_rows(whole)
    # A cut line agrees with the next row as far as both go. Anything else is somebody's data.
    expected = json.dumps(rows[len(done)]).encode()[:-1] + b"," if len(done) < len(rows) else b"\n"
    if not (expected.startswith(rest) or rest.startswith(expected)):
        raise ValueError("its last line is not from this job: is it the output, in UTF-8?")
    for number, row in enumerate(done):
        if (
            number >= len(rows)
            or row["prompt"] != rows[number]["prompt"]
            or not {"answer", "error"} & set(row)
        ):
            raise ValueError(f"row {number + 1} is not the answer to that row of the input")
    if rest:
        os.truncate(output, len(whole + newline))
    return len(done)


def answer(engine: SyncEngine | SyncClient, max_tokens: int, row: dict) -> dict:
    messages = [{"role": "user", "content": row["prompt"]}]
    try:
        reply = engine.chat(messages, max_tokens=max_tokens, temperature=0, priority=LOW_PRIORITY)
    except InvalidRequestError as error:
        if error.code == "unsupported":
            raise  # The model is at fault, so the row must not count as done.
        return row | {"error": str(error)}
    return row | {"answer": reply.text, "finish_reason": reply.finish_reason}


def run(model: str, max_tokens: int, rows: list[dict], done: int, file: TextIO) -> None:
    remote = model.startswith(("http://", "https://", "tcp://", "unix:"))
    engine = SyncClient(model) if remote else SyncEngine(model, progress=True)
    with engine, engine.map(partial(answer, engine, max_tokens), rows[done:]) as results:
        for row in tqdm(results, initial=done, total=len(rows), unit="row"):
            print(json.dumps(row), file=file, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--output", type=Path, help="By default, standard output.")
    parser.add_argument("--max-tokens", type=int, default=256)
    arguments = parser.parse_args()
    if arguments.max_tokens < 1:
        parser.error("--max-tokens must be 1 or more")
    path, output = arguments.input, arguments.output
    try:
        if not (rows := parse_rows(path.read_bytes())):
            raise ValueError("the file is empty")
        rows = [{RENAMED.get(name, name): value for name, value in row.items()} for row in rows]
        done = resume(path := output, rows) if output else 0
        opened = output.open("a") if output else nullcontext(sys.stdout)
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")
    try:
        with opened as file:
            run(arguments.model, arguments.max_tokens, rows, done, file)
    except CallboardError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print(f"\nStopped. To resume, run it again with --output {output or 'FILE'}", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
