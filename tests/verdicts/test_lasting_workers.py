"""Verdicts on workers that last through a sweep, from made-up records."""

import pytest
from harness import MiB
from records import holder, judged, keeper

from pytest_hostmem._model.children import Child
from pytest_hostmem._model.place import Site
from pytest_hostmem._model.records import Kept

START, TRICKLE = (45, 0), (0.1, 0)


def job(number, rise, in_blocks, count=1, *, has_holder, **fields):
    line = Site("input", round(in_blocks * MiB), "work.py", 7)
    worker = Child("worker 0", 8 * MiB, kept_sites=(line,) * bool(in_blocks))
    held = (holder("work.KEPT", "[0]", allocated_at=line.place),) * (has_holder and number > 1)
    kept = Kept(children=round(rise * MiB), child_count=count)
    return keeper(f"t[{number}]", kept, child_processes=(worker,), child_holders=held, **fields)


def growth(*steps, has_holder=False, **fields):
    """Each step has the workers' rise, and what their new blocks kept, in MiB. It may add their number."""
    cases = [job(number, *step, has_holder=has_holder, **fields) for number, step in enumerate(steps)]
    return [each for each in judged(*cases, strict=True).findings if each.kind == "growth"]


@pytest.mark.parametrize("budgets", [{}, {"growth": MiB}])
def test_their_start_is_no_growth(budgets):
    assert growth(START, *[TRICKLE] * 7, budgets=budgets) == []


def test_nor_is_what_each_loads_once():
    assert growth(*[(40, 40)] * 3, *[TRICKLE] * 9) == []


def copying(unfollowed=0, **fields):
    """As in Inductor's pool, where each case gives another forked worker its first job."""
    sites = (Site("forked", 16 * MiB), Site("imports", MiB), Site("unattributed", MiB // 2))
    kept = Kept(children=sum(site.bytes for site in sites), unfollowed=unfollowed, child_count=17)
    cases = [keeper(f"t[{number}]", kept, child_sites=sites, **fields) for number in range(10)]
    (finding,) = (each for each in judged(*cases, strict=True).findings if each.kind == "growth")
    return finding.failed, "copy pages" in finding.message


def test_the_pages_that_each_copies_are_named_and_fail_no_strict_run():
    assert copying() == (False, True)


def test_but_those_count_against_a_budget():
    assert copying(budgets={"growth": MiB}) == (True, True)


def test_copies_at_the_peak_do_not_explain_a_child_that_is_not_followed():
    assert copying(unfollowed=17 * MiB) == (False, False)


def test_a_long_trickle_is():
    (finding,) = growth(START, *[(0.5, 0)] * 60)
    assert (finding.total, finding.failed) == (30 * MiB, False)


def test_a_holder_that_never_lets_go_fails_a_strict_run():
    (finding,) = growth((53, 8), *[(8, 8)] * 7, has_holder=True)
    assert (finding.bytes, finding.failed) == (8 * MiB, True)


def test_one_that_has_begun_to_replace_its_entries_does_not():
    (finding,) = growth(*[(8, 8)] * 7, (0.1, 8), has_holder=True)
    assert not finding.failed


@pytest.mark.parametrize("before", [0, 3])
def test_free_heap_that_an_earlier_job_left_does_not_excuse_a_leak(before):
    (finding,) = growth(*[(8, 8)] * before, (0, 8), *[(8, 8)] * 6, has_holder=True)
    assert finding.failed


def test_a_full_cache_that_takes_one_larger_entry_is_no_leak():
    (finding,) = growth(*[(8, 8)] * 6, (0.1, 8), (16, 24), has_holder=True)
    assert not finding.failed


def test_a_pools_trickle_does_not_excuse_processes_that_are_left_running():
    steps = [(0.1 if number % 3 else 30, 0, 2 + number // 3) for number in range(12)]
    (finding,) = growth(*steps)
    assert finding.failed
