"""Calls go where the loader would send them, and nobody waits for the loader on our account."""

import glob
import shutil

import pytest
from harness import Suite, import_extension, mib, needs_tool

import_extension()

OWN_ALLOCATOR = """
    #include <stddef.h>

    static char arena[32 << 20];
    static int calls;

    void *malloc(size_t size) { return calls++, arena + 64; }
    void free(void *block) { calls++; }
    int calls_of_own_allocator(void) { return calls; }
"""

# Its constructor binds malloc, so that only free is left to bind.
PLUGIN = """
    #include <stddef.h>

    void *malloc(size_t), free(void *), *memset(void *, int, size_t);
    __attribute__((weak)) int calls_of_own_allocator(void);

    static void *early;
    __attribute__((constructor)) static void begin(void) { early = EARLY ? malloc(100) : NULL; }

    int work(void) {
        free(early);
        free(memset(malloc(16 << 20), 1, 16 << 20));
        return calls_of_own_allocator ? calls_of_own_allocator() : 0;
    }
"""

# ctypes itself always binds at once.
HOST = """
    #define _GNU_SOURCE
    #include <dlfcn.h>

    int run(const char *path, int flags, int is_apart) {
        void *library = is_apart ? dlmopen(LM_ID_NEWLM, path, flags) : dlopen(path, flags);
        return ((int (*)(void))dlsym(library, "work"))();
    }
"""

LAZY, DEEP = "os.RTLD_LAZY, 0", "os.RTLD_LAZY | os.RTLD_DEEPBIND, 0"

# How it is loaded, how it is built, and how many of its calls reach its own allocator.
PLUGINS = {
    "ordinary": (LAZY, [], 0),
    "unversioned": (LAZY, ["-nostdlib"], 0),
    "overruled": (LAZY, ["./own_overruled.so"], 0),
    "deep_with_libc": (DEEP, [], 0),
    "deep": (DEEP, ["./own_deep.so"], 3),
    "deep_half_bound": (DEEP, ["./own_deep_half_bound.so", "-UEARLY", "-DEARLY=1"], 4),
    "deep_with_old_hash": (DEEP, ["./own_deep_with_old_hash.so"], 3),
    "deep_by_itself": (DEEP, ["own.c"], 3),
    "deep_through_its_root": (DEEP, [], 3),
    "versioned": (LAZY, ["./own_versioned.so"], 3),
    "in_a_namespace": ("os.RTLD_LAZY, 1", ["./own_in_a_namespace.so"], 3),
}
OWN_OPTIONS = {
    "versioned": ["-Wl,--version-script=own.map"],
    "deep_with_old_hash": ["-Wl,--hash-style=sysv"],
}


def build(suite, name, *arguments):
    compiler = needs_tool(shutil.which("cc"), "a C compiler")
    common = ["-shared", "-fPIC", "-fno-builtin", "-Wl,-z,lazy,--no-as-needed", "-DEARLY=0"]
    built = suite.command(compiler, *common, *arguments, "-o", f"{name}.so")
    assert built.code == 0, built.out


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("plugins"))
    for name, source in {"own.c": OWN_ALLOCATOR, "plugin.c": PLUGIN, "host.c": HOST}.items():
        suite.write(source, name)
    suite.write("OWN_1 { global: *; };", "own.map")
    build(suite, "host", "host.c", "-ldl")
    for name, (_, options, _) in PLUGINS.items():
        if f"./own_{name}.so" in options:
            build(suite, f"own_{name}", "own.c", *OWN_OPTIONS.get(name, ()))
        build(suite, name, "plugin.c", *options)
    # The allocator is the root's, and the plugin does not name it.
    build(suite, "leaf", "plugin.c")
    build(suite, "deep_through_its_root", "own.c", "./leaf.so")
    suite.write(
        "import ctypes\nhost = ctypes.CDLL('./host.so')\n"
        + "".join(
            f"def test_{name}(): assert host.run(b'./{name}.so', {how}) == {calls}\n"
            for name, (how, _, calls) in PLUGINS.items()
        )
    )
    return suite


@pytest.fixture(scope="module")
def run(plugins):
    return plugins.measure("test_it.py")


def test_each_call_reaches_the_allocator_that_it_does_without_the_plugin(plugins, run):
    assert plugins.pytest("test_it.py").counts == {"passed": len(PLUGINS)}
    assert run.counts == {"passed": len(PLUGINS)}, run.out


@pytest.mark.parametrize("name", [name for name, (_, _, calls) in PLUGINS.items() if not calls])
def test_a_library_that_uses_the_common_allocator_is_tracked_from_its_first_call(run, name):
    test = run.test(f"::test_{name}")
    assert (test["live_peak"], test["retained"]) == (mib(16, within=1), mib(0, within=1))


def test_beside_a_preloaded_allocator_a_deeply_bound_library_keeps_the_c_librarys(plugins):
    jemalloc, *_ = needs_tool(glob.glob("/usr/lib/*/libjemalloc.so.[0-9]"), "jemalloc")
    build(plugins, "half_bound", "plugin.c", "-UEARLY", "-DEARLY=1")
    source = f"""
        import ctypes
        host = ctypes.CDLL("./host.so")

        def test_deep(): host.run(b"./half_bound.so", {DEEP})
        def test_ordinary(): host.run(b"./ordinary.so", {LAZY})
    """
    result = plugins.measure(plugins.write(source, "preloaded/test_two.py"), env={"LD_PRELOAD": jemalloc})
    assert [test["live_peak"] for test in result.tests] == [mib(0, within=1), mib(16, within=1)]


# It calls the loader itself, as a ctypes with libffi linked in does.
LISTER = """
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <link.h>
    #include <stddef.h>

    static int visit(struct dl_phdr_info *info, size_t size, void *python) { return ((int (*)(void))python)(); }
    int list(void *python) { return dl_iterate_phdr(visit, python); }
    int load(const char *path) { return dlopen(path, RTLD_LAZY) != NULL; }
"""

# As libgcc's before version 12.
OLD_UNWINDER = """
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <link.h>
    #include <stddef.h>

    static int (*unwind)(void *, void *);
    __attribute__((constructor)) static void begin(void) {
        unwind = dlsym(dlopen("libgcc_s.so.1", RTLD_NOW), "_Unwind_Backtrace");
    }

    static int stop(struct dl_phdr_info *info, size_t size, void *unused) { return 1; }
    int _Unwind_Backtrace(void *visit, void *argument) {
        dl_iterate_phdr(stop, NULL);
        return unwind(visit, argument);
    }
"""

# A constructor runs under the loader's other lock, which dlopen and dlsym take.
CALLS_PYTHON_AS_IT_LOADS = """
    #include <stdlib.h>

    __attribute__((constructor)) static void begin(void) { ((int (*)(void))atoll(getenv("CALLBACK")))(); }
"""

BESIDE_THE_LOADER = """
    import contextlib, ctypes, faulthandler, threading

    faulthandler.dump_traceback_later(60, exit=True, file=sys.__stderr__)
    lister = ctypes.CDLL("./lister.so")
    lister.list, lister.load

    @contextlib.contextmanager
    def python_under_the_lock(enter):
        is_inside, is_over = threading.Event(), threading.Event()
        callback = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: is_inside.set() or is_over.wait())
        thread = threading.Thread(target=enter, args=[callback])
        thread.start()
        is_inside.wait()
        yield
        is_over.set()
        thread.join()

    def test_looking_up():
        with python_under_the_lock(lister.list):
            assert ctypes.CDLL("libc.so.6").getpid() == os.getpid()

    def test_allocating():
        with python_under_the_lock(lister.list):
            bytearray(16 * MiB)

    def test_allocating_afterwards():
        np.ones(16 * MiB, np.uint8)

    def test_loaded_just_before():
        lister.load(b"./late.so")
        with python_under_the_lock(lister.list):
            late = ctypes.CDLL("./late.so")
            assert not hasattr(late, "nothing")
        late.work()

    def test_our_own_lookups():
        from pytest_hostmem._host.libraries import NativeLibrary

        def load(callback):
            os.environ["CALLBACK"] = str(ctypes.cast(callback, ctypes.c_void_p).value)
            lister.load(b"./calls_python.so")

        libc, found = NativeLibrary(), []
        askers = [
            threading.Thread(target=lambda: found.append(libc.getpid())),
            threading.Thread(target=lambda: found.append(NativeLibrary("libc.so.6").getpid())),
        ]
        with python_under_the_lock(load):
            for asker in askers:
                asker.start()
            time.sleep(0.1)
        for asker in askers:
            asker.join()
        assert found == [os.getpid()] * 2
"""


@pytest.mark.parametrize("preloaded", ["", "./old_unwinder.so"])
def test_nothing_hangs_while_another_thread_runs_python_under_the_loaders_lock(suite, preloaded):
    sources = {
        "lister": LISTER,
        "old_unwinder": OLD_UNWINDER,
        "calls_python": CALLS_PYTHON_AS_IT_LOADS,
        "late": PLUGIN,
    }
    for name, source in sources.items():
        build(suite, name, suite.write(source, f"{name}.c"), "-ldl")
    suite.write(BESIDE_THE_LOADER)
    result = suite.measure("-p", "no:faulthandler", env={"LD_PRELOAD": preloaded})
    assert result.counts == {"passed": 5}, result.out
    for name in ("test_allocating", "test_allocating_afterwards", "test_loaded_just_before"):
        assert result.test(name)["live_peak"] == mib(16, within=1), name
    assert result.test("test_allocating_afterwards")["sites"][0]["beneath"][0]["native"]
