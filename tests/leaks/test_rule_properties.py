"""The rule and the figures, against a naive model that keeps a list of every live block."""

import collections

import pytest
from harness import MiB
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lifetimes import Story, told

seeded = settings(derandomize=True, deadline=None, max_examples=120, database=None)

# Each says how many of a site's blocks may be alive after the nth case. The oldest go first.
LEAKS = {"all": lambda n, k: n + 1, "every other": lambda n, k: n // 2 + 2}
BOUNDED = {"the latest few": lambda n, k: k, "emptied now and then": lambda n, k: n % k + 1}

holders = st.tuples(st.sampled_from([*LEAKS, *BOUNDED]), st.integers(1, 5), st.integers(1, 32))
sweeps = st.tuples(st.integers(15, 41), st.lists(holders, min_size=1, max_size=4))


def play(count, kinds, **fields):
    """The story, each holder's live blocks, and by how much each holder rose in each case."""
    story = Story()
    sites = [story.site(f"m.H{index}") for index in range(len(kinds))]
    alive, rises = [collections.deque() for _ in kinds], []
    for n in story.cases(count, **fields):
        before = [sum(each.bytes for each in blocks) for blocks in alive]
        for site, blocks, (kind, bound, size) in zip(sites, alive, kinds, strict=True):
            blocks.append(story.keep(site, size))
            while len(blocks) > (LEAKS | BOUNDED)[kind](n, bound):
                story.free(blocks.popleft())
        rises.append(
            [sum(each.bytes for each in blocks) - was for blocks, was in zip(alive, before, strict=True)]
        )
    leaked = {
        f"m.H{index}": sum(each.bytes for each in blocks)
        for index, (blocks, (kind, _, _)) in enumerate(zip(alive, kinds, strict=True))
        if kind in LEAKS
    }
    return story, leaked, rises


@seeded
@given(sweeps)
def test_a_sweep_fails_for_exactly_what_its_leaking_holders_have(sweep):
    story, leaked, _ = play(*sweep)
    found = [(finding.total, finding.failed, finding.frees) for finding in told(story).findings]
    assert found == ([(sum(leaked.values()), True, max(leaked.values()))] if leaked else [])


@seeded
@given(sweeps)
def test_each_site_retains_its_own_rise_whatever_the_others_free(sweep):
    story, _, rises = play(*sweep)
    figures = [(test.retained, test.kept.freed) for test in told(story).tests]
    assert figures == [(sum(max(r, 0) for r in own), sum(max(-r, 0) for r in own)) for own in rises]


@seeded
@given(sweeps, st.floats(0.5, 2).filter(lambda factor: abs(factor - 1) > 0.01))
@example((15, [("emptied now and then", 4, 56)]), 1.5)
def test_a_budget_breaks_at_its_own_size(sweep, factor):
    average = sum(play(*sweep)[1].values()) / sweep[0]
    story, leaked, _ = play(*sweep, budgets={"growth": average * factor})
    assert any(finding.failed for finding in told(story).findings) == (bool(leaked) and factor < 1)


@seeded
@given(sweeps)
def test_the_balance_has_all_that_is_alive_and_no_remainder(sweep):
    story, leaked, rises = play(*sweep)
    (balance,) = told(story).balances
    held = {each.holder: each.bytes for each in balance.holdings}
    assert (balance.rise, balance.remainder) == (sum(map(sum, rises)), 0)
    assert leaked.items() <= held.items() and sum(held.values()) == balance.rise


@seeded
@given(st.integers(6, 30), st.integers(2, 4), st.randoms(use_true_random=False))
def test_a_leak_is_the_same_however_the_cases_are_dealt_to_workers(count, workers, random):
    stories = [Story(f"gw{index}") for index in range(workers)]
    sites = [(story.site("m.KEPT"), story.site("m.SLOT")) for story in stories]
    latest = {}
    for n in random.sample(range(count), count):
        story, (kept, slot) = stories[index := random.randrange(workers)], sites[index]
        story.test(f"t[{n}]")
        story.keep(kept, 2)
        if index in latest:
            story.free(latest[index])
        latest[index] = story.keep(slot, 50)
    (finding,) = told(*stories).findings
    assert (finding.holder, finding.bytes) == ("m.KEPT[0]", pytest.approx(2 * MiB))
