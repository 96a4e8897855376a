"""The formula that is learned from made-up sweeps."""

import itertools
import random

import pytest
from harness import KiB, MiB
from records import case, judged

from pytest_hostmem import nbytes
from pytest_hostmem._host.privacy import PublicText
from pytest_hostmem._model.place import Blocks, Part, Site
from pytest_hostmem._plugin.parameters import factors, plain
from pytest_hostmem._report.terminal import summary
from pytest_hostmem._verdicts.checks import allowance

PUBLIC = PublicText(file=__file__)

SHAPES = [(512, 1024), (1024, 1024), (4096, 1024), (2048, 4096)]
DTYPES = ["float16", "float32"]


def sweep(sites_of, holes=0, **axes):
    """`sites_of` gives each line's bytes. Checks that the marker holds for all but the outliers."""
    noise = random.Random(0)
    cases = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    tests = []
    for index, params in enumerate(cases):
        sites = tuple(
            Site("input", size, "t.py", 1, code, beneath=(Part(size, blocks=(Blocks(1, size),)),))
            for code, size in sites_of(**params).items()
        )
        live = sum(site.bytes for site in sites) + noise.randrange(128 * KiB)
        described = {
            "params": {name: plain(value, PUBLIC) for name, value in params.items()},
            "factors": factors(params, PUBLIC),
        }
        peak = live * (1 + noise.uniform(0, holes)) / MiB
        tests.append(case(f"t[{index}]", peak, live_peak=live, sites=sites, **described))
    run = judged(*tests)
    for model in run.models:
        keys = eval(model.marker.replace("@pytest.mark.hostmem", "dict"), {"nbytes": nbytes})
        if isinstance(keys.get("tolerance"), str):
            keys["tolerance"] = float(keys["tolerance"].removesuffix("%")) / 100
        if callable(formula := keys["expected"]):
            for test, params in zip(tests, cases, strict=True):
                expected = formula(**{name: params[name] for name in formula.__code__.co_varnames})
                assert test.peak <= allowance(keys, expected) or test.nodeid in str(run.findings)
    return run


def formula(run):
    (model,) = run.models
    return model.marker.partition(": ")[2].removesuffix(")")


def test_a_dtype_that_all_cases_share_is_named():
    run = sweep(
        lambda shape, dtype: dict.fromkeys("ab", nbytes(shape, dtype)), shape=SHAPES, dtype=["float32"]
    )
    assert formula(run) == "2 * nbytes(shape, dtype)"


def test_a_dtype_that_is_no_parameter_is_read_from_the_sites():
    run = sweep(lambda shape: {f"{f}(shape, np.float32)": nbytes(shape, 4) for f in "ab"}, shape=SHAPES)
    assert formula(run) == '2 * nbytes(shape, "float32")'


def test_tensors_of_two_dtypes_are_counted_in_whole_copies():
    run = sweep(
        lambda shape: {"ones(float32)": nbytes(shape, 4), "to(float64)": nbytes(shape, 8)}, shape=SHAPES
    )
    assert formula(run) == '3 * nbytes(shape, "float32")'


def test_separate_extents_become_a_shape():
    run = sweep(
        lambda rows, cols, dtype, seed: {"ones(rows, cols)": 3 * nbytes((rows, cols), dtype)},
        rows=[512, 1024, 4096],
        cols=[2048],
        dtype=DTYPES,
        seed=[128],
    )
    assert formula(run) == "3 * nbytes((rows, cols), dtype)"


@pytest.mark.parametrize(
    ("fixed", "expected"), [(0, "lambda dtype: nbytes(8 * 2**20, dtype)"), (400, '"416 MiB"')]
)
def test_a_sweep_of_dtypes_alone(fixed, expected):
    run = sweep(
        lambda dtype, seed: {"f()": fixed * MiB + nbytes(8 * MiB, dtype)}, dtype=DTYPES, seed=range(4)
    )
    assert run.models[0].marker == f"@pytest.mark.hostmem(expected={expected})"


def test_an_all_gather_with_a_float64_comparison():
    def sites(shape, dtype, devices):
        own = nbytes(shape, dtype)
        return {"make()": own, "gather()": devices * own} | {
            f"{x}.astype(float64)": nbytes(shape, 8) for x in "ab"
        }

    run = sweep(sites, shape=SHAPES, dtype=DTYPES, devices=[2, 4, 8])
    assert sorted(formula(run).replace("(1 + ", "(1+").split(" + ")) == [
        "(1+devices) * nbytes(shape, dtype)",
        '2 * nbytes(shape, "float64")',
    ]
    assert run.findings == ()


@pytest.mark.parametrize(("values", "term"), [([False, True], "mode"), (["add", "sort"], "(mode == 'sort')")])
def test_a_flag_or_a_name_that_adds_a_copy(values, term):
    def sites(shape, dtype, mode):
        return {"make()": nbytes(shape, dtype), "more()": 3 * nbytes(shape, dtype) * (mode == values[1])}

    run = sweep(sites, shape=SHAPES, dtype=DTYPES, mode=values)
    assert formula(run) == f"nbytes(shape, dtype) + 3 * {term} * nbytes(shape, dtype)"


def test_the_live_peak_is_fitted_and_the_tolerance_covers_the_heaps_holes():
    run = sweep(lambda shape, dtype: {"f()": 8 * nbytes(shape, dtype)}, holes=0.9, shape=SHAPES, dtype=DTYPES)
    assert formula(run).startswith("8 * nbytes(shape, dtype), tolerance=")


def test_paths_that_no_parameter_tells_apart_get_a_ceiling_and_no_finding():
    copies = {object(): count for count in (2, 3, 4, 5)}
    run = sweep(lambda shape, op: {"f(float32)": copies[op] * nbytes(shape, 4)}, shape=SHAPES, op=copies)
    assert (formula(run), run.findings) == ('5 * nbytes(shape, "float32")', ())


@pytest.mark.parametrize("values", [range(3000), [f"case {n}" for n in range(3000)]], ids=["ints", "names"])
@pytest.mark.parametrize("usual", [0, MiB])
def test_one_large_case_among_thousands_is_an_outlier(values, usual):
    run = sweep(lambda n: {"f()": 150 * MiB if n == values[1717] else usual}, n=values)
    assert [(f.kind, f.subject) for f in run.findings] == [("outlier", "test_it.py::t[1717]")]


def test_one_large_setting_beside_a_constant_is_no_square():
    sizes = {
        0: (32, 16),
        1: (256, 16),
        2: (256, 16),
        3: (512, 16),
        4: (1024, 16),
        5: (1024, 30),
        6: (4096, 30),
    }
    tests = [
        case(f"t[{n}]", mib, live_peak=mib * MiB, params={"block": block}, factors={"block": block})
        for n, (block, mib) in sizes.items()
    ]
    assert judged(*tests).findings == ()


def test_a_case_that_is_large_in_two_extents_at_once_is_none():
    sizes = [1, 2, 3, 4, 5, 6000]
    assert sweep(lambda m, n: {"f()": 4 * m * n}, m=sizes, n=sizes).findings == ()


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ([64, 128], "fewer than 4 cases"),
        ([1, 1, 2, 2], "so small"),
        ([8, 30, 100, 400, 900], "no parameter that differs is a number"),
    ],
)
def test_verbose_says_why_there_is_no_marker(sizes, reason):
    ops = {object(): size for size in sizes}
    run = sweep(lambda op: {"f()": ops[op] * MiB}, op=ops)
    (line,) = [line for line in summary(run, verbosity=1) if line.startswith("no marker for test_it.py::t: ")]
    assert reason in line and line not in summary(run)


def test_a_number_that_only_picks_a_path_is_no_size():
    copies = {1: 1, 2: 3, 3: 3, 5: 3, 8: 8}
    run = sweep(lambda shape, p: {"f(float32)": copies[p] * nbytes(shape, 4)}, shape=SHAPES, p=copies)
    assert all("shape, p" not in model.marker for model in run.models)
    counted = sweep(lambda shape, p: {"f(float32)": p * nbytes(shape, 4)}, shape=SHAPES, p=copies)
    assert formula(counted) == 'p * nbytes(shape, "float32")'


def test_a_few_holes_in_one_run_leave_room_for_many_in_the_next():
    run = sweep(lambda shape: {"f(float32)": 16 * nbytes(shape, 4)}, holes=0.1, shape=SHAPES)
    assert formula(run).endswith(("tolerance=1", 'tolerance="125%"'))
