"""History and touch, where browsers differ most."""

import shutil

import firefox
import pytest
from harness import needs_tool
from records import case, run_of

from pytest_hostmem._report.html import write_html

IS_OPEN = "$('dialog').open"
FOURTH_TEST = "#test-table tbody tr:nth-child(4) a"
TIMELINE = "#timeline .nsewdrag"


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    program = needs_tool(shutil.which("firefox-esr") or shutil.which("firefox"), "Firefox")
    with firefox.started(program, tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def tab(session):
    yield session
    assert session.complaints == []


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    file = tmp_path_factory.mktemp("report") / "report.html"
    write_html(run_of(*(case(f"t[{n}]", 99 - n, started=n, duration=1) for n in range(60))), file)
    return file.as_uri()


def test_every_way_of_closing_a_test_goes_back_to_the_same_place(tab, report):
    tab.open(report)
    tab.point("nav a[href*=timeline]")
    for close in (
        lambda: tab.do("traverseHistory", delta=-1),
        lambda: tab.press(firefox.ESCAPE),
        lambda: tab.point("dialog button"),
    ):
        tab.point(FOURTH_TEST)
        tab.wait_for(IS_OPEN)
        place = tab.value("scrollY")
        close()
        tab.wait_for(f"location.hash === '#section=timeline' && !{IS_OPEN}")
        tab.wait_for(f"Math.abs(scrollY - {place}) < 1 && document.activeElement === $('{FOURTH_TEST}')")
    tab.do("traverseHistory", delta=-1)
    tab.wait_for("location.hash === ''")


def test_the_readers_place_outlasts_a_reload_and_back(tab, report):
    tab.open(report + "#zoom=15-45")
    tab.point("#test-table .controls button + button")
    tab.point("#theme")
    tab.do("reload", wait="complete")
    tab.wait_for("'drawn' in document.documentElement.dataset")
    assert tab.value("$('#test-table [role=status]').innerText") == "26 to 50 of 60 tests"
    assert tab.value("$('#spikes a').innerText") == "test_it.py::t[15]"
    assert tab.value("document.documentElement.dataset.theme") == "dark"

    tab.value("$('nav a[href*=sweep]').focus()")
    tab.press(firefox.ENTER)
    tab.wait_for("document.activeElement.id === 'sweep-choice'")
    tab.do("traverseHistory", delta=-1)
    tab.wait_for("document.activeElement.innerText === 'Sweeps'")


def test_on_a_phone_a_swipe_over_a_chart_is_the_browsers_and_a_tap_opens_a_test(tab, report):
    tab.open(report, 360, 740)
    assert tab.value("document.documentElement.scrollWidth") <= 360
    # Touches that WebDriver makes up do not scroll, so this asks whether the page would let them.
    tab.value(
        "['touchstart', 'touchmove'].map(kind => addEventListener(kind, event => "
        "(window.touches ??= []).push(event), true))"
    )
    tab.point(TIMELINE, "touch", rise=120)
    assert tab.value("[...new Set(touches.map(event => event.defaultPrevented))]") == [False]
    assert tab.value(f"[{IS_OPEN}, location.hash]") == [False, ""]
    tab.point(TIMELINE, "touch")
    tab.wait_for(IS_OPEN)
