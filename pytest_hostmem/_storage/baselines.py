"""The small baseline file: JSON with a line for each test, sorted, and with sizes as people write them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Any

from .._model.baseline import SavedCase, SavedSuite
from .._model.frozen import frozen
from .._model.place import Site
from .._model.records import Run
from .._model.sizes import KiB, MiB, parse_size
from .._verdicts.baseline import Baseline
from .codec import Malformed, changed_fields, decode
from .files import BASELINE_KEY, as_run, load

_VERSION = 1
_PEAKS = ("live_peak", "peak")
_OTHER_FIGURES = ("retained", "pinned_peak", "gpu_peak")
_BEFORE_CODE = ": "


@frozen
class _Line:
    """A test with no peak stopped early."""

    id: str
    live_peak: str | None = None
    peak: str | None = None
    retained: str | None = None
    pinned_peak: str | None = None
    gpu_peak: str | None = None
    unmeasured: tuple[str, ...] = ()
    at_least: tuple[str, ...] = ()
    noise: dict[str, str] = field(default_factory=dict)
    growth: dict[str, str] = field(default_factory=dict)
    holders: tuple[str, ...] = ()
    rank: str | None = None
    sweep: str | None = None  # where the id does not tell
    params: dict[str, Any] = field(default_factory=dict)
    sites: dict[str, str] = field(default_factory=dict)


@frozen
class _Document:
    tests: tuple[_Line, ...]
    measured: tuple[str, ...] = ()  # the figures that are zero where a line leaves them out
    machine: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    churn: dict[str, str] = field(default_factory=dict)
    finished: bool = True


def load_baseline(path: Path) -> Baseline:
    """From the small file or from a saved run. Raises UnreadableRun."""
    return Baseline(load(path, _as_saved))


def baseline_text(suite: SavedSuite) -> str:
    measured = [name for name in _OTHER_FIGURES if any(name in case.figures for case in suite.cases)]
    head = {
        BASELINE_KEY: _VERSION,
        "machine": dict(sorted(suite.machine.items())),
        "libraries": dict(sorted(suite.libraries.items())),
        "measured": measured,
    } | ({} if suite.finished else {"finished": False})
    parts = [f"{_json(key)}: {_json(value)}" for key, value in head.items()]
    if suite.churn:
        rows = [f"  {_json(subject)}: {_json(size)}" for subject, size in _texts(suite.churn).items()]
        parts.append('"churn": {\n' + ",\n".join(rows) + "\n}")
    fields = (changed_fields(_line(case, measured)).items() for case in suite.cases)
    lines = sorted(f"  {_json({name: value for name, value in own if value != {}})}" for own in fields)
    parts.append('"tests": [\n' + ",\n".join(lines) + "\n]")
    return "{\n" + ",\n".join(parts) + "\n}\n"


def _json(value: object) -> str:
    """Readable where that is safe: a character that could break or reorder the line is escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)


def _line(case: SavedCase, measured: list[str]) -> _Line:
    sizes = _texts({name: size for name, size in case.figures.items() if size or name in _PEAKS})
    return _Line(
        case.nodeid,
        live_peak=sizes.get("live_peak"),
        peak=sizes.get("peak"),
        retained=sizes.get("retained"),
        pinned_peak=sizes.get("pinned_peak"),
        gpu_peak=sizes.get("gpu_peak"),
        unmeasured=tuple(name for name in measured if case.figures and name not in case.figures),
        at_least=case.lower_bounds,
        noise=_texts(case.noise),
        growth=_texts(case.growth),
        holders=case.holders,
        rank=case.rank,
        sweep=None if case.sweep == _sweep_in(case.nodeid) else case.sweep,
        params=case.params,
        sites=_texts({f"{site.file}{_BEFORE_CODE}{site.code}": site.bytes for site in case.sites}),
    )


def _sweep_in(nodeid: str) -> str:
    file, separator, name = nodeid.partition("::")
    return file + separator + name.partition("[")[0]


def _texts(sizes: Mapping[str, int]) -> dict[str, str]:
    return {
        name: f"{size // KiB} KiB" if size % MiB else f"{size // MiB} MiB"
        for name, size in sorted(sizes.items())
    }


def _sizes(texts: Mapping[str, str | None]) -> dict[str, int]:
    return {name: parse_size(text) for name, text in texts.items() if text is not None}


def _as_saved(data: Any) -> SavedSuite | Run:
    if not isinstance(data, dict) or BASELINE_KEY not in data:
        return as_run(data)
    if data[BASELINE_KEY] != _VERSION:
        raise ValueError("it is a baseline of a newer release than this one: upgrade pytest-hostmem")
    try:
        document = decode(_Document, data)
    except Malformed as error:
        raise ValueError(f"the baseline is damaged: {error}") from None
    cases = tuple(_case(line, document.measured) for line in document.tests)
    churn = _sizes(document.churn)
    return SavedSuite(cases, churn, document.machine, document.libraries, document.finished, rounded=True)


def _case(line: _Line, measured: tuple[str, ...]) -> SavedCase:
    try:
        figures = _sizes({name: getattr(line, name) for name in (*_PEAKS, *_OTHER_FIGURES)})
        noise, growth, sites = _sizes(line.noise), _sizes(line.growth), _sizes(line.sites)
    except ValueError as error:
        raise ValueError(f"in the line of {line.id}: {error}") from None
    zeros = {name: 0 for name in measured if figures and name not in line.unmeasured}
    places = ((place.partition(_BEFORE_CODE), size) for place, size in sites.items())
    return SavedCase(
        nodeid=line.id,
        sweep=line.sweep or _sweep_in(line.id),
        params=line.params,
        rank=line.rank,
        figures=zeros | figures,
        lower_bounds=line.at_least,
        noise=noise,
        growth=growth,
        holders=line.holders,
        sites=tuple(Site("compute", size, file, code=code) for (file, _, code), size in places),
    )
