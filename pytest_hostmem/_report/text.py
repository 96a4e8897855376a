"""Users' text, made safe for a terminal."""

from __future__ import annotations


def printable(text: str) -> str:
    """Escapes what could move the cursor, change colours or reorder the line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shortened(text: str, width: int) -> str:
    """Cuts the middle out of the text, since a test's file and its parameters are at the ends."""
    if len(text) <= width:
        return text
    head = (width - 3) // 2
    return f"{text[:head]}...{text[len(text) - (width - 3 - head) :]}"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
