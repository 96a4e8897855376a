"""The user's line that put a value into its holder. Where several lines could have, none is named."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from .._host.ownership import Ownership
from .._model.place import Place
from .._model.records import Holder
from .._model.stack import Frames
from .source import Function, read_text, source_of

_ADDING = re.compile(r"append(left)?|extend(left)?|add|insert|update|setdefault|put(_nowait)?|push|write|set")
_MOST_PARSED = 24  # a name that more files mention will not lead to one line
_MOST_REMEMBERED = 1024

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


class _Action(NamedTuple):
    """Something that a statement does."""

    verb: str  # adds, binds (an attribute), assigns (a local), defines (a global), calls or raises
    name: str  # of the variable or attribute; for a call, the dotted name of what is called
    file: str
    line: int
    span: range  # of the statement
    function: str | None
    function_span: range
    mentions: frozenset[str]  # the names that the statement reads


class _File(NamedTuple):
    actions: tuple[_Action, ...] = ()
    globals: frozenset[str] = frozenset()  # that it assigns, and does not import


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
        files = tuple(sorted({*(frame.file for frame in frames), *self._user_files()}))
        near = {frame.file for frame in frames} | {
            f for f in files if self._ownership.display(f) == test_file
        }
        for verb, pattern in wanted:
            mentioning = _mentioning(pattern, files)
            if len(mentioning) > _MOST_PARSED:
                mentioning = tuple(file for file in mentioning if file in near)
            actions = [
                action
                for file in mentioning
                for action in _read(file).actions
                if action.verb == verb and re.fullmatch(rf"(.*\.)?({pattern})", action.name)
                if file in near or action.function
            ]
            actions = [action for action in actions if not action.mentions & cures] or actions
            if actions:
                return self._place(_likeliest(actions, frames, near, test.rpartition("::")[2]))
        return None

    def _place(self, action: _Action | None) -> Place | None:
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


def _likeliest(actions: list[_Action], frames: Frames, near: set[str], test: str) -> _Action | None:
    def has_frame(action: _Action, span: range) -> bool:
        return any(frame.file == action.file and frame.line in span for frame in frames)

    def has_run(action: _Action) -> bool:
        return has_frame(action, action.function_span) or (action.file in near and action.function == test)

    nearby = [action for file in near for action in _read(file).actions]
    called = {each.name.rpartition(".")[2] for each in nearby if each.verb == "calls" and has_run(each)}
    made = {each.name for each in nearby if each.verb == "assigns" and has_frame(each, each.span)}
    is_other_test = re.compile(r"test(_|[A-Z]|$)").match if test or frames else lambda name: None
    actions = [each for each in actions if has_run(each) or not is_other_test(each.function or "")]
    evidence: tuple[Callable[[_Action], bool], ...] = (
        lambda action: has_frame(action, action.span),
        lambda action: has_run(action) and bool(action.mentions & made),
        has_run,
        lambda action: action.function in called,
        lambda action: action.file in near,
    )
    # Another file's global of the same name is another container.
    actions = [
        each for each in actions if each.file in near or each.name not in _read(each.file).globals
    ] or actions
    for speaks_for in evidence:
        actions = [action for action in actions if speaks_for(action)] or actions
    return actions[0] if len({(action.file, action.span) for action in actions}) == 1 else None


@functools.lru_cache(maxsize=64)
def _mentioning(pattern: str, files: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(file for file in files if re.search(pattern, read_text(file) or ""))


@functools.lru_cache(maxsize=2 * _MOST_PARSED)
def _read(file: str) -> _File:
    source = source_of(file)
    if source is None:
        return _File()
    actions = tuple(_actions(file, source.tree, None))
    return _File(actions, frozenset(action.name for action in actions if action.verb == "defines"))


def _actions(file: str, block: ast.AST, function: Function | None) -> Iterator[_Action]:
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.expr):
            continue
        if isinstance(node, ast.stmt):
            parts = [each for part in _own_expressions(node) for each in ast.walk(part)]
            mentions = frozenset(filter(None, (_name_of(each) for each in parts if _is_read(each))))
            last = max((each.end_lineno or 0 for each in parts if isinstance(each, ast.expr)), default=0)
            name, whole = (function.name, _span(function)) if function else (None, range(0))
            for verb, what, line in _effects(node, parts, mentions, is_local=function is not None):
                if what:
                    yield _Action(verb, what, file, line, range(node.lineno, last + 1), name, whole, mentions)
        yield from _actions(file, node, node if isinstance(node, Function) else function)


def _effects(
    statement: ast.stmt, parts: list[ast.AST], mentions: frozenset[str], *, is_local: bool
) -> Iterator[tuple[str, str | None, int]]:
    if isinstance(statement, ast.Raise) and statement.exc:
        yield "raises", _name_of(statement.exc), statement.lineno
    for part in parts:
        if isinstance(part, ast.Call) and (is_local or isinstance(statement, ast.Assign)):
            yield "calls", _dotted(part.func), part.lineno
            if isinstance(part.func, ast.Attribute) and _ADDING.fullmatch(part.func.attr) and part.args:
                yield "adds", _name_of(part.func.value), part.lineno
        elif isinstance(part, ast.Name | ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
            name = _name_of(part)
            if not is_local:
                yield "defines", name, part.lineno
            elif isinstance(part, ast.Subscript) or isinstance(statement, ast.AugAssign):
                yield "adds", name, part.lineno
            elif name in mentions:
                yield "adds", name, part.lineno  # as in `self.rows = [*self.rows, row]`
            else:
                yield "assigns" if isinstance(part, ast.Name) else "binds", name, part.lineno


def _own_expressions(statement: ast.stmt) -> list[ast.AST]:
    """Without those of the statements in its body."""
    return [part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr | ast.withitem)]


def _is_read(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)


def _name_of(node: ast.AST) -> str | None:
    """`rows` for `self.rows`, `rows[key]` and `rows.setdefault(key, [])`."""
    if isinstance(node, ast.Subscript):
        return _name_of(node.value)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return _name_of(node.func.value) if node.func.attr in ("setdefault", "get") else None
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _span(function: Function) -> range:
    return range(function.lineno, (function.end_lineno or function.lineno) + 1)
