"""The one step that brings the runs and journals of earlier releases up to date as they are read.

They have no lifetimes, only what each test kept on balance. Each such rise becomes a cohort, and each fall a death.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from .._leaks.known import REGISTRIES
from .._model.edges import Via
from .._model.holder import Holder
from .._model.kinds import Cause
from .._model.lifetimes import AllocationSite, Cohort, Death, Lifetimes, Release
from .._model.place import Site
from .._model.records import Kept, Run, ScopeRecord, TestRecord

_REPLACED = "replaced"  # stands for a holder's mechanism between the two halves of the step
_NOT_SEARCHED = "only the objects nearest to the test were searched"
_SAME = 1.2  # two sizes within this factor are one thing


def with_present_keys(test: Any) -> Any:
    """Upgrades a test's JSON before it is decoded. What is damaged is left for the decoder to report."""
    if not isinstance(test, dict) or "epoch" in test or not isinstance(kept := test.get("kept"), dict):
        return test
    sizes = {key: value for key, value in kept.items() if type(value) is int}
    kept = kept | {
        "freed": sizes.get("freed", 0) + sizes.get("gone", 0),
        "allocator": sizes.get("allocator", 0) - sizes.get("refilled", 0),
        "frames": sizes.get("pytest", 0) - sizes.get("output", 0) if kept.get("raised") else 0,
    }
    if kept.get("cycle_types"):
        names = {"types": "cycle_types", "closed_at": "cycle_closed_at", "library": "cycle_made_by"}
        kept["garbage"] = {new: kept.get(old) for new, old in names.items()}
    if 2 * sizes.get("objects", 0) > sizes.get("native", 0):  # the first release called them native
        kept |= {"live": sizes.get("live", 0) + sizes.get("native", 0), "native": 0}
    holders = test.get("holders", [])
    return test | {
        "kept": kept,
        "holders": list(map(_holder, holders)) if isinstance(holders, list) else holders,
    }


def _holder(holder: Any) -> Any:
    if not isinstance(holder, dict):
        return holder
    holder = holder | _edges(holder)
    if any(map(holder.get, ("regrown_to", "is_made_anew", "emptied"))):
        return holder | {"mechanism": _REPLACED}
    # The first release's have no steps and no mechanism, only a path and a note.
    text = f"{holder.get('note')} {holder.get('path')}"
    signs = {
        "graph": "autograd",
        "view": "view",
        "instance": " instance ",
        "pytest_node": " request.",
        "cache": "lru_cache",
    }
    mechanism = (
        None if holder.get("steps") else next((name for name, sign in signs.items() if sign in text), None)
    )
    return holder | {"mechanism": holder.get("mechanism") or mechanism}


def _edges(holder: dict[str, Any]) -> dict[str, Any]:
    """Edges from an old holder's text.

    Only the root, the container's name and the way into it still decide anything.
    """
    group, path, note = (str(holder.get(key)) for key in ("group", "path", "note"))
    root, name = group.partition(".")[0], re.search(r"\.(\w+)$", group)
    edges = [{"via": Via.LABEL.value} if " " in root else {"via": Via.MODULE.value, "name": root}]
    edges += [{"via": Via.ATTRIBUTE.value, "name": name[1]}] if name else []
    beyond = (
        [Via.KEY, Via.ATTRIBUTE] if path.startswith(f"{group} (a key).") else [Via.MEMBER] * (path != group)
    )
    registries = (key for key in REGISTRIES if note.endswith(key) or note.startswith(f"only {key}"))
    return {
        "edges": edges,
        "beyond": [{"via": via.value} for via in beyond],
        "registry": next(registries, None),
    }


def with_lifetimes(run: Run) -> Run:
    if run.lifetimes or any(test.epoch for test in run.tests):
        return run
    # A setup was written once more if its memory outlived it.
    scopes = {replace(scope, outlived=()): scope for scope in run.scopes if scope.outlived}
    run = replace(
        run, scopes=tuple(scopes.get(each, each) for each in run.scopes if not _is_repeat(each, run))
    )
    asked: dict[tuple[str | None, str], list[int]] = {}
    for index, scope in enumerate(run.scopes):
        if scope.scope != "collection":
            asked.setdefault((scope.worker, "".join(scope.requested_by[-1:])), []).append(index)
    epochs, tests, setups = itertools.count(2, 2), [], list(run.scopes)
    for test in run.tests:
        tests.append(replace(test, epoch=next(epochs)))
        for index in asked.pop((test.worker, test.nodeid), ()):
            setups[index] = replace(setups[index], epoch=next(epochs))
    for index in itertools.chain(*asked.values()):  # for a test that has no record
        setups[index] = replace(setups[index], epoch=next(epochs))
    lifetimes = tuple(
        _Process(worker).lifetimes(
            [each for each in tests if each.worker == worker and each.kept],
            [each for each in setups if each.worker == worker and each.epoch],
        )
        for worker in dict.fromkeys(test.worker for test in tests)
    )
    return replace(run, tests=tuple(map(_unmarked, tests)), scopes=tuple(setups), lifetimes=lifetimes)


def _unmarked(test: TestRecord) -> TestRecord:
    holders = (
        replace(each, mechanism=None) if each.mechanism == _REPLACED else each for each in test.holders
    )
    return replace(test, holders=tuple(holders)) if test.holders else test


def _is_repeat(scope: ScopeRecord, run: Run) -> bool:
    return bool(scope.outlived) and replace(scope, outlived=()) in run.scopes


class _Process:
    def __init__(self, worker: str | None) -> None:
        self._worker = worker
        self._sites: dict[Hashable, AllocationSite] = {}
        self._alive: dict[Hashable, dict[int, int]] = {}  # by the site's key, and then by epoch
        self._cohorts: list[Cohort] = []
        self._deaths: list[Death] = []

    def lifetimes(self, tests: Sequence[TestRecord], setups: Sequence[ScopeRecord]) -> Lifetimes:
        searched = {test.sweep: test for test in tests if test.kept and (test.kept.live or test.kept.native)}
        for test in tests:
            self._add_test(test, test.kept or Kept(), searched.get(test.sweep))
        for index, setup in enumerate(setups if tests else ()):
            later = (each.epoch - 1 for each in setups[index + 1 :] if each.name == setup.name)
            self._add_setup(
                setup, next(later, tests[-1].epoch + 1 if _lasts(setup, tests[-1]) else setup.epoch + 1)
            )
        pytests = sum(
            k.pytest if test.outcome == "passed" else k.output for test in tests if (k := test.kept)
        )
        return Lifetimes(
            self._worker, tuple(self._sites.values()), tuple(self._cohorts), tuple(self._deaths), pytests
        )

    def _add(self, key: Hashable, epoch: int, size: int, **fields: Any) -> None:
        if size > 0:
            number = self._sites[key].id if key in self._sites else len(self._sites)
            known = {name: value for name, value in fields.items() if value}
            self._sites[key] = replace(
                self._sites.get(key) or AllocationSite(number, number, number), **known
            )
            self._cohorts.append(Cohort(number, epoch, size, is_first="library" in fields))
            self._alive.setdefault(key, {})[epoch] = size

    def _add_test(self, test: TestRecord, kept: Kept, searched: TestRecord | None) -> None:
        sweep = test.sweep if test.sweep != test.nodeid else test.nodeid.partition("::")[0]
        self._free(sweep, test.epoch, kept.freed)
        self._add(("warm-up",), test.epoch, test.warmup or 0, library="warm-up")
        causes = {
            Cause.LIVE: kept.live,
            Cause.NATIVE: kept.native,
            Cause.UNKNOWN: kept.unknown,
            Cause.CYCLE: kept.cycle,
        }
        holders = [each for each in test.holders if each.memory != "gpu"]
        # A case without a reason for its unknown bytes had waited for a later case's search.
        if searched and searched.kept and kept.unknown_because is None:
            causes[Cause.NATIVE if searched.kept.native else Cause.LIVE] += causes.pop(Cause.UNKNOWN)
            holders = holders or [each for each in searched.holders if each.memory != "gpu"]
        places = {each.allocated_at for each in holders}
        unheld = [each for each in test.kept_sites if each.place not in places] or test.kept_sites
        live = causes.pop(Cause.LIVE) if holders else 0
        for holder in holders:
            size = live * holder.bytes // max(sum(each.bytes for each in holders), 1)
            self._add_held((sweep, holder.group), test.epoch, size, holder, test.kept_sites)
        for cause, size in causes.items():
            origin = min(unheld, key=lambda site: abs(site.bytes - size), default=None)
            because = (kept.unknown_because or _NOT_SEARCHED) if cause is Cause.UNKNOWN else None
            garbage = kept.garbage if cause is Cause.CYCLE else None
            fields = {"cause": cause.value, "origin": origin, "unknown_because": because, "cycle": garbage}
            self._add((sweep, cause), test.epoch, size, **fields)
            if cause is Cause.CYCLE:  # it was collected after each test
                self._kill((sweep, cause), test.epoch, size, Release.COLLECTION)

    def _add_held(self, key: Hashable, epoch: int, size: int, holder: Holder, sites: Sequence[Site]) -> None:
        if holder.mechanism == _REPLACED:
            size += self._kill(key, epoch, sum(self._alive.get(key, {}).values()))
            holder = replace(holder, mechanism=None)
        earlier = self._sites[key].holders[0].stored_at if key in self._sites else None
        holder = replace(holder, stored_at=holder.stored_at or earlier, bytes=1)
        place = holder.allocated_at
        bare = Site("compute", 0, place.file, place.line, place.code) if place else None
        origin = next((each for each in sites if place in (None, each.place)), bare)
        self._add(key, epoch, size, cause=Cause.LIVE.value, holders=(holder,), origin=origin)

    def _add_setup(self, setup: ScopeRecord, ended: int) -> None:
        for holder in setup.outlived:
            self._add_held(
                (setup.name.rpartition(".")[2], holder.group), setup.epoch, holder.bytes, holder, ()
            )
        rest = (setup.retained or 0) - sum(holder.bytes for holder in setup.outlived)
        holders = (Holder(setup.holder, setup.holder, 1),) if setup.holder else ()
        self._add(setup.epoch, setup.epoch, rest, cause=Cause.LIVE.value, holders=holders)
        self._kill(setup.epoch, ended, rest, Release.TEARDOWN)
        self._add(("warm-up",), setup.epoch, setup.warmup or 0, library="warm-up")

    def _free(self, sweep: str, epoch: int, size: int) -> None:
        """Frees older memory.

        A record does not say whose: its own sweep's if that had enough, else a holder's of that size.
        """
        held = {key: sum(own.values()) for key, own in self._alive.items()} if size else {}
        own = [key for key in held if isinstance(key, tuple) and key[0] == sweep and "::" in sweep]
        alike = [key for key in held if size / _SAME <= held[key] <= size * _SAME]
        for key in own if size <= _SAME * sum(held[key] for key in own) else alike[-1:]:
            size -= self._kill(key, epoch, size)
        if size > 0:
            self._add(("older",), 0, size)
            self._kill(("older",), epoch, size)

    def _kill(self, key: Hashable, epoch: int, most: int, by: Release = Release.PROGRAM) -> int:
        """Ends up to `most` bytes, the oldest first. Returns how many there were."""
        alive, left = self._alive.get(key, {}), most
        for born_in, size in _up_to(alive, most):
            self._deaths.append(Death(self._sites[key].id, born_in, epoch, size, by.value))
            left -= size
            if rest := alive.pop(born_in) - size:
                self._alive[key] = alive = {born_in: rest, **alive}
        return most - left


def _up_to(alive: dict[int, int], most: int) -> Iterator[tuple[int, int]]:
    for epoch, size in list(alive.items()):
        if most > 0:
            yield epoch, min(size, most)
        most -= size


def _lasts(setup: ScopeRecord, test: TestRecord) -> bool:
    """Whether its scope reaches that test."""
    asker = "".join(setup.requested_by[-1:]).partition("[")[0]
    file = asker.partition("::")[0]
    prefixes = {
        "package": file[: file.rfind("/") + 1],
        "module": f"{file}::",
        "class": f"{asker.rpartition('::')[0]}::",
    }
    return test.nodeid.startswith(prefixes.get(setup.scope, ""))
