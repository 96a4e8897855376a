"""Picks the library frames and the native function that are worth showing beneath the user's line."""

from __future__ import annotations

import fnmatch
import functools
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from .._host.ownership import Owner, Ownership
from .._host.symbols import Library
from .._model.place import NativeFunction
from .._model.stack import Frame, Frames
from .._native import core

_MOST_FRAMES = 6
_MOST_KNOWN = 1024  # native stacks
_NOBODY = (sys.executable, core and core.__file__)


def globs(text: str) -> Callable[[str | None], bool]:
    """A test of whether a name matches any of the globs. Compiling takes milliseconds, so it waits for first use."""

    @functools.cache
    def pattern() -> re.Pattern[str]:
        return re.compile("|".join(map(fnmatch.translate, text.split())))

    return functools.lru_cache(maxsize=4096)(lambda name: bool(text and name and pattern().match(name)))


# Python functions that only pass a call on.
_is_plumbing = globs("""
    *_call_impl* *wrapper *wrapped *wrapped_* *.inner inner *.decorate_* *.decorated *.<locals>.fn *.<locals>.func
    *<listcomp> *<genexpr> *<dictcomp> *<lambda> _wrapfunc _wrapit _wrapreduction _fn *.apply handle_torch_function
    OpOverload*.__call__ *CheckpointingLayer.__call__ Sequential.forward _engine_run_backward *.__torch_function__
    Module.__call__ Layer.__call__
""")

# Libraries and native functions that only allocate for their caller.
_is_allocators_library = globs(
    "libc.so* libc-* libstdc++* libc++* libffi* _ctypes* libc10.so libpython* ld-linux*"
)
_is_allocator = globs("""
    std::* __gnu_cxx::* operator* *alloc *alloc_* *Alloc *Allocator::* *allocate *Allocate *[aA]llocAligned *memalign
    *_malloc* sqlite3*Malloc* alloc::* core::* hashbrown::* __rust_* __rdl_*
    pybind11::* nanobind::* Eigen::internal::* Eigen::*Storage*
    c10::* at::detail::* at::_ops::* at::meta::* at::empty* at::TensorIterator* at::native::*empty* at::native::resize*
    *wrapper_*empty* *::set_output* *create_out *::maybe_resize* at::*::empty*
    PyDataMem_* *PyDataMem* PyArray_NewFromDescr* PyArray_NewLikeArray* PyArray_Empty* PyArray_Zeros* npyiter_*
    NpyIter_* _npy_* npy_alloc* default_*alloc libcudart_static_*
""")

# These make values for other libraries, or call them on Python's behalf.
_is_a_go_between = globs("*/_multiarray_umath* */_cffi_backend* */lib-dynload/*")
_is_a_binding = globs("__Pyx_* pyo3::* *pyo3..* *::trampoline*")


def telling_frames(frames: Frames, ownership: Ownership) -> Frames:
    """The frames worth showing, the outermost first. A deep stack keeps its first frame and its innermost few."""
    telling: list[Frame] = []
    for frame in reversed(frames):
        is_repeat = telling and telling[-1].function == frame.function
        if not (is_repeat or _is_plumbing(frame.function) or ownership.of(frame.file) is Owner.RUNNER):
            telling.append(frame)
    return (*telling[:1], *telling[1:][1 - _MOST_FRAMES :])


class SymbolTable(Protocol):
    def __hash__(self) -> int: ...
    def library(self, address: int) -> Library | None: ...
    def load(self, addresses: Iterable[int]) -> None: ...
    def function(self, address: int) -> str | None: ...


def is_a_bystander(library: Library) -> bool:
    """Whether the library is the interpreter, this plugin, or one that only allocates for its caller."""
    return library.path in _NOBODY or _is_allocators_library(library.name)


@functools.lru_cache(maxsize=_MOST_KNOWN)
def beyond_the_allocator(native: tuple[int, ...], symbols: SymbolTable) -> Sequence[tuple[int, Library]]:
    """The frames that are neither the C library's nor the interpreter's. It needs no symbols."""
    located = ((address, symbols.library(address)) for address in native)
    return [(address, library) for address, library in located if library and not is_a_bystander(library)]


def _answerable(native: tuple[int, ...], symbols: SymbolTable) -> Sequence[tuple[int, Library]]:
    frames = beyond_the_allocator(native, symbols)
    frames = [each for each in frames if not _is_a_go_between(each[1].path)] or frames
    symbols.load(address for address, _ in frames)
    return frames


@functools.lru_cache(maxsize=_MOST_KNOWN)
def native_function(native: tuple[int, ...], symbols: SymbolTable) -> NativeFunction | None:
    """The native function that asked for the block, or `None` for Python's own objects."""
    frames = _answerable(native, symbols)
    for address, library in frames:
        name = symbols.function(address)
        if name and not _is_allocator(name):
            return NativeFunction(library.name, name)
        if name is None and library is not frames[0][1]:
            break  # A stripped library allocated it. Its caller in another library is not to blame.
    return NativeFunction(frames[0][1].name) if frames else None


def entry_point(native: tuple[int, ...], symbols: SymbolTable) -> tuple[NativeFunction, Library] | None:
    """The outermost function that is more than a binding. Its library is responsible for those beneath it."""
    named = [(symbols.function(address), library) for address, library in _answerable(native, symbols)]
    own = [each for each in named if not (_is_allocator(each[0]) or _is_a_binding(each[0]))] or named
    if not own:
        return None
    library = own[-1][1]
    name = next((name for name, each in reversed(own) if name and each is library), None)
    return NativeFunction(library.name, name), library
