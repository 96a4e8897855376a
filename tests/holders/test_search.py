"""The search finishes, reaches what lies behind extensions' objects, and runs none of the user's code."""

import shutil
import sysconfig

import pytest
from harness import MiB, about, needs_tool

EXTENSION = """
    #include <pybind11/pybind11.h>
    #include <memory>
    #include <vector>

    using Bytes = std::vector<char>;
    struct Storage { std::shared_ptr<Bytes> bytes; };
    struct Tensor {
        std::shared_ptr<Storage> storage;
        explicit Tensor(size_t size) : storage(new Storage{std::make_shared<Bytes>(size, 1)}) {}
    };

    PYBIND11_MODULE(device, module) {
        pybind11::class_<Tensor>(module, "Tensor").def(pybind11::init<size_t>());
        module.def("cache_program", [](size_t size) {
            static std::vector<Bytes> programs;
            programs.emplace_back(size, 1);
        });
    }
"""


def test_a_pybind11_object_holds_its_bytes_and_a_static_cache_is_native(suite):
    headers = [pytest.importorskip("pybind11").get_include(), sysconfig.get_path("include")]
    compiler = needs_tool(shutil.which("c++"), "a C++ compiler")
    suite.write(EXTENSION, "device.cpp")
    options = ["-shared", "-fPIC", "-std=c++17", *(f"-I{folder}" for folder in headers)]
    built = suite.command(compiler, *options, "device.cpp", "-o", "device.so")
    assert built.code == 0, built.out
    suite.write("""
        import device
        TENSORS = {}
        pytestmark = pytest.mark.parametrize("n", range(6))

        def test_kept(n):
            TENSORS[n] = device.Tensor(2 * MiB)

        def test_cached(n):
            device.cache_program(2 * MiB)
    """)
    found = suite.measure().by_sweep()
    assert {name: (f["cause"], f["holder"], f["bytes"]) for name, f in found.items()} == {
        "test_kept": ("live", "test_it.TENSORS[5]", about(2 * MiB)),
        "test_cached": ("native", None, about(2 * MiB)),
    }
    assert found["test_kept"]["stored_at"]["line"] == suite.line_of("TENSORS[n]")


def test_a_stale_pointer_names_no_holder(suite):
    suite.write("""
        import ctypes, weakref
        NUMBERS, RECORDS = np.zeros(8, np.uintp), np.zeros(8, [("address", np.uintp)])
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        pytestmark = pytest.mark.parametrize("n", range(5))

        class Owner:
            pass

        def test_beside_a_python_reference(n):
            data = np.ones(2 * MiB, np.uint8)
            RECORDS[n] = data.ctypes.data
            weakref.finalize(Owner, id, data)

        def test_among_numbers(n):
            NUMBERS[n] = ctypes.memset(libc.malloc(2 * MiB), 1, 2 * MiB)
    """)
    found = suite.measure().by_sweep()
    assert found["test_beside_a_python_reference"]["holder"].startswith("weakref.finalize._registry")
    assert found["test_among_numbers"]["cause"] == "native"


def test_beside_five_million_objects(suite):
    suite.write("""
        import ctypes, gc
        gc.disable()
        CROWD = [[] for _ in range(5_000_000)]
        STATE = {"a": {"b": []}}
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        pytestmark = pytest.mark.parametrize("n", range(5))

        def test_live(n):
            STATE["a"]["b"].append(np.ones(MiB, np.uint8))

        def test_native(n):
            ctypes.memset(libc.malloc(MiB), 1, MiB)

        def test_loop(n):
            heads = {"of": {"each": []}}
            for _ in range(20):
                heads["of"]["each"].append(np.ones(MiB, np.uint8)[:1])
    """)
    result = suite.measure()
    assert result.finding("accumulation")["holder"].startswith("local heads['of']['each'][")
    found = {f["cause"]: f for f in result.findings("growth")}
    assert {cause: f["bytes"] for cause, f in found.items()} == {"live": about(MiB), "native": about(MiB)}
    assert found["live"]["holder"].startswith("test_it.STATE['a']['b'][")


@pytest.mark.parametrize("trace", ["auto", "off"], ids=["from blocks", "by census"])
def test_no_code_of_the_users_runs(suite, trace):
    suite.write("""
        IS_ARMED = False

        def trap(*args):
            os._exit(3)

        class Meta(type):
            __eq__, __hash__ = trap, None
            def __getattribute__(cls, name):
                return trap() if IS_ARMED else super().__getattribute__(name)

        class Proxy(metaclass=Meta):
            __class__ = __dict__ = property(trap)
            __getattr__ = __repr__ = __len__ = __bool__ = __sizeof__ = trap
            def __init__(self, value):
                object.__setattr__(self, "value", value)

        class Table(dict, metaclass=Meta):
            items = keys = values = __iter__ = __len__ = __repr__ = trap

        class Array(np.ndarray):
            shape = dtype = nbytes = base = property(trap)

        HIDDEN = [Proxy(Table())]

        @pytest.fixture(scope="module", autouse=True)
        def armed():
            global IS_ARMED
            IS_ARMED = True
            yield
            IS_ARMED = False

        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            HIDDEN[0].value[Proxy(n)] = Proxy(np.ones(4 * MiB, np.uint8).view(Array))
    """)
    finding = suite.measure(f"--hostmem-trace={trace}").finding("growth")
    assert finding["holder"] == "test_it.HIDDEN[0].value[<Proxy>].value"
    assert finding["remedy"].startswith("Stop adding to test_it.HIDDEN[0].value,")
    assert "it holds uint8 (4194304,)" in finding["message"]


@pytest.mark.parametrize("trace", ["auto", "off"], ids=["from blocks", "by census"])
def test_torch_does_not_notice(suite, trace):
    pytest.importorskip("torch")
    suite.write("""
        import torch
        from torch._subclasses import FakeTensorMode
        from torch.utils._python_dispatch import TorchDispatchMode

        CALLS, NET = [], torch.nn.Sequential(torch.nn.Identity())
        NET[0].clones = []
        with FakeTensorMode():
            FAKE = torch.ones(MiB)

        class Dispatch(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                CALLS.append(function)
                return function(*args, **(kwargs or {}))

        class Function(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                CALLS.append(function)
                return function(*args, **(kwargs or {}))

        @pytest.fixture(scope="module", autouse=True)
        def modes():
            with Dispatch(), Function():
                torch.ones(1)
                CALLS.clear()
                yield

        @pytest.mark.parametrize("n", range(5))
        def test_it(n):
            assert CALLS == []
            assert all(torch._C._is_cow_tensor(clone) for clone in NET[0].clones)
            NET[0].clones.append(torch.ones(MiB)._lazy_clone())
            CALLS.clear()
    """)
    result = suite.measure(f"--hostmem-trace={trace}", "-W", "error::UserWarning")
    finding = result.finding("growth")
    assert (result.counts, finding["holder"][:-3]) == ({"passed": 5}, "test_it.NET[0].clones")
    assert finding["stored_at"]["line"] == suite.line_of("clones.append")
    assert "it holds torch.float32 (1048576,)" in finding["message"]


def test_a_librarys_stale_pointer_does_not_speak_for_later_cases(suite):
    suite.write("import ctypes\nLAST = (ctypes.c_void_p * 64)()\n", "site-packages/library.py")
    suite.write("""
        import ctypes, library
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p

        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            address = ctypes.memset(libc.malloc(8 * MiB), 1, 8 * MiB)
            if n == 0:
                library.LAST[0] = address
    """)
    result = suite.measure(env={"PYTHONPATH": str(suite.path / "site-packages")})
    finding = result.finding("growth")
    assert (finding["cause"], finding["total"]) == ("native", about(48 * MiB))


def test_a_long_holder_beside_many_short_containers(suite):
    suite.write("""
        KEPT = [None] * 11_000
        ROWS = [[0.5] * 1000 for _ in range(2500)]

        def test_loop():
            for _ in range(30):
                KEPT.append(np.ones(MiB, np.uint8))
    """)
    assert suite.measure().finding("accumulation")["holder"].startswith("test_it.KEPT[")


@pytest.mark.parametrize("length", [197, 198, 450])
def test_a_very_long_path_keeps_its_far_end(suite, length):
    suite.write(f"""
        class Node:
            __slots__ = ("next", "cache")

        def last():
            node = HEAD
            while hasattr(node, "next"):
                node = node.next
            return node

        HEAD = Node()
        for _ in range({length}):
            last().next = Node()
        last().cache = []

        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            last().cache.append(np.ones(MiB, np.uint8))
    """)
    assert suite.measure().finding("growth")["holder"].endswith(" ... .next.cache[5]")
