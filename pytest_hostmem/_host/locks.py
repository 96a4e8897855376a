"""File locks as a sign of life: the kernel drops a process's locks however it ends."""

from __future__ import annotations

from pathlib import Path

from .mounts import mount_of

_LOCAL = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"})
# The network file systems whose locks reach every node, each with the mount option that says so.
# NFS 3 is left out: without its separate lock service, asking for a lock can hang.
_SHARED = {"nfs4": "local_lock=none", "lustre": "flock", "ceph": "rw"}


def hold(descriptor: int, path: Path) -> bool:
    """Locks the file until the descriptor is closed. Returns whether everyone who shares the file can see the lock."""
    try:
        return _locks_are_shared(path) and _try_lock(descriptor, exclusive=True)
    except OSError:
        return False


def is_held(path: Path) -> bool | None:
    """Whether the file is locked, or `None` if another node's lock would not show."""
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
    mount = mount_of(str(path))
    return mount is not None and (mount.kind in _LOCAL or _SHARED.get(mount.kind) in mount.options)
