"""Which of the test's threads took the memory that has just appeared."""

from __future__ import annotations

import sys
import threading
from _thread import get_native_id

from .. import _regions
from .._attribution.ownership import Ownership
from .._holders.garbage import CollectorPaused
from .._host import system
from .._host.lookout import faults_and_sleeps
from .._model.stack import IMPORT_FUNCTION, NOWHERE, Origin, Stack, capture, identity

_WAITING = {
    "threading.py": {"wait", "join", "_wait_for_tstate_lock", "acquire"},
    "selectors.py": {"select"},
}


class Threads:
    def __init__(self, ownership: Ownership) -> None:
        self._ownership = ownership
        self._faults: dict[int, int] = {}
        self._seen: object = None
        self._origin = NOWHERE
        self.adopt_caller()

    def adopt_caller(self) -> int:
        """The calling thread runs the tests. Returns its page faults so far."""
        self.main = self.allocating = system.thread_ident()
        self._native_main = get_native_id()
        faults = self._faults[self.main] = faults_and_sleeps()[0]
        return faults

    def main_stack(self) -> Stack:
        return (
            capture(sys._getframe(1))
            if system.thread_ident() == self.main
            else self._stacks().get(self.main, ())
        )

    def origin(self, *, sudden: bool) -> Origin:
        stacks = self._stacks()
        thread = self.main
        if len(stacks) > 1:
            busy = [ident for ident, stack in stacks.items() if self._may_allocate(ident, stack)]
            if busy:
                thread = busy[0] if len(busy) == 1 else max(busy, key=self._new_faults)
        self.allocating = thread
        regions = _regions.open_regions
        stack = stacks.get(thread, ())
        seen = identity(stack), regions.get(thread) or regions.get(self.main, ()), sudden
        if seen != self._seen:  # most samples are of one long call
            self._seen, self._origin = seen, Origin(self._without_import(stack), *seen[1:])
        return self._origin

    def _without_import(self, stack: Stack) -> Stack:
        """A library's import is one origin, and not the hundreds of deep stacks that it goes through."""
        start = 0
        for depth, (code, _) in enumerate(stack):
            if code.co_name == IMPORT_FUNCTION:
                start = depth
            elif self._ownership.is_users(code.co_filename):
                break
        return stack[start:]

    def _stacks(self) -> dict[int, Stack]:
        # A collection that starts inside _current_frames can deadlock Python 3.11.
        with CollectorPaused():
            frames = sys._current_frames()
            del frames[system.thread_ident()]
            return {ident: capture(frame) for ident, frame in frames.items()}

    def _may_allocate(self, ident: int, stack: Stack) -> bool:
        if not stack:
            return False
        top = stack[0][0]
        if top.co_name in _WAITING.get(top.co_filename.rpartition("/")[2], ()):
            return False
        return ident == self.main or any(self._ownership.is_users(code.co_filename) for code, _ in stack)

    def _new_faults(self, ident: int) -> int:
        """Whoever touches new pages takes the faults."""
        thread = threading._active.get(ident)  # type: ignore[attr-defined]
        native = self._native_main if ident == self.main else getattr(thread, "native_id", None)
        try:
            faults = int(system.read_bytes(f"/proc/self/task/{native}/stat").rpartition(b")")[2].split()[7])
        except (OSError, IndexError):
            return 0
        before, self._faults[ident] = self._faults.get(ident, 0), faults
        return faults - before if faults >= before else faults  # a new thread can have a dead one's ident
