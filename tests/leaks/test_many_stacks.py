"""Small budgets beside code that allocates from very many stacks, as a large import or a compiler does."""

import re

import pytest
from harness import Suite, about

# Each of its small blocks comes by a deep stack of its own, and no smaller object comes between them.
COMPILER = """
    import itertools

    def left(way, depth):
        return way[depth % 16](way, depth - 1) if depth else bytes(400)

    def right(way, depth):
        return way[depth % 16](way, depth - 1) if depth else bytes(400)

    def work():
        for way in itertools.product((left, right), repeat=16):
            left(way, 120)
"""

TESTS = """
    import compiler
    from pytest_hostmem import assert_no_leak, steps

    KEPT = []

    @pytest.mark.hostmem(growth="4 KiB")
    @pytest.mark.parametrize("n", range(4))
    def test_clean_import(n):
        import large

    @pytest.mark.hostmem(retained="4 KiB")
    def test_leak_after_an_import():
        import larger
        KEPT.append(bytes(20_000))

    @pytest.mark.parametrize("size", [0, 100])
    def test_calls(size):
        waiting = [compiler.work]
        assert_no_leak(lambda: waiting.pop()() if waiting else size and KEPT.append(bytes(size)))

    @pytest.mark.hostmem(step_growth="4 KiB")
    @pytest.mark.parametrize(("compiles_in", "size"), [(1, 0), (1, 20_000), (10, 0)])
    def test_loop(compiles_in, size):
        for step in steps(range(20)):
            if step == compiles_in:
                compiler.work()
            KEPT.append(bytes(size))
        np.ones(8 * MiB, np.uint8)

    @pytest.mark.hostmem(retained="4 KiB")
    def test_deep():
        import sys, time

        def seconds_at(depth):
            if depth:
                return seconds_at(depth - 1)
            began = time.thread_time()
            for _ in range(1000):
                bytes(400)
            return time.thread_time() - began

        sys.setrecursionlimit(100_000)
        assert seconds_at(40_000) < 5 * seconds_at(1500)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("stacks"))
    suite.write(COMPILER, "site-packages/compiler.py", prelude="")
    for name in ("large", "larger"):
        suite.write("import compiler; compiler.work()", f"site-packages/{name}.py", prelude="")
    suite.write(TESTS)
    return suite.measure(env={"PYTHONPATH": str(suite.path / "site-packages")})


def test_a_large_import_leaves_a_small_budget_measured(run):
    assert not run.findings(subject="test_it.py::test_clean_import"), run.out
    (finding,) = run.findings(subject="test_it.py::test_leak_after_an_import")
    assert finding["bytes"] == about(20_000) and finding["holder"].startswith("test_it.KEPT[")


def test_a_compile_in_the_first_steps_leaves_the_later_ones_measured(run):
    assert run.test("test_loop[1-0]")["outcome"] == "passed", run.out
    (finding,) = run.findings(subject="test_it.py::test_loop[1-20000]")
    assert finding["bytes"] == about(20_000) and finding["holder"].startswith("test_it.KEPT[")


def test_a_compile_in_the_first_call_leaves_the_later_calls_measured(run):
    assert run.test("test_calls[0]")["outcome"] == "passed", run.out
    assert re.search(r"AssertionError: each call keeps 1\d\d bytes", run.out)


def test_a_full_table_holds_no_budget_and_large_blocks_keep_their_lines(run):
    test = run.test("test_loop[10-0]")
    assert test["outcome"] == "failed" and "`step_growth` budget cannot be measured" in run.out
    assert "Do the heavy setup" in run.out
    assert test["sites"][0]["code"] == "np.ones(8 * MiB, np.uint8)"


def test_a_sample_costs_no_more_in_a_very_deep_recursion(run):
    assert "seconds_at(40_000)" not in run.out
