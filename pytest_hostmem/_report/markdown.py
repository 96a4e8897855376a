"""The report as Markdown, short enough for a CI job summary or a comment on a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from .._model.balance import Balance
from .._model.baseline import Comparison
from .._model.place import Site
from .._model.records import Run, TestRecord
from .._verdicts.checks import lower_bound
from . import view
from .changes import tally
from .labels import Labels
from .largest import highest_tests, peak_sites
from .memories import HOST, MEMORIES
from .text import printable
from .wording import balance
from .wording.acceptance import accepted_line
from .wording.baseline import figure_name
from .wording.fit import run_lines
from .wording.savings import amount, peak_note
from .wording.sites import top_sites

# With these the report stays under the 65,536 characters that GitHub allows a comment.
_MOST_TOPICS = 10
_MOST_ROWS = 10
_MOST_HOLDINGS = 5
_MOST_SITES = 2  # of one peak
_MOST_LINES = 12
_LONGEST_ID = 100  # in a table, before it loses what its siblings share
_LONGEST_CODE = 80
_LONGEST_TEXT = 240
_BAR = r"\|"
_MARKUP = re.compile(r"[\\`*_\[\]<>&~$@#!]|://|www\.|:\w+:|^[-+=]+$|^\d+[.)]$")
_QUOTED = re.compile(r"\(?`[^`]+`[).,:;]*")  # code already
_WORD = re.compile(rf"{_QUOTED.pattern}(?!\S)|\S+")  # a quoted command is one


def render_markdown(run: Run) -> str:
    when = f" The run began on {view.started(run)}." if view.started(run) else ""
    blocks = ["## Memory report", f"**{view.verdict(run)}** {_text(view.outcomes(run))}.{when}"]
    blocks += _savings(run)
    topics = [topic for topic in view.topics(run) if not topic.finding.accepted]
    for topic in topics[:_MOST_TOPICS]:
        blocks += _topic(topic)
    if len(topics) > _MOST_TOPICS:
        left_out = sum(topic.count for topic in topics[_MOST_TOPICS:])
        blocks.append(f"The HTML report has {view.counted(left_out, 'more finding')}.")
    if accepted := accepted_line(run.findings):
        blocks.append(f"{_text(accepted)}.")
    if warnings := view.warnings(run):
        blocks += ["### Warnings", _list(warnings)]
    if run.baseline:
        blocks += _baseline(run.baseline, run)
    labels = Labels(run)
    if largest := highest_tests(run, _MOST_ROWS):
        blocks += ["### Largest tests", _largest_tests(largest, labels)]
    if (fullest := balance.fullest(run)) and fullest.holdings:
        blocks += _still_held(fullest)
    if lines := run_lines(run, everything=False):
        blocks += ["### The run as a whole", _fenced(labels.narrowed(lines, _LONGEST_TEXT), 2 * _MOST_LINES)]
    if run.unmeasured:
        blocks += ["### Not measured", _list([f"{name}: {why}" for name, why in run.unmeasured.items()])]
    return "\n\n".join(blocks) + "\n"


def _savings(run: Run) -> list[str]:
    if not run.savings:
        return []
    rows = [
        (
            amount(each) + " on the GPU" * (each.memory == "gpu"),
            f"{_code(each.subject)}: {_text(each.message)}",
            _code(str(each.site)) if each.site else "",
            _text(each.remedy, longest=3 * _LONGEST_TEXT),
        )
        for each in run.savings
    ]
    note = f"; {_text(note)}" if (note := peak_note(run)) else ""
    return [
        "### What to change first",
        f"Each figure is how far the run's peak falls if that change alone is made{note}.",
        _table(("Saves", "Memory", "Line", "Change"), "rlll", rows),
    ]


def _topic(topic: view.Topic) -> list[str]:
    finding = topic.finding
    where = f" at {_code(str(finding.site))}" if finding.site else ""
    blocks = [
        f"### {'Failed' if finding.failed else 'Note'}: {_text(view.title(finding))}",
        _subject(finding.subject, finding.worker) + where,
        _fenced(finding.message.split("\n"), _MOST_LINES),
    ]
    if finding.remedy:
        blocks.append(f"**Remedy:** {_text(finding.remedy, longest=3 * _LONGEST_TEXT)}")
    if topic.others:
        named = ", ".join(_subject(other.subject, other.worker) for other in topic.others[:3])
        blocks.append(
            f"Also {named}" + (f" and {len(topic.others) - 3:,} more." if topic.others[3:] else ".")
        )
    return blocks


def _fenced(text: Sequence[str], most: int) -> str:
    lines = list(map(_short, text))
    if len(lines) > most:
        lines[most - 1 :] = ["  …"]
    fence = "`" * max(3, _longest_backtick_run("\n".join(lines)) + 1)
    return "\n".join([f"{fence}text", *lines, fence])


def _baseline(comparison: Comparison, run: Run) -> list[str]:
    blocks = ["### Against the baseline", f"Tests: {tally(comparison, run.findings)}."]
    for finding in view.wider_regressions(run)[:_MOST_ROWS]:
        headline = finding.message.partition("\n")[0]
        blocks.append(f"**Regressed:** {_subject(finding.subject, finding.worker)}: {_text(headline)}")
    rows = [
        (
            _subject(change.nodeid, change.worker),
            _text(figure_name(change)),
            view.size(change.before),
            view.size(change.after),
            view.signed_size(change.after - change.before),
            "**regressed**" if change.verdict == "regressed" else _text(change.verdict),
        )
        for change in view.moved(comparison)[:_MOST_ROWS]
    ]
    if rows:
        blocks.append(_table(("Test", "Figure", "Before", "After", "Change", "Verdict"), "llrrrl", rows))
    for name, nodeids in (("New", comparison.new), ("Missing", comparison.missing)):
        if nodeids:
            blocks += [f"{name} tests:", _list(nodeids, as_code=True)]
    return blocks


def _still_held(fullest: Balance) -> list[str]:
    rows = [
        (view.size(each.bytes), _code(balance.who_holds(each)), _code(balance.who_brought(each)))
        for each in fullest.holdings[:_MOST_HOLDINGS]
    ]
    return [
        "### Still held at the end",
        f"From the first test to the last, {_text(balance.equation(fullest))}.",
        _table(("Size", "Held by", "Left by"), "rll", rows),
    ]


def _largest_tests(tests: Sequence[TestRecord], labels: Labels) -> str:
    others = [memory for memory in MEMORIES if memory is not HOST and any(map(memory.peak, tests))]
    peaks = [f"{memory.name[0].upper()}{memory.name[1:]} peak" for memory in others]
    rows = [
        (
            _subject(
                labels.brief(test.nodeid) if len(test.nodeid) > _LONGEST_ID else test.nodeid, test.worker
            ),
            _text(test.outcome),
            ("≥ " if lower_bound(test, "peak") else "") + view.size(test.peak),
            "" if test.expected is None else view.size(test.expected),
            view.size(test.retained),
            *(view.size(memory.peak(test)) for memory in others),
            "; ".join(
                _site(site, "" if memory is HOST else f"{memory.name} ", sum(each.bytes for each in sites))
                for memory, sites in peak_sites(test)
                for site in top_sites(sites, _MOST_SITES)
            ),
        )
        for test in tests
    ]
    header = ("Test", "Outcome", "Host peak", "Expected", "Host retained", *peaks, "Top sites")
    return _table(header, f"llrrr{'r' * len(others)}l", rows)


def _site(site: Site, memory: str, total: int) -> str:
    words = [f"{site.bytes / total:.0%} {memory}{_text(site.category, _LONGEST_CODE)}"]
    words += [_code(_short(site.code, _LONGEST_CODE))] if site.code else []
    words += [f"{'near' if site.approximate else 'at'} {_code(str(site.place))}"] if site.place else []
    return " ".join(words)


def _table(header: Sequence[str], alignment: str, rows: Iterable[Sequence[str]]) -> str:
    rule = ["---:" if side == "r" else "---" for side in alignment]
    # In a table a bar ends the cell even inside a code span.
    return "\n".join(f"| {' | '.join(c.replace('|', _BAR) for c in row)} |" for row in (header, rule, *rows))


def _list(items: Sequence[str], *, as_code: bool = False) -> str:
    lines = [f"- {_code(item) if as_code else _text(item)}" for item in items[:_MOST_ROWS]]
    return "\n".join(lines + ([f"- and {len(items) - _MOST_ROWS:,} more"] if items[_MOST_ROWS:] else []))


def _subject(name: str, worker: str | None) -> str:
    return _code(name) + (f" on {_code(worker)}" if worker else "")


def _short(text: str, longest: int = _LONGEST_TEXT) -> str:
    text = printable(text)
    return text if len(text) <= longest else text[: longest - 1] + "…"


def _longest_backtick_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _code(text: str) -> str:
    text = _short(text)
    ticks = _longest_backtick_run(text)
    return f"`{text}`" if not ticks else f"{'`' * (ticks + 1)} {text} {'`' * (ticks + 1)}"


def _text(text: str, longest: int = _LONGEST_TEXT) -> str:
    """Prose that may quote the user's names. Words that could be markup, a link or a mention become code."""
    return " ".join(map(_word, _WORD.findall(_short(" ".join(text.split()), longest))))


def _word(word: str) -> str:
    if not _MARKUP.search(word) or _QUOTED.fullmatch(word):
        return word
    stem = word.rstrip(".,:;")
    return _code(stem) + word[len(stem) :]
