"""The file system that a path lies on. psutil could tell too, but importing it would add 15 ms to every run."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from . import system

_ESCAPED = re.compile(rb"\\([0-7]{3})")


class Mount(NamedTuple):
    point: str  # it ends with a slash
    kind: str
    options: tuple[str, ...]


def mount_of(path: str) -> Mount | None:
    """The path's mount, or `None` if the system does not say."""
    try:
        lines = system.read_bytes("/proc/self/mounts").splitlines()
    except OSError:
        return None
    folder = os.path.join(os.path.realpath(path), "")
    above = [mount for mount in map(_mount_from, lines) if folder.startswith(mount.point)]
    return max(reversed(above), key=lambda mount: len(mount.point), default=None)  # the last hides the others


def _mount_from(line: bytes) -> Mount:
    fields = (_ESCAPED.sub(lambda code: bytes([int(code[1], 8)]), field) for field in line.split(b" ")[1:4])
    point, kind, options = map(os.fsdecode, fields)
    return Mount(os.path.join(point, ""), kind, tuple(options.split(",")))
