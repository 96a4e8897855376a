"""The user's call that left a child process running, or a file on a tmpfs."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator

from ..._peaks.source import Function, source_of
from .actions import Action, actions_at, lines_matching
from .statements import Case, single_out

_DEEPEST = 3  # the test, a helper or a fixture, and what that calls
_UNNAMED = ("__init__", "__call__", "__enter__", "__iter__")
_CALLS = {
    "children": r"start|Popen|Pool|ProcessPoolExecutor|Parallel|Manager|fork|spawn|create_subprocess_\w+",
    "tmpfs": (
        r"save\w*|dump|write\w*|tofile|to_(csv|feather|hdf|netcdf|parquet|pickle|zarr)|(open_)?memmap"
        r"|copy(2|file|tree)|posix_fallocate|share_memory_"
    ),
}


def leaving(memory: str, case: Case) -> Action | None:
    pattern = re.compile(rf"(.*\.)?({_CALLS[memory]})")
    found = _nearest(lambda call: pattern.fullmatch(call.name) is not None, case)
    return single_out(found or (_nearest(_is_a_loader_with_workers, case) if memory == "children" else []))


def _nearest(is_wanted: Callable[[Action], bool], case: Case) -> list[Action]:
    """The wanted calls in the test, or else in the nearest functions that it leads to."""
    names = {case.test}
    for _ in range(_DEEPEST):
        functions = _functions(names, case)
        actions = (
            action
            for file, function in functions
            for action in actions_at(file, [function.lineno], whole_functions=True)
        )
        calls = [action for action in actions if action.verb == "calls"]
        if found := list(filter(is_wanted, calls)):
            return found
        names = {call.name.rpartition(".")[2] for call in calls}
        names |= {argument.arg for _, function in functions for argument in function.args.args}  # fixtures
    return []


def _is_a_loader_with_workers(call: Action) -> bool:
    return call.name.endswith("DataLoader") and any(
        line in call.span for line in lines_matching(call.file, r"num_workers *= *[^0 ]")
    )


def _functions(names: set[str], case: Case) -> list[tuple[str, Function]]:
    """The functions with these names, each from the nearest files that define it."""
    found: list[tuple[str, str, Function]] = []
    for files in case.files_with(_definitions_of(names)):
        wanted = names - {name for name, _, _ in found}
        found += [(name, file, function) for file in files for name, function in _defined_in(file, wanted)]
    return [(file, function) for _, file, function in found]


def _definitions_of(names: set[str]) -> str:
    return rf"(?:def|class) (?:{'|'.join(map(re.escape, sorted(names)))})\b"


def _defined_in(file: str, names: set[str]) -> Iterator[tuple[str, Function]]:
    """The file's functions with these names. For a class, it yields the methods that run without being named."""
    source = source_of(file)
    spots = map(source.statement_on, lines_matching(file, _definitions_of(names))) if source else ()
    for spot in filter(None, spots):
        node = spot.statement if isinstance(spot.statement, Function | ast.ClassDef) else spot.function
        if isinstance(node, Function) and node.name in names:
            yield node.name, node
        elif isinstance(node, ast.ClassDef) and node.name in names:
            methods = (each for each in node.body if isinstance(each, Function))
            yield from ((node.name, each) for each in methods if each.name in _UNNAMED)
