"""Whether the process that writes a journal is still running, also on another node of a shared folder."""

from __future__ import annotations

import enum
import math
import platform
import time
from pathlib import Path

from .._host import locks
from .entries import Opening

# An empty file beside a journal, until its process ends in order or its death is mentioned.
RUNNING = ".running"
_LONGEST_TEST = 24 * 3600  # a journal that has been silent for longer is dead, wherever it was written
_CLOCK_SLACK = 2  # a process's start is known only to the second


class Life(enum.Enum):
    RUNNING = enum.auto()
    ENDED = enum.auto()
    UNKNOWN = enum.auto()


def life_of(file: Path, opening: Opening | None) -> Life:
    if opening and is_local(opening):
        return Life.RUNNING if _process_exists(opening) else Life.ENDED
    if not file.with_suffix(RUNNING).exists():
        return Life.ENDED
    held = locks.is_held(file) if opening and opening.locked else None
    if held is not None:
        return Life.RUNNING if held else Life.ENDED
    return Life.ENDED if silent_for(file) > _LONGEST_TEST else Life.UNKNOWN


def is_local(opening: Opening) -> bool:
    return opening.host == platform.node()


def silent_for(file: Path) -> float:
    """Seconds since the last entry."""
    try:
        return time.time() - file.stat().st_mtime
    except OSError:
        return math.inf


def _process_exists(opening: Opening) -> bool:
    import psutil

    try:
        process = psutil.Process(opening.pid)
        # A process that began after the run did only has the same number.
        is_the_same = process.create_time() <= opening.run.started + _CLOCK_SLACK
        return is_the_same and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError, OverflowError):  # the last two: no process can have that number
        return False
