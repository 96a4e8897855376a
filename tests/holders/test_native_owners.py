"""Native memory is inside an object, in a library's globals, or lost; and the library is named with its version."""

import shutil
import sysconfig

import numpy as np
import pytest
from harness import MiB, Suite, about, needs_tool

EXTENSION = r"""
    #include <Python.h>
    #include <numpy/arrayobject.h>

    enum { SIZE = 2 << 20, BUCKETS = 4096 };
    #ifdef __x86_64__
    enum { GROUP = 16 };
    #else
    enum { GROUP = 8 };
    #endif

    static void *block(void) { return memset(malloc(SIZE), 1, SIZE); }

    typedef struct Link { struct Link *next; void *data; } Link;
    static Link *shared;
    static __thread Link *own;

    static PyObject *push(Link **list) {
        Link *link = malloc(sizeof *link);
        *link = (Link){*list, block()};
        *list = link;
        Py_RETURN_NONE;
    }

    static PyObject *cache(PyObject *module, PyObject *unused) { return push(&shared); }
    static PyObject *cache_in_thread(PyObject *module, PyObject *unused) { return push(&own); }
    static PyObject *lose(PyObject *module, PyObject *unused) { block(); Py_RETURN_NONE; }

    static PyObject *lose_array(PyObject *module, PyObject *unused) {
        PyObject *array = PyArray_SimpleNew(1, (npy_intp[]){SIZE}, NPY_UINT8);
        memset(PyArray_DATA((PyArrayObject *)array), 1, SIZE);
        Py_RETURN_NONE;
    }

    static PyObject *lose_list(PyObject *module, PyObject *unused) {
        PyObject *list = Py_BuildValue("[N]", PyByteArray_FromStringAndSize(NULL, SIZE));
        memset(PyByteArray_AS_STRING(PyList_GET_ITEM(list, 0)), 1, SIZE);
        Py_RETURN_NONE;
    }

    static PyObject *lose_argument(PyObject *module, PyObject *value) { Py_INCREF(value); Py_RETURN_NONE; }

    /* It has the layout of Rust's HashMap. */
    typedef struct { size_t key; void *data; } Entry;
    typedef struct { unsigned char *control; size_t mask, count; } Table;

    static void drop(PyObject *capsule) {
        Table *table = PyCapsule_GetPointer(capsule, NULL);
        while (table->count > 0)
            free(((Entry *)table->control)[-400 * (long)table->count--].data);
    }

    static PyObject *table(PyObject *module, PyObject *unused) {
        Entry *entries = calloc(1, BUCKETS * (sizeof *entries + 1) + 16);
        Table *table = malloc(sizeof *table);
        *table = (Table){memset(entries + BUCKETS, 0xff, BUCKETS + 16), BUCKETS - 1, 0};
        return PyCapsule_New(table, NULL, drop);
    }

    static PyObject *insert(PyObject *module, PyObject *capsule) {
        Table *table = PyCapsule_GetPointer(capsule, NULL);
        long slot = 400 * (long)++table->count;
        table->control[slot - 1] = 1;
        ((Entry *)table->control)[-slot].data = block();
        Py_RETURN_NONE;
    }

    /* One with fewer buckets than a group of control bytes, in a global. */
    static PyObject *cache_in_small_table(PyObject *module, PyObject *unused) {
        static volatile Table small;
        if (small.control == NULL) {
            Entry *entries = calloc(1, 4 * (sizeof *entries + 1) + 16);
            small.control = memset(entries + 4, 0xff, 4 + 16);
            small.mask = 3;
            small.control[2] = small.control[2 + GROUP] = 1;
        }
        return push((Link **)&((Entry *)small.control)[-3].data);
    }

    static PyMethodDef methods[] = {
        {"cache_in_small_table", cache_in_small_table, METH_NOARGS},
        {"cache", cache, METH_NOARGS}, {"cache_in_thread", cache_in_thread, METH_NOARGS}, {"lose", lose, METH_NOARGS},
        {"lose_array", lose_array, METH_NOARGS}, {"table", table, METH_NOARGS}, {"insert", insert, METH_O},
        {"lose_list", lose_list, METH_NOARGS}, {"lose_argument", lose_argument, METH_O}, {0}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "engine", NULL, -1, methods};

    PyMODINIT_FUNC PyInit_engine(void) {
        import_array();
        return PyModule_Create(&module);
    }
"""

TESTS = """
    import ctypes, engine
    pytestmark = pytest.mark.parametrize("n", range(6))
    TABLE = engine.table()

    def test_lost(n): engine.lose()
    def test_lost_array(n): engine.lose_array()
    def test_lost_list(n): engine.lose_list()
    def test_lost_argument(n): engine.lose_argument([b"x" * (2 * MiB + n)])
    def test_lost_error(n):
        rows = np.ones(MiB // 4)
        try:
            raise ValueError
        except ValueError as error:
            engine.lose_argument(error)
    def test_cache(n): engine.cache()
    def test_cache_in_thread(n): engine.cache_in_thread()
    def test_cache_in_small_table(n): engine.cache_in_small_table()
    def test_table(n): engine.insert(TABLE)
"""

WRAPPER = """
    import engine
    def validate(value): engine.lose_argument([value, *map(str, range(1000, 1010))])
"""

THROUGH_A_WRAPPER = """
    import wrapper
    def test_wrapped():
        for n in range(40_000):
            wrapper.validate(n)
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("native"))
    compiler = needs_tool(shutil.which("cc"), "a C compiler")
    suite.write(EXTENSION, "engine.c")
    suite.write("engine.so,,\n", "site-packages/fast_engine-1.2.dist-info/RECORD")
    headers = [f"-I{folder}" for folder in (sysconfig.get_path("include"), np.get_include())]
    built = suite.command(compiler, "-shared", "-fPIC", *headers, "engine.c", "-o", "site-packages/engine.so")
    assert built.code == 0, built.out
    suite.write(TESTS)
    suite.write(WRAPPER, "site-packages/wrapper.py")
    suite.write(THROUGH_A_WRAPPER, "test_wrapped.py")
    result = suite.measure(env={"PYTHONPATH": str(suite.path / "site-packages")})
    findings = result.by_sweep()
    return findings | {name.rpartition("::")[2]: each for each in findings.values() for name in each["also"]}


@pytest.mark.parametrize(("sweep", "entry"), [("test_lost", "lose"), ("test_lost_array", "lose_array")])
def test_what_nothing_points_to_is_the_librarys_fault(found, sweep, entry):
    finding = found[sweep]
    assert (finding["cause"], finding["holder"], finding["bytes"]) == ("native", None, about(2 * MiB))
    assert finding["native"]["library"] == "engine.so"
    assert "lost: " in finding["message"]
    assert f"{entry} (engine.so)" in finding["message"]
    assert finding["remedy"].startswith("This is a fault in fast_engine 1.2,")


@pytest.mark.parametrize("sweep", ["test_cache", "test_cache_in_thread", "test_cache_in_small_table"])
def test_what_its_globals_lead_to_is_the_librarys_cache(found, sweep):
    assert (found[sweep]["cause"], found[sweep]["holder"]) == ("native", None)
    assert "in a global cache or table of engine.so" in found[sweep]["message"]
    assert "in fast_engine 1.2" in found[sweep]["message"]


def test_an_exception_that_only_an_extension_has_is_not_the_users_to_cut(found):
    assert found["test_lost_error"]["holder"] == "a ValueError that only C code refers to"
    assert found["test_lost_error"]["remedy"].startswith("An extension keeps this exception")


def test_a_reference_that_was_never_dropped_names_the_extension(found):
    finding = found["test_lost_list"]
    assert finding["holder"] == "a list that only C code refers to"
    assert "in fast_engine 1.2, through lose_list (engine.so)" in finding["message"]
    assert finding["remedy"].startswith("This is a fault in fast_engine 1.2,")


def test_an_argument_that_was_lost_names_the_only_extension_of_its_file(found):
    assert "a fault in fast_engine 1.2, the only extension" in found["test_lost_argument"]["remedy"]


def test_so_does_one_that_a_library_lost_on_the_users_behalf(found):
    assert "a fault in fast_engine 1.2, the only extension" in found["test_wrapped"]["remedy"]


def test_a_sparse_hash_table_is_followed_from_its_object(found):
    assert (found["test_table"]["holder"], found["test_table"]["frees"]) == ("test_it.TABLE", about(12 * MiB))


def test_a_lost_reference_is_not_atexits_because_a_module_registered_something(suite):
    suite.write("import atexit\natexit.register(int)\n", "lazy.py")
    suite.write("""
        import ctypes

        @pytest.mark.hostmem(retained="1 MiB")
        def test_it():
            import lazy
            ctypes.pythonapi.Py_IncRef(ctypes.py_object([np.ones(8 * MiB, np.uint8)]))
    """)
    assert suite.measure().finding("budget")["holder"] == "a list that only C code refers to"


def test_stale_pointers_to_a_few_cohorts_name_no_holder(suite):
    suite.write("import ctypes\nLAST = (ctypes.c_void_p * 64)()\n", "site-packages/library.py")
    suite.write("""
        import ctypes, library
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p

        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            size = (32 if n == 5 else 2) * MiB
            address = ctypes.memset(libc.malloc(size), 1, size)
            if n == 5:
                library.LAST[0] = address
    """)
    finding = suite.measure(env={"PYTHONPATH": str(suite.path / "site-packages")}).finding("growth")
    assert (finding["cause"], finding["holder"]) == ("native", None)


def test_pointers_are_followed_through_a_block_that_malloc_has_mapped(suite):
    suite.write("""
        import ctypes
        calloc = ctypes.CDLL(None).calloc
        calloc.restype = ctypes.c_void_p
        TABLE = ctypes.c_void_p(calloc(64, MiB))

        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            block = ctypes.memset(calloc(2, MiB), 1, 2 * MiB)
            ctypes.memmove(TABLE.value + 1024 + 8 * n, block.to_bytes(8, sys.byteorder), 8)
    """)
    assert suite.measure().finding("growth")["holder"] == "test_it.TABLE"


def test_a_reused_message_holds_its_long_arena_in_a_loop_and_in_a_sweep(suite):
    pytest.importorskip("google.protobuf")
    suite.write("""
        from google.protobuf.type_pb2 import Type
        RAW, SHARED = Type(name="x" * 100, oneofs=["a", "b"]).SerializeToString(), Type()

        def test_loop():
            message = Type()
            for _ in range(100_000):
                message.ParseFromString(RAW)

        @pytest.mark.parametrize("n", range(5))
        def test_sweep(n):
            for _ in range(100_000):
                SHARED.ParseFromString(RAW)
    """)
    findings = suite.measure().findings()
    assert sorted(each["holder"] for each in findings) == ["local message", "test_it.SHARED"]
    assert all("Make a new one for each use" in each["remedy"] for each in findings)


def test_all_that_one_line_loses_is_one_finding(suite):
    suite.write("""
        import ctypes
        lose = lambda value: ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))

        @pytest.mark.parametrize("n", range(4))
        def test_it(n):
            for _ in range(40):
                lose(np.ones(MiB // 2, np.uint8)), lose([np.ones(MiB // 4, np.uint8)])
    """)
    (finding,) = suite.measure().findings()
    assert (finding["kind"], finding["cause"], finding["bytes"]) == ("growth", "native", about(30 * MiB))
    assert "an extension or in compiled code that was given this value" in finding["remedy"]
