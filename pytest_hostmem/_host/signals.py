"""Keeps the user's signal handlers from running in the middle of our code.

Python runs a handler between any two instructions of the main thread. Its exception would pass for an error of
ours, and leave our work half done. Blocking the signal is no help, since any other thread can take it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import itertools
import sys
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from .._native import core
from . import system

# A step that takes this many seconds is stuck, as in a finalizer of the user's, and may be interrupted again.
LONGEST_HOLD = 120.0

Handler = Callable[[int, FrameType | None], object]

# Tests mock the `signal` module, whose functions also hash a handler and ask for its repr.
_get_handler: Callable[[int], Any] = _signal.getsignal
_set_handler = partial(_signal.signal)
_NUMBERS = sorted(_signal.valid_signals())

_sigaction = None if sys.platform == "win32" else ctypes.PyDLL(None)["sigaction"]
_Action = ctypes.c_char * 256  # room for any system's `struct sigaction`


def handler_of(number: int) -> object:
    """The user's handler for the signal, also during a hold."""
    handler = _get_handler(number)
    return handler.original if type(handler) is _StandIn else handler


def _replace_handler(number: int, handler: Handler) -> None:
    """Swaps only Python's handler. `signal` would also undo what `siginterrupt`, `faulthandler` or a library set."""
    if core:
        core.keeping_action(_set_handler, number, handler)
    elif _sigaction:
        action = _Action()
        _sigaction(number, None, action)
        try:
            _set_handler(number, handler)
        finally:
            _sigaction(number, action, None)
    else:
        _set_handler(number, handler)


class _StandIn:
    def __init__(self, hold: Hold, original: Handler) -> None:
        self._hold = hold
        self.original = original

    def __call__(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        if not self._hold.keeps(number, self.original):
            self.original(number, frame)


class Hold:
    """The handlers of signals that come inside the `with` block run at its end. A second Ctrl-C does not wait."""

    outermost: Hold | None = None

    def __init__(self) -> None:
        self._until = 0.0
        self._replaced: list[int] = []
        self._waiting: dict[tuple[int, int], Handler] = {}  # by process and signal

    def __enter__(self) -> None:
        if Hold.outermost is not None:
            return
        try:
            Hold.outermost, self._until = self, system.now() + LONGEST_HOLD
            for number in itertools.compress(_NUMBERS, map(callable, map(_get_handler, _NUMBERS))):
                self._replaced.append(number)
                _replace_handler(number, _StandIn(self, _get_handler(number)))
        except BaseException as error:
            self.release()
            # Python refuses outside the main thread, where it runs no handler either.
            if not isinstance(error, ValueError) or is_from_handler(error):
                raise

    def __exit__(self, *exception: object) -> None:
        __tracebackhide__ = True
        self.release()

    def keeps(self, number: int, handler: Handler) -> bool:
        key = system.getpid(), number
        if system.now() > self._until or (number == _signal.SIGINT and self._waiting.pop(key, None)):
            return False
        self._waiting[key] = handler
        return True

    def release(self) -> None:
        __tracebackhide__ = True
        if Hold.outermost is not self:
            return
        try:
            for number in self._replaced:
                if type(handler := _get_handler(number)) is _StandIn:  # unless a finalizer has set another
                    _replace_handler(number, handler.original)
        finally:
            Hold.outermost, self._until = None, 0.0
            if self._waiting:
                self._run_handlers()

    def _run_handlers(self) -> None:
        """Runs the waiting handlers, each even if an earlier one raises. A forked child leaves out its parent's."""
        __tracebackhide__ = True
        process, number = key = next(iter(self._waiting))
        handler = self._waiting.pop(key)
        try:
            if process == system.getpid():
                handler(number, sys._getframe())
        finally:
            if self._waiting:
                self._run_handlers()


def is_from_handler(error: BaseException) -> bool:
    """Whether a signal handler raised the error, for code that cannot hold signals, as while it waits.

    A handler is recognised by its argument, which is the frame that it interrupted.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, called in itertools.pairwise(frames):
        for value in called.f_locals.values():
            if any(each is interrupted for each in (value if type(value) is tuple else (value,))):
                return True
    return False
