"""The end of the run: what is still held, and figures that add up."""

from dataclasses import replace

from harness import MiB, mib
from records import holder, judged, keeper, leak

from pytest_hostmem._leaks.growth import Evidence
from pytest_hostmem._model.device import DeviceUsage
from pytest_hostmem._model.records import Kept
from pytest_hostmem._report.markdown import render_markdown
from pytest_hostmem._report.terminal import summary
from pytest_hostmem._verdicts.balance import balances


def in_turn(*tests, between=0):
    """Each test starts where the one before it ended, and `between` MiB higher."""
    level, timed = 100 * MiB, []
    for test in tests:
        timed.append(replace(test, host_start=level))
        level += test.retained - test.kept.cycle + (test.warmup or 0) - test.kept.freed + between * MiB
    return timed


def loads(name="test_loads", mib=174, root="m.MODEL"):
    return keeper(name, Kept(live=mib * MiB), holders=(holder(root, mib=mib),))


def holdings(run):
    (balance,) = run.balances
    return [(each.bytes / MiB, each.holder, each.brought_by.rpartition("::")[2]) for each in balance.holdings]


def test_what_is_held_is_listed_largest_first_and_adds_up_to_the_rise():
    garbage = keeper("test_cycle", Kept(cycle=50 * MiB), warmup=30 * MiB)
    run = judged(*in_turn(*leak(), loads(), garbage, between=1))
    assert holdings(run) == [(174, "m.MODEL", "test_loads"), (48, "m.CACHE", "test_x[0]")]
    (balance,) = run.balances
    assert (balance.rise, balance.warmup, balance.remainder) == (259 * MiB, 30 * MiB, 7 * MiB)
    sums = (
        "the process grew by 259 MiB: 222 MiB is still held, 30 MiB is warm-up and other memory grew by 7 MiB"
    )
    assert summary(run, width=120)[-5:-2] == [
        "host held  at the end of the run",
        "  174 MiB  m.MODEL, left by test_it.py::test_loads",
        f"in all, {sums}",
    ]
    assert "   48 MiB  m.CACHE, left by test_it.py::test_x[0] and 5 other tests" in summary(run, verbosity=1)
    assert sums in render_markdown(run)
    assert "| 174 MiB | `m.MODEL` | `test_it.py::test_loads` |" in render_markdown(run)


def test_a_pinned_pools_free_cache_is_listed_as_far_as_the_process_has_grown():
    cached = DeviceUsage(pinned_cached=64 * MiB)
    tests = [replace(keeper(f"test_{n}", Kept()), device=cached) for n in range(3)]
    run = judged(*in_turn(*tests, between=64))
    assert holdings(run) == [(128, "the pinned pools' free cache", "test_2")]
    assert run.balances[0].remainder == 0


def test_what_a_later_test_freed_is_not_held():
    run = judged(
        *in_turn(loads(), loads("test_table", 20, "m.TABLE"), keeper("test_frees", Kept(freed=174 * MiB)))
    )
    assert holdings(run) == [(20, "m.TABLE", "test_table")]
    assert (run.balances[0].rise, run.balances[0].remainder) == (20 * MiB, 0)


def test_blocks_that_fill_older_free_heap_leave_no_remainder():
    run = judged(*in_turn(loads(), loads("test_table", 20, "m.TABLE"), between=-15))

    def balance(free_heap):
        changed = replace(run, lifetimes=(replace(run.lifetimes[0], free_heap=free_heap * MiB),))
        (own,) = balances(changed, Evidence(changed))
        return own.freed / MiB, own.remainder / MiB

    assert [balance(each) for each in (-40, -10, 5)] == [(15, 0), (10, -5), (0, -15)]


def test_a_holder_that_was_emptied_is_brought_in_by_the_test_that_fills_it_again():
    frees = keeper("test_frees", Kept(freed=174 * MiB))
    assert holdings(judged(*in_turn(loads(), frees, loads("test_again", 20)))) == [
        (20, "m.MODEL", "test_again")
    ]


def test_freeing_what_is_older_than_the_run_is_a_term_of_its_own():
    (balance,) = judged(*in_turn(loads(), keeper("test_frees", Kept(freed=40 * MiB)))).balances
    assert (balance.rise, balance.holdings[0].bytes, balance.freed) == (134 * MiB, 174 * MiB, 40 * MiB)


def test_cases_before_the_search_added_to_the_holder_that_it_found():
    early = [keeper(f"test_x[{n}]", Kept(unknown=8 * MiB)) for n in range(2)]
    assert holdings(judged(*in_turn(*early, *leak()[2:]))) == [(48, "m.CACHE", "test_x[0]")]


def test_each_process_has_its_own_balance():
    tests = [replace(loads(mib=size), worker=worker) for worker, size in (("gw0", 20), ("gw1", 30))]
    run = judged(*tests)
    assert [(balance.worker, balance.rise / MiB) for balance in run.balances] == [("gw0", 20), ("gw1", 30)]
    assert summary(run)[-1] == "in all, gw1 grew by 30 MiB: 30 MiB is still held"


def test_the_summary_still_fits_one_screen():
    tests = [
        test for n in range(12) for test in (*leak(f"t{n}", f"m.C{n}"), loads(f"l{n}[0]", 100, f"m.M{n}"))
    ]
    lines = summary(judged(*in_turn(*tests)))
    assert len(lines) <= 22
    assert any("held  at the end" in line for line in lines)


def test_of_what_the_last_teardown_frees_only_the_wide_fixtures_own_is_held(suite):
    suite.write("""
        @pytest.fixture(scope="session")
        def log():
            return []

        class TestIt:
            @classmethod
            def setup_class(cls):
                cls.table = np.ones(40 * MiB, "u1")

            @classmethod
            def teardown_class(cls):
                del cls.table, cls.result

            def test_first(self, log):
                type(self).result = np.ones(50 * MiB, "u1")
                log.append(np.ones(60 * MiB, "u1"))

            def test_last(self): pass
    """)
    (balance,) = suite.measure().run["balances"]
    log, table = (each["holder"] for each in balance["holdings"] if each["bytes"] > 10 * MiB)
    assert (log, table, balance["rise"]) == ("fixture log", "test_it.TestIt.table", mib(100))
