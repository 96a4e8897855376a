import ctypes
import mmap
import sys
from contextlib import ExitStack, closing

import pytest
from pytest_hostmem._devices.cuda.address_space import read_maps, vendor_code

from pytest_hostmem._host.pagemap import PageMap

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

PAGE = mmap.PAGESIZE


@pytest.fixture
def three_of_eight_pages():
    """The start and the end of a mapping."""
    with mmap.mmap(-1, 8 * PAGE, flags=mmap.MAP_PRIVATE) as memory:
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for page in (0, 3, 7):
            memory[page * PAGE] = 1
        yield start, start + len(memory)


def test_only_touched_pages_count(three_of_eight_pages):
    start, end = three_of_eight_pages
    with closing(PageMap()) as pages:
        assert pages.resident(start, end) == 3 * PAGE
        assert pages.resident(start + PAGE, end - PAGE) == PAGE


def test_cuda_libraries_code_is_summed_by_family_with_pagemap_or_without(tmp_path):
    folder = tmp_path / "my libs"
    folder.mkdir()
    code = mmap.PROT_READ | mmap.PROT_EXEC
    files = {"libnccl.so.2": code, "libncclnet.so": code, "libcudnn.so": mmap.PROT_READ, "libtorch.so": code}
    with ExitStack() as stack:
        for name, access in files.items():
            (folder / name).write_bytes(b"x" * PAGE)
            with (folder / name).open("rb") as file:
                view = mmap.mmap(file.fileno(), PAGE, flags=mmap.MAP_PRIVATE, prot=access)
            assert stack.enter_context(view)[0] == ord("x")
        maps = b"\n".join(line for line in read_maps().splitlines() if b"my libs" in line)
        with closing(PageMap()) as pages:
            assert vendor_code(pages, maps) == {"nccl": 2 * PAGE}
            with_pagemap = vendor_code(pages, read_maps())
        assert vendor_code(pages, b"")["nccl"] == with_pagemap["nccl"]
