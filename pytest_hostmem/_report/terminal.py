"""A run in one screen: what to change first, the findings, then the largest tests and sweeps."""

from __future__ import annotations

import collections
import heapq
import itertools
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace

from .._model.balance import Balance, Holding
from .._model.kinds import FATAL
from .._model.place import Place
from .._model.records import Finding, Run, ScopeRecord
from .._model.saving import Saving
from .._model.sizes import MiB, format_size
from .._verdicts.sweeps import subject_of
from .labels import Labels, wrapped
from .largest import Table, is_small, size_cell, sweeps_table, tests_table
from .text import plural, printable, shortened
from .wording import balance
from .wording.acceptance import accepted_line, is_ini_line
from .wording.fit import fit_troubles, run_lines
from .wording.savings import amount, peak_note
from .wording.sites import BENEATH
from .wording.words import at

# Rows on the screen, without -v.
_SCREEN = 22
_FINDING_ROWS = 13
_TEST_ROWS = 3  # kept for the largest test: a header, its figures and a site
_SAVING_ROWS = 2  # kept for each saving, and as many again for their header and the first one's line
_LINE_ROWS = 3  # for one line
_WORTH_A_LINE = 16 * MiB  # of what is still held at the end, without -v


def describe(finding: Finding) -> list[str]:
    """A finding without its subject, as a test's failure shows it."""
    return [printable(line) for line in f"{finding.message}\n{finding.remedy or ''}".rstrip().split("\n")]


class _Screen:
    """Lays lines out, and counts the rows that are left. With -v there is no end to them, and ids stay whole."""

    def __init__(self, labels: Labels, width: int, *, everything: bool) -> None:
        self.everything = everything
        self.room = sys.maxsize if everything else _SCREEN
        self._labels = labels
        self.width = width

    def laid_out(self, lines: Iterable[str], *, keeps_ids: bool = False) -> list[str]:
        whole = list(lines)
        narrow = whole if self.everything or keeps_ids else self._labels.narrowed(whole, self.width)
        longest = sys.maxsize if self.everything or keeps_ids else _LINE_ROWS * self.width
        rows = []
        for line, short in zip(whole, narrow, strict=True):
            if "@pytest" in line or is_ini_line(line):  # to be pasted
                rows.append(printable(line))
            else:
                rows += wrapped(shortened(printable(short), longest), self.width)
        return rows

    def in_one_row(self, line: str) -> str:
        """Fits the line into one row, since a table that is cut would lose the end of a wrapped line."""
        if self.everything:
            return line
        (narrow,) = self._labels.narrowed([line], self.width)
        return shortened(printable(narrow), self.width)

    def hanging(self, line: str, indent: int) -> list[str]:
        """Wraps the line, with its later rows indented so far."""
        (narrow,) = self._labels.narrowed([line], self.width)
        return wrapped(printable(narrow), self.width, indent)

    def fits(self, lines: Iterable[str], most: int) -> bool:
        return self.everything or self._height(lines) <= most

    def take(self, lines: list[str]) -> list[str]:
        self.room -= self._height(lines)
        return lines

    def take_if_it_fits(self, lines: Iterable[str]) -> list[str]:
        rows = self.laid_out(lines)
        return self.take(rows if self.fits(rows, self.room) else [])

    def take_table(self, table_of: Callable[[int], Table], rows: int, most: int = _SCREEN) -> list[str]:
        """The table's header and as many rows as fit, or nothing.

        Rows that are left out get no column of their own.
        """
        table = table_of(rows)
        shown = self._cut(table, most)
        if 1 < len(shown) < len(table):
            shown = self._cut(table_of(len(shown) - 1), most)
        return self.take(list(itertools.chain(*shown)) if len(shown) > 1 else [])

    def _cut(self, table: Table, most: int) -> Table:
        blocks: Table = []
        above: list[str] = []
        for block in table:
            block = list(map(printable, block))
            # A row may lose the sites under it, from the last.
            while block and not self.fits(itertools.chain(above, block), min(most, self.room)):
                block.pop()
            if not block:
                break
            blocks.append(block)
            above += block
        return blocks

    def _height(self, lines: Iterable[str]) -> int:
        return sum(math.ceil(len(line) / self.width) for line in lines)


def summary(run: Run, *, verbosity: int = 0, width: int = 100, shown_above: bool = False) -> list[str]:
    """The summary's lines. `shown_above` says that pytest has just printed the failures in full."""
    width, everything, labels = max(width, 60), verbosity > 0, Labels(run)
    screen = _Screen(labels, width, everything=everything)
    many = sys.maxsize if verbosity > 1 else 20

    def rows(few: int) -> int:
        return many if everything else few

    # The parts take their room in the order of their urgency.
    headline = screen.take(screen.laid_out([_headline(run)]))
    notes = screen.take(screen.laid_out([*run_lines(run, everything), *_notes(run, everything)]))
    findings = screen.take(_findings(run, screen, shown_above))
    savings = _savings(run, screen)
    held = _still_held(run, screen, rows(3))
    if not (everything or run.findings) and is_small(run):
        largest = tests_table(run, 1, labels, width, verbosity)
        return [*headline, *savings, *(printable(block[0]) for block in largest), *held, *notes]
    tests = screen.take_table(
        lambda count: tests_table(run, count, labels, width, verbosity),
        rows(5),
        max(screen.room * 2 // 3, _TEST_ROWS),
    )
    models = screen.take_if_it_fits(_models(run, rows(1)))
    sweeps = screen.take_table(lambda count: sweeps_table(run, count, labels, width, verbosity), rows(3))
    scopes, unmodelled = (
        screen.laid_out(part(run, many) if everything else []) for part in (_scopes, _unmodelled)
    )
    return [*headline, *savings, *findings, *tests, *sweeps, *held, *scopes, *models, *unmodelled, *notes]


def _headline(run: Run) -> str:
    measured = sum(t.peak is not None and not t.collecting and t.outcome != "rerun" for t in run.tests)
    failed = sum(finding.failed for finding in run.findings)
    count = sum(not finding.accepted for finding in run.findings)
    findings = plural(count, "finding") if count else "no new findings" if run.findings else "no findings"
    parts = [f"{plural(measured, 'test')} measured, {findings}" + (f" ({failed} failing)" if failed else "")]
    parts += fit_troubles(run)
    if not run.finished:
        parts.append("the run did not finish")
    if run.policy.report_only:
        parts.append("report only")
    return "; ".join(parts)


def _savings(run: Run, screen: _Screen) -> list[str]:
    """The savings' rows, each with its line and its whole cure.

    If the findings leave too little room, the savings get brief, from the last. Then all but the first may go.
    """
    if not run.savings:
        return []
    column = max(len(size_cell(0)), *(len(amount(each)) for each in run.savings))
    header = screen.in_one_row(
        f"{'saves':>{column}}  what to change first, and how far each alone lowers the peak"
    )
    blocks = [_saving_rows(each, column, screen) for each in run.savings]
    note = screen.laid_out(filter(None, [peak_note(run)]))
    more: list[str] = []

    def rows() -> list[str]:
        return [header, *itertools.chain(*blocks), *more, *note]

    # Unless something has failed, the cures matter more than the largest test.
    room = screen.room - _TEST_ROWS * any(each.failed for each in run.findings)
    for index in reversed(range(len(blocks))):
        if not screen.fits(rows(), screen.room - _TEST_ROWS if index else room):
            blocks[index] = _brief_saving_rows(run.savings[index], column, screen)
    while len(blocks) > 1 and not screen.fits(rows(), room):
        blocks.pop()
        more = [f"... and {plural(len(run.savings) - len(blocks), 'more saving')}: -v shows all"]
    return screen.take(rows())


def _brief_saving_rows(saving: Saving, column: int, screen: _Screen) -> list[str]:
    """The line without its folders, the message's first clause, which names what the memory is, and the cure."""
    size, memory = amount(saving).rjust(column), "on the GPU, " * (saving.memory == "gpu")
    where = _without_folders(saving.site) if saving.site else saving.subject
    what = f"{size}  {memory}{where}: {saving.message.partition(', ')[0]}"
    return [*screen.hanging(what, column + 4), *_cure_rows(saving, column, screen)]


def _saving_rows(saving: Saving, column: int, screen: _Screen) -> list[str]:
    size = amount(saving).rjust(column)
    indent, memory = " " * (len(size) + 2), "on the GPU, " * (saving.memory == "gpu")
    rows = [f"{size}  {memory}{saving.subject}: {saving.message}"]
    if len(rows[0]) > screen.width:
        rows = [
            screen.in_one_row(f"{size}  {memory}{saving.subject}"),
            *screen.laid_out([indent + saving.message]),
        ]
    rows += [_place_row(indent, saving.site, screen)] if saving.site else []
    return [*map(printable, rows), *_cure_rows(saving, column, screen)]


def _cure_rows(saving: Saving, column: int, screen: _Screen) -> list[str]:
    return screen.laid_out([" " * (column + 2) + saving.remedy], keeps_ids=True)


def _place_row(indent: str, place: Place, screen: _Screen) -> str:
    """If the row is too long it loses the folders, and then some of the code. The file and the line stay."""
    if screen.fits([whole := printable(indent + at(place))], 1):
        return whole
    start = printable(f"{indent}{_without_folders(place)}  ")
    room = screen.width - len(start)
    return (start + shortened(printable(place.code or ""), room) * (room > len("..."))).rstrip()


def _without_folders(place: Place) -> str:
    return str(place).rpartition("/")[2]


def _findings(run: Run, screen: _Screen, shown_above: bool) -> list[str]:
    lines: list[str] = []
    for_savings = len(run.savings) and _SAVING_ROWS * (len(run.savings) + 1)
    everything, most = screen.everything, min(_FINDING_ROWS, screen.room - _TEST_ROWS - for_savings)
    sweeps = {test.nodeid: test.sweep for test in run.tests} if run.findings else {}
    alike: dict[object, list[Finding]] = collections.defaultdict(list)
    shown = [finding for finding in run.findings if everything or not finding.accepted]
    for index, finding in enumerate(shown):
        key = (
            sweeps.get(finding.subject, finding.subject),
            finding.kind,
            finding.budget,
            finding.cause,
            finding.memory,
            finding.failed,
            finding.kind == "accumulation" and (finding.site, finding.holder),  # a test can have several
        )
        alike[index if everything else key].append(finding)
    left = len(shown)
    for first, *others in alike.values():
        title, headline, *evidence = _block(_without_a_repeated_cure(first, run), len(others))
        is_fatal = first.kind in FATAL  # it is worth the whole screen, and its id is needed whole
        brief = screen.laid_out([title], keeps_ids=is_fatal) + screen.laid_out([headline])
        without_beneath = (line for line in evidence if not line.startswith(f"  {BENEATH}"))
        cut = screen.laid_out([title]) + screen.laid_out([headline + "; -v says more" * bool(evidence)])
        forms = [brief + screen.laid_out(evidence), brief + screen.laid_out(without_beneath), cut]
        if shown_above and first.failed and not is_fatal:
            forms = [brief]
        more = [f"... and {plural(left, 'more finding')}: -v shows all"]
        spare = more if left > 1 + len(others) else []
        block = next((form for form in forms if screen.fits(itertools.chain(lines, form, spare), most)), None)
        # The first finding is never shown without its evidence.
        if not lines and (block is None or block is forms[-1]):
            block = forms[:2][-1]
        if block is None:
            return lines + more
        lines += block
        left -= 1 + len(others)
    return lines


def _without_a_repeated_cure(finding: Finding, run: Run) -> Finding:
    """Only the first saving is sure to be shown."""
    first = (each for each in run.savings[:1] if each.site == finding.site)
    is_told = finding.remedy and any(each.remedy.startswith(finding.remedy) for each in first)
    return replace(finding, remedy="The first change above is its cure.") if is_told else finding


def _block(finding: Finding, others: int) -> list[str]:
    worker = f" on {finding.worker}" if finding.worker else ""
    more = f" (and {plural(others, 'more case')})" if others else ""
    status = " (fails)" if finding.failed else " (accepted)" * finding.accepted
    title = f"{finding.kind}{status}: {finding.subject}{worker}{more}"
    return [title, *(f"  {line}" for line in describe(finding))]


def _still_held(run: Run, screen: _Screen, rows: int) -> list[str]:
    fullest = balance.fullest(run)
    if fullest is None:
        return []
    holdings = fullest.holdings if screen.everything else _untold(fullest, run.findings)
    header = "host held  at the end of the run" + f", on {fullest.worker}" * bool(fullest.worker)
    table = screen.take_table(
        lambda count: [[header], *(_holding_rows(each, screen) for each in holdings[:count])],
        rows,
        screen.room // 3,
    )
    return table and table + screen.take_if_it_fits([f"in all, {balance.equation(fullest)}"])


def _untold(fullest: Balance, findings: Iterable[Finding]) -> list[Holding]:
    """The large holdings that no finding has named."""
    told = {name for f in findings if f.kind in ("growth", "resident") for name in (f.subject, *f.also)}
    return [
        each
        for each in fullest.holdings
        if each.bytes >= _WORTH_A_LINE
        and not balance.is_routine(each)
        and subject_of(each.brought_by, each.brought_by.partition("[")[0]) not in told
    ]


def _holding_rows(holding: Holding, screen: _Screen) -> list[str]:
    size, holder, bringer = size_cell(holding.bytes), balance.who_holds(holding), balance.who_brought(holding)
    if holding.scope and holder == f"fixture {holding.brought_by}":
        return [screen.in_one_row(f"{size}  {bringer}")]
    if len(row := f"{size}  {holder}, left by {bringer}") <= screen.width:
        return [row]
    return [screen.in_one_row(f"{size}  {holder}"), screen.in_one_row(f"{'':{len(size)}}  left by {bringer}")]


def _scopes(run: Run, rows: int) -> list[str]:
    """Each name once, with its costliest record: every worker has its own, and so has each class of a file."""

    def peak(scope: ScopeRecord) -> int:
        return (scope.peak or 0) + (scope.gpu_peak or 0) + scope.children

    by_name = {(s.name, s.scope): s for s in sorted(run.scopes, key=lambda s: peak(s) + (s.warmup or 0))}
    largest = heapq.nlargest(rows, by_name.values(), key=peak)
    lines = [
        f"{size_cell(s.peak)} {size_cell(s.retained)} {size_cell(s.warmup)}  {s.name} ({s.scope})"
        + f", and {format_size(s.gpu_peak or 0)} on the GPU" * bool(s.gpu_peak)
        + f", and {format_size(s.children)} in its child processes" * bool(s.children)
        for s in largest
    ]
    return ["host peak  retained   warm-up  collection and wide fixtures", *lines] if lines else []


def _models(run: Run, rows: int) -> list[str]:
    faulty = {finding.subject for finding in run.findings if finding.kind == "scaling"}
    models = (*run.models, *run.gpu_models)
    sound = [model for model in models if model.sweep not in faulty]  # a marker would accept the blow-up
    largest = heapq.nlargest(rows, sound, key=lambda model: model.slope * max(model.sizes.values()))
    lines = []
    for sweep in dict.fromkeys(model.sweep for model in largest):
        lines += [
            f"a marker that fits {sweep}:",
            *(f"  {each.marker}" for each in largest if each.sweep == sweep),
        ]
    return lines


def _unmodelled(run: Run, rows: int) -> list[str]:
    peaks: dict[str, int] = dict.fromkeys(run.unmodelled, 0)
    for test in run.tests:
        if test.sweep in peaks:
            peaks[test.sweep] = max(peaks[test.sweep], test.peak or 0)
    largest = heapq.nlargest(rows, peaks, key=peaks.__getitem__)
    on_gpu = {model.sweep for model in run.gpu_models}
    return [f"no {'host ' * (each in on_gpu)}marker for {each}: {run.unmodelled[each]}" for each in largest]


def _notes(run: Run, everything: bool) -> list[str]:
    warnings = [*run.warnings, *(run.baseline.warnings if run.baseline else ())]
    notes = [f"warning: {warning}" for warning in (warnings if everything else warnings[:3])]
    if len(notes) < len(warnings):
        notes[-1] += f" (and {len(warnings) - len(notes)} more: -v)"
    notes += filter(None, [accepted_line(run.findings)])
    if run.baseline:
        for word, nodeids in (("new since", run.baseline.new), ("missing since", run.baseline.missing)):
            shown = nodeids if everything else nodeids[:3]
            rest = f" and {len(nodeids) - len(shown)} more" if len(shown) < len(nodeids) else ""
            notes += [f"{word} the baseline: {', '.join(shown)}{rest}"] * bool(nodeids)
    by_reason: dict[str, list[str]] = collections.defaultdict(list)
    for figure, reason in run.unmeasured.items():
        by_reason[reason].append(figure)
    reasons = [f"{', '.join(figures)} ({reason})" for reason, figures in by_reason.items()]
    if everything:
        return notes + [f"not measured: {reason}" for reason in reasons]
    return notes + [f"not measured: {'; '.join(reasons)}"] * bool(reasons)
