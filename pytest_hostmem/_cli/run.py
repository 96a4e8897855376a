"""`hostmem run`: measures a program as one test."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import os
import platform
import shutil
import sys
from functools import partial
from pathlib import Path

from .._capture.request import Leftovers
from .._capture.window import Window
from .._fit.peak import with_peak
from .._host import launcher, neighbours, privacy, system
from .._host.ownership import Ownership
from .._leaks.holders.roots import Roots
from .._model.machine import WorkerRecord
from .._model.records import Policy, Run, TestRecord
from .._recording.guard import GuardedMeter
from .._recording.options import TRACE_MODES, Measuring
from .._recording.publisher import Publisher, run_name
from .._recording.rises import RiseNotes
from .._report.judging import judge
from .._report.terminal import summary
from .._storage.entries import Notice, RunBuilder, Start
from .._storage.folders import make_run_folder
from .._storage.outputs import Output, make_writable_folder, save_as_begun
from .._storage.sources import with_sources
from .budgets import Budgets
from .errors import WrongCall
from .outputs import add_output_arguments, chosen_outputs, write_outputs
from .program import INTERRUPTED, Program, hook_os_exit

PURPOSE = "run a script or a module as one test; its arguments, output and exit code are its own"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION...] (SCRIPT | -m MODULE) [ARG...]"
    parser.allow_abbrev = False  # or the program's own --h would be an ambiguous option of ours
    add_output_arguments(parser)
    parser.add_argument("--trace", choices=TRACE_MODES, help="as pytest's --hostmem-trace")
    parser.add_argument(
        "--captures", type=Path, metavar="FOLDER", help="trace with memray, and keep its capture"
    )
    parser.add_argument("--cuda", action="store_true", help="trace the CUDA driver")
    parser.add_argument(
        "--budget",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a key of the marker, such as peak=4GiB",
    )
    parser.add_argument("--limit", metavar="SIZE", help="stop the program at this much host memory, or N%%")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")


def execute(options: argparse.Namespace) -> int:
    words = options.program[options.program[:1] == ["--"] :]
    if not words:
        raise WrongCall("name a script to run, or a module after -m (see hostmem run --help)")
    target, *arguments = words
    number = launcher.rank()
    rank = None if number is None else f"rank{number}"
    chosen = chosen_outputs(options, {} if options.is_module else {Path(target): "the program"}, rank)
    # Make the paths absolute now, since the program may change the directory.
    outputs = [each._replace(path=each.path.absolute()) for each in chosen]
    measuring = _measuring(options)
    budgets = Budgets(options.budget, options.limit)
    program = Program(target, arguments, is_module=options.is_module)
    measurement = _Measurement(program, target, measuring, budgets, rank)

    codes: list[int] = []
    if program.has_started:  # a module may yet turn out not to exist
        save_as_begun(measurement.as_it_began, outputs)

    # Handlers run last in, first out. So this follows the program's own, and the end of its threads.
    @atexit.register
    def report(*, flushes: bool = True) -> None:
        if run := measurement.finish():
            with contextlib.suppress(OSError, ValueError, AttributeError):  # the program may have closed it
                if flushes:
                    sys.stdout.flush()
            unwritten = _deliver(run, outputs, options.verbose)
            codes.append(2 if unwritten else int(any(finding.failed for finding in run.findings)))

    def before_exit(status: int) -> int:
        if not codes:
            measurement.note_exit(status)
            report(flushes=False)  # another thread may be stuck in a write
        return status or max(codes, default=0)

    if options.budget or options.limit:
        hook_os_exit(before_exit)
    code = measurement.run()
    program.wind_down()
    return code or max(codes, default=0)


def _measuring(options: argparse.Namespace) -> Measuring:
    if options.captures is None:
        return Measuring(options.trace or "auto", options.cuda)
    if options.trace not in (None, "all"):
        raise WrongCall(f"--captures keeps memray's capture, and with --trace {options.trace} there is none")
    try:
        make_writable_folder(options.captures)
    except OSError as error:
        raise WrongCall(
            f"--captures: cannot write in {options.captures}: {error.strerror or error}"
        ) from None
    return Measuring("all", options.cuda, captures=options.captures.absolute())


class _Measurement:
    def __init__(
        self, program: Program, name: str, measuring: Measuring, budgets: Budgets, rank: str | None
    ) -> None:
        root = os.getcwd()
        self._program = program
        self._budgets = budgets
        self._ownership = Ownership(root)
        self._ownership.disown(getattr(sys.modules["__main__"], "__file__", ""))
        self._name = self._ownership.display(program.file) if program.file else name
        self._outcome = "failed"
        run = Run(
            started=system.wall_time(system.now()),
            root=root,
            redacted=True,
            policy=Policy(limit=budgets.limit),
        )
        self.as_it_began = run
        self._builder, folder = RunBuilder(run), None
        try:
            folder = make_run_folder(Path(root), run_name(rank), rank)
        except OSError as error:
            self._builder.add(Notice(f"no journal is kept, so a killed run would leave no record: {error}"))
        self._publisher = Publisher(self._builder.add, folder, rank, run)
        self._guard = GuardedMeter(measuring, Roots(self._ownership, list, [], ()), self._publisher, root)
        self._window: Window | None = None
        self._was_interrupted = False
        self._limit = contextlib.ExitStack()

    def run(self) -> int:
        publisher, name, now = self._publisher, self._name, system.wall_time(system.now())
        idle = neighbours.own_memory()
        publisher.send(WorkerRecord(publisher.worker, platform.node(), now, idle, idle, None))
        self._guard.publish_facts(always=True)
        self._adopt_main_file()
        publisher.note(Start(name, name, now))
        watch = self._budgets.watch(publisher, self._guard)
        self._window = self._guard.begin(
            self._budgets.request(name, watch or RiseNotes(publisher, self._ownership))
        )
        if watch:  # it lasts to the end, since threads and children can outlast the main code
            self._limit.enter_context(watch)
        code = self._program.run()
        self._was_interrupted = code == INTERRUPTED or bool(watch and watch.interrupted)
        if watch and watch.interrupted:
            self._limit.close()  # its exit handlers are its teardown, which must run to the end
            watch.end_children()  # or Python would wait for them
        self.note_exit(code)
        return code

    def note_exit(self, code: int) -> None:
        self._outcome = "failed" if code else "passed"

    def finish(self) -> Run | None:
        """The judged run.

        It is `None` if the module was not found, and in a forked child, which inherits the exit handler.
        """
        publisher, guard = self._publisher, self._guard
        if publisher.is_forked:
            return None
        self._limit.close()
        self._adopt_main_file()
        blank = partial(
            TestRecord, self._name, self._name, self._outcome, publisher.worker, **self._budgets.about()
        )
        leftovers = Leftovers(retained_budget=self._budgets.retained, was_stopped=self._was_interrupted)
        record = guard.end(self._window, blank, {}, leftovers)
        guard.publish_facts(always=True)
        publisher.send(self._budgets.judged(record, guard.unmeasured))
        guard.end_run()
        guard.shut_down()
        publisher.close(finished=True)
        run = self._builder.build(finished=True)
        return with_sources(judge(with_peak(run))) if self._program.has_started else None

    def _adopt_main_file(self) -> None:
        """Counts the program's file as the user's, even if a library ships it."""
        if self._program.file:
            self._ownership.adopt(self._program.file)
        privacy.begin_test(self._name, self._program.file)


def _deliver(run: Run, outputs: list[Output], verbosity: int) -> list[str]:
    """Prints the summary, and returns why outputs could not be written. The program may have closed its streams."""
    width = shutil.get_terminal_size((100, 24)).columns
    lines = [" hostmem ".center(width, "="), *summary(run, verbosity=verbosity, width=width)]
    written, failed = write_outputs(run, outputs)
    lines += [*written, *(f"error: {cause}" for cause in failed)]
    with contextlib.suppress(OSError), open(2, "w", errors="backslashreplace", closefd=False) as stderr:
        print("\n".join(lines), file=stderr)
    return failed
