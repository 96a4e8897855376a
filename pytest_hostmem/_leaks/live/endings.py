"""Names a wide fixture as the holder of what its teardown frees, even where no search could follow the pointers."""

from __future__ import annotations

import re

from ..._model.edges import Edge, Via
from ..._model.holder import Holder
from ..._model.kinds import Cause
from ..known import known_of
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
        self._unheld = {site for site in self._unheld if site.bytes and not _has_a_holder(site)}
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
                    holder = self._known_owner_of(site) or _holder(name, site, size)
                    self._sites.update(site, cause=Cause.LIVE.value, holders=(holder,), blame=None)

    def _known_owner_of(self, site: LiveSite) -> Holder | None:
        """The holder whose native side this is, if its Python side has gone with the same fixture."""
        gone = (other for other in self._sites if other.sweep == site.sweep and not other.bytes)
        for holder in (each for other in gone for each in other.record.holders):
            if (side := known_of(holder).native_side) and self._sites.is_made_by(side, site.stack):
                return holder
        return None


def _has_a_holder(site: LiveSite) -> bool:
    """A reference from C code is none, since it may come from inside a fixture's value."""
    return any(holder.mechanism != "lost_reference" for holder in site.record.holders)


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
