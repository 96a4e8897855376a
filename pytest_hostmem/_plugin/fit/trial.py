"""Tries a case that only an earlier run says cannot fit. It may have shrunk since, so it runs alone, under a limit."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator

import pytest

from ..._host import cgroup, neighbours
from ..exhaustion import exhaustion_of
from ..watch import OWN_LIMIT, LimitExceeded


class Trial:
    """Registered only while its case runs. If the case outgrows its room, it ends as one that was not started."""

    def __init__(self, reason: str, *, fails: bool) -> None:
        self.was_stopped = False
        self.refused_memory: str | None = None  # the memory in which a request beyond the room is refused
        self._reason, self._fails = reason, fails
        self._is_binding = False

    def set_limit(self, item: pytest.Item, room: int, other_limit: int | None) -> None:
        limit = item.stash[OWN_LIMIT] = neighbours.own_memory() + room
        self._is_binding = other_limit is None or limit < other_limit

    @contextlib.contextmanager
    def capped(self, need: int, beside: int) -> Iterator[None]:
        """Has the kernel refuse an allocation that would get the run killed, since the limit cannot stop a single one.

        `beside` is what the run's processes hold.
        """
        import resource

        import psutil

        free = cgroup.memory_ceiling() - beside
        before = resource.getrlimit(resource.RLIMIT_DATA)
        mapped = getattr(psutil.Process().memory_info(), "data", None)  # only Linux has it
        if mapped is None or need <= free or before[0] != resource.RLIM_INFINITY:
            yield
            return
        self.refused_memory = "host"
        resource.setrlimit(resource.RLIMIT_DATA, (mapped + max(free, 0), before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        error = call.excinfo and call.excinfo.value
        exhaustion = None if error is None else exhaustion_of(error)
        was_refused = exhaustion and exhaustion.memory == self.refused_memory
        if was_refused or (self._is_binding and isinstance(error, LimitExceeded)):
            self.was_stopped = True
            vars(report).pop("wasxfail", None)  # an xfail mark expects another failure
            if self._fails:
                report.outcome, report.longrepr = "failed", self._reason
            else:
                file, line, _ = item.reportinfo()
                report.outcome, report.longrepr = (
                    "skipped",
                    (str(file), (line or 0) + 1, f"Skipped: {self._reason}"),
                )
        return report
