"""Which saved case a test meets."""

from dataclasses import replace

import pytest
from harness import MiB
from records import case, run_of

from pytest_hostmem._verdicts.baseline import Baseline
from pytest_hostmem._verdicts.matching import CaseIndex


def met(saved, test):
    """The saved peak in MiB."""
    found = CaseIndex(Baseline(run_of(*saved)).saved.cases).find(test.nodeid, test.sweep, test.params)
    return max((each.figures["peak"] // MiB for each in found), default=None)


def shapes(*rows, name="t[shape{}]", **more):
    cases = [case(name.format(n), size, params={"shape": [size, 8], **more}) for n, size in enumerate(rows)]
    return [replace(each, sweep="test_it.py::t") for each in cases]


@pytest.mark.parametrize("name", ["t[shape{}]", "t[fp32-shape{}]", "t_{}", "t{}", "t_shape{}_cpu"])
@pytest.mark.parametrize("more", [{}, {"op": "<OpInfo>"}])
def test_a_case_is_found_by_its_values_when_its_place_has_moved(name, more):
    saved, now = shapes(16, 32, 128, name=name, **more), shapes(1, 16, 128, name=name, **more)
    assert [met(saved, test) for test in now] == [None, 16, 128]
    comparison = Baseline(run_of(*saved)).compare(run_of(*now))
    assert (comparison.new, comparison.missing) == ((now[0].nodeid,), (saved[1].nodeid,))


def test_a_renamed_case_is_found_by_its_values():
    assert met(shapes(16), shapes(16, name="t[small]")[0]) == 16


def test_an_id_that_someone_chose_stays_that_case_when_its_values_change():
    assert met(shapes(16, name="t[large]"), shapes(64, name="t[large]")[0]) == 16


def test_a_config_that_gained_a_field_is_found_by_its_id():
    saved = [case("t[cfg0]", 16, params={"cfg": {"rows": 4}})]
    assert met(saved, case("t[cfg0]", params={"cfg": {"rows": 4, "bias": True}})) == 16
    assert met(saved, case("t[cfg0]", params={"cfg": {"rows": 8, "bias": True}})) is None


def test_values_that_cannot_be_told_apart_go_by_id():
    saved = [case(f"t[{op}]", size, params={"op": "<OpInfo>"}) for op, size in (("add", 16), ("sort", 99))]
    assert [met(saved, case(f"t[{op}]", params={"op": "<OpInfo>"})) for op in ("add", "mul")] == [16, None]
    assert met(saved[:1], case("t[sort]", params={"op": "<OpInfo>"})) is None


def test_the_first_release_knew_neither_methods_arguments_nor_files_outside_the_root():
    assert met([case("t_0", 16)], shapes(16, name="t_{}")[0]) == 16
    assert met([replace(case("t", 16), nodeid="::t", sweep="::t")], case("t")) == 16


def configs(*rows, token):
    return [
        replace(case(f"t[cfg{n}]", size, params={"cfg": {"rows": size, "key": token}}), sweep="test_it.py::t")
        for n, size in enumerate(rows)
    ]


@pytest.mark.parametrize("saved_as", ["secret", "<str #2>"])
def test_a_case_with_private_text_is_found_by_its_other_values(saved_as):
    saved, now = configs(16, 32, 128, token=saved_as), configs(1, 16, 128, token="<str #1>")
    assert [met(saved, test) for test in now] == [None, 16, 128]


def test_cases_that_differ_only_in_private_text_go_by_id():
    saved = [case(f"t[{name}]", size, params={"text": name * 2}) for name, size in (("a", 16), ("b", 99))]
    now = [case(f"t[{name}]", params={"text": "<str #1>"}) for name in "bac"]
    assert [met(saved, test) for test in now] == [99, 16, None]
