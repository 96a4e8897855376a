"""Who keeps a file on a tmpfs alive by mapping it, as a tensor in shared memory does."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from .._leaks.holders.search import BlockSearch
from .._leaks.stores.finder import StoreFinder
from .._model.allocations import Block, BlockKind
from .._model.holder import Holder
from .._model.stack import NOWHERE

_MOST_REMEMBERED = 1024


class MappingHolders:
    def __init__(self, search: BlockSearch, stores: StoreFinder) -> None:
        """`search` must not be shared, since a search compares each case with the one before."""
        self._search = search
        self._stores = stores
        self._earlier: dict[str, str] = {}  # by a holder's group, a file that it mapped in its last case

    def find(
        self, grown: Mapping[str, int], mappings: Mapping[str, Sequence[range]], sweep: str, epoch: int
    ) -> Holder | None:
        """The holder that maps the most of `grown`.

        One that has dropped its earlier file is no leak, and is left out.
        """
        files = {addresses: path for path in grown for addresses in mappings.get(path, ())}
        held = self._by_holder(files, epoch) if files else {}
        keeping = [holder for holder in held if self._earlier.get(holder.group) in mappings]
        if len(self._earlier) > _MOST_REMEMBERED:
            self._earlier.clear()
        self._earlier |= {holder.group: max(paths, key=grown.__getitem__) for holder, paths in held.items()}
        sizes = {holder: sum(grown[path] for path in held[holder]) for holder in keeping}
        if (most := max(sizes, key=sizes.__getitem__, default=None)) is None:
            return None
        return dataclasses.replace(most, bytes=sizes[most], stored_at=self._stores.find(most, (), sweep))

    def _by_holder(self, files: Mapping[range, str], epoch: int) -> dict[Holder, set[str]]:
        """The paths that each holder maps. The tracker does not see file mappings, so these blocks have no stack."""
        paths = {
            Block(each.start, len(each), len(each), BlockKind.SHARED, 0, epoch, NOWHERE): path
            for each, path in files.items()
        }
        held: dict[Holder, set[str]] = collections.defaultdict(set)
        self._search.begin_look(epoch)
        for path, found in zip(paths.values(), self._search.near([[each] for each in paths]), strict=True):
            for holder in found.holders:
                held[dataclasses.replace(holder, bytes=0)].add(path)
        return held
