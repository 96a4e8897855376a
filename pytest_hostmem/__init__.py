"""Host, pinned and GPU memory around every test: who took it, and who still holds it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

__all__ = ["HostMem", "Snapshot", "assert_no_leak", "compare", "nbytes", "region", "steps"]

# pytest rewrites the asserts of a plugin's every module, and so ignores the bytecode that pip compiled. Where it
# cannot keep its own, as in many containers, that would take half a second of every run.
getattr(__spec__.loader, "_must_rewrite", set()).discard(__name__)

if TYPE_CHECKING:
    from . import compare
    from ._fixture import HostMem, Snapshot
    from ._nbytes import nbytes
    from ._no_leak import assert_no_leak
    from ._regions import region
    from ._steps import steps

_HOMES = {
    "HostMem": "_fixture",
    "Snapshot": "_fixture",
    "nbytes": "_nbytes",
    "region": "_regions",
    "steps": "_steps",
    "assert_no_leak": "_no_leak",
}


def __getattr__(name: str) -> object:
    # pytest imports this package in every run, so each name waits until it is asked for.
    if name == "compare":
        return importlib.import_module(f"{__name__}.compare")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
