"""Where nothing is interposed, the kernel's counters still give true peaks, and the run says what it lacks."""

import pytest
from harness import PRELUDE, MiB, Suite, mib

WAYS = {
    "switched off": ("", ["--hostmem-trace=off"], "--hostmem-trace=off"),
    "not built": ("sys.modules['pytest_hostmem._native._core'] = None", [], "without its C extension"),
}

pytestmark = pytest.mark.alone  # every figure here is sampled

CASES = """
    import subprocess
    KEPT = []

    def test_nothing():
        pass

    def test_short_spike():
        len(b"x" * (48 * MiB))

    @pytest.mark.hostmem(peak="32 MiB")
    def test_over_budget():
        held = np.ones(64 * MiB, np.uint8), time.sleep(0.3)

    @pytest.mark.hostmem(reallocations=1)
    def test_needs_the_tracker():
        pass

    def test_child():
        script = "import time; held = b'x' * (64 << 20); time.sleep(0.5)"
        subprocess.run([sys.executable, "-S", "-c", script], check=True)

    @pytest.mark.parametrize("n", range(5))
    def test_leak(n):
        KEPT.append(np.ones(4 * MiB, np.uint8))

    def test_runaway():
        held = []
        for _ in range(200):
            held.append(np.ones(4 * MiB, np.uint8))
            time.sleep(0.005)

    def test_after_the_limit():
        held = np.ones(40 * MiB, np.uint8), time.sleep(0.3)
"""
LINE = (PRELUDE + CASES).partition("held = np.ones")[0].count("\n") + 1


@pytest.fixture(scope="module", params=WAYS)
def way(request):
    return WAYS[request.param]


@pytest.fixture(scope="module")
def run(way, tmp_path_factory):
    first, options, _ = way
    suite = Suite(tmp_path_factory.mktemp("untracked"))
    suite.write(f"import sys\n{first}", "site/sitecustomize.py")
    suite.write(CASES)
    return suite.measure("--hostmem-limit=300MiB", *options, env={"PYTHONPATH": str(suite.path / "site")})


def test_peaks_stay_right(run):
    names = ("test_nothing", "test_short_spike", "test_over_budget", "test_after_the_limit")
    assert [run.test(name)["peak"] for name in names] == [mib(0, within=1), mib(48), mib(64), mib(40)]
    assert {(test["attribution"], test["live_peak"]) for test in run.tests} == {("sampler", None)}


def test_a_budget_breaks_and_its_site_is_marked_approximate(run):
    test = run.test("test_over_budget")
    # A late poll charges the sleep, which is on the same line.
    sites = [site for site in test["sites"] if site["file"]]
    assert (test["over_budget"], test["peak"]) == (True, mib(64))
    assert {(site["line"], site["approximate"]) for site in sites if site["bytes"] > MiB} == {(LINE, True)}
    assert "(approximate)" in run.out


def test_one_line_says_why(run, way):
    (line,) = [line for line in run.out.splitlines() if "sites are approximate" in line]
    assert way[2] in line


def test_a_budget_that_needs_the_tracker_is_not_measured(run):
    assert any("reallocations" in warning for warning in run.run["warnings"]), run.out
    assert run.test("test_needs_the_tracker")["outcome"] == "failed"


def test_children_count(run):
    assert run.test("test_child")["children_peak"] == mib(68, within=6)


def test_a_leak_has_its_holder(run):
    leak = run.finding("growth")
    assert (leak["holder"][:-3], leak["bytes"]) == ("test_it.KEPT", mib(4, within=0.5))


def test_the_limit_stops_one_test_and_the_run_goes_on(run):
    assert run.finding("limit", failed=True)["subject"].endswith("test_runaway")
    assert run.test("test_runaway")["peak"] < 600 * MiB
    assert run.counts == {"passed": 9, "failed": 3}


def test_an_import_does_not_excuse_what_the_script_allocates_after_it(suite):
    suite.write("DATA = b'x' * (48 << 20)\nimport time\ntime.sleep(0.1)", "site-packages/heavy.py")
    suite.write(
        "import heavy, sys, time\nkept = b'x' * (int(sys.argv[1]) << 20)\ntime.sleep(0.1)", "script.py"
    )
    command = "run", "--trace", "off", "--budget", "peak=24MiB", "script.py"
    environment = {"PYTHONPATH": str(suite.path / "site-packages")}
    assert [suite.hostmem(*command, size, env=environment).code for size in ("0", "128")] == [0, 1]
