"""The optional C extension that traces the CUDA driver. Everything else is in pyproject.toml."""

import sys

from setuptools import Extension, setup

FOLDER = "pytest_hostmem/_probes/cuda"

event_buffer = Extension(
    "pytest_hostmem._probes.cuda._event_buffer",
    sources=[f"{FOLDER}/event_buffer.c", f"{FOLDER}/driver_calls.c"],
    depends=[f"{FOLDER}/events.h"],
    extra_compile_args=["-std=gnu11", "-fvisibility=hidden"],
    optional=True,  # without a compiler the package still installs
)

setup(ext_modules=[event_buffer] if sys.platform == "linux" and sys.maxsize > 2**32 else [])
