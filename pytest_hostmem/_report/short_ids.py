"""Test ids without what their siblings share, so that a narrow label still tells them apart."""

from __future__ import annotations

import re
from collections.abc import Sequence

# pytest joins parameters with "-", which is also a minus sign. A repr lists its fields as name=value.
_SEPARATOR = re.compile(r"(?<=[^-=(\[,\s])(?<!\de)-|[(,]\s*(?=\w+=)")
# DRAM explains itself, as in buffer_type=BufferType.DRAM, and 2048 does not.
_NAME_OF_A_WORD = re.compile(r"\b\w+=(?!True|False|None)(?=[A-Za-z])|\b[A-Z]\w*\.(?=[A-Za-z])")


def short_ids(nodeids: Sequence[str]) -> list[str]:
    """One label for each id, in the same order. Different ids get different labels."""
    distinct = list(dict.fromkeys(nodeids))
    names = _without_shared_path(distinct)
    labels = _without_shared_parameters(names) if len(names) > 1 else names
    usable = next((each for each in (labels, names) if len(set(each) - {""}) == len(each)), distinct)
    by_id = dict(zip(distinct, usable, strict=True))
    return [by_id[nodeid] for nodeid in nodeids]


def terse(labels: Sequence[str]) -> list[str]:
    """The labels without `name=` before words, unless those names are what tells two labels apart."""
    shorter = [_NAME_OF_A_WORD.sub("", label) for label in labels]
    return shorter if len(set(shorter)) == len(set(labels)) else list(labels)


def _without_shared_path(nodeids: list[str]) -> list[str]:
    """The parameters alone within one sweep, and the names alone within one file."""
    if len({nodeid.partition("::")[0] for nodeid in nodeids}) > 1:
        return nodeids
    names = [nodeid.partition("::")[2] or nodeid for nodeid in nodeids]
    if len({name.partition("[")[0] for name in names}) > 1:
        return names
    return [name.partition("[")[2].removesuffix("]") or name for name in names]


def _without_shared_parameters(names: list[str]) -> list[str]:
    rows = [_SEPARATOR.split(name) for name in names]
    # Counted from both ends, since a value with a "-" in it shifts those that follow.
    places = range(-min(map(len, rows)), min(map(len, rows)))
    shared = {place for place in places if len({row[place] for row in rows}) == 1}
    return [
        "-".join(_balanced(piece) for at, piece in enumerate(row) if not {at, at - len(row)} & shared)
        for row in rows
    ]


def _balanced(piece: str) -> str:
    """Drops the closing parenthesis that the last field of a repr comes with."""
    return piece.removesuffix(")") if piece.count(")") > piece.count("(") else piece
