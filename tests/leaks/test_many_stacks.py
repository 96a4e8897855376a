"""Small budgets beside code that allocates from very many stacks, as a large import or a compiler does."""

import re

import pytest
from harness import Suite, about

# Each of its small blocks comes by a deep stack of its own.
COMPILER = """
    def left(way, depth):
        return (left if way & 1 else right)(way >> 1, depth - 1) if depth else bytes(400)

    def right(way, depth):
        return (left if way & 1 else right)(way >> 1, depth - 1) if depth else bytes(400)

    def work():
        for way in range(60_000):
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
