"""Our hooks around a fork.

Python prints and drops an exception in a fork's hook, also one from the user's signal handler. So signals are held
from our first hook until `fork` has returned, and no other Python code of ours runs as a hook.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable

from .signals import Hold

# Python 3.12 warns about a fork in a process with threads, and ours must not cause that.
stop_threads: list[Callable[[], None]] = []
restart_threads: list[Callable[[], None]] = []
in_child: list[Callable[[], None]] = []  # these undo what a child must not inherit

_holds: list[Hold] = []  # of the forks under way
_too_early: list[BaseException] = []  # from a handler that ran before the hold was in place


def _before() -> None:
    try:
        is_alone = _hold_if_alone()
    except BaseException as error:
        _too_early.append(error)
        is_alone = _hold_if_alone()
    if is_alone:
        for stop in reversed(stop_threads):
            stop()


def _hold_if_alone() -> bool:
    """Holds signals if this is the only thread. With other threads, Python warns with or without us."""
    if threading.active_count() > 1:
        return False
    _holds.append(hold := Hold())
    hold.__enter__()
    return True


def _in_parent() -> None:
    __tracebackhide__ = True
    try:
        for restart in restart_threads:
            restart()
    finally:
        while _holds:
            _holds.pop().release()
    if _too_early:
        raise _too_early.pop()


def _in_child() -> None:
    __tracebackhide__ = True
    _holds.clear()
    _too_early.clear()
    if Hold.outermost:  # the fork's own, or that of a thread which the child does not have
        Hold.outermost.release()
    for undo in in_child:
        undo()


class _AfterFork:
    """A pending call, which the main thread makes once `fork` has returned, and whose exception it raises there.

    That is also after Python 3.13 has counted the threads. A ctypes callback would drop the exception.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        # By index, since an attribute is shared with any library that sets its `argtypes`.
        self.schedule = functools.partial(
            ctypes.pythonapi["Py_AddPendingCall"], ctypes.pythonapi["PyObject_IsTrue"], ctypes.py_object(self)
        )

    def __bool__(self) -> bool:
        __tracebackhide__ = True
        self._function()
        return False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_AfterFork(_in_child).schedule)
    if sys.version_info >= (3, 12):
        os.register_at_fork(before=_before, after_in_parent=_AfterFork(_in_parent).schedule)
