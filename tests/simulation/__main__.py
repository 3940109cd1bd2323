"""Runs a campaign, or replays one seed with a trace."""

import argparse
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tqdm import tqdm

from callboard.actors.ingress.quantum import Prepared
from callboard.engine.messages import Admit, Conclude, Drained, Enqueue, Occupancy, Offer, Placed, Route

from .campaign import MAX_STEPS, SCENARIOS, run_seeds
from .world import Decode

CHUNK = 250


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes (default: one a core)")
    parser.add_argument("--seed", type=int, help="replay this seed with a trace")
    parser.add_argument(
        "--kind",
        choices=SCENARIOS,
        default="plain",
        help="keyed adds images and adapters, and disk a slow disk",
    )
    options = parser.parse_args()
    if options.seed is not None:
        return replay(options.seed, options.kind)
    return campaign(range(options.first, options.first + options.seeds), options.jobs, options.kind)


def campaign(seeds, jobs, kind):
    started, failures, reached, steps = time.monotonic(), {}, Counter(), 0
    chunks = [seeds[start : start + CHUNK] for start in range(0, len(seeds), CHUNK)]
    with ProcessPoolExecutor(jobs) as pool:
        findings = pool.map(partial(run_seeds, kind=kind), chunks)
        for found in tqdm(findings, total=len(chunks), unit_scale=CHUNK, disable=None):
            for seed, (rule, detail) in found.failures.items():
                tqdm.write(f"--seed {seed} breaks {rule!r}: {detail[:200]}")
            failures.update(found.failures)
            reached.update(found.reached)
            steps += found.steps
    for name, times in sorted(reached.items()):
        print(f"{times:8}  {name}")
    print(f"{len(seeds)} seeds, {steps} steps, {len(failures)} failures, {time.monotonic() - started:.0f} s")
    return bool(failures)


def replay(seed, kind="plain"):
    if (world := SCENARIOS[kind](seed)) is None:
        return f"seed {seed} has no {kind} scenario"
    print(world.config, type(world.config.policy).__name__)
    for call in world.calls.values():
        print(call.id, call.request)
    try:
        world.run(MAX_STEPS)
    finally:
        for moment, where, what in world.history:
            if what is not None:
                print(f"{moment:9.4f} {where:10} {describe(what)}")
    return False


def describe(what):
    match what:
        case Decode(rows, calls):
            return what.outcome + "".join(
                f" | task {call.id} in {row.seq}: {row.start}+{len(row.tokens)}"
                for call, row in zip(calls, rows, strict=True)
            )
        case Enqueue(tasks) | Route(tasks=tasks):
            return f"{type(what).__name__} {[task.id for task in tasks]}"
        case Prepared(serial, cost, outcome):
            return f"Prepared {serial}, {cost}, {type(outcome).__name__}"
        case Conclude(events):
            return f"Conclude {events[-1]}"
        case Drained():
            return "Drained"
        case Offer(lines):
            return f"Offer {[[candidate.task.id for candidate in line] for line in lines]}"
        case Admit(task, job, slots):
            return f"Admit {task.id} to {slots} at priority {job.priority}" + " on credit" * what.on_credit
        case Placed(tasks):
            return f"Placed {tasks}"
        case Occupancy(occupants, report):
            return f"Occupancy {[job and job.serial for job in occupants]}, {report}"
    return str(what)[:300]


if __name__ == "__main__":
    sys.exit(main())
