"""What to change first."""

from __future__ import annotations

from .frozen import frozen
from .place import Place


@frozen
class Saving:
    """One change, and how far the run's peak falls if it alone is made."""

    bytes: int
    subject: str  # a test, a sweep, a file, a fixture or a module
    remedy: str
    site: Place | None = None
    message: str = ""  # what the memory is
    memory: str = "host"  # host or gpu
    peak: int | None = None  # the run's peak, as it would be without the plugin's collecting and trimming
    at_most: bool = False  # the run does not show how much of this the change gives back
