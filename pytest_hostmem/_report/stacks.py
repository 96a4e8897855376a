"""Sites as call stacks, from the user's outermost line down to the blocks: what a flame graph draws."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from .._model.place import Part, Site
from .._model.sizes import format_size
from .wording.words import native_name


class Frame(NamedTuple):
    # "approximate" is a line of the user's too. "other" is memory with no line, such as free heap.
    kind: Literal["user", "approximate", "library", "native", "blocks", "holder", "other"]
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
        self._numbers: dict[Frame, int] = defaultdict(itertools.count().__next__)

    def numbers(self, frames: Iterable[Frame]) -> list[int]:
        return list(map(self._numbers.__getitem__, frames))

    def __iter__(self) -> Iterator[Frame]:
        return iter(self._numbers)


def stacks_of(sites: Iterable[Site]) -> list[CallPath]:
    """Their bytes add up to those of the sites."""
    stacks = []
    for site in sites:
        above = frames_to(site)
        stacks += [CallPath(above + frames, size) for frames, size in stacks_beneath(site)]
    return stacks


def frames_to(site: Site) -> tuple[Frame, ...]:
    """The site's callers, then its own line."""
    callers = [_frame("user", place.code or "", place.file, place.line) for place in reversed(site.callers)]
    if site.file is None:
        return (*callers, _frame("other", site.category))
    kind = "approximate" if site.approximate else "user"
    return (*callers, _frame(kind, site.code or "", site.file, site.line))


def stacks_beneath(site: Site) -> Iterator[tuple[tuple[Frame, ...], int]]:
    """Each path below the site's line, and its bytes. What no part explains has an empty path."""
    parts = site.beneath or ((Part(site.bytes, (site.function,)),) if site.function else ())
    shares = _fitted([part.bytes for part in parts], site.bytes)
    for part, share in zip(parts, shares, strict=True):
        frames = _library_frames(part.frames)
        if part.native:
            frames += (_frame("native", native_name(part.native)),)
        # Blocks are counted as requested, and not all of that need be resident.
        held = _fitted([blocks.count * blocks.size for blocks in part.blocks], share)
        for blocks, size in zip(part.blocks, held, strict=True):
            if size > 0:
                yield (*frames, _blocks_frame(blocks.count, blocks.size, blocks.explained)), size
        if share > sum(held):
            yield frames, share - sum(held)
    if site.bytes > sum(shares):
        yield (), site.bytes - sum(shares)


def _fitted(sizes: list[int], room: int) -> list[int]:
    return sizes if sum(sizes) <= max(room, 0) else scaled(sizes, room)


def scaled(sizes: list[int], total: int) -> list[int]:
    """In the same proportions, adding up to `total`."""
    whole = sum(sizes)
    rest = [size * total // whole for size in sizes[1:]]
    return [total - sum(rest), *rest]


# The cases of a sweep share nearly all their frames.
_frame = functools.lru_cache(maxsize=1024)(Frame)


@functools.lru_cache(maxsize=1024)
def _library_frames(names: tuple[str, ...]) -> tuple[Frame, ...]:
    return tuple(Frame("library", name) for name in names)


@functools.lru_cache(maxsize=1024)
def _blocks_frame(count: int, size: int, explained: str | None) -> Frame:
    return Frame("blocks", f"{count:,} × {format_size(size)}" + (f" ({explained})" if explained else ""))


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
