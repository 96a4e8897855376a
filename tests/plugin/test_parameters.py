"""Describing a case's parameters: what is said, and that none of the user's code runs for it."""

import collections
import dataclasses
import enum
import fractions
import types
import typing

import numpy as np
import pytest

from pytest_hostmem._host.privacy import PublicText
from pytest_hostmem._plugin.parameters import factors, plain

PUBLIC = PublicText(nodeid="y" * 999, file=__file__)


class Layout(enum.IntEnum):
    BFLOAT16 = 3


@dataclasses.dataclass
class Config:
    shape: tuple
    dtype: str = "int16"
    shared: typing.ClassVar[int] = 7


@dataclasses.dataclass(slots=True)
class Slotted:
    rows: int


class Spec:
    shape, dtype = (4, 8), "float32"


class Plain:
    def __init__(self):
        self.rows, self.name, self._calls, self.is_causal = 4, "a", 9, True


Case = collections.namedtuple("Case", "rows name")


def described(value):
    return plain(value, PUBLIC), factors({"x": value}, PUBLIC)


@pytest.mark.parametrize(
    ("value", "text", "sizes"),
    [
        (3, 3, {"x": 3}),
        ("bf16", "bf16", {"nbytes(1, x)": 2}),
        ("y" * 999, "y" * 77 + "...", {}),
        (b"ab", "b'ab'", {}),
        (1j, "1j", {}),
        (fractions.Fraction(1, 2), "1/2", {}),
        ((2, 3), [2, 3], {"nbytes(x, 1)": 6, "x[0]": 2, "x[1]": 3}),
        (list(range(99)), "<list of 99>", {}),
        ({"n": 2, 1: {3}}, {"n": 2, "1": [3]}, {"x['n']": 2}),
        (Layout.BFLOAT16, "Layout.BFLOAT16", {"nbytes(1, x)": 2}),
        (Config((5,)), {"shape": [5], "dtype": "int16"}, {"nbytes(x.shape, 1)": 5, "nbytes(1, x.dtype)": 2}),
        (Slotted(4), {"rows": 4}, {"x.rows": 4}),
        (Case(4, "a"), {"rows": 4, "name": "a"}, {"x.rows": 4}),
        (types.SimpleNamespace(rows=4), {"rows": 4}, {"x.rows": 4}),
        (Plain(), "<Plain>", {"x.rows": 4}),
        (Spec(), "<Spec (4, 8) float32>", {"nbytes(x)": 128}),
        (float, "float", {"nbytes(1, x)": 8}),
        (len, "len", {}),
        (np, "numpy", {}),
        (object(), "<object>", {}),
        (np.int64(7), "7", {"x": 7}),
        (np.float64(0.5), "0.5", {"x": 0.5}),
        (np.float16, "float16", {"nbytes(1, x)": 2}),
        (np.dtype("int32"), "int32", {"nbytes(1, x)": 4}),
        (np.ones((2, 3), np.int16), "<ndarray (2, 3) int16>", {"nbytes(x)": 12}),
        (np.ma.ones(3), "<MaskedArray (3,) float64>", {"nbytes(x)": 24}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_descriptions(value, text, sizes):
    assert described(value) == (text, sizes)


def test_jax_arrays_and_dtypes():
    jnp = pytest.importorskip("jax.numpy")
    assert described(jnp.ones((2, 3), jnp.bfloat16)) == ("<ArrayImpl (2, 3) bfloat16>", {"nbytes(x)": 12})
    assert described(jnp.bfloat16) == ("bfloat16", {"nbytes(1, x)": 2})


def spying(base, calls):
    """A subclass that notes every way of being asked something, as does its metaclass."""

    def hooks(parent, names):
        def hook(name):
            def note(*args):
                calls.append(name)
                return getattr(parent, name)(*args)

            return note

        return {f"__{name}__": hook(f"__{name}__") for name in names.split()}

    common = "getattribute getattr repr str eq hash bool len iter format "
    meta = type("Meta", (type(base),), hooks(type(base), common + "instancecheck subclasscheck"))
    names = ("shape", "dtype", "name", "itemsize", "items", "_fields", "__class__", "__dict__")
    properties = {name: property(lambda self, name=name: calls.append(name)) for name in names}
    return meta("Spy", (base,), properties | hooks(base, common + "getitem int float index abs lt"))


@pytest.mark.parametrize(
    ("base", "arguments", "text"),
    [
        (object, (), "<Spy>"),
        (int, (3,), "3"),
        (float, (0.5,), "0.5"),
        (str, ("bf16",), "bf16"),
        (bytes, (b"a",), "b'a'"),
        (tuple, ((1, 2),), [1, 2]),
        (list, ([1, 2],), [1, 2]),
        (frozenset, ([1],), [1]),
        (dict, ({"a": 1},), {"a": 1}),
        (types.SimpleNamespace, (), {}),
        (Slotted, (4,), {"rows": 4}),
        (fractions.Fraction, (1, 2), "<Spy>"),
        (np.ndarray, ((2, 3),), "<Spy (2, 3) float64>"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_none_of_the_users_code_runs(base, arguments, text):
    calls = []
    kind = spying(base, calls)
    value = kind(*arguments)
    holder = type("Holder", (), {"shape": value, "dtype": value, "itemsize": value})()
    calls.clear()
    assert (plain(value, PUBLIC), plain(kind, PUBLIC)) == (text, "Spy")
    for each in (value, kind, [value, kind], {"key": value}, Config(value, kind), holder):
        described(each)
    assert calls == []


def test_an_enums_own_name_is_not_asked_for():
    class Precision(enum.Enum):
        FP32 = 1
        name = property(lambda self: pytest.fail("asked"))

    assert described(Precision.FP32) == ("Precision.FP32", {"nbytes(1, x)": 4})


def test_torch_is_described_unseen_by_subclasses_and_modes():
    torch = pytest.importorskip("torch")
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            pytest.fail("seen by a subclass")

    class Lazy(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            pytest.fail("asked for its sizes")

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *args, **kwargs):
            pytest.fail("seen by a function mode")

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, *args, **kwargs):
            pytest.fail("seen by a dispatch mode")

    tensor = torch.ones(2, 3, dtype=torch.bfloat16)
    lazy = torch.Tensor._make_wrapper_subclass(Lazy, (2,), dispatch_sizes_strides_policy="sizes")
    values = [tensor, torch.nn.Parameter(tensor), tensor.as_subclass(Watched), lazy, torch.int16]
    values += [torch.Size([5]), torch.device("cpu"), torch._C._onnx.TensorProtoDataType.FLOAT16]
    with Functions(), Operators():
        found = [described(value) for value in values]
    assert found == [
        *[
            (f"<{name} (2, 3) torch.bfloat16>", {"nbytes(x)": 12})
            for name in ("Tensor", "Parameter", "Watched")
        ],
        ("<Lazy>", {}),
        ("torch.int16", {"nbytes(1, x)": 2}),
        ([5], {"nbytes(x, 1)": 5}),
        ("cpu", {}),
        ("<TensorProtoDataType>", {"nbytes(1, x)": 2}),
    ]


def test_a_parameter_that_skips_when_asked_ends_as_without_the_plugin(suite):
    suite.write("""
        class Dataset:
            dtype = "float32"
            shape = property(lambda self: pytest.skip("not downloaded"))

        @pytest.mark.parametrize("data", [Dataset()])
        def test_shape(data): assert data.shape

        def test_after(): pass
    """)
    result = suite.measure()
    assert (result.counts, result.tests[0]["params"]) == ({"passed": 1, "skipped": 1}, {"data": "<Dataset>"})
