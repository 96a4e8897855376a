"""The processes of a run together, machine by machine."""

from __future__ import annotations

from .frozen import frozen


@frozen
class Selection:
    """The files and folders whose tests a run had in full. They are written as in node ids; the root is ""."""

    paths: tuple[str, ...] = ()
    without: tuple[str, ...] = ()  # those among them of which some tests were left out

    @property
    def is_narrowed(self) -> bool:
        """Whether tests were selected or deselected. A run that was only given paths may be the whole suite."""
        return bool(self.without) or not self.paths

    def covers(self, nodeid: str) -> bool:
        parts = nodeid.partition("::")[0].split("/")
        above = {"/".join(parts[:depth]) for depth in range(len(parts) + 1)}
        return not above.isdisjoint(self.paths) and above.isdisjoint(self.without)


@frozen
class WorkerRecord:
    """A process that runs tests, as it was before the first one."""

    worker: str | None
    host: str  # its machine's name
    started: float  # seconds since the epoch
    startup: int  # its host memory before collection, which is about what xdist's controller holds
    idle: int  # its host memory after collection
    cap: int | None = None  # --hostmem-fit on its machine
    selection: Selection | None = None  # earlier releases did not save it
    plugin: int = 0  # the part of `startup` that is this plugin's, with the baseline that it read


@frozen
class Admission:
    """What --hostmem-fit predicted for a case, and what it did about it."""

    nodeid: str
    worker: str | None
    predicted: int
    source: str  # expected, peak, gpu, baseline, journal, ran_out or model
    waited: float = 0.0  # seconds
    room: int | None = None  # only for a case that cannot fit: the most that it could have had
    memory: str = "host"  # or gpu, for --hostmem-fit-gpu


@frozen
class MachinePeak:
    """The most that the run's processes on one machine held at once."""

    host: str | None
    bytes: int
    at: float  # seconds since the epoch
    workers: tuple[str | None, ...] = ()
    running: tuple[str | None, ...] = ()  # each of those workers' test at that moment
    controller: int = 0  # the part that xdist's controller held
    cap: int | None = None
    timeline: tuple[tuple[float, int], ...] = ()  # seconds since the epoch and the total, thinned
