"""Jobs that people do with the HTML report, on reports of real runs."""

import pytest
from browsing import PHONE, in_mib, names, plot, spot, swipe_up, traces, words
from harness import MiB, Suite
from playwright.sync_api import expect

from pytest_hostmem._storage.files import load_run

TROUBLED = """
    GROWN = int(os.environ["GROWN"])
    KEPT, ATTEMPTS = [], []

    def hold(size):
        data = np.ones(size * MiB, np.uint8)
        time.sleep(0.03)

    @pytest.mark.hostmem(growth="1 MiB")
    @pytest.mark.parametrize("n", range(4))
    def test_leaks(n):
        KEPT.append(np.ones(4 * MiB, np.uint8))

    @pytest.mark.hostmem(peak="40 MiB")
    @pytest.mark.parametrize("size", [16, 96])
    def test_capped(size):
        hold(size)

    @pytest.mark.parametrize("seed", "abcdef")
    def test_level(seed):
        hold(48)

    @pytest.mark.flaky(reruns=1)
    def test_flaky():
        ATTEMPTS.append(None)
        hold(80 if len(ATTEMPTS) == 1 else 20)
        assert len(ATTEMPTS) == 2

    @pytest.mark.hostmem(slack="1 MiB")
    @pytest.mark.parametrize("n", range(14))
    def test_regresses(n):
        KEPT.append(np.ones(GROWN * 3 * MiB, np.uint8))
""" + "".join(
    f"""
    @pytest.mark.hostmem(peak="1 MiB")
    def test_over_{number}():
        hold(8)
    """
    for number in range(6)
)


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    """A run with most kinds of trouble, against a baseline."""
    suite = Suite(tmp_path_factory.mktemp("troubled"))
    suite.write(TROUBLED)
    suite.pytest("--hostmem-json=before.json", "-k", "regresses", env={"GROWN": "0"})
    suite.measure("-p", "rerunfailures", "--hostmem-baseline=before.json", env={"GROWN": "1"})
    return load_run(suite.path / "run.json")


def test_on_a_phone_a_swipe_scrolls_and_a_tap_opens_a_test(show, troubled):
    page = show(troubled, **PHONE)
    for title in ("Memory over the run", "Host peak of each case"):
        start = spot(page, title)
        before = page.evaluate("scrollY")
        swipe_up(page, *start)
        page.wait_for_function("before => scrollY > before + 100", arg=before)
        expect(page.locator("dialog")).to_be_hidden()
    page = show(**PHONE)  # the other may still be gliding, and a tap would only stop it
    page.touchscreen.tap(*spot(page, "Memory over the run"))
    expect(page.locator("dialog")).to_be_visible()


def test_on_a_phone_changes_show_whole_and_tests_keep_their_names(show, troubled):
    page = show(troubled, **PHONE)
    for cell in page.locator("#change-table tbody tr").first.locator("td").all():
        box = cell.bounding_box()
        assert 0 < box["x"] < box["x"] + box["width"] < 360
    left = names(page).first.bounding_box()["x"]
    assert (
        page.locator("#test-table .scroll").evaluate("table => (table.scrollBy(999, 0), table.scrollLeft)")
        > 100
    )
    assert names(page).first.bounding_box()["x"] == pytest.approx(left, abs=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_keyboard_opens_the_test_under_a_spike(show, troubled):
    page = show(troubled)
    page.get_by_role("button", name="Whole run").focus()
    page.keyboard.press("Tab")
    expect(page.locator(":focus")).to_have_text("test_it.py::test_capped[96]")
    page.keyboard.press("Enter")
    expect(page.locator("#test-name")).to_have_text("test_it.py::test_capped[96]")


def test_every_change_can_be_reached_and_regressions_lead(show, troubled):
    table = show(troubled).locator("#change-table")
    rows = table.locator("tbody tr").all_inner_texts()
    table.get_by_role("button", name="Next").click()
    expect(table.get_by_role("status")).to_have_text("26 to 28 of 28 changes")
    rows += table.locator("tbody tr").all_inner_texts()
    assert sum("host retained" in row and row.endswith("regressed") for row in rows) == 14


def test_all_that_failed_is_listed_first_and_no_failing_card_is_folded(show, troubled):
    page = show(troubled)
    expect(page.locator("#failures li")).to_have_count(sum(each.failed for each in troubled.findings))
    expect(page.locator("#failures")).to_be_in_viewport(ratio=1)
    assert page.locator("#findings > .cards > .failed").count() >= 9
    assert page.locator("#findings > details .failed").count() == 0
    expect(page.locator("#findings")).to_contain_text("13 more failing findings like this")
    expect(page.locator("#findings > .quiet")).to_contain_text(
        "33 tests: 21 failed, 12 passed, 1 rerun; 1 sweep failed"
    )


def test_each_attempt_of_a_rerun_opens_itself(show, troubled):
    page = show(troubled, "#filter=flaky")
    names(page).first.click()
    expect(page.locator("dialog .links").first).to_contain_text("rerun in")
    page.reload()
    expect(page.locator("dialog .links").first).to_contain_text("rerun in")
    assert max(traces(page, "Memory above the start")["host"]["y"]) > 70 * MiB
    page.get_by_role("link", name="attempt 2").click()
    expect(page.locator("dialog .links").first).to_contain_text("passed in")
    assert max(traces(page, "Memory above the start")["host"]["y"]) < 40 * MiB


def test_a_filter_finds_the_cases_of_a_failed_sweep(show, troubled):
    page = show(troubled)
    for typed in ("growth leaks", "failed leaks"):
        page.get_by_label("Filter the tests").fill(typed)
        expect(names(page)).to_have_count(4)
    expect(page.locator("#test-table tbody tr").first).to_contain_text("sweep: growth (failed)")


def test_closing_a_test_returns_to_the_same_place_and_leaves_no_history(show, troubled):
    page = show(troubled)
    page.get_by_role("link", name="Timeline", exact=True).click()
    for close in (
        page.go_back,
        lambda: page.keyboard.press("Escape"),
        page.get_by_role("button", name="Close").click,
    ):
        names(page).nth(3).click()
        expect(page.locator("dialog")).to_be_visible()
        place = page.evaluate("scrollY")
        close()
        page.wait_for_url("**/*#section=timeline")
        expect(page.locator("dialog")).to_be_hidden()
        assert page.evaluate("scrollY") == place
    page.go_back()
    assert page.url.endswith("report.html")


def test_a_link_keeps_the_sort_and_filter_and_says_what_is_missing(show, troubled):
    page = show(troubled)
    page.get_by_label("Filter the tests").fill("capped")
    page.get_by_role("button", name="Host peak").click()
    page.get_by_role("link", name="Timeline", exact=True).click()
    names(page).first.click()
    expect(page.locator("dialog")).to_be_visible()

    other = show(address="#" + page.url.partition("#")[2])
    expect(other.locator("#test-name")).to_have_text("test_it.py::test_capped[16]")
    other.keyboard.press("Escape")
    other.wait_for_url(lambda url: "report.html#" in url and "test=" not in url)
    expect(names(other)).to_have_text(["test_it.py::test_capped[16]", "test_it.py::test_capped[96]"])
    for kind in ("test", "sweep"):
        other.evaluate("hash => { location.hash = hash }", f"#{kind}=gone.py::test_gone")
        expect(other.get_by_role("alert")).to_have_text(f"This run has no {kind} gone.py::test_gone.")
        expect(other.get_by_role("alert")).to_be_in_viewport()


def test_a_peak_budget_is_drawn_and_a_constant_model_needs_no_axis(show, troubled):
    page = show(troubled, "#sweep=test_it.py::test_capped&test=test_it.py::test_capped[96]")
    assert in_mib(traces(page, "Memory above the start")["host budget"]["y"]) == [40, 40]
    page.keyboard.press("Escape")
    assert in_mib(traces(page, "Host peak of each case")["budget"]["x"]) == [40, 40]
    page = show(address="#sweep=test_it.py::test_level")
    expect(page.locator("#sweep")).to_contain_text("whatever the parameters")
    expect(page.locator("#sweep .xtitle")).to_have_count(0)


def test_failed_tests_without_a_finding_do_not_look_calm(suite, show):
    suite.write("def test_wrong(): assert False")
    suite.pytest("--hostmem-html=report.html")
    verdict = show().locator("#verdict.failed")
    expect(verdict).to_have_text("1 test failed. No findings about memory.")


def test_each_worker_has_its_own_line_of_build_up_with_the_findings_cause(suite, show):
    suite.write("""
        KEPT = []

        @pytest.mark.parametrize("n", range(200))
        def test_leaks(n):
            KEPT.append(np.ones(MiB // 2, np.uint8))
    """)
    result = suite.measure("-p", "xdist", "-n", "2", "--hostmem-html=report.html")
    growth = result.finding("growth")
    page = show()
    expect(plot(page, "Host memory held at the end")).to_contain_text("test_it.KEPT")
    lines = traces(page, "Host memory retained so far")
    live = [lines[f"{growth['cause']} on {worker}"]["y"] for worker in ("gw0", "gw1")]
    assert all(line[-1] == pytest.approx(max(line), abs=MiB) for line in live)
    assert sum(line[-1] for line in live) == pytest.approx(growth["total"], rel=0.01)


def test_a_killed_test_lasted_at_least_until_its_last_record(suite, show):
    suite.write("""
        def test_dies():
            data = np.ones(300 * MiB, np.uint8)
            time.sleep(1)
            os.kill(os.getpid(), 9)
    """)
    suite.pytest("--hostmem")
    suite.hostmem("report", "--html", "report.html")
    page = show(address="#test=test_it.py::test_dies")
    expect(plot(page, "Memory above the start")).to_be_visible()
    assert words(page.locator("dialog .links").first).startswith("killed after at least ")


def test_each_child_has_its_share_and_its_flame_graph(suite, show):
    suite.write("""
        def test_it():
            for size in (24, 48):
                if (pid := os.fork()) == 0:
                    np.ones(size * MiB, np.uint8)
                    os._exit(0)
                os.waitpid(pid, 0)
    """)
    suite.measure()
    page = show(load_run(suite.path / "run.json"))
    names(page).first.click()
    expect(page.get_by_role("row", name="child 2 48 MiB")).to_be_visible()
    for child in ("child 1", "child 2"):
        expect(page.get_by_label(f"Who held the peak of {child}").last).to_contain_text("np.ones")
