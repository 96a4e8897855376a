"""Whose code a file is: the user's, a library's, or the test machinery's."""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import re
import sys
import sysconfig

from . import system


class Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    RUNNER = enum.auto()  # pytest, its plugin system, runpy and this plugin
    GENERATED = enum.auto()  # compiled from a string


_USER = Owner.USER  # compared for each frame of each stack, and an enum's member is slow to look up
_INSTALLED = {"site-packages", "dist-packages"}
_RUNNERS = {"_pytest", "pytest", "pluggy", "xdist", "execnet", "runpy"}
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OUR_LIBRARY = (_PACKAGE + "compare", _PACKAGE + "_chunks")
_STANDARD = os.path.dirname(os.__file__) + os.sep
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
# The modules that a package writes to a cache or a temporary folder.
_WRITTEN_BY = {
    "torch": r"[/\\]([a-z2-7]{2})[/\\]c\1[a-z2-7]{49}\.py$",  # Inductor's name and subfolder come from a hash
    "torch_geometric": r"[/\\]torch_geometric\.[\w.]+\.py$",
}


class Ownership:
    def __init__(self, root: str) -> None:
        self._root = root.rstrip(os.sep) + os.sep
        self._owners: dict[str, Owner] = {}

    def adopt(self, filename: str) -> None:
        """A collected file is the user's, also where a library ships it."""
        self._owners[filename] = Owner.USER

    def disown(self, filename: str) -> None:
        """Counts the file as the test runner's. This is for the script that started this process, wherever it is."""
        self._owners[filename] = Owner.RUNNER

    def of(self, filename: str) -> Owner:
        owner = self._owners.get(filename)
        if owner is None:
            owner = self._owners[filename] = _judge(filename)
        return owner

    def is_users(self, filename: str) -> bool:
        return (self._owners.get(filename) or self.of(filename)) is _USER

    def display(self, filename: str) -> str:
        inside = filename.startswith(self._root)
        return filename.removeprefix(self._root).replace(os.sep, "/") if inside else filename


def _judge(filename: str) -> Owner:
    if filename == "<frozen runpy>":
        return Owner.RUNNER
    if filename.startswith("<"):
        return Owner.LIBRARY if filename.startswith("<frozen") else Owner.GENERATED
    if filename.startswith(_OUR_LIBRARY) or filename.endswith((".pyx", ".pxd", ".pxi")):
        return Owner.LIBRARY
    if filename.startswith((_PACKAGE, _SCRIPTS)):
        return Owner.RUNNER
    package = package_of(filename)
    if package is None:
        return Owner.USER
    return Owner.RUNNER if package in _RUNNERS else Owner.LIBRARY


@functools.lru_cache(maxsize=4096)
def package_of(filename: str) -> str | None:
    """The top-level package of a file that is installed, comes with Python, or was written by a compiler."""
    if package := installed_package(filename):
        return package
    for writer, pattern in _WRITTEN_BY.items():
        if re.search(pattern, filename):
            return writer
    if filename.startswith(_STANDARD):
        return filename.removeprefix(_STANDARD).split(os.sep)[0].removesuffix(".py")
    return "pytest_hostmem" if filename.startswith(_PACKAGE) else None


def installed_package(filename: str) -> str | None:
    parts = filename.split(os.sep)
    for index in range(len(parts) - 2, -1, -1):
        if parts[index] in _INSTALLED:
            return parts[index + 1].removesuffix(".py")
    for folder in (entry.rstrip(os.sep) + os.sep for entry in sys.path if isinstance(entry, str)):
        inside = filename.removeprefix(folder)
        if inside != filename and b"\n%b," % os.fsencode(inside) in _records_in(folder):
            return inside.partition(os.sep)[0].removesuffix(".py")
    return None


@functools.lru_cache(maxsize=256)
def _records_in(folder: str) -> bytes:
    """The lists of the files that `pip install --target` has put there, perhaps beside the user's own."""
    records = [b""]
    with contextlib.suppress(OSError):
        installed = (name for name in system.listdir(folder) if name.endswith(".dist-info"))
        records += (system.read_bytes(f"{folder}{name}/RECORD") for name in installed)
    return b"\n".join(records)
