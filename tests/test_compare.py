import contextlib
import json
import math
import sys
import warnings

import numpy as np
import pytest
from harness import MiB

from pytest_hostmem import _chunks
from pytest_hostmem.compare import assert_close, assert_pcc, pcc, stats

torch = pytest.importorskip("torch")

SHAPES = [(), (0,), (3, 0, 2), (1,), (50,), (7, 9), (2, 3, 40), (40, 3, 2)]
SPECIALS = [math.nan, math.inf, -math.inf, 0.0]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Small arrays then cross many chunk borders."""
    monkeypatch.setattr(_chunks, "CHUNK_ELEMENTS", 16)


def passes(check, *args, **options):
    try:
        check(*args, **options)
    except AssertionError:
        return False
    return True


def near_misses(floating):
    """Pairs of float64 arrays that differ in one element by anything from nothing to much, and tolerances."""
    rng = np.random.default_rng(0)
    for _ in range(200):
        expected = np.array(rng.uniform(1, 100, SHAPES[rng.integers(len(SHAPES))]))
        actual = expected.copy()
        if expected.size:
            at = rng.integers(expected.size)
            actual.flat[at] *= 1 + 10 ** rng.uniform(-9, 0) / 5
            if floating and rng.random() < 0.3:
                actual.flat[at], expected.flat[at] = rng.choice(SPECIALS, 2)
        tolerances = {} if rng.random() < 0.6 else {"rtol": 1e-3, "atol": 1e-4}
        yield actual, expected, {"equal_nan": bool(rng.random() < 0.5), **tolerances}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "int8", "uint64"])
def test_arrays_get_numpys_verdict(dtype):
    verdicts = set()
    for actual, expected, options in near_misses("int" not in dtype):
        actual, expected = actual.astype(dtype).T, expected.astype(dtype).T
        with np.errstate(all="ignore"):
            verdict = passes(np.testing.assert_allclose, actual, expected, **options)
        assert passes(assert_close, actual, expected, **options) == verdict, (actual, expected, options)
        verdicts.add(verdict)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float32", "float64", "complex64", "complex128", "int8", "int64"]
)
def test_tensors_get_torchs_verdict(dtype):
    verdicts = set()
    for actual, expected, options in near_misses("int" not in dtype):
        actual, expected = (
            torch.from_numpy(array.T).to(getattr(torch, dtype)) for array in (actual, expected)
        )
        verdict = passes(torch.testing.assert_close, actual, expected, **options)
        assert passes(assert_close, actual, expected, **options) == verdict, (actual, expected, options)
        verdicts.add(verdict)
    assert verdicts == {True, False}


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.float8_e4m3fn])
def test_types_with_little_arithmetic_are_compared_exactly(dtype):
    values = (torch.arange(40) % 2).to(dtype)
    assert_close(values, values.clone())
    with pytest.raises(AssertionError, match="20 of 40"):
        assert_close(values, torch.ones(40).to(dtype))
    assert pcc(values, values) == pytest.approx(1)


def test_the_message_counts_and_places_the_mismatches():
    expected = np.ones((5, 4, 10))
    actual = expected.copy()
    actual[1, 2, 3], actual[3, 0, 9], actual[4, 3, 0] = 1.5, 9, math.nan
    for convert in (np.asarray, torch.from_numpy):
        with pytest.raises(AssertionError) as error:
            assert_close(convert(actual), convert(expected), rtol=0.01, atol=0)
        assert str(error.value).splitlines() == [
            "3 of 200 elements (1.5%) are not close (rtol=0.01, atol=0).",
            "First mismatch at (1, 2, 3): actual 1.5, expected 1.0",
            "Greatest difference 8 at (3, 0, 9): actual 9.0, expected 1.0",
            "Mismatches with a NaN: 1. Two NaNs match only with equal_nan=True.",
        ]


def test_shapes_must_match_but_numpy_spreads_a_scalar():
    assert_close(np.full((9, 9), 2.0), 2)
    assert_close([1, 2], (1.0, 2.0))
    assert not passes(assert_close, np.arange(40), 0)
    assert not passes(assert_close, torch.ones(3), torch.tensor(1.0))
    with pytest.raises(AssertionError, match=r"actual is \(2, 3\), expected is \(3,\)"):
        assert_close(np.ones((2, 3)), np.ones(3))


def test_tensors_of_two_dtypes_are_compared_on_request():
    golden = torch.linspace(1, 2, 100, requires_grad=True)
    with pytest.raises(AssertionError, match="check_dtype=False"):
        assert_close(golden.bfloat16(), golden)
    assert_close(golden.bfloat16(), golden, check_dtype=False)
    assert not passes(assert_close, golden.bfloat16() * 1.1, golden, check_dtype=False)


def test_a_tensor_and_an_array_use_the_tensors_tolerances():
    golden = np.linspace(1, 2, 100)
    out = torch.from_numpy(golden).bfloat16()
    assert_close(out, golden)
    assert not passes(assert_close, out, golden * 1.1)
    assert pcc(out, golden) == pytest.approx(np.corrcoef(out.double().numpy(), golden)[0, 1])


def test_containers_get_torchs_verdict():
    ones = torch.ones(3)
    pairs = [
        ({"a": ones, "b": [ones[:2], (ones,)]}, {"b": [ones[:2], (ones,)], "a": ones + 1e-6}),
        ({"a": ones}, {"a": ones, "b": ones}),
        ([ones, ones], [ones]),
        ([ones, ones], [ones, ones.long()]),
        ([ones, ones[:1]], [ones, 2 * ones[:1]]),
    ]
    verdicts = [passes(assert_close, *pair) for pair in pairs]
    assert verdicts == [passes(torch.testing.assert_close, *pair) for pair in pairs] == [True] + [False] * 4
    with pytest.raises(AssertionError, match=r"\['b'\]\[1\] 3 of 3"):
        assert_close({"b": [ones, ones]}, {"b": [ones, -ones]})


def test_no_number_is_spread_over_an_item_of_a_container():
    row = np.ones(3)
    for pair in [([row, 2 * row], np.array([1.0, 2.0])), ([row, 1.0], [1.0, row]), ({"a": row}, {"a": 1.0})]:
        assert not passes(assert_close, *pair)
    assert_close([row, row], np.ones((2, 3)))
    assert not passes(assert_close, [torch.ones(3).double()], torch.ones(1, 3))


def test_masked_elements_match():
    masked = np.ma.masked_greater(np.arange(40.0), 30)
    assert_close(masked, np.minimum(np.arange(40.0), 30))
    with pytest.raises(AssertionError, match="30 of 40"):
        assert_close(masked, np.zeros(40))


def test_wrong_calls_say_what_to_do():
    with pytest.raises(ValueError, match="negative"):
        assert_close(1, 1, rtol=-1)
    with pytest.raises(TypeError, match="to_dense"):
        assert_close(torch.eye(2).to_sparse(), torch.eye(2))
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(3, 2\)"):
        pcc(np.ones((2, 3)), np.ones((3, 2)))


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int16", "complex128"])
def test_pcc_equals_corrcoef_and_leaves_its_inputs_alone(convert, dtype):
    rng = np.random.default_rng(1)
    a = rng.normal(0, 30, (6, 50, 3)) * (1 + 2j if "complex" in dtype else 1)
    a, b = a.astype(dtype), (a + rng.normal(5, 20, a.shape)).astype(dtype)
    before = a.copy()
    truth = np.corrcoef(a.ravel(), b.ravel())[0, 1].real
    assert pcc(convert(a.T), convert(b.T)) == pytest.approx(truth, abs=1e-12)
    assert pcc(convert(a[None]), convert(b)) == pytest.approx(truth, abs=1e-12)
    assert (a == before).all()


@pytest.mark.parametrize(("offset", "scale"), [(1e15, 1), (0, 1e300), (0, 1e-300)])
def test_pcc_is_stable_at_any_offset_and_scale(offset, scale):
    rng = np.random.default_rng(2)
    a = rng.integers(0, 10, 1000).astype(float)
    b = a + rng.integers(0, 10, 1000)
    assert pcc(a * scale + offset, b * scale + offset) == pytest.approx(np.corrcoef(a, b)[0, 1], abs=1e-12)


@pytest.mark.parametrize("values", [[], [1.0], [0.1] * 99, [1, 2, math.nan], [1, 2, math.inf]])
def test_an_undefined_pcc_is_nan_without_a_warning(values):
    with warnings.catch_warnings(action="error"):
        assert math.isnan(pcc(np.array(values), np.arange(len(values))))
        assert math.isnan(pcc(torch.arange(len(values)), torch.tensor(values)))


def test_pcc_follows_a_scale_that_changes_from_chunk_to_chunk():
    rng = np.random.default_rng(3)
    a = rng.normal(size=320) * np.repeat([0, 1e-3, 1, 1e-9, 30], 64)
    b = a + rng.normal(size=320) * np.repeat([0, 0, 5, 1, 9], 64)
    assert pcc(a * 1e-300, b * 1e300) == pytest.approx(np.corrcoef(a, b)[0, 1], abs=1e-12)


libraries = pytest.mark.parametrize("convert", [np.array, torch.tensor], ids=["numpy", "torch"])


@libraries
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_stats_agree_with_the_whole_arrays(convert, dtype):
    rng = np.random.default_rng(4)
    for _ in range(30):
        expected = rng.normal(size=(9, 11)).astype(dtype)
        actual = (expected + rng.normal(0, 0.1, expected.shape)).astype(dtype)
        at = rng.choice(99, 40, replace=False)
        actual.flat[at[:30]] = expected.flat[at[:30]] = rng.choice(SPECIALS, 30)
        actual.flat[at[30:33]], expected.flat[at[32:35]] = math.inf, math.nan
        finite = np.isfinite(actual) & np.isfinite(expected)
        x, y = actual[finite].astype(complex), expected[finite].astype(complex)
        found = stats(convert(actual).T, convert(expected).T)
        assert found.nonfinite_mismatches == 5
        assert (found.pcc, found.max_abs, found.max_rel) == pytest.approx(
            (np.corrcoef(x, y)[0, 1].real, abs(x - y).max(), (abs(x - y)[y != 0] / abs(y[y != 0])).max())
        )


def test_stats_at_the_edges():
    assert stats([1.0, 2.0], [0.0, 2.0]).max_rel == math.inf
    assert stats(np.uint8([0, 9]), np.uint8([255, 9])).max_abs == 255
    nothing = stats([math.nan], [math.nan])
    assert math.isnan(nothing.pcc) and (nothing.max_abs, nothing.nonfinite_mismatches) == (0, 0)


CAUSAL = np.where(np.tri(12, dtype=bool), np.arange(144.0).reshape(12, 12), -math.inf)


@libraries
@pytest.mark.parametrize(
    ("actual", "expected", "options", "failure"),
    [
        (CAUSAL * 1.01, CAUSAL, {}, None),
        (np.triu(np.full((9, 9), -math.inf), 1),) * 2 + ({}, None),
        (CAUSAL, CAUSAL, {"minimum": 1}, None),
        ([0.0] * 40, [0.0] * 40, {}, None),
        ([math.nan] * 3, [math.nan] * 3, {}, None),
        ([], [], {}, None),
        (2.0, [[2.0]], {}, None),
        ([1.0], [1.001], {"rtol": 0.01}, None),
        ([1.0], [1.001], {}, "no correlation"),
        ([0.0] * 3, [1.0, 2.0, 3.0], {}, "3 of 3 elements"),
        (CAUSAL.T, CAUSAL, {}, r"132 of 144 .*\nFirst mismatch at \(0, 1\): actual 12.0, expected -inf"),
        ([1.0, 2.0, math.inf], [1.0, 2.0, -math.inf], {}, "1 of 3"),
        ([1.0, 2.0, math.nan], [1.0, 2.0, math.inf], {}, "1 of 3"),
        ([1.0, 3.0, 2.0], [1.0, 2.0, 3.0], {"atol": 9}, r"is 0.5\d*, below the minimum of 0.99"),
        ([1.0, 3.0, 2.0], [1.0, 2.0, 3.0], {"minimum": 0.4}, None),
        ([1.0, 2.0], [1.0, 2.0, 3.0], {}, "shapes differ"),
    ],
)
def test_assert_pcc(convert, actual, expected, options, failure):
    ends = pytest.raises(AssertionError, match=failure) if failure else contextlib.nullcontext()
    with warnings.catch_warnings(action="error"), ends:
        assert_pcc(convert(actual), convert(expected), **options)


@pytest.mark.parametrize("options", [{"minimum": 99}, {"minimum": math.nan}, {"rtol": -1}])
def test_assert_pcc_refuses_a_bound_that_means_nothing(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        assert_pcc([1, 2], [1, 2], **options)


@pytest.mark.parametrize("function", [assert_close, assert_pcc, pcc, stats])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (["1", "2"], "dtype <U1"),
        (np.array([1, 2], "datetime64[s]"), "datetime64"),
        (np.zeros(2, [("x", "f4")]), "each field"),
        ([1, None], "NoneType"),
        ({"logits": 1}, "dict"),
    ],
)
def test_what_is_not_numeric_is_refused_by_name(function, value, cause):
    with pytest.raises(TypeError, match=f"only numeric arrays.*{cause}"):
        function(np.ones(2), value)


def test_pythons_own_numbers_are_numeric():
    assert pcc([2**70, 2**71, 2**72], np.array([1, 2, 4], object)) == pytest.approx(1)


def test_importing_it_imports_no_array_library(suite):
    code = "import sys, pytest_hostmem.compare; print({'numpy', 'torch'} & set(sys.modules))"
    assert suite.command(sys.executable, "-c", code).out.strip() == "set()"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's high-water mark")
@pytest.mark.parametrize(
    "make",
    [
        "import numpy as np; a = np.arange(1 << 25, dtype='float32').reshape(2, -1).T; b = a + 1",
        "import numpy as np; a = np.arange(1 << 23, dtype='complex128'); b = a + 1",
        "import torch; a = torch.empty(2, 1 << 24, dtype=torch.bfloat16).uniform_().T; b = a + 1",
    ],
    ids=["numpy-transposed", "numpy-complex", "torch-bfloat16"],
)
def test_first_calls_need_at_most_64_mib_even_when_everything_differs(suite, make):
    script = f"""
        import pathlib, re
        from pytest_hostmem.compare import assert_close, assert_pcc, pcc, stats
        {make}
        def status(name):
            text = pathlib.Path("/proc/self/status").read_text()
            return 1024 * int(re.search(name + r":\\s+(\\d+)", text)[1])
        start = status("VmRSS")
        assert status("VmHWM") - start < 32 << 20
        assert pcc(a, b) > 0.99
        assert_close(a, a)
        assert stats(a, b).max_abs > 0.5
        a[::1000] = b[::1000] = float('-inf')
        assert_pcc(a, b)
        try:
            assert_close(a, b, rtol=0, atol=0)
        except AssertionError:
            print(status("VmHWM") - start)
    """
    result = suite.command(sys.executable, suite.write(script, "measure.py"))
    assert result.code == 0, result.out
    assert json.loads(result.out) < 64 * MiB
