import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    """runtime.cpp, compiled and loaded."""
    if shutil.which("c++") is None:
        pytest.skip("needs a C++ compiler for runtime.cpp")
    source, built = Path(__file__).with_name("runtime.cpp"), tmp_path_factory.mktemp("cpp") / "libruntime.so"
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", built], check=True)
    library = ctypes.CDLL(str(built))
    library.scale.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_float)
    return library
