"""`steps` and the `step_growth` budget."""

import pytest
from harness import MiB, Suite, about

from pytest_hostmem import steps

LIBRARY = """
    def serve(recent, kept):
        recent.append([float(j) for j in range(100)])
        kept.append([float(j) for j in range(100)])
"""

TRAINING = """
    from pytest_hostmem import steps
    from test_it import KEPT, MiB, np

    for _ in steps(range(30)):
        KEPT.append(np.ones(MiB // 8, np.uint8))
"""

STEPS = """
    import collections, gc, mmap, os, tempfile, threading
    import library
    from pytest_hostmem import steps

    pytestmark = pytest.mark.hostmem(step_growth="2 KiB")
    KEPT = []

    def test_large():
        results = []
        for _ in steps(range(30)):
            results.append(np.ones(MiB // 4, np.uint8))

    def test_small():
        for n in steps(range(200)):
            KEPT.append([float(j) for j in range(100)])

    def test_one_value():
        past = np.zeros(0, np.uint8)
        for _ in steps(range(50)):
            past = np.concatenate([past, np.ones(MiB // 8, np.uint8)])

    def test_break():
        for n in steps(iter(int, 1)):
            KEPT.append(np.ones(MiB // 8, np.uint8))
            if len(KEPT) % 100 == 0:
                break

    def test_nested():
        for _ in steps(range(20)):
            for _ in steps(range(4)):
                KEPT.append(np.ones(MiB // 8, np.uint8))

    def test_thread():
        def work():
            for _ in steps(range(20)):
                KEPT.append(np.ones(MiB // 8, np.uint8))
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    def test_beside_a_cache():
        recent = collections.deque(maxlen=10)
        for _ in steps(range(200)):
            library.serve(recent, KEPT)

    def test_collected_afterwards():
        results = []
        for _ in steps(range(200)):
            results.append([float(j) for j in range(100)])
        results.append(results)
        del results
        gc.collect()

    def test_no_steps():
        pass

    def test_clean_warm_up():
        state = {}
        for n in steps(range(50)):
            state.setdefault(min(n, 2), np.ones(8 * MiB, np.uint8))

    def test_clean_batches_of_any_size():
        for n in steps(range(50)):
            batch = np.ones((n * 7 % 10 + 1) * MiB // 4, np.uint8)

    def test_clean_deque():
        recent = collections.deque(maxlen=20)
        for _ in steps(range(100)):
            recent.append(np.ones(MiB // 4, np.uint8))

    def test_clean_deque_of_small_objects():
        recent = collections.deque(maxlen=3)
        for _ in steps(range(30)):
            recent.append([float(j) for j in range(10_000)])

    def test_clean_numbers():
        losses = []
        for n in steps(range(1000)):
            losses.append(float(np.ones(100).sum()))

    def test_clean_tuples_that_fill_pythons_free_lists():
        for _ in steps(range(30)):
            for size in (3, 4, 5) * 20:
                tuple(each for each in range(size))

    def test_queue_that_is_fed_too_fast():
        queue = collections.deque()
        for _ in steps(range(60)):
            queue.extend(np.ones(MiB // 8, np.uint8) for _ in range(2))
            queue.popleft()

    def test_module_that_loops():
        import training

    def shared():
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            os.posix_fallocate(file.fileno(), 0, MiB // 4)
            return mmap.mmap(file.fileno(), 0)

    def test_shared_memory():
        batches = [shared() for _ in steps(range(30))]

    def test_shared_memory_that_it_reads():
        batches = []
        for _ in steps(range(30)):
            batches.append(shared())
            batches[-1].find(b"end")

    def test_clean_shared_memory():
        recent = collections.deque(maxlen=4)
        for n in steps(range(30)):
            recent.extend(shared() for _ in range(1 + n % 2))

    def test_dicts():
        for n in steps(range(30)):
            KEPT.extend({"n": n} for _ in range(15))

    def test_tuples():
        for n in steps(range(30)):
            KEPT.extend((None, n, None) for _ in range(60))

    def test_clean_generator_that_raises():
        def broken():
            yield from range(10)
            raise error
        error = KeyError("its own")
        with pytest.raises(KeyError) as caught:
            list(steps(broken()))
        assert caught.value is error
"""

KEPT_A_STEP = {
    "large": MiB // 4,
    "shared_memory_that_it_reads": MiB // 4,
    "small": 4100,
    "beside_a_cache": 4100,
    "collected_afterwards": 4100,
    "tuples": 4000,
    "dicts": 2900,
    "queue_that_is_fed_too_fast": MiB // 8,
    "module_that_loops": MiB // 8,
    "one_value": MiB // 8,
    "break": MiB // 8,
    "nested": MiB // 2,
    "thread": MiB // 8,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("steps"))
    suite.write(LIBRARY, "site-packages/library.py")
    suite.write(STEPS)
    suite.write(TRAINING, "training.py")
    return suite.measure(env={"PYTHONPATH": str(suite.path / "site-packages")})


@pytest.mark.parametrize("name", KEPT_A_STEP)
def test_a_broken_budget_is_one_finding_with_its_holder(run, name):
    (finding,) = run.findings(subject=f"test_it.py::test_{name}")
    assert (finding["budget"], finding["failed"]) == ("step_growth", True)
    assert finding["bytes"] == about(KEPT_A_STEP[name])
    holders = (
        "test_it.KEPT[",
        "training.KEPT[",
        "local results[",
        "local past",
        "local queue[",
        "local batches[",
    )
    assert finding["holder"].startswith(holders), finding["message"]


def test_shared_memory_that_piles_up_breaks_the_budget_too(run):
    (finding,) = run.findings(subject="test_it.py::test_shared_memory")
    assert (finding["memory"], finding["bytes"], finding["failed"]) == ("tmpfs", MiB // 4, True)


def test_the_clean_twins_pass(run):
    assert {each["outcome"] for each in run.tests if "clean" in each["nodeid"]} == {"passed"}, run.out


def test_a_budget_without_steps_fails(run):
    assert run.test("test_no_steps")["outcome"] == "failed" and "has no steps to judge" in run.out


def test_a_long_loop_has_few_levels(run):
    record = run.test("test_clean_numbers")["steps"]
    assert (record["count"], record["levels"][-1]["step"]) == (1000, 1000) and len(record["levels"]) < 120


def test_an_accumulation_has_a_steps_share(suite):
    suite.write("""
        from pytest_hostmem import steps
        def test_it():
            columns = []
            for _ in steps(range(40)):
                columns.append(np.ones(MiB, np.uint8)[:9])
    """)
    assert suite.measure().finding("accumulation")["step_bytes"] == about(MiB)


def test_the_search_among_very_many_small_blocks_is_no_part_of_the_peak(suite):
    suite.write("""
        from pytest_hostmem import steps
        @pytest.mark.hostmem(step_growth="1 KiB")
        def test_it():
            rows = []
            for _ in steps(range(100)):
                rows += [[] for _ in range(2000)]
    """)
    result = suite.measure()
    assert result.finding("budget")["holder"].startswith("local rows")
    assert result.tests[0]["peak"] < 32 * MiB  # the rows have 14
    assert result.tests[0]["retained"] < MiB


def test_without_the_tracker_the_budget_is_not_measured(suite):
    suite.write(STEPS.replace("import library", ""))
    result = suite.measure("--hostmem-trace=off", "-k", "clean_numbers")
    assert result.code == 1 and "only with the tracker" in result.out


def test_without_the_plugin_it_only_yields():
    source = (each for each in range(5))
    for _ in steps(source):
        break
    assert list(steps(source)) == [1, 2, 3, 4]


def test_a_buffer_that_each_step_writes_more_of_is_not_told_to_get_a_bound(suite):
    suite.write("""
        from pytest_hostmem import steps
        @pytest.mark.hostmem(step_growth="16 KiB")
        def test_it():
            cache = np.zeros((32, MiB // 8))
            for step in steps(range(32)):
                cache[step] = 1
    """)
    assert "fill it where it is made" in suite.measure().finding("budget")["remedy"]


def test_the_storing_line_is_that_of_the_queue_that_grows(suite):
    suite.write("""
        import queue
        from pytest_hostmem import steps
        @pytest.mark.hostmem(step_growth="16 KiB")
        def test_it():
            inbox, dead = queue.Queue(), queue.Queue()
            for _ in steps(range(32)):
                inbox.put(np.ones(MiB, np.uint8))
                dead.put(inbox.get())
    """)
    assert suite.measure().finding("budget")["stored_at"]["code"] == "dead.put(inbox.get())"


def test_a_loop_that_was_left_open_does_not_let_the_next_one_pass_unseen(suite):
    suite.write("""
        from pytest_hostmem import steps
        @pytest.mark.hostmem(step_growth="64 KiB")
        @pytest.mark.parametrize("is_nested", [False, True])
        def test_it(is_nested):
            outer = steps(range(20))
            for step in outer:
                list(steps(range(3 * is_nested))) if is_nested else None
                if step == 10:
                    break
            list(steps(range(20)))
    """)
    finding = suite.measure().finding("budget")
    assert finding["subject"].endswith("[False]") and "close() the first" in finding["message"]
