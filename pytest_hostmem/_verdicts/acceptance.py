"""Accepts the findings that a test's marker, a line of `hostmem_accept` or the baseline says are known."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from .._leaks.growth import Evidence
from .._model.holder import Holder
from .._model.kinds import Cause, Kind
from .._model.placeholders import may_be_the_same, unnumbered
from .._model.sizes import suggest
from .diagnosis import cycle_name
from .growth import Cases, about_holders, growing_holders, growth_verdicts
from .ratchet import Ratchet
from .sweeps import Group
from .verdict import Growth, PiledUp, Verdict

NEVER_ACCEPTED = (Kind.BUDGET, Kind.LIMIT, Kind.KILLED, Kind.OUT_OF_MEMORY)
_STRICT = (Kind.GROWTH, Kind.ACCUMULATION, Kind.OUTLIER, Kind.CHURN)


def parse_kind(word: object) -> Kind:
    """The kind of finding with that name. Raises ValueError, with the nearest valid one."""
    if not isinstance(word, str):
        raise ValueError(
            f"needs a kind of finding such as 'growth', or a list of them, not {repr(word)[:60]}"
        )
    try:
        return Kind(word.strip().lower())
    except ValueError:
        kinds = [kind.value for kind in Kind if kind not in NEVER_ACCEPTED]
        raise ValueError(f"unknown kind {word!r}.{suggest(word, kinds, 'Kinds')}") from None


class AcceptLine:
    def __init__(self, text: str) -> None:
        """Raises ValueError with the reason."""
        word, *glob = text.split(maxsplit=1) or [""]
        self.text = text
        self.kind = parse_kind(word.rstrip(":"))
        if not glob:
            raise ValueError(f"write KIND GLOB, such as '{self.kind} test_ops.py::*', not {text!r}")
        self._glob = unnumbered(glob[0].strip())
        first, *middle = map(re.escape, self._glob.split("*"))
        last = f".*{middle.pop()}" if middle else ""
        # Atomic groups, so that a glob with many stars takes no longer than one with few.
        self._pattern = re.compile(first + "".join(f"(?>.*?{part})" for part in middle) + last, re.DOTALL)

    def matches(self, kind: str, names: Iterable[str | None]) -> bool:
        return kind == self.kind and any(self._matches(name) for name in names if name)

    def _matches(self, name: str) -> bool:
        return self._pattern.fullmatch(unnumbered(name)) is not None or may_be_the_same(self._glob, name)


class Acceptance:
    def __init__(
        self,
        lines: Sequence[str],
        ratchet: Ratchet | None = None,
        used: set[str] | None = None,
        evidence: Evidence | None = None,
    ) -> None:
        """`used` collects the lines that matched."""
        self._lines = [AcceptLine(text) for text in lines]
        self._ratchet = ratchet
        self._evidence = evidence
        self._used = set() if used is None else used

    def applied(self, verdict: Verdict, cases: Cases, group: Group | None = None) -> Verdict:
        """The verdict with acceptance applied. `cases` are the tests that it is about, or their whole sweep."""
        if verdict.budget or verdict.kind in NEVER_ACCEPTED:
            return verdict
        named = [case for case in cases if case.nodeid == verdict.subject]
        own = named or cases
        if self._is_listed(verdict.kind, [*_names(verdict), *(case.sweep for case in named)]):
            return accepted(verdict)
        if any(verdict.kind in case.accepts for case in own):
            unmarked = _of_unmarked_cases(verdict, own, self._evidence)
            if unmarked is None:
                return accepted(verdict)
            verdict = unmarked
        ratchet = self._ratchet
        was_there = bool(ratchet and group and ratchet.had(group, verdict))

        def is_known(holder: Holder) -> bool:
            if self._is_listed(verdict.kind, (holder.path, holder.group)):
                return True
            return was_there and bool(ratchet and group and ratchet.knows_holder(group, holder))

        if growing_holders(verdict):
            return _by_holders(verdict, is_known)
        return accepted(verdict) if was_there else verdict

    def _is_listed(self, kind: Kind, names: Sequence[str | None]) -> bool:
        matching = {line.text for line in self._lines if line.matches(kind, names)}
        self._used |= matching
        return bool(matching)


def accepted(verdict: Verdict) -> Verdict:
    return replace(verdict, accepted=True, failed=False, accept_with=())


def _names(verdict: Verdict) -> list[str | None]:
    """The names by which the whole finding can be accepted. A growing container accepts only its own part."""
    names: list[str | None] = [verdict.subject]
    if verdict.native:
        names += [verdict.native.library, verdict.native.function]
    if isinstance(verdict.evidence, PiledUp):
        names += [holder.group for holder in verdict.evidence.diagnosis.holders]
    if isinstance(verdict.evidence, Growth | PiledUp) and verdict.cause is Cause.CYCLE:
        names.append(cycle_name(verdict.evidence.diagnosis))
    return names if growing_holders(verdict) else [*names, verdict.holder]


def _of_unmarked_cases(verdict: Verdict, cases: Cases, evidence: Evidence | None) -> Verdict | None:
    """What is left of the finding without the cases whose marker accepts it."""
    unmarked = [case for case in cases if verdict.kind not in case.accepts]
    if verdict.kind is not Kind.GROWTH or evidence is None:
        worst = getattr(verdict.evidence, "test", None)
        return verdict if any(case is worst for case in unmarked) else None
    for left in growth_verdicts(verdict.subject, evidence.of_cases(unmarked)):
        if (left.memory, left.cause) == (verdict.memory, verdict.cause):
            return replace(left, failed=verdict.failed, worker=verdict.worker)
    return None


def _by_holders(verdict: Verdict, is_known: Callable[[Holder], bool]) -> Verdict:
    """The verdict as accepted if every holder is known, and otherwise narrowed to the unknown holders."""
    unknown = [holder for holder in growing_holders(verdict) if not is_known(holder)]
    return about_holders(verdict, unknown) if unknown else accepted(verdict)


def with_lines_to_accept(verdict: Verdict) -> Verdict:
    """Adds the lines that would accept a strict failure: the narrowest globs that stay the same from run to run."""
    if not verdict.failed or verdict.budget or verdict.kind not in _STRICT:
        return verdict
    globs: list[str] = []
    for each in (verdict, *verdict.also):
        function = each.native and each.native.function
        subject = each.evidence.test.sweep if isinstance(each.evidence, PiledUp) else each.subject
        own = [holder.group for holder in growing_holders(each)] or [function or subject]
        globs += (f"{each.kind} {glob}" for glob in own)
    return replace(verdict, accept_with=tuple(dict.fromkeys(globs)))
