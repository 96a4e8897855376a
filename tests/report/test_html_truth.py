"""The page says what the saved run says, and keeps the reader's place."""

from dataclasses import replace

import pytest
from browsing import PHONE, in_mib, names, plot, traces, words
from harness import MiB, Suite
from playwright.sync_api import expect
from records import case, judged, leak, run_of

from pytest_hostmem._model.accumulation import StepLevel, Steps
from pytest_hostmem._model.baseline import Change, Comparison
from pytest_hostmem._model.place import Place, Site
from pytest_hostmem._model.sizes import format_size
from pytest_hostmem._report.judging import against
from pytest_hostmem._report.markdown import render_markdown
from pytest_hostmem._storage.files import load_run
from pytest_hostmem._verdicts.baseline import Baseline

TIMELINE, HOST_PEAK = "Memory over the run", "Who held the host peak"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("real"))
    suite.write("TABLE = b'x' * (9 << 20)", "site-packages/heavy.py")
    suite.write("""
        sys.path.insert(0, "site-packages")

        @pytest.fixture(scope="session")
        def spiky():
            np.ones(200 * MiB, "u1")

        def make(depth):
            return make(depth - 1) if depth else np.ones(20 * MiB, "u1")

        def third(): return make(9)
        def second(): return third()
        def first(): return second()

        def test_deep():
            one = first()
            other = first()

        def test_innocent(spiky): pass

        def test_imports():
            import heavy
    """)
    suite.measure()
    return suite, load_run(suite.path / "run.json")


def test_the_figures_are_those_of_the_saved_run(show, real):
    suite, run = real
    page = show(run)
    assert max(traces(page, TIMELINE)["host", "y"]["y"]) == pytest.approx(run.peak, abs=1024)
    assert words(page.locator("#run-peak")).endswith(
        f"was {format_size(run.peak)}, during the setup of the fixture spiky"
    )
    (scope,) = (each for each in run.scopes if each.name == "spiky")
    assert words(page.locator("#spikes li").first).startswith(
        f"host {format_size(scope.peak)} the fixture spiky"
    )
    assert run.savings[0].subject == "spiky"
    expect(page.locator("#savings li b")).to_have_text(
        ["maybe " * each.at_most + format_size(each.bytes) for each in run.savings]
    )
    for test in run.tests:
        cells = page.locator("#test-table tr", has_text=test.nodeid).locator(".number").all_inner_texts()
        assert cells[:2] == [format_size(test.peak), format_size(test.retained)]

    names(page).filter(has_text="test_imports").click()
    site = run.tests[-1].warmup_sites[0]
    row = page.locator("dialog tr", has_text=f"test_it.py:{suite.line_of('import heavy')}")
    expect(row.locator("td").nth(1)).to_have_text(format_size(site.bytes))


def test_a_flame_graph_has_each_of_the_tests_own_lines_and_follows_the_arrow_keys(show, real):
    suite, run = real
    page = show(run, "#test=test_it.py::test_deep")
    graph, status = plot(page, HOST_PEAK), page.locator("dialog").get_by_role("status").first
    reached = []
    for key in ("ArrowDown", "ArrowRight"):
        graph.press(key)
        reached.append(words(status))
    lines = [suite.line_of(f"{name} = first()") for name in ("one", "other")]
    assert sorted(reached) == sorted(f"first() · test_it.py:{line}: 20 MiB" for line in lines)
    graph.press("ArrowUp")
    expect(page.get_by_role("button", name="Whole graph").last).to_be_disabled()


def test_a_flame_graph_finds_the_names_of_the_findings_and_grows_against_a_small_baseline(show):
    callers = (Place("t.py", 2, "check()"),)
    sites = (
        Site("compute", 300 * MiB, "t.py", 7, "spread(x)", "numpy.nanvar", callers=callers),
        Site("input", 101 * MiB, "t.py", 5, "load()"),
    )
    saved = tuple(Site("compute", 100 * MiB, "t.py", code=code) for code in ("spread(x)", "load()"))
    change = Change("test_it.py::t", None, "peak", 200 * MiB, 401 * MiB, "regressed", before_sites=saved)
    page = show(
        run_of(case("t", 401, sites=sites), baseline=Comparison(changes=(change,))), "#test=test_it.py::t"
    )
    expect(plot(page, HOST_PEAK)).to_contain_text("+200 MiB spread(x)")
    expect(plot(page, HOST_PEAK).locator(".slice", has_text="load()")).to_have_text("load() · t.py:5")
    for name in ("numpy", "numpy.nanvar"):
        page.get_by_label(f"Search: {HOST_PEAK}").fill(name)
        expect(page.locator("dialog").get_by_role("status")).to_have_text("Matches hold 300 MiB, 75%.")


def test_a_regression_in_growth_is_in_the_baseline_section_and_on_its_cases(show):
    run = against(Baseline(run_of(*leak(mib=0, cases=12))), judged(*leak(mib=3, cases=12)))
    assert "**Regressed:** `test_it.py::test_x`" in render_markdown(run)
    page = show(run)
    expect(page.locator("#baseline")).to_contain_text("1 regression in growth")
    expect(page.locator("#baseline")).to_contain_text("Regressed test_it.py::test_x")
    names(page).first.click()
    expect(page.locator("dialog .links").first).to_contain_text("passed (its sweep failed)")
    expect(page.locator("dialog .finding.failed")).to_be_visible()


def test_only_peaks_that_are_in_view_are_listed(show):
    samples = tuple(
        (time, mib * MiB, None, None, None) for time, mib in ((0, 100), (1, 600), (2, 100), (10, 100))
    )
    tests = (
        case("early", 500, started=0, duration=10, timeline=samples),
        case("late", 50, started=10, duration=2),
    )
    page = show(run_of(*tests), "#zoom=5-12")
    expect(page.locator("#spikes a")).to_have_text(["test_it.py::late"])
    page.get_by_role("button", name="Whole run").click()
    expect(page.locator("#spikes a")).to_have_text(["test_it.py::early", "test_it.py::late"])


def test_the_filter_finds_a_name_as_the_terminal_shortens_it(show):
    page = show(
        run_of(*(case(f"test_gather[arch=b0-n={n}-type=Buffer.{b}-on]") for n in (1, 2) for b in ("A", "L1")))
    )
    for typed in ("test_gather[n=2-type=Buffer.L1]", "test_it.py::test_ga...er[n=2-L1]"):
        page.get_by_label("Filter the tests").fill(typed)
        expect(names(page)).to_have_text(["test_it.py::test_gather[arch=b0-n=2-type=Buffer.L1-on]"])


def test_the_readers_place_outlasts_a_link_a_reload_and_back(show):
    page = show(
        run_of(*(case(f"t[{n}]", 99 - n, started=n, duration=1) for n in range(60))), "#filter=nothing"
    )
    page.get_by_role("button", name="Zoom in").click()
    expect(page.locator("#spikes a").first).to_have_text("test_it.py::t[15]")
    page.get_by_label("Filter the tests").fill("")
    page.locator("#spikes a").first.click()
    expect(page.locator("dialog")).to_be_visible()
    assert "filter" not in page.url
    page.keyboard.press("Escape")
    page.wait_for_url(lambda url: "test=" not in url)

    page.get_by_role("button", name="Next").click()
    page.get_by_role("button", name="Dark").click()
    page.reload()
    expect(page.locator("#test-table [role=status]")).to_have_text("26 to 50 of 60 tests")
    expect(page.locator("#spikes a").first).to_have_text("test_it.py::t[15]")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")

    page.wait_for_selector("html[data-drawn]")
    (link := page.get_by_role("link", name="Sweeps")).press("Enter")
    expect(page.locator("#sweep-choice")).to_be_focused()
    page.go_back()
    expect(link).to_be_focused()


def test_a_phone_shows_the_sweeps_name_and_the_sorted_column(show):
    name = f"test_{'long_' * 12}name"
    test = replace(case(f"{name}[0]", 1), gpu_peak=900 * MiB, pinned_peak=MiB, expected=MiB)
    page = show(run_of(test), **PHONE)
    for shown in (page.locator("th[aria-sort]"), page.locator("#sweep > .name", has_text=name)):
        box = shown.bounding_box()
        assert 0 < box["x"] < box["x"] + box["width"] < 360


def test_memory_is_drawn_against_the_marked_steps(show):
    levels = tuple(
        StepLevel(step, (100 + 2 * step) * MiB, gpu=500 * MiB + step * MiB) for step in (0, 5, 9, 25)
    )
    steps = Steps(25, 5, {"host": 2 * MiB, "gpu": MiB}, levels)
    test = case("t", 50, steps=steps, budgets={"step_growth": MiB // 2}, gpu_peak=25 * MiB)
    page = show(run_of(test), "#test=test_it.py::t")
    drawn = traces(page, "Memory after each step")
    assert {name: (each["x"], in_mib(each["y"])) for name, each in drawn.items()} == {
        "host": ([0, 5, 9, 25], [-10, 0, 8, 40]),
        "GPU": ([0, 5, 9, 25], [-5, 0, 4, 20]),
        "budget": ([5, 25], [0, 10]),
    }
    expect(page.locator("dialog")).to_contain_text("keeps 2 MiB of host memory and 1 MiB of GPU memory")


def test_collection_has_a_name_outside_the_root(suite, tmp_path_factory):
    library = Suite(tmp_path_factory.mktemp("library"))
    library.write("", "lib/__init__.py")
    library.write("DATA = np.ones(8 * MiB, 'u1')\ndef test_it(): pass", "lib/test_data.py")
    suite.write("[pytest]", "pytest.ini")
    result = suite.measure("--pyargs", "lib.test_data", env={"PYTHONPATH": str(library.path)})
    assert [scope["name"] for scope in result.run["scopes"]] == [result.tests[0]["nodeid"].partition("::")[0]]
