"""Holds CUPTI while a window needs it, and gives each of the driver's events to that window."""

from __future__ import annotations

from ..._host.system import getpid, new_lock
from ..backend import Unavailable
from .account import Account, Origin
from .cupti import Cupti, drain, launcher_with_cupti
from .handles import HandleLedger


class Tracer:
    def __init__(self, *, whole_run: bool) -> None:
        self.reason: str | None = None  # why a window was not traced, the first time
        self.is_for_whole_run = whole_run
        self._cupti: Cupti | None = None
        self._refusal: str | None = None  # why no window can be traced
        self._ledger = HandleLedger()
        self._account: Account | None = None
        self._lock = new_lock()
        self._pid = getpid()

    def begin(self, account: Account) -> None:
        """Events go to `account` until `end`, unless it has a `gap` by then."""
        if self._pid != getpid():  # the parent's watcher may have held the lock
            self._pid, self._lock = getpid(), new_lock()
        try:
            self._subscribe()
        except Unavailable as error:
            self._note_gap(account, str(error))
            return
        with self._lock:
            self._drain()  # what happened between windows belongs to none
            self._account = account

    def refuse(self, reason: str, *, is_wanted: bool) -> None:
        """Notes why a window cannot be traced, if tracing was wanted."""
        if is_wanted or self.is_for_whole_run:
            self.reason = self.reason or launcher_with_cupti() or reason

    def _subscribe(self) -> None:
        """Subscribes if need be. A profiler may have given CUPTI back since the last window."""
        if self._cupti is None and self._refusal is None:
            try:
                self._cupti = Cupti()
            except Unavailable as error:
                self._refusal = str(error)
        if self._cupti is None:
            raise Unavailable(self._refusal)
        if not self._cupti.is_subscribed:
            self.close()  # The ledger has missed events.
            self._cupti.subscribe()

    def _note_gap(self, account: Account, reason: str) -> None:
        account.gap, self.reason = account.gap or reason, self.reason or reason

    def drain(self) -> None:
        """Empties the buffer unless another thread is at it. The watcher calls this, woken as the buffer fills up."""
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

    def end(self) -> None:
        with self._lock:
            self._drain()
            account, self._account = self._account, None
            unreleased = self._ledger.newly_unreleased()
        if account and self._cupti and not self._cupti.is_subscribed:
            self._note_gap(account, self._cupti.why_given_up())
        if account and not (account.gap or account.dropped):  # else the order of the calls is not known
            account.unreleased += unreleased

    def rest(self) -> None:
        """Gives CUPTI up after a test that was traced only for its own budget."""
        if not self.is_for_whole_run:
            self.close()

    def close(self) -> None:
        if self._cupti is not None:
            self._cupti.unsubscribe()
        with self._lock:
            self._drain()
            self._ledger = HandleLedger()
