"""--hostmem-fit-gpu in real runs, on the stand-ins of fake_card/."""

import pytest
from harness import MiB
from test_fake_card import HAS_A_DRIVER, SOURCES, libraries  # noqa: F401

TWO = ("-p", "xdist", "-n2")
SWEEP = """
    {}
    @pytest.mark.parametrize("mib", [{}])
    def test_it(mib): work(mib)
"""
MARKER = "@pytest.mark.hostmem(gpu=lambda mib: mib * MiB)"


@pytest.fixture
def measure(suite, libraries):  # noqa: F811
    suite.write(HAS_A_DRIVER + "import sharing", "conftest.py")

    def measure(source, *options, **env):
        suite.write("    from sharing import work" + source)
        (totals := suite.path / "totals").write_text("0\n")
        env |= {"LD_LIBRARY_PATH": str(libraries), "PYTHONPATH": str(SOURCES)}
        result = suite.measure("-o", "hostmem_unmeasured=warn", *options, env=env)
        result.highest = max(map(int, totals.read_text().split())) // MiB
        return result

    return measure


@pytest.mark.parametrize("env", [{}, {"HIDES_PIDS": "1"}], ids=["listed", "in_a_container"])
def test_workers_take_turns_with_their_contexts_counted_and_their_caches_emptied(measure, env):
    # Two of these would fit but for the contexts.
    source = SWEEP.format(MARKER, "2000, 2001, 2002, 2003, 2004, 2005")
    result = measure(source, *TWO, "--hostmem-fit-gpu=50%", "--hostmem-fit=100%", **env)
    assert result.counts == {"passed": 6}, result.out
    assert 2000 < result.highest <= 4096
    assert len({test["worker"] for test in result.tests}) == 2
    assert {(each["memory"], each["source"]) for each in result.run["admissions"]} == {("gpu", "gpu")}


def test_cases_that_ran_out_get_the_card_to_themselves_and_are_then_known(measure):
    source = SWEEP.format("", "5000, 5001")
    assert measure(source, *TWO).counts == {"passed": 1, "failed": 1}  # if not by a tensor, then by a cache
    for sources in (["journal", "ran_out"], ["journal", "journal"]):
        result = measure(source, *TWO, "--hostmem-fit-gpu=90%")
        assert result.counts == {"passed": 2}, result.out
        assert sorted(each["source"] for each in result.run["admissions"]) == sources


def test_what_cannot_fit_is_skipped_but_not_for_a_context_that_nobody_made(measure):
    result = measure(SWEEP.format(MARKER, "3700, 5000"), *TWO, "--hostmem-fit-gpu=4GiB", "-rs")
    assert result.counts == {"passed": 1, "skipped": 1}, result.out
    assert "needs 4.88 GiB by its `gpu` budget, and --hostmem-fit-gpu of 4 GiB leaves" in result.out
    assert result.highest <= 4096


def test_a_case_that_was_too_large_is_tried_alone_and_stopped_at_its_room(measure):
    source = """
    def test_starts(): work(8)
    def test_it(): work(int(os.environ["MIB"]))
    def test_after(): work(1000)
    """
    over = measure(source, "--hostmem-fit-gpu=2GiB", MIB="3000")
    assert "over --hostmem-fit-gpu of 2 GiB: test_it.py::test_it took 2.93 GiB, and had no" in over.out
    stopped = measure(source, "--hostmem-fit-gpu=2GiB", MIB="3000")
    assert (stopped.counts, stopped.findings()) == ({"passed": 2, "skipped": 1}, []), stopped.out
    assert stopped.highest <= 2048
    assert measure(source, "--hostmem-fit-gpu=2GiB", MIB="500").counts == {"passed": 3}


def test_auto_takes_no_more_workers_than_leave_room(measure):
    options = ("-p", "xdist", "-nauto", "--hostmem-fit-gpu=4GiB")
    result = measure(SWEEP.format(MARKER, "3500"), *options, PYTEST_XDIST_AUTO_NUM_WORKERS="8")
    assert "2 workers in place of 8 workers, to fit 4 GiB of a GPU" in result.out


def test_without_a_card_it_only_warns_and_a_bare_number_is_refused(suite):
    suite.write("def test_it(): pass")
    result = suite.measure("-o", "hostmem_fit_gpu=90%", env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.code == 0 and "--hostmem-fit-gpu holds no case back" in result.out
    assert (
        "--hostmem-fit-gpu: 90 B is less than a CUDA context needs"
        in suite.pytest("--hostmem-fit-gpu=90").out
    )
