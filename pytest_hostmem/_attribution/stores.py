"""The user's line that put a value into its holder. Where several lines could have, none is named."""

from __future__ import annotations

import ast
import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from .._host.ownership import Ownership, package_of
from .._model.place import Place
from .._model.records import Holder
from .._model.stack import Frames
from .actions import Action, actions_at, lines_matching
from .source import read_text, source_of

_MOST_PARSED = 24  # a name that more files mention will not lead to one line
_MOST_REMEMBERED = 1024
_UNDOING = re.compile(r"(^|\.)(remove|unregister|discard|pop|del|clear|close|cancel|reset|flush|stop)[^.]*$")
_ON_A_CACHE = frozenset({"cache_clear", "cache_info"})  # they name the function, and do not call it
_TEST = re.compile(r"test(_|[A-Z]|$)")

# The calls that register something, by the holder's mechanism or by the last word of its note.
_REGISTERING = {
    "thread": r"start|submit",
    "task": r"create_task|ensure_future",
    "figure": r"figure|subplots|subplot_mosaic",
    "hook": r"register_\w*hook",
    "patch": r"start",
    "context": r"set",
    "finalizer": r"addfinalizer",
    "timer": r"call_later|call_at",
    "tee": r"tee",
    "log_record": r"debug|info|warning|error|exception|critical|log",
    "loggers": r"getLogger|getChild",
    "grad_cycle": r"backward",
    "graph_cycle": r"saved_tensors_hooks|register_\w*hook",
    "add_done_callback": r"add_done_callback",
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


class _Question(NamedTuple):
    """Holds none of the user's objects, and is the same for most cases of a sweep."""

    wanted: tuple[tuple[str, str], ...]
    cures: frozenset[str]
    names: frozenset[str]  # on the way to the container
    is_users: bool  # the container
    is_global: bool  # of a module
    frames: Frames  # the user's, among those that allocated the value
    is_made_by_a_library: bool  # by one that may also have kept it
    sweep: str


class StoreFinder:
    def __init__(self, ownership: Ownership, user_files: Callable[[], Iterable[str]]) -> None:
        self._ownership = ownership
        self._user_files = user_files
        self._known: dict[_Question, Place | None] = {}

    def find(self, holder: Holder, frames: Frames, sweep: str) -> Place | None:
        """`frames` allocated the value, if that is known. `sweep` is the test's id without its parameters."""
        users = tuple(frame for frame in frames if self._ownership.is_users(frame.file))
        beneath = frames[: frames.index(users[0])] if users else ()
        question = _Question(
            tuple(_wanted(holder)),
            _RULED_OUT_BY.get(holder.mechanism or "", frozenset()),
            frozenset(_names_in(holder.group)),
            holder.owner == "user",
            holder.group.partition("[")[0].rpartition(".")[0] in sys.modules,
            users,
            any(package_of(frame.file) != "numpy" for frame in beneath),
            sweep,
        )
        if question not in self._known:
            if len(self._known) > _MOST_REMEMBERED:
                self._known.clear()
            self._known[question] = self._place(self._find(question))
        return self._known[question]

    def _find(self, question: _Question) -> Action | None:
        test_file, _, test = question.sweep.partition("::")
        files, cures = tuple(self._user_files()), question.cures
        near = {frame.file for frame in question.frames}
        near |= {file for file in files if self._ownership.display(file) == test_file}
        case = _Case(question.frames, near, test.rpartition("::")[2])
        for verb, pattern in question.wanted:
            actions = [action for file in near for action in _doing(verb, pattern, file)]
            # Nothing in another file can be likelier than what is known to have run.
            if not any(case.has_run(action) and not action.mentions & cures for action in actions):
                others = (file for file in _mentioning(pattern, files) if file not in near)
                found = (each for file in others for each in _doing(verb, pattern, file) if each.function)
                actions += [each for each in found if question.is_global or not _is_on_its_files_global(each)]
            if actions := [
                action
                for action in actions
                if case.may_have_run(action) and not action.mentions & _ON_A_CACHE
            ]:
                return case.likeliest([each for each in actions if not each.mentions & cures] or actions)
        call = case.handing_over(question.names, is_made_by_a_library=question.is_made_by_a_library)
        if call and call.verb == "calls" and question.is_users:
            return _adding_in(call.name.rpartition(".")[2], near, files) or call
        return call

    def _place(self, action: Action | None) -> Place | None:
        source = source_of(action.file) if action else None
        if action is None or source is None:
            return None
        return Place(self._ownership.display(action.file), action.line, source.line_text(action.line))


def _names_in(path: str) -> list[str]:
    return re.findall(r"\w+", re.sub(r"\[[^]]*\]|\(.*\)|` in \w+|\.__traceback__", "", path))


def _wanted(holder: Holder) -> Iterator[tuple[str, str]]:
    """What the statement does, and a pattern for the name. The best evidence comes first."""
    mechanism, names = holder.mechanism or "", _names_in(holder.group)
    registry = (holder.note or "").rpartition(" ")[2] if mechanism.endswith("callback") else mechanism
    variable = re.search(r"`(\w+)`", holder.note or "")  # a closure's, or an argument with a default
    if registry in _REGISTERING:
        yield "calls", _REGISTERING[registry]
    elif mechanism in ("cache", "method_cache"):
        yield from ((verb, names[-1]) for verb in ("calls", "reads"))  # it may be a property
    elif mechanism == "mock":
        yield "calls", rf"{names[-1]}(\.(?!reset_mock|assert_)\w+)*"
    elif mechanism == "lasting_exception":
        yield "raises", r"\w+" if "(its parameters)" in holder.group else names[-1]
    elif mechanism == "linked":
        if variable and "__closure__" not in holder.path:
            yield "binds", variable[1]
        yield from ((verb, name) for name in names[:0:-1] for verb in ("adds", "binds", "assigns"))
    elif variable and holder.group.endswith((".cell_contents", "]")) and "__" in holder.group:
        yield "adds", f"_?{variable[1]}"
    elif mechanism == "module":
        yield "adds", "modules"
    elif mechanism == "array_cycle":
        yield from (("adds", name) for name in (names[-1], "i?loc|i?at"))
    elif mechanism in ("instance", "pytest_node") and len(holder.steps) == 1:  # a new object in each case
        yield "binds", names[-1]
    elif mechanism == "raises":
        yield "defines", names[-1]
    elif names and (holder.owner == "user" or mechanism in ("library_object", "pytest_node")):
        if not holder.group.startswith("the thread"):
            # What comes before an entry's attribute is an outer container, which did not grow.
            outer = len(_names_in(holder.group[: holder.group.rfind("].") + 1]))
            yield from (("adds", name) for name in reversed(names[max(outer, 1) :]))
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

    def may_have_run(self, action: Action) -> bool:
        return self.has_run(action) or not (
            (self._test or self._frames) and _TEST.match(action.function or "")
        )

    @functools.cached_property
    def _ran(self) -> list[Action]:
        ran: list[Action] = []
        for file in self._near:
            lines = [frame.line for frame in self._frames if frame.file == file]
            lines += lines_matching(file, rf"def {re.escape(self._test)}\b") if self._test else []
            ran += filter(self.has_run, actions_at(file, lines, whole_functions=True))
        return ran

    def _made_it(self, action: Action) -> bool:
        return self._has_frame(action, action.span)

    @functools.cached_property
    def _made(self) -> set[str]:
        """The locals that the allocating statements assign."""
        return {each.name for each in self._ran if each.verb == "assigns" and self._made_it(each)}

    @functools.cached_property
    def _derived(self) -> set[str]:
        """Those, and the ones that are made from them."""
        names = set(self._made)
        for action in self._ran:
            if action.verb == "assigns" and action.mentions & names:
                names.add(action.name)
        return names

    def likeliest(self, actions: list[Action]) -> Action | None:
        def is_the_same_container(action: Action) -> bool:
            """Another file's global of the same name is not."""
            return action.file in self._near or not _is_on_its_files_global(action)

        def is_in_a_called_function(action: Action) -> bool:
            return any(
                each.verb == "calls" and each.name.rpartition(".")[2] == action.function for each in self._ran
            )

        return _only(
            actions,
            is_the_same_container,
            self._made_it,
            lambda action: self.has_run(action) and bool(action.mentions & self._made),
            lambda action: self.has_run(action) and bool(action.mentions & self._derived),
            self.has_run,
            is_in_a_called_function,
            lambda action: action.file in self._near,
        )

    def handing_over(self, names: frozenset[str], *, is_made_by_a_library: bool) -> Action | None:
        """No line names the container. The value went there by an alias, or in a call."""
        assigning = {(each.file, each.span) for each in self._ran if each.verb in ("assigns", "binds")}
        adding = {(each.file, each.span) for each in self._ran if each.verb == "adds"}
        entered = {frame.function.rpartition(".")[2] for frame in self._frames}
        entered |= {
            frame.function.split(".")[-2] for frame in self._frames if frame.function.endswith(".__init__")
        }

        def passes_it_on(action: Action) -> bool:
            if action.verb not in ("adds", "calls") or _UNDOING.search(action.name):
                return False
            if not self._made_it(action):
                return bool(action.mentions & self._derived)
            # The user's function, whose own lines are among these.
            if action.name.rpartition(".")[2] in entered:
                return False
            stays_here = (action.file, action.span) in assigning or action.statement is ast.Return
            return not stays_here or is_made_by_a_library or bool(action.mentions & names)

        return _only(
            list(filter(passes_it_on, self._ran)),
            lambda action: bool(action.mentions & names),
            lambda action: (action.file, action.span) in adding,
            lambda action: action.statement is not ast.Assert,
            lambda action: self._made_it(action) and bool(action.mentions & names),
        )


def _is_on_its_files_global(action: Action) -> bool:
    is_variable = action.verb == "adds" and not action.is_attribute
    return is_variable and bool(_doing("defines", re.escape(action.name), action.file))


def _adding_in(function: str, near: set[str], files: tuple[str, ...]) -> Action | None:
    """The one statement that adds to anything, in the user's one function of that name."""
    pattern = rf"def {re.escape(function)}"
    for group in (near, _mentioning(pattern, files)):
        if lines := [(file, line) for file in group for line in lines_matching(file, rf"{pattern}\b")]:
            actions = actions_at(lines[0][0], [lines[0][1]], whole_functions=True) if len(lines) == 1 else []
            return _only([action for action in actions if action.verb == "adds"])
    return None


def _only(actions: list[Action], *evidence: Callable[[Action], bool]) -> Action | None:
    """The one statement that is left, when each piece of evidence has ruled out the others that it can."""
    for speaks_for in evidence:
        if len(actions) > 1:
            actions = list(filter(speaks_for, actions)) or actions
    # Of a statement's calls the outermost comes first.
    return actions[0] if len({(action.file, action.span) for action in actions}) == 1 else None


@functools.lru_cache(maxsize=64)
def _mentioning(pattern: str, files: tuple[str, ...]) -> tuple[str, ...]:
    """None where there are too many."""
    # The first is many times quicker, and rules out most files.
    quick, exact = re.compile(pattern).search, re.compile(rf"\b(?:{pattern})\b").search
    texts = ((file, read_text(file) or "") for file in files)
    found = tuple(
        itertools.islice((file for file, text in texts if quick(text) and exact(text)), _MOST_PARSED + 1)
    )
    return found if len(found) <= _MOST_PARSED else ()


@functools.lru_cache(maxsize=256)
def _doing(verb: str, pattern: str, file: str) -> tuple[Action, ...]:
    actions = actions_at(file, lines_matching(file, rf"\b(?:{pattern})\b"))
    return tuple(
        each for each in actions if each.verb == verb and re.fullmatch(rf"(.*\.)?({pattern})", each.name)
    )
