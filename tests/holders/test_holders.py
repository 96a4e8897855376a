"""A leak's holder is a path that a person can follow."""

import pytest
from harness import MiB, about, mib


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
    found = result.by_sweep()
    assert {name: finding["holder"] for name, finding in found.items()} == {
        "test_module": "mymod.CACHE[3]",
        "test_self": "TestX instance .data",
        "test_fixture": "fixture results[3]['out']",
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
    found = {name: (f["cause"], f["holder"]) for name, f in suite.measure().by_sweep().items()}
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
    found = {name: (f["cause"], f["holder"], f["bytes"]) for name, f in suite.measure().by_sweep().items()}
    assert found == {
        "test_node": ("live", "request.node.result", about(8 * MiB)),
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


def test_the_case_with_which_a_fixture_ends_has_added_to_it_too(suite):
    suite.write("""
        @pytest.fixture(scope="module")
        def results():
            return []

        @pytest.mark.parametrize("n", range(4))
        def test_it(n, results):
            results.append(np.ones(2 * MiB, np.uint8))
    """)
    finding = suite.measure().finding("growth")
    assert (finding["holder"], finding["bytes"]) == ("fixture results[3]", mib(2, within=0.1))


@pytest.mark.parametrize(("first", "failed"), [("", 1), ("import lazy", 0)])
def test_an_import_error_that_a_library_keeps_is_cured_by_importing_first(suite, first, failed):
    suite.write(
        "try: import not_installed\nexcept ImportError as error: MISSING = error", "site-packages/lazy.py"
    )
    suite.write(f"""
        {first}
        @pytest.mark.hostmem(retained="1 MiB")
        def test_it():
            data = np.ones(16 * MiB, np.uint8)
            import lazy
    """)
    result = suite.measure(env={"PYTHONPATH": str(suite.path / "site-packages")})
    remedies = [(each["holder"], each["remedy"].rpartition(". ")[2]) for each in result.findings()]
    cure = "Import it at the top of the test file, or in conftest.py."
    assert remedies == [("lazy.MISSING.__traceback__", cure)] * failed


def test_a_figure_on_each_tests_self_is_cured_there(suite):
    pytest.importorskip("matplotlib")
    suite.write("""
        from matplotlib.figure import Figure

        class TestPlot:
            def setup_method(self):
                self.axes = Figure().add_subplot()

            @pytest.mark.parametrize("n", range(8))
            def test_it(self, n):
                self.axes.imshow(np.ones((512, 512)))
    """)
    assert "`del` the attribute in teardown_method" in suite.measure().finding("growth")["remedy"]


def test_each_gets_the_cure_of_what_piles_up(suite):
    pytest.importorskip("torch")
    suite.write("""
        import atexit, queue, threading, torch
        pytestmark = pytest.mark.parametrize("n", range(6))
        LAYER = torch.nn.Tanh()

        def test_hooks_that_replace_their_values(n):
            seen = {}
            LAYER.register_forward_hook(lambda layer, inputs, output: seen.update(last=output.clone()))
            LAYER(torch.ones(MiB // 2))

        def test_threads_that_go_on_filling(n):
            batches = queue.Queue(2)
            def fill():
                while True:
                    batches.put(np.ones(MiB // 4))
            threading.Thread(target=fill, daemon=True).start()
            batches.get()

        class Trainer:
            def __init__(self):
                self.model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(1024, 512)))
                atexit.register(self.close)
            def close(self): pass

        def test_a_model_deep_in_a_callback(n):
            Trainer()
    """)
    found = suite.measure("--hostmem-strict").by_sweep()
    cures = {
        "test_hooks_that_replace_their_values": "remove()",
        "test_threads_that_go_on_filling": "Stop the thread",
        "test_a_model_deep_in_a_callback": "atexit.unregister()",
    }
    for name, cure in cures.items():
        assert found[name]["failed"] and cure in found[name]["remedy"], found[name]["message"]


def test_new_columns_are_the_loops_own_results_and_a_sweeps_leak(suite):
    pytest.importorskip("pandas")
    suite.write("""
        import pandas as pd
        SHARED = pd.DataFrame({"x": np.ones(MiB // 4)})

        def test_loop():
            frame = SHARED[["x"]].copy()
            for lag in range(20):
                frame[f"lag{lag}"] = frame.x.shift(lag)

        @pytest.mark.parametrize("n", range(6))
        def test_sweep(n):
            SHARED[f"lag{n}"] = SHARED.x.shift(n)
    """)
    (finding,) = suite.measure().findings()
    assert (finding["kind"], "adds columns" in finding["remedy"]) == ("growth", True)
