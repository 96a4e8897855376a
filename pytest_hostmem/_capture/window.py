"""One stretch of measurement: a test, a wide fixture's setup, or the collection of a file."""

from __future__ import annotations

from collections.abc import Callable

from .._devices.meter import DeviceWindow, Levels
from .._host import system
from .._host.lookout import Calm
from .._host.process import ProcessProbe, Reading
from .._model.sizes import KiB, MiB
from .._model.stack import NOWHERE, Origin, is_import
from .blind_spots import Reuse, SpikeCheck
from .ledger import Holdings, Ledger
from .settling import Level
from .threads import Threads
from .timeline import Timeline

# Told the absolute host memory, the height above the window's start, and where the test is.
Watcher = Callable[[int, int, Origin], None]

_STEP = 256 * KiB  # smaller moves wait until they add up
_IDLE_PERIOD = 0.002
_SHORTEST_PERIOD = 0.0003
_LONGEST_PERIOD = 0.005
_USUAL_RATE = 2048 * MiB  # a second, at which a thread can touch new pages
_SHARE_PER_SAMPLE = 0.012  # of the height so far: what a sample at the edge between two calls can misplace


def notable_rise(height: int) -> float:
    """How much further a test must rise before the journal, and so the sampler, has to hear of it."""
    return max(8 * MiB, height / 10)


class Window:
    def __init__(
        self, start: Level, threads: Threads, spikes: SpikeCheck, process: ProcessProbe, device: DeviceWindow
    ) -> None:
        self.start = start  # moves with whatever happens while the window is paused
        self.first = start.reading
        self.device = device
        self.ledger = Ledger()
        self.timeline = Timeline()
        self.new_code: Holdings = {}  # file pages that each origin brought in
        self.watcher: Watcher | None = None
        self.limit: int | None = None  # the watcher must hear at once when host memory passes this
        self.skims_imports = False  # for collection, where nothing depends on an import's last MiB
        self.is_skimming = False
        self.peak = 0
        self.children: int | None = None  # absolute
        self.children_most = 0
        self.shared_peak = 0
        self.began = self.sampled_at = system.now()
        self.last = start.reading
        self._cpu = system.cpu_time()
        self._threads = threads
        self._spikes = spikes
        self._process = process
        self._floor = start.reading.host
        self.reuse: Reuse | None = None
        self._last_rise: tuple[Origin, int] = (NOWHERE, 0)
        self._rate = 0.0  # bytes a second, between the last two samples
        self._plotted: tuple[float, int, Levels, int | None] | None = None

    @property
    def duration(self) -> float:
        """Up to the last sample."""
        return self.sampled_at - self.began

    @property
    def due(self) -> float | None:
        """When a sample is needed even if RSS has not moved."""
        return self.reuse.due if self.reuse else None

    @property
    def headroom(self) -> int:
        """How far the call that was just seen taking memory may go on before it needs another sample."""
        if self.reuse or not self._last_rise[1]:
            return 0
        room = int(notable_rise(self.ledger.height))
        return room if self.limit is None else min(room, max(self.limit - self.last.host, 0))

    def catch_up(self, calm: Calm) -> None:
        """Takes in a poll of the lookout's, up to which memory stood still or rose inside that same call."""
        fields, moment, self._cpu, last_step = calm
        (origin, was_rising), self._rate = self._last_rise, 0.0
        reading = Reading._make(fields) if was_rising else self.last
        height = reading.host - self._floor
        if was_rising and height - self.ledger.height >= _STEP:
            self._account(origin, height, height, moment)
            self._plot(moment, reading.host, self._plotted[2] if self._plotted else (None, None))
            self.shared_peak = max(self.shared_peak, reading.shared - self.first.shared)
            if last_step:
                self._rate = (reading.host - self.last.host) / (moment - self.sampled_at)
            self.last = reading._replace(high=max(self.last.high, reading.rss))
        self._last_rise = (origin, last_step) if was_rising and last_step else (NOWHERE, 0)
        self.sampled_at = moment

    def sample(self, *, sudden: bool = False, at_edge: bool = False) -> float:
        """Returns the least seconds until the next sample.

        `sudden`: the sampler had to wait for the GIL. `at_edge`: the test's own thread calls, between two phases.
        """
        reading, moment, cpu = self._process.read(), system.now(), system.cpu_time()
        busy, self._cpu = cpu - self._cpu, cpu
        last, ledger = self.last, self.ledger
        host, self._floor = reading.host, self.start.reading.host
        if self.reuse:
            self._floor -= self.reuse.bytes(moment, host - self._floor)
        height = host - self._floor
        unseen = reading.high > last.high and reading.high - max(reading.rss, last.rss) >= 2 * _STEP
        new_code = reading.file - last.file
        # The more a test holds, the less a late sample can misplace of it.
        period = min(max(_SHARE_PER_SAMPLE * height / _USUAL_RATE, _IDLE_PERIOD), _LONGEST_PERIOD)
        if unseen or abs(height - ledger.height) >= _STEP or new_code >= _STEP // 4:
            jumped = sudden and max(height - ledger.height, reading.high - last.high) >= 4 * MiB
            origin = NOWHERE if at_edge else self._threads.origin(sudden=jumped)
            self.is_skimming = self.skims_imports and is_import(origin.stack)
            top = self._unseen_top(reading, height, busy) if unseen else height
            risen = top - ledger.height
            self._account(origin, top, height, moment)
            if new_code > 0 and len(self.new_code) < 1000:
                self.new_code[origin] = self.new_code.get(origin, 0) + new_code
            if risen > 0:
                wanted = _SHARE_PER_SAMPLE * max(height, 48 * MiB) * (moment - self.sampled_at) / risen
                period = min(max(wanted, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        elif not at_edge:
            self._last_rise = (NOWHERE, 0)
        if new_code <= -MiB:
            # Otherwise the pages of a closed file would stay in the mark and hide later spikes.
            self._process.reset_high()
            reading = reading._replace(high=reading.rss)
        self.peak = max(self.peak, height)
        self.shared_peak = max(self.shared_peak, reading.shared - self.first.shared)
        self._plot(moment, host, self.device.sample(reading.locked, self._threads.main_stack))
        self._rate = (host - last.host) / max(moment - self.sampled_at, _SHORTEST_PERIOD)
        self.last, self.sampled_at = reading, moment
        return period

    def note_children(self, held: int) -> None:
        self.children, self.children_most = held, max(self.children_most, held)

    def plot_end(self, host: int) -> None:
        """Where settling left the process."""
        if self._plotted and self.peak >= _STEP:
            self._plot(self.sampled_at, host, self._plotted[2])

    def resume_from(self, start: Level, reading: Reading) -> None:
        self.start, self.last, self.sampled_at = start, reading, system.now()
        self._last_rise, self._rate = (NOWHERE, 0), 0.0

    def _unseen_top(self, reading: Reading, height: int, busy: float) -> int:
        """The kernel's mark saw more than either sample did."""
        top = reading.high - max(reading.file, self.last.file) + reading.swapped - self._floor
        seen = max(height, self.ledger.height)
        rising, last_rise = self._last_rise
        # The tail of a rise that the last samples saw needs no proof, and its pages may not be freed yet.
        if top - seen < max(4 * MiB, self.ledger.risen.get(rising, 0) // 2 if last_rise else 0):
            return top if top > seen else height
        # Code comes in more slowly than this, and stays.
        if not -MiB < reading.file - self.last.file < 8 * MiB:
            return height
        elapsed = system.now() - self.sampled_at
        if top - seen < 2 * self._rate * elapsed:
            return top
        # A running thread's CPU time can lag by a tick of the scheduler, so allow one core all along.
        return top if self._spikes.was_memory(top - seen, max(busy, elapsed)) else height

    def _account(self, origin: Origin, top: int, height: int, moment: float) -> None:
        ledger = self.ledger
        risen = top - ledger.height
        previous, previous_rise = self._last_rise
        self._last_rise = (NOWHERE, 0)
        if risen > 0:
            if previous_rise and previous.stack != origin.stack:
                # The call before went on for part of the interval, or for all of it if its memory is gone again.
                ended = top > height or origin is NOWHERE
                tail = risen if ended else risen // 2
                if origin.sudden:  # most of the interval went on waiting for the call that followed
                    most = max(2 * previous_rise, ledger.risen.get(previous, 0) // 2)
                    tail = min(tail, most if ended else previous_rise // 2)
                ledger.rise(tail, previous)
                risen -= tail
            elif top > height and not origin.sudden and previous.stack != origin.stack:
                origin = NOWHERE  # it came and went between two samples
            ledger.rise(risen, origin)
            if not origin.sudden and top == height:
                self._last_rise = (origin, risen)
            self.peak = max(self.peak, top)
            if top > height and self._plotted:
                self._plot(moment, self._floor + top, self._plotted[2])
            if self.watcher:
                self.watcher(self._floor + top, top, origin)
        if (fallen := ledger.height - height) > 0:
            ledger.fall(fallen)
            if fallen >= 4 * MiB:
                self._spikes.refresh()

    def _plot(self, moment: float, host: int, levels: Levels) -> None:
        """Only changes are kept, each with the quiet sample before it."""
        plotted_at, plotted_host, plotted_levels, plotted_children = self._plotted or (
            self.began,
            self.first.host,
            levels,
            self.children,
        )
        if abs(host - plotted_host) >= _STEP or levels != plotted_levels or self.children != plotted_children:
            if self.sampled_at > plotted_at or plotted_at == self.began:
                self.timeline.add(
                    (self.sampled_at - self.began, plotted_host, *plotted_levels, plotted_children)
                )
            self.timeline.add((moment - self.began, host, *levels, self.children))
            self._plotted = (moment, host, levels, self.children)
        elif self._plotted is None:
            self._plotted = (plotted_at, plotted_host, levels, self.children)
