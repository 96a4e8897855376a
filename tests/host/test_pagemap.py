import ctypes
import mmap
import sys
from contextlib import closing

import pytest

from pytest_hostmem._devices.cuda.address_space import vendor_code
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


def test_cuda_libraries_code_is_summed_by_family(three_of_eight_pages):
    maps = b"".join(
        b"%x-%x %s 00001000 08:01 42    /opt/my libs/%s\n" % (*three_of_eight_pages, access, name)
        for access, name in [
            (b"r-xp", b"libcublas.so.13"),
            (b"r-xp", b"libcublasLt.so.13"),
            (b"r--p", b"libcudnn.so.9"),
            (b"r-xp", b"libtorch_cpu.so"),
        ]
    )
    with closing(PageMap()) as pages:
        assert vendor_code(pages, maps) == {"cublas": 6 * PAGE}
    assert list(vendor_code(pages, maps)) == ["any"]
