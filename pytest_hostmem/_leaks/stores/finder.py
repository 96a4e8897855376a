"""The user's line that put a value into its holder. Where several lines could have, none is named."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..._host.ownership import Ownership, package_of
from ..._model.capture import Link
from ..._model.edges import ENTRIES, Via, names_of
from ..._model.holder import Holder
from ..._model.place import Place
from ..._model.stack import Frames
from ..._peaks.source import source_of
from ..known import known_of, registry_of
from .actions import Action, actions_at
from .cycles import closing
from .outside import leaving
from .statements import Case, Line, action_on, actions_in, adding_in, files_mentioning, is_on_its_files_global

_MOST_REMEMBERED = 1024
_ON_A_CACHE = frozenset({"cache_clear", "cache_info"})  # they name the function, and do not call it


class _Question(NamedTuple):
    """A cache key for finding a storing line.

    It holds none of the user's objects, and most cases of a sweep share it.
    """

    wanted: tuple[tuple[str, str], ...]
    cures: frozenset[str]
    names: frozenset[str]  # on the way to the container
    is_users: bool  # the container is the user's
    is_global: bool  # the container is a module's global
    callback: str | None
    is_class: bool  # the callback is a class, which its base class may register
    is_made_by_a_library: bool  # a library made the value, and so may also have kept it
    # The line that was running when the container grew, though another thread may have added to it.
    seen: Line | None
    # The value's name, if it is an attribute of an entry in a container that did not grow.
    attribute: str | None


class StoreFinder:
    def __init__(self, ownership: Ownership, user_files: Callable[[], Iterable[str]]) -> None:
        self._ownership = ownership
        self._user_files = user_files
        self._answer = functools.lru_cache(_MOST_REMEMBERED)(self._ask)

    def find(self, holder: Holder, frames: Frames, sweep: str, seen: Line | None = None) -> Place | None:
        """The storing line.

        `frames` allocated the value, if that is known. `sweep` is the test's id without parameters.
        """
        users = self._of_user(frames)
        beneath = frames[: frames.index(users[0])] if users else ()
        question = _Question(
            tuple((verb, pattern) for verb, pattern in _wanted(holder) if pattern),
            frozenset(known_of(holder).avoided_by),
            frozenset([*holder.module.split("."), *(each.name for each in holder.edges)]) - {""},
            holder.owner == "user",
            _is_global(holder),
            holder.callback,
            holder.mechanism == "local_class",
            any(package_of(frame.file) != "numpy" for frame in beneath),
            seen,
            _attribute_of_an_entry(holder) if holder.mechanism == "filled_in" else None,
        )
        return self._answer(_storing, question, users, sweep)

    def closing(self, links: tuple[Link, ...], frames: Frames, sweep: str) -> Place | None:
        return self._answer(closing, links, self._of_user(frames), sweep)

    def leaving(self, memory: str, sweep: str) -> Place | None:
        """The line that left a process or a file behind. `memory` is "children" or "tmpfs"."""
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
        actions = [action for file in case.near for action in actions_in(verb, pattern, file)]
        # Nothing in another file can be likelier than what is known to have run.
        if not any(case.has_run(action) and not action.mentions & cures for action in actions):
            others = (file for file in files_mentioning(pattern, case.files) if file not in case.near)
            found = (each for file in others for each in actions_in(verb, pattern, file) if each.function)
            actions += [each for each in found if _may_reach(each, question, case)]
        if witnessed := [each for each in actions if each in seen]:
            return witnessed[0]
        if actions := [
            each for each in actions if case.may_have_run(each) and not each.mentions & _ON_A_CACHE
        ]:
            # Of the calls that store, those on the holder itself come first, and not those on another queue.
            actions = [
                each for each in actions if verb == "calls" and each.mentions & question.names
            ] or actions
            likeliest = case.likeliest([each for each in actions if not each.mentions & cures] or actions)
            # A statement that was seen to add has done so under another name.
            return next((each for each in seen if each.verb == "adds"), likeliest or next(iter(seen), None))
    if seen:
        return seen[0]
    for verb in ("passes", "declares") if question.is_class else ("passes",):
        if question.callback and (action := action_on(verb, question.callback, case)):
            return action
    call = case.handing_over(question.names, is_made_by_a_library=question.is_made_by_a_library)
    stores_itself = call and (call.verb == "adds" or call.name == "setattr")
    if question.attribute and not stores_itself and (own := _setting(question.attribute, case)):
        return own
    if call and call.verb == "calls" and question.is_users:
        return adding_in(call.name.rpartition(".")[2], case) or call
    return call


def _may_reach(action: Action, question: _Question, case: Case) -> bool:
    """Whether a statement in a file that is not known to have run can mean the holder, and not just share its name."""
    if is_on_its_files_global(action):
        return question.is_global
    is_a_variable = action.verb in ("adds", "assigns") and not action.is_attribute
    return question.is_global or not is_a_variable or case.calls(action)


def _setting(attribute: str, case: Case) -> Action | None:
    """The line that sets the attribute. A constructor is skipped: its object is new, and another line stored that."""
    actions = (each for file in case.near for each in actions_in("binds", attribute, file))
    return case.likeliest(
        [each for each in actions if case.may_have_run(each) and each.function != "__init__"]
    )


def _actions_on(line: Line | None) -> list[Action]:
    file, number = line or ("", 0)
    return [each for each in actions_at(file, [number]) if each.line == number] if line else []


def _is_global(holder: Holder) -> bool:
    """Whether the outermost container is a module's global."""
    outside = itertools.takewhile(lambda edge: edge.via not in ENTRIES, holder.edges)
    return bool(holder.module) and len(names_of(outside)) == 1


def _attribute_of_an_entry(holder: Holder) -> str | None:
    """The value's name, if it is an attribute of a container's entry."""
    last = (holder.edges + holder.beyond)[-2:]
    return last[-1].name if [each.via for each in last] == [Via.ITEM, Via.ATTRIBUTE] else None


def _wanted(holder: Holder) -> Iterator[tuple[str, str]]:
    """The statements to look for, each as a verb and a pattern for the name. The best evidence comes first."""
    mechanism, known, names = holder.mechanism, known_of(holder), names_of(holder.edges)
    innermost = next((each for each in reversed(holder.edges) if each.name), holder.root)
    if mechanism == "graph" and (total := _attribute_of_an_entry(holder)):
        yield "adds", total  # a running sum
    calls = (registry_of(holder) or known).calls
    if calls or known.stored_by:
        yield from [("calls", calls)] if calls else ()
        yield from ((verb, pattern.format(name=innermost.name)) for verb, pattern in known.stored_by)
    elif mechanism == "linked":
        yield from (("binds", each.name) for each in holder.beyond if each.via == Via.ATTRIBUTE)
        if holder.root.via == Via.CONTEXT:
            yield "calls", r"set|push|__enter__"
        stored = names_of(edge for edge in holder.edges if edge.via != Via.VARIABLE)
        yield from ((verb, name) for name in reversed(stored) for verb in ("adds", "binds", "assigns"))
    elif innermost.via == Via.VARIABLE:
        yield "adds", f"_?{innermost.name}"
        outside = itertools.takewhile(lambda edge: edge.via != Via.VARIABLE, holder.edges)
        yield from (("calls", name) for name in names_of(outside)[-1:])  # a library's decorator may add
    elif mechanism in ("instance", "pytest_node") and holder.is_plain_attribute:  # a new object in each case
        yield "binds", innermost.name
    elif holder.owner == "user" or mechanism in ("library_object", "pytest_node"):
        yield from (("adds", name) for name in reversed(_names_since_the_last_entry(holder)))
        if holder.is_plain_attribute and mechanism != "message":
            yield from (("binds", name) for name in reversed(names))
            is_rebound = holder.root.via == Via.LOCAL and mechanism != "library_object"
            if (is_rebound or mechanism == "graph") and len(names) == 1:
                yield "assigns", names[0]
        elif mechanism == "instance":
            yield from (("binds", name) for name in names[:1])


def _names_since_the_last_entry(holder: Holder) -> list[str]:
    """The names from the last entry's attribute on. Earlier ones belong to an outer container, which did not grow."""
    edges = holder.edges
    starts = (
        at for at in range(1, len(edges)) if (edges[at - 1].via, edges[at].via) == (Via.ITEM, Via.ATTRIBUTE)
    )
    return names_of(edges[max(starts, default=0) :])
