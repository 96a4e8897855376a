"""Which release of which distribution has installed a file."""

from __future__ import annotations

import contextlib
import functools
import os
import sys

from . import system


@functools.lru_cache(maxsize=256)
def release_of(path: str) -> str | None:
    """The release, such as `numpy 2.4.0`.

    `importlib.metadata` would import modules, and run other packages' finders.
    """
    path = os.path.realpath(path)  # a bundled library is loaded as `h5py/../h5py.libs/libhdf5.so`
    folders = {os.path.join(os.path.realpath(each), "") for each in sys.path if isinstance(each, str)}
    for folder in filter(path.startswith, sorted(folders, key=len, reverse=True)):
        inside = path.removeprefix(folder)
        for name in _likeliest_first(folder, inside):
            with contextlib.suppress(OSError):
                if b"\n%b," % os.fsencode(inside) in b"\n" + system.read_bytes(f"{folder}{name}/RECORD"):
                    return name.removesuffix(".dist-info").replace("-", " ", 1)
    return None


def _likeliest_first(folder: str, file: str) -> list[str]:
    try:
        installed = [name for name in system.listdir(folder) if name.endswith(".dist-info")]
    except OSError:
        return []
    return sorted(installed, key=lambda name: name.partition("-")[0].lower() not in file.lower())
