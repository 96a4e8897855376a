"""A run as a stream of entries, which the journal stores and which workers send to the controller."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import field
from json.encoder import encode_basestring_ascii as _quoted

from .._leaks.final import with_final_figures
from .._model.accumulation import Accumulation
from .._model.capture import QuietCapture
from .._model.frozen import EMPTY, frozen
from .._model.lifetimes import Lifetimes
from .._model.machine import Admission, WorkerRecord
from .._model.place import Place
from .._model.records import Finding, Run, ScopeRecord, TestRecord
from .._peaks.quiet import quiet_figures
from .codec import changed_fields, decode
from .limits import parse_json
from .upgrade import with_present_keys

TIME_RESOLUTION = 1e-4  # of `Start.started` in a journal
RISE_NOTED_EACH = 10  # a `Rise` is written when memory has risen by a further tenth


@frozen
class Opening:
    """The first entry of a journal."""

    format: int
    run: Run
    pid: int
    host: str
    worker: str | None = None
    oom_counter: str | None = None
    oom_kills: int | None = None
    locked: bool = False  # the process holds a lock on the journal that other nodes can see


@frozen
class Collecting:
    """Collection has come to this file."""

    file: str
    started: float

    @property
    def subject(self) -> str:
        return self.file


@dataclasses.dataclass(frozen=True)
class Collected:
    """Collection has finished."""


@frozen
class Start:
    nodeid: str
    sweep: str
    started: float

    @property
    def subject(self) -> str:
        return self.nodeid


@frozen
class Rise:
    """The running test's memory has risen much."""

    host: int
    height: int
    at: float
    stack: tuple[Place, ...] = ()


@frozen
class Piling:
    """What has piled up in the running test so far."""

    accumulations: tuple[Accumulation, ...] = ()


@frozen
class Facts:
    """What a process knows about the whole run. It replaces what that process said before."""

    worker: str | None = None
    unmeasured: dict[str, str] = field(default_factory=dict)
    machine: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)


@frozen
class Notice:
    """A warning about the run."""

    text: str


@frozen
class Closing:
    finished: bool = True  # false after Ctrl-C


Entry = (
    Opening
    | Collecting
    | Collected
    | Start
    | Rise
    | Piling
    | Facts
    | Notice
    | Closing
    | TestRecord
    | ScopeRecord
    | Lifetimes
    | Finding
    | WorkerRecord
    | Admission
)

_TYPES: dict[str, Callable[..., Entry]] = {
    "opening": Opening,
    "collecting": Collecting,
    "collected": Collected,
    "start": Start,
    "rise": Rise,
    "piling": Piling,
    "facts": Facts,
    "notice": Notice,
    "closing": Closing,
    "test": TestRecord,
    "scope": ScopeRecord,
    "lifetimes": Lifetimes,
    "finding": Finding,
    "worker": WorkerRecord,
    "admission": Admission,
}
_NAMES = {entry_type: name for name, entry_type in _TYPES.items()}


def _make_dump() -> Callable[[object], str]:
    """Builds the encoder once.

    `JSONEncoder.encode` makes its C encoder anew for each value, and every test writes a line.
    """
    try:
        from json.encoder import c_make_encoder  # type: ignore[attr-defined]

        chunks = c_make_encoder(None, changed_fields, _quoted, None, ":", ",", False, False, True)
    except (ImportError, TypeError):
        return json.JSONEncoder(separators=(",", ":"), check_circular=False, default=changed_fields).encode
    return lambda value: "".join(chunks(value, 0))


_dump = _make_dump()


def to_line(entry: Entry) -> str:
    if type(entry) is Collected:  # the encoder wants a field
        return '{"collected":{}}'
    return _dump({_NAMES[type(entry)]: entry})


# Nearly every test writes these two, so they skip the general encoder.


def start_line(nodeid: str, sweep: str, started: float) -> str:
    return f'{{"start":{{"nodeid":{_quoted(nodeid)},"sweep":{_quoted(sweep)},"started":{started:.4f}}}}}'


def quiet_line(capture: QuietCapture, about: Mapping[str, object]) -> str:
    """The line of `quiet_record(capture, about)`."""
    started, duration, host_start, rss_start, last, rise, gpu_peak, epoch = capture
    return (
        f'{{"test":{_dump(about)[:-1]},{_quiet_figures(rise, gpu_peak)},"started":{started:.4f},'
        f'"duration":{duration:.4f},"epoch":{epoch},"host_start":{host_start},"rss_start":{rss_start},"rss_end":{last.rss},'
        f'"rss_parts":{{"anonymous":{last.anonymous},"shared":{last.shared},"file":{last.file},'
        f'"swapped":{last.swapped}}}}}}}'
    )


@functools.lru_cache(maxsize=32)
def _quiet_figures(rise: int, gpu_peak: int | None) -> str:
    return _dump(
        {name: value for name, value in quiet_figures(rise, gpu_peak).items() if value is not EMPTY}
    )[1:-1]


def from_line(line: str | bytes) -> Entry | None:
    """Parses an entry.

    A kind that a later release added gives `None`. Anything else that is not an entry raises ValueError.
    """
    try:
        data = parse_json(line if isinstance(line, str) else line.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        raise ValueError(f"broken JSON at column {error.colno}") from None
    if not isinstance(data, dict) or len(data) != 1:
        raise ValueError("not an entry")
    ((name, fields),) = data.items()
    fields = with_present_keys(fields) if name == "test" else fields
    return decode(_TYPES[name], fields) if name in _TYPES else None


class RunBuilder:
    def __init__(self, run: Run) -> None:
        self.tests: list[TestRecord] = []
        self._run = run
        self._scopes: list[ScopeRecord] = []
        self._lifetimes: dict[str | None, list[Lifetimes]] = {}
        self._findings: list[Finding] = []
        self._facts: dict[str | None, Facts] = {}
        self._workers: dict[str | None, WorkerRecord] = {}
        self._admissions: dict[Admission, None] = {}  # a dead worker's journal repeats those that it sent
        self._warnings: dict[str, None] = {}
        self._latest: dict[str | None, int] = {}

    def add(self, entry: Entry | None) -> None:
        if isinstance(entry, TestRecord):
            before = self._latest.get(entry.worker)
            if before is not None and self.tests[before].nodeid == entry.nodeid:
                self._mark_rerun(before)
            self._latest[entry.worker] = len(self.tests)
            self.tests.append(entry)
        elif isinstance(entry, ScopeRecord):
            self._scopes.append(entry)
        elif isinstance(entry, Lifetimes):
            self._lifetimes.setdefault(entry.worker, []).append(entry)
        elif isinstance(entry, Finding):
            self._findings.append(entry)
        elif isinstance(entry, Facts):
            self._facts[entry.worker] = entry
        elif isinstance(entry, Notice):
            self._warnings[entry.text] = None
        elif isinstance(entry, WorkerRecord):
            self._workers[entry.worker] = entry
        elif isinstance(entry, Admission):
            self._admissions[entry] = None

    def _mark_rerun(self, index: int) -> None:
        test = self.tests[index]
        if test.outcome in ("failed", "error"):
            self.tests[index] = dataclasses.replace(test, outcome="rerun")
            self._findings = [finding for finding in self._findings if finding.subject != test.nodeid]

    def lifetimes(self) -> tuple[Lifetimes, ...]:
        return tuple(map(_joined, self._lifetimes.values()))

    def forget_lifetimes(self, worker: str | None) -> None:
        self._lifetimes.pop(worker, None)

    def build(self, *, finished: bool) -> Run:
        facts = self._facts.values()
        run = dataclasses.replace(
            self._run,
            tests=tuple(self.tests),
            scopes=tuple(self._scopes),
            lifetimes=self.lifetimes(),
            findings=tuple(self._findings),
            unmeasured={key: value for each in facts for key, value in each.unmeasured.items()},
            machine={key: value for each in facts for key, value in each.machine.items()},
            libraries={key: value for each in facts for key, value in each.libraries.items()},
            warnings=tuple(self._warnings),
            finished=finished,
            workers=tuple(self._workers.values()),
            admissions=tuple(self._admissions),
        )
        return with_final_figures(run) if run.lifetimes else run


def _joined(pieces: list[Lifetimes]) -> Lifetimes:
    return dataclasses.replace(
        pieces[-1],
        sites=tuple({site.id: site for piece in pieces for site in piece.sites}.values()),
        cohorts=tuple(cohort for piece in pieces for cohort in piece.cohorts),
        deaths=tuple(death for piece in pieces for death in piece.deaths),
    )
