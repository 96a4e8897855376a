"""Names a wide fixture as the holder of what its teardown frees, even where no search could follow the pointers."""

from __future__ import annotations

import re

from ..._model.edges import Edge, Via
from ..._model.holder import Holder
from ..._model.kinds import Cause
from ..thresholds import FEWEST_EPOCHS, MOST_OF_IT
from .sites import LiveSite, Sites


class Endings:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._unheld: set[LiveSite] = set()  # a full search has found no holder for them
        self._before: dict[LiveSite, int] = {}  # their bytes as the first of the fixtures began to end
        self._ended: list[str] = []

    @property
    def is_waiting(self) -> bool:
        return bool(self._before)

    def follow(self, site: LiveSite) -> None:
        self._unheld.add(site)

    def begin(self, fixture: str) -> None:
        """Called before the fixture's teardown. The name is empty if the fixture is not the user's."""
        self.after_teardown()
        self._unheld = {site for site in self._unheld if site.bytes and site.record.cause != Cause.LIVE}
        piled = {site: site.bytes for site in self._unheld if len(site.alive) >= FEWEST_EPOCHS}
        self._before = piled | self._before
        if self._before:
            self._ended.append(fixture)

    def after_teardown(self) -> None:
        """Blames the latest fixture for what has been freed so far."""
        self._blame(self._ended[-1:])

    def after_test(self) -> None:
        """Blames the fixtures for the rest. pytest drops the values of a test's fixtures all at once, and only now."""
        self._blame(list(filter(None, self._ended)))
        self._before, self._ended = {}, []

    def _blame(self, fixtures: list[str]) -> None:
        for site, size in list(self._before.items()):
            if size - site.bytes < MOST_OF_IT * size:
                continue
            del self._before[site]
            origin = site.record.origin
            words = re.findall(r"\w+", (origin and origin.code) or "")
            match fixtures if len(fixtures) == 1 else [name for name in fixtures if name in words]:
                case [name] if name:
                    holder = _holder(name, site, size)
                    self._sites.update(site, cause=Cause.LIVE.value, holders=(holder,), blame=None)


def _holder(fixture: str, site: LiveSite, size: int) -> Holder:
    name = f"fixture {fixture}"
    return Holder(
        name,
        name,
        size,
        site.record.memory,
        "it was freed as that fixture ended",
        (Edge(Via.FIXTURE, fixture),),
        mechanism="library_object",
    )
