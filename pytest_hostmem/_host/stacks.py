"""Stacks: the C extension's, decoded, and those of running threads, read without touching their frames."""

from __future__ import annotations

import array
import faulthandler
import functools
import os
import re
import struct
import tempfile

from .._model.stack import NOWHERE, Frame, Frames, Stack
from .._native import core
from . import system
from .descriptors import file_behind

_FRAME = struct.Struct("6i")
STACK = struct.Struct("QIHH")
_DUMPED = re.compile(r'^(?:Current t|T)hread 0x([0-9a-f]+)|^  File "(.*)", line (\d+) in (.*)', re.MULTILINE)

_region_numbers: dict[tuple[str, ...], int] = {(): 0}
_regions: list[tuple[str, ...]] = [()]


def set_regions(names: tuple[str, ...]) -> None:
    """Sets the regions of the calling thread's blocks from now on."""
    if names not in _region_numbers:
        _regions.append(names)
        _region_numbers[names] = _regions.index(names)
    core.set_region(_region_numbers[names])
    core.name_region(_region_numbers[names], "\0".join(names).encode(errors="replace"))


@functools.lru_cache(maxsize=8192)
def _frame(key: int) -> Frame:
    return frame_from(core.interned(key))


def frame_from(data: bytes) -> Frame:
    if not data:
        return Frame("<unknown>", "", 0)
    file, function, _ = data[_FRAME.size :].decode(errors="surrogateescape").split("\0")
    return Frame(file, function, *_FRAME.unpack_from(data))


@functools.lru_cache(maxsize=2048)
def _frames(keys: bytes) -> Frames:
    """Cached, so that the hundreds of native stacks beneath one line share this tuple, and so their attribution."""
    return tuple(map(_frame, array.array("Q", keys)))


@functools.lru_cache(maxsize=2048)
def stack_with(key: int) -> Stack:
    data = core.interned(key)
    if not data:
        return NOWHERE
    running, region, python, _ = STACK.unpack_from(data)
    split = STACK.size + 8 * python
    return Stack(
        _frames(data[STACK.size : split]),
        tuple(array.array("Q", data[split:])),
        _regions[region],
        stack_with(running).frames if running else (),
    )


def as_running_line(stack: Stack) -> Stack:
    return Stack(regions=stack.regions, running=stack.frames)


class ThreadDump:
    """Reads other threads' stacks through `faulthandler`.

    `sys._current_frames` would keep the test's locals alive, and can deadlock Python 3.11's collector.
    """

    def __init__(self) -> None:
        self._open()
        self._truncate = functools.partial(os.ftruncate)
        self._seek = functools.partial(os.lseek)
        self._read = functools.partial(os.read)
        self._lock = system.new_lock()

    def _open(self) -> None:
        with tempfile.TemporaryFile() as file:
            self._descriptor = system.duplicate_aside(file.fileno())
        self._file = file_behind(self._descriptor)

    def stacks(self) -> dict[int, Frames]:
        """The frames of each thread. They have lines but no columns."""
        with self._lock:
            if file_behind(self._descriptor) != self._file:
                self._open()
            self._truncate(self._descriptor, 0)
            self._seek(self._descriptor, 0, os.SEEK_SET)
            faulthandler.dump_traceback(self._descriptor, all_threads=True)
            size = self._seek(self._descriptor, 0, os.SEEK_CUR)
            self._seek(self._descriptor, 0, os.SEEK_SET)
            text = self._read(self._descriptor, size).decode("ascii", errors="replace")
        threads: dict[int, list[Frame]] = {}
        frames: list[Frame] = []
        for thread, file, line, function in _DUMPED.findall(text):
            if thread:
                frames = threads[int(thread, 16)] = []
            elif function == "_multicall":  # from here outwards it is all pytest's
                frames = []
            else:
                frames.append(Frame(_unescaped(file), _unescaped(function), int(line)))
        return {thread: tuple(frames) for thread, frames in threads.items()}

    def close(self) -> None:
        if file_behind(self._descriptor) == self._file:
            system.close(self._descriptor)


def _unescaped(text: str) -> str:
    return re.sub(r"\\(?:x(\w\w)|u(\w{4})|U(\w{8}))", lambda code: chr(int(code[0][2:], 16)), text)
