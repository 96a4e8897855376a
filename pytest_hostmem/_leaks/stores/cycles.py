"""The user's statement that closed a cycle."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..._model.capture import Link
from .actions import Action, actions_at, lines_matching
from .statements import Case, action_on, actions_in, single_out

# The rarest kind of link comes first: it is the one that was not meant to hold anything.
_VERBS = {"function": ("passes", "declares"), "local": ("declares", "adds", "assigns")}


def closing(links: Sequence[Link], case: Case) -> Action | None:
    for kind, verbs in _VERBS.items():
        for link in (each for each in links if each.kind == kind):
            # A method's own `def` holds nothing.
            is_local = link.name.rpartition(".")[0].endswith("<locals>")
            found = (
                action_on(verb, link.name, case, link.line) for verb in verbs if is_local or verb == "passes"
            )
            if action := next(filter(None, found), None):
                return action
    attributes = {link.name for link in links if link.kind == "attribute"}
    calls = (_call(link.name, case) for link in links if link.kind == "call")
    return _reference_back(attributes, case) or next(calls, None)


def _call(name: str, case: Case) -> Action | None:
    for files in case.files_with(name):
        if calls := [
            each for file in files for each in actions_in("calls", name, file) if case.may_have_run(each)
        ]:
            return case.likeliest(calls)
    return None


def _reference_back(attributes: set[str], case: Case) -> Action | None:
    """The statement that set the back reference.

    An owner usually lists its parts, which refer to it by an attribute.
    """
    pattern = "|".join(map(re.escape, sorted(attributes)))
    for files in case.files_with(pattern) if attributes else ():
        actions = [
            each for file in files for each in actions_at(file, lines_matching(file, rf"\b({pattern})\b"))
        ]
        passing = {(each.file, each.span) for each in actions if each.verb == "passes"}
        passing_self = {
            (each.file, each.span) for each in actions if (each.verb, each.name) == ("passes", "self")
        }
        storing = [
            action
            for action in actions
            if action.verb in ("binds", "adds")
            and (action.name in attributes or (action.mentions & attributes and action.name == "__dict__"))
            and case.may_have_run(action)
        ]
        # An attribute may be bound to an empty container, which another line fills.
        given = [each for each in storing if each.verb == "adds" or (each.file, each.span) in passing]
        storing = given or list(filter(case.made_it, storing)) or storing
        if storing:
            return _likeliest(storing, passing_self, case)
    return None


def _likeliest(storing: list[Action], passing_self: set[tuple[str, range]], case: Case) -> Action | None:
    def is_last_in_its_function(action: Action) -> bool:
        beside = (
            each for each in storing if (each.file, each.function_span) == (action.file, action.function_span)
        )
        return action.line == max(each.line for each in beside)

    return single_out(
        storing,
        lambda action: action.verb == "binds",
        lambda action: (action.file, action.span) in passing_self,
        case.has_run,
        is_last_in_its_function,
    )
