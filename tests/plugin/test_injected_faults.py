"""Whichever step of ours fails, tests end as they would, and no budget is passed or broken wrongly."""

import pytest
from harness import Suite

from pytest_hostmem._storage.files import load_run
from pytest_hostmem._verdicts.checks import checks

# The steps, as MODULE:NAME below pytest_hostmem. Several figures rest on each of the first few.
VITAL = [
    "_capture.levels:Levels.count",
    "_capture.meter:Meter.pause",
    "_capture.meter:Meter.resume",
    "_host.symbols:Symbols.load",
    "_host.tracker:Tracker.log",
]
OPTIONAL = """
    _leaks.live.explain:Explainer._look_everywhere
    _capture.outside:OutsideWatch.children_hold _capture.outside:OutsideWatch._poll_children
    _capture.outside:OutsideWatch.pause _capture.outside:OutsideWatch.resume
    _host.segments:Segments.new _host.tmpfs:TmpfsFiles.changes
    _devices.meter:DeviceMeter.open _devices.meter:DeviceWindow.pause _devices.meter:DeviceWindow.resume
    _devices.meter:DeviceWindow.settle _devices.meter:DeviceWindow.finish
    _capture.settling:Settler.settle _capture.retention:Retention.explain
    _capture.retention:Retention.retained
    _leaks.live.explain:Explainer.look _leaks.holders.search:BlockSearch.near
    _leaks.live.explain:Explainer._take_census
    _host.tracker:Tracker.blocks_born_at
    _recording.record:find_peak _recording.record:regrowths
""".split()  # noqa: SIM905
STEPS = OPTIONAL + VITAL  # the full search is first, since it runs only once for a stack

# The step fails from before each of its tests' windows opens until that has closed.
CONFTEST = """
    import contextlib, pkgutil
    from unittest import mock
    import pytest

    def pytest_runtest_logfinish():
        from test_it import CHILDREN

        while CHILDREN:
            CHILDREN.pop().communicate(b"\\n")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(item):
        step = item.callspec.params["step"]
        if step == "none":
            return (yield)
        owner, _, name = f"pytest_hostmem.{step}".replace(":", ".").rpartition(".")

        def fail(*arguments, **keywords):
            with open("injected", "a") as file:
                print(step, file=file)
            raise OSError("injected")

        owner = pkgutil.resolve_name(owner)
        with contextlib.ExitStack() as patches:
            # Beside an NVIDIA driver, the window is of a subclass.
            for each in [owner, *getattr(owner, "__subclasses__", list)()]:
                patches.enter_context(mock.patch.object(each, name, fail))
            return (yield)
"""

WATCHER_DIES = """
    from pytest_hostmem._host import poller

    poller.NativePoller.sleep = poller.PythonPoller.sleep = None
"""

CASES = """
    import ctypes, subprocess

    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    KEPT, CHILDREN = [], []
    pytestmark = pytest.mark.parametrize("step", STEPS)

    @pytest.fixture(scope="class")  # outside a class, it pauses every test's window
    def wide():
        pass

    def work():
        # It lives until the window has closed, so that its figure does not depend on the machine's load.
        script = "held = b'x' * (16 << 20); print(flush=True); input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        CHILDREN.append(subprocess.Popen([sys.executable, "-S", "-c", script], **pipes))
        CHILDREN[-1].stdout.readline()
        time.sleep(0.05)
        KEPT.append(np.ones(MiB, np.uint8))
        ctypes.memset(libc.malloc(MiB), 1, MiB)
        for size in (1, 2, 3, 4):
            staging = np.ones(size * MiB, np.uint8)
        copy = staging.astype(np.float32)

    @pytest.mark.hostmem(peak="8 MiB", retained="1 MiB", copy="8 MiB", reallocations=1, children="1 MiB")
    def test_over(step, wide):
        work()

    @pytest.mark.hostmem(peak="32 MiB", retained="3 MiB", copy="48 MiB", reallocations=3, children="40 MiB")
    def test_within(step, wide):
        work()

    def test_fails(step):
        pytest.fail("its own", pytrace=False)
"""

BUDGETS = {"peak", "retained", "copy", "reallocations", "children"}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("faults"))
    suite.expects_faults = True
    suite.write(CONFTEST, "conftest.py")
    suite.write(f"    STEPS = {[*STEPS, 'none']}\n{CASES}")
    suite.measure("--tb=no")
    return suite


@pytest.fixture(scope="module")
def run(project):
    return load_run(project.path / "run.json")


def case(run, name, step):
    (test,) = [test for test in run.tests if test.nodeid.endswith(f"{name}[{step}]")]
    return test


def results(run, test):
    found = {check.key: check for check in checks(test, run.unmeasured)}
    assert set(found) == BUDGETS
    return {key: "broken" if c.broken else "not measured" if c.gap else "held" for key, c in found.items()}


def test_once_the_faults_are_over_every_budget_is_judged(run):
    assert results(run, case(run, "test_over", "none")) == dict.fromkeys(BUDGETS, "broken")
    assert results(run, case(run, "test_within", "none")) == dict.fromkeys(BUDGETS, "held")


@pytest.mark.parametrize("step", STEPS)
def test_each_budget_is_judged_rightly_or_not_measured(project, run, step):
    assert step in (project.path / "injected").read_text(encoding="utf-8").split()
    over, within, fails = (case(run, name, step) for name in ("test_over", "test_within", "test_fails"))
    assert "held" not in results(run, over).values(), results(run, over)
    assert "broken" not in results(run, within).values(), results(run, within)
    assert (over.outcome, fails.outcome, fails.over_budget) == ("failed", "failed", False)
    assert within.outcome == ("failed" if "not measured" in results(run, within).values() else "passed")


@pytest.mark.parametrize("step", OPTIONAL)
def test_a_fault_costs_only_its_own_step(run, step):
    over = case(run, "test_over", step)
    lost = {key for key, result in results(run, over).items() if result != "broken"}
    assert len(lost) <= 1, lost


def test_a_figure_whose_start_was_not_read_is_not_measured(run):
    for name in ("pause", "resume"):
        assert case(run, "test_within", f"_capture.outside:OutsideWatch.{name}").children_peak is None
        assert case(run, "test_within", f"_capture.meter:Meter.{name}").peak is None


def test_the_run_warns_once_of_the_error_and_names_each_budget_that_it_cost(run):
    assert sum(warning.startswith("some figures are not measured") for warning in run.warnings) == 1
    for key in ("retained", "copy", "reallocations", "children"):
        assert any(f"`{key}`" in warning for warning in run.warnings), run.warnings


@pytest.mark.parametrize("trace", ["auto", "off"])
def test_the_watchers_death_lets_no_budget_pass_in_silence(suite, trace):
    suite.expects_faults = True
    suite.write(WATCHER_DIES, "conftest.py")
    suite.write(f"    STEPS = ['none']\n{CASES}")
    suite.measure("--tb=no", f"--hostmem-trace={trace}")
    run = load_run(suite.path / "run.json")
    over, within = (results(run, case(run, name, "none")) for name in ("test_over", "test_within"))
    assert (over["peak"], over["retained"], within["children"]) == ("broken", "broken", "not measured")
    assert "held" not in over.values(), over
    assert "broken" not in within.values(), within


@pytest.mark.parametrize(
    ("step", "trace"),
    [("_capture.logs:replay", "all"), ("_leaks.holders.growth:CensusSearch.prepare", "off")],
)
def test_a_step_of_another_way_of_tracing_costs_only_itself(suite, step, trace):
    if trace == "all":
        pytest.importorskip("memray")
    suite.expects_faults = True
    suite.write(CONFTEST, "conftest.py")
    suite.write(f"    STEPS = [{step!r}]\n{CASES}")
    suite.measure("--tb=no", f"--hostmem-trace={trace}")
    run = load_run(suite.path / "run.json")
    over, within = (results(run, case(run, name, step)) for name in ("test_over", "test_within"))
    assert step in (suite.path / "injected").read_text(encoding="utf-8").split()
    assert (over["peak"], over["retained"], over["children"]) == ("broken",) * 3
    assert (within["peak"], within["retained"], within["children"]) == ("held",) * 3
