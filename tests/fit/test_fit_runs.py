"""--hostmem-fit and the run's peak, in real runs."""

import itertools
import shutil

import pytest
from harness import PRELUDE, ROOT, MiB, mib

from pytest_hostmem._fit.plan import make_plan
from pytest_hostmem._storage.files import load_run

TWO = ("-p", "xdist", "-n2")
CAP = "--hostmem-fit=480MiB"  # room for two workers, the controller and one case of 250 MiB, but not for two

HELPERS = """
from pathlib import Path

def hold(mib, seconds=0.3):
    block = np.ones(mib * MiB, np.uint8)
    time.sleep(seconds)

def meet(count=2):
    Path(f"met-{os.getpid()}").touch()
    deadline = time.monotonic() + 60
    while len(list(Path().glob("met-*"))) < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)
"""
LARGE = """
    @pytest.mark.hostmem(expected="250 MiB")
    @pytest.mark.parametrize("n", range({}))
    def test_large(n): hold(250)
"""
HUGE = """
    @pytest.fixture
    def device(): Path("started").touch()

    @pytest.mark.hostmem(expected=lambda gib: gib << 30)
    @pytest.mark.parametrize("gib", [3])
    def test_huge(gib, device): pass

    @pytest.mark.skipif("True", reason="its own reason")
    @pytest.mark.hostmem(expected="3 GiB")
    def test_marked(): pass

    def test_unknown(): pass
"""


def write(suite, source, name="test_it.py"):
    suite.write(source, name, prelude=PRELUDE + HELPERS)


def took_turns(tests):
    ordered = sorted(tests, key=lambda test: test["started"])
    return all(a["started"] + a["duration"] <= b["started"] for a, b in itertools.pairwise(ordered))


def idle(result):
    return sum(test["host_start"] for test in result.tests) + result.run["peaks"][0]["controller"]


def test_the_peak_of_two_workers_is_in_the_summary_the_json_and_the_journal(suite):
    write(
        suite,
        """
        @pytest.mark.parametrize("n", range(2))
        def test_it(n):
            block = np.ones(200 * MiB, np.uint8)
            meet()
            time.sleep(0.3)
        """,
    )
    result = suite.measure(*TWO)
    assert result.run["peak"] - idle(result) == mib(400)
    assert sorted(result.run["peaks"][0]["running"]) == ["test_it.py::test_it[0]", "test_it.py::test_it[1]"]
    for out in (result.out, suite.hostmem("report").out):
        assert "in 2 workers and the controller, during test_it.py::test_it[" in out


@pytest.mark.parametrize(
    "body",
    [
        "block = np.ones(100 * MiB, np.uint8); subprocess.run([sys.executable, '-c', CHILD])",
        "request.getfixturevalue('model')",
    ],
    ids=["child", "fixture"],
)
def test_a_child_and_a_wide_fixture_count_in_the_peak_and_in_the_plan(suite, body):
    write(
        suite,
        f"""
        import subprocess
        CHILD = "import time; block = b'x' * (200 << 20); time.sleep(0.5)"

        @pytest.fixture(scope="session")
        def model():
            scratch = np.ones(200 * MiB, np.uint8)
            return np.ones(100 * MiB, np.uint8)

        def test_it(request): {body}
        """,
    )
    result = suite.measure()
    assert result.run["peak"] - idle(result) == mib(300)
    plan = make_plan(load_run(suite.path / "run.json"), 1024 * MiB, cores=1)
    assert plan.measured.peak - idle(result) == mib(300)


def test_pages_that_two_workers_share_count_once(suite):
    write(
        suite,
        """
        import mmap

        @pytest.mark.parametrize("n", range(2))
        def test_it(n):
            meet()
            with open(os.environ["SEGMENT"], "r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
                pages[::4096] = b"x" * (len(pages) // 4096)
                time.sleep(1.5)
        """,
    )
    memory = pytest.importorskip("multiprocessing.shared_memory").SharedMemory(create=True, size=48 * MiB)
    try:
        result = suite.measure(*TWO, env={"SEGMENT": f"/dev/shm/{memory.name}"})
    finally:
        memory.close()
        memory.unlink()
    assert result.run["peak"] - idle(result) == mib(48, within=12)


@pytest.mark.parametrize("mode", ["load", "loadscope", "loadfile", "loadgroup", "worksteal", "each"])
def test_large_cases_take_turns_in_every_mode(suite, mode):
    for name in ("test_a.py", "test_b.py"):
        write(suite, LARGE.format(1 if mode == "each" else 2), name)
    result = suite.measure(*TWO, f"--dist={mode}", CAP)
    assert result.counts == {"passed": 4}
    assert {test["worker"] for test in result.tests} == {"gw0", "gw1"}
    assert took_turns(result.tests) and 250 * MiB < result.run["peak"] <= 480 * MiB


def test_cases_that_fit_together_run_together(suite):
    write(suite, LARGE.format(2).replace("250", "100").replace("hold(100)", "meet()"))
    assert suite.measure(*TWO, CAP).counts == {"passed": 2}


@pytest.mark.alone
def test_waiting_counts_toward_no_timeout_and_no_duration(suite):
    write(
        suite,
        """
        @pytest.mark.hostmem(expected="250 MiB")
        def test_slow():
            Path("began").touch()
            time.sleep(4)

        def test_before_slow(): pass

        def test_before_quick():
            while not Path("began").exists(): time.sleep(0.01)

        @pytest.mark.timeout(2)
        @pytest.mark.hostmem(expected="250 MiB")
        def test_quick(): pass
        """,
    )
    result = suite.measure(*TWO, "-p", "timeout", CAP, "--junitxml=junit.xml")
    (quick,) = [case for case in result.run["admissions"] if case["nodeid"].endswith("test_quick")]
    assert result.counts == {"passed": 4}
    assert quick["waited"] > 2 > result.test("::test_quick")["duration"]
    assert 'name="test_quick" time="0.' in (suite.path / "junit.xml").read_text()
    assert "1 case waited for memory" in result.out


def test_a_crashed_worker_gives_its_share_back(suite):
    write(suite, LARGE.format(4).replace("hold(250)", "time.sleep(0.3); n or os._exit(1)"))
    result = suite.measure(*TWO, CAP)
    assert result.counts == {"failed": 1, "passed": 3}
    assert len(result.run["admissions"]) == 4


@pytest.mark.parametrize("how", [(), TWO], ids=["alone", "xdist"])
def test_a_case_that_cannot_fit_is_skipped_with_its_prediction(suite, how):
    write(suite, HUGE)
    result = suite.measure(*how, CAP, "-rs")
    assert (result.code, result.counts) == (0, {"passed": 1, "skipped": 2})
    assert "needs 3 GiB by its `expected`, and --hostmem-fit of 480 MiB leaves" in result.out
    assert "1 case cannot fit (skipped):\n    3 GiB  test_it.py::test_huge[3]" in result.out
    assert not (suite.path / "started").exists()


def test_under_strict_it_fails_and_under_report_only_it_runs(suite):
    write(suite, HUGE)
    suite.write("[pytest]\nhostmem_fit = 480 MiB", "pytest.ini")
    strict = suite.measure("--hostmem-strict")
    assert (strict.code, strict.counts) == (1, {"failed": 1, "passed": 1, "skipped": 1})
    assert not (suite.path / "started").exists()
    report_only = suite.measure("--hostmem-strict", "--hostmem-report-only")
    assert report_only.counts == {"passed": 2, "skipped": 1}
    assert "1 case cannot fit (ran all the same)" in report_only.out


def test_under_strict_an_xfail_mark_does_not_hide_it(suite):
    write(suite, "@pytest.mark.xfail\n@pytest.mark.hostmem(expected='3 GiB')\ndef test_huge(): pass")
    strict = suite.measure(CAP, "--hostmem-strict")
    assert (strict.code, strict.counts) == (1, {"failed": 1})


def test_under_report_only_a_running_case_takes_no_room_for_good(suite):
    write(
        suite,
        """
        @pytest.mark.xdist_group("a")
        def test_ends_its_worker(): meet()

        @pytest.mark.xdist_group("b")
        @pytest.mark.hostmem(expected="250 MiB")
        @pytest.mark.parametrize("n", range(2))
        def test_large(n):
            block = np.ones(250 * MiB, np.uint8)
            meet()
            time.sleep(1 - n)
        """,
    )
    result = suite.measure(*TWO, "--dist=loadgroup", CAP, "--hostmem-report-only")
    assert [case["room"] for case in result.run["admissions"]] == [None, None]


def test_under_report_only_nothing_waits(suite):
    write(suite, LARGE.format(2).replace("hold(250)", "meet()"))
    assert suite.measure(*TWO, CAP, "--hostmem-report-only").counts == {"passed": 2}


def test_the_journal_and_the_baseline_predict_a_case_and_its_fixture(suite):
    write(
        suite,
        """
        @pytest.fixture(scope="module")
        def model(): return np.ones(100 * MiB, np.uint8)

        def test_first(model): hold(50, 0)
        def test_second(model): hold(50, 0)
        def test_large(): hold(200, 1)
        """,
    )
    unknown = suite.measure("--hostmem-fit=280MiB")
    assert "over --hostmem-fit\n  test_it.py::test_large took 20" in unknown.out
    (suite.path / "run.json").rename(suite.path / "baseline.json")
    for source, options in (
        ("journal", ()),
        ("journal", ()),
        ("baseline", ("--hostmem-baseline=baseline.json",)),
    ):
        result = suite.measure("--hostmem-fit=280MiB", *options)
        assert result.counts == {"passed": 2, "skipped": 1}
        predicted = [(case["predicted"], case["source"]) for case in result.run["admissions"]]
        assert predicted == [(mib(size), source) for size in (150, 50, 200)]


def test_a_sweep_s_earlier_cases_stop_its_largest(suite):
    write(
        suite,
        """
        @pytest.mark.parametrize("size", [16, 32, 48, 64, 80, 4000])
        def test_it(size):
            assert size < 4000
            hold(size, 0)
        """,
    )
    result = suite.measure(CAP)
    assert result.counts == {"passed": 5, "skipped": 1}
    last = result.run["admissions"][-1]
    assert (last["predicted"], last["source"]) == (pytest.approx(4000 * MiB, rel=0.15), "model")


def test_a_wrong_prediction_is_named(suite):
    write(suite, "@pytest.mark.hostmem(expected='20 MiB', slack='1 GiB')\ndef test_it(): hold(200, 0)")
    result = suite.measure("--hostmem-fit=200MiB")
    assert result.code == 0
    assert "MiB, and its `expected` predicted 20 MiB" in result.out


def test_auto_takes_the_workers_that_fit_and_a_number_stands(suite):
    write(suite, "TABLE = np.ones(100 * MiB, np.uint8)\n" + LARGE.format(2).replace("\n    ", "\n"))
    options = ("-p", "xdist", "--hostmem-fit=680MiB")
    auto = suite.measure(*options, "-nauto", env={"PYTEST_XDIST_AUTO_NUM_WORKERS": "8"})
    assert (len(auto.run["workers"]), auto.counts) == (2, {"passed": 2})
    assert "2 workers in place of 8" in auto.out
    explicit = suite.measure(*options, "-n3")
    assert (len(explicit.run["workers"]), explicit.counts) == (3, {"skipped": 2})
    assert "2 of them would fit with fewer workers" in explicit.out


def test_machines_are_counted_apart(suite):
    suite.write("import os, platform\nplatform.node = lambda: os.environ.get('NODE', 'here')", "conftest.py")
    write(suite, LARGE.format(2).replace("hold(250)", "meet()"))
    result = suite.measure("-p", "xdist", "-d", "--tx=popen", "--tx=popen//env:NODE=there", CAP)
    assert result.counts == {"passed": 2}
    assert {peak["host"]: peak["controller"] > 0 for peak in result.run["peaks"]} == {
        "here": True,
        "there": False,
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--hostmem-fit=8MiB"], "--hostmem-fit: 8 MiB is less than the "),
        (["--hostmem-fit=120MiB"], "that an idle worker holds after collection"),
        (["--hostmem-fit=120MiB", *TWO], "that an idle worker holds after collection"),
        (["--hostmem-fit=0%"], "not a percentage"),
        (["--hostmem", "-o", "hostmem_fit=2 GiBs"], "hostmem_fit: '2 GiBs' has the unknown unit"),
    ],
)
def test_a_size_that_cannot_work_is_a_usage_error(suite, options, cause):
    write(suite, "TABLE = np.ones(150 * MiB, np.uint8)\ndef test_it(): pass")
    result = suite.pytest(*options)
    assert (result.code, cause in result.out) == (4, True), result.out


def test_a_missing_baseline_is_an_error_here_too(suite):
    write(suite, "def test_it(): pass")
    result = suite.pytest("--hostmem-fit=90%", "--hostmem-baseline=gone.json")
    assert result.code == pytest.ExitCode.USAGE_ERROR and "gone.json: no such file" in result.out


def test_a_ledger_that_cannot_be_made_is_a_warning(suite):
    suite.write("import tempfile\ndef pytest_configure(): tempfile.tempdir = 'gone'", "conftest.py")
    write(suite, "def test_it(): pass")
    result = suite.measure(CAP)
    assert result.counts == {"passed": 1}
    assert "cannot keep its ledger" in result.out


def test_losing_the_ledger_harms_no_test(suite):
    (suite.path / "tmp").mkdir()
    write(
        suite,
        """
        def test_cleans_up():
            for file in Path("tmp").glob("hostmem-fit-*"): file.unlink()
        def test_next(): pass
        """,
    )
    result = suite.measure(CAP, env={"TMPDIR": str(suite.path / "tmp")})
    assert result.counts == {"passed": 2}
    assert "--hostmem-fit no longer holds cases back" in result.out


def test_the_example_is_planned_and_then_fits(suite):
    shutil.copytree(ROOT / "examples" / "fit", suite.path, dirs_exist_ok=True)
    result = suite.measure(*TWO, "--hostmem-fit=512MiB")
    assert result.counts == {"passed": 12}
    assert 300 * MiB < result.run["peak"] <= 512 * MiB
    assert (
        "2 workers would fit without --hostmem-fit if 4 tests" in suite.hostmem("plan", "--memory=512MiB").out
    )
