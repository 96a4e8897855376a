"""What the HTML report shows of each memory, and beneath each line."""

import json
from dataclasses import replace

import pytest
from browsing import PHONE, in_mib, names, plot, traces, words
from harness import ROOT, MiB
from playwright.sync_api import expect
from records import HOSTILE, case, run_of

from pytest_hostmem._model.baseline import Change, Comparison
from pytest_hostmem._model.holder import Holder
from pytest_hostmem._model.place import Blocks, NativeFunction, Part, Place, Site
from pytest_hostmem._model.records import Finding, Kept
from pytest_hostmem._model.sizes import format_size
from pytest_hostmem._report.judging import judge
from pytest_hostmem._report.speedscope import write_speedscope
from pytest_hostmem._storage.files import load_run

HOST_PEAK = "Who held the host peak"
PCC = Site(
    *("comparison", 300 * MiB, "utils.py", 41, "comp_pcc(golden, out)"),
    callers=(Place("test_it.py", 20, "check(out)"),),
    beneath=(
        Part(
            200 * MiB, ("numpy.cov",), NativeFunction("libnp.so", "concat"), (Blocks(2, 100 * MiB, "8 × n"),)
        ),
        Part(100 * MiB, ("numpy.ma.masked_invalid",)),
    ),
)
INPUT = Site("input", 96 * MiB, "test_it.py", 12, "torch.rand(n)", approximate=True)
TRACKED = case("test_x[1]", 400, sites=(PCC, INPUT, Site("allocator", 4 * MiB)), live_peak=396 * MiB)
OPENED = "#test=test_it.py::test_x[1]"


def frame(page, title, text):
    return plot(page, title).locator(".slice", has_text=text)


def width(locator):
    return locator.locator(".surface").bounding_box()["width"]


def colour(locator):
    return locator.locator(".surface").evaluate("surface => surface.style.fill")


def test_a_flame_graph_leads_from_the_users_line_to_the_blocks(show):
    page = show(run_of(TRACKED), OPENED)
    path = [
        "all 400 MiB",
        "check(out) · test_it.py:20",
        "comp_pcc(",
        "numpy.cov",
        "concat (libnp.so)",
        "2 × 100 MiB",
    ]
    frames = [frame(page, HOST_PEAK, text) for text in path]
    shares = [width(each) / width(frames[0]) for each in frames]
    assert shares == pytest.approx([1, 0.75, 0.75, 0.5, 0.5, 0.5], abs=0.01)
    tops = [each.bounding_box()["y"] for each in frames]
    assert tops == sorted(set(tops))
    assert colour(frames[1]) == colour(frames[2]) != colour(frames[3]) != colour(frames[4])
    assert colour(frame(page, HOST_PEAK, "≈ torch.rand")).startswith("url(")  # hatched

    text = words(page.locator("dialog"))
    assert (
        "200 MiB numpy.cov → concat (libnp.so) → 2 × 100 MiB (8 × n) 100 MiB numpy.ma.masked_invalid" in text
    )
    assert "input ≈ 96 MiB 24% torch.rand(n) approximate" in text and "Host live peak 396 MiB" in text


def test_a_flame_graph_zooms_by_pointer_and_by_search(show):
    page = show(run_of(TRACKED), OPENED)
    frame(page, HOST_PEAK, "numpy.cov").locator(".surface").click()
    expect(frame(page, HOST_PEAK, "torch.rand")).to_have_count(0)
    assert width(frame(page, HOST_PEAK, "2 × 100 MiB")) == width(frame(page, HOST_PEAK, "all 400 MiB"))
    page.get_by_role("button", name="Whole graph").click()
    expect(frame(page, HOST_PEAK, "torch.rand")).to_have_count(1)

    search = page.get_by_label(f"Search: {HOST_PEAK}")
    search.fill("NumPy")
    expect(page.locator("dialog").get_by_role("status")).to_have_text("Matches hold 300 MiB, 75%.")
    for gone in ("masked_invalid", "numpy.cov"):
        search.press("Enter")
        expect(frame(page, HOST_PEAK, gone)).to_have_count(0)


def test_against_a_baseline_a_flame_graph_shows_what_grew(show):
    moved = replace(
        PCC, line=38, bytes=150 * MiB, beneath=(replace(PCC.beneath[0], bytes=50 * MiB), PCC.beneath[1])
    )
    change = Change(
        TRACKED.nodeid,
        None,
        "peak",
        250 * MiB,
        400 * MiB,
        "regressed",
        before_sites=(moved, *TRACKED.sites[1:]),
    )
    page = show(run_of(TRACKED, baseline=Comparison(changes=(change,))), OPENED)
    grown, same = frame(page, HOST_PEAK, "+150 MiB numpy.cov"), frame(page, HOST_PEAK, "masked_invalid")
    assert colour(frame(page, HOST_PEAK, "+150 MiB comp_pcc")) == colour(grown) != colour(same)
    expect(same).to_have_text("numpy.ma.masked_invalid")
    page.get_by_label("Show what grew").uncheck()
    expect(grown).to_have_count(0)


def test_the_page_saves_the_same_profile_as_the_exporter(show, tmp_path):
    half_touched = Part(70 * MiB + 1, ("zeros",), None, (Blocks(1200, MiB // 16), Blocks(3, 21 * MiB)))
    with_small_blocks = Part(30 * MiB, ("sort",), None, (Blocks(1, 7 * MiB),))
    sites = (
        *TRACKED.sites,
        Site("compute", 90 * MiB, "a.py", 1, "less()", beneath=(half_touched, with_small_blocks)),
        Site("compute", 50 * MiB, "a.py", 2, "more()", beneath=(Part(MiB, ("one",)),)),
        Site("compute", 9 * MiB, "a.py", 3, "released()", function="numpy.ones"),
    )
    run = run_of(case("test_x[1]", 549, sites=sites))
    with (page := show(run, OPENED)).expect_download() as download:
        page.get_by_role("button", name="Save for speedscope").click()
    write_speedscope(run, tmp_path / "peak.json")
    assert json.loads(download.value.path().read_bytes()) == json.loads((tmp_path / "peak.json").read_bytes())


def test_what_stayed_adds_up_to_what_is_held_at_the_end(show):
    kept = {"kept": Kept(live=300 * MiB), "retained": 300 * MiB, "kept_sites": (PCC,)}
    page = show(run_of(case("test_x[1]", **kept), case("test_x[2]", **kept)), OPENED)
    expect(frame(page, "Who allocated the host memory that stayed", "all 300 MiB")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#held")).to_contain_text("600 MiB is still held")
    expect(frame(page, "Host memory held at the end", "concat (libnp.so)").last).to_be_visible()


def test_gpu_and_pinned_memory_stand_beside_the_hosts(show):
    samples = ((0.01, 100 * MiB, 0, 500 * MiB, None), (0.05, 100 * MiB, 0, 600 * MiB, None))
    on_gpu = case(
        "test_gpu[1]",
        0.004,
        sites=(Site("unattributed", 4096),),
        gpu_peak=2048 * MiB,
        gpu_sites=(Site("compute", 2048 * MiB, "test_it.py", 5, "a @ b"),),
        pinned_peak=64 * MiB,
        lower_bounds={"pinned": "a pool hid its blocks"},
        budgets={"gpu": 1024 * MiB, "pinned": 128 * MiB},
        timeline=samples,
    )
    page = show(run_of(case("test_host[1]", 300), on_gpu))
    expect(page.locator("#sweep-choice option").first).to_contain_text(
        "test_gpu (1 case, GPU peak up to 2 GiB)"
    )
    gpu, pinned = traces(page, "GPU peak of each case"), traces(page, "Pinned peak of each case")
    assert in_mib(gpu["compute"]["x"] + gpu["budget"]["x"]) == [2048, 1024]
    assert in_mib(pinned["pinned"]["x"] + pinned["budget"]["x"]) == [64, 128]
    assert max(traces(page, "Memory over the run")["GPU", "y"]["y"]) == 2548 * MiB

    names(page).first.click()
    expect(page.locator("dialog h3", has_text="Who held").first).to_have_text("Who held the GPU peak")
    expect(frame(page, "Who held the GPU peak", "a @ b")).to_be_visible()
    lines = traces(page, "Memory above the start")
    assert in_mib(max(lines[name]["y"]) for name in ("GPU", "GPU budget", "pinned")) == [2048, 1024, 64]
    text = words(page.locator("dialog"))
    assert (
        "Pinned peak ≥ 64 MiB" in text and "The true pinned peak may be higher: a pool hid its blocks" in text
    )


def test_a_growth_card_shows_where_it_was_stored_beside_where_it_was_allocated(show):
    made, stored = Place("model.py", 7, "out = layer(x)"), Place("hooks.py", 25, "self.inputs.append(out)")
    holder = Holder("hook.inputs[3]", "hook.inputs", MiB, stored_at=stored, allocated_at=made)
    test = case("test_x[1]", holders=(holder,))
    finding = Finding("growth", test.sweep, MiB, "grows", site=made, stored_at=stored, memory="gpu")
    page = show(run_of(test, findings=(finding,)), OPENED)
    assert "allocated at model.py:7 stored at hooks.py:25" in words(page.locator("dialog"))
    for section in ("#findings", "#sweep"):
        card = page.locator(f"{section} .finding")
        expect(card.locator("figcaption")).to_have_text(["Allocated at model.py:7", "Stored at hooks.py:25"])
        expect(card.locator("h3")).to_contain_text("GPU memory")


def test_a_sweep_that_shares_anothers_cause_shows_that_finding(show):
    first, second = case("test_a[1]"), case("test_b[1]")
    finding = Finding("growth", first.sweep, MiB, "one cache grows", also=(second.sweep,), accepted=True)
    page = show(run_of(first, second, findings=(finding,)), f"#sweep={second.sweep}")
    assert words(page.locator("#sweep .finding")).startswith("ACCEPTED Memory builds up")


def test_the_page_rounds_as_the_terminal_does(show):
    amounts = [1.25, 1.75, 9.96, 10.125, 12.5, 13.5, 1023.7]
    peaks = sorted(
        (round(amount * scale) for amount in amounts for scale in (1024, MiB, 1024 * MiB)), reverse=True
    )
    page = show(run_of(*(replace(case(f"test_x[{peak}]"), peak=peak) for peak in peaks)))
    expect(page.locator("#test-table [data-name='Host peak']")).to_have_text(list(map(format_size, peaks)))


def test_chart_labels_drop_what_the_cases_share(show):
    ids = [
        f"test_x[silicon_arch_name=wormhole_b0-n={n}-mem=Config(buffer_type=BufferType.DRAM)]" for n in (1, 2)
    ]
    page = show(run_of(*map(case, ids)), **PHONE)
    expect(plot(page, "Host peak of each case").locator(".ytick text")).to_have_text(["n=1", "n=2"])


def test_frames_and_symbols_stay_text(show):
    beneath = Part(
        MiB, ("<b>frame</b>", HOSTILE), NativeFunction(HOSTILE, "vector<a>&"), (Blocks(1, MiB, HOSTILE),)
    )
    site = Site("copy", MiB, HOSTILE, 1, "<i>%{value}</i>", beneath=(beneath,))
    page = show(run_of(case("test_x[1]", 1, sites=(site,))), OPENED)
    for text in ("<i>%{value}</i>", "<b>frame</b>", "vector<a>& (</script><img src=x"):
        expect(frame(page, HOST_PEAK, text).first).to_be_visible()
        assert text in words(page.locator("dialog .site"))
    frame(page, HOST_PEAK, "<b>frame</b>").locator(".surface").hover()
    expect(plot(page, HOST_PEAK).locator(".hovertext")).to_contain_text("<b>frame</b>")
    assert page.locator("img, b:text-is('bold')").count() == 0
    assert not {"\x1b", "\u202e"} & set(page.locator("dialog").text_content())


def test_a_run_that_was_recorded_on_a_gpu(show):
    """tests/gpu/test_gpu_sites.py records it."""
    run = judge(load_run(ROOT / "tests" / "data" / "gpu-run.json"))
    over, leak = (next(f for f in run.findings if f.subject.endswith(name)) for name in ("compares", "leaks"))
    assert ("allclose" in over.site.code, "pytest_hostmem.compare" in over.remedy) == (True, True)
    assert (leak.memory, leak.bytes, leak.stored_at.code) == ("gpu", 64 * MiB, "KEPT.append(activations[:4])")

    page = show(run)
    names(page).filter(has_text="test_compares").first.click()
    expect(frame(page, "Who held the GPU peak", "torch.allclose").first).to_be_visible()
