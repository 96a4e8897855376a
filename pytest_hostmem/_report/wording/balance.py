"""What was still held at the end of the run."""

from __future__ import annotations

from ..._leaks.thresholds import SLOWEST_CREEP
from ..._model.balance import Balance, Holding
from ..._model.kinds import Cause
from ..._model.records import Run
from ..._model.sizes import format_size
from ..text import plural
from .words import native_name

_WITHOUT_HOLDER: dict[str, str] = {
    Cause.LIVE: "Python objects",
    Cause.NATIVE: "native code",
    Cause.PYTEST: "pytest's reports and output",
    Cause.ALLOCATOR: "the allocators' free heap",
    Cause.CYCLE: "garbage that waits for the collector",
}


def fullest(run: Run) -> Balance | None:
    """The process that holds the most. Workers run the same fixtures, so one speaks for them."""
    return max(run.balances, key=_held, default=None)


def _held(balance: Balance) -> int:
    return sum(holding.bytes for holding in balance.holdings)


def equation(balance: Balance) -> str:
    """No term has a sign: those that went against the whole come after "less"."""
    terms = {
        "still held": _held(balance),
        "of warm-up": balance.warmup,
        "freed by tests": -balance.freed,
        "not itemized": balance.remainder,
    }
    moved, sign = ("fell", -1) if balance.rise < 0 else ("rose", 1)
    along, against = (
        ", ".join(f"{format_size(abs(size))} {name}" for name, size in terms.items() if size * side > 0)
        for side in (sign, -sign)
    )
    text = f"{balance.worker or 'the process'} {moved} by {format_size(abs(balance.rise))}"
    return text + f": {along}" * bool(along) + f"; less {against}" * bool(against)


def is_routine(holding: Holding) -> bool:
    """What pytest keeps of any test, so that no one of them is to blame."""
    return holding.cause == Cause.PYTEST and holding.bytes < SLOWEST_CREEP * holding.tests


def who_holds(holding: Holding) -> str:
    if holding.holder or holding.scope:
        return holding.holder or f"fixture {holding.brought_by}"
    name = _WITHOUT_HOLDER.get(holding.cause, "an unknown holder")
    return f"{name}, by {native_name(holding.native)}" if holding.native else name


def who_brought(holding: Holding) -> str:
    if holding.scope:
        return f"the {holding.scope}-scoped fixture {holding.brought_by}"
    if is_routine(holding) or holding.cause == Cause.ALLOCATOR:
        return plural(holding.tests, "test")
    return holding.brought_by + f" and {plural(holding.tests - 1, 'other test')}" * (holding.tests > 1)
