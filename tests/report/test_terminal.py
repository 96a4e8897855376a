"""The summary of a run with no marker and long ids, at 80 columns."""

from dataclasses import replace

import pytest
from harness import MiB
from records import case, hostile_run, judged, leak, run_of

from pytest_hostmem._fit.peak import with_peak
from pytest_hostmem._model.balance import Balance, Holding
from pytest_hostmem._model.place import Site
from pytest_hostmem._model.records import Finding, ScopeRecord
from pytest_hostmem._report.markdown import render_markdown
from pytest_hostmem._report.terminal import summary
from pytest_hostmem._report.wording.balance import equation

FILE = "tests/ttnn/unit_tests/operations/ccl/test_all_gather.py"
SWEEP = f"{FILE}::test_all_gather_on_t3000_post_commit"


def gather(n, buffer, **fields):
    config = f"mem_config=MemoryConfig(memory_layout=INTERLEAVED,buffer_type=BufferType.{buffer})"
    sites = (
        Site("comparison", 92 * n * MiB, FILE, 41, "comp_pcc(golden, out)", "numpy.corrcoef"),
        Site("input", 8 * n * MiB, FILE, 30, "torch.rand(shape)"),
    )
    nodeid = f"{SWEEP}[silicon_arch_name=wormhole_b0-n={n}-{config}-enable_async=True]"
    return replace(case("", 100 * n, sites=sites, **fields), nodeid=nodeid, sweep=SWEEP)


CASES = [gather(n, buffer) for n in (1, 2, 3) for buffer in ("DRAM", "L1")]


def test_cases_are_told_apart_and_their_top_site_is_named_once():
    assert summary(replace(judged(*CASES), savings=()), width=80)[:10] == [
        "6 tests measured, no findings",
        "host peak  largest tests",
        "  300 MiB  test_all_gather_on_t3000_post_commit[n=3-buffer_type=BufferType.DRAM]",
        "      92%  comparison  test_all_gather.py:41  comp_pcc(golden, out)",
        "  300 MiB  test_all_gather_on_t3000_post_commit[n=3-buffer_type=BufferType.L1]",
        "  200 MiB  test_all_gather_on_t3000_post_commit[n=2-buffer_type=BufferType.DRAM]",
        "  200 MiB  test_all_gather_on_t3000_post_commit[n=2-buffer_type=BufferType.L1]",
        "  100 MiB  test_all_gather_on_t3000_post_commit[n=1-buffer_type=BufferType.DRAM]",
        "host peak  largest sweeps",
        "  300 MiB  test_all_gather.py::test_all_gather_on_t3000_post_commit (6 cases)",
    ]


@pytest.mark.parametrize("width", [80, 100, 240])
@pytest.mark.parametrize("shown_above", [False, True])
def test_a_troubled_run_fits_one_screen_and_still_names_the_top_site(width, shown_above):
    over = [replace(test, budgets={"peak": MiB}, outcome="failed", over_budget=True) for test in CASES]
    leaks = [test for n in range(5) for test in leak(f"test_{'long_' * 25}{n}", f"m.CACHE{n}", mib=20)]
    run = judged(*over, *leaks, warnings=("a warning " * 12,), unmeasured={"gpu": "no driver"})
    lines = summary(run, width=width, shown_above=shown_above)
    assert len(lines) <= 22
    assert max(map(len, lines)) <= width
    assert [line for line in lines if line.startswith("      92%") and "comp_pcc(golden, out)" in line]


def test_ids_stay_whole_where_there_is_room_with_vv_and_for_a_killed_test():
    assert CASES[-1].nodeid in "\n".join(summary(judged(*CASES), width=240))
    assert CASES[-1].nodeid in "\n".join(summary(judged(*CASES), width=80, verbosity=2))
    assert CASES[-1].nodeid in "\n".join(summary(judged(replace(CASES[-1], outcome="killed")), width=80))


def test_an_id_in_a_sentence_keeps_what_tells_it_from_its_siblings():
    lines = summary(with_peak(judged(*CASES[:-1])), width=80)
    assert lines[-1].startswith("the run's host peak was") and lines[-1].endswith("[n=3-DRAM]")


def test_a_size_is_not_broken_over_two_lines():
    lines = summary(run_of(warnings=("x" * 66 + " 303 MiB",)), width=80)
    assert lines[-1] == "  303 MiB"


def test_a_rerun_is_not_another_test():
    assert summary(run_of(case("t", outcome="rerun"), case("t")))[0] == "1 test measured, no findings"


def test_a_row_that_is_left_out_gets_no_column():
    tests = [case(f"t{n}", 100 - n, sites=CASES[0].sites, children_peak=(n == 4) * MiB) for n in range(5)]
    assert "children's peak" in summary(run_of(*tests), width=80)[1]
    crowded = summary(run_of(*tests, warnings=("word " * 40, "more " * 40, "last " * 40)), width=80)
    assert crowded[1] == "host peak  largest tests"


def test_a_file_and_its_classes_have_one_row_of_collection():
    of_the_file = ScopeRecord("test_it.py", "collection", peak=0, retained=0, warmup=25 * MiB)
    of_a_class = replace(of_the_file, peak=MiB, warmup=0)
    lines = summary(run_of(*CASES, scopes=(of_the_file, of_a_class)), verbosity=1)
    (row,) = (line for line in lines if "(collection)" in line)
    assert "25 MiB" in row


def test_lines_to_paste_are_neither_wrapped_nor_shortened():
    to_paste = [
        f"  hostmem_accept = growth {SWEEP}",
        f"{' ' * 19}churn {SWEEP}",
        f"@pytest.mark.hostmem({'a, ' * 99})",
    ]
    finding = Finding("growth", SWEEP, MiB, "it grows", "\n".join(to_paste))
    assert summary(run_of(*CASES, findings=(finding,)), width=80)[3:6] == [f"  {line}" for line in to_paste]


def test_each_figure_names_its_memory():
    on_gpu = (Site("compute", 4096 * MiB, "t.py", 7, "model(x)"),)
    run = judged(case("t", 2, gpu_peak=4096 * MiB, gpu_sites=on_gpu), case("u", 64, retained=8 * MiB))
    assert summary(replace(run, savings=()), width=80)[1:5] == [
        "host peak   GPU peak  host retained  largest tests",
        "    2 MiB      4 GiB            0 B  test_it.py::t",
        "     100%  of GPU: compute     t.py:7  model(x)",
        "   64 MiB          -          8 MiB  test_it.py::u",
    ]
    assert "| 4 GiB | 100% GPU compute `model(x)` at `t.py:7` |" in render_markdown(run)


def test_a_run_of_small_tests_without_findings_gets_a_few_lines():
    sites = (Site("input", 8 * MiB, "t.py", 3, "ones(n)"),)
    run = judged(*(case(f"t[{n}]", 4 * n, sites=sites) for n in range(1, 8)))
    assert summary(run, width=80) == [
        "7 tests measured, no findings",
        "host peak  largest tests",
        "   28 MiB  test_it.py::t[7]",
    ]
    assert "host peak  largest sweeps" in summary(run, verbosity=1)


def holding_at_the_end(*holdings, **fields):
    rise = sum(holding.bytes for holding in holdings)
    return run_of(*CASES, balances=(Balance(None, rise, holdings),), **fields)


def test_no_test_is_blamed_for_what_pytest_keeps_of_every_one():
    reports = Holding(36 * MiB, "pytest", "t.py::t[4914]", tests=6358)
    assert "host held" not in "".join(summary(holding_at_the_end(reports)))
    in_full = summary(holding_at_the_end(reports), verbosity=1)
    assert "   36 MiB  the records of pytest and its plugins, left by 6358 tests" in in_full
    loud = holding_at_the_end(replace(reports, tests=1))
    assert "   36 MiB  the records of pytest and its plugins, left by t.py::t[4914]" in summary(loud)


@pytest.mark.parametrize("warning", ["word " * words for words in (1, 20, 40)])
@pytest.mark.parametrize("count", range(4))
def test_a_holding_is_never_cut_in_the_middle_of_its_sentence(warning, count):
    holdings = [
        Holding(99 * MiB, "live", test.nodeid, tests=1, holder="models.REGISTRY") for test in CASES[:3]
    ]
    lines = summary(holding_at_the_end(*holdings, warnings=(warning,) * count), width=80)
    assert "   99 MiB  models.REGISTRY" in lines
    assert all(line.endswith("]") for line in lines if "left by" in line)
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize("holder", [None, "fixture weights"])
def test_a_fixture_is_named_once(holder):
    run = holding_at_the_end(Holding(40 * MiB, "live", "weights", "session", holder=holder))
    assert "   40 MiB  the session-scoped fixture weights" in summary(run)


@pytest.mark.parametrize(
    ("freed", "remainder", "text"),
    [
        (
            6,
            2,
            "grew by 32 MiB: 36 MiB is still held, tests freed or reused 6 MiB of older memory "
            "and other memory grew by 2 MiB",
        ),
        (0, -2, "grew by 34 MiB: 36 MiB is still held and other memory shrank by 2 MiB"),
        (50, 0, "shrank by 14 MiB: 36 MiB is still held and tests freed or reused 50 MiB of older memory"),
    ],
)
def test_the_sum_at_the_end_has_no_negative_size(freed, remainder, text):
    held = (Holding(36 * MiB, "live", "t"),)
    balance = Balance("gw0", (36 - freed + remainder) * MiB, held, 0, freed * MiB, remainder * MiB)
    assert equation(balance) == f"gw0 {text}"


def test_the_markdown_names_the_top_site_and_shortens_long_ids():
    row = next(line for line in render_markdown(judged(*CASES)).splitlines() if "300 MiB" in line)
    assert (
        "`test_all_gather.py::test_all_gather_on_t3000_post_commit[n=3-buffer_type=BufferType.DRAM]`" in row
    )
    assert f"92% comparison `comp_pcc(golden, out)` at `{FILE}:41`" in row


@pytest.mark.parametrize("verbosity", [0, 1, 2])
def test_users_text_cannot_move_the_cursor(verbosity):
    assert all(line.isprintable() for line in summary(hostile_run(), verbosity=verbosity, width=80))
