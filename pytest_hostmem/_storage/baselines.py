"""The small baseline file: JSON with a line for each test, sorted, and with sizes as people write them."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field, fields
from pathlib import Path
from typing import Any

from .._model.baseline import SavedCase, SavedSuite
from .._model.frozen import frozen
from .._model.place import Place, Site
from .._model.records import Run
from .._model.sizes import KiB, MiB, parse_size, suggest
from .._verdicts.baseline import Baseline
from .codec import Malformed, changed_fields, decode
from .files import BASELINE_KEY, UnreadableRun, as_run, load

_VERSION = 1
_PEAKS = ("live_peak", "peak")
_OTHER_FIGURES = ("retained", "pinned_peak", "gpu_peak", "children_peak")
_FIGURES = (*_PEAKS, *_OTHER_FIGURES)
_MEMORIES = ("host", "pinned", "gpu", "tmpfs", "children")
_BEFORE_CODE = ": "


@frozen
class _Line:
    """One test's line of the file. A test with no peak stopped early."""

    id: str
    live_peak: str | None = None
    peak: str | None = None
    retained: str | None = None
    pinned_peak: str | None = None
    gpu_peak: str | None = None
    children_peak: str | None = None
    unmeasured: tuple[str, ...] = ()
    at_least: tuple[str, ...] = ()
    noise: dict[str, str] = field(default_factory=dict)
    growth: dict[str, str] = field(default_factory=dict)
    holders: tuple[str, ...] = ()
    rank: str | None = None
    sweep: str | None = None  # where the id does not tell
    params: dict[str, Any] = field(default_factory=dict)
    sites: dict[str, str] = field(default_factory=dict)
    child_sites: dict[str, str] = field(default_factory=dict)
    callers: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by site


@frozen
class _Document:
    tests: tuple[_Line, ...]
    measured: tuple[str, ...] = ()  # the figures that are zero where a line leaves them out
    machine: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    churn: dict[str, str] = field(default_factory=dict)
    finished: bool = True
    costs: tuple[_Line, ...] | None = None


class _Mistyped(Exception):
    def __init__(self, problem: str, hint: str, key: str, nodeid: str | None) -> None:
        where = f" in the line of {nodeid}" if nodeid else ""
        super().__init__(f"{problem}{where}.{hint}")
        self.words = (nodeid, key) if nodeid else (key,)


def load_baseline(path: Path) -> Baseline:
    """From the small file or from a saved run. Raises UnreadableRun."""
    try:
        return Baseline(load(path, _as_saved))
    except _Mistyped as error:
        raise UnreadableRun(f"{path}: {_line_number(path, *error.words)}{error}") from None


def tests_named_in(path: Path) -> list[str]:
    """The ids on the lines that can still be read, for a file that cannot be read as a whole."""
    data, ids = path.read_bytes(), []
    for line in data.decode(json.detect_encoding(data), errors="replace").splitlines():
        with contextlib.suppress(ValueError, TypeError, KeyError):
            ids.append(str(json.loads(line.rstrip(", "))["id"]))
    return [each for each in ids if "::" in each]


def _line_number(path: Path, *words: str) -> str:
    """The line of the last word, where it follows the others. It is empty if the file's layout hides it."""
    try:
        text, at = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else "", 0
        for word in words:
            at = text.index(_json(word), at)
    except (OSError, ValueError):
        return ""
    return f"line {len(text[: at + 1].splitlines())}: "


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
    if suite.costs is not None:
        parts.append(_rows("costs", (_line(cost, []) for cost in suite.costs)))
    parts.append(_rows("tests", (_line(case, measured) for case in suite.cases)))
    return "{\n" + ",\n".join(parts) + "\n}\n"


def _rows(key: str, lines: Iterable[_Line]) -> str:
    stated = ({name: value for name, value in changed_fields(line).items() if value != {}} for line in lines)
    rows = ",".join(sorted(f"\n  {_json(each)}" for each in stated))
    return f'"{key}": [{rows}\n]'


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
        children_peak=sizes.get("children_peak"),
        unmeasured=tuple(name for name in measured if case.figures and name not in case.figures),
        at_least=case.lower_bounds,
        noise=_texts(case.noise),
        growth=_texts(case.growth),
        holders=case.holders,
        rank=case.rank,
        sweep=None if case.sweep == _sweep_in(case.nodeid) else case.sweep,
        params=case.params,
        sites=_texts({_place_text(site): site.bytes for site in case.sites}),
        child_sites=_texts({_place_text(site): site.bytes for site in case.child_sites}),
        callers={
            _place_text(site): tuple(map(_place_text, site.callers))
            for site in (*case.sites, *case.child_sites)
            if site.callers
        },
    )


def _place_text(place: Site | Place) -> str:
    return f"{place.file}{_BEFORE_CODE}{place.code}"


def _place(text: str) -> Place:
    file, _, code = text.partition(_BEFORE_CODE)
    return Place(file, 0, code)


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
    if not isinstance(data, dict) or not {BASELINE_KEY, "measured"} & data.keys():
        return as_run(data)
    version = data.get(BASELINE_KEY)
    if type(version) is int and version > _VERSION:
        raise ValueError("it is a baseline of a newer release than this one: upgrade pytest-hostmem")
    _check_lines(data)
    if version != _VERSION:
        raise ValueError(f'the baseline is damaged: it must have "{BASELINE_KEY}": {_VERSION}')
    try:
        document = decode(_Document, data)
    except Malformed as error:
        raise ValueError(f"the baseline is damaged: {error}") from None
    cases = tuple(_case(line, document.measured) for line in document.tests)
    churn = _sizes(document.churn)
    costs = None if document.costs is None else tuple(_case(line, ()) for line in document.costs)
    return SavedSuite(cases, churn, document.machine, document.libraries, document.finished, True, costs)


def _check_lines(data: dict[str, Any]) -> None:
    """Rejects unknown keys. People edit this file, and a figure under a mistyped key would judge nothing."""

    def check(keys: object, known: Sequence[str], nodeid: str | None = None) -> None:
        for key in keys if isinstance(keys, dict | list) else ():
            if isinstance(key, str) and key not in known:
                raise _Mistyped(f"unknown key {key!r}", suggest(key, list(known), "Keys"), key, nodeid)

    check(data, [BASELINE_KEY, *(each.name for each in fields(_Document))])
    check(data.get("measured"), _FIGURES)
    names = [each.name for each in fields(_Line)]
    for lines in (data.get("costs"), data.get("tests")):
        for line in (each for each in lines if isinstance(each, dict)) if isinstance(lines, list) else ():
            nodeid = str(line.get("id", ""))
            check(line, names, nodeid)
            check(line.get("growth"), _MEMORIES, nodeid)
            for key in ("unmeasured", "at_least", "noise"):
                check(line.get(key), _FIGURES, nodeid)
            for key in _FIGURES:
                if not isinstance(line.get(key, ""), str):
                    raise _Mistyped(f"{key} is no size", ' Write one in quotes, like "512 MiB".', key, nodeid)


def _case(line: _Line, measured: tuple[str, ...]) -> SavedCase:
    try:
        figures = _sizes({name: getattr(line, name) for name in _FIGURES})
        noise, growth = _sizes(line.noise), _sizes(line.growth)
        sites, child_sites = (_sites(each, line.callers) for each in (line.sites, line.child_sites))
    except ValueError as error:
        raise ValueError(f"in the line of {line.id}: {error}") from None
    zeros = {name: 0 for name in measured if figures and name not in line.unmeasured}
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
        sites=sites,
        child_sites=child_sites,
    )


def _sites(texts: Mapping[str, str], callers: Mapping[str, tuple[str, ...]]) -> tuple[Site, ...]:
    places = (
        (_place(text), size, tuple(map(_place, callers.get(text, ()))))
        for text, size in _sizes(texts).items()
    )
    return tuple(Site("compute", size, at.file, code=at.code, callers=above) for at, size, above in places)
