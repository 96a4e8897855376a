"""Real sweeps that creep, for each cause, and their clean twins."""

import re
import shutil
import xml.etree.ElementTree as ElementTree

import pytest
from harness import KiB, MiB, mib

LEAK = """
    KEPT = []

    @pytest.mark.hostmem({marker})
    @pytest.mark.parametrize("n", range(6))
    def test_leak(n):
        KEPT.append(np.ones(16 * MiB, np.uint8))

    def test_later():
        pass
"""


def about(size):
    return pytest.approx(size, rel=0.2)


def by_sweep(result):
    return {finding["subject"].rpartition("::")[2]: finding for finding in result.findings()}


def test_live_holders_are_paths_to_follow(suite):
    suite.write("CACHE = {}", "mymod.py")
    suite.write("""
        import functools, mymod

        four = pytest.mark.parametrize("n", range(4))

        def block():
            return np.ones(16 * MiB, np.uint8)

        @four
        def test_module(n):
            mymod.CACHE[n] = block()

        class TestX:
            def setup_method(self):
                self.data = block()
            @four
            def test_self(self, n): pass

        @pytest.fixture(scope="class")
        def results():
            found = []
            yield found
            found.clear()

        class TestFixture:
            @four
            def test_fixture(self, n, results):
                results.append({"out": block()})

        @functools.cache
        def golden(n):
            return block()

        @four
        def test_cache(n):
            golden(n)

        class Registry:
            rows = []

        @four
        def test_view(n):
            Registry.rows.append(block()[:4])
    """)
    result = suite.measure()
    found = by_sweep(result)
    assert {name: finding["holder"] for name, finding in found.items()} == {
        "test_module": "mymod.CACHE[3]",
        "test_self": "TestX instance .data",
        "test_fixture": "fixture results[2]['out']",
        "test_cache": "test_it.golden (its lru_cache)",
        "test_view": "test_it.Registry.rows[3]",
    }
    line = suite.line_of("return np.ones")
    assert {(f["cause"], round(f["bytes"] / MiB), f["site"]["line"]) for f in result.findings()} == {
        ("live", 16, line)
    }
    assert "a view of 4 B keeps all 16 MiB alive" in found["test_view"]["message"]
    assert result.code == 0


def test_holders_out_of_plain_sight(suite):
    suite.write("""
        import contextvars, warnings

        def block(): return np.ones(8 * MiB, np.uint8)
        def make_adder(kept):
            return lambda: kept.append(block())

        add, TABLE, ERRORS = make_adder([]), np.empty(4, object), []
        TRACE = contextvars.ContextVar("trace")
        pytestmark = pytest.mark.parametrize("n", range(4))

        def test_closure(n): add()
        def test_object_array(n): TABLE[n] = block()
        def test_context(n): TRACE.set([*TRACE.get([]), block()])
        def test_warning(n): warnings.warn(UserWarning("look", block()))

        def test_exception(n):
            data = block()
            try:
                raise KeyError
            except KeyError as error:
                ERRORS.append(error)
    """)
    found = {name: (f["cause"], f["holder"]) for name, f in by_sweep(suite.measure()).items()}
    assert found == {
        "test_closure": ("live", "test_it.add.__closure__[0].cell_contents[3]"),
        "test_object_array": ("live", "test_it.TABLE"),
        "test_context": ("live", "the ContextVar trace[3]"),
        "test_warning": ("pytest", "pytest: its reports and recorded warnings"),
        "test_exception": ("live", "test_it.ERRORS[3].__traceback__.tb_frame (a local of test_exception)"),
    }


def test_holders_on_pytests_own_objects_and_ones_that_refill(suite):
    suite.write("""
        KEPT, RESERVED = [], []
        five = pytest.mark.parametrize("n", range(5))

        @five
        def test_node(request, n): request.node.result = np.ones(8 * MiB, np.uint8)

        def test_fills(): KEPT.append(np.ones(64 * MiB, np.uint8))
        def test_empties(): KEPT.clear()
        def test_reserves(): RESERVED.append(np.empty(256 * MiB, np.uint8))

        @five
        def test_refills(n): KEPT.append(np.ones(8 * MiB, np.uint8))

        class Lazy:
            @property
            def __class__(self): os._exit(3)
        PROXIES = []

        @five
        def test_proxies(n):
            PROXIES.append(Lazy())
            PROXIES[-1].data = np.ones(8 * MiB, np.uint8)
    """)
    found = {name: (f["cause"], f["holder"], f["bytes"]) for name, f in by_sweep(suite.measure()).items()}
    assert found == {
        "test_node": ("live", "request.session.items[1].result", about(8 * MiB)),
        "test_refills": ("live", "test_it.KEPT[4]", about(8 * MiB)),
        "test_proxies": ("live", "test_it.PROXIES[4].data", about(8 * MiB)),
    }


def test_an_autograd_graph_holds_the_bytes(suite):
    pytest.importorskip("torch")
    suite.write("""
        import torch
        LOSSES = []

        @pytest.mark.parametrize("n", range(5))
        def test_step(n):
            weight = torch.ones(1, requires_grad=True)
            LOSSES.append((torch.ones(4 * MiB) * weight).sum())
    """)
    finding = suite.measure().finding("growth", cause="live")
    assert finding["bytes"] == mib(16, within=1)
    assert finding["holder"] == "test_it.LOSSES[4].grad_fn"
    assert "detach" in finding["remedy"]


def test_a_holder_inside_a_library(suite):
    suite.write(
        "import numpy\n_PLANS = []\ndef run(): _PLANS.append(numpy.ones(1 << 20))", "site-packages/lib.py"
    )
    suite.write("""
        import lib
        @pytest.mark.parametrize("n", range(6))
        def test_run(n):
            lib.run()
    """)
    finding = suite.measure(env={"PYTHONPATH": str(suite.path / "site-packages")}).finding("growth")
    assert (finding["cause"], finding["bytes"], finding["holder"]) == (
        "live",
        mib(8, within=1),
        "lib._PLANS[5]",
    )


SMALL_LEAKS = {
    "array": ("KEPT.append(np.ones(256 * 1024, np.uint8))", "live"),
    "objects": ("KEPT.append([float(i) for i in range(6554)])", "live"),
    "malloc": ("ctypes.memset(libc.malloc(256 * 1024), 1, 256 * 1024)", "native"),
}


@pytest.mark.parametrize("kind", SMALL_LEAKS)
def test_a_small_leak_among_large_tensors(suite, kind):
    statement, cause = SMALL_LEAKS[kind]
    suite.huge_pages = True  # they make RSS move by 2 MiB at a time
    suite.write(f"""
        import ctypes
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        KEPT = []

        @pytest.mark.parametrize("seed", range(4))
        @pytest.mark.parametrize("size", [24, 2, 48, 9])
        def test_mixed(size, seed):
            data = np.ones(size * MiB, np.uint8) + seed
            {statement}
    """)
    finding = suite.measure().finding("growth")
    assert (finding["cause"], finding["bytes"]) == (cause, about(256 * KiB))
    assert finding["site"]["line"] == suite.line_of(statement)


def test_tracemalloc_gives_the_line_where_memray_cannot_run(suite):
    suite.write("raise ImportError('not for this platform')", "stubs/memray.py")
    suite.write("""
        KEPT = []
        @pytest.mark.parametrize("n", range(8))
        def test_it(n):
            KEPT.append(np.ones(256 * 1024, np.uint8))
    """)
    finding = suite.measure(env={"PYTHONPATH": str(suite.path / "stubs")}).finding("growth")
    assert (finding["bytes"], finding["site"]["line"]) == (about(256 * KiB), suite.line_of("KEPT.append"))


@pytest.mark.parametrize("outer", ["dtype", "seed"])
def test_a_leak_in_one_dtype_of_three(suite, outer):
    marks = [
        '@pytest.mark.parametrize("seed", range(4))',
        '@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])',
    ]
    first, second = marks if outer == "dtype" else marks[::-1]
    suite.write(f"""
        KEPT = []
        {first}
        {second}
        def test_it(dtype, seed):
            data = np.ones(3 * MiB, dtype)
            if dtype == "float32":
                KEPT.append(data)
    """)
    assert suite.measure().finding("growth")["bytes"] == about(4 * MiB)


def test_cycles_and_a_second_cause(suite):
    suite.write("""
        KEPT = []

        class Engine:
            def __init__(self):
                self.weights = np.ones(32 * MiB, np.uint8)
                self.callback = self.step
            def step(self): pass

        @pytest.mark.parametrize("n", range(6))
        def test_both(n):
            Engine()
            KEPT.append(np.ones(4 * MiB, np.uint8))
    """)
    result = suite.measure()
    cycle, live = result.finding("growth", cause="cycle"), result.finding("growth", cause="live")
    assert (cycle["bytes"], live["bytes"]) == (about(32 * MiB), about(4 * MiB))
    assert "Engine" in cycle["holder"]
    assert (cycle["site"]["line"], live["site"]["line"]) == (
        suite.line_of("self.weights"),
        suite.line_of("KEPT.app"),
    )


def test_what_pytest_holds_fails_nothing(suite):
    suite.write("""
        import logging
        pytestmark = pytest.mark.hostmem(retained="1 MiB", growth="1 MiB")
        four = pytest.mark.parametrize("n", range(4))

        @four
        @pytest.mark.xfail
        def test_fails(n):
            out = np.ones(32 * MiB, np.uint8)
            assert out[0] == 0

        @four
        def test_skips(n):
            out = np.ones(32 * MiB, np.uint8)
            pytest.skip()

        @pytest.fixture
        def breaks():
            data = np.ones(32 * MiB, np.uint8)
            yield
            raise KeyError

        @four
        @pytest.mark.xfail
        def test_teardown_fails(n, breaks): pass

        @four
        def test_prints(n):
            print("x" * (8 * MiB))

        @four
        def test_logs(n):
            for _ in range(64):
                logging.warning("x" * (MiB // 8))
    """)
    result = suite.measure()
    assert result.code == 0
    found = {
        name: (finding["cause"], round(finding["bytes"] / MiB)) for name, finding in by_sweep(result).items()
    }
    sizes = {"test_fails": 32, "test_skips": 32, "test_teardown_fails": 32, "test_prints": 8, "test_logs": 8}
    assert found == {name: ("pytest", size) for name, size in sizes.items()}


def test_other_threads_arenas_are_the_allocators(suite):
    suite.write("""
        from concurrent.futures import ThreadPoolExecutor
        POOLS = []
        bytearray(30 * MiB)  # once this is freed, glibc keeps up to twice as much at the top of an arena

        def work():
            [np.ones(MiB, np.uint8) for _ in range(20)]

        @pytest.mark.hostmem(retained="2 MiB")
        @pytest.mark.parametrize("n", range(5))
        def test_it(n):
            POOLS.append(ThreadPoolExecutor(1))
            POOLS[-1].submit(work).result()
    """)
    result = suite.measure()
    assert result.counts == {"passed": 5}
    assert (result.finding("growth")["cause"], result.finding("growth")["bytes"]) == (
        "allocator",
        about(20 * MiB),
    )


def test_clean_sweeps_are_silent(suite):
    suite.write("""
        import functools
        LAST, RESERVED = [None], []

        @functools.lru_cache(maxsize=3)
        def table(n):
            return np.ones(4 * MiB, np.uint8)

        @pytest.mark.parametrize("n", range(12))
        def test_bounded_cache(n): table(n)

        @pytest.mark.parametrize("size", [8, 20, 4, 28, 12, 2, 24, 6])
        def test_last_result(size): LAST[0] = np.ones(size * MiB, np.uint8)

        @pytest.mark.parametrize("size", [1, 2, 4, 8, 16, 30])
        def test_ascending(size): np.ones(size * MiB, np.uint8) * 2

        @pytest.mark.parametrize("n", range(5))
        def test_untouched(n): RESERVED.append(np.empty(64 * MiB, np.uint8))

        @pytest.mark.parametrize("n", range(8))
        def test_small_garbage(n):
            for _ in range(3000):
                ring = []
                ring.append(ring)
    """)
    result = suite.measure("--hostmem-strict")
    assert (result.findings(), result.code) == ([], 0)


def test_creep_over_a_files_unparametrized_tests(suite):
    suite.write("KEPT = []\n" + "".join(f"def test_{n}(): KEPT.append(np.ones(MiB))\n" for n in range(6)))
    finding = suite.measure().finding("growth")
    assert (finding["subject"], finding["bytes"], finding["holder"]) == (
        "test_it.py",
        about(8 * MiB),
        "test_it.KEPT[5]",
    )


@pytest.mark.parametrize(
    ("marker", "options", "kind"),
    [
        ("growth='1 MiB'", [], "growth"),
        ("expected='16 MiB'", [], "budget"),
        ("", ["--hostmem-strict"], "growth"),
    ],
)
def test_a_failed_sweep_is_one_ordinary_failure(suite, marker, options, kind):
    suite.write(LEAK.format(marker=marker))
    result = suite.measure("--junitxml=junit.xml", *options)
    assert (result.code, result.counts) == (1, {"passed": 7, "failed": 1})
    assert result.finding(kind, failed=True)["subject"] == "test_it.py::test_leak"
    assert max(map(int, re.findall(r"\[ *(\d+)%\]", result.out))) == 100
    failures = [case for case in ElementTree.parse(suite.path / "junit.xml").iter("testcase") if len(case)]
    assert [case.attrib["name"] for case in failures] == ["test_leak[sweep]"]
    assert "test_it.KEPT[5]" in failures[0][0].text
    assert suite.measure("--lf", *options).counts == {"passed": 6, "failed": 1}


def test_a_failed_sweep_stops_a_run_with_x_and_not_one_that_only_reports(suite):
    suite.write(LEAK.format(marker="growth='1 MiB'"))
    assert suite.measure("-x").counts == {"passed": 6, "failed": 1}
    assert suite.measure("--hostmem-report-only").counts == {"passed": 7}


def test_too_few_cases_are_not_a_pass(suite):
    suite.write(LEAK.format(marker="growth='1 MiB'"))
    result = suite.measure("-k", "0 or 1")
    assert result.code == 0
    assert "the `growth` budget was not checked" in result.out


def test_skipped_shuffled_and_interleaved_cases(suite):
    suite.write(
        "import random\ndef pytest_collection_modifyitems(items): random.Random(1).shuffle(items)",
        "conftest.py",
    )
    suite.write("""
        KEPT = []

        @pytest.mark.parametrize("n", range(12))
        def test_leak(n):
            if n % 2:
                pytest.skip()
            KEPT.append(np.ones(8 * MiB, np.uint8))

        @pytest.mark.parametrize("n", range(12))
        def test_clean(n):
            np.ones(12 * MiB, np.uint8)
    """)
    (finding,) = suite.measure().findings()
    assert (finding["subject"], finding["bytes"]) == ("test_it.py::test_leak", mib(8, within=0.5))


def test_settling_can_be_switched_off(suite):
    suite.write("""
        import gc, weakref
        gc.disable()
        class Node: pass
        NODES = []

        @pytest.mark.parametrize("n", range(3))
        def test_it(n):
            assert all(node() is not None for node in NODES)
            node = Node()
            node.me, node.data = node, np.ones(8 * MiB, np.uint8)
            NODES.append(weakref.ref(node))
    """)
    result = suite.measure("-o", "hostmem_settle=false")
    assert result.counts == {"passed": 3}
    assert {test["lower_bound"] for test in result.tests} == {"settling is switched off"}


CHANNEL = """
    class Channel:
        staging = np.empty(0, np.uint8)

        def send(self, size):
            if self.staging.size < size:
                self.staging = np.empty(size, np.uint8)
            self.staging[:size] = 1
"""


def test_the_reallocations_budget(suite):
    suite.write(
        CHANNEL
        + """
    pytestmark = pytest.mark.hostmem(reallocations=3)

    def test_regrows():
        channel = Channel()
        for size in range(1, 11):
            channel.send(size * MiB)

    def test_up_front():
        channel = Channel()
        for size in (10, *range(1, 11)):
            channel.send(size * MiB)

    def test_temporaries():
        for _ in range(20):
            scratch = np.ones(2 * MiB, np.uint8)
    """
    )
    result = suite.measure()
    assert [test["outcome"] for test in result.tests] == ["failed", "passed", "passed"]
    finding = result.finding("churn")
    assert (finding["count"], finding["total"]) == (9, 55 * MiB)
    assert finding["site"]["line"] == suite.line_of("np.empty(size")
    assert finding["remedy"].startswith("Allocate 10 MiB once")


def test_churn_without_a_marker_is_no_leak(suite):
    suite.write(
        CHANNEL
        + """
    SHARED = Channel()
    HISTORY = [np.ones(0, np.uint8)]

    @pytest.mark.parametrize("seed", range(3))
    def test_within(seed):
        channel = Channel()
        for size in range(2, 50, 2):
            channel.send(size * MiB)

    @pytest.mark.parametrize("size", range(4, 36, 4))
    def test_across(size):
        SHARED.send(size * MiB)

    @pytest.mark.parametrize("seed", range(8))
    def test_really_leaks(seed):
        HISTORY[0] = np.concatenate([HISTORY[0], np.ones(4 * MiB, np.uint8)])
    """
    )
    result = suite.measure()
    found = {(f["subject"].rpartition("::")[2], f["kind"]): f for f in result.findings()}
    assert set(found) == {("test_within", "churn"), ("test_across", "churn"), ("test_really_leaks", "growth")}
    assert (found["test_within", "churn"]["count"], found["test_across", "churn"]["count"]) == (23, 7)
    assert "Allocate 32 MiB once" in found["test_across", "churn"]["remedy"]


def test_a_c_librarys_regrown_buffer_is_churn(suite):
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    source = """
        #include <stdlib.h>
        #include <string.h>
        char *staging;
        void stage(size_t size) { free(staging); staging = malloc(size); memset(staging, 1, size); }
    """
    suite.write(source, "lib.c")
    assert suite.command("cc", "-shared", "-fPIC", "-fno-builtin", "lib.c", "-o", "lib.so").code == 0
    suite.write("""
        import ctypes
        lib = ctypes.CDLL("./lib.so")

        @pytest.mark.parametrize("size", range(4, 36, 4))
        def test_send(size):
            lib.stage(ctypes.c_size_t(size * MiB))
    """)
    (finding,) = suite.measure().findings()
    assert (finding["kind"], finding["site"]["line"]) == ("churn", suite.line_of("lib.stage"))
    assert finding["total"] == about(144 * MiB)


def test_the_learned_model(suite):
    suite.write("""
        from dataclasses import dataclass

        @dataclass
        class Config:
            rows: int
            block: int

        @pytest.mark.parametrize("dtype", ["float16", "float32"])
        @pytest.mark.parametrize("config", [Config(1024, 8), Config(2048, 64), Config(3072, 16), Config(4096, 4)])
        def test_one_blows_up(config, dtype):
            data = np.ones((config.rows, 4096), dtype)
            if (config.rows, dtype) == (2048, "float16"):
                data.astype(np.float64)

        @pytest.mark.parametrize("shape", [(1024,), (2048,), (3072,), (4096,)], ids=str)
        def test_all_pairs(shape):
            x = np.ones(shape, np.float32)
            x[:, None] - x[None, :]

        @pytest.mark.parametrize("n", [1024, 2048, 3072, 4096])
        def test_square_input(n):
            np.ones((n, n), np.float32)
    """)
    result = suite.measure()
    assert [(f["kind"], f["subject"].rpartition("::")[2]) for f in result.findings()] == [
        ("outlier", "test_one_blows_up[config1-float16]"),
        ("scaling", "test_all_pairs"),
    ]
    marker = result.run["models"][0]["marker"]
    assert "lambda config, dtype: 4096 * config.rows * nbytes(1, dtype)" in marker

    file = suite.path / "test_it.py"
    pasted = file.read_text().replace("def test_one", f"{marker}\ndef test_one")
    file.write_text(f"from pytest_hostmem import nbytes\n{pasted}")
    assert suite.measure("-k", "blows").counts == {"passed": 7, "failed": 1, "deselected": 8}
