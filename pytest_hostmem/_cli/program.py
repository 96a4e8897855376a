"""Runs a script or a module in this process, as `python` itself would."""

from __future__ import annotations

import atexit
import builtins
import importlib.machinery
import io
import os
import pkgutil
import runpy
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from .errors import WrongCall

INTERRUPTED = 128 + signal.SIGINT

# What `python -m` calls. runpy's public functions take `__main__` away again when they return, while the
# program's threads and exit handlers may still pickle its classes.
_run_module_as_main: Callable[..., object] = vars(runpy)["_run_module_as_main"]


class Program:
    def __init__(self, target: str, arguments: list[str], *, is_module: bool) -> None:
        self._main = types.ModuleType("__main__")
        vars(self._main)["__builtins__"] = builtins
        if sys.version_info < (3, 14):
            self._main.__annotations__ = {}
        self._argv = ["-m" if is_module else target, *arguments]
        self._start: Callable[[], object]
        path = os.path.abspath(target)
        if is_module:
            self._folder, self._start = os.getcwd(), partial(_run_module_as_main, target)
        elif pkgutil.get_importer(path):  # a folder or an archive with a __main__.py
            self._folder, self._start = path, partial(_run_module_as_main, "__main__", alter_argv=False)
        else:
            self._folder = os.path.dirname(os.path.realpath(path))
            self._start = partial(self._run_source, _read(target), path)
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(self._main).update(__file__=path, __cached__=None, __loader__=loader)

    @property
    def file(self) -> str | None:
        """The program's file. A module's is known only once it has started."""
        return vars(self._main).get("__file__")

    @property
    def has_started(self) -> bool:
        return self._main.__loader__ is not None

    def run(self) -> int:
        """Returns its exit code."""
        sys.argv[:] = self._argv
        sys.modules["__main__"] = self._main
        if not sys.flags.safe_path:
            sys.path[0] = self._folder
        try:
            self._start()
        except SystemExit as exit:
            if exit.code is None or isinstance(exit.code, int):
                return exit.code or 0
            print(exit.code, file=sys.stderr)
            return 1
        except BaseException as error:
            trace = error.__traceback__
            while trace and trace.tb_frame.f_globals is globals():
                trace = trace.tb_next
            sys.excepthook(type(error), error.with_traceback(trace), trace)
            error.__traceback__ = trace = None  # its frames' locals are not what the program kept
            return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        return 0

    def wind_down(self) -> None:
        """Waits for its threads and runs the exit handlers. Python would do so once the exit code is fixed."""
        try:
            vars(threading)["_shutdown"]()
        except BaseException:  # such as Ctrl-C, which Python also prints and passes over
            traceback.print_exc()
        atexit._run_exitfuncs()

    def _run_source(self, source: bytes, path: str) -> None:
        exec(compile(source, path, "exec", dont_inherit=True), vars(self._main))


_os_exit = os._exit
_before_exit: list[Callable[[int], int]] = []


def hook_os_exit(before: Callable[[int], int]) -> None:
    """Has `os._exit`, which runs no exit handler, call this first on the main thread. It returns the exit code."""
    _before_exit.append(before)
    os._exit = _exit


def _exit(status: int) -> NoReturn:
    try:
        if _before_exit and threading.current_thread() is threading.main_thread():
            status = _before_exit.pop()(status)
    finally:
        _os_exit(status)


def _read(script: str) -> bytes:
    try:
        with io.open_code(os.path.abspath(script)) as file:
            return file.read()
    except OSError as error:
        raise WrongCall(f"cannot read {script}: {error.strerror or error}") from None
