"""What stands in a record for text that is private: `<str>`, or `<str #2>` where texts must be told apart."""

from __future__ import annotations

import re

_PLACEHOLDER = re.compile(r"<(str|bytes)(?: #\d+)?>")
# A long key was saved cut short, so a placeholder among a key's parts stands for the whole key.
_HIDDEN_PART = re.compile(r"(?<=\[)[^\[\]]*<(?:str|bytes)>[^\[\]]*(?=\])|<(?:str|bytes)>")


def placeholder(kind: str = "str", number: int | None = None) -> str:
    return f"<{kind}>" if number is None else f"<{kind} #{number}>"


def has_placeholder(text: str) -> bool:
    return _PLACEHOLDER.search(text) is not None


def unnumbered(text: str) -> str:
    """Each process numbers the texts as it meets them, so the numbers mean nothing to another run."""
    return _PLACEHOLDER.sub(r"<\1>", text)


def may_be_the_same(first: str, second: str) -> bool:
    """Whether two names can be of one thing, where one of them hides text that the other shows."""
    first, second = unnumbered(first), unnumbered(second)
    return first == second or _covers(first, second) or _covers(second, first)


def _covers(hidden: str, other: str) -> bool:
    parts = _HIDDEN_PART.split(hidden)
    return len(parts) > 1 and re.fullmatch(".+".join(map(re.escape, parts)), other, re.DOTALL) is not None
