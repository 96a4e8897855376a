"""Clocks and system calls that keep working while a test patches `time`, `os` or `open`.

Each is wrapped in a partial, since freezegun and pyfakefs also replace plain aliases in every module.
"""

from __future__ import annotations

import _thread
import builtins
import contextlib
import gc
import importlib.machinery
import importlib.util
import io
import os
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Set
from functools import partial

now = partial(time.perf_counter)
sleep = partial(time.sleep)
cpu_time = partial(time.process_time)
thread_time = partial(time.thread_time)
getpid = partial(os.getpid)
listdir = partial(os.listdir)
scandir = partial(os.scandir)
stat = partial(os.stat)
write = partial(os.write)
close = partial(os.close)
unlink = partial(os.unlink)
_duplicate = partial(os.dup)
_open = partial(os.open)
_file = partial(io.FileIO)

if sys.platform != "win32":
    pread = partial(os.pread)
    statvfs = partial(os.statvfs)

_EPOCH = time.time() - now()
_HIGH_DESCRIPTOR = 200


def _real_threads() -> types.ModuleType:
    """The unpatched `_thread`.

    gevent and eventlet turn threads into greenlets, which would sleep on the test's thread.
    """
    spec = importlib.machinery.BuiltinImporter.find_spec("_thread")
    if spec is None or isinstance(_thread.start_new_thread, types.BuiltinFunctionType):
        return _thread
    unpatched = importlib.util.module_from_spec(spec)
    importlib.machinery.BuiltinImporter.exec_module(unpatched)
    return unpatched


_threads = _real_threads()
start_thread = partial(_threads.start_new_thread)
new_lock: Callable[[], _thread.LockType] = partial(_threads.allocate_lock)
thread_ident: Callable[[], int] = partial(_threads.get_ident)


def wall_time(moment: float) -> float:
    """Seconds since the epoch for a reading of `now`."""
    return _EPOCH + moment


def is_patched() -> bool:
    """Whether a test has replaced what libraries need to load and to use files."""
    functions = (open, os.open, os.stat, os.getpid, os.write, time.time, time.monotonic, time.perf_counter)
    return not all(isinstance(function, types.BuiltinFunctionType) for function in functions)


_BUILTINS = {name: value for name, value in vars(builtins).items() if callable(value) and name.islower()}


class RealBuiltins:
    """Takes a test's mocks of `sorted`, `getattr` and their kin away while our code runs in the middle of it.

    They stay beside any thread that is not one of `older`, since that could need them or end its own patch meanwhile.
    """

    def __init__(self, older: Set[int | None]) -> None:
        self._is_alone = {each.ident for each in threading.enumerate()} <= older

    def __enter__(self) -> None:
        space = builtins.__dict__
        wanted = _BUILTINS.items() if self._is_alone else ()
        self._mocks = {name: space[name] for name, real in wanted if space.get(name, real) is not real}
        space.update({name: _BUILTINS[name] for name in self._mocks})

    def __exit__(self, *exception: object) -> None:
        builtins.__dict__.update(self._mocks)


_has_paused_collector = False


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the collector while we make many objects.

    A full collection takes tenths of a second beside torch.
    """
    global _has_paused_collector
    if not gc.isenabled():
        yield
        return
    _has_paused_collector = True
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _has_paused_collector = False


def is_collector_off() -> bool:
    """Whether the user has switched automatic collections off. Our own pauses do not count."""
    return not ((gc.isenabled() or _has_paused_collector) and gc.get_threshold()[0])


def read_bytes(path: str) -> bytes:
    with _file(path) as file:
        return file.readall()


def duplicate_aside(descriptor: int) -> int:
    """A copy with a high number, which a test that closes and reopens low ones cannot come to share."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):
            return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
    return _duplicate(descriptor)


def open_aside(path: str, flags: int) -> int:
    low = _open(path, flags, 0o644)
    try:
        return duplicate_aside(low)
    finally:
        close(low)
