"""Sites as call stacks, from the user's outermost line down to the blocks: what a flame graph draws."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from .._model.place import Blocks, NativeFunction, Part, Place, Site
from .._model.records import TestRecord
from .._model.sizes import format_size


class Frame(NamedTuple):
    # "approximate" is a line of the user's too. "other" is memory with no line, such as free heap.
    kind: Literal["user", "approximate", "library", "native", "blocks", "other"]
    name: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        place = "" if self.file is None else f"{self.file}:{self.line}"
        return ("≈ " if self.kind == "approximate" else "") + " · ".join(filter(None, (self.name, place)))


class CallPath(NamedTuple):
    frames: tuple[Frame, ...]  # the outermost first
    bytes: int


class FrameTable:
    """Numbers the frames, so that each is written once."""

    def __init__(self) -> None:
        self._numbers: dict[Frame, int] = {}

    def numbers(self, frames: Iterable[Frame]) -> list[int]:
        return [self._numbers.setdefault(frame, len(self._numbers)) for frame in frames]

    def __iter__(self) -> Iterator[Frame]:
        return iter(self._numbers)


def stacks_of(sites: Iterable[Site]) -> list[CallPath]:
    """Their bytes add up to those of the sites."""
    return [stack for site in sites for stack in _site_stacks(site) if stack.bytes > 0]


def _site_stacks(site: Site) -> Iterator[CallPath]:
    above = tuple(_user_frame(caller) for caller in reversed(site.callers))
    place = site.place
    above += (_user_frame(place, site.approximate) if place else Frame("other", site.category),)
    parts = site.beneath or ((Part(site.bytes, (site.function,)),) if site.function else ())
    shares = _fitted([part.bytes for part in parts], site.bytes)
    for part, share in zip(parts, shares, strict=True):
        frames = (*above, *(Frame("library", name) for name in part.frames))
        frames += (_native_frame(part.native),) if part.native else ()
        # Blocks are counted as requested, and not all of that need be resident.
        held = _fitted([blocks.count * blocks.size for blocks in part.blocks], share)
        for blocks, size in zip(part.blocks, held, strict=True):
            yield CallPath((*frames, _blocks_frame(blocks)), size)
        yield CallPath(frames, share - sum(held))
    yield CallPath(above, site.bytes - sum(shares))


def _fitted(sizes: list[int], room: int) -> list[int]:
    """Scaled down alike where they do not fit."""
    total = sum(sizes)
    if total <= max(room, 0):
        return sizes
    rest = [size * room // total for size in sizes[1:]]
    return [room - sum(rest), *rest]


def _user_frame(place: Place, approximate: bool = False) -> Frame:
    return Frame("approximate" if approximate else "user", place.code or "", place.file, place.line)


def _native_frame(native: NativeFunction) -> Frame:
    return Frame("native", f"{native.function} in {native.library}" if native.function else native.library)


def _blocks_frame(blocks: Blocks) -> Frame:
    explained = f" ({blocks.explained})" if blocks.explained else ""
    return Frame("blocks", f"{blocks.count:,} × {format_size(blocks.size)}{explained}")


def aligned(before: Iterable[CallPath], now: Iterable[CallPath]) -> list[CallPath]:
    """A baseline's stacks in the frames of this run. Lines move between two versions, and blocks change size."""

    def identities(frames: tuple[Frame, ...]) -> tuple[object, ...]:
        return tuple((frame.file, frame.name or frame.line) for frame in frames)

    present = {
        identities(stack.frames[:depth]): stack.frames[:depth]
        for stack in now
        for depth in range(len(stack.frames) + 1)
    }
    found = []
    for stack in before:
        frames = _without_blocks(stack.frames)
        shared = (present.get(identities(frames[:depth])) for depth in range(len(frames), 0, -1))
        above = next(filter(None, shared), ())
        found.append(CallPath(above + frames[len(above) :], stack.bytes))
    return found


def _without_blocks(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return frames[:-1] if frames[-1].kind == "blocks" else frames


class Held(NamedTuple):
    stacks: list[CallPath]  # the largest first
    freed: int  # how much was taken off them for tests that freed older memory


def held_at_end(tests: Iterable[TestRecord]) -> Held:
    """What the tests left on the host. A record does not say whose memory a test freed: the newest is taken."""
    piles: dict[str | None, list[CallPath]] = defaultdict(list)
    freed = 0
    for test in tests:
        if test.kept:
            pile = piles[test.worker]
            freed += _take_off(pile, test.kept.freed)
            pile += _left_by(test, test.kept.live + test.kept.native + test.kept.unknown)
    totals: Counter[tuple[Frame, ...]] = Counter()
    for pile in piles.values():
        for stack in pile:
            totals[stack.frames] += stack.bytes
    return Held([CallPath(*entry) for entry in totals.most_common() if entry[1] > 0], freed)


def _left_by(test: TestRecord, held: int) -> Sequence[CallPath]:
    """`kept_sites` also has the garbage that settling released, and may not explain all that stayed."""
    stacks = stacks_of(site for site in test.kept_sites if site.place or site.beneath)
    shares = _fitted([stack.bytes for stack in stacks], held)
    left = [
        CallPath(_without_blocks(stack.frames), share) for stack, share in zip(stacks, shares, strict=True)
    ]
    unplaced = Frame("other", "no line recorded"), Frame("other", test.sweep)
    return [stack for stack in (*left, CallPath(unplaced, held - sum(shares))) if stack.bytes > 0]


def _take_off(pile: list[CallPath], size: int) -> int:
    left = size
    while pile and left > 0:
        frames, held = pile.pop()
        if held > left:
            pile.append(CallPath(frames, held - left))
        left -= min(held, left)
    return size - left
