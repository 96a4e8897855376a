"""Native libraries' functions, found without the GIL.

ctypes keeps the GIL while dlopen and dlsym wait for the loader, and the thread that holds the loader's lock may be
waiting for the GIL.
"""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any

if sys.platform != "win32":
    _loader = ctypes.CDLL(None)
    _dlopen = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)(("dlopen", _loader))
    _dlsym = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(("dlsym", _loader))
    _dlerror = ctypes.CFUNCTYPE(ctypes.c_char_p)(("dlerror", _loader))


class NativeLibrary:
    """As `ctypes.CDLL`, or with `keeps_gil` as `ctypes.PyDLL`. Without a name it is the global scope."""

    def __init__(self, name: str | None = None, mode: int = 0, *, keeps_gil: bool = False) -> None:
        self._prototype = (ctypes.PYFUNCTYPE if keeps_gil else ctypes.CFUNCTYPE)(ctypes.c_int)
        self.handle = _dlopen(name and os.fsencode(name), mode | os.RTLD_NOW)
        if not self.handle:
            raise OSError(os.fsdecode(_dlerror() or f"{name} is not loaded"))

    def __getattr__(self, name: str) -> Any:
        address = _dlsym(self.handle, name.encode())
        if not address:
            raise AttributeError(os.fsdecode(_dlerror() or name))
        function = vars(self)[name] = self._prototype(address)
        return function
