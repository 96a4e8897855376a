"""Buffers that were replaced by larger ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from .._model.allocations import BlockEvent, EventKind
from .._model.records import Regrowth
from .._model.stack import Stack, python_identity, without_offsets
from .attributor import Attribution, Attributor

_MOST_REPORTED = 5
_TAKEN = (EventKind.ALLOCATED, EventKind.RESIZED)


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class _Line:
    stack: Stack  # of the largest block
    count: int = 0
    total: int = 0
    largest: int = 0
    is_resized: bool = False
    outlives_the_test: bool = False
    waiting: int = 0  # a new largest size whose predecessor has not been freed yet
    freed: list[int] = dataclasses.field(default_factory=list)  # sizes freed since the last allocation here


def _line_of(stack: Stack, attributor: Attributor) -> tuple[str, int] | None:
    frame = attributor.user_frame(stack.frames) or attributor.user_frame(stack.running)
    return None if frame is None else (frame.file, frame.line)


def _call_of(stack: Stack, attributor: Attributor) -> tuple[object, ...]:
    """The frames up to the user's."""
    frame = None if attributor.is_import(stack) else attributor.user_frame(stack.frames)
    return without_offsets(stack.frames[: stack.frames.index(frame) + 1]) if frame else ()


def regrowths(
    events: Sequence[BlockEvent], attributor: Attributor, is_left_out: Callable[[Stack], bool]
) -> tuple[Regrowth, ...]:
    """Finds the regrown buffers.

    A new largest size counts if a smaller one of that call is freed just before or after.
    """
    lines: dict[object, _Line] = {}
    by_stack: dict[int, _Line | None] = {}
    owners: dict[int, tuple[_Line, int]] = {}
    for kind, address, size, stack in events:
        if kind == EventKind.FREED and address in owners:
            line, size = owners.pop(address)
            if size < line.waiting:
                line.count, line.waiting = line.count + 1, 0
            else:
                line.freed = [*line.freed[-3:], size]
        elif kind in _TAKEN:
            if (key := python_identity(stack)) not in by_stack:
                call = _call_of(stack, attributor)
                by_stack[key] = lines.setdefault(call, _Line(stack)) if call else None
            if (own := by_stack[key]) is None:
                continue
            line = own
            owners[address] = (line, size)
            replaced, line.freed, line.waiting = line.freed, [], 0
            if size > line.largest:
                smaller = [each for each in replaced if each < size]
                line.count += bool(smaller)
                line.freed, line.waiting = smaller[1:], 0 if smaller else size
                line.total, line.largest, line.is_resized = line.total + size, size, kind == EventKind.RESIZED
                line.stack = stack
    for line, size in owners.values():
        # Another thread's buffer proves nothing: that thread may be in the middle of its work as the test ends.
        line.outlives_the_test |= size == line.largest and not line.stack.running
    found: dict[object, Regrowth] = {}
    for line in sorted(lines.values(), key=lambda line: (-line.count, -line.total)):
        if not line.count or is_left_out(line.stack):
            continue
        attribution = attributor.of(line.stack)
        if (step := attribution.innermost) and (line.is_resized or not _is_temporary(attribution)):
            # A line that stores nothing keeps a buffer only if its last one is still there at the end.
            is_kept = step.destination == "stored" or line.outlives_the_test
            is_local = line.is_resized or not is_kept
            regrowth = Regrowth(attributor.place(step), line.count, line.total, line.largest, is_local)
            found.setdefault(_line_of(line.stack, attributor), regrowth)
    return tuple(found.values())[:_MOST_REPORTED]


def _is_temporary(attribution: Attribution) -> bool:
    """Whether the line only works on its data, and keeps no buffer. A bare call may well regrow one in native code."""
    step = attribution.innermost
    return step is not None and step.destination is None and attribution.category != "compute"
