"""One case that needs many times what a few siblings do."""

import pytest
from harness import MiB
from records import case, judged

from pytest_hostmem._model.place import Site
from pytest_hostmem._model.records import Kept

OPERATIONS = ["sum", "mean", "min", "max", "prod"]


def operation(name, mib, inputs=1, rows=None, **fields):
    sites = (
        Site("compute", round((mib - inputs) * MiB), "t.py", 5, "reduce(x)", "lib.windows"),
        Site("input", round(inputs * MiB), "t.py", 4, "np.ones(n)"),
    )
    sizes = {"rows": rows} if rows else {}
    params, factors = {"op": name, **sizes}, {f"(op == {name!r})": 1, **sizes}
    return case(f"t[{name}{rows or ''}]", mib, params=params, factors=factors, sites=sites, **fields)


def usual(mib=10, **fields):
    return [operation(name, mib - n / 10 * mib, mib / 10, **fields) for n, name in enumerate(OPERATIONS)]


def outliers(*tests):
    return [each.subject.partition("[")[2][:-1] for each in judged(*tests).findings if each.kind == "outlier"]


def test_five_siblings_are_enough():
    (finding,) = judged(*usual(), operation("std", 200)).findings
    assert finding.message.split("\n")[:2] == [
        "host peak 200 MiB, where 5 siblings need at most 10 MiB",
        "  lib.windows makes 199 MiB, 199 times the test's 1 MiB of inputs",
    ]
    assert outliers(*usual()[:4], operation("std", 200)) == []


def test_siblings_may_need_next_to_nothing():
    small = [case(f"t[{name}]", 0.01, params={"op": name}) for name in OPERATIONS]
    assert outliers(*small, operation("std", 295, inputs=0)) == ["std"]


def test_two_do_not_hide_each_other():
    assert outliers(*usual(), operation("any", 5), operation("std", 200), operation("var", 190)) == [
        "std",
        "var",
    ]


def test_an_operation_is_told_once_at_its_largest_size():
    tests = [
        test
        for rows in (10, 20, 80)
        for test in (*usual(rows, rows=rows), operation("std", 20 * rows, rows / 10, rows))
    ]
    assert outliers(*tests) == ["std80"]


@pytest.mark.parametrize(
    "large",
    [
        pytest.param(operation("sort", 60, rows=100), id="a few copies more"),
        pytest.param(operation("sum", 200, rows=2000), id="a larger size"),
        pytest.param(operation("huge", 200, inputs=20, rows=100), id="a name for a size"),
        pytest.param(operation("first", 200, rows=100, retained=190 * MiB), id="it fills a cache"),
        pytest.param(
            operation("first", 200, rows=100, warmup_parts={"a first call": 9 * MiB}), id="first use"
        ),
    ],
)
def test_what_is_explained_is_no_blow_up(large):
    assert outliers(*usual(rows=100), large) == []


def in_a_child(name, *sites, **fields):
    peak = sum(site.bytes for site in sites)
    return case(f"t[{name}]", 0, params={"op": name}, children_peak=peak, child_sites=sites, **fields)


def test_only_what_the_siblings_do_nowhere_is_a_blow_up_in_a_child():
    work, imports = Site("compute", 200 * MiB, "t.py", 5), Site("imports", 200 * MiB)
    assert outliers(*usual(), in_a_child("pool", work)) == ["pool"]
    assert outliers(*usual(200), in_a_child("pool", work)) == []
    assert outliers(*usual(), in_a_child("pool", imports)) == []
    assert outliers(*usual(), in_a_child("pool", work, kept=Kept(children=work.bytes))) == []
    assert outliers(*usual(), in_a_child("pool", work, budgets={"children": 300 * MiB})) == []


def test_one_in_a_child_names_its_line_and_a_baseline_accepts_it(suite):
    suite.write("""
        import multiprocessing

        def job(copies):
            x = np.ones(2 * MiB, "u1")
            table = np.multiply.outer(np.ones(copies, "u1"), x)
            time.sleep(0.1)

        @pytest.mark.parametrize("op", ["sum", "mean", "min", "std", "max", "prod"])
        def test_it(op):
            child = multiprocessing.get_context("fork").Process(target=job, args=(60 if op == "std" else 1,))
            child.start()
            child.join()
    """)
    finding = suite.measure("--hostmem-strict").finding("outlier", subject="test_it.py::test_it[std]")
    assert (finding["memory"], finding["failed"]) == ("children", True)
    assert finding["site"]["line"] == suite.line_of("np.multiply.outer")
    (suite.path / "run.json").rename(suite.path / "before.json")
    assert suite.measure("--hostmem-strict", "--hostmem-baseline=before.json").code == 0


def test_a_real_one_names_the_function_behind_the_wrapper(suite):
    suite.write(
        """
        import numpy as np

        def spread(x, copies):
            return np.broadcast_to(x, (copies, x.size)).copy().sum()

        def _method(copies):
            def method(x):
                return spread(x, copies)
            return method

        total, std = _method(2), _method(60)
        """,
        "site-packages/rolling.py",
    )
    suite.write("""
        sys.path.insert(0, "site-packages")
        import rolling

        @pytest.mark.parametrize("op", ["sum", "mean", "min", "std", "max", "prod"])
        def test_it(op):
            x = np.ones(2 * MiB, "u1")
            getattr(rolling, op, rolling.total)(x)
    """)
    finding = suite.measure().finding("outlier", subject="test_it.py::test_it[std]")
    assert "rolling.spread makes 120 MiB, 60 times the test's 2 MiB of inputs" in finding["message"]


def test_a_wrapper_with_nothing_public_behind_it_is_named_by_its_library(suite):
    suite.write(
        "def _wrap():\n    def reraise(): return b'x' * (32 << 20)\n    return reraise\nsort = _wrap()",
        "site-packages/jitted.py",
    )
    suite.write("""
        sys.path.insert(0, "site-packages")
        import jitted

        def test_it(): getattr(jitted, "sort")()
    """)
    assert suite.measure().tests[0]["sites"][0]["function"] == "jitted"
