"""Which stacks are a one-time cost. What they keep is charged to no peak and no budget.

Memory that one of the user's objects holds is never warm-up, whatever its stack.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable
from typing import NamedTuple

from .._host.ownership import installed_package, package_of
from .._host.symbols import Symbols
from .._model.accuracy import PEAK_ACCURACY
from .._model.allocations import BlockKind
from .._model.capture import Share
from .._model.sizes import KiB, MiB
from .._model.stack import Stack
from .attributor import Attributor
from .beneath import beyond_the_allocator, globs

IMPORTS = "imports"
CUDA = "starting CUDA"
THREADS = "starting threads"
OLDER_FILES = "reading files that were in RAM"

_NEW_CODE = 192 * KiB  # of libraries' files, read in during the window: something ran for the first time
_MOST_A_LIBRARY = 256 * MiB
_MAKES_TENSORS = ("input", "copy", "readback")


class Rule(NamedTuple):
    """It applies when any of its globs matches any frame."""

    name: str
    modules: str = ""  # packages of the Python frames beneath the user's line
    libraries: str = ""
    functions: str = ""
    first_use_only: bool = False  # the same stack again, with no new code, is a leak


RULES = (
    Rule(
        "the interpreter's caches", modules="linecache re encodings mimetypes sysconfig tokenize typing abc"
    ),
    Rule("BLAS buffers", libraries="*openblas* libmkl* libblis*", functions="mkl_serv_* blas_memory_alloc"),
    Rule(
        THREADS,
        libraries="libgomp* libomp* libiomp* libtbb*",
        functions="pthreadpool_create",
        first_use_only=True,
    ),
    Rule(
        "CUDA's kernels and plans, which its libraries load or build once for each shape",
        libraries="libcudnn* libcublasLt* libnvrtc* libnvJitLink* libnvidia-*",
        functions="cuLibrary* cuKernel* cuModule* cuLaunchKernel* cudnn_frontend::* cublasLtMatmul* "
        "at::native::run_cudnn_SDP_*",
    ),
    Rule(
        CUDA,
        libraries="libcuda* libcublas* libcufft* libcusolver* libcusparse* libcurand* libnccl* libcupti*",
        first_use_only=True,
    ),
)

_globs = functools.cache(globs)


@functools.lru_cache(maxsize=256)
def _rules_of_origin(package: str | None, library: str | None) -> tuple[Rule, ...]:
    return tuple(rule for rule in RULES if _globs(rule.modules)(package) or _globs(rule.libraries)(library))


@functools.lru_cache(maxsize=4096)
def _rules_of_function(name: str | None) -> tuple[Rule, ...]:
    return tuple(rule for rule in RULES if _globs(rule.functions)(name))


def _always_applies(rules: Iterable[Rule]) -> bool:
    return not all(rule.first_use_only for rule in rules)


class Warmup:
    def __init__(self, attributor: Attributor, symbols: Symbols) -> None:
        self._attributor = attributor
        self._symbols = symbols
        self._seen: set[object] = set()
        self._new: set[object] = set()
        self._unheld: set[object] = set()
        self._granted: collections.Counter[str] = collections.Counter()
        self._new_code = 0
        self._has_new_code = self._is_tracked = False
        self._small_left = 0

    def begin_window(self, new_code: int, *, is_tracked: bool) -> None:
        self._new_code, self._is_tracked = new_code, is_tracked
        self._seen |= self._new
        self._new, self._has_new_code, self._small_left = set(), new_code >= _NEW_CODE, PEAK_ACCURACY

    def load_symbols(self, stacks: Iterable[Stack]) -> None:
        """Or the rules would pass over a library's table once for each stack."""
        undecided = (stack for stack in stacks if not _always_applies(self._by_origin(stack)))
        frames = (beyond_the_allocator(stack.native, self._symbols) for stack in undecided)
        self._symbols.load(address for own in frames for address, _ in own)

    def is_made_by(self, library: str, stack: Stack) -> bool:
        native = beyond_the_allocator(stack.native, self._symbols)
        return any(found.name.startswith(library) for _, found in native[:1])

    def _is_first(self, key: object) -> bool:
        self._new.add(key)
        return key not in self._seen

    def beyond_reach(self, share: Share) -> str | None:
        """What none of the user's objects can hold, so that no search is needed."""
        if share.kind is BlockKind.RISE and self._is_tracked and share.bytes <= self._new_code:
            return "libraries' globals"  # they are read in, and relocated, with the code that uses them
        if not (frames := beyond_the_allocator(native := share.stack.native, self._symbols)):
            return None
        (address, library), *callers = frames
        if callers and _always_applies(_rules_of_origin(None, library.name)):
            # Its callers change nothing, and a compiler of kernels has thousands of stacks to unwind.
            self._symbols.end_samples_at(native[: native.index(address) + 1])
        return self.by_rule(share.stack)

    def unheld(self, stack: Stack) -> str | None:
        """By rule, for what a search has found no holder of."""
        if name := self.by_rule(stack):
            self._unheld.add((stack.frames, stack.native))
        return name

    def never_held(self, stack: Stack) -> str | None:
        """The same lines have filled the same cache before, so another search would find no holder either."""
        return self.by_rule(stack) if (stack.frames, stack.native) in self._unheld else None

    def by_rule(self, stack: Stack) -> str | None:
        rules = self._by_origin(stack)
        if not _always_applies(rules):  # only then are functions worth the reading of their libraries' tables
            addresses = [address for address, _ in beyond_the_allocator(stack.native, self._symbols)]
            self._symbols.load(addresses)
            named = {
                rule for address in addresses for rule in _rules_of_function(self._symbols.function(address))
            }
            rules = tuple(rule for rule in RULES if rule in rules or rule in named)
        for rule in rules:
            if not rule.first_use_only or self._is_first(stack.native) or self._has_new_code:
                return rule.name
        return None

    def _by_origin(self, stack: Stack) -> tuple[Rule, ...]:
        """Whoever allocated, and not who called it: a thread pool runs everybody's work."""
        is_in_library = stack.frames and not self._attributor.ownership.is_users(stack.frames[0].file)
        native = beyond_the_allocator(stack.native, self._symbols)
        return _rules_of_origin(
            package_of(stack.frames[0].file) if is_in_library else None, native[0][1].name if native else None
        )

    def of_first_call(self, stack: Stack, size: int, *, is_native: bool) -> str | None:
        """An installed library's own state, from a path through it that is new, while its code is being read in.

        `is_native`: a finished search found no Python object that holds it. Otherwise only a little can be warm-up.
        """
        found = self._attributor.of(stack)
        native = beyond_the_allocator(stack.native, self._symbols)
        packages = (package_of(library.path) for _, library in native[:1]) if native else ()
        package = next(iter(packages), None) or (found.site.function or "").partition(".")[0]
        if not stack.native and stack.running:  # no tracker: the line is all that is known
            package = package or "a library"
        key = stack.native if native else (stack.frames or stack.running)[:1]
        if not (self._is_first(key) and self._has_new_code and package) or found.category in _MAKES_TENSORS:
            return None
        if native and not installed_package(native[0][1].path):
            return None
        if size > (_MOST_A_LIBRARY - self._granted[package] if is_native else self._small_left):
            return None
        self._granted[package] += size
        self._small_left -= 0 if is_native else size
        return f"a first call of {package}"

    def of_unplaced(self, size: int, *, new_threads: int) -> str | None:
        """For what has no stack: small objects, relocated code and threads' stacks."""
        if new_threads > 0 and size <= new_threads * MiB // 4:  # the part of a stack that a thread touches
            return THREADS
        if self._has_new_code and size <= self._small_left:
            self._small_left -= size
            return "first calls"
        return None
