"""What stands in a record for text that is private: `<str>`, or `<str #2>` where texts must be told apart."""

from __future__ import annotations

import re
from typing import Any

_PLACEHOLDER = re.compile(r"<(str|bytes)(?: #\d+)?>")
_KEY = re.compile(r"<key \d+>")
# A long key was saved cut short, so a placeholder among a key's parts stands for the whole key.
_HIDDEN_PART = re.compile(r"(?<=\[)[^\[\]]*<(?:str|bytes)>[^\[\]]*(?=\])|<(?:str|bytes)>")
_KEY_WITH_TEXT = re.compile(r"""\[[^\[\]]*(['"]|<str|<bytes).*\]""")


def placeholder(kind: str = "str", number: int | None = None) -> str:
    return f"<{kind}>" if number is None else f"<{kind} #{number}>"


def key_placeholder(index: int) -> str:
    """Stands for a private key of a dict among the parameters. Its position is the same in every run."""
    return f"<key {index}>"


def has_placeholder(value: Any) -> bool:
    """Whether a text, or any part of a parameter's plain value, has a placeholder."""
    if isinstance(value, str):
        return "<" in value and (_PLACEHOLDER.search(value) or _KEY.fullmatch(value)) is not None
    items = (*value, *value.values()) if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(map(has_placeholder, items))


def unnumbered(value: Any) -> Any:
    """Drops the placeholders' numbers. A run numbers texts as it meets them, so another run's numbers differ."""
    if isinstance(value, str):
        return _PLACEHOLDER.sub(r"<\1>", value)
    if isinstance(value, dict):
        return {key: unnumbered(item) for key, item in value.items()}
    return list(map(unnumbered, value)) if isinstance(value, list) else value


def without_text(path: str) -> str:
    """Empties every key in the path that is text, whether it is shown or hidden."""
    return _KEY_WITH_TEXT.sub("[]", path)


def may_be_the_same(first: str, second: str) -> bool:
    """Whether two names can be of one thing, where one of them hides text that the other shows."""
    first, second = unnumbered(first), unnumbered(second)
    return first == second or _covers(first, second) or _covers(second, first)


def _covers(hidden: str, other: str) -> bool:
    parts = _HIDDEN_PART.split(hidden)
    return len(parts) > 1 and re.fullmatch(".+".join(map(re.escape, parts)), other, re.DOTALL) is not None
