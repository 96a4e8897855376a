"""Sites as call stacks, from the user's outermost line down to the blocks: what a flame graph draws."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from .._model.place import NativeFunction, Part, Site
from .._verdicts.peaks import by_code, site_key
from .._verdicts.rounding import step_of
from .._verdicts.thresholds import SAVED_SITE, SAVED_SITE_SHARE
from .wording.sites import blocks_text, plain_native
from .wording.words import native_name


class Frame(NamedTuple):
    # "approximate" is a line of the user's too. "other" is memory with no line, such as free heap.
    kind: Literal["user", "approximate", "library", "native", "blocks", "holder", "other"]
    name: str
    file: str | None = None
    line: int | None = None
    alias: str | None = None  # what the findings call it, for the search

    def __str__(self) -> str:
        place = "" if self.file is None else f"{self.file}:{self.line}"
        return ("≈ " if self.kind == "approximate" else "") + " · ".join(filter(None, (self.name, place)))


class CallPath(NamedTuple):
    frames: tuple[Frame, ...]  # the outermost first
    bytes: int


class FrameTable:
    """Numbers the frames, so that each is written once."""

    def __init__(self) -> None:
        self._numbers: dict[Frame, int] = defaultdict(itertools.count().__next__)

    def numbers(self, frames: Iterable[Frame]) -> list[int]:
        return list(map(self._numbers.__getitem__, frames))

    def __iter__(self) -> Iterator[Frame]:
        return iter(self._numbers)


def stacks_of(sites: Iterable[Site]) -> list[CallPath]:
    """The sites as stacks, whose bytes add up to those of the sites."""
    return [CallPath(*stack) for site in sites for stack in _stacks_of_one(site)]


def frames_to(site: Site, part: Part | None = None) -> tuple[Frame, ...]:
    """The callers of the site, or of that part of it, then its own line."""
    places = site.callers if part is None or part.callers is None else part.callers
    callers = [_frame("user", place.code or "", place.file, place.line) for place in reversed(places)]
    if site.file is None:
        return (*callers, _frame("other", site.category))
    kind = "approximate" if site.approximate else "user"
    return (*callers, _frame(kind, site.code or "", site.file, site.line, site.function))


def parts_of(site: Site) -> tuple[Part, ...]:
    """The site's parts. One is made up for a run of the first release, which knew only one function beneath a line."""
    return site.beneath or ((Part(site.bytes, (site.function,)),) if site.function else ())


def frames_of(part: Part) -> tuple[Frame, ...]:
    frames = _library_frames(part.frames)
    return (*frames, _native_frame(part.native)) if part.native else frames


def _stacks_of_one(site: Site) -> Iterator[tuple[tuple[Frame, ...], int]]:
    """Each path through the site's line, and its bytes. What no part explains ends at that line.

    sites.js does the same for the one test that is open, which spares a large report a fifth of its time.
    """
    parts = parts_of(site)
    shares, unexplained = _fitted([part.bytes for part in parts], site.bytes)
    for part, share in zip(parts, shares, strict=True):
        frames = frames_to(site, part) + frames_of(part)
        # Blocks are counted as requested, and not all of that need be resident.
        held, in_small_blocks = _fitted([blocks.count * blocks.size for blocks in part.blocks], share)
        for blocks, size in zip(part.blocks, held, strict=True):
            if size > 0:
                yield (*frames, Frame("blocks", blocks_text(blocks))), size
        if in_small_blocks > 0:
            yield frames, in_small_blocks
    if unexplained > 0:
        yield frames_to(site), unexplained


def _fitted(sizes: list[int], room: int) -> tuple[list[int], int]:
    """The sizes, scaled down if they must be, and the room that they leave."""
    total = sum(sizes)
    return (sizes, room - total) if total <= room or not total else (scaled(sizes, room), 0)


def scaled(sizes: list[int], total: int) -> list[int]:
    """The sizes scaled to add up to `total`."""
    whole = sum(sizes)
    rest = [size * total // whole for size in sizes[1:]]
    return [total - sum(rest), *rest]


# The cases of a sweep share nearly all their frames.
_frame = functools.lru_cache(maxsize=1024)(Frame)


@functools.lru_cache(maxsize=1024)
def _library_frames(names: tuple[str, ...]) -> tuple[Frame, ...]:
    return tuple(Frame("library", name) for name in names)


@functools.lru_cache(maxsize=1024)
def _native_frame(native: NativeFunction) -> Frame:
    return Frame("native", native_name(native), alias=native_name(plain_native(native)))


def restored(before: Sequence[Site], now: Sequence[Site], peak: int) -> Sequence[Site]:
    """Fills in a small baseline's sites from this run's.

    It has only the code and the rounded size of the larger ones.
    """
    if any(site.line for site in before):
        return before
    saved, present, sites = by_code(before), by_code(now), []
    for site in now:
        size, was = present[site_key(site)], saved.get(site_key(site))
        if was is None:
            was = size * (size < max(SAVED_SITE_SHARE * peak, SAVED_SITE) or not site.place)
        was = size if abs(size - was) <= step_of(was) else was
        sites.append(replace(site, bytes=was * site.bytes // max(size, 1), beneath=(), function=None))
    return [*sites, Site("unattributed", max(peak - sum(site.bytes for site in sites), 0))]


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
        frames = without_blocks(stack.frames)
        shared = (present.get(identities(frames[:depth])) for depth in range(len(frames), 0, -1))
        above = next(filter(None, shared), ())
        found.append(CallPath(above + frames[len(above) :], stack.bytes))
    return found


def without_blocks(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return frames[:-1] if frames[-1].kind == "blocks" else frames
