"""Matches a test to its saved case: by its parameters' values, and then by its id.

An id such as `shape0` or `test_add_0` is only a place in a list, and names another case once the list is edited.
A placeholder for private text matches any text, since earlier releases saved the text itself.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from .._model.baseline import SavedCase
from .._model.placeholders import has_placeholder

# How a value is recorded whose contents are not read: <Config>, <list of 40>, <lambda>, or text that was cut.
_OPAQUE = re.compile(r"<\w+( of \d+)?>|.*\.\.\.", re.DOTALL)


class CaseIndex:
    def __init__(self, cases: Iterable[SavedCase]) -> None:
        self._by_values: dict[Hashable, list[SavedCase]] = defaultdict(list)
        self._by_id: dict[str, list[SavedCase]] = defaultdict(list)
        self._by_outline: dict[Hashable, list[SavedCase]] = defaultdict(list)
        for case in cases:
            self._by_id[case.nodeid].append(case)
            if case.params:
                self._by_values[_key(case.nodeid, case.sweep, case.params)].append(case)
                self._by_outline[_outline_key(case.nodeid, case.sweep, case.params)].append(case)

    def find(self, nodeid: str, sweep: str, params: Mapping[str, Any]) -> list[SavedCase]:
        """The saved cases that match. There are several if ranks ran the test, or if cases have the same values."""
        if has_placeholder(params) and (alike := self._alike_but_for_text(nodeid, sweep, params)):
            return alike
        alike = self._by_values.get(_key(nodeid, sweep, params), []) if params else []
        if same := [case for case in alike if case.nodeid == nodeid]:
            return same
        if alike and (len({case.nodeid for case in alike}) == 1 or not _is_opaque(params)):
            return alike
        # The first release saved ids without a file as pytest gave them.
        named = self._by_id.get(nodeid) or self._by_id.get("::" + nodeid.partition("::")[2], [])
        return [case for case in named if not _has_moved(case, params)]

    def _alike_but_for_text(self, nodeid: str, sweep: str, params: Mapping[str, Any]) -> list[SavedCase]:
        """The case of that id, or else the only one that it can have been at another place in the list."""
        outline = _outline_key(nodeid, sweep, params)
        for cases in (self._by_id.get(nodeid, []), self._by_outline.get(outline, [])):
            alike = [case for case in cases if not _differ(case.params, params)]
            if len({case.nodeid for case in alike}) == 1:
                return alike
        return []


def hashable(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((key, hashable(item)) for key, item in value.items())
    return tuple(map(hashable, value)) if isinstance(value, list) else value


def _key(nodeid: str, sweep: str, params: Mapping[str, Any]) -> Hashable:
    """A lookup key from the values. If some are opaque, the id is added to tell the cases apart."""
    if not _is_opaque(params):
        return sweep, hashable(params)
    told = [name for name, value in params.items() if not _is_opaque(value)]
    return sweep, hashable(params), _without_places(nodeid.removeprefix(sweep), told)


def _outline_key(nodeid: str, sweep: str, params: Mapping[str, Any]) -> Hashable:
    numbers = tuple(_outline(params[name]) for name in sorted(params))
    return sweep, numbers, _without_places(nodeid.removeprefix(sweep), params)


def _outline(value: Any) -> Hashable:
    """The value with all its text blanked out."""
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else None
    return tuple(map(_outline, items)) if items is not None else "" if isinstance(value, str) else value


def _is_opaque(value: Any) -> bool:
    if isinstance(value, str):
        return _OPAQUE.fullmatch(value) is not None or has_placeholder(value)
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return any(map(_is_opaque, items))


def _without_places(suffix: str, names: Iterable[str]) -> str:
    """Removes list positions from `suffix`, which an id adds to its sweep's name.

    A generated method's suffix may begin with one.
    """
    for name in names:
        suffix = re.sub(rf"(?<![^\W_]){re.escape(name)}\d+", name, suffix)
    return re.sub(r"^_?\d+", "", suffix)


def _has_moved(case: SavedCase, params: Mapping[str, Any]) -> bool:
    changed = [name for name in case.params if name in params and _differ(case.params[name], params[name])]
    suffix = case.nodeid.removeprefix(case.sweep)
    return bool(changed) and _without_places(suffix, changed) != suffix


def may_be_equal(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether two cases' parameters are equal, or differ at most in private text."""
    is_hidden = has_placeholder(before) or has_placeholder(now)
    return before == now or (is_hidden and before.keys() == now.keys() and not _differ(before, now))


def _differ(before: Any, now: Any) -> bool:
    """Whether two values differ. A config that has gained or lost a field is still the same config."""
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        if any(map(has_placeholder, (*before, *now))) and _outline(before) != _outline(now):
            return True
        return any(_differ(before[key], now[key]) for key in before.keys() & now.keys())
    if not (has_placeholder(before) or has_placeholder(now)):
        return bool(before != now)
    if _outline(before) != _outline(now):
        return True
    # A set's items were sorted by their text, so their positions cannot be compared.
    return isinstance(now, list) and any(all(_differ(old, item) for old in before) for item in now)
