"""Runs made of records, for the tests of what reads them."""

from pathlib import Path

from harness import MiB

from pytest_hostmem._model.edges import Edge, Via
from pytest_hostmem._model.holder import Holder
from pytest_hostmem._model.place import Place, Site
from pytest_hostmem._model.records import Finding, Kept, Policy, Run, TestRecord
from pytest_hostmem._report.judging import failed_sweeps, judge
from pytest_hostmem._storage.upgrade import with_lifetimes

FORMAT_1 = Path(__file__).parent / "data" / "format-1.json"

# Markup in every language that a report is written in.
HOSTILE = (
    "</script><img src=x onerror=alert(1)><b>bold</b>&amp;{{7*7}}%{x}|`tick`|[a](//b.invalid)@team\\|"
    "\x1b[31m\r\n\u202e\udcff"
)


def case(name, peak_mib=64, outcome="passed", **fields):
    nodeid = f"test_it.py::{name}"
    peak = None if peak_mib is None else round(peak_mib * MiB)
    defaults = {"retained": 0, "host_start": 100 * MiB, "started": 1.8e9, "duration": 0.1}
    return TestRecord(nodeid, nodeid.partition("[")[0], outcome, peak=peak, **defaults | fields)


def run_of(*tests, **fields):
    """What each test kept becomes a cohort, as when an older run is read."""
    return with_lifetimes(Run(tests=tests, **fields))


def judged(*tests, strict=False, **fields):
    return judge(run_of(*tests, policy=Policy(strict=strict), **fields))


def failing(*tests, strict=False):
    return [group.subject for group in failed_sweeps(run_of(*tests, policy=Policy(strict=strict)))]


def keeper(name, kept, **fields):
    """A case that retained what `kept` says."""
    return case(name, kept=kept, retained=kept.live + kept.native + kept.unknown + kept.cycle, **fields)


def sweep(kept, name="t", **fields):
    return [keeper(f"{name}[{n}]", each, **fields) for n, each in enumerate(kept)]


def holder(*steps, mib=8, **fields):
    """Its group is the root, which is all that one case may be able to tell."""
    root, *names = steps[0].split(".")
    start = Edge(Via.FIXTURE, root.removeprefix("fixture ")) if " " in root else Edge(Via.MODULE, root)
    edges = (start, *(Edge(Via.ATTRIBUTE, name) for name in names))
    beyond = tuple(Edge(Via.ITEM) for _ in steps[1:])
    return Holder("".join(steps), steps[0], round(mib * MiB), edges=edges, beyond=beyond, **fields)


def leak(name="test_x", root="m.CACHE", cases=6, mib=8, held=None, **fields):
    """A sweep whose every case adds to one container. `held` has further fields of its holders."""
    return [
        keeper(
            f"{name}[{n}]",
            Kept(live=round(mib * MiB)),
            holders=(holder(root, f"[{n}]", mib=mib, **held or {}),),
            **fields,
        )
        for n in range(cases)
    ]


def hostile_run():
    place = Place(HOSTILE, 3, HOSTILE)
    test = case(
        f"test_x[{HOSTILE}]",
        worker=HOSTILE,
        sites=(Site(HOSTILE, 64 * MiB, HOSTILE, 3, HOSTILE, HOSTILE, HOSTILE, (place,)),),
        params={HOSTILE: HOSTILE},
        unmeasured={HOSTILE: HOSTILE},
    )
    finding = Finding("budget", test.nodeid, MiB, HOSTILE, HOSTILE, True, site=place, worker=HOSTILE)
    texts = {HOSTILE: HOSTILE}
    return run_of(
        test,
        findings=(finding,),
        warnings=(HOSTILE,),
        unmeasured=texts,
        machine=texts,
        sources={HOSTILE: {"3": HOSTILE}},
    )
