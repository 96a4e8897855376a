"""Each share of a peak goes to the right expression and category."""

import collections

import pytest
from harness import MiB, mib

WITHIN = 0.02  # of the peak


def categories(test):
    totals = collections.Counter()
    for site in test["sites"]:
        totals[site["category"]] += site["bytes"]
    return totals


def assert_shares(test, **expected):
    assert sum(site["bytes"] for site in test["sites"]) == test["peak"]
    assert test["peak"] == mib(sum(expected.values()))
    found = categories(test)
    for category in {*found, *expected}:
        wanted = pytest.approx(expected.get(category, 0) * MiB, abs=WITHIN * test["peak"])
        assert found[category] == wanted, (test["nodeid"], test["sites"])


NUMPY = """
    N = 64 * MiB

    class Device:
        def to_torch(self):
            return np.ones(N, np.uint8).copy()
        def cpu(self):
            return np.ones(N, np.uint8)

    def comp_sum(a, b):
        return np.add(a.copy(), b.copy()).sum()
"""


@pytest.mark.parametrize("mode", ["auto", "all"])
def test_categories_nest_and_frees_go_to_the_right_owner(suite, mode):
    suite.write(
        NUMPY
        + """
    def test_pipeline():
        golden = np.ones(N, np.uint8).astype(np.uint8)
        out = Device().to_torch()
        comp_sum(golden, out)

    def test_readback_inside_comparison():
        def check_output(device):
            got = device.cpu()
            return got * 2
        check_output(Device())

    def test_one_line():
        a = np.ones(N, np.uint8)
        np.array_equal(a, Device().cpu())

    def test_del():
        a = np.ones(N, np.uint8)
        b = a.copy()
        del a
        c = Device().cpu()
        d = c * 2

    def test_rebinding():
        x = np.ones(N, np.uint8)
        x = x.copy()
        y = x + 1
        z = y + 1

    def test_views_outlive_a_loop_of_temporaries():
        def check_twice(a):
            first = a.copy()
            second = first.copy()
        outs = [Device().cpu().reshape(2, -1) for _ in range(2)]
        for out in outs * 2:
            check_twice(out)
        last = [out.copy() for out in outs * 2]

    def test_bare_assert():
        a = np.ones(N, np.uint8)
        assert (a.copy() ^ a).max() == 0
    """
    )
    result = suite.measure(f"--hostmem-trace={mode}")
    assert_shares(result.test("test_pipeline"), copy=64, readback=64, comparison=192)
    assert_shares(result.test("test_readback_inside_comparison"), readback=64, comparison=64)
    assert_shares(result.test("test_one_line"), input=64, readback=64, comparison=64)
    assert_shares(result.test("test_del"), copy=64, readback=64, compute=64)
    assert_shares(result.test("test_rebinding"), copy=64, compute=128)
    assert_shares(result.test("temporaries"), readback=128, copy=256)
    assert_shares(result.test("test_bare_assert"), input=64, copy=64, comparison=64)
    assert {test["attribution"] for test in result.tests} == {"memray" if mode == "all" else "tracker"}
    top = result.test("test_pipeline")["sites"][0]
    assert (top["file"], top["line"]) == ("test_it.py", suite.line_of("comp_sum(golden"))
    assert top["code"] == "comp_sum(golden, out)"


@pytest.mark.parametrize("mode", ["auto", "all"])
def test_torch(suite, mode):
    pytest.importorskip("torch")
    suite.write("""
        import torch
        from torch import allclose as near

        SHAPE = (4096, 4096)
        WAYS = {"near": torch.allclose}

        def test_chain():
            x = torch.ones(SHAPE).bfloat16()
            y = (
                x.to("cpu", torch.float32)
                .to(torch.float64)
            )

        def test_alias():
            a = torch.ones(SHAPE)
            near(a, a)

        @pytest.mark.parametrize("way", ["near"])
        def test_table(way):
            a = torch.ones(SHAPE)
            WAYS[way](a, a)

        def test_assert_close():
            a = torch.ones(SHAPE)
            torch.testing.assert_close(a, a.clone())
    """)
    result = suite.measure(f"--hostmem-trace={mode}")
    chain = result.test("test_chain")
    assert_shares(chain, copy=160, readback=64)
    assert [site["code"] for site in chain["sites"][:1]] == [".to(torch.float64)"]
    for name in ("test_alias", "test_table[near]", "test_assert_close"):
        test = result.test(name)
        assert categories(test)["comparison"] > 0.55 * test["peak"]
        assert categories(test)["input"] == pytest.approx(64 * MiB, abs=WITHIN * test["peak"])
    assert result.test("test_alias")["sites"][0]["function"] == "torch.allclose"


def test_calls_and_operators_that_hold_the_gil(suite):
    suite.write("""
        def check_nothing(data):
            time.sleep(0.02)

        def test_call():
            data = bytearray(96 * MiB)
            time.sleep(0.02)

        def test_operator():
            blob = b"x" * (96 * MiB)
            check_nothing(blob)
    """)
    result = suite.measure()
    assert_shares(result.test("test_call"), input=96)
    assert_shares(result.test("test_operator"), compute=96)
    assert result.test("test_operator")["sites"][0]["line"] == suite.line_of("blob = ")


def test_worker_threads(suite):
    suite.write(
        NUMPY
        + """
    import threading
    from concurrent.futures import ThreadPoolExecutor

    def fetch():
        return Device().cpu()

    def test_pool():
        with ThreadPoolExecutor(1) as pool:
            out = pool.submit(fetch).result()

    def test_while_main_sleeps():
        outs = []
        worker = threading.Thread(target=lambda: outs.append(fetch()))
        worker.start()
        while not outs:
            time.sleep(0.05)
    """
    )
    for test in suite.measure().tests:
        assert_shares(test, readback=64)
        assert test["sites"][0]["line"] == suite.line_of("return Device().cpu()")


def test_missing_source_keeps_the_line_and_the_name(suite):
    suite.write("""
        space = {}
        exec(compile("def work(a):\\n    return a.copy()", os.path.abspath("gone.py"), "exec"), space)

        def test_it():
            space["work"](np.ones(64 * MiB, np.uint8))
    """)
    (test,) = suite.measure().tests
    assert_shares(test, input=64, copy=64)
    (site,) = [site for site in test["sites"] if site["category"] == "copy"]
    assert (site["file"], site["line"], site["code"]) == ("gone.py", 2, None)


def test_regions_and_configured_names(suite):
    suite.write("[pytest]\nhostmem_readback = pull_*, grab\nhostmem_comparison = judge", "pytest.ini")
    suite.write("""
        from pytest_hostmem import region

        def pull_shard(): return np.ones(48 * MiB, np.uint8)
        def judge(a): return a + 1

        @region("copy")
        def stage(a): return a + 1

        def test_names():
            judge(pull_shard())

        def test_regions(hostmem):
            with hostmem.region("readback"):
                a = np.ones(48 * MiB, np.uint8)
            b = stage(a)
            with region("my own"):
                c = a + 2
    """)
    result = suite.measure()
    assert_shares(result.test("test_names"), readback=48, comparison=48)
    assert_shares(result.test("test_regions"), readback=48, copy=48, **{"my own": 48})


def test_the_tests_own_name_decides_nothing(suite):
    suite.write("""
        @pytest.fixture
        def check_data():
            return np.ones(48 * MiB, np.uint8)

        def test_compare_to_torch(check_data):
            result = check_data * 2
    """)
    assert_shares(suite.measure().tests[0], input=48, compute=48)


def test_tracing_ignores_what_was_never_touched(suite):
    suite.write("""
        @pytest.mark.hostmem(peak="150 MiB")
        def test_it():
            reserved = np.zeros(2048 * MiB, np.uint8)
            a = np.ones(64 * MiB, np.uint8)
            b = a.copy()
    """)
    result = suite.measure("--hostmem-trace=all")
    assert result.counts == {"passed": 1}
    assert_shares(result.tests[0], input=64, copy=64)


def test_copies_of_one_function_keep_their_own_files(suite):
    for name in ("first", "second"):
        suite.write("import numpy as np\ndef make(size): return np.ones(size << 20, 'u1')", f"{name}.py")
    suite.write("""
        import first, second

        def test_it():
            made = []
            for backend, size in ((first, 40), (second, 120)):
                made.append(backend.make(size))
                time.sleep(0.02)
    """)
    sites = suite.measure().tests[0]["sites"][:2]
    assert [(site["file"], site["bytes"]) for site in sites] == [
        ("second.py", mib(120, within=0.1)),
        ("first.py", mib(40, within=0.1)),
    ]


def test_naming_a_callee_runs_no_code_of_its_metaclass(suite):
    suite.write("""
        ARMED = []

        class Meta(type):
            def __getattribute__(cls, name):
                return os._exit(3) if ARMED else super().__getattribute__(name)

        class Buffer(metaclass=Meta):
            def __init__(self):
                self.data = np.ones(8 * MiB, np.uint8)

            def __call__(self):
                return self.data.copy()

            @staticmethod
            def fill():
                return np.ones(8 * MiB, np.uint8)

        COPIER = Buffer()

        def test_it():
            held = Buffer(), Buffer.fill(), COPIER()
            ARMED.append(True)

        def test_disarm():
            ARMED.clear()
    """)
    result = suite.measure()
    assert result.counts == {"passed": 2}
    assert [site["line"] > 0 for site in result.tests[0]["sites"] if site["bytes"] > 2**22] == [True] * 3
