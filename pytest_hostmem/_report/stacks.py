"""Sites as call stacks, from the user's outermost line down to the blocks: what a flame graph draws."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from .._model.place import Blocks, Part, Site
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
        stacks += [CallPath(above + frames, size) for frames, size in _stacks_beneath(site)]
    return stacks


def frames_to(site: Site) -> tuple[Frame, ...]:
    """The site's callers, then its own line."""
    callers = [_frame("user", place.code or "", place.file, place.line) for place in reversed(site.callers)]
    if site.file is None:
        return (*callers, _frame("other", site.category))
    kind = "approximate" if site.approximate else "user"
    return (*callers, _frame(kind, site.code or "", site.file, site.line))


def parts_of(site: Site) -> tuple[Part, ...]:
    """The first release knew only one function beneath a line."""
    return site.beneath or ((Part(site.bytes, (site.function,)),) if site.function else ())


def frames_of(part: Part) -> tuple[Frame, ...]:
    frames = _library_frames(part.frames)
    return (*frames, _frame("native", native_name(part.native))) if part.native else frames


def _stacks_beneath(site: Site) -> Iterator[tuple[tuple[Frame, ...], int]]:
    """Each path below the site's line, and its bytes. What no part explains has an empty path.

    sites.js does the same for the one test that is open, which spares a large report a fifth of its time.
    """
    parts = parts_of(site)
    shares, unexplained = _fitted([part.bytes for part in parts], site.bytes)
    for part, share in zip(parts, shares, strict=True):
        frames = frames_of(part)
        # Blocks are counted as requested, and not all of that need be resident.
        held, in_small_blocks = _fitted([blocks.count * blocks.size for blocks in part.blocks], share)
        for blocks, size in zip(part.blocks, held, strict=True):
            if size > 0:
                yield (*frames, _blocks_frame(blocks)), size
        if in_small_blocks > 0:
            yield frames, in_small_blocks
    if unexplained > 0:
        yield (), unexplained


def _fitted(sizes: list[int], room: int) -> tuple[list[int], int]:
    """The sizes, scaled down if they must be, and the room that they leave."""
    total = sum(sizes)
    return (sizes, room - total) if total <= room or not total else (scaled(sizes, room), 0)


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
        frames = without_blocks(stack.frames)
        shared = (present.get(identities(frames[:depth])) for depth in range(len(frames), 0, -1))
        above = next(filter(None, shared), ())
        found.append(CallPath(above + frames[len(above) :], stack.bytes))
    return found


def without_blocks(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return frames[:-1] if frames[-1].kind == "blocks" else frames
