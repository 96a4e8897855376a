"""Picks the poller, and tells it where the test is."""

from __future__ import annotations

import contextlib
import os
from functools import cached_property

from .. import _regions
from .._host import descriptors, stacks, system
from .._host.poller import NativePoller, Poller, PythonPoller
from .._host.process import LinuxProcess, ProcessProbe
from .._host.tracker import Tracker
from .._model.stack import Stack
from .._native import core


class Polling:
    def __init__(self, process: ProcessProbe, tracker: Tracker, last_words: str | None) -> None:
        self.test_thread = system.thread_ident()
        self._tracker = tracker
        self._last_words = -1
        if last_words and tracker.is_on:
            with contextlib.suppress(OSError):
                self._last_words = descriptors.keep_open(last_words, os.O_WRONLY | os.O_CREAT)
        self.poller = self._open_poller(process)

    @property
    def notes_rises(self) -> bool:
        """Whether the C poller records rises in case of a kill.

        That needs no Python code, whose objects would pin the test's new arenas.
        """
        return self._last_words >= 0 and self._tracker.is_on and isinstance(self.poller, NativePoller)

    def _open_poller(self, process: ProcessProbe) -> Poller:
        if core and isinstance(process, LinuxProcess):
            with contextlib.suppress(OSError):  # no more threads are allowed
                return NativePoller(process, self._tracker.pagemap, self._last_words)
        self.dump  # noqa: B018 (opened now, and not under a test's eyes)
        return PythonPoller(process, self._running_line)

    @cached_property
    def dump(self) -> stacks.ThreadDump:
        return stacks.ThreadDump()

    def _running_line(self) -> Stack:
        frames = self.dump.stacks().get(self.test_thread, ())
        return Stack(regions=_regions.open_regions.get(self.test_thread, ()), running=frames)

    def note_regions(self, names: tuple[str, ...]) -> None:
        """Called as the calling thread's regions are about to change, from inside the user's test."""
        if not self._tracker.is_on:
            with contextlib.suppress(OSError):
                self.poller.poll_now()  # so that a region's edges are exact
        if core:
            stacks.set_regions(names)

    def close(self) -> None:
        if "dump" in vars(self):
            self.dump.close()
        if self._last_words >= 0:
            descriptors.close(self._last_words)
