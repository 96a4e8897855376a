"""Budgets on GPU and pinned memory cover the descendants. One real run, on the stand-ins of devices/fake_card/."""

import shutil
import subprocess
from pathlib import Path

import pytest
from harness import ROOT, MiB, Suite, import_extension, with_startup_file

import_extension()
FAKE_CARD = ROOT / "tests/devices/fake_card"
RUNTIME = Path(__file__).with_name("runtime.c")

SUITE = """
    import concurrent.futures, ctypes, mmap, multiprocessing, signal
    from ctypes import c_uint64, c_size_t, c_int64

    def call(library, name, argument):
        function = getattr(ctypes.CDLL(library), name)
        function.restype = c_uint64
        return function(c_uint64(argument))

    def report(address, size, reserved):
        ctypes.CDLL("libc10_cuda.so").moved(c_uint64(address), c_int64(size), c_size_t(0), c_size_t(reserved))

    def tensor(size):
        address = call("libcudart.so", "allocate", size)
        report(address, size, size)
        return address

    def ranks(target, method="spawn"):
        context = multiprocessing.get_context(method)
        together = context.Barrier(2)
        processes = [context.Process(target=rank, args=(target, together)) for _ in range(2)]
        for step in ("start", "join"):
            for process in processes:
                getattr(process, step)()

    def rank(target, together):
        target()
        together.wait()

    def with_tensors():
        tensor(512 * MiB)  # the tensor

    def with_a_library():
        call("liblinked.so", "allocate", 256 * MiB)

    def with_first_uses():
        call("libcublas.so", "allocate", 64 * MiB)
        ctypes.CDLL("libcudart.so").multiply(ctypes.CFUNCTYPE(None)(lambda: tensor(32 * MiB)))
        call("libcudart.so", "release", call("libcudart.so", "allocate", 8 * MiB))
        tensor(8 * MiB)

    def pins():
        call("libcudart.so", "pin", 64 * MiB)  # pinned here

    def with_jax():
        ctypes.CDLL("xla_cuda_plugin.so").GetPjrtApi
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        call("xla_cuda_plugin.so", "take", 20 * MiB)

    def killed():
        call("libcudart.so", "allocate", 200 * MiB)
        os.kill(os.getpid(), signal.SIGKILL)

    def unseen():
        with open("nvidia-uvm", "w+b") as device:
            device.truncate(4096)
            with mmap.mmap(device.fileno(), 0):
                data = b"x" * (8 * MiB)
                time.sleep(1)

    @pytest.mark.hostmem(gpu="100 MiB")
    @pytest.mark.parametrize("method", ["spawn", "fork"])
    def test_tensors(method): ranks(with_tensors, method)

    @pytest.mark.hostmem(gpu="100 MiB")
    def test_linked(): ranks(with_a_library, "fork")

    @pytest.mark.hostmem(gpu="20 MiB", pinned=0, gpu_retained=0)
    def test_first_uses(): ranks(with_first_uses)

    @pytest.mark.hostmem(pinned="100 MiB")
    def test_pinned(): ranks(pins, "fork")

    @pytest.mark.hostmem(gpu="100 MiB")
    def test_jax(): ranks(with_jax, "fork")

    @pytest.mark.hostmem(gpu="100 MiB", gpu_retained=0)
    def test_unseen():
        (process := multiprocessing.get_context("fork").Process(target=unseen)).start()
        process.join()

    @pytest.mark.hostmem(gpu="300 MiB")
    def test_killed_in_turns():
        for _ in range(2):
            (process := multiprocessing.get_context("fork").Process(target=killed)).start()
            process.join()

    @pytest.fixture(scope="module")
    def worker():
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(with_tensors).result()
            pool.submit(pins).result()
            yield lambda job: pool.submit(job).result()

    def clean_job():
        report(tensor(48 * MiB), -48 * MiB, 48 * MiB)

    @pytest.mark.hostmem(gpu="50 MiB", gpu_retained=0, pinned="64 MiB")
    def test_clean_job(worker): worker(clean_job)

    @pytest.mark.hostmem(gpu=0, gpu_retained=0)
    def test_idle(worker): pass

    @pytest.mark.hostmem(gpu_retained="1 MiB")
    @pytest.mark.parametrize("job", [with_tensors, with_a_library])
    def test_keeps(worker, job): worker(job)
"""


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("suite"))

    def build(source, name, *options):
        command = ["cc", "-shared", "-fPIC", source, "-o", name, "-L.", *options]
        subprocess.run(command, cwd=suite.path, check=True)

    build(FAKE_CARD / "driver.c", "libcuda.so.1", "-Wl,-Bsymbolic")
    build(FAKE_CARD / "c10.c", "libc10.so")
    build(FAKE_CARD / "c10.c", "libc10_cuda.so", "-DALLOCATOR", "-lc10")
    build(RUNTIME, "liblinked.so", "-DLINKED", "-l:libcuda.so.1")
    build(RUNTIME, "libcudart.so", "-ldl")
    build(
        FAKE_CARD / "pools.cpp", "xla_cuda_plugin.so", "-DXLA", "-Wl,-z,relro", "-l:libcuda.so.1", "-lstdc++"
    )
    shutil.copy(suite.path / "libcudart.so", suite.path / "libcublas.so")
    (suite.path / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    has_a_driver = "from pytest_hostmem._devices import early\nearly._SIGNS_OF_A_DRIVER = (__file__,)\n"
    suite.write(has_a_driver, "conftest.py")
    suite.write(SUITE)
    result = suite.measure(env=with_startup_file(suite.path) | {"LD_LIBRARY_PATH": str(suite.path)})
    result.line_of = suite.line_of
    return result


def finding_of(result, name):
    return result.finding("budget", subject=f"test_it.py::test_{name}")


def lines(sites):
    return {place["line"] for site in sites for place in (site, *site["callers"])}


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_the_ranks_tensors_add_up(result, method):
    test = result.test(f"test_tensors[{method}]")
    assert finding_of(result, f"tensors[{method}]")["bytes"] == 1024 * MiB
    assert result.line_of("# the tensor") in lines(test["gpu_sites"])
    assert [child["gpu_peak"] for child in test["child_processes"]] == [512 * MiB] * 2


def test_a_library_that_is_linked_to_the_driver(result):
    assert finding_of(result, "linked")["bytes"] == 512 * MiB


def test_pinned_memory(result):
    assert finding_of(result, "pinned")["bytes"] == 128 * MiB
    assert result.line_of("# pinned here") in lines(result.test("test_pinned")["pinned_sites"])


@pytest.mark.parametrize(
    ("name", "peak"),
    [("first_uses", 16), ("killed_in_turns", 200), ("clean_job", 48), ("idle", 0), ("jax", 40)],
)
def test_budgets_that_hold(result, name, peak):
    test = result.test(f"test_{name}")
    assert (test["outcome"], test["gpu_peak"]) == ("passed", peak * MiB), result.out


def test_what_cannot_be_seen_is_not_measured(result):
    assert result.test("test_unseen")["outcome"] == "failed"
    assert "not followed" in finding_of(result, "unseen")["message"]


@pytest.mark.parametrize(("job", "size"), [("with_tensors", 512), ("with_a_library", 256)])
def test_what_a_lasting_worker_keeps(result, job, size):
    finding = finding_of(result, f"keeps[{job}]")
    assert (finding["bytes"], finding["site"]["file"]) == (size * MiB, "test_it.py")
    assert "in child processes that outlive the test" in finding["message"]
