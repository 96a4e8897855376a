"""How long the HTML report of a very large run takes to write and to open, and how large it is.

The run is made up, and harder on the report than most real ones: every test has a noisy timeline of all
four kinds of memory, five host sites, a GPU site and a site of what stayed, each with two stacks beneath it,
and one test in ten breaks its budget.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import sync_playwright

from pytest_hostmem._leaks.growth import Evidence
from pytest_hostmem._model.place import CATEGORIES, Blocks, NativeFunction, Part, Place, Site
from pytest_hostmem._model.records import Finding, Kept, Resident, Run, TestRecord
from pytest_hostmem._report.html import write_html
from pytest_hostmem._verdicts.balance import balances

MiB = 1 << 20
CASES_A_SWEEP = 40
WORKERS = 4
SAMPLES_A_TEST = 100


def made_up_site(category, size, file, line, rng):
    def part(size):
        frames = tuple(f"library.module_{rng.randrange(20)}.function_{depth}" for depth in range(2))
        native = NativeFunction("libtensor.so", f"tensor::native::kernel_{rng.randrange(50)}")
        return Part(size, frames, native, (Blocks(2, size // 2, "2 bytes × rows"),))

    callers = (Place(file, 100 + line, "run_case(x)"), Place(file, 200, "check(op, rows)"))
    beneath = (part(size - size // 4), part(size // 4))
    return Site(category, size, file, line, f"step_{line}(x)", callers=callers, beneath=beneath)


def made_up_test(number, started, rng):
    sweep_number = number // CASES_A_SWEEP
    file = f"tests/operations/test_group_{sweep_number // 10}.py"
    sweep = f"{file}::test_operation_{sweep_number}"
    rows = rng.randrange(32, 4096)
    sites = [
        made_up_site(category, rng.randrange(rows << 14), file, 10 + 6 * index, rng)
        for index, category in enumerate(CATEGORIES[:5])
    ]
    peak, start, duration = sum(site.bytes for site in sites), 400 * MiB, rng.uniform(0.05, 0.5)
    timeline = tuple(
        (duration * step / SAMPLES_A_TEST, start + rng.randrange(peak), *rng.choices(range(64 * MiB), k=3))
        for step in range(SAMPLES_A_TEST)
    )
    expected = peak // 4 if number % 10 == 0 else peak
    gpu_peak, retained = max(sample[3] for sample in timeline), rng.randrange(MiB)
    return TestRecord(
        nodeid=f"{sweep}[rows={rows}-dtype=bfloat16-layout=tile-seed={number}]",
        sweep=sweep,
        outcome="failed" if expected < peak else "passed",
        worker=f"gw{sweep_number % WORKERS}",
        peak=peak,
        retained=retained,
        warmup=0,
        expected=expected,
        over_budget=expected < peak,
        allowed=round(expected * 1.25),
        budgets={"expected": expected},
        rss_start=start + rng.randrange(MiB),
        rss_end=start + rng.randrange(MiB),
        pinned_peak=max(sample[2] for sample in timeline),
        gpu_peak=gpu_peak,
        gpu_sites=(made_up_site("compute", gpu_peak, file, 16, rng),),
        children_peak=max(sample[4] for sample in timeline),
        sites=tuple(sorted(sites, key=lambda site: -site.bytes)),
        started=started,
        duration=duration,
        host_start=start,
        rss_parts=Resident(*rng.choices(range(start), k=4)),
        params={"rows": rows, "dtype": "bfloat16", "layout": "tile", "seed": number},
        category_peaks={site.category: site.bytes for site in sites},
        timeline=timeline,
        kept=Kept(live=retained, allocator=rng.randrange(MiB)),
        kept_sites=(made_up_site("input", retained, file, 10, rng),),
    )


def made_up_run(count):
    rng = random.Random(0)
    clocks = [1.8e9] * WORKERS
    tests, findings, sources = [], [], {}
    for number in range(count):
        worker = number // CASES_A_SWEEP % WORKERS
        test = made_up_test(number, clocks[worker], rng)
        clocks[worker] += test.duration
        tests.append(test)
        sources[test.sites[0].file] = {str(line): f"    x = step_{line}(x)" for line in range(8, 40)}
        if test.outcome == "failed":
            evidence = [f"  {site.category} {site.bytes} {site.place} {site.code}" for site in test.sites]
            message = "\n".join([f"host peak {test.peak} is over {test.allowed}", *evidence])
            where = {"site": test.sites[0].place, "worker": test.worker}
            findings.append(Finding("budget", test.nodeid, test.peak, message, "Use less.", True, **where))
    run = Run(tests=tuple(tests), findings=tuple(findings), sources=sources, started=1.8e9)
    return replace(run, balances=tuple(balances(run, Evidence(run))))  # as judging leaves it


def seconds_to_open(report):
    """Until the table, the links and the timeline respond, and until the charts below them are drawn too."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.wait_for_timeout(2000)  # the browser's own start is not the report's
        began = time.perf_counter()
        page.goto(report.as_uri())
        page.wait_for_selector("html[data-ready]")
        usable = time.perf_counter() - began
        page.wait_for_selector("html[data-drawn]")
        return usable, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=20_000)
    parser.add_argument("--keep", type=Path, help="write the report here, to look at it")
    options = parser.parse_args()
    run = made_up_run(options.tests)
    with tempfile.TemporaryDirectory() as folder:
        report = (options.keep or Path(folder, "report.html")).absolute()
        began = time.perf_counter()
        write_html(run, report)
        written = time.perf_counter() - began
        usable, drawn = seconds_to_open(report)
        figures = [
            ("written in", written, 10, "s"),
            ("size", report.stat().st_size / 1e6, 20, "MB"),
            ("usable after", usable, 3, "s"),
        ]
    print(f"HTML report of {options.tests:,} tests")
    for name, value, target, unit in figures:
        print(f"  {name:<13}{value:6.1f} {unit:<3} (target: {target} {unit})")
    print(f"  {'all drawn':<13}{drawn:6.1f} s")
    return int(any(value > target for _, value, target, _ in figures))


if __name__ == "__main__":
    sys.exit(main())
