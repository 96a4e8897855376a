"""A test that failed for want of memory leads the report."""

import pytest
from harness import MiB
from records import case, holder, judged, leak

from pytest_hostmem._model.device import DeviceUsage
from pytest_hostmem._model.place import Site
from pytest_hostmem._model.records import ScopeRecord
from pytest_hostmem._report import view


def test_only_a_failure_for_want_of_memory_is_a_finding(suite):
    suite.write("""
        KEPT = []

        def test_fills():
            KEPT.append(np.ones(80 * MiB, "u1"))

        def test_asks_too_much():
            taken = np.ones(20 * MiB, "u1")
            np.ones(1 << 60, "u1")

        def test_on_a_card():
            raise type("OutOfMemoryError", (MemoryError,), {})()

        def test_expects_it():
            pytest.raises(MemoryError, bytearray, 1 << 60)

        @pytest.mark.xfail
        def test_known():
            bytearray(1 << 60)

        def test_wrong():
            raise RuntimeError("something else")
    """)
    result = suite.measure()
    assert result.counts == {"failed": 3, "passed": 2, "xfailed": 1}
    host, gpu = result.findings("out_of_memory")
    assert (host["subject"], host["memory"], gpu["memory"]) == (
        "test_it.py::test_asks_too_much",
        "host",
        "gpu",
    )
    assert (host["site"]["file"], host["site"]["line"]) == ("test_it.py", suite.line_of("np.ones(1 << 60"))
    for said in ("np.ones(20 * MiB", "test_it.py::test_fills  in test_it.KEPT"):
        assert said in host["message"] and said in result.out


def test_the_request_is_found_behind_another_error_and_in_a_child(suite):
    suite.write("""
        import concurrent.futures, multiprocessing

        def ask():
            np.ones(1 << 60, "u1")

        def test_wrapped():
            try:
                ask()
            except MemoryError as error:
                raise RuntimeError("could not load") from error

        def test_executor():
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                pool.submit(ask).result()

        def test_pool():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply(ask)

        def test_wrong_fallback():
            try:
                ask()
            except MemoryError:
                assert False

        def test_its_own_cause():
            error = RuntimeError()
            raise error from error
    """)
    found = {each["subject"]: each["site"]["line"] for each in suite.measure().findings("out_of_memory")}
    names = (f"test_it.py::test_{name}" for name in ("wrapped", "executor", "pool"))
    assert found == dict.fromkeys(names, suite.line_of("np.ones(1 << 60"))


def test_the_request_is_found_in_a_data_loaders_worker(suite):
    pytest.importorskip("torch")
    suite.write("""
        import torch

        def collate(batch):
            np.ones(1 << 60, "u1")

        def test_it():
            list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate))
    """)
    assert suite.measure().finding("out_of_memory")["site"]["line"] == suite.line_of("np.ones(1 << 60")


def test_it_comes_before_larger_failures_and_names_who_filled_the_gpu():
    kept = {"device": DeviceUsage(gpu_retained=900 * MiB), "holders": (holder("m.CACHE", memory="gpu"),)}
    sites = (Site("compute", 100 * MiB, "t.py", 7, "model(x)"),)
    full = case("full", 1, "failed", ran_out_of="gpu", gpu_peak=100 * MiB, gpu_sites=sites)
    run = judged(*leak(root="m.HOST", mib=500), case("fills", **kept), full, strict=True)
    first = view.topics(run)[0].finding
    assert first is run.findings[0]
    assert (first.kind, first.holder) == ("out_of_memory", "m.CACHE")
    assert "model(x)" in first.message and "900 MiB  test_it.py::fills" in first.message
    assert view.verdict(run) == "2 findings fail the run."


def test_many_cases_that_filled_one_holder_are_one_row():
    run = judged(*leak(cases=12, mib=40), case("full", 1, "failed", ran_out_of="host"))
    _, row = run.findings[0].message.split("\n")[1:]
    assert row.split() == ["480", "MiB", "test_it.py::test_x[0]", "and", "11", "more", "in", "m.CACHE"]


def test_a_holder_is_named_however_little_each_case_added():
    run = judged(*leak(cases=30, mib=2), case("full", 1, "failed", ran_out_of="host"))
    assert "what ran earlier still held 60 MiB" in run.findings[0].message


@pytest.mark.parametrize(
    ("scope", "asker", "is_named"),
    [
        ("module", "test_it.py::first[a::b]", True),
        ("module", "test_other.py::first", False),
        ("class", "test_it.py::TestA::first", True),
        ("class", "test_it.py::TestAB::first", False),
    ],
)
def test_a_wide_fixture_is_named_while_it_lasts(scope, asker, is_named):
    model = ScopeRecord("model", scope, retained=300 * MiB, requested_by=(asker,))
    run = judged(case("TestA::full", 1, "failed", ran_out_of="host"), scopes=(model,))
    assert (f"300 MiB  {scope}: model" in run.findings[0].message) == is_named
