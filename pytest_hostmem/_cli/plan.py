"""`hostmem plan`."""

from __future__ import annotations

import argparse
import os

from .._fit.cap import parse_memory
from .._fit.plan import make_plan
from .._report.wording.fit import below_idle
from .._report.wording.plan import plan_lines
from .errors import WrongCall
from .inputs import add_files_argument, read_run
from .outputs import print_lines

PURPOSE = "say how many xdist workers fit into some memory, and which tests decide that"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    parser.add_argument(
        "--memory", required=True, metavar="SIZE", help="a size, or a percentage of this machine"
    )
    parser.add_argument(
        "--cores", type=int, metavar="N", help="of the machine to plan for (default: this one's)"
    )
    parser.add_argument("-v", "--verbose", action="count", default=0, help="list every test")


def execute(options: argparse.Namespace) -> int:
    try:
        memory = parse_memory(options.memory)
    except ValueError as error:
        raise WrongCall(f"--memory: {error}") from None
    if options.cores is not None and options.cores < 1:
        raise WrongCall(f"--cores: needs 1 or more, not {options.cores}")
    plan = make_plan(read_run(options.files), memory, options.cores or _usable_cores())
    if plan is None:
        raise WrongCall("no test of this run was measured, so there is nothing to plan from")
    if memory < plan.idle:
        raise WrongCall(f"--memory: {below_idle(memory, plan.idle)}")
    print_lines(plan_lines(plan, everything=options.verbose > 0))
    return 0


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
