"""The user's line that put a value into its holder. Where several lines could have, none is named."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from .._host.ownership import Ownership
from .._model.place import Place
from .._model.records import Holder
from .._model.stack import Frames
from .actions import Action, actions_at, lines_matching
from .source import read_text, source_of

_MOST_PARSED = 24  # a name that more files mention will not lead to one line
_MOST_REMEMBERED = 1024
_TEST = re.compile(r"test(_|[A-Z]|$)")

# The calls that register something, by the holder's mechanism or by the last word of its note.
_REGISTERING = {
    "thread": r"start|submit",
    "task": r"create_task|ensure_future",
    "figure": r"figure|subplots|subplot_mosaic",
    "hook": r"register_\w*hook",
    "patch": r"start",
    "atexit": r"atexit\.register",
    "signal": r"signal",
    "logging": r"addHandler",
    "weakref.finalize": r"finalize",
}

# A statement that uses one of these has not stored a value that holds in this way.
_RULED_OUT_BY = {
    "view": frozenset({"copy", "clone", "take", "tolist", "tobytes", "item"}),
    "graph": frozenset({"detach", "item", "float"}),
    "traceback": frozenset({"str", "repr", "with_traceback"}),
}


class StoreFinder:
    def __init__(self, ownership: Ownership, user_files: Callable[[], Iterable[str]]) -> None:
        self._ownership = ownership
        self._user_files = user_files
        self._known: dict[tuple[object, ...], Place | None] = {}

    def find(self, holder: Holder, frames: Frames, sweep: str) -> Place | None:
        """`frames` allocated the value, if that is known. `sweep` is the test's id without its parameters."""
        frames = tuple(frame for frame in frames if self._ownership.is_users(frame.file))
        wanted = tuple(_wanted(holder))
        cures = _RULED_OUT_BY.get(holder.mechanism or "", frozenset())
        key = wanted, cures, frames, sweep
        if key not in self._known:
            if len(self._known) > _MOST_REMEMBERED:
                self._known.clear()
            self._known[key] = self._find(wanted, cures, frames, sweep)
        return self._known[key]

    def _find(
        self, wanted: Iterable[tuple[str, str]], cures: frozenset[str], frames: Frames, sweep: str
    ) -> Place | None:
        test_file, _, test = sweep.partition("::")
        files = tuple(self._user_files())
        near = {frame.file for frame in frames} | {
            f for f in files if self._ownership.display(f) == test_file
        }
        case = _Case(frames, near, test.rpartition("::")[2])
        for verb, pattern in wanted:
            actions = [action for file in near for action in _doing(verb, pattern, file)]
            # Nothing in another file can be likelier than what is known to have run.
            if not any(case.has_run(action) and not action.mentions & cures for action in actions):
                others = (file for file in _mentioning(pattern, files) if file not in near)
                actions += [each for file in others for each in _doing(verb, pattern, file) if each.function]
            if actions:
                return self._place(
                    case.likeliest([each for each in actions if not each.mentions & cures] or actions)
                )
        return None

    def _place(self, action: Action | None) -> Place | None:
        source = source_of(action.file) if action else None
        if action is None or source is None:
            return None
        return Place(self._ownership.display(action.file), action.line, source.line_text(action.line))


def _wanted(holder: Holder) -> Iterator[tuple[str, str]]:
    """What the statement does, and a pattern for the name. The best evidence comes first."""
    mechanism = holder.mechanism or ""
    names = re.findall(r"\w+", re.sub(r"\[[^]]*\]|\(.*\)|` in \w+|\.__traceback__", "", holder.group))
    registry = (holder.note or "").rpartition(" ")[2] if mechanism.endswith("callback") else mechanism
    variable = re.search(r"`(\w+)`", holder.note or "")  # a closure's, or an argument with a default
    if registry in _REGISTERING:
        yield "calls", _REGISTERING[registry]
    elif mechanism in ("cache", "method_cache"):
        yield "calls", names[-1]
    elif mechanism == "mock":
        yield "calls", rf"{names[-1]}(\.(?!reset_mock|assert_)\w+)*"
    elif mechanism == "lasting_exception":
        yield "raises", r"\w+" if "(its parameters)" in holder.group else names[-1]
    elif variable and holder.group.endswith((".cell_contents", "]")) and "__" in holder.group:
        yield "adds", f"_?{variable[1]}"
    elif mechanism == "raises":
        yield "defines", names[-1]
    elif names and (holder.owner == "user" or mechanism in ("library_object", "pytest_node")):
        if not holder.group.startswith("the thread"):
            yield from (("adds", name) for name in names[:0:-1])
        else:
            yield "adds", names[-1]
        if len(holder.steps) == 1:  # no container: the attribute itself is what stays
            yield from (("binds", name) for name in names[:0:-1])
    elif registry == "gc.callbacks":
        yield "adds", "callbacks"


class _Case:
    """What is known to have run in one test."""

    def __init__(self, frames: Frames, near: set[str], test: str) -> None:
        self._frames = frames
        self._near = near
        self._test = test

    def _has_frame(self, action: Action, span: range) -> bool:
        return any(frame.file == action.file and frame.line in span for frame in self._frames)

    def has_run(self, action: Action) -> bool:
        is_tests = action.file in self._near and action.function == self._test
        return is_tests or self._has_frame(action, action.function_span)

    def _that_ran(self) -> Iterator[Action]:
        for file in self._near:
            lines = [frame.line for frame in self._frames if frame.file == file]
            lines += lines_matching(file, rf"def {re.escape(self._test)}\b") if self._test else []
            yield from filter(self.has_run, actions_at(file, lines, whole_functions=True))

    def likeliest(self, actions: list[Action]) -> Action | None:
        if self._test or self._frames:
            actions = [each for each in actions if self.has_run(each) or not _TEST.match(each.function or "")]
        # Another file's global of the same name is another container.
        actions = [
            each
            for each in actions
            if each.file in self._near or not _doing("defines", re.escape(each.name), each.file)
        ] or actions
        ran = list(self._that_ran()) if len(actions) > 1 else []
        called = {each.name.rpartition(".")[2] for each in ran if each.verb == "calls"}
        made = {each.name for each in ran if each.verb == "assigns" and self._has_frame(each, each.span)}
        evidence: tuple[Callable[[Action], bool], ...] = (
            lambda action: self._has_frame(action, action.span),
            lambda action: self.has_run(action) and bool(action.mentions & made),
            self.has_run,
            lambda action: action.function in called,
            lambda action: action.file in self._near,
        )
        for speaks_for in evidence:
            actions = [action for action in actions if speaks_for(action)] or actions
        return actions[0] if len({(action.file, action.span) for action in actions}) == 1 else None


@functools.lru_cache(maxsize=64)
def _mentioning(pattern: str, files: tuple[str, ...]) -> tuple[str, ...]:
    """None where there are too many."""
    search = re.compile(rf"(?:{pattern})\b").search
    found = tuple(
        itertools.islice((file for file in files if search(read_text(file) or "")), _MOST_PARSED + 1)
    )
    return found if len(found) <= _MOST_PARSED else ()


@functools.lru_cache(maxsize=256)
def _doing(verb: str, pattern: str, file: str) -> tuple[Action, ...]:
    actions = actions_at(file, lines_matching(file, rf"(?:{pattern})\b"))
    return tuple(
        each for each in actions if each.verb == verb and re.fullmatch(rf"(.*\.)?({pattern})", each.name)
    )
