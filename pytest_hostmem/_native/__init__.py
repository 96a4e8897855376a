"""The C extension, or `None` where it could not be built."""

from __future__ import annotations

__all__ = ["MISSING", "core"]

MISSING = (
    "pytest-hostmem was installed without its C extension, "
    "which needs Linux with glibc on x86-64 or aarch64, a C compiler and Python's headers"
)

try:
    from . import _core as core
except ImportError:
    core = None  # type: ignore[assignment]
