"""The memory cgroup of this process, in version 1 or 2: its limit and its OOM kills."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")

# Above memory.high nothing is killed, but the kernel throttles the group until it all but stops.
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def memory_ceiling() -> int:
    """The tightest limit of the cgroup and its ancestors, else the machine's memory."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for group in _groups():
        limits += [int(text) for name in _LIMIT_FILES if (text := _read(group / name)).isdecimal()]
        # In version 1 this also covers the ancestors that a container cannot see.
        if inherited := _statistic(group / "memory.stat", "hierarchical_memory_limit"):
            limits.append(inherited)
    return min(limits)


def oom_counter() -> str | None:
    """The file that counts the OOM kills in this process's cgroup."""
    files = (group / name for group in _groups() for name in ("memory.events", "memory.oom_control"))
    return next((str(file) for file in files if oom_kills(str(file)) is not None), None)


def oom_kills(counter: str) -> int | None:
    return _statistic(Path(counter), "oom_kill")


def _groups() -> Iterator[Path]:
    """This process's group, then its ancestors."""
    for controllers, name in re.findall(r"^\d+:([^:]*):(.*)", _read(_MEMBERSHIP), re.MULTILINE):
        if controllers == "" or "memory" in controllers.split(","):
            mount = _MOUNT / "memory" if controllers else _MOUNT
            group = mount / name.lstrip("/")
            yield from (folder for folder in (group, *group.parents) if folder.is_relative_to(mount))


def _statistic(path: Path, name: str) -> int | None:
    match = re.search(rf"^{name} (\d+)", _read(path), re.MULTILINE)
    return int(match[1]) if match else None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip() if path.is_file() else ""
    except (OSError, ValueError):
        return ""
