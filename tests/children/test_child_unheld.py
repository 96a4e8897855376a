"""What a child keeps outside the user's objects: its native function, and when it is a leak."""

import pytest
from harness import import_extension, with_startup_file

import_extension()


def build_rows(suite):
    source = """
        #include <stdlib.h>
        #include <string.h>
        void forget_a_row(void) { memset(malloc(1 << 19), 1, 1 << 19); }
        void pocketfft_plan(void) { memset(malloc(1 << 19), 1, 1 << 19); }
        void __register_frame(void *);
        void compile_nothing(void) { static int empty_table; __register_frame(&empty_table); }
    """
    suite.build_library("rows", source, "-shared-libgcc")


def test_a_child_that_is_forked_after_a_jit_has_run_does_not_unwind(suite):
    """Another thread may have held the unwinder's lock at the fork."""
    build_rows(suite)
    suite.write("""
        import ctypes, multiprocessing
        library = ctypes.CDLL("./librows.so")

        def repeat():
            for _ in range(60):
                library.forget_a_row()

        def test_it():
            library.compile_nothing()
            process = multiprocessing.get_context("fork").Process(target=repeat)
            process.start()
            process.join()
    """)
    assert suite.measure().finding("accumulation")["native"] is None


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_native_function_tells_a_leak_from_a_known_cache(suite, method):
    build_rows(suite)
    suite.write(f"""
        import ctypes, multiprocessing

        def repeat(name):
            function = ctypes.CDLL("./librows.so")[name]
            for _ in range(60):
                function()

        def run(name):
            process = multiprocessing.get_context("{method}").Process(target=repeat, args=[name])
            process.start()
            process.join()

        def test_cache(): run("pocketfft_plan")
        def test_leak(): run("forget_a_row")
    """)
    result = suite.measure(env=with_startup_file(suite.path))
    assert result.test("test_cache")["accumulations"] == []
    assert "allocated by forget_a_row" in result.finding("accumulation")["message"]


def test_one_block_a_job_in_a_lasting_worker_fails_a_strict_run_whoever_keeps_it(suite):
    suite.write("""
        import ctypes, multiprocessing

        KEPT = []

        def keep(): KEPT.append(np.ones(3 * MiB, "u1"))  # kept
        def lose(): ctypes.pythonapi.Py_IncRef(ctypes.py_object(np.ones(3 * MiB, "u1")))  # lost
        def reserve(): KEPT.append(np.empty(3 * MiB, "u1"))

        class Jobs:
            @pytest.fixture(scope="class")
            def pool(self):
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    yield pool

            @pytest.mark.parametrize("n", range(10))
            def test_it(self, pool, n): pool.apply(type(self).job)

        class TestKept(Jobs): job = keep
        class TestKeptAgain(Jobs): job = keep
        class TestLost(Jobs): job = lose
        class TestReserved(Jobs): job = reserve
    """)
    findings = suite.measure("--hostmem-strict").findings("growth", failed=True)
    kept, lost = sorted(findings, key=lambda each: each["site"]["line"])
    assert [kept["site"]["line"], lost["site"]["line"]] == [suite.line_of("# kept"), suite.line_of("# lost")]
    assert (kept["holder"].startswith("test_it.KEPT["), len(kept["also"])) == (True, 1)
    assert (lost["holder"], lost["also"]) == ("something other than your objects", [])
