"""What was still held at the end of the run."""

from __future__ import annotations

from ..._leaks.thresholds import SLOWEST_CREEP
from ..._model.balance import Balance, Holding
from ..._model.kinds import Cause
from ..._model.records import Run
from ..._model.sizes import format_size
from ..text import plural
from .words import all_of, native_name

_WITHOUT_HOLDER: dict[str, str] = {
    Cause.LIVE: "Python objects",
    Cause.NATIVE: "native code",
    Cause.PYTEST: "the records of pytest and its plugins",
    Cause.ALLOCATOR: "the allocators' free heap",
    Cause.CYCLE: "garbage that waits for the collector",
}


def fullest(run: Run) -> Balance | None:
    """The process that holds the most. Workers run the same fixtures, so one speaks for them."""
    return max(run.balances, key=_held, default=None)


def _held(balance: Balance) -> int:
    return sum(holding.bytes for holding in balance.holdings)


def equation(balance: Balance) -> str:
    """How the process's memory moved, and the parts that add up to that."""
    parts = {
        "{} is still held": _held(balance),
        "{} is warm-up": balance.warmup,
        "tests freed or reused {} of older memory": balance.freed,
        f"other memory {_moved(balance.remainder)} by {{}}": abs(balance.remainder),
    }
    said = [text.format(format_size(size)) for text, size in parts.items() if size]
    listed = all_of(said)
    whole = f"{balance.worker or 'the process'} {_moved(balance.rise)} by {format_size(abs(balance.rise))}"
    return f"{whole}: {listed}" if listed else whole


def _moved(change: int) -> str:
    return "shrank" if change < 0 else "grew"


def is_routine(holding: Holding) -> bool:
    """Whether it is only what pytest keeps of any test, so that no one test is to blame."""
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
