"""Why memory stayed after a window.

Each step of settling is read before and after, and the differences are the causes: trimming shows the
allocator's share, dropping pytest's references shows pytest's, collecting shows cycles. What is left is live
where a census finds its holder, and native where none does.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass, field

from .._holders.garbage import collect_and_name
from .._holders.search import PYTEST, Census, HolderSearch
from .._model.accuracy import SMALLEST_STEP
from .._model.records import Holder, Kept
from .._model.sizes import MiB
from .allowance import Allowance
from .inquiry import Inquiry
from .request import Request
from .settling import Change, Level, Leveller, change
from .window import Window

NOTICEABLE = SMALLEST_STEP  # whatever a verdict can count must be explained
_COUNTS_PER_TEST = 30  # a test that lasts as long as this many counts of the heap gets one
_ENOUGH_CLEAN_CASES = 48


@dataclass(slots=True, eq=False, repr=False)
class Leftovers:
    """What the hooks know about pytest's own share."""

    drop_frames: Callable[[], None] | None = None  # for a test that raised
    holds_traceback: bool = False  # the teardown raised, and pytest is not done with that yet
    output: int = 0
    warnings: object = None  # pytest's log of this test's warnings, with all that they refer to
    roots_changed: bool = False  # a wide fixture ended, so a census would not compare


@dataclass(slots=True, eq=False, repr=False)
class Account:
    """Filled in step by step."""

    level: Level
    held: int = 0
    objects: int = 0
    allocator: int = 0
    refilled: int = 0
    trimmed: int = 0
    pytest: int = 0
    output: int = 0
    cycle: int = 0
    warmup: int = 0
    holders: list[Holder] = field(default_factory=list)
    searched: str | None = None
    regrown_to: int | None = None
    cycle_types: tuple[str, ...] = ()
    disturbed: bool = False  # our own work has moved memory since `level` was read

    @property
    def live(self) -> int:
        found = sum(holder.bytes for holder in self.holders if holder.memory != "gpu")
        held = max(self.held - self.warmup, 0)
        # A census sees small objects without the allocator's rounding and the free slots of their containers.
        return held if found and found >= held - self.objects / 3 else found

    @property
    def unexplained(self) -> int:
        return max(self.held - self.warmup - self.live, 0)

    @property
    def stayed(self) -> int:
        """All that the test allocated and did not free, before settling."""
        return self.live + self.unexplained + self.cycle + self.pytest

    def release(self, size: int, step: Change) -> None:
        self.held -= size
        self.objects = max(self.objects + min(step.objects, 0), 0)

    def set_aside_pinned_cache(self, grown: int) -> None:
        """Pinned memory is host memory too, and a framework's pool keeps what is freed, as an allocator does."""
        in_use = sum(holder.bytes for holder in self.holders if holder.memory == "pinned")
        cached = min(max(grown - in_use, 0), self.unexplained)
        self.held -= cached
        self.allocator += cached

    def kept(self) -> Kept:
        native = self.unexplained if self.unexplained >= NOTICEABLE else 0
        return Kept(
            live=self.live,
            native=native,
            cycle=self.cycle,
            pytest=self.pytest + self.output + self.unexplained - native,
            allocator=self.allocator,
            freed=-self.held if self.held <= -NOTICEABLE else 0,
            objects=max(min(self.objects - self.live, native), 0),
            refilled=self.refilled if self.refilled >= NOTICEABLE else 0,
            trimmed=self.trimmed,
            output=self.output,
            cycle_types=self.cycle_types,
            searched=self.searched,
            regrown_to=self.regrown_to,
        )


class Aftermath:
    def __init__(self, leveller: Leveller, search: HolderSearch, *, may_settle: bool) -> None:
        self._leveller = leveller
        self._search = search
        self._may_settle = may_settle
        self.stuck = 0  # free heap that is still resident after trimming
        self._census: Census | None = None
        self._group: str | None = None
        self._clean_cases = 0  # of that group, in a row
        self._quick_searches = Allowance(share=0.03, credit=0.5)
        self._dear_steps = Allowance(share=0.08, credit=4.0)

    def recount(self) -> None:
        """Takes the census that later ones are compared with."""
        self._census, _ = self._search.search(None)

    def wants_count(self, request: Request, duration: float, leftovers: Leftovers) -> bool:
        """A leak can fill free heap without moving RSS, so the heap is counted whenever that is affordable."""
        leveller = self._leveller
        if request.group != self._group or request.group is None:
            self._group, self._clean_cases = request.group, 0
        if request.careful or leftovers.drop_frames or duration > _COUNTS_PER_TEST * leveller.cost:
            return True
        # A long sweep that keeps nothing leaves the allowance to those that follow.
        return self._clean_cases < _ENOUGH_CLEAN_CASES and bool(leveller.allowance)

    def settle(self, window: Window, leftovers: Leftovers, *, wanted: bool) -> Account:
        """Trims, and drops pytest's references. `wanted`: the heap is counted even if RSS has not moved."""
        start, leveller = window.start, self._leveller
        reading = window.last
        if wanted or abs(reading.host - start.reading.host) >= NOTICEABLE:
            reading = leveller.trim()
        wanted = wanted or abs(reading.host - start.reading.host) >= NOTICEABLE
        counted = leveller.last_counted
        account = Account(leveller.count(reading) if wanted else Level(reading))
        account.trimmed = max(window.last.host - max(reading.host, start.reading.host), 0)
        account.held, account.objects, account.allocator = change(start, account.level)
        if start.heap is None and counted and account.level.heap and account.held > 0:
            # Only RSS was read at the start. No more can have stayed than since the heap was last counted.
            since = change(counted, account.level)
            account.held = min(account.held, max(since.held, 0))
            account.objects = min(account.held, max(since.objects, 0))
        if start.heap and account.level.heap and start.objects and account.level.objects:
            pools = account.level.objects.free - start.objects.free
            unreleased = reading.host - start.reading.host - account.held - pools
            if abs(unreleased) >= 3 * MiB:  # less is the noise of huge pages
                self.stuck = min(max(self.stuck + unreleased, 0), account.level.heap.free)
            # Holes that trimming emptied are still the heap's, and without us they would have stayed resident.
            holes = account.level.heap.free - start.heap.free
            account.refilled = max(-holes, 0)
            account.allocator = max(account.allocator, min(holes, account.allocator + account.trimmed))
        account.output = min(leftovers.output, max(account.held, 0))
        account.held -= account.output
        self._clean_cases = self._clean_cases + 1 if account.held < NOTICEABLE else 0
        if leftovers.drop_frames and self._may_settle:
            leftovers.drop_frames()
            step = self._relevel(account)
            account.pytest = max(min(-step.held, account.held), 0)
            account.release(account.pytest, step)
        elif leftovers.drop_frames:
            account.pytest, account.held = max(account.held, 0), min(account.held, 0)
        return account

    def explain(
        self, account: Account, window: Window, leftovers: Leftovers, inquiry: Inquiry, *, careful: bool
    ) -> None:
        """Looks for holders near the user's code, and collects garbage if they do not explain it."""
        on_device = window.device.stayed()
        stayed = max(account.held, on_device)
        if stayed < NOTICEABLE:
            if account.held <= -4 * MiB or (account.held <= -NOTICEABLE and self._quick_searches):
                with self._quick_searches:
                    self.recount()  # or a holder that fills up again would seem not to have grown
                account.disturbed = True
            return
        if self._may_settle and not (inquiry.had_cycles and not inquiry.cycle_types) and not careful:
            self._collect(account, leftovers, lambda: gc.collect(1))
        if max(account.held, on_device) >= NOTICEABLE and (
            careful or stayed >= 4 * MiB or self._quick_searches
        ):
            with self._quick_searches:
                self._census, account.holders = self._search.search(self._census)
            account.searched = None if leftovers.roots_changed else "user"
            account.disturbed = True
        if leftovers.warnings and account.unexplained >= NOTICEABLE:
            logged = min(self._search.size_of(leftovers.warnings), account.unexplained)
            logged = account.unexplained if logged >= 0.7 * account.unexplained else logged
            account.release(logged, Change(-logged, -logged))
            account.pytest += logged
        if leftovers.holds_traceback:
            account.pytest, account.held = (
                account.pytest + account.unexplained,
                account.held - account.unexplained,
            )
        found = sum(holder.bytes for holder in account.holders if holder.memory == "gpu")
        rest = max(account.unexplained, window.device.stayed() - found)
        if self._may_settle and rest >= NOTICEABLE and self._is_worth_collecting(rest, inquiry, careful):
            self._collect_fully(account, window, leftovers, inquiry, name=careful or inquiry.had_cycles)
        inquiry.had_cycles |= account.cycle > 0
        account.cycle_types = inquiry.cycle_types if account.cycle else ()

    def search_everywhere(self, account: Account, inquiry: Inquiry) -> None:
        """Takes two cases: the first only counts, the second compares."""
        if account.unexplained < NOTICEABLE or account.searched is None or inquiry.searched_everywhere:
            return
        inquiry.unexplained += 1
        suspicious = account.unexplained >= 4 * MiB or (inquiry.unexplained >= 3 and inquiry.may_creep)
        certain = account.unexplained >= 4 * MiB and inquiry.unexplained >= 2 and inquiry.may_creep
        if not (certain or (suspicious and self._dear_steps)):
            return
        earlier = inquiry.deep_census
        with self._dear_steps:
            census, holders = self._search.search(earlier, everywhere=True)
        inquiry.deep_census, inquiry.searched_everywhere = (None, True) if earlier else (census, False)
        if earlier is None:
            return
        pytests = min(sum(holder.bytes for holder in holders if holder.group == PYTEST), account.unexplained)
        known = {holder.group for holder in account.holders} | {PYTEST}
        found = [h for h in holders if h.group not in known and h.bytes >= account.unexplained / 10]
        account.holders += found
        if pytests >= account.unexplained / 2 and account.objects >= pytests / 2:
            account.pytest, account.held = account.pytest + pytests, account.held - pytests
        if found or (census.complete and earlier.complete):
            account.searched = "everywhere"
        if found:
            self._search.suspect(found)
            self.recount()

    def _is_worth_collecting(self, stayed: int, inquiry: Inquiry, careful: bool) -> bool:
        """A full collection takes 100 to 300 ms with torch imported."""
        if inquiry.expects_no_garbage(stayed):
            return False
        return (
            careful
            or stayed >= 2 * MiB
            or (inquiry.may_creep and inquiry.keepers > 1 and bool(self._dear_steps))
        )

    def _collect_fully(
        self, account: Account, window: Window, leftovers: Leftovers, inquiry: Inquiry, *, name: bool
    ) -> None:
        def collect() -> None:
            if name and not inquiry.cycle_types:
                inquiry.cycle_types = collect_and_name()
            else:
                gc.collect()

        stayed, on_device = account.unexplained, window.device.stayed()
        with self._dear_steps:
            released = self._collect(account, leftovers, collect) + on_device - window.device.stayed()
        if released < max(stayed, on_device) / 4:
            inquiry.fruitless_collections += 1
            inquiry.largest_fruitless = max(inquiry.largest_fruitless, stayed, on_device)
            inquiry.cycle_types = inquiry.cycle_types if inquiry.had_cycles else ()
        else:
            inquiry.fruitless_collections = 0

    def _collect(self, account: Account, leftovers: Leftovers, collect: Callable[[], object]) -> int:
        """Returns how much of this window's memory the collection released."""
        if account.disturbed:
            account.level = self._leveller.level()
        collect()
        step = self._relevel(account)
        released = max(min(-step.held, account.unexplained), 0)
        # The collector runs by the count of objects: it soon finds small garbage, and never hurries for buffers.
        buffers = max(-step.held + 3 * min(step.objects, 0), 0)
        if not leftovers.drop_frames and buffers < released / 2:
            released = min(
                released, buffers + 3 * account.objects
            )  # other small garbage is from earlier tests
        account.release(released, step)
        if leftovers.drop_frames:
            account.pytest += released
        elif released >= 4 * MiB or min(buffers, released) >= max(released / 2, NOTICEABLE):
            account.cycle += released
        return released

    def _relevel(self, account: Account) -> Change:
        before, account.level = account.level, self._leveller.level()
        return change(before, account.level)
