"""When a test is traced, and by what."""

from __future__ import annotations

import contextlib

from .._attribution.ownership import Ownership
from .allowance import Allowance
from .inquiry import Inquiry
from .line_tracer import LineTracer
from .request import Request
from .tracers import Trace, Tracer, TracerFailed, Tracers

_WORST_SLOWDOWN = 30
_LONGEST_FOR_SMALL_OBJECTS = 2.0  # seconds: tracing each of them fills a disk quickly


class Tracing:
    """One traced test."""

    def __init__(self, tracer: Tracer, *, for_peak: bool, for_events: bool) -> None:
        self._tracer = tracer
        self.for_peak = for_peak
        self.for_events = for_events
        self._running = True

    def stop(self) -> None:
        if self._running:
            self._running = False
            self._tracer.stop()

    def read(self, stayed: int) -> Trace:
        return self._tracer.read(events=self.for_events, stayed=stayed)

    def discard(self) -> None:
        self.stop()
        with contextlib.suppress(TracerFailed):
            self._tracer.read(events=False, stayed=0)


class TracingPolicy:
    def __init__(self, mode: str, tracers: Tracers, ownership: Ownership) -> None:
        self._ownership = ownership
        self._mode = mode
        self._tracers = tracers
        self._allowance = Allowance(share=0.05, credit=2.0)

    def start(self, request: Request, inquiry: Inquiry | None, unmeasured: dict[str, str]) -> Tracing | None:
        required = self._mode == "all" or request.needs_events
        if self._mode == "off":
            if required:
                unmeasured["reallocations"] = "tracing is switched off (--hostmem-trace=off)"
            return None
        if not required and not (inquiry and self._would_explain(request, inquiry)):
            return None
        inquiry = inquiry or Inquiry()
        for_leak, for_churn = inquiry.wants_leak_trace, inquiry.wants_churn_trace
        inquiry.traced += for_leak
        inquiry.churn_checked |= for_churn
        objects = for_leak and inquiry.small_objects and inquiry.longest < _LONGEST_FOR_SMALL_OBJECTS
        if inquiry.escaped_tracer and not (required or for_churn):
            with contextlib.suppress(TracerFailed):
                return Tracing(LineTracer(self._ownership), for_peak=False, for_events=False)
            return None
        try:
            with self._allowance:
                tracer = self._tracers.memray(request.rival(), objects=objects)
            return Tracing(tracer, for_peak=self._mode == "all", for_events=required or for_churn)
        except TracerFailed as failure:
            if required:
                unmeasured["reallocations" if request.needs_events else "trace"] = str(failure)
        # tracemalloc's tables are host memory, so it stays away from tests whose peak is judged.
        if for_leak and not request.judges_peak:
            with contextlib.suppress(TracerFailed):
                return Tracing(self._tracers.tracemalloc(request.rival()), for_peak=False, for_events=False)
        return None

    def _would_explain(self, request: Request, inquiry: Inquiry) -> bool:
        if not (inquiry.wants_leak_trace or (inquiry.wants_churn_trace and self._allowance)):
            return False
        timeout = request.timeout()
        return timeout is None or timeout > 1 + inquiry.longest * _WORST_SLOWDOWN
