"""The summary's tables of the largest tests and sweeps. A table is its header, then a block of lines for each row."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Mapping, Sequence

from .._model.accuracy import SMALLEST_PEAK
from .._model.place import Site
from .._model.records import Run, TestRecord
from .._model.sizes import MiB, format_size
from .._verdicts.checks import lower_bound
from .labels import Labels
from .memories import HOST, MEMORIES, Memory
from .text import plural, printable, shortened
from .wording.children import shares
from .wording.sites import site_in_brief, site_table, top_sites

Table = list[list[str]]

_RETAINED = "host retained"
_SHORTEST_LABEL = 30
_SMALL_PEAK = 32 * MiB  # about what Python and pytest take by themselves


def size_cell(size: int | None, width: int = 9) -> str:
    return f"{'-' if size is None else format_size(size):>{width}}"


class _Columns:
    """The host's peak, and each other figure that is large enough to matter in some row."""

    def __init__(self, rows: Sequence[Mapping[str, int | None]]) -> None:
        titles = [title for title in rows[0] if any((row[title] or 0) >= MiB for row in rows)]
        self._widths = {title: max(len(title), 9) for title in (_title(HOST), *titles)}

    def header(self) -> str:
        return "  ".join(f"{title:>{width}}" for title, width in self._widths.items())

    def cells(self, row: Mapping[str, int | None]) -> str:
        return "  ".join(size_cell(row[title], width) for title, width in self._widths.items())


def _title(memory: Memory) -> str:
    return f"{memory.name} peak"


def _figures(cases: Sequence[TestRecord]) -> dict[str, int | None]:
    """The highest peaks among these, and what they retained together."""
    peaks = {
        _title(memory): max((peak for case in cases if (peak := memory.peak(case)) is not None), default=None)
        for memory in MEMORIES
    }
    retained = [case.retained for case in cases if case.retained is not None]
    return peaks | {_RETAINED: sum(retained) if retained else None}


def _highest_peak(test: TestRecord) -> int:
    return max(memory.peak(test) or 0 for memory in MEMORIES)


def is_small(run: Run) -> bool:
    return all(_highest_peak(test) < _SMALL_PEAK for test in run.tests)


def highest_tests(run: Run, count: int) -> list[TestRecord]:
    """The tests with the highest peaks, in whichever memory."""
    return heapq.nlargest(count, run.tests, _highest_peak)


def tests_table(run: Run, rows: int, labels: Labels, width: int, verbosity: int) -> Table:
    largest = [
        test for test in highest_tests(run, rows) if verbosity > 0 or _highest_peak(test) >= SMALLEST_PEAK
    ]
    if not largest:
        return []
    figures = [_figures([test]) for test in largest]
    columns, nodeids = _Columns(figures), [test.nodeid for test in largest]
    table = [[f"{columns.header()}  largest tests"]]
    told: set[tuple[object, ...]] = set()
    for test, row in zip(largest, figures, strict=True):
        cells, note = columns.cells(row), _note(test)
        room = max(width - len(cells) - 2 - len(note), _SHORTEST_LABEL)
        name = test.nodeid if verbosity > 1 else labels.fitted(test.nodeid, room, nodeids)
        block = [f"{cells}  {name}{note}"]
        for memory, sites in peak_sites(test):
            if verbosity > 1:
                block += [
                    f"  its {_title(memory)}:",
                    *(f"  {line}" for line in site_table(sites, _sum(sites))),
                ]
                continue
            top = top_sites(sites, 2 + max(verbosity, 0))
            # Where the cases of a sweep peak at the same lines, the largest speaks for them.
            if (key := (test.sweep, memory, *(site.place for site in top))) not in told:
                told.add(key)
                block += [_site_row(site, memory, _sum(sites), width) for site in top]
        if len(block) > 1 and (verbosity > 0 or len(test.child_processes) > 1):
            block += [shortened(printable(f"{'':11}{row}"), width) for row in shares(test)]
        table.append(block)
    return table


def peak_sites(test: TestRecord) -> list[tuple[Memory, Sequence[Site]]]:
    """The sites of each peak that is worth explaining beside the test's highest, the highest first."""
    if test.outcome == "killed":  # it has no sites, and its finding names the line
        return []
    least = max(_highest_peak(test) // 10, SMALLEST_PEAK)
    memories = sorted(MEMORIES, key=lambda memory: -(memory.peak(test) or 0))
    return [(each, each.sites(test)) for each in memories if _sum(each.sites(test)) >= least]


def _sum(sites: Sequence[Site]) -> int:
    return sum(site.bytes for site in sites)


def _site_row(site: Site, memory: Memory, total: int, width: int) -> str:
    share = f"{site.bytes / total:>9.0%}  {'' if memory is HOST else f'of {memory.name}: '}"
    return share + site_in_brief(site, width - len(share))


def _note(test: TestRecord) -> str:
    rank = f" on {printable(test.worker)}" if test.worker and test.worker.startswith("rank") else ""
    return rank + " (at least)" * bool(lower_bound(test, "peak")) + " (was rerun)" * (test.outcome == "rerun")


def sweeps_table(run: Run, rows: int, labels: Labels, width: int, verbosity: int) -> Table:
    sweeps: dict[str, list[TestRecord]] = collections.defaultdict(list)
    for test in run.tests:
        if test.nodeid != test.sweep and test.peak is not None:
            sweeps[test.sweep].append(test)
    weights = {
        sweep: max(*map(_highest_peak, cases), sum(case.retained or 0 for case in cases))
        for sweep, cases in sweeps.items()
    }
    largest = [sweep for sweep in heapq.nlargest(rows, weights, weights.__getitem__) if weights[sweep] >= MiB]
    if not largest:
        return []
    figures = [_figures(sweeps[sweep]) for sweep in largest]
    columns = _Columns(figures)
    table = [[f"{columns.header()}  largest sweeps"]]
    for sweep, row in zip(largest, figures, strict=True):
        count = len({case.nodeid for case in sweeps[sweep]})  # a rerun, or another rank, is no other case
        cells, note = columns.cells(row), f" ({plural(count, 'case')})"
        room = max(width - len(cells) - 2 - len(note), _SHORTEST_LABEL)
        table.append([f"{cells}  {sweep if verbosity > 1 else labels.fitted(sweep, room)}{note}"])
    return table
