import enum

import numpy as np
import pytest

from pytest_hostmem import nbytes, region
from pytest_hostmem._model.sizes import format_size, parse_size

SIZES = {
    "512 MiB": 512 << 20,
    "1.5gib": 3 << 29,
    "2 GB": 2 * 10**9,
    "512M": 512 << 20,
    " 4 k ": 4096,
    "3kb": 3000,
    "1_000": 1000,
    "1e9": 10**9,
    "1\N{NO-BREAK SPACE}Gi": 1 << 30,
    0: 0,
    np.int64(7): 7,
    2.6: 3,
}


@pytest.mark.parametrize(("text", "size"), SIZES.items())
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "MiB", "1,5 GiB", "1,000", "1.2.3", "-1", "1 XB", "inf", "1e999", True, [1]]
)
def test_what_is_no_size(text):
    with pytest.raises(ValueError, match=r"size|ambiguous|unit"):
        parse_size(text)


def test_sizes_are_shown_with_three_digits():
    shown = [format_size(size) for size in (0, 1023, 1536, 801 << 20, 7.4 * 2**30, 70 << 30)]
    assert shown == ["0 B", "1023 B", "1.5 KiB", "801 MiB", "7.4 GiB", "70 GiB"]


class Vendor(enum.IntEnum):
    BFLOAT16 = 0
    UINT32 = 1


DTYPES = [
    *[(np.float32, 4), (np.dtype("int16"), 2), (np.bool_, 1), (float, 8), (3, 3), (0.5, 0.5)],
    *[("bf16", 2), ("fp8", 1), ("int4", 0.5), ("float8_e4m3fn", 1), ("torch.float64", 8), ("complex64", 8)],
    *[(Vendor.BFLOAT16, 2), (Vendor.UINT32, 4), ("bfloat8_b", 1.0625)],
]


@pytest.mark.parametrize(("dtype", "size"), DTYPES, ids=str)
def test_nbytes_of_a_dtype(dtype, size):
    assert nbytes([4, 8], dtype) == nbytes(32, dtype) == 32 * size


def test_nbytes_of_arrays_and_tensors():
    torch = pytest.importorskip("torch")
    assert nbytes(np.ones((3, 5), np.int16)) == nbytes(torch.ones(3, 5).bfloat16()) == 30
    assert nbytes(torch.Size([3, 5]), torch.float8_e5m2) == 15
    assert (nbytes((), "f32"), nbytes(3, "int4")) == (4, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([4, "flaot32"], "Did you mean 'float32'"),
        ([(2, -1), 4], "negative"),
        ([(1.5,), 4], "ints"),
        ([(2, 2)], "dtype"),
        ([2, "i8"], "bytes in NumPy and bits elsewhere"),
    ],
)
def test_nbytes_says_what_is_wrong(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nbytes(*arguments)


def test_region_is_transparent_while_the_plugin_is_off():
    assert region("copy")(abs)(-2) == 2

    @region("copy")
    def echo():
        yield (yield 1)

    generator = echo()
    assert (next(generator), generator.send(2), list(generator)) == (1, 2, [])
    with pytest.raises(TypeError, match="takes a name"):
        region(abs)
