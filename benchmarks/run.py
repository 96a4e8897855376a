"""Prints the tables of docs/performance.md. Run it on a quiet machine: all of it takes hours."""

import argparse
import subprocess
import sys
from pathlib import Path

import overhead
import scorecard


def script(name):
    subprocess.run([sys.executable, Path(__file__).with_name(name)], check=False)


PARTS = {
    "startup": lambda options: overhead.startup(options.rounds),
    "time": lambda options: overhead.wall_time(options.rounds, options.traced_rounds, options.workload),
    "many": lambda options: overhead.many_tests(),
    "reported": lambda options: overhead.many_reported(),
    "long": lambda options: overhead.long_test(options.long_seconds),
    "faults": lambda options: scorecard.faults(),
    "attribution": lambda options: scorecard.attribution(),
    "shuffled": lambda options: scorecard.shuffled(options.shuffles),
    "report": lambda options: script("report.py"),
    "kills": lambda options: script("kills.py"),
    "fit": lambda options: script("fit.py"),
    "fit-gpu": lambda options: script("fit_gpu.py"),
    "search": lambda options: script("search.py"),
    "gate": lambda options: script("gate.py"),
    "calls": lambda options: script("calls.py"),
    "children": lambda options: script("children.py"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--traced-rounds", type=int, default=1, help="for trace=all and --memray")
    parser.add_argument("--workload", nargs="+", help="time only the workloads whose name has one of these")
    parser.add_argument("--long-seconds", type=int, default=600)
    parser.add_argument("--shuffles", type=int, default=20)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(sorted(unknown))}")
    for part in options.parts or PARTS:
        PARTS[part](options)


if __name__ == "__main__":
    main()
