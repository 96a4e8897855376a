"""A process that was killed, ran out of memory or reached the limit, and memory that belongs to no single test."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence

from ..._model.records import BlockGroup
from ..._model.sizes import MiB, format_size
from ..._verdicts.verdict import (
    Earlier,
    Keeper,
    Killed,
    LargeScope,
    LeftSegments,
    OutOfMemory,
    OverLimit,
    Verdict,
)
from ..text import plural
from .budgets import peak_words
from .children import children_remedy, children_words
from .full_card import ASK_FOR_LESS, because, card_evidence, card_remedy
from .remedies import for_holder
from .sites import site_table
from .words import Words, at

_MOST_KEEPERS = 6
_MOST_FRAMES = 3


def killed(verdict: Verdict, evidence: Killed) -> Words:
    test, earlier = evidence.test, evidence.earlier
    when, who = ("while collecting this file", "it") if test.collecting else ("during this test", "the test")
    headline = f"the process died {when}"
    if test.reached is not None:
        headline += f", at {format_size(test.reached)} or more"
        headline += f", of which {who} had taken {format_size(test.peak)}" if test.peak else ""
    lines = [headline]
    if test.oom_kills:
        lines.append(f"  the cgroup has counted {plural(test.oom_kills, 'OOM kill')} since the run began")
    elif test.oom_kills == 0:
        lines.append("  the cgroup has counted no OOM kill, so it was a crash or another killer")
    for depth, place in enumerate(test.stack[:_MOST_FRAMES]):
        lines.append(f"  {'called from' if depth else 'memory last rose at'} {at(place)}")
    if request := test.last_request:
        lines.append(f"  the last request under way was for {_blocks(request)}")
    if test.live_blocks:
        lines.append("  the largest live blocks were:")
        lines += [f"    {_blocks(group)}" for group in test.live_blocks[:_MOST_KEEPERS]]
    remedy = "Run with --hostmem-limit=90% to fail such a test, with its sites, and go on."
    if test.collecting:
        remedy = (
            "Build large data in a test or a fixture: what a file makes at import stays for the whole run."
        )
    elif earlier.outweighs:
        remedy = f"The test that died is not the one that held the most. {for_holder(earlier.holder)}"
    elif request and request.size > (test.reached or 0) / 2:
        remedy = "Make that allocation smaller: --hostmem-limit cannot stop a test in the middle of one."
    return Words(lines + _earlier_lines(earlier), remedy)


def out_of_memory(verdict: Verdict, evidence: OutOfMemory) -> Words:
    test, earlier, taken = evidence.test, evidence.earlier, verdict.bytes or 0
    name, sites = ("GPU", test.gpu_sites or ()) if verdict.memory == "gpu" else ("host", test.sites)
    lines = [f"the test ran out of {name} memory" + f", after taking {format_size(taken)}" * (taken >= MiB)]
    lines += [f"  the request that failed was at {at(place)}" for place in test.stack[:1]]
    at_peak = site_table([site for site in sites if site.place][:_MOST_FRAMES], taken)
    if card := test.full_card:
        lines[0] = f"the test ran out of GPU memory: {because(card)}" if card.refusal else lines[0]
        lines += card_evidence(card)
        if at_peak and card.own < (test.device.gpu_live_peak if test.device else 0) / 2:
            lines += [
                "  most of what the test took was freed as the error rose; at its peak it had:",
                *at_peak,
            ]
        return Words(lines, card_remedy(card))
    lines, remedy = lines + at_peak, ASK_FOR_LESS
    if earlier.outweighs and earlier.keepers:
        cure = for_holder(earlier.holder) if earlier.holder else "Release that before this test runs."
        remedy = f"What ran earlier holds more than this test took. {cure}"
    return Words(lines + _earlier_lines(earlier), remedy)


def _blocks(group: BlockGroup) -> str:
    size = format_size(group.size) if group.count == 1 else f"{group.count:,} × {format_size(group.size)}"
    return f"{size} at {at(group.stack[0])}" if group.stack else size


def over_limit(verdict: Verdict, evidence: OverLimit) -> Words:
    test, earlier = evidence.test, evidence.earlier
    size, limit = format_size(test.reached or 0), format_size(evidence.limit)
    reached = f"the process reached {size}, over --hostmem-limit of {limit}"
    if evidence.in_fixture:
        lines, remedy = Words([f"{reached}, in a fixture at {test.stack[0]}"])
    elif (test.children_peak or 0) > (test.peak or 0):
        imports = sum(site.bytes for site in test.child_sites or () if site.category == "imports")
        took = f"this test's children took {format_size((test.children_peak or 0) - imports)} of that"
        took += ", not counting their imports" * bool(imports)
        lines, _ = children_words(test, f"{reached.replace('process', 'processes', 1)}; {took}")
        remedy = children_remedy([site for site in test.child_sites or () if site.category != "imports"])
    else:
        lines, remedy = peak_words(test, f"{reached}; this test took {format_size(test.peak or 0)} of that")
    if earlier.outweighs:
        remedy = f"Earlier tests hold more than this one took. {for_holder(earlier.holder)}"
    return Words(lines + _earlier_lines(earlier), remedy)


def _earlier_lines(earlier: Earlier) -> list[str]:
    """A row for each keeper. Where they are too many, those of one holder, or else of one sweep, share a row."""
    alike: dict[object, list[Keeper]] = defaultdict(list)
    for each in earlier.keepers:
        shared = each.holder.group if each.holder else (each.scope, each.name.partition("[")[0])
        alike[shared if len(earlier.keepers) > _MOST_KEEPERS else len(alike)].append(each)
    largest = heapq.nlargest(_MOST_KEEPERS, alike.values(), key=lambda own: sum(each.bytes for each in own))
    rows = list(map(_keepers_row, largest))
    return [f"  what ran earlier still held {format_size(earlier.held)}:", *rows] if rows else []


def _keepers_row(keepers: Sequence[Keeper]) -> str:
    first, *others = keepers
    who = ": ".join(filter(None, (first.scope, first.name))) + f" and {len(others):,} more" * bool(others)
    where = ""
    if holder := first.holder:  # its path is that of the latest search, which may be another case's entry
        is_an_entry = not others and holder.path.startswith(f"{holder.group}[")
        where = f"  in {holder.group}" + "[...]" * is_an_entry
    return f"  {format_size(sum(each.bytes for each in keepers)):>10}  {who}{where}"


def resident(verdict: Verdict, evidence: LargeScope) -> Words:
    scope, total = evidence.scope, verdict.bytes or 0
    if scope.scope == "collection":
        lines = [
            f"collecting this file keeps {format_size(total)} for the whole run, whichever tests are selected"
        ]
        lines += [f"  held by {scope.holder}"] * bool(scope.holder)
        remedy = "Parametrize with shapes or seeds, and build the data in the test or in a fixture."
    else:
        lines = [f"the {scope.scope}-scoped fixture `{scope.name}` keeps {format_size(total)}"]
        chain = [f"{name} (autouse)" if name == scope.autouse else name for name in scope.requested_by]
        if scope.autouse == scope.name:
            lines.append("  it is autouse, so every test in its reach pulls it in")
        lines += [f"  pulled in by {', for '.join(chain)}"] * bool(chain)
        remedy = "If the tests do not all need it, narrow its scope or request it only where it is used."
        if "." in scope.name:
            remedy = "If the tests do not all need it, build it in a fixture that only they request."
        if scope.autouse:
            remedy = f"Drop autouse from `{scope.autouse}`, so that only the tests that need the memory ask for it."
    lines += site_table([site for site in scope.sites if site.place][:2], scope.peak or total)
    return Words(lines, remedy)


def left_segments(verdict: Verdict, evidence: LeftSegments) -> Words:
    size, segments = format_size(verdict.bytes or 0), plural(verdict.count or 0, "segment")
    return Words(
        [
            f"left {size} of shared memory behind in {segments}",
            f"  such as {evidence.largest}, which RSS does not show once it is closed",
        ],
        "Call unlink() on the segment in teardown: close() alone frees nothing.",
    )
