"""What grows over a row of epochs: the rule, applied to each site and to each owner of several."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from .._model.allocations import LARGE
from .._model.kinds import Cause
from .._model.lifetimes import AllocationSite, Lifetimes
from .._model.place import native_function
from .._model.records import Run, ScopeRecord, TestRecord
from .._model.retained import Share
from .history import History, Process, joined
from .rule import Shape, levels, shape_of, shape_of_garbage
from .series import plain_histories
from .thresholds import FEWEST_EPOCHS, LARGE_POOL, MOST_OF_IT

Window = TestRecord | ScopeRecord
NO_LEAK = (Cause.PYTEST, Cause.ALLOCATOR)


@dataclass(eq=False)
class Trend:
    """How the memory of one site, or of one owner's rare sites, went over one process's row of windows."""

    row: Sequence[Window]
    parts: list[History]  # one for each site
    windows: int = 0  # in that row and in the other processes' rows

    @cached_property
    def history(self) -> History:
        return joined(self.parts)

    @property
    def site(self) -> AllocationSite:
        return self.parts[0].sites[0]

    @cached_property
    def shape(self) -> Shape:
        return (shape_of_garbage if self.site.cause == Cause.CYCLE else shape_of)(self.history)

    def _kept_of(self, history: History) -> dict[int, int]:
        if self.shape is Shape.BOUNDED:
            return {}
        return history.born if self.site.cause == Cause.CYCLE else history.alive()

    @cached_property
    def kept(self) -> dict[int, int]:
        """What each window, by its position, added to the growth."""
        if self.shape is not Shape.GROWING_VALUE:
            return self._kept_of(self.history)
        sizes = itertools.pairwise([0, *(level.bytes for level in levels(self.history))])
        steps = zip(sorted(self.history.born), sizes, strict=False)
        return {position: after - before for position, (before, after) in steps if after > before}

    @property
    def total(self) -> int:
        return sum(self.kept.values())

    @property
    def shares(self) -> list[Share]:
        return [Share(part.sites[0], sum(self._kept_of(part).values())) for part in self.parts]

    def regrown_sizes(self) -> list[int]:
        """The successive sizes, if this is a single block that is only ever replaced by a larger one.

        Otherwise empty.
        """
        history = self.history
        sizes = [level.bytes for level in levels(history)]
        is_single = self.site.has_blocks and max(history.blocks.values(), default=0) == 1 == len(
            history.alive()
        )
        return (
            list(dict.fromkeys(sizes))
            if is_single and sizes == sorted(sizes) and sizes[-1] > 2 * LARGE
            else []
        )

    def has_stopped(self) -> bool:
        """Whether nothing was kept in the second half of the row, as with a cache that has filled."""
        sizes = [size for _, size in sorted(self.kept.items())]
        quiet = len(self.row) - 1 - max(self.kept)
        if quiet < max(FEWEST_EPOCHS, len(self.row) / 2):
            return False
        fades = sizes[-1] <= 2 * LARGE < sizes[0] / len(sizes)  # later blocks may be too small to be seen
        return not (fades or self.is_a_pool() or self._follows_a_value())

    def is_a_pool(self) -> bool:
        """Whether it grows like a pool, which takes a larger region whenever the old ones are too small.

        Such steps are few, and soon level off.
        """
        sizes = [size for _, size in sorted(self.kept.items())]
        is_one_object = all(holder.path == holder.group for holder in self.site.holders)
        return is_one_object and sum(sizes) >= 2 * LARGE_POOL and max(sizes) >= 2 * MOST_OF_IT * sizes[0]

    def _values(self) -> Iterator[list[str]]:
        """Each parameter's values, case by case."""
        params = [each.params if isinstance(each, TestRecord) else {} for each in self.row]
        return ([repr(own.get(name)) for own in params] for name in params[0])

    def _follows_a_value(self) -> bool:
        """Whether the growth goes with one value of a parameter.

        A leak in one dtype also stops, if that dtype runs first.
        """
        for values in self._values():
            sharing = {position for position, value in enumerate(values) if value == values[max(self.kept)]}
            if len(sharing & self.kept.keys()) >= MOST_OF_IT * max(len(sharing), len(self.kept)) > 1:
                return True
        return False

    def is_once_for_each_value(self) -> bool:
        """Whether only the first case with each value of a parameter keeps memory, as in compiling per dtype."""
        for values in self._values():
            firsts: dict[str, int] = {}
            for position, value in enumerate(values):
                firsts.setdefault(value, position)
            if 2 * len(firsts) <= len(values) and self.kept.keys() <= set(firsts.values()):
                return True
        return False


def owner_of(site: AllocationSite) -> Hashable:
    """A key for sites that are judged together, such as those of a file's tests that all add to one list."""
    native = None if site.holders else native_function(filter(None, [site.origin]))
    return site.memory, site.cause, site.holders[0].group if site.holders else native and native.library


def _trends(row: Sequence[Window], histories: Iterable[History]) -> Iterator[Trend]:
    rare: dict[Hashable, list[History]] = collections.defaultdict(list)
    for history in sorted(histories, key=lambda history: -sum(history.born.values())):
        if len(history.born) >= FEWEST_EPOCHS or not history.sites[0].has_blocks:
            yield Trend(row, [history])
        else:
            rare[owner_of(history.sites[0]), history.sites[0].is_in_flight].append(history)
    yield from (Trend(row, parts) for parts in rare.values())


class Evidence:
    """The lifetimes of a run's processes."""

    def __init__(self, run: Run) -> None:
        self.processes = {each.worker: Process(each) for each in run.lifetimes}
        self._trends: dict[tuple[int, ...], tuple[Sequence[TestRecord], list[Trend]]] = {}
        self._with_blocks = {worker: _with_blocks(own) for worker, own in self.processes.items()}

    def process(self, worker: str | None) -> Process:
        return self.processes.get(worker) or Process(Lifetimes(worker))

    def of_cases(self, cases: Sequence[TestRecord]) -> list[Trend]:
        """The cases' trends, with each process in its own order. They are cached, since several verdicts ask."""
        if (key := tuple(map(id, cases))) not in self._trends:
            # The cases are kept too, or other objects could get their ids.
            self._trends[key] = (list(cases), self._of_cases(cases))
        return self._trends[key][1]

    def _of_cases(self, cases: Iterable[TestRecord]) -> list[Trend]:
        processes: dict[str | None, list[TestRecord]] = {}
        for case in cases:
            if case.kept:
                processes.setdefault(case.worker, []).append(case)
        trends: list[Trend] = []
        judged = 0
        for worker, own in processes.items():
            own.sort(key=lambda case: case.epoch)
            ran = [case for case in own if case.outcome != "skipped"]
            judged += len(ran)
            histories = self.process(worker).histories([case.epoch for case in ran])
            trends += _trends(ran, (each for each in histories if each.sites[0].cause not in NO_LEAK))
            # A skipped case would only dilute the average, unless pytest has its frames.
            row = [
                case for case in own if case.outcome != "skipped" or (case.kept and case.kept.pytest > LARGE)
            ]
            trends += _trends(row, plain_histories(row, self._with_blocks.get(worker, ())))
        return _with_windows(trends, judged)

    def of_setups(self, setups: Iterable[ScopeRecord]) -> list[Trend]:
        processes: dict[str | None, list[ScopeRecord]] = {}
        for setup in sorted(setups, key=lambda setup: setup.epoch):
            processes.setdefault(setup.worker, []).append(setup)
        trends: list[Trend] = []
        for worker, row in processes.items():
            histories = self.process(worker).histories([setup.epoch for setup in row], of_setups=True)
            trends += _trends(row, (each for each in histories if each.sites[0].cause not in NO_LEAK))
        return _with_windows(trends, sum(map(len, processes.values())))


def _with_windows(trends: list[Trend], windows: int) -> list[Trend]:
    for trend in trends:
        trend.windows = max(windows, len(trend.row))
    return trends


def _with_blocks(process: Process) -> set[tuple[str, int]]:
    memories = {site.id: site.memory for site in process.sites.values() if site.memory != "host"}
    lifetimes = process.lifetimes
    born = {(memories[each.site], each.born_in) for each in lifetimes.cohorts if each.site in memories}
    return born | {(memories[each.site], each.died_in) for each in lifetimes.deaths if each.site in memories}


def still_rising(trends: Iterable[Trend]) -> list[Trend]:
    """The trends whose owner holds blocks of many epochs and still gains.

    Each process's first epoch does not count, since it may only fill a cache.
    """
    owners: dict[Hashable, list[Trend]] = collections.defaultdict(list)
    for trend in trends:
        if not trend.kept:
            continue
        is_the_users = any(
            each.owner == "user" and each.mechanism != "compiled" for each in trend.site.holders
        )
        is_keyed = trend.site.has_blocks and not is_the_users and trend.is_once_for_each_value()
        if not (trend.has_stopped() or (is_keyed and trend.site.cause == Cause.LIVE)):
            owners[owner_of(trend.site), trend.shape].append(trend)
    rising = (own for own in owners.values() if _repeats(own) >= FEWEST_EPOCHS - 1 or own[0].is_a_pool())
    return [trend for own in rising for trend in own]


def _repeats(trends: Iterable[Trend]) -> int:
    positions: dict[str | None, set[int]] = collections.defaultdict(set)
    for trend in trends:
        positions[trend.row[0].worker] |= trend.kept.keys()
    return sum(len(own) - 1 for own in positions.values())
