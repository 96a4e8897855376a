"""From a whole stack to one site: the user's line that explains it best, and its category."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .._model.place import CATEGORIES, Place, Site
from .._model.stack import Origin, Stack
from .bytecode import line_of
from .lateness import true_stack
from .ownership import Owner, Ownership, package_of
from .rules import INPUT_FRAMES, READBACK_FRAMES, Rules
from .steps import Step, StepReader

# A tracer's frame: the function's name, its file and the line.
Line = tuple[str, str, int]

_MOST_CALLERS = 3
_MOST_SITES = 12


class Attribution(NamedTuple):
    site: Site  # with no bytes yet
    category: str  # the built-in category, also inside a region with a name of the user's own
    innermost: Step | None = None
    importing: bool = False  # a library was being imported


_UNPLACED = Attribution(Site("unattributed", 0), "unattributed")


class _Frame(NamedTuple):
    name: str
    filename: str
    step: Step | None  # for the frames that the user wrote

    @property
    def plain_name(self) -> str:
        return self.name.rpartition(".")[2]


class Attributor:
    """Lives for one test, whose parameters help to see through aliases."""

    def __init__(
        self,
        ownership: Ownership,
        rules: Rules,
        parameters: Mapping[str, object],
        readbacks: Iterable[Stack] = (),
    ) -> None:
        self._ownership = ownership
        self._rules = rules
        self._reader = StepReader(rules, parameters)
        self._readbacks = {self.user_frames(stack)[:1] for stack in readbacks}
        self._known: dict[Origin | tuple[Line, ...], Attribution] = {}

    def user_frames(self, stack: Stack) -> Stack:
        return tuple(frame for frame in stack if self._ownership.is_users(frame[0].co_filename))

    def user_lines(self, stack: Stack) -> tuple[tuple[str, int], ...]:
        return tuple((code.co_filename, line_of(code, offset)) for code, offset in self.user_frames(stack))

    def user_lines_of(self, lines: Sequence[Line]) -> tuple[tuple[str, int], ...]:
        return tuple((filename, line) for _, filename, line in lines if self._ownership.is_users(filename))

    def locate(self, stack: Stack) -> Place | None:
        """The innermost line of the user's."""
        frames = self.user_frames(stack)
        return self.place(self._reader.at_instruction(*frames[0])) if frames else None

    def place(self, step: Step) -> Place:
        return Place(self._ownership.display(step.filename), step.line, step.code)

    def of_origin(self, origin: Origin) -> Attribution:
        if origin not in self._known:
            stack = true_stack(origin, self._is_written)
            frames = [
                _Frame(
                    code.co_qualname,
                    code.co_filename,
                    self._reader.at_instruction(code, offset) if self._is_written(code.co_filename) else None,
                )
                for code, offset in reversed(stack)
            ]
            copied_back = self.user_frames(stack)[:1] in self._readbacks
            self._known[origin] = self._attribute(frames, origin.regions, copied_back)
        return self._known[origin]

    def of_lines(self, lines: tuple[Line, ...]) -> Attribution:
        """`lines` has the innermost frame first."""
        if lines not in self._known:
            frames, beneath = [], None
            for name, filename, line in lines:
                step = self._reader.at_line(filename, line, beneath) if self._is_written(filename) else None
                frames.append(_Frame(name, filename, step))
                beneath = name
            self._known[lines] = self._attribute(frames[::-1], (), copied_back=False)
        return self._known[lines]

    def _is_written(self, filename: str) -> bool:
        return self._ownership.of(filename) in (Owner.USER, Owner.GENERATED)

    def _attribute(self, frames: list[_Frame], regions: tuple[str, ...], copied_back: bool) -> Attribution:
        """`frames` has the outermost first."""
        written = [index for index, frame in enumerate(frames) if frame.step]
        in_files = [index for index in written if self._ownership.is_users(frames[index].filename)]
        beneath = frames[written[-1] + 1 :] if written else frames
        importing = any(frame.name == "_find_and_load" for frame in beneath)
        if not written:
            return _UNPLACED._replace(importing=importing)
        frames = frames[: written[-1] + 1] if importing else frames
        steps = [self._step_with_callees(frames, index) for index in written]
        if copied_back:
            steps[-1] = steps[-1]._replace(category="readback")
        category, decisive = ("compute", len(steps) - 1) if importing else _decide(steps)
        category = _within_regions(category, regions)

        # Code compiled from a string has no file to point to.
        shown = [
            step for index, step in zip(written, steps[: decisive + 1], strict=False) if index in in_files
        ]
        *callers, here = [self.place(step) for step in shown or steps[: decisive + 1]]
        innermost = steps[written.index(in_files[-1])] if in_files else steps[-1]
        region = regions[-1] if regions else None
        site = Site(
            category=region if region and region not in CATEGORIES else category,
            bytes=0,
            file=here.file,
            line=here.line,
            code=here.code,
            function="import" if importing else _library_function(steps[-1], beneath),
            region=region,
            callers=tuple(callers[::-1][:_MOST_CALLERS]),
        )
        return Attribution(site, category, innermost, importing)

    def _step_with_callees(self, frames: list[_Frame], index: int) -> Step:
        """The names of the functions that really ran see through any alias."""
        step = frames[index].step
        assert step is not None
        category = step.category
        for depth, frame in enumerate(frames[index + 1 :]):
            if self._ownership.of(frame.filename) is Owner.RUNNER or frame.plain_name.startswith("test"):
                break
            package = package_of(frame.filename)
            named = (
                "input" if (package, frame.plain_name) in INPUT_FRAMES else self._rules.category(frame.name)
            )
            if named == "readback" or (package, frame.plain_name) in READBACK_FRAMES:
                category = self._rules.configured(frame.name) or "readback"
            elif category is None:
                # A library's inner `check_*` or `copy` says nothing about what the user asked for.
                category = named if depth == 0 else self._rules.configured(frame.name)
            if frame.step:
                break
        return step._replace(category=category)


def _decide(steps: list[Step]) -> tuple[str, int]:
    """The category, and which step gave it."""
    categories = [step.category for step in steps]
    for enclosing in ("readback", "comparison"):
        if enclosing in categories:
            return enclosing, categories.index(enclosing)
    for named in ("copy", "input"):
        if named in categories:
            return named, len(steps) - 1 - categories[::-1].index(named)
    for index, step in enumerate(steps):
        if step.is_predicate or (step.in_assert and step is steps[-1]):
            return "comparison", index
    return "compute", len(steps) - 1


def _within_regions(category: str, regions: tuple[str, ...]) -> str:
    stated = [region for region in regions if region in CATEGORIES]
    if "readback" in stated or (category == "readback" and "comparison" in stated):
        return "readback"
    return "comparison" if "comparison" in stated else stated[-1] if stated else category


def _library_function(step: Step, beneath: list[_Frame]) -> str | None:
    package = package_of(beneath[0].filename) if beneath else None
    if package is None:
        return step.callee.removeprefix("builtins.") if step.callee and "." in step.callee else None
    if step.callee and step.callee.startswith(f"{package}."):
        return step.callee
    return f"{package}.{beneath[0].plain_name}"


def merge_sites(shares: Iterable[tuple[Site, int]], total: int) -> tuple[Site, ...]:
    """One site for each expression, the largest first, summing to `total`."""
    merged: dict[tuple[object, ...], Site] = {}
    for site, size in sorted(shares, key=lambda share: -share[1]):
        if size > 0 and site.file is not None:
            key = (site.category, site.file, site.line, site.code)
            first = merged.get(key, site)
            merged[key] = dataclasses.replace(first, bytes=first.bytes + size)
    sites = sorted(merged.values(), key=lambda site: -site.bytes)
    sites = sites[:_MOST_SITES] + _by_category(sites[_MOST_SITES:])
    placed = sum(site.bytes for site in sites)
    if placed > total:
        sites = [dataclasses.replace(site, bytes=site.bytes * total // placed) for site in sites]
    sites.append(Site("unattributed", total - sum(site.bytes for site in sites)))
    return tuple(sorted((site for site in sites if site.bytes), key=lambda site: -site.bytes))


def _by_category(sites: list[Site]) -> list[Site]:
    """The long tail keeps its categories, without the places."""
    totals: dict[str, int] = {}
    for site in sites:
        totals[site.category] = totals.get(site.category, 0) + site.bytes
    return [Site(category, size, code="(smaller sites)") for category, size in totals.items()]
