"""Which saved case is this test: by its parameters' values, and then by its id.

An id such as `shape0` or `test_add_0` is only a place in a list, and names another case once the list is edited.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from .._model.baseline import SavedCase

# How a value is recorded whose contents are not read: <Config>, <list of 40>, <lambda>, or text that was cut.
_OPAQUE = re.compile(r"<\w+( of \d+)?>|.*\.\.\.", re.DOTALL)


class CaseIndex:
    def __init__(self, cases: Iterable[SavedCase]) -> None:
        self._by_values: dict[Hashable, list[SavedCase]] = defaultdict(list)
        self._by_id: dict[str, list[SavedCase]] = defaultdict(list)
        for case in cases:
            self._by_id[case.nodeid].append(case)
            if case.params:
                self._by_values[_key(case.nodeid, case.sweep, case.params)].append(case)

    def find(self, nodeid: str, sweep: str, params: Mapping[str, Any]) -> list[SavedCase]:
        """Several where ranks ran it, or where cases have the same values."""
        alike = self._by_values.get(_key(nodeid, sweep, params), []) if params else []
        if same := [case for case in alike if case.nodeid == nodeid]:
            return same
        if alike and (len({case.nodeid for case in alike}) == 1 or not _is_opaque(params)):
            return alike
        # The first release saved ids without a file as pytest gave them.
        named = self._by_id.get(nodeid) or self._by_id.get("::" + nodeid.partition("::")[2], [])
        return [case for case in named if not _has_moved(case, params)]


def hashable(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((key, hashable(item)) for key, item in value.items())
    return tuple(map(hashable, value)) if isinstance(value, list) else value


def _key(nodeid: str, sweep: str, params: Mapping[str, Any]) -> Hashable:
    """Where the values do not tell everything, the id tells the rest."""
    if not _is_opaque(params):
        return sweep, hashable(params)
    told = [name for name, value in params.items() if not _is_opaque(value)]
    return sweep, hashable(params), _without_places(nodeid.removeprefix(sweep), told)


def _is_opaque(value: Any) -> bool:
    if isinstance(value, str):
        return _OPAQUE.fullmatch(value) is not None
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return any(map(_is_opaque, items))


def _without_places(suffix: str, names: Iterable[str]) -> str:
    """`suffix` is what an id adds to its sweep's name. A generated method's may begin with its number."""
    for name in names:
        suffix = re.sub(rf"(?<![^\W_]){re.escape(name)}\d+", name, suffix)
    return re.sub(r"^_?\d+", "", suffix)


def _has_moved(case: SavedCase, params: Mapping[str, Any]) -> bool:
    changed = [name for name in case.params if name in params and _differ(case.params[name], params[name])]
    suffix = case.nodeid.removeprefix(case.sweep)
    return bool(changed) and _without_places(suffix, changed) != suffix


def _differ(before: Any, now: Any) -> bool:
    """A config that has gained or lost a field is still that config."""
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        return any(_differ(before[key], now[key]) for key in before.keys() & now.keys())
    return bool(before != now)
