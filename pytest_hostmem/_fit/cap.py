"""An amount of this machine's memory, as people write it."""

from __future__ import annotations

import re

from .._host import cgroup
from .._model.sizes import parse_size


def parse_memory(text: str, whole: int | None = None) -> int:
    """A size, or a percentage of `whole`, else of the machine or its cgroup. Raises ValueError with the reason."""
    text = text.strip()
    if not text.endswith("%"):
        return parse_size(text)
    if not re.fullmatch(r"\d+(\.\d+)?\s*%", text) or not 0 < float(text[:-1]) <= 100:
        raise ValueError(f"{text!r} is not a percentage above 0 and up to 100")
    return round((whole or cgroup.memory_ceiling()) * float(text[:-1]) / 100)
