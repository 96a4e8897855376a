"""The optional C extension. Everything else is in pyproject.toml."""

import platform
import sys
from glob import glob

from setuptools import Extension, setup

core = Extension(
    "pytest_hostmem._native._core",
    sources=sorted(glob("pytest_hostmem/_native/**/*.c", recursive=True)),
    depends=sorted(glob("pytest_hostmem/_native/**/*.h", recursive=True)),
    define_macros=[("_GNU_SOURCE", "1")],
    # The hooks reach the real functions through our own linkage table, which must be bound from the start.
    extra_compile_args=[
        "-std=gnu11",
        "-fvisibility=hidden",
        "-fplt",
        "-fno-lto",
        "-fasynchronous-unwind-tables",
    ],
    extra_link_args=["-Wl,-z,now", "-Wl,-z,nodelete"],
    libraries=["dl", "pthread"],
    optional=True,  # without a compiler the package still installs
)
is_supported = sys.platform == "linux" and sys.maxsize > 2**32 and platform.machine() in ("x86_64", "aarch64")

setup(ext_modules=[core] if is_supported else [])
