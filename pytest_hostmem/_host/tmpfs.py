"""Files on a tmpfs. They are memory, and RSS shows only the pages that this process has mapped and touched."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._model.accuracy import SMALLEST_STEP
from .._model.records import ends_with_its_users
from . import system
from .mounts import mount_of

_MOST_ENTRIES = 20_000  # the most that are listed, since other programs fill these folders too
_SHARED = re.compile(rb"^(\w+)-(\w+) ...s (\w+) (\w+):(\w+) (\d+) +(/.*)$", re.MULTILINE)
_OTHER_SHARED_MEMORY = re.compile(rb" (/dev/(?!shm/)|/memfd:|/SYSV|\[anon_shmem:)")


def tmpfs_folders(candidates: Iterable[str]) -> list[str]:
    folders: list[str] = []
    for folder in sorted({os.path.realpath(candidate).rstrip("/") + "/" for candidate in candidates}):
        mount = mount_of(folder)
        if mount and mount.kind == "tmpfs" and not folder.startswith(tuple(folders)):
            folders.append(folder)
    return folders


class TmpfsFiles:
    def __init__(self, folders: list[str]) -> None:
        self._folders = folders
        self._devices = {system.stat(folder).st_dev: folder for folder in folders if os.path.isdir(folder)}
        self._used = self._read_use()
        self._sizes = self._list()
        self._written = _bytes_written()
        self._kept: tuple[int, dict[str, int]] = 0, {}  # the use of the file systems at that listing

    def _read_use(self) -> int:
        used = 0
        for folder in self._folders:
            try:
                about = system.statvfs(folder)
            except OSError:
                continue
            used += (about.f_blocks - about.f_bfree) * about.f_frsize
        return used

    def have_changed(self) -> bool:
        return abs(self._read_use() - self._used) >= SMALLEST_STEP

    def changes(self) -> tuple[dict[str, int], int]:
        """By how much each file changed since the last call, whoever made it; and what this process wrote meanwhile."""
        used = self._read_use()
        if abs(used - self._used) < SMALLEST_STEP:
            return {}, 0
        before, self._sizes, self._used = self._sizes, self._list(), used
        earlier, self._written = self._written, _bytes_written()
        changes = {path: self._sizes.get(path, 0) - before.get(path, 0) for path in {*before, *self._sizes}}
        return {path: change for path, change in changes.items() if change}, self._written - earlier

    def kept_alive(self) -> dict[str, int]:
        """The sizes of the files that this process maps or has open, and that end with their users."""
        if (used := self._read_use()) != self._kept[0]:
            views = (each for device in self._devices for each in _views(_read_maps(), device))
            named = {
                each.path: len(each.addresses)
                for each in views
                if each.path and ends_with_its_users(each.path)
            }
            self._kept = used, named | dict(self._unlinked())
        return self._kept[1]

    def mappings(self) -> dict[str, list[range]]:
        """The addresses at which this process maps each file."""
        maps = _read_maps()
        found: dict[str, list[range]] = {}
        for device, folder in self._devices.items():
            for view in _views(maps, device):
                found.setdefault(view.path or _without_a_name(folder, view.inode), []).append(view.addresses)
        return found

    def explain_shared_pages(self, size: int) -> bool:
        """Whether files that were already listed explain this rise, and no other kind of shared memory is mapped.

        It goes by the mapped files alone. The use of the whole tmpfs tells nothing, since other processes move it.
        """
        mappings, sizes = self.mappings(), self._list()
        if sum(max(sizes.get(path, 0) - self._sizes.get(path, 0), 0) for path in mappings) >= SMALLEST_STEP:
            return False
        mapped = sum(min(sum(map(len, views)), self._sizes.get(path, 0)) for path, views in mappings.items())
        return mapped >= size - SMALLEST_STEP and mapped > 0 and not _OTHER_SHARED_MEMORY.search(_read_maps())

    def _list(self) -> dict[str, int]:
        return dict((*self._named(), *self._unlinked())) if self._folders else {}

    def _named(self) -> Iterator[tuple[str, int]]:
        pending, left = list(self._folders), _MOST_ENTRIES
        while pending and left > 0:
            with contextlib.suppress(OSError), system.scandir(pending.pop()) as entries:
                for entry in entries:
                    left -= 1
                    with contextlib.suppress(OSError):
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(entry.path)
                        else:
                            yield entry.path, entry.stat(follow_symlinks=False).st_blocks * 512

    def _unlinked(self) -> Iterator[tuple[str, int]]:
        """The unlinked files, such as torch's shared tensors.

        Each lives in full as long as one view or descriptor does.
        """
        for device, folder in self._devices.items():
            with contextlib.suppress(OSError):
                sizes = _mapped_and_unlinked(device) | _open_and_unlinked(device)
                yield from ((_without_a_name(folder, inode), size) for inode, size in sizes.items())


class _View(NamedTuple):
    path: str | None  # None once it is unlinked
    inode: int
    offset: int
    addresses: range


def _without_a_name(folder: str, inode: int) -> str:
    return f"{folder}#{inode} (deleted)"


def _read_maps() -> bytes:
    return system.read_bytes("/proc/self/maps")


def _views(maps: bytes, device: int) -> Iterator[_View]:
    for start, end, offset, major, minor, inode, name in _SHARED.findall(maps):
        if os.makedev(int(major, 16), int(minor, 16)) == device:
            path = None if name.endswith(b" (deleted)") else os.fsdecode(name)
            yield _View(path, int(inode), int(offset, 16), range(int(start, 16), int(end, 16)))


def _mapped_and_unlinked(device: int) -> dict[int, int]:
    """The sizes of the unlinked files that this process maps, by inode."""
    sizes: dict[int, int] = {}
    for _, inode, offset, addresses in (view for view in _views(_read_maps(), device) if view.path is None):
        try:
            size = system.stat(f"/proc/self/map_files/{addresses.start:x}-{addresses.stop:x}").st_blocks * 512
        except OSError:  # that takes a privilege; the file reaches at least to the view's end
            size = offset + len(addresses)
        sizes[inode] = max(size, sizes.get(inode, 0))
    return sizes


def _open_and_unlinked(device: int) -> dict[int, int]:
    sizes = {}
    for descriptor in system.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            about = system.stat(f"/proc/self/fd/{descriptor}")
            if about.st_dev == device and about.st_nlink == 0:
                sizes[about.st_ino] = about.st_blocks * 512
    return sizes


def _bytes_written() -> int:
    try:
        return int(system.read_bytes("/proc/self/io").split()[3])
    except (OSError, IndexError):
        return 0
