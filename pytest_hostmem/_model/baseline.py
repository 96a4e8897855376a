"""A baseline as it is saved, and a run's comparison with it."""

from __future__ import annotations

from dataclasses import field
from typing import Any

from .frozen import frozen
from .machine import Selection
from .place import Site


@frozen
class SavedCase:
    """What a baseline knows of one test. For a repeated test, the figures are the largest."""

    nodeid: str
    sweep: str
    params: dict[str, Any] = field(default_factory=dict)
    rank: str | None = None
    figures: dict[str, int] = field(default_factory=dict)  # by the record's field; none if it stopped early
    lower_bounds: tuple[str, ...] = ()  # the figures that may have been higher
    noise: dict[str, int] = field(default_factory=dict)  # how far a figure differed between runs
    growth: dict[str, int] = field(default_factory=dict)  # by memory: what it kept, less what it freed
    holders: tuple[str, ...] = ()  # of what it kept, the largest first
    sites: tuple[Site, ...] = ()
    child_sites: tuple[Site, ...] = ()


@frozen
class SavedSuite:
    cases: tuple[SavedCase, ...] = ()
    churn: dict[str, int] = field(default_factory=dict)  # by subject: what its regrown buffers allocated
    machine: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    finished: bool = True
    # Read from the small baseline file: sizes are rounded, and sites have no lines or stacks.
    rounded: bool = False
    costs: tuple[SavedCase, ...] | None = None  # of the whole run; earlier releases did not save them
    selections: tuple[Selection, ...] = ()  # of its runs; the small file does not keep them


@frozen
class Change:
    """One figure of one test, in the baseline and now."""

    nodeid: str
    worker: str | None  # in this run
    figure: str  # peak, retained, pinned_peak, gpu_peak or children_peak
    before: int
    after: int
    verdict: str  # regressed, grew, shrank or same
    live: bool = False  # the two peaks are live peaks
    before_sites: tuple[Site, ...] | None = None  # of a host peak that moved


@frozen
class Comparison:
    new: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    changes: tuple[Change, ...] = ()  # every compared peak; the other figures only where they moved
    uncompared: tuple[str, ...] = ()  # in both runs, but without two peaks that can be set side by side
