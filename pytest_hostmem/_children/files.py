"""Reads what _native/following.c writes: TURN-PID.ledger, and TURN-PID.stacks with the stacks that it names.

A process that has started CUDA also has 00000000-PID.card, with its present levels.
"""

from __future__ import annotations

import array
import contextlib
import os
import re
import struct
from collections.abc import Container, Iterable
from functools import partial

from .._host import procfs, system
from .._host.device_levels import levels_from
from .._host.stacks import STACK, frame_from
from .._host.tracker import log_from
from .._model.allocations import AllocationLog
from .._model.children import CardLevels, ChildLog, Unfilled
from .._model.stack import IMPORT_FUNCTION, NOWHERE, Frame, Stack

LEDGER, STACKS, CARD = ".ledger", ".stacks", ".card"
NOTES = ".notes"
TURN = struct.Struct("I")  # in the file `turn`

_NAME = re.compile(r"([0-9a-f]{8})-([0-9a-f]{8})")
_HEAD = struct.Struct("4Qq2d2I32s7Q")
_ENTRY = struct.Struct("2Q")
_UNFILLED = struct.Struct("2Q")
_FALL = struct.Struct("2IQ")
_START_OF_A_PROCESS = "BaseProcess._bootstrap"  # the frames outside it are those that the parent had

_replace = partial(os.replace)  # out of the reach of a test's mocks


def stems(names: Iterable[str], suffix: str = LEDGER) -> list[str]:
    return [name.removesuffix(suffix) for name in names if name.endswith(suffix) and _NAME.match(name)]


def turn_of(name: str) -> int:
    match = _NAME.match(name)
    return int(match[1], 16) if match else 0


def pid_of(stem: str) -> int:
    return int(stem[-8:], 16)


def most_requested(stem: str) -> int:
    try:
        return int(_HEAD.unpack_from(procfs.read_bytes(stem + LEDGER))[0])
    except (OSError, struct.error):
        return 0


def card_name(pid: int) -> str:
    return f"{0:08x}-{pid:08x}{CARD}"


def card_levels(stem: str) -> CardLevels | None:
    """A child's levels on the GPU, or `None` if they are missing or incomplete."""
    try:
        levels = levels_from(system.read_bytes(stem + CARD))
    except (OSError, struct.error):
        return None
    gpu = levels.gpu
    return None if levels.has_unseen_pool else CardLevels(gpu.pooled, gpu.in_use - gpu.pooled)


def read(stem: str, running: Container[int]) -> ChildLog | None:
    try:
        content = system.read_bytes(stem + LEDGER)
    except OSError:
        return None
    stacks = _Stacks(_if_there(stem + STACKS))  # a child whose table is full may have had none to write
    _, anonymous, latest, dropped, beside_imports, *rest = _HEAD.unpack_from(content)
    started, written, _, is_finished, role, *sizes = rest
    parts, start = [], _HEAD.size
    for size in sizes:
        parts.append(content[start : (start := start + size)])
    *ledgers, unfilled = parts
    host, gpu, pinned = (
        log_from(rows, moments, b"", dropped, stack_with=stacks.get)
        for rows, moments in zip(ledgers[::2], ledgers[1::2], strict=True)
    )
    pid = pid_of(stem)
    return ChildLog(
        pid=pid,
        role=role.rstrip(b"\0").decode(errors="replace"),
        host=_with_falls(host, content[start:]),
        gpu=gpu,
        pinned=pinned,
        unfilled=tuple(
            Unfilled(stacks.get(key), rest)
            for key, rest in _UNFILLED.iter_unpack(b"" if is_finished else unfilled)
        ),
        latest=stacks.get(latest),
        anonymous_at_start=anonymous,
        started=started,
        ended=float("inf") if pid in running else written,
        beside_imports=beside_imports,
        is_cut_short=not is_finished and pid not in running,
        notes=_if_there(stem + NOTES),
    )


def _with_falls(log: AllocationLog, tail: bytes) -> AllocationLog:
    """Adds a last moment. After a failed write the tail can be cut short, or name rows that the file lacks."""
    changes = _FALL.iter_unpack(tail[: len(tail) - len(tail) % _FALL.size])
    falls = {change[0]: change for change in changes if change[0] < len(log.allocations)}
    return log._replace(moments=(*log.moments, tuple(falls.values()))) if falls else log


def _if_there(path: str) -> bytes:
    with contextlib.suppress(OSError):
        return system.read_bytes(path)
    return b""


def write_notes(folder: str, pid: int, content: bytes) -> None:
    """Writes a child's notes. They are replaced in one step, since a kill can come at any time."""
    (turn,) = TURN.unpack(system.read_bytes(f"{folder}/turn"))
    path = f"{folder}/{turn:08x}-{pid:08x}{NOTES}"
    descriptor = system.open_aside(f"{path}.draft", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    try:
        is_whole = system.write(descriptor, content) == len(content)
    finally:
        system.close(descriptor)
    if is_whole:
        _replace(f"{path}.draft", path)


class _Stacks:
    def __init__(self, content: bytes) -> None:
        """A kill can have cut the last entry short."""
        self._entries: dict[int, bytes] = {}
        start = 0
        while start + _ENTRY.size <= len(content):
            key, size = _ENTRY.unpack_from(content, start)
            start += _ENTRY.size + size
            if start <= len(content):
                self._entries[key] = content[start - size : start]
        self._frames: dict[int, Frame] = {}
        self._stacks: dict[int, Stack] = {}

    def get(self, key: int) -> Stack:
        if key not in self._stacks:
            self._stacks[key] = self._decode(self._entries[key]) if key in self._entries else NOWHERE
        return self._stacks[key]

    def _frame(self, key: int) -> Frame:
        if key not in self._frames:
            self._frames[key] = frame_from(self._entries.get(key, b""))
        return self._frames[key]

    def _decode(self, entry: bytes) -> Stack:
        """Decodes a stack. It is cut at an import: the rest is of no use, and is most of a spawned child's record."""
        running, region, count, _ = STACK.unpack_from(entry)
        frames: list[Frame] = []
        for frame in map(self._frame, array.array("Q", entry[STACK.size : STACK.size + 8 * count])):
            frames.append(frame)
            if frame.function == IMPORT_FUNCTION:
                break
        own = next(
            (n for n, frame in enumerate(frames) if frame.function == _START_OF_A_PROCESS), len(frames)
        )
        names = self._entries.get(2 * region)
        return Stack(
            tuple(frames[:own]),
            regions=tuple(names.decode().split("\0")) if names else (),
            running=tuple(frames[own:]) or self.get(running).frames,
        )
