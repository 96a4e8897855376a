"""The candidates for what to change first that are in child processes."""

from __future__ import annotations

from collections import defaultdict

from .._leaks.growth import Window
from .._model.accuracy import PEAK_ACCURACY
from .._model.place import Place, Site
from .._model.records import ScopeRecord, TestRecord
from .candidates import Candidate, Named, Source, is_collection, line_of, uses
from .lasting_children import in_blocks
from .replay import Ledger, Stage


def add_children(ledger: Ledger, position: int, stage: Stage, named: Named) -> None:
    """Adds a candidate for each of the children's lines, and one for what has no line, such as their imports."""
    test = stage.record
    if not (isinstance(test, TestRecord) and ledger.memory == "host" and test.children_peak):
        return
    most = min(test.children_peak, max(stage.rise - (test.peak or 0), 0))
    for site in test.child_sites or [Site("unattributed", test.children_peak)]:
        candidate = named(Source.CHILDREN, line_of(site) if site.place else test.sweep)
        own = candidate.reliefs[ledger].own
        own[position] = min(own[position] + site.bytes, most)
        candidate.windows.append((own[position], test))
        candidate.sites.append(site)
        in_children = (pile for pile in test.accumulations if pile.children and pile.place)
        candidate.piles += [(test, pile) for pile in in_children if str(pile.place) == str(site.place)]


def add_fixtures_children(ledger: Ledger, position: int, scope: Window, named: Named) -> None:
    """Adds what a wide fixture's processes hold during the tests that do not use it. Their samples show that."""
    if not (isinstance(scope, ScopeRecord) and scope.children and ledger.memory == "host"):
        return
    candidate = named(Source.COLLECTION if is_collection(scope) else Source.FIXTURE, scope.name)
    candidate.windows.append((scope.children, scope))
    for at in range(position + 1, len(ledger.stages)):
        later = ledger.stages[at].record
        if later.name == scope.name if isinstance(later, ScopeRecord) else not scope.lasts_through(later):
            break
        if isinstance(later, TestRecord) and not uses(later, scope):
            at_first = next((theirs for *_, theirs in later.timeline if theirs is not None), 0)
            candidate.reliefs[ledger].own[at] += min(at_first, scope.children)


def add_children_left(ledger: Ledger, candidate: Candidate) -> None:
    """Adds the children that tests left running. They have no cohorts."""
    count = 0
    for position, stage in enumerate(ledger.stages):
        test, needs_them = stage.record, False
        if isinstance(test, TestRecord) and (kept := test.kept):
            has_added_one, count = (kept.child_count or 0) > count, kept.child_count or count
            # A test that uses the older children would start its own without them.
            have_grown = (test.children_peak or 0) >= PEAK_ACCURACY
            needs_them = bool(test.child_processes or kept.unfollowed or have_grown) and not has_added_one
            candidate.windows += [(kept.children, test)] * (kept.children > 0)
        candidate.reliefs[ledger].add(position, position + 1, 0 if needs_them else stage.children)


def add_childrens_leftovers(ledger: Ledger, named: Named) -> None:
    """Adds a candidate for each holder in which lasting children keep what the tests made them allocate."""
    lines: dict[str, set[Place | None]] = defaultdict(set)
    for test in ledger.tests:
        for holder in test.child_holders:
            lines[holder.group].add(holder.allocated_at)
    for group, own in lines.items():
        candidate, held = named(Source.CHILDRENS_LEFTOVERS, group), 0
        for position, stage in enumerate(ledger.stages):
            held = min(held, stage.children)
            candidate.reliefs[ledger].add(position, position + 1, held)
            if size := _gain_on(own, stage.record):
                held += size
                candidate.windows.append((size, stage.record))


def _gain_on(lines: set[Place | None], test: Window) -> int:
    """How far the children rose on these lines. New blocks that take the place of older ones raise nothing."""
    if not (isinstance(test, TestRecord) and test.kept):
        return 0
    return min(in_blocks(test, lines), max(test.kept.children, 0))
