import argparse
import asyncio

from tests import stress

from . import growth, memory, urgency

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=stress.__doc__)
    parser.add_argument("what", choices=["urgent", "masks", "memory", "growth"])
    parser.add_argument("cases", nargs="*", help="of memory or growth (default: all)")
    parser.add_argument("--model", help="for memory or growth, in place of a scripted one")
    options = parser.parse_args()
    if measured := {"memory": memory, "growth": growth}.get(options.what):
        for name in options.cases or measured.CASES:
            asyncio.run(measured.measure(name, options.model))
    else:
        asyncio.run(getattr(urgency, options.what)())
