"""Reads and works the HTML report as a user would."""

from harness import MiB
from playwright.sync_api import expect

PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


def plot(page, title):
    return page.get_by_role("img", name=title)


def traces(page, title):
    chart = plot(page, title)
    expect(chart.locator(".trace").first).to_be_attached()
    found = chart.evaluate("plot => plot.data.map(({name, x, y, yaxis}) => ({name, x, y, yaxis}))")
    return {(trace["name"], trace["yaxis"]) if trace["yaxis"] else trace["name"]: trace for trace in found}


def in_mib(values):
    return [round(value / MiB) for value in values]


def names(page):
    return page.locator("#test-table tbody a")


def words(locator):
    return " ".join(locator.inner_text().split())


def spot(page, title, share=0.5, height=0.5):
    """The point at a share of the chart's width and height, scrolled into view."""
    area = plot(page, title).locator(".nsewdrag").first
    area.evaluate("area => area.scrollIntoView({block: 'center'})")
    box = area.bounding_box()
    return box["x"] + share * box["width"], box["y"] + height * box["height"]


def point_at(page, title, share, height=0.5):
    page.mouse.move(*spot(page, title, share, height), steps=3)


def swipe_up(page, x, y):
    session = page.context.new_cdp_session(page)
    for kind, rise in [("touchStart", 0), *(("touchMove", step) for step in range(20, 200, 20))]:
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - rise}]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
