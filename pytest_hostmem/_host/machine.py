"""The machine and the libraries that a run was made with."""

from __future__ import annotations

import os
import platform
import sys

_LIBRARIES = ("pytest", "numpy", "scipy", "torch", "jax", "cupy", "onnxruntime", "ttnn")


def describe_machine() -> dict[str, str]:
    return {
        "platform": f"{platform.system()} {platform.machine()}",
        "kernel": platform.release(),
        "python": platform.python_version(),
        "cpus": str(os.cpu_count()),
    }


def imported_libraries() -> dict[str, str]:
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {name: str(version) for name, version in versions.items() if version is not None}
