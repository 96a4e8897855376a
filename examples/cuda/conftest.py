import ctypes
import shutil
import subprocess
from ctypes import c_bool, c_size_t, c_uint64
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs torch with an NVIDIA GPU")
    return torch


@pytest.fixture(scope="session")
def runtime(torch, tmp_path_factory):
    """runtime.cu, compiled and loaded."""
    if shutil.which("nvcc") is None:
        pytest.skip("needs nvcc to compile runtime.cu")
    source, built = Path(__file__).with_name("runtime.cu"), tmp_path_factory.mktemp("cuda") / "runtime.so"
    flags = ["-std=c++17", "-O2", "-arch=native", "-shared", "-Xcompiler=-fPIC", "-lcuda"]
    subprocess.run(["nvcc", source, "-o", built, *flags], check=True)
    library = ctypes.CDLL(str(built))
    library.optimizer_step.argtypes = (c_uint64, c_uint64, c_size_t, c_bool)
    library.buffer_allocate.argtypes, library.buffer_allocate.restype = (c_size_t,), c_uint64
    library.buffer_free.argtypes = library.comm_send.argtypes = (c_uint64, c_size_t)
    library.comm_deregister.argtypes = (c_uint64,)
    return library
