"""The names of Rust's functions in its v0 mangling, which the C++ demangler does not know."""

from __future__ import annotations

import re
import string

_DIGITS = string.digits + string.ascii_lowercase + string.ascii_uppercase
_NUMBER = r"[0-9a-zA-Z]*_"


def rust_name(symbol: str) -> str:
    """The function's path without generic arguments, or the symbol itself if that cannot be read."""
    try:
        return "::".join(filter(None, _Reader(symbol.removeprefix("_R")).path(is_last=True))) or symbol
    except (ValueError, RecursionError):
        return symbol


class _Reader:
    def __init__(self, text: str, at: int = 0) -> None:
        self._text, self._at = text, at

    def _take(self, pattern: str) -> str:
        if not (match := re.compile(pattern).match(self._text, self._at)):
            raise ValueError(pattern)
        self._at = match.end()
        return match[0]

    def _name(self) -> str:
        self._take(f"(s{_NUMBER})?")
        length = int(self._take(r"0|[1-9]\d*"))
        self._take("_?")
        return self._take(f".{{{length}}}")

    def path(self, *, is_last: bool = False) -> list[str]:
        """Reads a path or a type. With `is_last`, nothing after it is wanted, so its arguments stay unread."""
        tag = self._take("[CNMXYIBRQPOSTDFAKLa-z]")
        if tag == "C":
            return [self._name()]
        if tag == "N":
            self._take(".")
            return [*self.path(), self._name()]
        if tag in "MXY":
            return self._implementation(tag)
        if tag == "B":
            return _Reader(self._text, self._position()).path(is_last=True)
        if tag == "I":
            generic = self.path()
            if not is_last:
                self._skip_list()
            return generic
        if tag in "RQPOS":  # a reference, a pointer or a slice
            self._take(f"(L{_NUMBER})?")
            return self.path()
        self._skip(tag)
        return []

    def _skip(self, tag: str) -> None:
        """Passes what has no name worth showing: built-in and compound types, constants and lifetimes."""
        if tag in "TDF":  # a tuple, `dyn`, or a function's type
            self._take(f"(G{_NUMBER})?U?(KC)?")
            self._skip_list()
        if tag in "ADF":  # an array's element, a lifetime, or a result
            self.path()
        self._take(f"p|B{_NUMBER}|.n?{_NUMBER}" if tag in "AK" else _NUMBER if tag == "L" else "")

    def _skip_list(self) -> None:
        while not self._take("E?"):
            if self._take(r"(p(?=\d))?"):  # a named argument of a trait
                self._name()
            self.path()

    def _implementation(self, tag: str) -> list[str]:
        """The type that a method belongs to. A built-in type has no path, so its module or its trait stands in."""
        self._take("" if tag == "Y" else f"(s{_NUMBER})?")
        module = [] if tag == "Y" else self.path()
        own = self.path()
        trait = [] if tag == "M" else self.path()
        return own or trait or module

    def _position(self) -> int:
        position, digits = 0, self._take(_NUMBER)[:-1]
        for digit in digits:
            position = position * len(_DIGITS) + _DIGITS.index(digit)
        return position + bool(digits)
