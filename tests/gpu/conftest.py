import shutil
import subprocess
from pathlib import Path

import pytest

LOADER = """
import ctypes
from ctypes import c_size_t, c_void_p

def load(kind):
    lib = kind({path!r})
    for name in ("device_alloc", "pinned_alloc"):
        getattr(lib, name).argtypes, getattr(lib, name).restype = (c_size_t,), c_void_p
    lib.device_free.argtypes = lib.pinned_free.argtypes = lib.host_unregister.argtypes = (c_void_p,)
    lib.host_register.argtypes = (c_void_p, c_size_t)
    lib.copy.argtypes = lib.copy_on_worker.argtypes = lib.copy_cube.argtypes = (c_void_p, c_void_p, c_size_t)
    lib.copy_rows.argtypes = (c_void_p, c_void_p, c_size_t, c_size_t)
    lib.async_alloc_and_free.argtypes = lib.export_and_free.argtypes = (c_size_t,)
    return lib

lib, holding_the_gil = load(ctypes.CDLL), load(ctypes.PyDLL)
"""


@pytest.fixture(scope="session")
def plain_library(tmp_path_factory):
    """The source of a module that loads plain.cu."""
    if shutil.which("nvcc") is None:
        pytest.skip("needs nvcc")
    built = tmp_path_factory.mktemp("library") / "plain.so"
    source = Path(__file__).with_name("plain.cu")
    subprocess.run(["nvcc", source, "-o", built, "-shared", "-Xcompiler=-fPIC", "-lcuda"], check=True)
    return LOADER.format(path=str(built))
