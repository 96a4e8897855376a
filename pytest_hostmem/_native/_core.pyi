"""The C extension. Tables come as bytes, whose layouts the C headers give."""

from collections.abc import Callable
from types import FrameType
from typing import Any

# The tracker

def reset(pagemap: int, /) -> bool:
    """Empties the tables, and makes them this process's. Returns whether residency is exact."""

def start() -> str | None:
    """Hooks every library and starts recording, or says why it cannot."""

def stop() -> None: ...
def is_on() -> bool: ...
def is_intact() -> bool:
    """False once another tracker has replaced the hooks."""

def has_rival() -> bool:
    """Whether another tracker is running now."""

def stay_on_top(is_wanted: bool, /) -> None:
    """Hooks again what another tracker has replaced, and if wanted goes on doing so."""

def mark_arenas(is_mimalloc: bool, /) -> None: ...
def sample_objects(is_wanted: bool, /) -> None: ...
def drop_pythons_caches() -> None:
    """Frees the tuples that wait for reuse, and the names in the cache of types' attributes."""

def take_free_objects() -> list[object]:
    """Empties Python's free lists, whose objects then count as freed. They fill again when the result is dropped."""

def print_objects(printer: int, /) -> bytes:
    """Takes the address of _PyObject_DebugMallocStats, and gives its text."""

def open_window(logs_every_block: bool, /) -> int:
    """The calling thread runs the tests. New blocks belong to the window until the next switch."""

def switch_window(window: int, /) -> None: ...
def close_window(window: int, /) -> None: ...
def set_region(region: int, /) -> None: ...
def totals(measures_everything: bool, /) -> tuple[int, ...]: ...
def read_ledger(window: int, memory: int = 0, /) -> tuple[bytes, bytes, bytes, int, int, int]:
    """Rows, moments and events; then how many moments, events and stacks were dropped."""

def live_blocks(window: int, /) -> bytes: ...
def take_changes(is_exact: bool, /) -> bytes:
    """The births and deaths since the last time. `is_exact`: blocks that are partly written are measured again."""

def blocks_born_at(stacks: bytes, samples: int, /) -> bytes:
    """Those that are still allocated, on the host or a device. The stacks' keys have 64 bits, and are sorted.

    Their addresses are inverted, as are those of the targets of `find_holders` and `find_in_globals`.
    """

def ignore_piles_below(size: int, /) -> int: ...
def epoch() -> int: ...
def watch_piles(on_due: Callable[[], object] | None, /) -> Callable[[], object] | None:
    """It is called on the main thread, between two instructions, when a slice is due. Returns the one before."""

def ask_again() -> None:
    """A slice is due at the next allocation."""

def unseen(function: Callable[[], object], /) -> None:
    """Calls it. What it allocates is not recorded, and no trace function sees it."""

def on_death(function: Callable[[], object], reference: object, /) -> None:
    """For a weak reference's callback. It is like `unseen`, but does nothing where our code must not run."""

def cut_slice() -> int:
    """Returns the number of the new one."""

def pile(stack: int, epoch: int, /) -> tuple[int, int, bool, bool]:
    """The fields of a `PileCounts`."""

def note_collection(phase: str, details: object, /) -> None:
    """For `gc.callbacks`."""

def sample_every(interval: int, is_warmup: bool, /) -> None:
    """Of the bytes in small blocks and objects."""

def open_quietly(
    status: int, host: int, locked: int, far: int, wakes_at: int, has_idle_children: bool, /
) -> tuple[int, bytes] | None:
    """The window's number and its start, unless host memory has moved `far` from `host`. Sampling begins."""

def close_if_quiet(
    window: int, opening: bytes, step: int, has_idle_children: bool, /
) -> tuple[int, int, tuple[int, ...]] | None:
    """Host memory and RSS at its start, and the last reading; if blocks and RSS moved less than `step`."""

def keeping_action(set_handler: Callable[[int, Any], object], number: int, handler: object, /) -> object:
    """Calls `set_handler`, and then gives the kernel back its earlier action for that signal."""

# GPU and pinned memory

def open_pool_window() -> int: ...
def pool_windows_so_far() -> int: ...
def switch_pool_window(window: int, /) -> None: ...
def close_pool_window(window: int, /) -> None: ...
def live_pool_blocks() -> bytes: ...
def hook_devices() -> str | None:
    """Has the driver and the frameworks tell the ledger of their blocks, or says why not. It needs no tracker."""

def read_device_stacks(is_wanted: bool, /) -> None: ...
def device_levels(restarts: bool, /) -> bytes: ...
def pools_of_driver() -> bytes | None:
    """The handles of those on cards. None if no block was ever asked of a pool or a graph."""

def is_set_aside(segment: int, /) -> bool: ...
def note_reserved(owner: int, segment: int, size: int, /) -> None:
    """Free bytes of a pool that cannot go back while the object at `owner` lives. A size of 0 ends that."""

# In a descendant of the test's process

def follow(folder: bytes, is_forked: bool, /) -> bool:
    """Starts the tracker, which then keeps this process's record in the folder. `reset` ends that."""

def name_role(role: str, /) -> None: ...
def name_region(region: int, names: bytes, /) -> None: ...
def start_unwinding() -> bool: ...
def finish_record() -> None: ...

# Stacks

def interned(key: int, /) -> bytes:
    """A stack or a frame. Empty if it is not known."""

def can_peek() -> bool:
    """Whether the kernel lets us read memory that may be gone: other threads' frames, and native pointers."""

def stack_of_test() -> int: ...
def library_at(address: int, /) -> tuple[int, int, int, bytes] | None:
    """Its start, its end, its base and its path."""

def note_role(start: int, end: int, tells_all: bool, /) -> None: ...
def name_functions(path: bytes, offsets: bytes, /) -> bytes: ...

# The poller

def read_status(descriptor: int, /) -> tuple[int, ...] | None: ...
def start_poller(status: int, statm: int, pagemap: int, last_words: int, /) -> None: ...
def stop_poller() -> None: ...
def begin_sampling(reading: tuple[int, ...], floor: int, /) -> None: ...
def end_sampling() -> tuple[int, ...] | None: ...
def sample_now() -> None: ...
def take_samples() -> bytes: ...
def sleep_until_woken(seconds: float, /) -> bool: ...
def wake() -> None: ...
def wake_at(level: int, for_children: bool, for_spikes: bool, /) -> None: ...
def has_children() -> bool: ...
def read_unseen(path: bytes, kind: int, /) -> bytes:
    """Reads through the poller's own table of descriptors."""

# Python's collector

def set_young_count(count: int, /) -> None: ...
def make_newest(objects: list[Any], /) -> None:
    """Moves them to the youngest generation."""

def hide_objects(first: object, /) -> bool: ...
def unhide_objects() -> None: ...
def mark_objects() -> object | None:
    """None where its lists are not known."""

def make_young(mark: object, /) -> bool:
    """Moves what has become old since the mark back a generation. False if the mark has been frozen."""

# Holders

def instances_of(kind: type, list_objects: Callable[[], list[object]], /) -> list[object]:
    """The listed objects of exactly that class. No other thread runs while the list refers to them all."""

def find_holders(
    targets: bytes,
    heaps: bytes,
    libraries: bytes,
    is_glibc: bool,
    tiers: list[tuple[list[object], int, bool]],
    blocked: list[object],
    stops: tuple[type, ...],
    list_objects: Callable[[], list[object]] | None,
    most_hops: int,
    work: int,
    /,
) -> tuple[list[tuple[list[object], int, int] | None], bool]:
    """For each target a path, and whether the search finished.

    A path has its objects, the hops through native memory after them, and how many of the last have one reference.
    Each tier has its roots, its most hops and whether it heeds `stops`. No path leads through `blocked`.
    """

def globals_of_libraries() -> bytes:
    """Three 64-bit numbers for each stretch: an address in its library, its start and its size."""

def find_in_globals(
    targets: bytes, heaps: bytes, is_glibc: bool, roots: bytes, work: int, /
) -> tuple[bytes, bool]:
    """Two 32-bit numbers for each target, its root counted from 1 and the hops; and whether the search finished."""

def own_locals(frames: list[FrameType] = ..., /) -> list[tuple[str, str, str, object]]:
    """The file, the function, the name and the value of each: in these running frames, or in all of this thread's.

    The frames must be in order, from the innermost.
    """

def code_of_unseen_frames() -> list[object]:
    """Of this thread's running functions, those whose frame nobody has asked for since they were called."""

def own_operands(frames: list[FrameType], types: tuple[type, ...], /) -> list[object]:
    """The values of exactly these types that the running frames are working with, or lately were.

    It finds only objects that the collector tracks. The frames must be in order, from the innermost.
    """

def locals_of_threads(only: int = ..., /) -> list[tuple[int, tuple[str, str, str, object]]]:
    """The thread, and a row as from `own_locals`, for all other threads. The innermost frames come first.

    With `only`, the values of any but that thread are `None`. A thread can notice a second reference to its own.
    """

# CUDA

def driver_callback_address() -> int: ...
def hold_subscription(library: int, subscriber: int, /) -> None:
    """Takes CUPTI's handle from dlopen. The subscription ends as soon as anybody else needs CUPTI."""

def end_subscription() -> None: ...
def has_subscription() -> bool: ...
def subscription_taker() -> int:
    """An address in the code that the last subscription was given up to, or 0."""

def driver_callback_ids() -> tuple[int, ...]: ...
def drain_driver_calls() -> tuple[bytes, int]:
    """The events, and how many calls found the buffer full and are only in totals."""
