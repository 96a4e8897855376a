"""The parameters of each case of a run, as its record has them."""

from __future__ import annotations

import collections
import functools
from typing import Any

import pytest

from .._host.privacy import PublicText, files_read
from .._model.placeholders import has_placeholder
from .cases import Case, case_of
from .parameters import LARGEST_NUMBER, factors, is_constant, plain

_MOST_KNOWN = 256


class Describer:
    """A sweep's cases share their values, so those that cannot change are described once."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], tuple[object, Any, dict[str, float]]] = {}  # by name and identity
        self._items: dict[str, list[pytest.Item]] = collections.defaultdict(list)  # by sweep
        self._numbers: dict[str, dict[int, int]] = {}  # by sweep, then by the hash of a private text
        self.readings = 0  # how often it has read source or numbered a sweep's texts, which takes memory

    def describe(self, item: pytest.Item, case: Case) -> tuple[dict[str, Any], dict[str, float]]:
        """Each parameter's plain value, and all their factors."""
        shown: dict[str, Any] = {}
        found: dict[str, float] = {}
        for name, value in case.parameters.items():
            if type(value) is int and 0 <= value < LARGEST_NUMBER:
                shown[name] = found[name] = value
                continue
            is_shared = type(value) is not str or value in case.nodeid  # another case may have to hide it
            known = self._known.get((name, id(value))) if is_shared else None
            if known is None:
                public = PublicText(case.nodeid, item.path, functools.partial(self._number, item, case.sweep))
                before = files_read(), len(self._numbers)
                known = value, plain(value, public), factors({name: value}, public)
                self.readings += before != (files_read(), len(self._numbers))
                # Another case may show what this one hides.
                if is_shared and is_constant(value) and not has_placeholder(str(known[1])):
                    if len(self._known) >= _MOST_KNOWN:
                        self._known.clear()
                    self._known[name, id(value)] = known
            shown[name] = known[1]
            found |= known[2]
        return shown, shown if found == shown else found  # a run keeps both for each test

    def _number(self, item: pytest.Item, sweep: str, text: str) -> int:
        """Numbers a private text in the order of collection, so that xdist's workers agree on which cases share it."""
        if not self._items:
            for each in item.session.items:
                self._items[case_of(each).sweep].append(each)
        if sweep not in self._numbers:
            self._numbers[sweep] = {}
            for each in self._items[sweep]:
                self.describe(each, case_of(each))
        numbers = self._numbers[sweep]
        return numbers.setdefault(hash(text), len(numbers) + 1)
