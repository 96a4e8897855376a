"""Host, pinned and GPU memory around every test: who took it, and who still holds it."""

from __future__ import annotations

import importlib
from typing import Any

from ._nbytes import nbytes
from ._regions import region

__all__ = ["HostMem", "Snapshot", "compare", "nbytes", "region"]


def __getattr__(name: str) -> Any:
    # pytest imports this package in every run, so the rest waits until it is asked for.
    if name == "compare":
        return importlib.import_module(f"{__name__}.compare")
    if name in ("HostMem", "Snapshot"):
        return getattr(importlib.import_module(f"{__name__}._fixture"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
