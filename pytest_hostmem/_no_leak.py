"""`assert_no_leak`: the regression test for a function that leaked."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial

from ._host import privacy, system
from ._host.captures import Repeats
from ._host.children import Children
from ._host.ownership import Ownership
from ._host.signals import Hold
from ._host.symbols import Symbols
from ._host.tracker import Tracker
from ._leaks.holders.roots import Roots
from ._leaks.holders.started import Started
from ._leaks.live.cohorts import without_measuring
from ._leaks.live.explain import Explainer
from ._leaks.live.rounds import IN_CHILDREN, Rounds, is_of_the_calls
from ._leaks.live.sites import LiveSite
from ._leaks.live.turns import users_locals
from ._leaks.thresholds import FEWEST_EPOCHS, MOST_OF_IT
from ._model.edges import Edge, Via
from ._model.kinds import Cause, Kind
from ._model.retained import Share
from ._model.sizes import GiB, format_size, parse_size
from ._native import core
from ._peaks.attributor import Attributor
from ._peaks.rules import Rules
from ._report.wording.kept import explanation
from ._verdicts.diagnosis import diagnose, located
from ._verdicts.verdict import Growth, Verdict

_FEWEST_CALLS = FEWEST_EPOCHS + 1  # the first may fill a cache
# Each pair is (calls, seconds), and reaching both of any pair is enough. Failing takes longer: a cache may yet fill.
_ENOUGH_TO_PASS = ((1000, 0.0), (_FEWEST_CALLS, 0.5))
_ENOUGH_TO_FAIL = ((100_000, 0.0), (6000, 0.6), (300, 10.0), (_FEWEST_CALLS, 60.0))
_MOST_KEPT = GiB  # the calls stop here, unless `calls` is given

_LARGER_CACHE = "If this is a cache with a larger bound, allow more `calls`."

_running = system.new_lock()


def assert_no_leak(
    function: Callable[[], object], *, calls: int | None = None, allowed: int | str = 0
) -> None:
    """Calls `function()` again and again, and raises `AssertionError` if each call keeps more than `allowed` bytes.

    A cache passes once it has reached its bound. `calls` is the most calls that may be made. Where it cannot
    measure, it raises `RuntimeError`. It needs neither `--hostmem` nor pytest.
    """
    __tracebackhide__ = True
    if not callable(function):
        raise TypeError(f"assert_no_leak takes a function to call, not a {type(function).__name__}")
    if calls is not None and (type(calls) is not int or calls < _FEWEST_CALLS):
        raise ValueError(f"`calls` must be a whole number of at least {_FEWEST_CALLS}, not {calls!r}")
    limit = parse_size(allowed)
    caller = sys._getframe(1).f_code.co_filename
    with _tracker(caller) as tracker, _listening(tracker) as rounds:
        dropped = tracker.totals().dropped
        messages: list[str] = []
        if _leaks(rounds, function, calls, limit):
            _refuse_if_in_children(rounds)
            with Hold():
                core.unseen(lambda: messages.append(_message(rounds, function, caller, limit)))
        elif not tracker.check():
            raise RuntimeError(f"assert_no_leak cannot measure: {tracker.off_because}")
        elif tracker.totals().dropped > dropped:
            raise RuntimeError("assert_no_leak cannot measure: the tracker has no room for so many blocks")
    if messages:
        raise AssertionError(messages[0])


@contextlib.contextmanager
def _tracker(caller: str) -> Iterator[Tracker]:
    """The plugin's tracker, or else one of our own for the duration of the call."""
    with contextlib.ExitStack() as cleanup:
        if not _running.acquire(blocking=False):
            raise RuntimeError("assert_no_leak cannot measure: another call of it is still running")
        cleanup.callback(_running.release)
        if (tracker := Tracker.of_this_process()) is None:
            tracker = Tracker(off_because=None)
            cleanup.callback(tracker.shut_down)
            tracker.open(logs_every_block=False)
            privacy.begin_test("", caller)
        if not tracker.is_on:
            raise RuntimeError(f"assert_no_leak cannot measure: {tracker.off_because}")
        yield tracker


@contextlib.contextmanager
def _listening(tracker: Tracker) -> Iterator[Rounds]:
    children = Children(lambda known: [])
    # What pytest keeps of each call is no leak of the function's.
    rounds = Rounds(tracker, children, Repeats().drop)
    listener, interval = tracker.on_changes, tracker.interval
    on_due, tracker.on_changes = tracker.watch_piles(None), rounds.hear
    try:
        yield rounds
    finally:
        tracker.sample_every(interval)
        tracker.watch_piles(on_due)
        tracker.on_changes = listener
        children.close()


def _leaks(rounds: Rounds, function: Callable[[], object], calls: int | None, allowed: float) -> bool:
    __tracebackhide__ = True
    began, rates = system.now(), [0.0]

    def has_reached(limits: tuple[tuple[int, float], ...]) -> bool:
        return any(rounds.calls >= count and system.now() - began >= seconds for count, seconds in limits)

    def is_over(rate: float) -> bool:
        return rate > allowed and rate >= 1

    while True:
        size, left = max(rounds.calls // 2, 1), (calls or sys.maxsize) - rounds.calls
        if calls is None and rates[-1] >= 1:
            size = min(size, max(math.ceil((_MOST_KEPT - rounds.bytes) / rates[-1]), 1))
        rounds.run(function, left if 4 * left < 5 * size else size)
        if is_over(rounds.rate(2)) and not is_over(rounds.rate(2, is_of_the_calls)):
            rounds.excuse_other_threads()
        rates.append(rounds.rate(2))
        is_clean = not (is_over(rates[-1]) or is_over(rates[-2]) or rounds.has_a_child_risen)
        if is_clean and has_reached(_ENOUGH_TO_PASS) and not is_over(rounds.rate(1, is_of_the_calls)):
            return False
        is_enough = calls is None and (has_reached(_ENOUGH_TO_FAIL) or rounds.bytes >= _MOST_KEPT)
        # A rate that has just dropped is a cache that has just filled.
        if rounds.calls == calls or (
            is_enough and rounds.calls >= _FEWEST_CALLS and rates[-1] >= MOST_OF_IT * rates[-2]
        ):
            if is_over(rounds.rate(FEWEST_EPOCHS)):
                rounds.excuse_garbage()
            return is_over(rounds.rate(FEWEST_EPOCHS))


def _refuse_if_in_children(rounds: Rounds) -> None:
    rate = rounds.rate(FEWEST_EPOCHS, lambda key: key == IN_CHILDREN)
    if 2 * rate > rounds.rate(FEWEST_EPOCHS):
        raise RuntimeError(
            f"assert_no_leak cannot measure: child processes grow by {format_size(rate)} a call, and it does not see "
            "their blocks. Give it the function that they run, or more `calls` if they are still warming up."
        )


def _message(rounds: Rounds, function: Callable[[], object], caller: str, allowed: float) -> str:
    ownership = Ownership(os.getcwd())
    ownership.adopt(caller)
    named = [*users_locals(ownership), (Edge(Via.ARGUMENT, "function"), function)]
    roots, attributor = Roots(ownership, partial(list, named), [], ()), Attributor(ownership, Rules({}))
    explainer = Explainer.of(rounds, roots, attributor, Symbols(), Started(), without_measuring)
    gains = collections.Counter[LiveSite]()
    explainer.cohorts.update()
    for site in (site for site in explainer.sites if site.bytes):
        gains[site] += sum(rounds.gains.get(key, 0) for key in set(map(rounds.way_of, site.keys)))
    explainer.look(gains, rounds.epoch, lambda: True)
    named.clear()  # the explainer is a cycle, and would keep the caller's locals until the next collection
    shares = [Share(site.record, size) for site, size in gains.most_common() if size]
    cause = Cause(shares[0].site.cause if shares else Cause.UNKNOWN)
    diagnosis = diagnose([share for share in shares if share.site.cause == cause], ())
    rate = rounds.rate(FEWEST_EPOCHS)
    verdict = located(Verdict(Kind.GROWTH, "", round(rate), None, cause=cause), diagnosis)
    lines, remedy = explanation(verdict, Growth(1, 1, diagnosis))
    each = f"{rate:,.0f} bytes" + f" ({format_size(rate)})" * (rate >= 1024)
    over = f", over the allowed {allowed:,.0f}" * (allowed > 0)
    headline = f"each call keeps {each}{over}, and that had not stopped after {rounds.calls:,} calls"
    return "\n".join([headline, *lines, *filter(None, [remedy]), _LARGER_CACHE])
