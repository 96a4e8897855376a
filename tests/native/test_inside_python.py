"""The tracker inside a real pytest process, beside all that could crash it, deadlock it or blind it."""

import glob
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest
from harness import KiB, MiB, Suite, about, import_extension, mib, needs_tool

from pytest_hostmem._host.threads import all_signals_blocked

import_extension()

LIBRARY = """
    #include <cstdlib>
    #include <cstring>
    #include <new>

    extern "C" {
    void take_in_turn(size_t size, int times) {
        while (times-- > 0)
            delete[] static_cast<char *>(memset(new char[size], 1, size));
    }

    int count_failures(size_t size) {
        int failures = new (std::nothrow) char[size] == nullptr;
        try {
            delete[] new char[size];
        } catch (const std::bad_alloc &) {
            failures++;
        }
        return failures;
    }

    int count_overwritten(void (*pause)()) {
        volatile char marks[100000];
        int count = 0;
        for (auto &mark : marks)
            mark = 7;
        pause();
        for (auto &mark : marks)
            count += mark != 7;
        return count;
    }
    }
"""

USES_THE_LIBRARY = """
    import ctypes

    def test_new_library():
        library = ctypes.CDLL("./libturns.so")
        library.take_in_turn(ctypes.c_size_t(24 * MiB), 6)

    def test_failing_new():
        assert ctypes.CDLL("./libturns.so").count_failures(ctypes.c_size_t(1 << 60)) == 2
        np.ones(16 * MiB, "u1")
"""

NEIGHBOURS = """
    import ctypes, signal, threading, warnings

    def allocate_until(is_over):
        while not is_over.is_set():
            np.ones(200_000, "u1"), bytearray(3000)

    def test_greenlets():
        greenlet = pytest.importorskip("greenlet")

        def dive(depth):
            if depth:
                return list(map(dive, [depth - 1]))  # through C, so that a switch has much stack to save
            held = np.ones(4 * MiB, "u1")  # in a greenlet
            for _ in range(50):
                greenlet.getcurrent().parent.switch()

        divers = [greenlet.greenlet(dive) for _ in range(8)]
        while not divers[-1].dead:
            for diver in divers:
                diver.switch(150)

    def test_greenlets_that_run_no_python():
        greenlet = pytest.importorskip("greenlet")

        def at(depth, work):
            return list(map(at, [depth - 1], [work]))[0] if depth else work()

        for first in range(8):
            child, sizes = greenlet.greenlet(max), iter(greenlet.getcurrent().switch, None)
            at(first, lambda: child.switch(map(len, map(bytearray, sizes))))
            for depth in range(8):  # each overwrites the frames that had started the child
                at(depth, lambda: sorted([1], key=lambda _: child.switch(100_000 + depth)))
                at(depth, lambda: child.switch(200_000 + depth))
            assert child.switch(None) == 200_007

    def test_greenlets_in_a_traced_thread():
        greenlet, counts = pytest.importorskip("greenlet"), []

        def at(depth, work):
            return list(map(at, [depth - 1], [work]))[0] if depth else work()

        def pile_up_stacks():
            sys.settrace(lambda *event: None)
            pause = ctypes.PYFUNCTYPE(None)(greenlet.getcurrent().switch)
            paused = [greenlet.greenlet(ctypes.PyDLL("./libturns.so").count_overwritten) for _ in range(100)]
            for each in paused:
                each.switch(pause)
            counts.extend(at(20, each.switch) for each in paused)

        (thread := threading.Thread(target=pile_up_stacks)).start()
        thread.join()
        assert counts == [0] * 100

    def test_fork():
        is_over = threading.Event()
        thread = threading.Thread(target=allocate_until, args=[is_over])
        thread.start()
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            for _ in range(15):
                if (child := os.fork()) == 0:
                    signal.alarm(30)
                    ctypes.CDLL("libm.so.6").cos
                    os._exit(len(bytearray(MiB)) // MiB)
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
        finally:
            is_over.set()
            thread.join()
        np.ones(16 * MiB, "u1")  # after the forks

    def test_python_under_the_loaders_lock():
        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
        def visit(*arguments):  # as threadpoolctl's does
            return len(bytearray(100_000)) == 0

        is_over = threading.Event()
        thread = threading.Thread(target=allocate_until, args=[is_over])
        thread.start()
        results = [ctypes.CDLL("libc.so.6").dl_iterate_phdr(visit, None) for _ in range(3)]
        is_over.set()
        thread.join()
        assert results == [0] * 3

    def test_a_thread_after_exact_sampling():
        from concurrent.futures import ThreadPoolExecutor
        from pytest_hostmem._native import core

        def tracked_of(count):
            before, kept = len(core.live_blocks(core.epoch() // 2)), [bytes(1000) for _ in range(count)]
            return (len(core.live_blocks(core.epoch() // 2)) - before) // 56

        with ThreadPoolExecutor(1) as pool:
            core.sample_every(1, False)  # as assert_no_leak does
            assert pool.submit(tracked_of, 500).result() > 400
            core.sample_every(64 * 1024, False)
            assert pool.submit(tracked_of, 500).result() < 50

    def test_malloc_through_ctypes():
        libc = ctypes.CDLL("libc.so.6")
        libc.malloc.restype = ctypes.c_void_p
        block = libc.malloc(16 * MiB)
        ctypes.memset(block, 1, 16 * MiB)
        libc.free(ctypes.c_void_p(block))

    def test_small_stack():
        before = threading.stack_size(64 * 1024)
        thread = threading.Thread(target=lambda: b"1" * (16 * MiB + before))
        thread.start()
        threading.stack_size(before)
        thread.join()

    class Layer:
        def __init__(self, size):
            self.weights = np.ones(size, "u1")

    def test_warm_constructor():
        for size in [1] * 200 + [16 * MiB]:
            layer = Layer(size)

    def test_subinterpreter():
        name = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
        interpreters = pytest.importorskip(name)
        other = interpreters.create()
        assert interpreters.run_string(other, "size = 16 << 20; b'1' * size") is None
        interpreters.destroy(other)

    def test_own_memray(tmp_path):
        memray = pytest.importorskip("memray")
        with memray.Tracker(tmp_path / "own.bin"):
            np.ones(16 * MiB, "u1")
        assert memray.FileReader(tmp_path / "own.bin").metadata.peak_memory >= 16 * MiB

    def test_after_memray():
        np.ones(16 * MiB, "u1")  # after memray

    @pytest.fixture(scope="module")
    def older():
        return bytearray(b"1" * (64 * MiB))

    def test_resizing_an_older_block(older):
        older += b"1" * (16 * MiB)

    def test_read_only_pages():
        from pytest_hostmem._native import core

        class Library(ctypes.Structure):
            _fields_ = [("base", ctypes.c_size_t), ("name", ctypes.c_char_p),
                        ("headers", ctypes.POINTER(ctypes.c_uint64 * 7)), ("count", ctypes.c_uint16)]

        starts, page = {}, os.sysconf("SC_PAGESIZE")

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Library), ctypes.c_size_t, ctypes.c_void_p)
        def visit(library, size, unused):
            for kind, _, start, _, _, size, _ in library[0].headers[: library[0].count]:
                if kind & 0xFFFFFFFF == 0x6474E552:  # PT_GNU_RELRO
                    start += library[0].base
                    pages = range(start // page * page, (start + size) // page * page, page)
                    starts.update(dict.fromkeys(pages, library[0].name))
            return 0

        ctypes.CDLL(None).dl_iterate_phdr(visit, None)
        assert core.is_intact() and len(starts) > 10
        for line in open("/proc/self/maps").read().splitlines():
            low, high = (int(edge, 16) for edge in line.split()[0].split("-"))
            if "w" in line.split()[1]:
                assert not [name for start, name in starts.items() if low <= start < high]

    def test_daemons_outlive_the_run():
        for _ in range(3):
            threading.Thread(target=allocate_until, args=[threading.Event()], daemon=True).start()
"""

# memray leaves the pages that it has patched writable.
FIRST = "def pytest_collection_modifyitems(items): items.sort(key=lambda item: 'read_only' not in item.name)"


def build_library(suite):
    compiler = needs_tool(shutil.which("c++"), "a C++ compiler")
    source = suite.write(LIBRARY, "turns.cpp")
    command = [compiler, "-shared", "-fPIC", "-fno-builtin", source, "-o", suite.path / "libturns.so"]
    subprocess.run(command, check=True)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("neighbours"))
    build_library(suite)
    suite.write(FIRST, "conftest.py")
    suite.write(textwrap.dedent(USES_THE_LIBRARY) + textwrap.dedent(NEIGHBOURS))
    return suite


@pytest.fixture(scope="module")
def run(project):
    return project.measure()


def largest_site(run, name):
    test = run.test(name)
    if test["outcome"] == "skipped":
        pytest.skip(f"{name} lacks a module")
    assert test["attribution"] == "tracker", test
    return max(test["sites"], key=lambda site: site["bytes"])


def test_every_test_passes_and_the_interpreter_shuts_down_beside_daemon_threads(run):
    assert run.code == 0, run.out
    assert run.test("test_read_only_pages")["outcome"] == "passed"


@pytest.mark.parametrize(
    ("name", "line", "size"),
    [
        ("test_greenlets", "# in a greenlet", 32),
        ("test_fork", "# after the forks", 16),
        ("test_malloc_through_ctypes", "libc.malloc(16", 16),
        ("test_small_stack", "16 * MiB + before", 16),
        ("test_after_memray", "# after memray", 16),
    ],
)
def test_the_site_is_exact(project, run, name, line, size):
    site = largest_site(run, name)
    blocks = site["beneath"][0]["blocks"][0]
    assert (site["line"], site["approximate"]) == (project.line_of(line), False)
    assert blocks["count"] * blocks["size"] == pytest.approx(size * MiB, abs=KiB)


def test_a_subinterpreters_block_is_seen(run):
    assert largest_site(run, "test_subinterpreter")["bytes"] == mib(16)


def test_the_interpreters_own_frames_are_not_callers(project, run):
    site = largest_site(run, "test_warm_constructor")
    assert [caller["line"] for caller in site["callers"]] == [project.line_of("layer = Layer(size)")]


def test_resizing_an_older_block_costs_only_its_growth(run):
    test = run.test("test_resizing_an_older_block")
    assert (test["peak"], test["retained"]) == (mib(32, within=1), mib(16, within=1)), test


def check_the_library(run):
    test, site = run.test("test_new_library"), largest_site(run, "test_new_library")
    assert test["live_peak"] == mib(24, within=1)  # one missed free would double it
    assert site["beneath"][0]["native"] == {"library": "libturns.so", "function": "take_in_turn"}
    assert run.test("test_failing_new")["live_peak"] == pytest.approx(16 * MiB, abs=256 * KiB)


def test_a_library_that_is_first_loaded_inside_a_test_is_seen_whole(run):
    check_the_library(run)


@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc_minimal"])
def test_another_allocators_operator_new_is_seen_and_can_throw(suite, allocator):
    library, *_ = needs_tool(glob.glob(f"/usr/lib/*/lib{allocator}.so.[0-9]"), allocator)
    build_library(suite)
    suite.write(USES_THE_LIBRARY)
    run = suite.measure(env={"LD_PRELOAD": library})
    assert run.counts == {"passed": 2}, run.out
    check_the_library(run)


def test_small_objects_are_sampled_whenever_tracemalloc_starts_and_stops(suite):
    script = """
        import itertools, tracemalloc
        from pytest_hostmem._host.tracker import Tracker
        from pytest_hostmem._model.allocations import BlockKind

        tracker = Tracker(off_because=None)
        for before, during in itertools.product([tracemalloc.start, tracemalloc.stop], repeat=2):
            before()
            tracker.close(tracker.open(logs_every_block=False))
            during()  # stopping takes out whatever was put on top of it

            window = tracker.open(logs_every_block=False)
            kept = [bytes(200) for _ in range(60_000)]
            tracker.totals()
            print(sum(block.resident for block in tracker.blocks(window) if block.kind == BlockKind.OBJECT))
            tracker.close(window)
    """
    out = suite.command(sys.executable, suite.write(script, "objects.py")).out
    assert [int(line) for line in out.split()] == [about(60_000 * 240)] * 4


def test_a_function_at_a_freed_ones_address_does_not_take_over_its_lines(suite):
    script = """
        from pytest_hostmem._host.stacks import stack_with
        from pytest_hostmem._native import core

        def where(file, line):
            exec(compile("line == 1 and look()\\nline == 2 and look()", file, "exec"), {**globals(), **locals()})
            return seen.pop().frames[1][::2][:2]

        def look():
            seen.append(stack_with(core.stack_of_test()))

        seen, found = [], []
        for number in range(20):
            core.close_window(core.open_window(False))
            where(f"first{number}", 1), where(f"second{number}", 2)
            core.close_window(core.open_window(False))
            found.append(where(f"first{number}", 2) == (f"first{number}", 2))
        print(found.count(True))
    """
    assert suite.command(sys.executable, suite.write(script, "reuse.py")).out == "20\n"


def test_blocks_of_code_that_is_made_and_dropped_within_a_test_keep_their_own_lines(suite):
    suite.write("""
        def test_it():
            kept = []
            for line in range(1, 9):
                source = "\\n" * (line - 1) + "kept.append(b'x' * size)"
                exec(compile(source, "made.py", "exec"), {"kept": kept, "size": MiB})
    """)
    suite.write("kept.append(b'x' * size)\n" * 8, "made.py")
    sites = {(site["file"], site["line"]) for site in suite.measure().tests[0]["sites"]}
    assert {("made.py", line) for line in range(1, 9)} <= sites


def test_a_measured_run_inside_a_test_does_not_blind_the_later_tests(suite):
    suite.write("""
        def test_nesting(pytester):
            pytester.makepyfile("def test_inner(): pass")
            pytester.runpytest_inprocess("-p", "hostmem", "--hostmem").assert_outcomes(passed=1)

        def test_later():
            np.ones(16 * MiB, "u1")
    """)
    run = suite.measure("-p", "pytester")
    assert run.counts == {"passed": 2}, run.out
    assert run.test("test_later")["live_peak"] == mib(16, within=1)


def test_the_limit_stops_a_test_that_has_declared_the_types_of_pythons_functions(suite):
    suite.write("""
        import ctypes

        def test_growing():
            ctypes.pythonapi.Py_AddPendingCall.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
            kept = []
            for _ in range(400):
                kept.append(np.ones(MiB, "u1"))
                time.sleep(0.005)
    """)
    run = suite.measure("--hostmem-limit=100MiB")
    assert run.finding("limit")["bytes"] < 300 * MiB


def test_a_handler_that_raises_leaves_no_signal_blocked(monkeypatch):
    def change_mask(how, signals):
        before = real(how, signals)
        if how == signal.SIG_BLOCK and signals:
            raise KeyboardInterrupt
        return before

    real, before = signal.pthread_sigmask, signal.pthread_sigmask(signal.SIG_BLOCK, ())
    monkeypatch.setattr(signal, "pthread_sigmask", change_mask)
    with pytest.raises(KeyboardInterrupt), all_signals_blocked():
        pass
    assert real(signal.SIG_SETMASK, before) == before
