"""Seeded properties of the verdicts, on made-up series."""

import itertools

from harness import KiB, MiB
from hypothesis import given, settings
from hypothesis import strategies as st
from records import run_of

from pytest_hostmem._host.privacy import PublicText
from pytest_hostmem._model.edges import Edge, Via
from pytest_hostmem._model.holder import Holder
from pytest_hostmem._model.place import CATEGORIES, Site
from pytest_hostmem._model.records import Kept, Policy, Run, TestRecord
from pytest_hostmem._plugin.parameters import factors, plain
from pytest_hostmem._report.judging import judge
from pytest_hostmem._report.terminal import summary

PUBLIC = PublicText(file=__file__)

seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)


def sweep(peak_of, **axes):
    cases = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    tests = (
        TestRecord(
            f"t.py::t[{index}]",
            "t.py::t",
            "passed",
            peak=round(peak_of(index, **case)),
            params={name: plain(value, PUBLIC) for name, value in case.items()},
            factors=factors(case, PUBLIC),
        )
        for index, case in enumerate(cases)
    )
    return judge(Run(tests=tuple(tests)))


SHAPES = [(1024, 1024), (2048, 1024), (4096, 1024), (2048, 4096)]
ITEM = {"bf16": 2, "float32": 4}


@seeded
@given(st.integers(2, 8), st.randoms(use_true_random=False), st.none() | st.integers(24, 47))
def test_the_model_ignores_seeds_and_finds_the_one_outlier(copies, random, odd):
    def peak(index, shape, dtype, devices, seed):
        size = (1 + devices) * shape[0] * shape[1] * ITEM[dtype]
        return copies * size * random.uniform(0.96, 1.04) * (4 if index == odd else 1)

    run = sweep(peak, shape=SHAPES, dtype=list(ITEM), devices=[1, 2, 8], seed=[7, 1234])
    assert [model.size for model in run.models] == ["(1 + devices) * nbytes(shape, dtype)"]
    assert [finding.subject for finding in run.findings] == ([] if odd is None else [f"t.py::t[{odd}]"])


@seeded
@given(st.randoms(use_true_random=False))
def test_peaks_that_follow_no_parameter_give_no_model(random):
    peaks = [8 * 1.3**n * MiB for n in range(18)]
    random.shuffle(peaks)
    run = sweep(lambda index, **_: peaks[index], axis=[0, 1], block=[16, 32, 64], seed=[1, 2, 3])
    assert run.findings == ()


def test_an_operation_that_always_needs_more_is_no_outlier():
    copies = {"add": 2, "mul": 2, "neg": 2, "exp": 2, "abs": 2, "sin": 2, "sort": 9}
    assert (
        sweep(lambda _, op, shape: copies[op] * shape[0] * shape[1] * 4, op=copies, shape=SHAPES).findings
        == ()
    )
    assert sweep(lambda _, op: copies[op] * 32 * MiB, op=copies).findings == ()


def test_the_square_of_one_extent_is_scaling():
    run = sweep(lambda _, shape: shape[0] ** 2 * 4, shape=[(n, 8) for n in (512, 1024, 2048, 3072, 4096)])
    assert [finding.kind for finding in run.findings] == ["scaling"]


def test_a_floor_and_then_a_line_is_no_scaling():
    assert sweep(lambda _, n: max(16 * MiB, 300 * KiB * n), n=range(16, 144, 16)).findings == ()
    curved = sweep(lambda _, n: 16 * MiB + 11 * n**3, n=range(16, 144, 16))
    assert [finding.kind for finding in curved.findings] == ["scaling"]


def test_close_sizes_that_are_padded_alike_hide_no_square():
    run = sweep(lambda _, n: 4 * (-n // 128 * 128) ** 2, n=[1000, 2000, 4000, 4999, 5000, 5001])
    assert [finding.kind for finding in run.findings] == ["scaling"]


def test_sizes_inside_dicts_and_as_separate_ints():
    run = sweep(
        lambda _, rows, cfg: rows * cfg["width"] * 8,
        rows=[512, 2048, 4096],
        cfg=[{"width": 1024}, {"width": 4096}],
    )
    assert (
        run.models[0].marker.endswith("8 * rows * cfg['width'])")
        or "cfg['width'] * rows" in run.models[0].marker
    )


sizes = st.sampled_from([0, 1, 100 * KiB, 5 * MiB, 900 * MiB])
sites = st.lists(st.builds(Site, st.sampled_from(CATEGORIES), sizes), max_size=2).map(tuple)
records = st.builds(
    TestRecord,
    nodeid=st.sampled_from(["t.py::a[1]", "t.py::a[2]", "t.py::a[3]", "t.py::a"]),
    sweep=st.just("t.py::a"),
    outcome=st.sampled_from(["passed"] * 4 + ["failed", "skipped", "killed", "rerun"]),
    worker=st.sampled_from([None, None, "gw0", "gw1", "rank0", "rank1"]),
    peak=st.none() | sizes,
    retained=st.none() | sizes,
    warmup=sizes,
    factors=st.dictionaries(st.sampled_from(["n", "m", "nbytes(s, 1)"]), st.integers(0, 5000)),
    budgets=st.dictionaries(st.sampled_from(["growth", "retained", "peak", "copy", "reallocations"]), sizes),
    host_start=st.none() | sizes,
    live_peak=st.none() | sizes,
    waived=st.sampled_from([(), (), ("growth",)]),
    sites=sites,
    kept_sites=sites,
    holders=st.lists(
        st.builds(
            Holder,
            st.just("m.X[1]"),
            st.just("m.X"),
            sizes,
            edges=st.lists(st.builds(Edge, st.sampled_from(Via), st.just("X")), max_size=2).map(tuple),
        ),
        max_size=2,
    ).map(tuple),
    kept=st.none()
    | st.builds(
        Kept,
        sizes,
        sizes,
        sizes,
        sizes,
        sizes,
        sizes,
        sizes,
        tmpfs=sizes,
        children=sizes,
        unknown_because=st.sampled_from([None, "too many objects"]),
    ),
)


@settings(seeded, max_examples=200)
@given(st.lists(records, max_size=24), st.booleans())
def test_any_records_are_judged_the_same_twice_and_fit_the_screen(tests, strict):
    once = judge(run_of(*tests, policy=Policy(strict=strict)))
    assert judge(once) == once
    assert len(summary(once)) <= 23
    assert not [warning for warning in once.warnings if "an error in pytest-hostmem" in warning]
