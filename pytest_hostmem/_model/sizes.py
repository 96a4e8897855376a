"""Sizes as people write and read them."""

from __future__ import annotations

import functools
import math
import numbers
import re

KiB = 1024
MiB = 1024 * KiB
GiB = 1024 * MiB

_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgtp", start=1):
    _UNITS |= {_letter: 1024**_power, f"{_letter}i": 1024**_power, f"{_letter}ib": 1024**_power}
    _UNITS[f"{_letter}b"] = 1000**_power
_SIZE = r"\+?((?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(?:e[+-]?\d+)?)([a-z]*)"


def parse_size(value: object) -> int:
    """Bytes from a number or a string such as "1.5 GiB". Raises ValueError with the reason."""
    if isinstance(value, str):
        amount = _parse_text(value)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = float(value)
    else:
        raise ValueError(
            f"a size is a number of bytes or a string like '512 MiB', not {type(value).__name__}"
        )
    if not math.isfinite(amount) or amount < 0:
        raise ValueError(f"{value!r} is not a size: it must be finite and not negative")
    return round(amount)


@functools.lru_cache(maxsize=64)  # a marker is read for each case
def _parse_text(text: str) -> float:
    compact = "".join(text.split()).lower()
    if re.search(r"\d,\d", compact):
        raise ValueError(
            f"{text!r} is ambiguous: a comma can mark decimals or thousands. "
            "Write a point for decimals (1.5 GiB) and _ or nothing for thousands (1_500 MiB)"
        )
    match = re.fullmatch(_SIZE, compact.removeprefix("-"))
    if match is None:
        raise ValueError(f"{text!r} is not a size: write a number and a unit, like '512 MiB'")
    number, unit = match.groups()
    if unit not in _UNITS:
        known = ["B", "KiB", "MiB", "GiB", "TiB", "kB", "MB", "GB", "TB"]
        raise ValueError(f"{text!r} has the unknown unit {unit!r}.{suggest(unit, known, 'Units')}")
    sign = -1 if compact.startswith("-") else 1
    return sign * float(number.replace("_", "")) * _UNITS[unit]


def suggest(word: str, choices: list[str], label: str) -> str:
    """The tail of an error message: the nearest valid spelling, and all of them."""
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    hint = f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
    return f"{hint} {label}: {', '.join(choices) or 'none'}."


def format_size(size: float) -> str:
    """About three significant digits: 801 MiB, 1.5 GiB, 12 KiB."""
    for unit, scale in (("TiB", 1024 * GiB), ("GiB", GiB), ("MiB", MiB), ("KiB", KiB)):
        if abs(size) >= scale:
            amount = size / scale
            digits = 0 if abs(amount) >= 10 and scale < GiB else 2 if abs(amount) < 10 and scale >= GiB else 1
            return f"{round(amount, digits):g} {unit}"
    return f"{size:.0f} B"
