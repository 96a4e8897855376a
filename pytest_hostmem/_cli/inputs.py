"""The runs that a command reads."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from .._fit.peak import with_peak
from .._model.records import NOT_ENDED, Run
from .._report.judging import judge
from .._storage.baselines import load_baseline
from .._storage.files import UnreadableRun, load_run
from .._storage.folders import false_start, journal_of, latest_journal
from .._storage.journal import read_journal
from .._storage.merge import merge
from .._verdicts.baseline import Baseline
from .._verdicts.saved import rank_of
from .errors import WrongCall


def add_files_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="a saved run or a journal; several merge into one (default: the latest journal under .hostmem/)",
    )


def read_run(paths: Sequence[Path]) -> Run:
    """The files as one judged run. With none, the latest journal."""
    if not paths:
        latest = latest_journal(Path.cwd())
        if latest is None:
            raise WrongCall("no journal under .hostmem/: run pytest --hostmem first, or name a saved run")
        if (began := false_start(latest)) is not None:
            cause = "the run left no journal: it ended before its tests, as in a conftest.py, or is still starting"
            earlier = f"for the run before it: hostmem report {os.path.relpath(latest)}"
            return Run(started=began, finished=False, warnings=(cause, earlier), redacted=True)
        paths = [latest]
    runs = dict(map(_read, {os.path.realpath(path): path for path in paths}.values()))
    if len(runs) > 1:
        return judge(_with_its_peak(merge(runs)))
    ((path, run),) = runs.items()
    return judge(run, _its_baseline(run)) if is_journal(path) else run


def _read(path: Path) -> tuple[Path, Run]:
    """The run, and where it came from. One that was saved only as it began is read from its journal."""
    run = read_journal(path) if is_journal(path) else load_run(path)
    if NOT_ENDED in run.warnings and (journal := journal_of(run)):
        path, run = journal, read_journal(journal)
    return path, _with_its_peak(run)


def _its_baseline(run: Run) -> Baseline | None:
    """The run's baseline, if it has not changed since. A journal's sweeps are not judged yet, and depend on it."""
    if run.policy.baseline and not any(map(rank_of, run.tests)):  # each rank may have had its own
        path = Path(run.policy.baseline)
        with contextlib.suppress(OSError, UnreadableRun):
            return load_baseline(path) if path.is_file() and path.stat().st_mtime <= run.started else None
    return None


def _with_its_peak(run: Run) -> Run:
    """Adds the peak, which a journal and merged ranks lack. A run of the first release stays as it was saved."""
    return with_peak(run) if run.workers and not run.peaks else run


def read_baseline(path: Path) -> Baseline:
    return Baseline(read_run([path])) if is_journal(path) else load_baseline(path)


def is_journal(path: Path) -> bool:
    return path.suffix.lower() == ".jsonl" or os.path.isdir(path)
