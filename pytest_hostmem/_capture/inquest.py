"""The steps after a window has closed, in order, and what each case teaches about its sweep."""

from __future__ import annotations

import sys
from collections.abc import Container, Mapping

from .._attribution.attributor import Attributor
from .._attribution.bytecode import bytecode_of
from .._attribution.ownership import Ownership
from .._attribution.rules import Rules
from .._devices.meter import DeviceFigures
from .._host.lookout import faults_and_sleeps
from .._model.sizes import MiB
from .aftermath import NOTICEABLE, Account, Aftermath, Leftovers
from .explanation import Explanation, explain
from .inquiry import Inquiry
from .request import Measuring
from .warmup import Claim, Signs, WarmUp
from .window import Window


class Inquest:
    def __init__(self, aftermath: Aftermath, ownership: Ownership, rules: Rules) -> None:
        self.inquiries: dict[str, Inquiry] = {}
        self._aftermath = aftermath
        self._ownership = ownership
        self._rules = rules
        self._warmup = WarmUp()

    def dismiss(self, group: str | None) -> None:
        """Counts a case in which nothing moved."""
        if inquiry := self.inquiries.get(group or ""):
            inquiry.cases += 1

    def hold(
        self,
        measuring: Measuring,
        budgeted: Container[str],
        parameters: Mapping[str, object],
        leftovers: Leftovers,
        *,
        count_heap: bool,
    ) -> tuple[Account, Explanation, DeviceFigures]:
        window, request, end = measuring.window, measuring.request, measuring.window.last
        faults = faults_and_sleeps()[0] - measuring.faults
        imported = len(sys.modules) > measuring.modules
        inquiry = self.inquiries.get(request.group or "") or Inquiry()
        attributor = Attributor(self._ownership, self._rules, parameters)

        account = self._aftermath.settle(window, leftovers, wanted=count_heap)
        account.trimmed += measuring.trimmed
        if request.group or _held_beyond_imports(window, account, attributor) >= request.ignored_below:
            self._aftermath.explain(account, window, leftovers, inquiry, careful=request.careful)
        device = window.device.finish(account.level.reading.locked, attributor.locate)
        if not (window.ledger.risen or measuring.tracing) and abs(account.held) + account.cycle < NOTICEABLE:
            inquiry.cases += 1
            return account, Explanation.of_a_small(window.peak), device

        if device.readbacks:
            attributor = Attributor(self._ownership, self._rules, parameters, device.readbacks)
        account.set_aside_pinned_cache(window.device.pinned_cache())
        claim = Claim({}, 0)
        if account.unexplained >= NOTICEABLE or (imported and window.peak >= MiB):
            threads = end.threads - window.start.reading.threads
            signs = Signs(imported, threads, end.file - window.first.file, device.started_cuda)
            claim = self._warmup.claim(window, signs, attributor, account.unexplained)
            account.warmup = min(account.unexplained, claim.total)
        if request.group:
            self._aftermath.search_everywhere(account, inquiry)
        window.plot_end(window.start.reading.host + account.held + account.output)
        found = explain(
            window,
            account,
            claim,
            attributor,
            measuring.tracing,
            budgeted,
            inquiry.retained,
            measuring.unmeasured,
        )
        account.regrown_to = found.regrown_to
        if request.group:
            _learn(inquiry, measuring, found, account)
            if "::" in request.group and not inquiry.may_churn:
                inquiry.may_churn = _looks_like_churn(window, faults, attributor)
            inquiry.longest = max(inquiry.longest, window.duration)
            if inquiry.keepers or inquiry.may_churn or inquiry.fruitless_collections:
                self.inquiries[request.group] = inquiry
        return account, found, device


def _held_beyond_imports(window: Window, account: Account, attributor: Attributor) -> int:
    risen = window.ledger.risen.items()
    return account.held - sum(size for origin, size in risen if attributor.of_origin(origin).importing)


def _learn(inquiry: Inquiry, measuring: Measuring, found: Explanation, account: Account) -> None:
    retained = account.live + account.unexplained + account.cycle
    inquiry.cases += 1
    if retained >= NOTICEABLE:
        inquiry.keepers += 1
        inquiry.retained += retained
        inquiry.small_objects = account.objects > retained / 2
        inquiry.located |= found.traced_the_kept
        inquiry.escaped_tracer |= measuring.tracing is not None and not found.traced_the_kept


def _looks_like_churn(window: Window, faults: int, attributor: Attributor) -> bool:
    """A regrown buffer touches many times the peak. Where the heap reuses the pages, only its line gives it away."""
    risen = window.ledger.risen
    if max(faults * 4096, sum(risen.values())) >= max(3 * window.peak, 16 * MiB):
        return True
    for origin in (origin for origin, size in risen.items() if size >= 4 * MiB):
        step, frames = attributor.of_origin(origin).innermost, attributor.user_frames(origin.stack)
        if step and step.destination == "stored" and any(bytecode_of(c).is_in_loop(at) for c, at in frames):
            return True
    return False
