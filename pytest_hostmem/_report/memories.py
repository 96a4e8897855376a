"""The kinds of memory that a report shows side by side, and where a record keeps each."""

from __future__ import annotations

from .._model.frozen import frozen
from .._model.place import Site
from .._model.records import TestRecord


@frozen
class Memory:
    key: str  # as in `Finding.memory`
    name: str
    peak_field: str
    budget: str  # the marker's key for its peak
    sites_field: str | None = None

    def peak(self, test: TestRecord) -> int | None:
        peak: int | None = getattr(test, self.peak_field)
        return peak

    def sites(self, test: TestRecord) -> tuple[Site, ...]:
        """Who held the peak."""
        return (self.sites_field and getattr(test, self.sites_field)) or ()


HOST = Memory("host", "host", "peak", "peak", "sites")
# In the order of a timeline's columns.
MEMORIES = (
    HOST,
    Memory("pinned", "pinned", "pinned_peak", "pinned", "pinned_sites"),
    Memory("gpu", "GPU", "gpu_peak", "gpu", "gpu_sites"),
    Memory("children", "children's", "children_peak", "children", "child_sites"),
)
