"""Outliers, scaling and the marker to paste, from real peaks."""

import pytest
from harness import MiB
from records import case, judged

from pytest_hostmem._model.place import NativeFunction, Part, Site


def test_the_learned_model(suite):
    suite.write("""
        from dataclasses import dataclass

        @dataclass
        class Config:
            rows: int
            block: int

        @pytest.mark.parametrize("dtype", ["float16", "float32"])
        @pytest.mark.parametrize("config", [Config(1024, 8), Config(2048, 64), Config(3072, 16), Config(4096, 4)])
        def test_one_blows_up(config, dtype):
            data = np.ones((config.rows, 4096), dtype)
            if (config.rows, dtype) == (2048, "float16"):
                data.astype(np.float64)

        @pytest.mark.parametrize("shape", [(1024,), (2048,), (3072,), (4096,)], ids=str)
        def test_all_pairs(shape):
            x = np.ones(shape, np.float32)
            x[:, None] - x[None, :]

        @pytest.mark.parametrize("n", [1024, 2048, 3072, 4096])
        def test_square_input(n):
            np.ones((n, n), np.float32)
    """)
    result = suite.measure()
    assert [(f["kind"], f["subject"].rpartition("::")[2]) for f in result.findings()] == [
        ("outlier", "test_one_blows_up[config1-float16]"),
        ("scaling", "test_all_pairs"),
    ]
    marker = result.run["models"][0]["marker"]
    assert "lambda config, dtype: 4096 * nbytes(config.rows, dtype)" in marker

    file = suite.path / "test_it.py"
    pasted = file.read_text().replace("def test_one", f"{marker}\ndef test_one")
    file.write_text(f"from pytest_hostmem import nbytes\n{pasted}")
    assert suite.measure("-k", "blows").counts == {"passed": 7, "failed": 1, "deselected": 8}


@pytest.mark.parametrize(("warmup", "outliers"), [("starting CUDA", 0), ("imports", 1)])
def test_a_first_use_may_take_more_than_it_leaves(warmup, outliers):
    cases = [case(f"test_it[{n}]", 6) for n in range(12)]
    first = case("test_it[first]", 70, warmup=300 * MiB, warmup_parts={warmup: 300 * MiB})
    assert [finding.kind for finding in judged(first, *cases).findings] == ["outlier"] * outliers


def sized(rows, live, *, lent=0, unfitted=0):
    pool = Site("compute", lent * MiB, "t.py", 3, "read_table(path)", approximate=True)
    fields = {"params": {"rows": rows}, "factors": {"rows": rows}, "sites": (pool,)}
    return case(f"test_it[{rows}]", live + lent + unfitted, live_peak=round(live * MiB), **fields)


@pytest.mark.parametrize(
    ("unfitted", "live", "lent", "outliers"),
    [(40, 24, 30, 0), (0, 24, 30, 1), (40, 24, 90, 1), (40, 54, 0, 1)],
)
def test_a_pools_loan_is_no_outlier_where_the_siblings_may_have_had_as_much(unfitted, live, lent, outliers):
    siblings = [sized(50_000 << n, 0.75 * 2**n, unfitted=unfitted) for n in range(5)]
    findings = judged(*siblings, sized(1_600_000, live, lent=lent, unfitted=unfitted)).findings
    assert [finding.kind for finding in findings] == ["outlier"] * outliers


def test_the_free_heap_of_a_far_larger_sibling_excuses_no_loan():
    cases = [sized(1000 << n, 8 << n, lent=100 * (n == 1), unfitted=4 << n) for n in range(7)]
    assert [(each.kind, each.subject) for each in judged(*cases).findings] == [("outlier", cases[1].nodeid)]


def test_the_marker_asks_for_the_parameter_of_a_fixture_that_makes_something_else_of_it(suite):
    file = suite.write("""
        from pytest_hostmem import nbytes

        @pytest.fixture(params=[500_000, 1_000_000, 2_000_000, 4_000_000])
        def data(request):
            return np.ones(request.param)

        def test_it(data):
            data * 2
    """)
    marker = suite.measure().run["models"][0]["marker"]
    assert "lambda data_param: 2 * nbytes(data_param, 8)" in marker
    file.write_text(file.read_text().replace("def test_it", f"{marker}\ndef test_it"))
    assert [test["expected"] for test in suite.measure().tests] == [8e6, 16e6, 32e6, 64e6]


@pytest.mark.parametrize(
    ("function", "outliers"), [("torch::dynamo::profile_guard_manager", 0), ("at::empty", 1)]
)
def test_the_case_that_compiles_for_its_siblings_is_no_outlier(function, outliers):
    part = Part(60 * MiB, (), NativeFunction("libtorch_python.so", function))
    first = case("test_it[0]", 64, sites=(Site("compute", 60 * MiB, "t.py", 3, "f(x)", beneath=(part,)),))
    findings = judged(first, *(case(f"test_it[{n}]", 4) for n in range(1, 8))).findings
    assert [finding.kind for finding in findings] == ["outlier"] * outliers
