"""The command line of a tool that has named cases."""

import argparse
import asyncio


def run_cases(measure, cases, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)} (default: all)")
    parser.add_argument("--model", help="in place of a scripted one")
    options = parser.parse_args()
    for name in options.cases or cases:
        asyncio.run(measure(name, options.model))
