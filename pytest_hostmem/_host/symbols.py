"""The libraries and functions at native addresses. A library's symbols are read only when a name is wanted."""

from __future__ import annotations

import array
import collections
import ctypes
import functools
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._native import core
from .libraries import NativeLibrary
from .rust_names import rust_name


class Library(NamedTuple):
    path: str
    base: int = 0

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


class Symbols:
    def __init__(self) -> None:
        self._ranges: list[tuple[int, int, Library]] = []
        self._names: dict[int, str | None] = {}

    def library(self, address: int) -> Library | None:
        for start, end, library in self._ranges:
            if start <= address < end:
                return library
        found = core.library_at(address)
        if found is None:
            return None
        start, end, base, path = found
        self._ranges.append((start, end, Library(os.fsdecode(path) or sys.executable, base)))
        return self._ranges[-1][2]

    def end_samples_at(self, native: Sequence[int]) -> None:
        """From now on a small block's stack ends at the last frame's library. The others are allocators."""
        *allocators, last = map(self.library, native)
        for start, end, library in self._ranges:
            if library is last or library in allocators:
                core.note_role(start, end, library is last)

    def load(self, addresses: Iterable[int]) -> None:
        """Looks up many addresses at once, since one pass over a library's table takes as long for many as for one."""
        wanted: dict[Library, list[int]] = collections.defaultdict(list)
        for address in sorted({address for address in addresses if address not in self._names}):
            self._names[address] = None
            if library := self.library(address):
                wanted[library].append(address)
        for library, own in wanted.items():
            offsets = array.array("Q", (address - library.base for address in own)).tobytes()
            names = core.name_functions(os.fsencode(library.path), offsets).split(b"\0")
            self._names |= {
                address: _readable(name) for address, name in zip(own, names, strict=False) if name
            }

    def function(self, address: int) -> str | None:
        if address not in self._names:
            self.load([address])
        return self._names[address]


def _readable(symbol: bytes) -> str:
    symbol = symbol.partition(b".")[0] or symbol  # the compiler's clones: f.isra.0, f.cold
    text = _demangled(symbol) if symbol.startswith(b"_Z") else symbol.decode(errors="replace")
    return rust_name(text) if text.startswith("_R") else plain_name(text)


@functools.cache
def _demangler() -> tuple[Any, Any]:
    """The C++ demangler and `free`. Raises OSError, which is not cached, until the tests have loaded the library."""
    # Loading our own copy could displace theirs.
    library = NativeLibrary("libstdc++.so.6", os.RTLD_NOLOAD, keeps_gil=True)
    demangle = library.__cxa_demangle
    demangle.restype = ctypes.c_void_p
    return demangle, NativeLibrary(keeps_gil=True).free


def _demangled(symbol: bytes) -> str:
    try:
        demangle, free = _demangler()
    except OSError:
        return symbol.decode(errors="replace")
    text = demangle(symbol, None, None, ctypes.byref(ctypes.c_int()))
    name = ctypes.string_at(text) if text else symbol
    free(ctypes.c_void_p(text))
    return name.decode(errors="replace")


def plain_name(signature: str) -> str:
    """The function's name without its return type, template arguments and parameters, which can fill a screen."""
    signature = signature.replace("(anonymous namespace)::", "").replace("[abi:cxx11]", "")
    head, operator, symbol = signature.rpartition("operator")
    is_operator = operator and head[-1:] in ("", ":", " ") and not symbol[:1].isalnum() and symbol[:1] != "_"
    if is_operator and head.count("<") == head.count(">") and head.count("(") == head.count(")"):
        spelled = "()" if symbol.startswith("()") else symbol.partition("(")[0]
        return f"{plain_name(head + 'x')[:-1]}operator{spelled}"
    outside, depth = [], 0
    for letter in signature:
        depth += letter in "<({"
        if not depth:
            outside.append(letter)
        depth -= letter in ">)}" and depth > 0
    words = [word for word in "".join(outside).replace(" const", "").split() if word.strip("&*")]
    return words[-1].replace("::::", "::") if words else signature
