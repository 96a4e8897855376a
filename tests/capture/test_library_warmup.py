"""What a library such as CUDA's compiler keeps is warm-up, whoever called it. Its small blocks need no deep stack."""

import shutil

import pytest
from harness import MiB, Suite, about, import_extension, needs_tool

import_extension()

COMPILER = """
    #include <stdlib.h>
    #include <string.h>

    static void *xmalloc(size_t size) { return memset(malloc(size), 1, size); }

    void keep(size_t size) {
        for (size_t count = size / 1000; count > 0; count--)
            xmalloc(1000);
    }

    void borrow(size_t count, size_t size) {
        void *block = xmalloc(size);
        if (count > 1)
            borrow(count - 1, size);
        free(block);
    }

    void call(void (*function)(size_t), size_t size) { function(size); }
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    suite, cc = Suite(tmp_path_factory.mktemp("compiler")), needs_tool(shutil.which("cc"), "a C compiler")
    suite.write(COMPILER, "compiler.c")
    for name in ("libnvrtc-like.so", "libruntime.so"):
        assert suite.command(cc, "-O0", "-shared", "-fPIC", "compiler.c", "-o", name).code == 0
    suite.write("""
        import ctypes
        compiler, runtime = ctypes.CDLL("./libnvrtc-like.so"), ctypes.CDLL("./libruntime.so")

        @pytest.mark.parametrize("n", range(6))
        def test_compile(n):
            compiler.keep(MiB)

        @pytest.mark.parametrize("n", range(6))
        def test_callback(n):
            compiler.call(runtime.keep, MiB)

        def test_small():
            compiler.borrow(1000, 8000)

        def test_large():
            compiler.borrow(8, MiB)
    """)
    return suite.measure()


def test_it_is_a_cache_that_counts_as_retained_and_is_no_finding(run):
    assert [(test["warmup"], test["retained"]) for test in run.tests[:6]] == [(0, about(MiB))] * 6
    assert not [each for each in run.findings() if each["subject"].endswith("test_compile")]


def test_another_librarys_leak_beneath_it_is_found(run):
    leak = run.finding("growth")
    assert leak["subject"].endswith("test_callback")
    assert leak["native"] == {"library": "libruntime.so", "function": "keep"}


@pytest.mark.parametrize(("name", "function"), [("test_small", None), ("test_large", "borrow")])
def test_only_its_large_blocks_keep_their_callers(run, name, function):
    site = run.test(name)["sites"][0]
    assert (site["bytes"], site["code"][:15]) == (about(8 * MiB), "compiler.borrow")
    assert site["beneath"][0]["native"] == {"library": "libnvrtc-like.so", "function": function}
