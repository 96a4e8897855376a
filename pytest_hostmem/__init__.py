"""Host, pinned and GPU memory around every test: who took it, and who still holds it."""

from __future__ import annotations

import importlib
from typing import Any

# pytest rewrites the asserts of a plugin's every module, and so ignores the bytecode that pip compiled. Where it
# cannot keep its own, as in many containers, that would take half a second of every run.
getattr(__spec__.loader, "_must_rewrite", set()).discard(__name__)

from ._nbytes import nbytes  # noqa: E402
from ._regions import region  # noqa: E402

__all__ = ["HostMem", "Snapshot", "compare", "nbytes", "region"]


def __getattr__(name: str) -> Any:
    # pytest imports this package in every run, so the rest waits until it is asked for.
    if name == "compare":
        return importlib.import_module(f"{__name__}.compare")
    if name in ("HostMem", "Snapshot"):
        return getattr(importlib.import_module(f"{__name__}._fixture"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
