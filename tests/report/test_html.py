"""The HTML report, in a real Chromium."""

import random
from dataclasses import replace

import pytest
from browsing import in_mib, names, plot, point_at, traces
from harness import MiB
from playwright.sync_api import expect
from records import FORMAT_1, HOSTILE, case, hostile_run, run_of

from pytest_hostmem._model.device import DeviceUsage, DriverCalls
from pytest_hostmem._model.holder import Holder
from pytest_hostmem._model.place import Place, Site
from pytest_hostmem._model.records import Finding, Kept, LearnedModel, ScopeRecord
from pytest_hostmem._report.html import render_html
from pytest_hostmem._report.judging import against
from pytest_hostmem._report.text import printable
from pytest_hostmem._report.thinning import thin, thin_over_time
from pytest_hostmem._storage.files import load_run
from pytest_hostmem._verdicts.baseline import Baseline


def test_thinning_keeps_the_ends_and_the_top_of_every_stretch():
    rng = random.Random(0)
    for _ in range(200):
        values = rng.choices(range(rng.choice([1, 5, 10**6])), k=rng.randrange(1, 500))
        stretches = rng.randrange(1, 30)
        kept = thin(values, stretches)
        assert kept == sorted(set(kept)) and len(kept) <= 2 * stretches + 2
        assert (kept[0], kept[-1]) == (0, len(values) - 1)
        reach = len(values) // stretches + 1 if len(set(values)) > 1 else len(values)
        for index, value in enumerate(values):
            assert any(values[near] >= value for near in kept if abs(near - index) <= reach)


def test_thinning_over_time_keeps_a_sparse_stretch_and_a_spike_in_a_dense_one():
    times = [*range(1000), 50_000, 70_000, 100_000]
    values = [9 if time == 555 else time % 3 for time in times]
    kept = thin_over_time(times, values, 10)
    assert {555, 999, 1000, 1001, 1002} < set(kept) and len(kept) < 10


def test_a_real_run_leads_from_the_finding_to_the_line(suite, show):
    suite.write("""
        @pytest.mark.hostmem(expected=lambda size: size * MiB)
        @pytest.mark.parametrize("size", [32, 64])
        def test_copies(size):
            data = np.ones(size * MiB, np.uint8)
            twice = np.concatenate([data, data])
            time.sleep(0.05)
    """)
    assert suite.pytest("--hostmem-html=report.html").counts == {"failed": 2}
    page = show()
    expect(page.locator("#verdict")).to_have_text("2 findings fail the run.")
    card = page.locator("#findings .finding")
    expect(card.locator(".source .at")).to_contain_text("np.concatenate")
    expect(card.locator(".remedy")).to_be_visible()
    bars = traces(page, "Host peak of each case")
    assert in_mib(bars["copy"]["x"]) == pytest.approx([64, 128], abs=8)
    assert in_mib(bars["expected"]["x"]) == [32, 64] and in_mib(bars["allowed"]["x"]) == [56, 96]

    card.get_by_role("link", name="Open the test").click()
    expect(page.locator("#test-name")).to_have_text("test_it.py::test_copies[64]")
    expect(page.locator("dialog .site").first).to_contain_text("data = np.ones(")
    expect(plot(page, "Who held the host peak")).to_contain_text("np.concatenate")
    assert max(traces(page, "Memory above the start")["host"]["y"]) == pytest.approx(192 * MiB, rel=0.05)


def test_the_timeline_has_a_lane_a_worker_and_keeps_the_shortest_spikes(show):
    flat = [(step / 5000, 100 * MiB + step % 7 * 4096, 0, 8 * MiB, None) for step in range(50_000)]
    flat[12_345] = (flat[12_345][0], 900 * MiB, 0, 8 * MiB, None)
    flat[40_001] = (flat[40_001][0], 100 * MiB, 300 * MiB, 8 * MiB, None)
    page = show(
        run_of(
            case("test_long", 800, worker="gw0", timeline=tuple(flat), duration=10),
            case("test_missed", 500, worker="gw1", timeline=tuple(flat[:100]), duration=0.02),
            case("test_unsampled", 700, worker="gw2", duration=0.0001),
        )
    )
    lines = traces(page, "Memory over the run")
    tops = {key: max(line["y"]) // MiB for key, line in lines.items() if line["y"]}
    assert [tops["host", axis] for axis in ("y", "y2", "y3")] == [900, 600, 800]
    assert (tops["pinned", "y"], tops["GPU", "y"]) == (300, 8)
    assert ("children's", "y") not in lines and len(lines["host", "y"]["x"]) < 2000
    for worker in ("gw0", "gw1", "gw2"):
        expect(plot(page, "Memory over the run")).to_contain_text(worker)


def test_the_timeline_zooms_and_knows_the_test_under_the_pointer(show):
    page = show(run_of(*(case(f"test_{'ab'[n // 5]}[{n}]", started=n, duration=1) for n in range(10))))
    chart = plot(page, "Memory over the run")
    expect(chart.locator(".annotation-text")).to_have_text(["test_a", "test_b"])
    point_at(page, "Memory over the run", 0.6)
    page.mouse.down()
    point_at(page, "Memory over the run", 0.8)
    page.mouse.up()
    expect(chart.locator(".annotation-text")).to_have_text(["test_b"])
    assert chart.evaluate("plot => plot.layout.xaxis.range") == pytest.approx([6, 8], abs=0.1)

    page.wait_for_timeout(500)  # or Plotly takes the click for the second half of a double one
    point_at(page, "Memory over the run", 0.75)
    expect(chart.locator(".hovertext")).to_contain_text("test_b[7]")
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#test-name")).to_have_text("test_it.py::test_b[7]")
    page.keyboard.press("Escape")
    expect(page.locator("#spikes a").first).not_to_have_text("test_it.py::test_a[0]")
    page.get_by_role("button", name="Whole run").press("Enter")
    expect(chart.locator(".annotation-text")).to_have_text(["test_a", "test_b"])
    expect(page.locator("#spikes a").first).to_have_text("test_it.py::test_a[0]")


def test_a_sweep_shows_its_build_up_and_its_model(show):
    leaks = [case(f"test_leaks[{n}]", 10 * n, kept=Kept(live=4 * MiB, cycle=MiB)) for n in (1, 2, 3)]
    large = case("test_large[0]", 900, sites=(Site("my region", 800 * MiB),))
    sweep = leaks[0].sweep
    sizes = {test.nodeid: n for n, test in enumerate(leaks, start=1)}
    page = show(
        run_of(
            large,
            *leaks,
            findings=(Finding("growth", sweep, 4 * MiB, "keeps 4 MiB a case", cause="live"),),
            models=(LearnedModel(sweep, "n", 10 * MiB, 0, sizes, "@pytest.mark.hostmem(expected=...)"),),
        )
    )
    page.locator("#sweep-choice").select_option(index=1)
    expect(page.locator("#sweep .legend")).to_have_text("my regionunattributed")
    assert in_mib(traces(page, "Host peak of each case")["my region"]["x"]) == [800]

    page.get_by_role("link", name="See the sweep").click()
    expect(page.locator("#sweep-choice")).to_be_focused()
    totals = traces(page, "Host memory retained so far")
    assert (in_mib(totals["live"]["y"]), in_mib(totals["cycle"]["y"])) == ([4, 8, 12], [1, 2, 3])
    fit = traces(page, "Host peak against size")
    assert (fit["case"]["x"], in_mib(fit["learned model"]["y"])) == ([1, 2, 3], [0, 30])
    expect(page.locator("#sweep")).to_contain_text("@pytest.mark.hostmem(expected=...)")
    plot(page, "Host memory retained so far").locator(".point").nth(1).hover(force=True)
    expect(plot(page, "Host memory retained so far").locator(".hovertext")).to_contain_text("live 8 MiB")
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#test-name")).to_have_text("test_it.py::test_leaks[2]")


def test_the_table_sorts_filters_and_pages_by_keyboard(show):
    tests = [case(f"test_x[{n}]", n) for n in range(1, 300)] + [case("test_unknown", None, "failed")]
    page = show(run_of(*tests, findings=(Finding("outlier", tests[6].nodeid, MiB, "far above"),)))
    assert max(traces(page, "Host peak of each case")["unattributed"]["y"]) == 299 * MiB
    expect(names(page).first).to_have_text("test_it.py::test_x[299]")
    page.get_by_role("button", name="Next").press("Enter")
    expect(page.locator("#test-table [role=status]")).to_have_text("26 to 50 of 300 tests")
    page.get_by_role("button", name="Host peak").press("Enter")
    expect(names(page).first).to_have_text("test_it.py::test_x[1]")

    page.get_by_label("With findings").press("Space")
    expect(names(page)).to_have_text(["test_it.py::test_x[7]"])
    page.get_by_label("With findings").press("Space")
    page.get_by_label("Filter the tests").fill("FAILED unknown")
    expect(page.locator("#test-table tbody tr")).to_contain_text(["not measured"])
    names(page).press("Enter")
    expect(page.locator("#test-name")).to_have_text("test_it.py::test_unknown")
    page.keyboard.press("Escape")
    expect(names(page)).to_be_focused()
    names(page).press("Enter")
    expect(page.locator("dialog")).to_be_visible()


def test_an_address_opens_one_test_with_all_that_is_known_of_it(show):
    readback = DriverCalls("device_to_host", 12, 500 * MiB, True, Place("step.py", 7), approximate=True)
    test = case(
        "test_step[a b]",
        worker="rank1",
        budgets={"children": MiB, "peak": 100 * MiB},
        unmeasured={"children": "/proc is unreadable"},
        lower_bound="it freed older memory",
        holders=(Holder("mod.CACHE[3]", "mod.CACHE", 8 * MiB),),
        device=DeviceUsage(calls=(readback,)),
    )
    run = run_of(test, case("test_step[a b]", worker="rank0"), unmeasured={"gpu": "no NVIDIA driver found"})
    page = show(run, "#test=test_it.py::test_step[a%20b]&worker=rank1")
    expect(page.locator("#verdict")).to_have_text("No findings. 2 budgets could not be checked.")
    text = " ".join(page.locator("dialog").inner_text().split())
    for part in (
        "Host peak ≥ 64 MiB",
        "peak host 100 MiB ≥ 64 MiB not measured children children's 1 MiB not measured",
        "mod.CACHE[3] 8 MiB",
        "device to host 12 500 MiB pageable step.py:7 approximate",
        "gpu no NVIDIA driver found children /proc is unreadable",
    ):
        assert part in text


def test_a_baseline_shows_before_and_after(show):
    saved = run_of(case("test_x[1]", 100), case("test_gone"), libraries={"torch": "2.11"})
    page = show(against(Baseline(saved), run_of(case("test_x[1]", 300), libraries={"torch": "2.13"})))
    row = page.locator("#baseline tbody td")
    expect(row).to_have_text(
        ["test_it.py::test_x[1]", "host peak", "100 MiB", "300 MiB", "+200 MiB", "regressed"]
    )
    expect(page.locator("#baseline")).to_contain_text("test_gone")
    expect(page.locator(".warnings")).to_contain_text("torch was 2.11, is 2.13")
    assert in_mib(traces(page, "Host peak of each case")["baseline"]["x"]) == [100]


def test_users_text_stays_text(show):
    run = hostile_run()
    (test,) = run.tests
    page = show(
        replace(
            run,
            tests=(test, case("test_x[<b>b</b>]", worker="<i>w</i>")),
            scopes=(ScopeRecord(HOSTILE, "session", holder=HOSTILE, requested_by=(HOSTILE,)),),
            models=(LearnedModel(test.sweep, "<b>n</b>", 1, 0, {test.nodeid: 1}, HOSTILE),),
        )
    )
    expect(plot(page, "Host peak of each case")).to_contain_text("<i>w</i> · <b>b</b>")
    expect(plot(page, "Host peak against size")).to_contain_text("<b>n</b>")
    expect(plot(page, "Memory over the run")).to_contain_text("<i>w</i>")
    page.get_by_role("link", name="Open the test").click()
    expect(page.locator("#test-name")).to_have_text(printable(test.nodeid))
    expect(page.locator("dialog .site .at")).to_contain_text("<img src=x onerror=alert(1)><b>bold</b>&amp;")
    assert page.locator("img, b:text-is('bold')").count() == 0
    assert not {"\x1b", "\u202e"} & set(page.locator("body").inner_text())


def test_both_themes_fit_a_phone(show):
    page = show(load_run(FORMAT_1), color_scheme="dark", viewport={"width": 360, "height": 740})
    chart = plot(page, "Host peak of each case").locator(".main-svg").first
    expect(chart).to_have_css("background-color", "rgb(26, 30, 37)")
    page.get_by_role("button", name="Light").click()
    expect(chart).to_have_css("background-color", "rgb(255, 255, 255)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    names(page).first.click()
    expect(page.locator("dialog .site").first).to_be_visible()
    assert page.locator("dialog").evaluate("dialog => dialog.scrollWidth <= dialog.clientWidth")


def test_findings_can_be_read_where_scripts_are_blocked(show):
    page = show(load_run(FORMAT_1), java_script_enabled=False)
    assert page.locator("#findings .remedy").first.is_visible()
    assert page.locator("noscript td").first.inner_text() == "test_ccl.py::test_gather[64]"
    assert not page.locator("#timeline").is_visible()


def test_charts_are_drawn_where_a_server_allows_only_inline_scripts(browser, tmp_path):
    report = tmp_path / "report.html"
    report.write_text(
        render_html(load_run(FORMAT_1)).replace("'unsafe-inline' blob:", "'unsafe-inline'", 1), "utf-8"
    )
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        with page.expect_console_message(lambda message: "blob:" in message.text):  # the refusal
            page.goto(report.as_uri())
        assert traces(page, "Memory over the run")["host", "y"]["y"]


def test_a_run_without_tests_or_figures_has_a_report(show):
    expect(show(run_of()).locator("#verdict")).to_have_text("No tests were measured.")
    page = show(run_of(case("t", None, "killed", host_start=None, retained=None), finished=False))
    expect(page.locator("#verdict")).to_contain_text("The run did not finish.")
    expect(page.locator("#sweep")).to_contain_text("Not measured for 1 case.")
