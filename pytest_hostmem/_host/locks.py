"""File locks as a sign of life: the kernel drops a process's locks however it ends."""

from __future__ import annotations

import sys
from pathlib import Path

_LOCAL = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"})
# The network file systems whose locks reach every node, each with the mount option that says so.
# NFS 3 is left out: without its separate lock service, asking for a lock can hang.
_SHARED = {"nfs4": "local_lock=none", "lustre": "flock", "ceph": "rw"}


def hold(descriptor: int, path: Path) -> bool:
    """Whether everyone who shares the file can now see a lock, until the descriptor is closed."""
    try:
        return _locks_are_shared(path) and _try_lock(descriptor, exclusive=True)
    except OSError:
        return False


def is_held(path: Path) -> bool | None:
    """`None` where another node's lock would not show."""
    try:
        with path.open("rb") as file:
            return not _try_lock(file.fileno(), exclusive=False) if _locks_are_shared(path) else None
    except OSError:
        return None


def _try_lock(descriptor: int, *, exclusive: bool) -> bool:
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _locks_are_shared(path: Path) -> bool:
    if sys.platform != "linux":
        return False
    import psutil

    path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    if not mounts:
        return False
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))  # the last one hides the others
    return mount.fstype in _LOCAL or _SHARED.get(mount.fstype) in mount.opts.split(",")
