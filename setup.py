"""The optional C extensions. Everything else is in pyproject.toml."""

import sys

from setuptools import Extension, setup

PROBES = "pytest_hostmem/_host"
OPTIONS = {
    "extra_compile_args": ["-std=gnu11", "-fvisibility=hidden"],
    "optional": True,  # without a compiler the package still installs
}

lookout = Extension(
    "pytest_hostmem._host._lookout",
    sources=[f"{PROBES}/lookout.c", f"{PROBES}/gil.c"],
    depends=[f"{PROBES}/gil.h"],
    **OPTIONS,
)
event_buffer = Extension(
    "pytest_hostmem._devices.cuda._event_buffer",
    sources=["pytest_hostmem/_devices/cuda/event_buffer.c", "pytest_hostmem/_devices/cuda/driver_calls.c"],
    depends=["pytest_hostmem/_devices/cuda/events.h"],
    **OPTIONS,
)

setup(ext_modules=[lookout, event_buffer] if sys.platform == "linux" and sys.maxsize > 2**32 else [])
