"""Which of the user's statements do something to a name, and which of those a test is likeliest to have run."""

from __future__ import annotations

import ast
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from ..._model.stack import Frames
from ..._peaks.source import read_text
from .actions import IN_A_SCRIPTS_LOOP, Action, actions_at, lines_matching

Line = tuple[str, int]  # a file, and a number

_MOST_PARSED = 24  # a name that more files mention will not lead to one line
_UNDOING = re.compile(r"(^|\.)(remove|unregister|discard|pop|del|clear|close|cancel|reset|flush|stop)[^.]*$")
_LOOKING = re.compile(r"(^|\.)(assert\w*|print|sleep|wait|join)$")
_TEST = re.compile(r"test(_|[A-Z]|$)")


class Case:
    """What is known to have run in one test."""

    def __init__(self, frames: Frames, test: str, test_files: Iterable[str], files: tuple[str, ...]) -> None:
        """`frames` are the user's frames that allocated the value. `files` are all the user's files."""
        self.test = test
        self.near = {*test_files, *(frame.file for frame in frames)}
        self.files = files
        self._frames = frames
        self._lines: dict[str, set[int]] = {}  # of the frames, by file
        for frame in frames:
            self._lines.setdefault(frame.file, set()).add(frame.line)

    def files_with(self, pattern: str) -> Iterator[Iterable[str]]:
        """Yields the near files, and then the others that mention the pattern."""
        yield self.near
        yield [file for file in files_mentioning(pattern, self.files) if file not in self.near]

    def _has_frame(self, action: Action, span: range) -> bool:
        return any(map(span.__contains__, self._lines.get(action.file, ())))

    def has_run(self, action: Action) -> bool:
        is_tests = action.file in self.near and action.function == self.test
        return is_tests or self._has_frame(action, action.function_span)

    def may_have_run(self, action: Action) -> bool:
        is_another_test = (self.test or self._frames) and _TEST.match(action.function or "")
        return self.has_run(action) or not (is_another_test or action.function == IN_A_SCRIPTS_LOOP)

    @functools.cached_property
    def _ran(self) -> list[Action]:
        ran: dict[Action, None] = {}
        for file in self.near:
            lines = {*self._lines.get(file, ()), *(_definitions(self.test, file) if self.test else ())}
            ran |= dict.fromkeys(each for line in sorted(lines) for each in _actions_around(file, line))
        return list(filter(self.has_run, ran))

    @functools.cached_property
    def _called(self) -> set[str]:
        return {each.name.rpartition(".")[2] for each in self._ran if each.verb == "calls"}

    def calls(self, action: Action) -> bool:
        """Whether the code that ran calls a function of the same name as the action's."""
        return action.function in self._called

    def made_it(self, action: Action) -> bool:
        return self._has_frame(action, action.span)

    @functools.cached_property
    def _made(self) -> set[str]:
        """The locals that the allocating statements assign."""
        return {each.name for each in self._ran if each.verb == "assigns" and self.made_it(each)}

    @functools.cached_property
    def _derived(self) -> set[str]:
        """The locals in `_made`, and those that are computed from them."""
        names = set(self._made)
        for action in self._ran:
            if action.verb == "assigns" and action.mentions & names:
                names.add(action.name)
        return names

    def likeliest(self, actions: list[Action]) -> Action | None:
        def is_the_same_container(action: Action) -> bool:
            """Rules out another file's global of the same name."""
            return action.file in self.near or not is_on_its_files_global(action)

        return single_out(
            actions,
            is_the_same_container,
            self.made_it,
            lambda action: self.has_run(action) and bool(action.mentions & self._made),
            lambda action: self.has_run(action) and bool(action.mentions & self._derived),
            self.has_run,
            self.calls,
            lambda action: action.file in self.near,
            lambda action: bool(action.mentions),  # `error = None` holds nothing
        )

    def handing_over(self, names: frozenset[str], *, is_made_by_a_library: bool) -> Action | None:
        """The statement that passed the value on by an alias or in a call, for when no line names the container."""
        assigning = {(each.file, each.span) for each in self._ran if each.verb in ("assigns", "binds")}
        adding = {(each.file, each.span) for each in self._ran if each.verb == "adds"}
        entered = {frame.function.rpartition(".")[2] for frame in self._frames}
        entered |= {
            frame.function.split(".")[-2] for frame in self._frames if frame.function.endswith(".__init__")
        }

        handing = {
            (each.file, each.span) for each in self._ran if each.verb == "passes" and each.name in entered
        }

        def has_it_made(action: Action) -> bool:
            """Whether the statement hands over the function that allocated, as to a pool of threads."""
            return (action.file, action.span) in handing

        def passes_it_on(action: Action) -> bool:
            if action.verb == "reads":  # a library's property may keep what it has made
                return is_made_by_a_library and self.made_it(action) and bool(action.mentions & names)
            if action.verb not in ("adds", "calls") or _UNDOING.search(action.name):
                return False
            is_a_check = action.statement is ast.Assert or _LOOKING.search(action.name)
            if has_it_made(action):
                return not _LOOKING.search(action.name)
            is_the_librarys_call = is_made_by_a_library and self.made_it(action)
            if is_a_check and not (is_the_librarys_call or action.mentions & names):
                return False
            if not self.made_it(action):
                return bool(action.mentions & self._derived)
            # It calls a function of the user's, whose own lines are already candidates.
            if action.name.rpartition(".")[2] in entered:
                return False
            stays_here = (action.file, action.span) in assigning or action.statement is ast.Return
            return not stays_here or is_made_by_a_library or bool(action.mentions & names)

        return single_out(
            list(filter(passes_it_on, self._ran)),
            lambda action: bool(action.mentions & names),
            lambda action: (action.file, action.span) in adding,
            has_it_made,
            lambda action: action.statement is not ast.Assert,
            lambda action: action.verb != "reads",
            lambda action: self.made_it(action) and bool(action.mentions & names),
        )


def is_on_its_files_global(action: Action) -> bool:
    is_variable = action.verb == "adds" and not action.is_attribute
    return is_variable and bool(actions_in("defines", re.escape(action.name), action.file))


def adding_in(function: str, case: Case) -> Action | None:
    """The one statement that adds to anything, in the user's one function of that name."""
    for files in case.files_with(rf"def {re.escape(function)}"):
        if lines := [(file, line) for file in files for line in _definitions(function, file)]:
            actions = _actions_around(*lines[0]) if len(lines) == 1 else ()
            return single_out([action for action in actions if action.verb == "adds"])
    return None


def action_on(verb: str, qualified: str, case: Case, line: int | None = None) -> Action | None:
    """The statement that applies the verb to a function, a method or a local, given by its qualified name."""
    *outer, name = qualified.replace("<lambda>", "lambda").split(".")
    within = outer[-2] if outer[-1:] == ["<locals>"] else None
    for files in case.files_with(re.escape(name)):
        actions = [
            action
            for file in files
            for action in actions_in(verb, re.escape(name), file)
            if (action.function in (within, None) if within else case.may_have_run(action))
            and (action.line == line if line else not any(map(_UNDOING.match, action.mentions - {name})))
        ]
        if actions:
            return case.likeliest(actions)
    return None


def single_out(actions: list[Action], *evidence: Callable[[Action], bool]) -> Action | None:
    """The one statement left after each piece of evidence has narrowed the candidates, or `None` if several remain."""
    for speaks_for in evidence:
        if len(actions) > 1:
            actions = list(filter(speaks_for, actions)) or actions
    # Of a statement's calls the outermost comes first.
    return actions[0] if len({(action.file, action.span) for action in actions}) == 1 else None


@functools.lru_cache(maxsize=256)
def _definitions(function: str, file: str) -> tuple[int, ...]:
    return tuple(lines_matching(file, rf"def {re.escape(function)}\b"))


@functools.lru_cache(maxsize=256)
def _actions_around(file: str, line: int) -> tuple[Action, ...]:
    """Those of the whole function. In a library's own checkout, deep stacks pass the same lines again and again."""
    return tuple(actions_at(file, [line], whole_functions=True))


@functools.lru_cache(maxsize=64)
def files_mentioning(pattern: str, files: tuple[str, ...]) -> tuple[str, ...]:
    """The files that mention the pattern as a word, or none if there are too many."""
    # The pattern without word boundaries is many times quicker, and rules out most files.
    quick, exact = re.compile(pattern).search, re.compile(rf"\b(?:{pattern})\b").search
    texts = ((file, read_text(file) or "") for file in files)
    found = tuple(
        itertools.islice((file for file, text in texts if quick(text) and exact(text)), _MOST_PARSED + 1)
    )
    return found if len(found) <= _MOST_PARSED else ()


@functools.lru_cache(maxsize=256)
def actions_in(verb: str, pattern: str, file: str) -> tuple[Action, ...]:
    lines = lines_matching(file, rf"\b(?:{pattern})\b")
    decorators = [line - 1 for line in lines if verb == "passes"]
    actions = actions_at(file, lines + decorators)
    return tuple(
        each for each in actions if each.verb == verb and re.fullmatch(rf"(.*\.)?({pattern})", each.name)
    )
