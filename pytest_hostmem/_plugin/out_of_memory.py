"""Finds out what filled the GPU when a test runs out of it, while the traceback still holds the test's tensors."""

from __future__ import annotations

import bisect
import traceback
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pytest

from .._capture.faults import Faults
from .._devices.pool_blocks import blocks_in_use
from .._devices.torch_segments import Segment, refusal_in, segments_on
from .._host.allocators import open_heap
from .._host.ownership import Ownership
from .._leaks.holders.roots import Named, Roots
from .._leaks.holders.search import BlockSearch
from .._leaks.holders.started import Started
from .._model.allocations import Block, BlockKind
from .._model.edges import Edge, Via
from .._model.full_card import FullCard, LiveBlocks
from .._model.holder import Holder
from .._model.place import Place
from .._model.stack import NOWHERE
from .._native import core
from .._peaks.attributor import Attributor
from .._peaks.sites import allocating
from .._report.text import printable
from .._report.wording.full_card import full_card_lines
from .exhaustion import FULL_CARD, exhaustion_of, message_of, with_causes

_MOST_GROUPS = 6  # in each table


@dataclass(slots=True, eq=False)
class _Group:
    """The live blocks of one line."""

    site: Place | None
    is_own: bool
    blocks: list[Block] = field(default_factory=list)
    segments: dict[int, Segment] = field(default_factory=dict)  # those with holes

    @property
    def bytes(self) -> int:
        return sum(block.resident for block in self.blocks)

    @property
    def holes(self) -> int:
        return sum(segment.holes for segment in self.segments.values())


class OutOfMemoryReports:
    def __init__(self, attributor: Attributor, roots: Roots, faults: Faults) -> None:
        self._attributor = attributor
        self._roots = roots
        self._faults = faults
        self._tests: list[str] = []
        self._before: list[int] = []  # the last window before each of those tests

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._tests.append(nodeid)
        self._before.append(core.pool_windows_so_far())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo:
            with self._faults.step():
                self._explain(call.excinfo.value, item, report)
        return report

    def _explain(self, error: BaseException, item: pytest.Item, report: pytest.TestReport) -> None:
        if (exhaustion := exhaustion_of(error)) and exhaustion.memory == "gpu":
            card = self._full_card(error)
            if lines := full_card_lines(card):
                item.stash[FULL_CARD] = card
                report.sections.append(
                    ("hostmem: who held the GPU's memory", "\n".join(map(printable, lines)))
                )

    def _full_card(self, error: BaseException) -> FullCard:
        refusals = (refusal_in(message_of(each)) for each in with_causes(error))
        device, refusal = next(filter(None, refusals), (0, None))
        segments = segments_on(device) if refusal else []
        groups = self._groups(segments)
        largest = sorted(groups, key=lambda group: -group.bytes)[:_MOST_GROUPS]
        pins = sorted((each for each in groups if each.holes), key=lambda group: -group.holes)[:_MOST_GROUPS]
        holders = self._holders(list(dict.fromkeys(largest + pins)), error)
        return FullCard(
            refusal,
            sum(group.bytes for group in groups if group.is_own),
            sum(group.bytes for group in groups if not group.is_own),
            tuple(self._described(group, holders[group]) for group in largest),
            tuple(self._described(group, holders[group]) for group in pins),
            any(segment.is_expandable for segment in segments),
        )

    def _groups(self, segments: Sequence[Segment]) -> list[_Group]:
        groups: dict[tuple[Place | None, bool], _Group] = {}
        for block, segment in _blocks(segments):
            site = allocating(block.stack, block.size, self._attributor).site.place
            key = site, block.stack is NOWHERE or block.epoch > self._before[-1]
            group = groups.get(key) or groups.setdefault(key, _Group(*key))
            group.blocks.append(block)
            if segment and id(segment) not in group.segments and segment.holes:
                group.segments[id(segment)] = segment
        return list(groups.values())

    def _holders(self, groups: list[_Group], error: BaseException) -> dict[_Group, Holder | None]:
        """Finds the holders with a search of its own, since no other search has the failed frames as roots."""
        roots = self._roots.with_more(list(_locals(error, self._roots.ownership)))
        search = BlockSearch(roots, Started(), is_glibc=open_heap().name == "glibc")
        found = search.near([group.blocks for group in groups]) if groups else []
        return {
            group: replace(own.holders[0], memory="gpu") if own.holders else None
            for group, own in zip(groups, found, strict=True)
        }

    def _described(self, group: _Group, holder: Holder | None) -> LiveBlocks:
        earlier = {bisect.bisect_left(self._before, b.epoch) - 1 for b in group.blocks if not group.is_own}
        tests = [self._tests[index] for index in sorted(earlier) if index >= 0]
        return LiveBlocks(
            group.bytes,
            len(group.blocks),
            group.is_own,
            group.site,
            holder,
            next(iter(tests), None),
            len(tests),
            len(group.segments),
            sum(segment.size for segment in group.segments.values()),
            group.holes,
        )


def _blocks(segments: Sequence[Segment]) -> Iterator[tuple[Block, Segment | None]]:
    """The card's live blocks.

    The segments list them all; we have their stacks, but only a sample of the small ones.
    """
    tracked = {block.address: block for block in blocks_in_use("gpu")}
    if not segments:
        yield from ((block, None) for block in tracked.values())
    for segment in segments:
        for address, size in segment.blocks.items():
            block = tracked.get(address) or Block(address, size, size, BlockKind.HEAP, 0, 0, NOWHERE)
            yield block._replace(size=size, resident=size), segment


def _locals(error: BaseException, ownership: Ownership) -> Iterator[Named]:
    frames = (frame for each in with_causes(error) for frame, _ in traceback.walk_tb(each.__traceback__))
    for frame in dict.fromkeys(frames):
        if ownership.is_users(frame.f_code.co_filename) and frame.f_locals is not frame.f_globals:
            for name, value in frame.f_locals.items():
                if name.isidentifier():  # pytest's rewritten asserts have others
                    yield Edge(Via.LOCAL, name, frame.f_code.co_name), value
