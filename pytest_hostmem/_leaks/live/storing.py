"""Follows one case of a leaking sweep, to see which line stores into its container."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..holders.classes import length_of
from ..holders.search import BlockSearch
from ..stores.statements import Line
from ..stores.store_watch import StoreWatch, may_watch
from .sites import LiveSite

_MOST_REMEMBERED = 1024


class Watches:
    """Each container is watched for one case of each sweep."""

    def __init__(self, search: BlockSearch, user_files: Callable[[], Iterable[str]]) -> None:
        self._search = search
        self._user_files = user_files
        self._wanted: dict[str, str] = {}  # by the sweep, its largest container
        self._lines: dict[tuple[str, str], Line | None] = {}
        self._open: tuple[StoreWatch, tuple[str, str]] | None = None

    def want(self, site: LiveSite, container: str) -> None:
        if (site.sweep, container) not in self._lines and len(self._lines) < _MOST_REMEMBERED:
            self._wanted.setdefault(site.sweep, container)

    def line_of(self, sweep: str, container: str) -> Line | None:
        return self._lines.get((sweep, container))

    def start(self, sweep: str) -> None:
        if (name := self._wanted.pop(sweep, None)) is None or not may_watch():
            return
        container = self._search.growing_container(name)
        if length_of(container) is not None:
            self._open = StoreWatch(container, set(self._user_files())), (sweep, name)
            self._open[0].start()

    def stop(self) -> None:
        if self._open:
            (watch, key), self._open = self._open, None
            self._lines[key] = watch.stop()
