"""How large and how deep a saved run or a journal may be. Each limit is far above any real run's."""

from __future__ import annotations

import json
from typing import Any

from .._host import cgroup
from .._model.sizes import GiB, MiB, format_size

LARGEST_FILE = GiB  # a test takes 1 to 10 KiB
LONGEST_ENTRY = 64 * MiB  # one line of a journal, which is at most one test
DEEPEST = 64  # records nest less than 10 deep
LARGEST_NUMBER = 1e100  # any budget that a person writes fits, and its square is still a float

# What reading costs at the least: the bytes, their text and its strings, and an object for each value.
_BYTES_PER_BYTE = 3
_BYTES_PER_VALUE = 64
_ALWAYS_AFFORDABLE = 16 * MiB  # less than Python itself takes

_TOO_DEEP = f"it is nested more than {DEEPEST} deep"


class OverLimit(Exception):
    """The message is the cause, without the file's name."""


def check_size(size: int) -> None:
    if size > LARGEST_FILE:
        raise OverLimit(f"it is larger than {format_size(LARGEST_FILE)}, the most that is read")


def memory_to_parse(data: bytes) -> int:
    return _BYTES_PER_BYTE * len(data) + _BYTES_PER_VALUE * sum(map(data.count, (b",", b"[", b"{")))


def check_memory(needed: int) -> None:
    """Refuses a file that would not fit. Under a cgroup's limit there is no MemoryError to catch: the kernel kills."""
    if needed > _ALWAYS_AFFORDABLE and needed > (ceiling := cgroup.memory_ceiling()):
        raise OverLimit(f"it is too large to read in the {format_size(ceiling)} of memory here")


def parse_json(text: str) -> Any:
    """Raises OverLimit, or JSONDecodeError."""
    try:
        data = _DECODER.decode(text)
    except RecursionError:
        raise OverLimit(_TOO_DEEP) from None
    level = [data]
    for _ in range(DEEPEST + 1):
        containers = [value for value in level if type(value) is dict or type(value) is list]
        if not containers:
            return data
        level = [item for each in containers for item in (each.values() if type(each) is dict else each)]
    raise OverLimit(_TOO_DEEP)


def _real(text: str) -> float:
    """JSON has one kind of number, and other tools write an integer as 1e+10 or 1024.0."""
    value = float(text)
    if abs(value) > LARGEST_NUMBER:
        shown = text if len(text) <= 24 else f"{text[:12]}... ({len(text):,} digits)"
        raise OverLimit(f"the number {shown} is out of range: the largest is {LARGEST_NUMBER:g}")
    return int(value) if value.is_integer() else value


def _integer(text: str) -> float:
    return int(text) if len(text) <= 20 else _real(text)  # 64 bits have 20 digits


_DECODER = json.JSONDecoder(parse_float=_real, parse_int=_integer, parse_constant=lambda _: None)
