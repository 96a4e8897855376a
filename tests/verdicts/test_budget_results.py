"""Every budget is held, broken or not measured, and an error of ours costs only its own verdict."""

from dataclasses import replace

import pytest
from harness import KiB, MiB
from records import case, failing, judged, keeper, leak

from pytest_hostmem._model.budgets import BUDGETS, Budget
from pytest_hostmem._model.place import Site
from pytest_hostmem._model.records import Kept, Policy, Regrowth
from pytest_hostmem._report.checks import checks
from pytest_hostmem._report.judging import judge, judge_test
from pytest_hostmem._report.wording import findings as wording
from pytest_hostmem._verdicts import budgets, sweeps
from pytest_hostmem._verdicts.verdict import OverBudget

FIGURES = {
    "peak": "peak",
    "retained": "retained",
    "copy": "categories",
    "reallocations": "reallocations",
    "children": "children",
}


def measured(name, **fields):
    """Every figure is 64 MiB, or 64 times."""
    size = 64 * MiB
    figures = {"retained": size, "children_peak": size, "category_peaks": {"copy": size}}
    return case(name, regrowths=(Regrowth(None, 64, size, MiB),), **figures | fields)


def statuses(test):
    return {row.key: row.status for row in checks(test)}


def broken(test, *, strict=False):
    return [finding.budget for finding in judge_test(test, Policy(strict=strict), {})]


def fail(*args):
    raise KeyError("planted")


@pytest.mark.parametrize(("key", "figure"), FIGURES.items())
def test_a_lower_bound_can_break_a_budget_but_never_holds_one(key, figure):
    roomy = dict.fromkeys(FIGURES, 100 * MiB)
    tests = [measured(f"t[{n}]", budgets=roomy, lower_bounds={figure: f"{n} MiB was hidden"}) for n in (1, 2)]
    assert statuses(tests[0]) == dict.fromkeys(FIGURES, "within") | {key: "not measured"}
    assert (broken(tests[0]), broken(tests[0], strict=True)) == ([], [key])
    assert judged(*tests).warnings == (
        f"the `{key}` budget was not checked in 2 tests: its figure is only a lower bound, since 1 MiB was hidden",
    )
    assert broken(replace(tests[0], budgets={key: 1})) == [key]


def test_the_first_releases_lower_bound_is_the_peaks():
    test = measured("t", budgets={"expected": 64 * MiB, "retained": 64 * MiB}, lower_bound="it freed memory")
    assert statuses(test) == {"expected": "not measured", "retained": "within"}


@pytest.mark.parametrize(
    ("attribution", "over", "status"),
    [
        ("tracker", 160 * KiB, "within"),
        ("tracker", 161 * KiB, "over"),
        ("memray", 161 * KiB, "over"),
        ("sampler", 2 * MiB, "within"),
        ("sampler", 3 * MiB, "over"),
    ],
)
def test_a_categorys_margin_is_the_accuracy_of_its_attribution(attribution, over, status):
    test = measured("t", budgets={"copy": 64 * MiB - over}, attribution=attribution)
    assert statuses(test) == {"copy": status}


@pytest.mark.parametrize(("budget", "status"), [(8, "over"), (32, "not measured"), (64, "within")])
def test_a_category_is_not_held_where_unattributed_bytes_could_break_it(budget, status):
    sites = (Site("unattributed", 48 * MiB), Site("copy", 16 * MiB, "t.py", 1))
    test = case("t", sites=sites, category_peaks={"copy": 16 * MiB}, budgets={"copy": budget * MiB})
    assert statuses(test) == {"copy": status}


@pytest.mark.parametrize("key", ["peak", "retained"])
@pytest.mark.parametrize(
    ("warmup", "budget", "said"), [(90, 100, True), (90, 200, False), (16, 70, False), (90, 10, False)]
)
def test_a_budget_that_holds_only_thanks_to_much_warm_up_says_so(key, warmup, budget, said):
    parts = {"BLAS": MiB, "imports": warmup * MiB - MiB}
    test = measured(
        "t", budgets={key: budget * MiB}, warmup=warmup * MiB, peak_warmup=warmup * MiB, warmup_parts=parts
    )
    warning = f"the `{key}` budget holds in test_it.py::t only because 90 MiB of warm-up was set aside (imports, BLAS)"
    assert judge(judged(test)).warnings == (warning,) * said


def test_a_new_budget_is_one_row(monkeypatch):
    monkeypatch.setitem(BUDGETS, "live_peak", Budget(read=lambda test: test.live_peak))
    test = case("t", budgets={"live_peak": MiB})
    (finding,) = judge_test(replace(test, live_peak=3 * MiB), Policy(), {})
    assert finding.message == "3 MiB, 2 MiB over the `live_peak` budget of 1 MiB"
    assert statuses(test) == {"live_peak": "not measured"}


def test_a_fault_in_one_budget_leaves_it_not_measured_and_the_others_judged(monkeypatch):
    monkeypatch.setitem(BUDGETS, "peak", Budget(read=fail))
    tests = [measured(f"t[{n}]", budgets={"peak": MiB, "retained": MiB}) for n in range(2)]
    assert (broken(tests[0]), broken(tests[0], strict=True)) == (["retained"], ["retained", "peak"])
    assert judged(*tests).warnings == (
        "the `peak` budget was not checked in 2 tests: an error in pytest-hostmem (KeyError: 'planted')",
    )


@pytest.mark.parametrize(("table", "key"), [(wording._WORDINGS, OverBudget), (budgets._EXPLANATIONS, "peak")])
def test_a_fault_in_the_evidence_or_the_wording_still_fails_the_test(monkeypatch, table, key):
    monkeypatch.setitem(table, key, fail)
    test = measured("t", budgets={"peak": MiB, "retained": MiB})
    peak, retained = judge_test(test, Policy(), {})
    assert (peak.failed, peak.bytes, "`peak` budget" in peak.message) == (True, 64 * MiB, True)
    assert retained.message.startswith("retained 64 MiB after teardown")
    (warning,) = judged(test).warnings
    assert "KeyError: 'planted'" in warning


@pytest.mark.parametrize(
    "step",
    ["learn", "costly_patterns", "churn_verdicts", "fragmentation_verdicts", "over_model", "growth_verdicts"],
)
def test_a_fault_in_another_verdict_leaves_a_sweeps_budget_broken(monkeypatch, step):
    monkeypatch.setattr(sweeps, step, fail)
    tests = leak("test_a", "m.A", budgets={"growth": MiB}) + leak("test_b", "m.B", budgets={"growth": MiB})
    run = judged(*tests)
    assert [finding.failed for finding in run.findings] == [True, True]
    assert len(run.warnings) == 1
    assert len(failing(*tests)) == 2


def test_a_fault_in_the_growth_budget_leaves_it_not_measured(monkeypatch):
    monkeypatch.setattr(sweeps, "against_budget", fail)
    tests = leak(budgets={"growth": MiB})
    (warning,) = judged(*tests).warnings
    assert warning.startswith("the `growth` budget was not checked in test_it.py::test_x: an error")
    assert (len(failing(*tests)), len(failing(*tests, strict=True))) == (0, 1)


def sweep(kept, budget=1, **fields):
    return [
        keeper(f"t[{n}]", each, budgets={"growth": budget * MiB}, **fields) for n, each in enumerate(kept)
    ]


@pytest.mark.parametrize("leaking", [(0, 1, 2, 3), (4, 5, 6, 7), (0, 7), (3,)])
@pytest.mark.parametrize("cause", ["live", "native", "unknown", "cycle"])
def test_a_growth_budget_is_judged_on_the_average_whichever_cases_leaked(leaking, cause):
    each = 64 * MiB // len(leaking)
    kept = [Kept(**{cause: each * (n in leaking)}) for n in range(8)]
    (finding,) = judged(*sweep(kept)).findings
    assert (finding.failed, finding.budget, finding.cause, finding.bytes) == (True, "growth", cause, 8 * MiB)
    assert not any(finding.failed for finding in judged(*sweep(kept, 8), strict=True).findings)


def test_causes_break_a_growth_budget_together():
    found = judged(*sweep([Kept(live=3 * MiB, cycle=2 * MiB)] * 4, 4)).findings
    assert [(finding.cause, finding.failed) for finding in found] == [("live", True), ("cycle", True)]
    assert "with the other causes 5 MiB, over the `growth` budget of 4 MiB" in found[0].message


def test_what_a_sweep_gives_back_is_no_growth_and_freeing_older_memory_hides_none():
    assert judged(*sweep([Kept(live=16 * MiB), Kept(freed=16 * MiB)] * 3)).findings == ()
    (finding,) = judged(*sweep([Kept(freed=200 * MiB), *[Kept(live=16 * MiB)] * 3])).findings
    assert (finding.failed, finding.bytes) == (True, 12 * MiB)


def test_a_growth_budget_is_not_held_by_lower_bounds_or_in_silence_by_warm_up():
    hidden = sweep([Kept()] * 3, lower_bounds={"retained": "the pool cannot be read"})
    assert judged(*hidden).warnings[0].endswith("only a lower bound, since the pool cannot be read")
    assert [finding.failed for finding in judged(*hidden, strict=True).findings] == [True]
    (warning,) = judged(*sweep([Kept()] * 3, warmup=10 * MiB)).warnings
    assert warning.endswith("holds in test_it.py::t only because 30 MiB of warm-up was set aside")


@pytest.mark.parametrize(
    ("fields", "fails"),
    [({}, True), ({"budgets": {"growth": 5 * MiB}}, False), ({"waived": ("growth",)}, False)],
)
def test_strict_spares_growth_that_is_inside_its_budget_or_waived(fields, fails):
    (finding,) = judged(*leak(mib=4, **fields), strict=True).findings
    assert (finding.bytes, finding.failed) == (4 * MiB, fails)


def test_waived_cases_neither_break_nor_dilute_their_siblings_budget():
    waived = leak(cases=20, waived=("growth",))[3:]
    assert not judged(*leak(cases=3, mib=1, budgets={"growth": MiB}), *waived).findings[0].failed
    assert judged(*leak(cases=3, mib=2, budgets={"growth": MiB}), *waived).findings[0].bytes == 2 * MiB
