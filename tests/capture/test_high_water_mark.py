"""The kernel's high-water mark is the user's, and peaks that stay below it are still found."""

import shutil

import pytest
from harness import MiB, Suite, import_extension, mib, needs_tool

import_extension()

WAYS = {
    "tracker": ("", []),
    "switched off": ("", ["--hostmem-trace=off"]),
    "not built": ("sys.modules['pytest_hostmem._native._core'] = None", []),
}

# Each spike is memory that the tracker has no block for, so its ledger cannot stand in for the reading.
SPIKES = """
    #define _GNU_SOURCE
    #include <malloc.h>
    #include <stdlib.h>
    #include <string.h>
    #include <sys/mman.h>
    #include <sys/shm.h>
    #include <sys/syscall.h>
    #include <unistd.h>

    static char *committed(size_t size) {
        char *area = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mprotect(area, size, PROT_READ | PROT_WRITE);
        madvise(area, size, MADV_HUGEPAGE);
        return memset(area, 1, size);
    }

    void unmapped(size_t size) { munmap(committed(size), size); }
    void by_number(size_t size) { syscall(SYS_munmap, committed(size), size); }
    void dropped(size_t size) { madvise(committed(size), size, MADV_DONTNEED); }
    void shrunk(size_t size) { mremap(committed(size), size, 4096, 0); }
    void replaced(size_t size) {
        mmap(committed(size), size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    }

    void in_pieces(size_t size) {
        char *area = committed(size);
        for (size_t done = 0; done < size; done += 65536)
            munmap(area + done, 65536);
    }

    void detached(size_t size) {
        int segment = shmget(IPC_PRIVATE, size, 0600);
        char *area = shmat(segment, NULL, 0);
        shmctl(segment, IPC_RMID, NULL);
        shmdt(memset(area, 1, size));
    }

    void trimmed(size_t size) {
        void **last = NULL;
        mallopt(M_TRIM_THRESHOLD, 128 * 1024);
        for (size_t done = 0; done < size; done += 2048) {
            void **block = memset(malloc(2040), 1, 2040);
            *block = last;
            last = block;
        }
        for (void **next; last != NULL; last = next) {
            next = *last;
            free(last);
        }
    }
"""
FALLS = ["unmapped", "by_number", "dropped", "shrunk", "replaced", "in_pieces", "detached", "trimmed"]

CASES = """
    import mmap, resource

    def marks():
        with open("/proc/self/status") as status:
            (line,) = [line for line in status if line.startswith("VmHWM")]
        return min(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, int(line.split()[1])) << 10

    def test_highest():
        len(b"x" * (256 * MiB))

    def test_the_mark_stands():
        assert marks() > 256 * MiB

    def test_the_mark_outlasts_a_file(tmp_path):
        (tmp_path / "data").write_bytes(bytes(8 * MiB))
        with open(tmp_path / "data", "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            mapped[::4096]
            time.sleep(0.02)
        time.sleep(0.02)
        assert marks() > 256 * MiB

    @pytest.mark.hostmem(peak="32 MiB")
    def test_over_budget():
        len(b"x" * (96 * MiB))

    @pytest.mark.hostmem(peak="128 MiB")
    def test_within_budget():
        len(b"x" * (96 * MiB))

    def test_nothing():
        pass
"""


@pytest.fixture(scope="module", params=WAYS)
def way(request):
    return request.param


@pytest.fixture(scope="module")
def run(way, tmp_path_factory):
    first, options = WAYS[way]
    suite = Suite(tmp_path_factory.mktemp("mark"))
    suite.write(f"import sys\n{first}", "site/sitecustomize.py")
    suite.write(CASES)
    return suite.measure(*options, env={"PYTHONPATH": str(suite.path / "site")})


@pytest.mark.parametrize("name", ["test_the_mark_stands", "test_the_mark_outlasts_a_file"])
def test_the_mark_never_falls(run, name):
    assert run.test(name)["outcome"] == "passed", run.out


def test_a_spike_that_raises_the_mark_is_exact(run):
    test = run.test("test_highest")
    assert (test["peak"], test["lower_bound"]) == (mib(256), None)


def test_a_spike_below_the_mark_breaks_its_budget_or_is_a_lower_bound(run, way):
    test = run.test("test_over_budget")
    assert test["over_budget"] or (way != "tracker" and "between two polls" in test["lower_bound"])


def test_a_budget_that_no_missed_spike_could_break_holds(run):
    test = run.test("test_within_budget")
    assert (test["outcome"], test["lower_bound"]) == ("passed", None)


def test_an_earlier_mark_is_no_later_tests_peak(run):
    test = run.test("test_nothing")
    assert (test["peak"], test["lower_bound"]) == (mib(0, within=1), None)


def test_the_run_says_when_peaks_are_sampled(run, way):
    assert ("exact_peak" in run.run["unmeasured"]) == (way != "tracker")


def test_a_reading_is_taken_however_memory_goes_back(suite):
    compiler = needs_tool(shutil.which("cc"), "a C compiler")
    suite.write(SPIKES, "spikes.c")
    assert (
        suite.command(compiler, "-shared", "-fPIC", "-fno-builtin", "spikes.c", "-o", "spikes.so").code == 0
    )
    suite.write(f"""
        import ctypes
        from pytest_hostmem._native import core

        spikes = ctypes.CDLL("./spikes.so")
        len(b"x" * (128 * MiB))

        @pytest.mark.parametrize("fall", {FALLS})
        def test_it(fall):
            core.stop_poller()  # so that no poll finds it by luck
            spikes[fall](24 * MiB)
    """)
    tests = suite.measure().tests
    assert [test["peak"] for test in tests] == [mib(24, within=1)] * len(FALLS)
    assert tests[-1]["rss_end"] - tests[-1]["rss_start"] < 4 * MiB  # the heap has trimmed itself


def test_a_spike_between_two_tests_is_neither_ones(suite):
    suite.write(
        """
        import itertools, mmap

        sizes = itertools.count(32 << 20, 8 << 20)

        def pytest_runtest_logfinish():
            mmap.mmap(-1, next(sizes), flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
        """,
        "conftest.py",
    )
    suite.write("@pytest.mark.parametrize('n', range(8))\ndef test_it(n): pass")
    assert [test["peak"] for test in suite.measure().tests] == [mib(0, within=1)] * 8
