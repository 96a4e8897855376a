"""Holds CUPTI while a window needs it, and gives each of the driver's events to that window."""

from __future__ import annotations

from ..._host.system import getpid, new_lock
from ..backend import Unavailable
from .account import Account, Origin, RunningTotal
from .cupti import Cupti, drain
from .ledger import HandleLedger
from .profilers import ProfilerWatch, launching_tool
from .span import Traced


class Tracer:
    def __init__(self, *, whole_run: bool) -> None:
        self.reason: str | None = None  # why nothing is traced any more
        self._whole_run = whole_run
        self._cupti: Cupti | None = None
        self._profilers = ProfilerWatch(self._step_aside)
        self._ledger = HandleLedger()
        self._account: Account | None = None
        self._lock = new_lock()
        self._pid = getpid()

    def begin(self, account: Account) -> None:
        """Events go to `account` until `end`, unless there is a `reason` by then."""
        if self._pid != getpid():  # the parent's watcher may have held the lock
            self._pid, self._lock = getpid(), new_lock()
        if self.reason is not None:
            return
        try:
            self._subscribe()
        except Unavailable as error:
            self.reason = str(error)
            return
        with self._lock:
            self._drain()  # what happened between windows belongs to none
            account.pinned, account.device = RunningTotal(), RunningTotal()
            self._account = account

    def _subscribe(self) -> None:
        if self._cupti is None:
            if tool := launching_tool():
                raise Unavailable(f"{tool} needs CUPTI, which takes one subscriber")
            self._cupti = Cupti()
        self._cupti.subscribe()
        self._profilers.start()

    def drain(self) -> None:
        """For the watcher, which the buffer wakes as it fills up."""
        if self._lock.acquire(blocking=False):
            try:
                self._drain()
            finally:
                self._lock.release()

    def _drain(self) -> None:
        if self._cupti is None:
            return
        events, dropped = drain()
        account = self._account or Account()
        account.dropped += dropped
        for event in events:
            self._ledger.enter(event, Origin(event.stack, event.running), account)

    def registered(self) -> int:
        with self._lock:
            self._drain()
            return self._ledger.registered

    def end(self) -> Traced | None:
        """What happened since `begin`; None if tracing did not last."""
        with self._lock:
            self._drain()
            account, self._account = self._account, None
            unreleased = self._ledger.newly_unreleased()
        if account is None or self.reason is not None:
            return None
        if account.dropped:  # the sums are right, but not the order of allocations and frees
            return Traced(account.device.now, account.pinned.now, account.pinned.now, 0, 0)
        account.unreleased += unreleased
        retained = sum(handle.bytes for handle in unreleased if handle.retained_by)
        exported = sum(handle.bytes for handle in unreleased) - retained
        return Traced(account.device.peak, account.pinned.peak, account.pinned.now, retained, exported)

    def rest(self) -> None:
        """After a test that was traced for its own budget."""
        if not self._whole_run:
            self.close()

    def _step_aside(self, profiler: str) -> None:
        """For good: torch's profiler keeps CUPTI once it has it, and JAX's server may start at any time."""
        self.reason = f"{profiler} took over CUPTI, which takes one subscriber"
        self.close()

    def close(self) -> None:
        self._profilers.stop()
        if self._cupti is not None:
            self._cupti.unsubscribe()
        with self._lock:
            self._drain()
            self._ledger = HandleLedger()
