"""Maps the tracker's stacks to sites. Stacks that differ only in irrelevant detail are one site."""

from __future__ import annotations

import collections
import itertools
import os
import re
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..._host.ownership import Owner, installed_package, package_of
from ..._host.stacks import stack_with
from ..._host.symbols import Library, Symbols
from ..._model.allocations import KINDS_A_MEMORY, SAMPLED, BlockKind, memory_of
from ..._model.kinds import Cause
from ..._model.lifetimes import AllocationSite, first_use_of
from ..._model.place import Site
from ..._model.stack import Frames, Stack, without_offsets
from ..._peaks.attributor import Attributor
from ..._peaks.beneath import beyond_the_allocator, native_function
from ..caches import BLAS, CUDA_COMPILERS, CUDA_ITSELF, CUDA_LIBRARIES, PINNING
from ..warmup import IMPORTS, STARTING_CUDA

_MOST_STACKS = 50_000  # some 20 MiB with their sites
_MOST_NUMBERS = 1 << 48  # of calls and paths: too many to collide, and exact in any JSON reader
_MAKES_TENSORS = ("input", "copy", "readback")
_XLA = "xla_cuda_plugin.so"
_SYSTEMS = tuple(
    os.path.join(folder, "") for folder in (sys.prefix, sys.base_prefix, "/usr", "/lib", "/lib64")
)


@dataclass(slots=True, eq=False, repr=False)
class LiveSite:
    """A site, and what is alive of it. It holds none of the user's objects."""

    record: AllocationSite
    stack: Stack  # the first stack that was seen
    kind: int
    # The keys of its stacks, with the bytes that each allocated.
    keys: collections.Counter[int] = field(default_factory=collections.Counter)
    alive: dict[int, int] = field(default_factory=dict)  # bytes, by the epoch of their birth
    bytes: int = 0
    first_use: int = 0  # the bytes that came from new stacks
    sweep: str = ""  # of the test that last added to it
    has_grown: bool = False  # it has gained since it was last looked at
    epochs_seen: int = 0  # the most epochs that were alive at any look
    is_searched: bool = False  # a full search has been made
    collected: int = 0  # the bytes that our collections have freed

    @property
    def is_explained(self) -> bool:
        return self.record.cause != Cause.UNKNOWN

    @property
    def is_a_vendors(self) -> bool:
        """Whether one of NVIDIA's libraries took this memory from the driver."""
        return self.record.memory != "host" and bool(re.search(CUDA_LIBRARIES, self.record.library or ""))

    @property
    def is_import(self) -> bool:
        return self.record.library == IMPORTS


class Sites:
    def __init__(self, attributor: Attributor, symbols: Symbols) -> None:
        self.by_id: dict[int, LiveSite] = {}
        self._published: set[int] = set()
        self._changed: set[int] = set()  # the published sites whose record has changed since
        self._ids = itertools.count()
        self._room = _MOST_STACKS // 2
        self.dropped = 0
        self._attributor = attributor
        self.symbols = symbols
        self._ownership = attributor.ownership
        self._by_stack: dict[tuple[int, int, bool], tuple[LiveSite | None, int]] = {}
        self._by_identity: dict[Hashable, LiveSite] = {}

    def __iter__(self) -> Iterator[LiveSite]:
        return iter(self.by_id.values())

    def of(self, key: int, kind: int, born_in: int) -> tuple[LiveSite | None, int]:
        """The stack's site, or `None` if it is pytest's own, and a hash of its whole path through libraries."""
        known = self._by_stack.get(name := (key, kind, born_in % 2 == 1))
        if known is None and len(self._by_stack) >= _MOST_STACKS:
            self.dropped += 1
            return self.without_blocks("dropped", Stack()), 0
        if known is None:
            known = self._by_stack[name] = self._classify(key, kind, is_between=name[2])
        return known

    def without_blocks(self, identity: Hashable, stack: Stack, **fields: Any) -> LiveSite:
        fields = {"call": self._number(identity), "path": self._number(identity), **fields}
        return self._site(identity, stack, BlockKind.RISE, has_blocks=False, **fields)

    def update(self, site: LiveSite, **fields: Any) -> None:
        if (record := replace(site.record, **fields)) != site.record:
            site.record = record
            self._changed |= {record.id} & self._published

    def take_changed(self, needed: set[int]) -> tuple[AllocationSite, ...]:
        """The records to publish: those that have changed, and those in `needed` that were never published."""
        numbers, self._changed = self._changed | (needed - self._published), set()
        self._published |= needed
        return tuple(self.by_id[number].record for number in sorted(numbers))

    def make_room(self) -> None:
        """Forgets the sites that have nothing alive. No cohort may be waiting to be published."""
        if len(self._by_stack) >= self._room:
            self._by_stack = {
                key: known for key, known in self._by_stack.items() if known[0] and known[0].bytes
            }
            self._by_identity = {key: site for key, site in self._by_identity.items() if site.bytes}
            self.by_id = {site.record.id: site for site in self._by_identity.values()}
            self._published &= self.by_id.keys()
            self._room = len(self._by_stack) + _MOST_STACKS // 4

    def is_made_by(self, pattern: str, stack: Stack) -> bool:
        native = native_function(stack.native, self.symbols)
        return bool(native and re.search(pattern, native.search_text))

    def pins(self, stack: Stack, kind: int) -> bool:
        """Whether it is the host's side of pinned memory, which does have a holder."""
        return kind == BlockKind.SHARED and self.is_made_by(PINNING, stack)

    def _classify(self, key: int, kind: int, *, is_between: bool) -> tuple[LiveSite | None, int]:
        stack, is_users = stack_with(key), self._ownership.is_users
        native = beyond_the_allocator(stack.native, self.symbols)
        if key and not native and self._is_pytests(stack, is_bookkeeping=is_between or kind in SAMPLED):
            return None, 0
        depth = next((n for n, frame in enumerate(stack.frames) if is_users(frame.file)), len(stack.frames))
        users = [frame for frame in stack.frames[depth:] or stack.running if is_users(frame.file)]
        # Another thread's work does not depend on the test's line.
        call = without_offsets(users if stack.frames[depth:] else stack.frames or users)
        beneath = without_offsets(stack.frames[:depth])
        addresses = tuple(address for address, _ in native)
        whole_way = (beneath, addresses) if beneath or addresses else call
        memory, own_kind = memory_of(kind), kind % KINDS_A_MEMORY
        path: Hashable
        cause = Cause.UNKNOWN
        if self._attributor.is_import(stack):
            library: str | None = IMPORTS
            call, path = call[:1], (call[:1], self._imported(stack.frames[:depth]))
        elif memory != "host":
            library, path = _vendor_among(each for _, each in native), whole_way
        elif own_kind not in SAMPLED and self._is_xlas_index(native):
            library, path, cause = first_use_of(_XLA), whole_way, Cause.ALLOCATOR
        else:
            self._end_samples_in_compilers(stack, native)
            library = self._library(stack, stack.frames[:depth], [each for _, each in native], own_kind)
            # One loop's small blocks come by hundreds of paths, and only together do they show a trend.
            path = (beneath[:1], addresses[:1]) if own_kind in SAMPLED and whole_way != call else whole_way
        numbers = {"call": self._number(call), "path": self._number(path)}
        identity = *numbers.values(), memory, own_kind in SAMPLED, own_kind == BlockKind.POOL
        site = self._site(
            identity, stack, own_kind, memory=memory, library=library, cause=cause.value, **numbers
        )
        return site, hash(whole_way)

    def _is_xlas_index(self, native: Sequence[tuple[int, Library]]) -> bool:
        """Whether XLA allocated it to index a GPU or pinned pool, which takes one host byte for 32 of the pool's."""
        addresses = [address for address, library in native[:3] if library.name == _XLA]
        self.symbols.load(addresses)
        return any("BFCAllocator" in (self.symbols.function(address) or "") for address in addresses)

    def _end_samples_in_compilers(self, stack: Stack, native: Sequence[tuple[int, Library]]) -> None:
        """Stops unwinding samples at a kernel compiler.

        It has thousands of stacks, and its callers are of no interest.
        """
        if len(native) > 1 and re.search(f"{BLAS}|{CUDA_COMPILERS}", native[0][1].name):
            self.symbols.end_samples_at(stack.native[: stack.native.index(native[0][0]) + 1])

    def _site(self, identity: Hashable, stack: Stack, kind: int, **fields: Any) -> LiveSite:
        if identity not in self._by_identity:
            record = AllocationSite(next(self._ids), origin=self._line_of(stack), **fields)
            self.by_id[record.id] = self._by_identity[identity] = LiveSite(record, stack, kind)
        return self._by_identity[identity]

    def _number(self, identity: Hashable) -> int:
        return hash(identity) % _MOST_NUMBERS

    def _line_of(self, stack: Stack) -> Site | None:
        """The user's line, without its source text, which is read only once the site matters."""
        own = self._attributor.user_frame(stack.frames)
        if (frame := own or self._attributor.user_frame(stack.running)) is None:
            return None
        beneath = stack.frames[: stack.frames.index(own)] if own else ()
        module = self._imported(beneath) if self._attributor.is_import(stack) else None
        return Site(
            "compute", 0, self._ownership.display(frame.file), frame.line, None, module, approximate=not own
        )

    def _is_pytests(self, stack: Stack, *, is_bookkeeping: bool) -> bool:
        """Whether pytest or a plugin made the allocation for itself.

        `is_bookkeeping` says that it is small or from between windows, so a helper such as the standard library may
        have made it for them. A stack ends where pluggy's caller begins, so one that ends in a library is a
        plugin's hook.
        """
        if not stack.frames:
            return not stack.running
        files = {frame.file for frame in stack.frames if not frame.file.startswith("<frozen ")}
        if is_bookkeeping and not stack.running:
            files = set(itertools.filterfalse(_is_a_helper, files))
            hooks = (frame.file for frame in stack.frames[::-1] if package_of(frame.file) != "pluggy")
            outermost = next(hooks, "")
            if outermost in files and self._ownership.of(outermost) is Owner.LIBRARY:
                others = (file for file in files if _project_of(file) != _project_of(outermost))
                return all(self._ownership.of(file) is Owner.RUNNER for file in others)
        return set(map(self._ownership.of, files)) == {Owner.RUNNER}

    def _imported(self, beneath: Frames) -> str | None:
        """The package that the user's line asked for, if its code was running."""
        packages = (package_of(frame.file) for frame in reversed(beneath) if frame.function == "<module>")
        return next(packages, None)

    def _library(self, stack: Stack, beneath: Frames, native: list[Library], kind: int) -> str | None:
        """The label for a first use of the library whose state this may be.

        The user's own code gets none, nor does a call that makes a tensor, since the tensor is the user's.
        """
        if native and re.match(f"{CUDA_ITSELF}|{_XLA}", native[0].name) and not self.pins(stack, kind):
            return first_use_of(native[0].name)  # they start, and load kernels, in whichever call comes first
        if any(frame.function == "_lazy_init" and package_of(frame.file) == "torch" for frame in beneath):
            return STARTING_CUDA
        if kind not in SAMPLED and self._attributor.of(stack).category in _MAKES_TENSORS:
            return None
        if native:
            path = native[0].path
            name = installed_package(path) or (native[0].name if path.startswith(_SYSTEMS) else None)
        else:
            libraries = (
                frame.file for frame in beneath[::-1] if self._ownership.of(frame.file) is Owner.LIBRARY
            )
            name = next(filter(None, map(package_of, libraries)), None)
        return name and first_use_of(name)


def unexplained(sites: Iterable[LiveSite]) -> list[LiveSite]:
    """The sites that a full search may still explain."""
    return [s for s in sites if s.bytes and not (s.is_explained or s.is_searched or s.record.is_in_flight)]


def _vendor_among(libraries: Iterable[Library]) -> str | None:
    """The NVIDIA library that took some GPU or pinned memory. Any other library takes it on its caller's behalf."""
    return next((first_use_of(each.name) for each in libraries if re.match(CUDA_LIBRARIES, each.name)), None)


def _project_of(file: str) -> str:
    """The same for `allure_pytest` and `allure_commons`."""
    return (package_of(file) or "").partition("_")[0]


def _is_a_helper(file: str) -> bool:
    package = package_of(file)
    return file.startswith("<") or package in sys.stdlib_module_names or package in ("psutil", "pynvml")
