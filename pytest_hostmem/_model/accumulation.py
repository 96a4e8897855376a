"""Memory that piled up inside one test."""

from __future__ import annotations

from dataclasses import field

from .frozen import frozen
from .holder import Holder
from .lifetimes import AllocationSite
from .place import Place


@frozen
class Accumulation:
    """The memory that one holder, cycle or library gathered over a loop's iterations."""

    bytes: int  # at its highest
    sites: tuple[AllocationSite, ...]  # the largest first; the bytes of their origins give their proportions
    stays: int = 0  # after the test's teardown
    step_bytes: int | None = None  # a step's share, where steps are marked
    children: tuple[str, ...] = ()  # the role of each child process that it was in; "" for one without

    @property
    def memory(self) -> str:
        return self.sites[0].memory

    @property
    def cause(self) -> str:
        return self.sites[0].cause

    @property
    def holder(self) -> Holder | None:
        return next(iter(self.sites[0].holders), None)

    @property
    def place(self) -> Place | None:
        """The line that allocated most of it."""
        return origin.place if (origin := self.sites[0].origin) else None


@frozen
class StepLevel:
    """The process's memory after a step."""

    step: int
    host: int
    pinned: int | None = None
    gpu: int | None = None
    children: int | None = None  # their anonymous memory and what ended ones had gained, under a budget


@frozen
class Steps:
    """The steps that a test marked with `steps()`, and what each kept."""

    count: int
    warmup: int  # how many of the first steps are left out
    # By memory, the average bytes kept by a step after the warm-up.
    growth: dict[str, int] = field(default_factory=dict)
    levels: tuple[StepLevel, ...] = ()  # thinned, for a long loop
    kept: tuple[Accumulation, ...] = ()  # the holders of that growth, if it breaks a budget
