"""A test's descendants have lines, however they start and end. One real run serves most of these."""

import pytest
from harness import MiB, Suite, import_extension, mib, with_startup_file

import_extension()

WORK = """
    import concurrent.futures, marshal, multiprocessing, signal, subprocess
    from pytest_hostmem import region

    def work(size=40):
        data = np.ones(size * MiB, "u1")  # the work
        return data.size

    def run(target, *arguments, method="fork"):
        process = multiprocessing.get_context(method).Process(target=target, args=arguments)
        process.start()
        process.join()
        return process.exitcode
"""

SUITE = """
    @pytest.mark.parametrize("method", ["fork", "spawn"])
    def test_starts(method):
        assert run(work, method=method) == 0

    def test_grandchild():
        assert run(run, work, method="spawn") == 0

    def test_subprocess():
        subprocess.run([sys.executable, "-c", "import test_it; test_it.work()"], check=True)

    def test_exits_at_once():
        if (pid := os.fork()) == 0:
            work()
            os._exit(3)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3

    def fill_and_wait(filled):
        untouched = np.zeros(8 * MiB, "u1")
        data = np.ones(64 * MiB, "u1")  # killed here
        os.write(filled, b"x")
        time.sleep(60)

    def test_killed(hostmem):
        ready, filled = os.pipe()
        process = multiprocessing.get_context("fork").Process(target=fill_and_wait, args=(filled,))
        process.start()
        os.read(ready, 1)
        time.sleep(1)
        process.kill()
        process.join()

    def read_zeros():
        assert not np.zeros(256 * MiB, "u1").any()
        work()

    def test_reads_untouched_pages():
        run(read_zeros)

    def compare_after_the_peak():
        work(80)
        data = np.ones(MiB)
        np.corrcoef(data, data)  # the comparison

    @pytest.mark.hostmem(comparison="16 MiB")
    def test_category():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(compare_after_the_peak)

    @pytest.mark.hostmem(comparison="36 MiB")
    def test_category_in_turns():
        for _ in range(3):
            run(compare_after_the_peak)

    @pytest.mark.hostmem(copy="36 MiB")
    def test_category_on_both_sides():
        copy = region("copy")(work)
        run(copy, 24)
        copy(24)

    def read_back():
        with region("readback"):
            work()

    @pytest.mark.hostmem(readback="16 MiB")
    @pytest.mark.parametrize("method", ["fork", "spawn"])
    def test_region(method):
        run(read_back, method=method)

    @pytest.mark.hostmem(children="16 MiB")
    def test_children_budget():
        run(work)

    def count_references(names):
        for name in names:
            pass
        time.sleep(1)

    @pytest.mark.hostmem(copy="16 MiB")
    def test_reference_counts():
        run(count_references, [str(number) for number in range(1_000_000)])

    def test_many():
        for size in [2] * 100 + [40] + [2] * 50:
            if (pid := os.fork()) == 0:
                work(size)
                os._exit(0)
            os.waitpid(pid, 0)
        for _ in range(100):  # records are dropped at the next poll that sees a new child
            if len(os.listdir(os.environ["PYTEST_HOSTMEM_CHILDREN"].partition(":")[2])) < 200:
                return
            os.system("sleep 0.1")
        pytest.fail("the records of ended children pile up")

    EXEC = "import os, sys, time; time.sleep(0.2); os.execve(sys.executable, sys.argv[1:], {})"

    def hold_a_copy(size, *launcher, **options):
        source = f"import sys; data = bytearray({size} << 20).copy(); print(flush=True); sys.stdin.read()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*launcher, sys.executable, "-c", source], **pipes, **options) as process:
            process.stdout.readline()
            time.sleep(1)

    @pytest.mark.hostmem(copy="32 MiB")
    @pytest.mark.parametrize("size", [1, 64])
    def test_not_followed(size):
        hold_a_copy(size, env={})
        run(work, 200)  # so the children's peak is all explained

    @pytest.mark.hostmem(copy="32 MiB")
    def test_followed_until_exec():
        hold_a_copy(64, sys.executable, "-c", EXEC)

    @pytest.mark.hostmem(copy=0)
    def test_another_program():
        subprocess.run("dd if=/dev/zero bs=64M count=1 status=none | (sleep 0.3; cat >/dev/null)", shell=True)

    @pytest.mark.hostmem(copy=0)
    def test_small_programs():
        source = "import time; time.sleep(0.5)"
        processes = [subprocess.Popen([sys.executable, "-S", "-c", source]) for _ in range(4)]
        assert not any([process.wait() for process in processes])

    @pytest.mark.hostmem(copy=0)
    def test_followed_from_their_start():
        processes = [subprocess.Popen([sys.executable, "-c", "import time; time.sleep(0.2)"]) for _ in range(6)]
        assert not any([process.wait() for process in processes])

    def call_by_value(code):
        eval(marshal.loads(code))

    def send_by_value(code):
        "As cloudpickle does for joblib's workers."
        run(call_by_value, marshal.dumps(code.replace(co_filename="<dynamic-code>")), method="spawn")

    @pytest.mark.hostmem(copy="16 MiB")
    def test_by_value():
        send_by_value((lambda: np.ones(40 * MiB, "u1").copy()).__code__)  # sent by value

    @pytest.mark.hostmem(copy="16 MiB")
    def test_by_value_without_source():
        send_by_value(compile("np.ones(40 * MiB, 'u1').copy()", "gone.py", "eval"))

    def test_none(): pass

    class TestLastingWorker:
        @pytest.fixture(scope="class")
        def pool(self):
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                pool.submit(work, 100).result()
                yield pool

        @pytest.mark.parametrize("size", [80, 40, 0])
        def test_job(self, pool, size):
            pool.submit(work, size).result()

    def test_forkserver():
        assert run(work, method="forkserver") == 0
"""


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("suite"))
    suite.write(WORK + SUITE)
    result = suite.measure("-v", "--hostmem-html=run.html", env=with_startup_file(suite.path))
    result.line_of, result.path = suite.line_of, suite.path
    return result


def at_line(sites, line):
    return sum(site["bytes"] for site in sites or () if site["line"] == line)


@pytest.mark.parametrize(
    "name",
    ["starts[fork]", "starts[spawn]", "forkserver", "grandchild", "subprocess", "exits_at_once", "many"],
)
def test_the_childs_own_line(result, name):
    test = result.test(f"test_{name}")
    assert test["outcome"] == "passed", result.out
    assert at_line(test["child_sites"], result.line_of("# the work")) == mib(40)
    assert sum(site["bytes"] for site in test["child_sites"]) == test["children_peak"]
    assert test["child_processes"][0]["peak"] == mib(40)


def test_a_killed_child_is_charged_with_what_it_had_filled(result):
    (child,), line = result.test("test_killed")["child_processes"], result.line_of("# killed here")
    assert (at_line(child["sites"], line), child["peak"]) == (mib(64), mib(64))
    assert (child["cut_short_at"]["line"], child["oom_killed"]) == (line, False)
    for method in ("fork", "spawn"):
        assert result.test(f"test_starts[{method}]")["child_processes"][0]["cut_short_at"] is None


def test_pages_that_were_only_read_do_not_count(result):
    assert result.test("test_reads_untouched_pages")["child_processes"][0]["peak"] == mib(40)


def test_a_category_below_the_peak_of_a_terminated_worker(result):
    finding = result.finding("budget", budget="comparison")
    assert finding["subject"].endswith("test_category")
    assert (finding["bytes"], finding["site"]["line"]) == (mib(24), result.line_of("# the comparison"))


def test_children_that_take_turns_do_not_add_up(result):
    test = result.test("test_category_in_turns")
    assert (test["outcome"], test["category_peaks"]["comparison"]) == ("passed", mib(24))


def test_a_budget_that_the_test_and_its_child_may_break_together_does_not_hold(result):
    bounds = result.test("test_category_on_both_sides")["lower_bounds"]
    assert "break the budget together" in bounds["categories"]


@pytest.mark.parametrize("name", ["not_followed[64]", "followed_until_exec"])
def test_a_category_is_not_measured_if_a_child_that_is_not_followed_could_break_it(result, name):
    finding = result.finding("budget", subject=f"test_it.py::test_{name}")
    assert "not followed took enough to break it" in finding["message"]
    assert (finding["failed"], "pass them the environment" in finding["remedy"]) == (True, True)


@pytest.mark.parametrize(
    "name",
    ["not_followed[1]", "another_program", "small_programs", "followed_from_their_start", "reference_counts"],
)
def test_a_category_is_measured_beside_small_or_followed_children(result, name):
    assert result.test(f"test_{name}")["outcome"] == "passed", result.out


def test_a_function_that_was_pickled_by_value_has_its_line(result):
    finding = result.finding("budget", subject="test_it.py::test_by_value")
    assert (finding["bytes"], finding["site"]["line"]) == (mib(40), result.line_of("# sent by value"))


def test_a_category_is_not_measured_if_that_functions_source_is_unknown(result):
    finding = result.finding("budget", subject="test_it.py::test_by_value_without_source")
    assert "whose source was not found" in finding["message"]


def test_a_region_in_a_child(result):
    assert [finding["bytes"] for finding in result.findings("budget", budget="readback")] == [mib(40)] * 2


def test_the_children_budget_names_the_line_and_the_child(result):
    finding = result.finding("budget", budget="children")
    assert finding["site"]["line"] == result.line_of("# the work")
    assert "each at its own peak: child 1 (40 MiB)" in finding["message"]
    assert finding["remedy"].endswith("Or allow for it in the budget.")


def test_pages_copied_by_reference_counts_are_named(result):
    largest = result.test("test_reference_counts")["child_sites"][0]
    assert largest["category"] == "forked"
    assert largest["bytes"] > 40 * MiB


def test_a_lasting_worker_is_charged_test_by_test(result):
    line = result.line_of("# the work")
    sizes = [at_line(result.test(f"test_job[{size}]")["child_sites"], line) for size in (80, 40, 0)]
    assert sizes == [mib(80), mib(40), 0]


def test_without_children_there_are_no_sites_and_nothing_is_left_behind(result):
    assert result.test("test_none")["child_sites"] is None
    assert list(result.path.glob(".hostmem/*/hostmem-children-*")) == []


def test_the_switch_leaves_the_polled_total(suite):
    suite.write(
        WORK
        + """
    def hold():
        data = np.ones(40 * MiB, "u1")
        time.sleep(1)

    @pytest.mark.hostmem(copy="16 MiB")
    def test_it():
        assert "PYTEST_HOSTMEM_CHILDREN" not in os.environ
        run(hold)
    """
    )
    (test,) = suite.measure("-o", "hostmem_follow_children=false").tests
    assert (test["over_budget"], test["child_processes"]) == (True, [])
    assert "not followed" in test["lower_bounds"]["categories"]
    assert [site["category"] for site in test["child_sites"]] == ["unattributed"]
    assert test["children_peak"] >= 40 * MiB


def test_a_child_that_the_oom_killer_takes(suite):
    counter = "from pytest_hostmem._host import cgroup\ncgroup.oom_counter = lambda: 'events'\n"
    suite.write(counter, "conftest.py")
    suite.write("oom_kill 4\n", "events")
    suite.write(
        WORK
        + """
    def too_much():
        data = np.ones(64 * MiB, "u1")  # too much
        os.kill(os.getpid(), signal.SIGKILL)

    def test_it():
        run(too_much)
        with open("events", "w") as events:
            events.write("oom_kill 5")
    """
    )
    (warning,) = suite.measure().run["warnings"]
    assert "child 1 died, and the cgroup has counted an OOM kill" in warning
    assert f"test_it.py:{suite.line_of('# too much')}" in warning


def test_a_dataloaders_workers(suite):
    pytest.importorskip("torch")
    suite.write("""
        import torch

        class Large(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): return np.ones((20 + 20 * index) * MiB, "u1").size

        def test_it():
            list(torch.utils.data.DataLoader(Large(), num_workers=2))

        class Samples(torch.utils.data.Dataset):
            def __init__(self, keeps): self.keeps, self.cache = keeps, {}
            def __len__(self): return 48
            def __getitem__(self, index):
                sample = torch.ones(MiB // 4)
                self.cache[index * self.keeps] = sample
                return sample, any(name.endswith(".in_child") for name in sys.modules)

        @pytest.mark.parametrize("keeps", [False, True])
        def test_batches(keeps):
            *_, (_, has_searched) = torch.utils.data.DataLoader(Samples(keeps), batch_size=6, num_workers=1)
            assert has_searched.all() == keeps
    """)
    result = suite.measure()
    assert result.counts == {"passed": 3}, result.out
    finding = result.finding("accumulation", subject="test_it.py::test_batches[True]")
    assert (finding["bytes"], finding["holder"].partition("[")[0]) == (mib(48), "dataset.cache")
    assert "in worker 0" in finding["message"]
    children = result.tests[0]["child_processes"]
    assert [(child["role"], child["peak"]) for child in children] == [
        ("worker 1", mib(40)),
        ("worker 0", mib(20)),
    ]


def test_a_child_whose_table_of_stacks_is_full_says_so(suite):
    suite.write(
        WORK
        + """
    def fill_the_table():
        def allocate(): return bytes(65536)

        for number in range(7000):  # each leaves a frame of 8 KiB
            name = str(number) + chr(0x1F600) * 1020
            allocate.__code__ = allocate.__code__.replace(co_filename=name, co_qualname=name)
            allocate()

    @pytest.fixture(scope="module")
    def pool():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(fill_the_table)
            yield pool

    @pytest.mark.hostmem(comparison="16 MiB")
    def test_it(pool):
        pool.apply(work)
    """
    )
    (test,) = suite.measure().tests
    assert test["dropped"] > 0
    assert "records have room for" in test["lower_bounds"]["categories"]
