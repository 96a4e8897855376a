"""From a whole stack to one site: the user's line that explains it best, and its category."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .._host.ownership import Owner, Ownership, package_of
from .._model.place import CATEGORIES, Place, Site
from .._model.stack import IMPORT_FUNCTION, Frame, Frames, Stack, python_identity
from .beneath import telling_frames
from .bytecode import with_its_file
from .rules import INPUT_FRAMES, READBACK_FRAMES, Rules
from .steps import Step, StepReader

_MOST_KNOWN = 2048
_INTERRUPTS = "Loops._on_due"  # our own code in the middle of a test, in which a poll can land
_WRITTEN = (Owner.USER, Owner.GENERATED)  # code that the user wrote, in a file or in a string


class Attribution(NamedTuple):
    site: Site  # with no bytes yet
    category: str  # the built-in category, also inside a region with a name of the user's own
    innermost: Step | None = None
    frames: tuple[str, ...] = ()  # the library's functions beneath it


_UNPLACED = Attribution(Site("unattributed", 0), "unattributed")


class _Frame(NamedTuple):
    name: str
    filename: str
    step: Step | None  # for the frames that the user wrote


class _Callee(NamedTuple):
    """What a function's name says about its category."""

    named: str | None  # the category that the name gives
    configured: str | None  # the same, from the user's own globs alone
    is_readback: bool
    is_a_test: bool
    only_checks: bool


def _callee(rules: Rules, name: str, filename: str) -> _Callee:
    key = package_of(filename), name.rpartition(".")[2]
    named = "input" if key in INPUT_FRAMES else rules.category(name)
    is_readback = named == "readback" or key in READBACK_FRAMES
    return _Callee(
        named, rules.configured(name), is_readback, key[1].startswith("test"), rules.only_checks(name)
    )


class Attributor:
    def __init__(self, ownership: Ownership, rules: Rules) -> None:
        self.ownership = ownership
        self._callee = functools.lru_cache(_MOST_KNOWN)(functools.partial(_callee, rules))
        self._reader = StepReader(rules)
        self._readbacks: set[Frame | None] = set()
        # By `python_identity`, so each entry keeps its stack alive.
        self._known: dict[int, tuple[Stack, Attribution]] = {}
        self._known_in_case: dict[int, tuple[Stack, Attribution]] = {}
        self._imports: dict[int, tuple[Stack, bool]] = {}

    def begin_case(self, parameters: Mapping[str, object]) -> None:
        """Starts a case. Call it again with no parameters afterwards, so that they are not kept alive."""
        self._reader.begin_case(parameters)
        self._readbacks, self._known_in_case, self._imports = set(), {}, {}
        if len(self._known) > _MOST_KNOWN:
            self._known.clear()

    def add_readbacks(self, stacks: Iterable[Frames]) -> None:
        """Marks the lines at which the driver really copied from the device, whatever the call is named."""
        if readbacks := set(map(self.user_frame, stacks)) - {None}:
            self._readbacks, self._known_in_case = readbacks, {}

    def user_frame(self, frames: Frames) -> Frame | None:
        """The innermost of the user's frames."""
        return next((frame for frame in frames if self.ownership.is_users(frame.file)), None)

    def locate(self, frames: Frames) -> Place | None:
        frame = self.user_frame(tuple(map(with_its_file, frames)))
        return self.place(self._reader.read(frame)) if frame else None

    def place(self, step: Step) -> Place:
        return Place(self.ownership.display(step.filename), step.line, step.code)

    def is_import(self, stack: Stack) -> bool:
        """Whether a module was being loaded, and none of the user's lines in it was running."""
        known = self._imports.get(key := python_identity(stack))
        if known is None:
            known = self._imports[key] = stack, self._is_import(stack)
        return known[1]

    def _is_import(self, stack: Stack) -> bool:
        for frames in (stack.frames, stack.running):
            for frame in frames:
                if frame.function == IMPORT_FUNCTION:
                    return True
                if self.ownership.is_users(frame.file):
                    return False
        return False

    def of(self, stack: Stack) -> Attribution:
        """The stack's site. A stack without a line of the user's goes to the line that the test was running."""
        key = python_identity(stack)
        known = self._known_in_case.get(key) or (None if self._readbacks else self._known.get(key))
        if known is None:
            self._reader.depends_on_case = False
            known = stack, self._of_new(stack._replace(frames=tuple(map(with_its_file, stack.frames))))
            is_general = not (self._reader.depends_on_case or self._readbacks)
            (self._known if is_general else self._known_in_case)[key] = known
        return known[1]

    def _of_new(self, stack: Stack) -> Attribution:
        if not stack.running or self.user_frame(stack.frames):
            return self._attribute(stack.frames, stack.regions, is_approximate=False)
        found = self._attribute(stack.running, stack.regions, is_approximate=True)
        # A worker thread's own frames say more than those in which the test waited.
        own = tuple(
            frame for frame in stack.frames if package_of(frame.file) not in ("threading", "concurrent")
        )
        names = tuple(frame.function for frame in telling_frames(own, self.ownership))
        return found._replace(frames=names) if stack.frames else found

    def _attribute(self, stack: Frames, regions: tuple[str, ...], *, is_approximate: bool) -> Attribution:
        frames = self._with_steps(stack)
        written = [index for index, frame in enumerate(frames) if frame.step]
        if not written:
            return _UNPLACED
        in_files = [index for index in written if self.ownership.is_users(frames[index].filename)]
        beneath = stack[: len(stack) - 1 - written[-1]]
        steps = [self._step_with_callees(frames, index) for index in written]
        if self._readbacks and self.user_frame(stack) in self._readbacks:
            steps[-1] = steps[-1]._replace(category="readback")
        self._see_through_checks(steps, [frames[index] for index in written])
        category, decisive = _decide(steps)
        category = _within_regions(category, regions)

        # Code compiled from a string has no file to point to.
        shown = [
            step for index, step in zip(written, steps[: decisive + 1], strict=False) if index in in_files
        ]
        *callers, here = map(self.place, shown or steps[: decisive + 1])
        region = regions[-1] if regions else None
        telling = telling_frames(beneath, self.ownership)
        if is_approximate and any(frame.function == _INTERRUPTS for frame in beneath):
            telling = beneath = ()
        site = Site(
            category=region if region and region not in CATEGORIES else category,
            bytes=0,
            file=here.file,
            line=here.line,
            code=here.code,
            function=_library_function(steps[-1], telling or beneath[::-1]),
            region=region,
            callers=tuple(dict.fromkeys(callers))[::-1],  # a recursion's lines are there once
            approximate=is_approximate,
        )
        innermost = steps[written.index(in_files[-1])] if in_files else steps[-1]
        names = [frame.function for frame in telling]
        if in_files and (deepest := self.place(innermost)) != here:  # a helper's name has decided the site
            names.insert(0, f"{frames[in_files[-1]].name} at {deepest}")
        return Attribution(site, category, innermost, tuple(names))

    def _see_through_checks(self, steps: list[Step], frames: list[_Frame]) -> None:
        """Stops a helper such as `check_*` from turning the copies and inputs that it makes into comparisons."""
        named = max((n for n, step in enumerate(steps) if step.category in ("copy", "input")), default=0)
        for index, helper in enumerate(frames[1 : named + 1]):
            if (
                steps[index].category == "comparison"
                and self._callee(helper.name, helper.filename).only_checks
            ):
                steps[index] = steps[index]._replace(category=None)

    def _with_steps(self, stack: Frames) -> list[_Frame]:
        """The frames, the outermost first, with a step for each that the user wrote."""
        frames, beneath = [], None
        for frame in stack:
            is_written = self.ownership.of(frame.file) in _WRITTEN
            frames.append(
                _Frame(frame.function, frame.file, self._reader.read(frame, beneath) if is_written else None)
            )
            beneath = frame
        return frames[::-1]

    def _step_with_callees(self, frames: list[_Frame], index: int) -> Step:
        """The step with a category from the functions that really ran, whose names no alias can hide."""
        step = frames[index].step
        assert step is not None
        category = step.category
        for depth, frame in enumerate(frames[index + 1 :]):
            callee = self._callee(frame.name, frame.filename)
            if callee.is_a_test or self.ownership.of(frame.filename) is Owner.RUNNER:
                break
            if callee.is_readback:
                category = callee.configured or "readback"
            elif category is None:
                # A library's inner `check_*` or `copy` says nothing about what the user asked for.
                category = callee.named if depth == 0 else callee.configured
            if frame.step:
                break
        return step._replace(category=category)


def _decide(steps: list[Step]) -> tuple[str, int]:
    """The stack's category, and the index of the step that gave it."""
    categories = [step.category for step in steps]
    for enclosing in ("readback", "comparison"):
        if enclosing in categories:
            return enclosing, categories.index(enclosing)
    for named in ("copy", "input"):
        if named in categories:
            return named, len(steps) - 1 - categories[::-1].index(named)
    for index, step in enumerate(steps):
        if (step.is_predicate and steps[-1].in_verdict) or (step.in_assert and step is steps[-1]):
            return "comparison", index
    return "compute", len(steps) - 1


def _within_regions(category: str, regions: tuple[str, ...]) -> str:
    stated = [region for region in regions if region in CATEGORIES]
    if "readback" in stated or (category == "readback" and "comparison" in stated):
        return "readback"
    return "comparison" if "comparison" in stated else stated[-1] if stated else category


def _library_function(step: Step, beneath: Frames) -> str | None:
    """The name of the library function that the step called. `beneath` has the outermost frame first."""
    package = package_of(beneath[0].file) if beneath else None
    if package is None:
        return step.callee.removeprefix("builtins.") if step.callee and "." in step.callee else None
    if step.callee and step.callee.startswith(f"{package}."):
        return step.callee
    frame = beneath[0] if "<locals>" not in beneath[0].function else _behind_a_wrapper(step, beneath)
    return f"{package_of(frame.file)}.{frame.function.rpartition('<locals>.')[2]}" if frame else package


def _behind_a_wrapper(step: Step, beneath: Frames) -> Frame | None:
    """A frame to name in place of a closure: the function that the line names, or else the innermost public one."""
    names = {frame: frame.function.rpartition(".")[2] for frame in beneath if package_of(frame.file)}
    named = (frame for frame, name in names.items() if f"{name}(" in (step.code or ""))
    public = (frame for frame in reversed(names) if "<" not in frame.function and names[frame][0] != "_")
    return next(named, None) or next(public, None)
