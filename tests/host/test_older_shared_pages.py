"""Whether mapped files on a tmpfs were in RAM before."""

import mmap
import os
import re
import tempfile

import pytest
from harness import MiB

from pytest_hostmem._host import tmpfs


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")
def test_a_new_file_is_not_older_although_as_much_was_freed(monkeypatch):
    monkeypatch.setattr(tmpfs, "_OTHER_SHARED_MEMORY", re.compile(b"(?!)"))  # other tests may have left some
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        files = tmpfs.TmpfsFiles([folder + "/"])
        with open(f"{folder}/tensor", "w+b") as file:
            file.write(bytes(32 * MiB))
            file.flush()
            with mmap.mmap(file.fileno(), 0):
                assert not files.explain_shared_pages(32 * MiB)
                assert tmpfs.TmpfsFiles([folder + "/"]).explain_shared_pages(32 * MiB)
