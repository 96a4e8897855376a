"""What the page calls things: long ids, and which peak a figure is."""

from dataclasses import replace

from browsing import PHONE, in_mib, names, plot, traces, words
from harness import MiB
from playwright.sync_api import expect
from records import case, judged, run_of

from pytest_hostmem._report.judging import against
from pytest_hostmem._verdicts.baseline import Baseline

SWEEP = "tests/ttnn/unit_tests/operations/ccl/test_all_gather.py::test_all_gather"


def gather(parameters):
    return replace(case("", 100), nodeid=f"{SWEEP}[silicon_arch_name=wormhole_b0-{parameters}]", sweep=SWEEP)


def tick_labels(page):
    return plot(page, "Host peak of each case").locator(".ytick text").all_text_contents()


def test_long_ids_are_short_and_distinct_on_a_phone(show):
    cases = [
        gather(f"num_links={n}-buffer_type=BufferType.{kind}") for n in (1, 2) for kind in ("DRAM", "L1")
    ]
    page = show(run_of(*cases), **PHONE)
    assert tick_labels(page) == ["num_links=1-DRAM", "num_links=1-L1", "num_links=2-DRAM", "num_links=2-L1"]
    expect(names(page).first).to_have_text("test_all_gather.py::test_all_gather[num_links=1-DRAM]")
    page.get_by_label("Filter the tests").fill("wormhole BufferType.L1")
    expect(names(page)).to_have_count(2)
    names(page).first.click()
    expect(page.locator("#test-name")).to_have_text(cases[1].nodeid)


def test_labels_that_differ_only_in_the_middle_are_numbered(show):
    page = show(run_of(*(gather(f"{'a' * 30}{n}{'z' * 30}") for n in range(3))), **PHONE)
    assert [label[:4] for label in tick_labels(page)] == ["1. a", "2. a", "3. a"]


def test_a_live_peak_is_called_so_and_the_model_is_drawn_among_live_peaks(show):
    def sweep(scale):
        return [
            case(f"test_x[{n}]", scale * n + 20, live_peak=scale * n * MiB, params={"n": n}, factors={"n": n})
            for n in (1, 2, 4, 8)
        ]

    page = show(against(Baseline(run_of(*sweep(50))), judged(*sweep(100))))
    assert "live host peak 400 MiB 800 MiB" in words(page.locator("#change-table"))
    expect(page.locator("#test-table thead")).to_contain_text("Host live before")
    assert in_mib(traces(page, "Host peak against size")["case's live peak"]["y"]) == [100, 200, 400, 800]
    expect(page.locator("#findings code").first).to_have_text("hostmem baseline --output FILE")
