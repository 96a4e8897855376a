"""What every wording function returns, and phrases that several use."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..._model.place import NativeFunction, Place

_RUSTS_HASH = re.compile(r"::h[0-9a-f]{16}$")


class Words(NamedTuple):
    lines: list[str]  # the headline, then any evidence
    remedy: str | None = None


def at(place: Place, approximate: bool = False) -> str:
    return "  ".join(filter(None, (str(place), place.code, "(approximate line)" * approximate)))


def native_name(native: NativeFunction) -> str:
    function = native.function and _RUSTS_HASH.sub("", native.function)
    return f"{function} ({native.library})" if function else native.library


def case_name(nodeid: str) -> str:
    return nodeid.rpartition("::")[2]


def all_of(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def some_of(names: Sequence[str], most: int = 1) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
