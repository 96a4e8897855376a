"""Predictions from earlier runs and from a sweep's earlier cases."""

import json

import pytest
from harness import MiB
from records import case, run_of

from pytest_hostmem._fit.history import Fixture, History, Prediction, history_data, need_of, with_fixtures
from pytest_hostmem._fit.learning import Learner, lesson
from pytest_hostmem._fit.skim import skim_journal
from pytest_hostmem._model.machine import Admission
from pytest_hostmem._model.records import ScopeRecord
from pytest_hostmem._storage.entries import Opening, Rise, Start, to_line

SWEEP = "test_it.py::test_x"


def history(**runs):
    """As a worker gets it."""
    return History(json.loads(json.dumps(history_data(runs))))


def shaped(index, size, mib, **fields):
    return case(f"test_x[shape{index}]", mib, params={"shape": [size]}, **fields)


def test_the_baseline_comes_before_the_journal_which_fills_its_gaps():
    known = history(journal=run_of(shaped(0, 1, 100), shaped(1, 2, 200)), baseline=run_of(shaped(0, 1, 2)))
    assert known.case(f"{SWEEP}[shape0]", SWEEP, {"shape": [1]}) == (2 * MiB, "baseline")
    assert known.case(f"{SWEEP}[shape1]", SWEEP, {"shape": [2]}) == (200 * MiB, "journal")


def test_an_id_that_has_moved_keeps_its_figure_and_gives_none_to_its_successor():
    known = history(baseline=run_of(shaped(0, 4096, 800)))
    assert known.case(f"{SWEEP}[shape1]", SWEEP, {"shape": [4096]}) == (800 * MiB, "baseline")
    assert known.case(f"{SWEEP}[shape0]", SWEEP, {"shape": [8]}) is None


def test_a_killed_case_needs_what_it_reached_and_a_skipped_one_says_nothing():
    known = history(journal=run_of(shaped(0, 1, 900, outcome="killed"), shaped(1, 2, 0, outcome="skipped")))
    assert known.case(f"{SWEEP}[shape0]", SWEEP, {"shape": [1]}).bytes == 900 * MiB
    assert known.case(f"{SWEEP}[shape1]", SWEEP, {"shape": [2]}) is None


@pytest.mark.parametrize("outcome", ["skipped", "failed"])
def test_a_case_that_the_journal_kept_from_starting_is_not_forgotten(outcome):
    test = shaped(0, 1, 0, outcome=outcome)
    refusal = Admission(test.nodeid, None, 900 * MiB, "journal", room=500 * MiB)
    known = history(journal=run_of(test, admissions=(refusal,)))
    assert known.case(test.nodeid, SWEEP, test.params) == (900 * MiB, "journal")


def test_a_fixture_of_one_file_says_nothing_about_its_namesake():
    scopes = (
        ScopeRecord("data", "module", peak=300 * MiB, requested_by=("test_a.py::test_x",)),
        ScopeRecord("model", "session", peak=500 * MiB, requested_by=("test_a.py::test_x",)),
    )
    known = history(journal=run_of(scopes=scopes))
    assert known.fixture("data", "test_a.py").peak == 300 * MiB
    assert known.fixture("data", "test_b.py") is None
    assert known.fixture("model", "test_b.py").peak == 500 * MiB


def test_what_fixtures_keep_adds_up_and_their_scratch_space_does_not():
    fixtures = [Fixture(400, 100, "journal"), Fixture(60, 50, "journal")]
    assert with_fixtures(Prediction(20, "expected"), fixtures) == (150 + 300, "journal")
    assert with_fixtures(Prediction(500, "expected"), fixtures) == (150 + 500, "expected")


@pytest.mark.parametrize("dies", [False, True])
def test_a_skimmed_journal_predicts_as_the_whole_one_does(tmp_path, dies):
    entries = [
        Opening(1, run_of(), pid=1, host="here"),
        ScopeRecord("model", "session", peak=500 * MiB),
        Start(f"{SWEEP}[shape0]", SWEEP, 1.0),
        shaped(0, 1, 100, peak_warmup=20 * MiB, children_peak=30 * MiB),
        *[Start(f"{SWEEP}[shape1]", SWEEP, 2.0), Rise(1000 * MiB, 900 * MiB, 2.5)] * dies,
    ]
    (tmp_path / "gw0.jsonl").write_text("".join(f"{to_line(entry)}\n" for entry in entries) + '{"test":{"nod')
    (tmp_path / "gw1.jsonl").write_text("not a journal\n")
    known = history(journal=skim_journal(tmp_path))
    assert known.case(f"{SWEEP}[shape0]", SWEEP, {"shape": [1]}).bytes == 150 * MiB
    assert known.case(f"{SWEEP}[shape1]", SWEEP, {"shape": [2]}) == ((900 * MiB, "journal") if dies else None)
    assert known.fixture("model", "test_it.py").peak == 500 * MiB


def test_children_count_with_their_parent_unless_they_took_turns():
    def need(*levels):
        timeline = tuple(
            (n, own * MiB, None, None, theirs and theirs * MiB) for n, (own, theirs) in enumerate(levels)
        )
        return need_of(case("test_x", 300, children_peak=200 * MiB, timeline=timeline)) / MiB

    assert (need(), need((100, None), (400, 200)), need((100, 0), (400, 0), (100, 200))) == (500, 500, 300)


def test_a_sweep_is_extrapolated_once_enough_of_it_has_run():
    learner, predictions = Learner(), []
    for rows in (10, 20, 30, 40, 50):
        predictions.append(learner.predict(case("test_x[1000]", None, factors={"rows": 1000})))
        learner.add(lesson(case(f"test_x[{rows}]", 3 * rows, factors={"rows": rows})))
    assert predictions == [None] * 4 + [pytest.approx(3000 * MiB, rel=0.02)]
    assert learner.predict(case("test_x[other]", None, factors={"columns": 5})) is None
