"""Places in the user's code, and the memory charged to them."""

from __future__ import annotations

from .frozen import frozen

CATEGORIES = ("input", "copy", "readback", "comparison", "compute", "unattributed")


@frozen
class Place:
    """A line that the user wrote. `file` is relative to pytest's root where it lies below it."""

    file: str
    line: int
    code: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@frozen
class Site:
    """A share of a peak. The place is `None` for the category `unattributed`."""

    category: str
    bytes: int
    file: str | None = None
    line: int | None = None
    code: str | None = None
    function: str | None = None  # the library function beneath the user's line
    region: str | None = None
    callers: tuple[Place, ...] = ()  # the user's frames above it, the nearest first

    @property
    def place(self) -> Place | None:
        return None if self.file is None or self.line is None else Place(self.file, self.line, self.code)
