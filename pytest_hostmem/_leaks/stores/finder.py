"""The user's line that put a value into its holder. Where several lines could have, none is named."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..._host.ownership import Ownership, package_of
from ..._model.capture import Link
from ..._model.holder import Holder
from ..._model.place import Place
from ..._model.stack import Frames
from ..._peaks.source import source_of
from ..known import known_of, registry_of
from .actions import Action, actions_at
from .cycles import closing
from .outside import leaving
from .statements import Case, Line, adding_in, doing, is_on_its_files_global, mentioning, naming

_MOST_REMEMBERED = 1024
_ON_A_CACHE = frozenset({"cache_clear", "cache_info"})  # they name the function, and do not call it


class _Question(NamedTuple):
    """Holds none of the user's objects, and is the same for most cases of a sweep."""

    wanted: tuple[tuple[str, str], ...]
    cures: frozenset[str]
    names: frozenset[str]  # on the way to the container
    is_users: bool  # the container
    is_global: bool  # of a module
    callback: str | None
    is_class: bool  # the callback, which its base class may register
    is_made_by_a_library: bool  # by one that may also have kept it
    seen: Line | None  # it was running when the container grew, though another thread may have added
    attribute: str | None  # which the value is, on an entry of a container that did not grow


class StoreFinder:
    def __init__(self, ownership: Ownership, user_files: Callable[[], Iterable[str]]) -> None:
        self._ownership = ownership
        self._user_files = user_files
        self._answer = functools.lru_cache(_MOST_REMEMBERED)(self._ask)

    def find(self, holder: Holder, frames: Frames, sweep: str, seen: Line | None = None) -> Place | None:
        """`frames` allocated the value, if that is known. `sweep` is the test's id without its parameters."""
        users = self._of_user(frames)
        beneath = frames[: frames.index(users[0])] if users else ()
        attribute = re.search(r"\]\.(\w+)$", holder.path) if holder.mechanism == "filled_in" else None
        question = _Question(
            tuple(_wanted(holder)),
            frozenset(known_of(holder).avoided_by),
            frozenset(_names_in(holder.group)),
            holder.owner == "user",
            holder.group.partition("[")[0].rpartition(".")[0] in sys.modules,
            holder.callback,
            holder.mechanism == "local_class",
            any(package_of(frame.file) != "numpy" for frame in beneath),
            seen,
            attribute[1] if attribute else None,
        )
        return self._answer(_storing, question, users, sweep)

    def closing(self, links: tuple[Link, ...], frames: Frames, sweep: str) -> Place | None:
        return self._answer(closing, links, self._of_user(frames), sweep)

    def leaving(self, memory: str, sweep: str) -> Place | None:
        """`memory` is children or tmpfs."""
        return self._answer(leaving, memory, (), sweep)

    def _of_user(self, frames: Frames) -> Frames:
        return tuple(frame for frame in frames if self._ownership.is_users(frame.file))

    def _ask(
        self, find: Callable[[Any, Case], Action | None], question: object, frames: Frames, sweep: str
    ) -> Place | None:
        test_file, _, test = sweep.partition("::")
        files = tuple(self._user_files())
        test_files = (file for file in files if self._ownership.display(file) == test_file)
        action = find(question, Case(frames, test.rpartition("::")[2], test_files, files))
        source = source_of(action.file) if action else None
        if action is None or source is None:
            return None
        return Place(self._ownership.display(action.file), action.line, source.line_text(action.line))


def _storing(question: _Question, case: Case) -> Action | None:
    cures, seen = question.cures, _actions_on(question.seen)
    for verb, pattern in question.wanted:
        actions = [action for file in case.near for action in doing(verb, pattern, file)]
        # Nothing in another file can be likelier than what is known to have run.
        if not any(case.has_run(action) and not action.mentions & cures for action in actions):
            others = (file for file in mentioning(pattern, case.files) if file not in case.near)
            found = (each for file in others for each in doing(verb, pattern, file) if each.function)
            actions += [each for each in found if question.is_global or not is_on_its_files_global(each)]
        if witnessed := [each for each in actions if each in seen]:
            return witnessed[0]
        if actions := [
            each for each in actions if case.may_have_run(each) and not each.mentions & _ON_A_CACHE
        ]:
            return case.likeliest([each for each in actions if not each.mentions & cures] or actions) or next(
                iter(seen), None
            )
    if seen:
        return seen[0]
    for verb in ("passes", "declares") if question.is_class else ("passes",):
        if question.callback and (action := naming(verb, question.callback, case)):
            return action
    call = case.handing_over(question.names, is_made_by_a_library=question.is_made_by_a_library)
    stores_itself = call and (call.verb == "adds" or call.name == "setattr")
    if question.attribute and not stores_itself and (own := _setting(question.attribute, case)):
        return own
    if call and call.verb == "calls" and question.is_users:
        return adding_in(call.name.rpartition(".")[2], case) or call
    return call


def _setting(attribute: str, case: Case) -> Action | None:
    """Not a constructor's: there the whole object is new, and another line has stored it."""
    actions = (each for file in case.near for each in doing("binds", attribute, file))
    return case.likeliest(
        [each for each in actions if case.may_have_run(each) and each.function != "__init__"]
    )


def _actions_on(line: Line | None) -> list[Action]:
    file, number = line or ("", 0)
    return [each for each in actions_at(file, [number]) if each.line == number] if line else []


def _names_in(path: str) -> list[str]:
    return re.findall(r"\w+", re.sub(r"\[[^]]*\]|\(.*\)|` in \w+|\.__traceback__", "", path))


def _wanted(holder: Holder) -> Iterator[tuple[str, str]]:
    """What the statement does, and a pattern for the name. The best evidence comes first."""
    mechanism, names = holder.mechanism or "", _names_in(holder.group)
    known = known_of(holder)
    variable = re.search(r"`(\w+)`", holder.note or "")  # a closure's, or an argument with a default
    if mechanism == "graph" and (total := re.search(r"\]\.(\w+)\.grad_fn$", holder.path)):
        yield "adds", total[1]  # a running sum in one of the entries
    calls = (registry_of(holder) or known).calls
    if calls or known.stored_by:
        yield from [("calls", calls)] if calls else ()
        yield from ((verb, pattern.format(name=names[-1])) for verb, pattern in known.stored_by)
    elif mechanism == "linked":
        if variable and "__closure__" not in holder.path:
            yield "binds", variable[1]
        if holder.group.startswith("the ContextVar"):
            yield "calls", r"set|push|__enter__"
        yield from ((verb, name) for name in names[:0:-1] for verb in ("adds", "binds", "assigns"))
    elif variable and holder.group.endswith((".cell_contents", "]")) and "__" in holder.group:
        yield "adds", f"_?{variable[1]}"
        yield "calls", _names_in(holder.group.partition(".__")[0])[-1]  # a library's decorator may add
    elif mechanism in ("instance", "pytest_node") and len(holder.steps) == 1:  # a new object in each case
        yield "binds", names[-1]
    elif names and (holder.owner == "user" or mechanism in ("library_object", "pytest_node")):
        if not holder.group.startswith("the thread"):
            # What comes before an entry's attribute is an outer container, which did not grow.
            outer = len(_names_in(holder.group[: holder.group.rfind("].") + 1]))
            yield from (("adds", name) for name in reversed(names[max(outer, 1) :]))
        else:
            yield "adds", names[-1]
        # No container: the attribute itself is what stays.
        if len(holder.steps) == 1 and mechanism != "message":
            yield from (("binds", name) for name in names[:0:-1])
        elif mechanism == "instance":
            yield from (("binds", name) for name in names[2:3])
