"""`hostmem baseline`, and the file that it writes."""

import json
from dataclasses import replace

import pytest
from harness import KiB, MiB
from records import FORMAT_1, case, hostile_run, leak, run_of

from pytest_hostmem._cli.main import main
from pytest_hostmem._model.machine import Selection, WorkerRecord
from pytest_hostmem._model.place import Site
from pytest_hostmem._storage.baselines import load_baseline
from pytest_hostmem._storage.files import save_run

WHOLE = WorkerRecord(None, "host", 0, 0, 0, selection=Selection(("",)))


@pytest.fixture
def hostmem(tmp_path, monkeypatch, capsys):
    """Runs among the arguments are saved first. Returns the exit code and the output."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        argv = [each if isinstance(each, str) else f"run{n}.json" for n, each in enumerate(arguments)]
        for name, each in zip(argv, arguments, strict=True):
            if name is not each:
                save_run(each, tmp_path / name)
        return main(argv), "".join(capsys.readouterr())

    return call


def live(name, mib, holes=0, line=3, **fields):
    size = round(mib * MiB)
    site = Site("input", size, "t.py", line, "ones(n)")
    return case(name, mib + holes, live_peak=size, sites=(site,), **fields)


def test_the_file_has_a_sorted_readable_line_for_each_test(hostmem, tmp_path):
    run = run_of(live("b[n0]", 64.1, params={"n": [4, 4]}), live("a", 0.2), case("c", outcome="skipped"))
    assert hostmem("baseline", run, "--output", "b.json")[0] == 0
    assert (tmp_path / "b.json").read_text().splitlines()[6:-2] == [
        '  {"id": "test_it.py::a", "live_peak": "1 MiB"},',
        '  {"id": "test_it.py::b[n0]", "live_peak": "64 MiB", "params": {"n": [4, 4]}, '
        '"sites": {"t.py: ones(n)": "64 MiB"}},',
        '  {"id": "test_it.py::c"}',
    ]


def test_order_workers_holes_and_moved_lines_leave_the_file_the_same(hostmem):
    first = run_of(live("a", 48), live("b", 300), *leak(), machine={"kernel": "6.1"})
    again = [live("b", 300.4, holes=30, line=9), live("a", 47.9, retained=60 * KiB), *reversed(leak(mib=8.1))]
    second = run_of(*(replace(test, worker="gw1") for test in again), machine={"kernel": "6.2"})
    assert hostmem("baseline", first, "--output", "-") == hostmem("baseline", second, "--output", "-")


def test_an_update_changes_only_the_lines_that_really_moved(hostmem, tmp_path):
    hostmem(
        "baseline",
        run_of(live("a", 40.3), live("b", 64), live("c", 64), live("gone", 1), workers=(WHOLE,)),
        "-o",
        "b.json",
    )
    before = set((tmp_path / "b.json").read_text().splitlines())
    now = run_of(live("a", 42), live("b", 32), case("c", outcome="skipped"), live("new", 1), workers=(WHOLE,))
    code, out = hostmem("baseline", now, "-o", "b.json")
    assert code == 0 and out.startswith("wrote b.json: 4 tests, 1 changed, 1 added, 1 removed")
    changed = set((tmp_path / "b.json").read_text().splitlines()) - before
    assert sorted(json.loads(line.rstrip(","))["id"] for line in changed) == [
        "test_it.py::b",
        "test_it.py::new",
    ]


def test_an_unfinished_run_removes_nothing(hostmem):
    hostmem("baseline", run_of(live("a", 8), live("b", 8)), "-o", "b.json")
    assert (
        "2 tests, none changed; kept 1 that did not run"
        in hostmem("baseline", run_of(live("a", 8), finished=False), "-o", "b.json")[1]
    )


def test_several_runs_give_the_noise(hostmem):
    hostmem("baseline", *(run_of(live("noisy", mib), live("steady", 96)) for mib in (32, 96)), "-o", "b.json")
    code, out = hostmem("compare", "b.json", run_of(live("noisy", 190), live("steady", 190)))
    assert code == 1 and out.endswith("1 regressed, 1 grew\n") and "regressed:\n  test_it.py::steady" in out


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
    ],
)
def test_a_file_that_was_saved_again_reads_the_same(hostmem, tmp_path, resave):
    hostmem("baseline", str(FORMAT_1), hostile_run(), "-o", "b.json")
    (tmp_path / "c.json").write_bytes(resave((tmp_path / "b.json").read_text("utf-8")))
    assert load_baseline(tmp_path / "c.json").saved == load_baseline(tmp_path / "b.json").saved
    assert (
        hostmem("compare", "c.json", str(FORMAT_1))[0] == hostmem("compare", "c.json", hostile_run())[0] == 0
    )


def test_a_merge_conflict_is_named_and_resolved_by_writing_anew(hostmem, tmp_path):
    run, file = run_of(live("a", 8)), tmp_path / "b.json"
    hostmem("baseline", run, "-o", "b.json")
    file.write_text(
        file.read_text().replace('"tests": [\n', '"tests": [\n<<<<<<< HEAD\n=======\n>>>>>>> pr\n')
    )
    code, out = hostmem("compare", "b.json", run)
    assert code == 2 and "merge-conflict markers, from line 7" in out
    assert hostmem("baseline", run, "-o", "b.json")[0] == hostmem("compare", "b.json", run)[0] == 0


def test_wrong_calls_name_the_cause_and_lose_nothing(hostmem, tmp_path):
    run = run_of(live("a", 8))
    (tmp_path / "test_it.py").write_text("pass")
    hostmem("baseline", run, "-o", "b.json")
    (tmp_path / "typo.json").write_text((tmp_path / "b.json").read_text().replace("8 MiB", "8 MibB"))
    for arguments, cause in [
        (("baseline", run), "--output"),
        (("baseline", run, "-o", "test_it.py"), "no baseline"),
        (("baseline", run, "-o", "run1.json"), "is being read"),
        (("baseline", run_of(), "-o", "b.json"), "nothing to save"),
        (("report", "b.json"), "it is a baseline"),
        (("compare", "typo.json", run), "in the line of test_it.py::a"),
    ]:
        code, out = hostmem(*arguments)
        assert code == 2 and cause in out
    assert (tmp_path / "test_it.py").read_text() == "pass"
    assert len(load_baseline(tmp_path / "b.json").saved.cases) == 1


@pytest.mark.parametrize(
    ("right", "wrong", "number"),
    [
        ('"live_peak"', '"live_peek"', 7),
        ('"sites"', '"site"', 7),
        ('"retained"', '"retaned"', 5),
        ('"hostmem_baseline"', '"hostmem_basline"', 2),
    ],
)
def test_a_mistyped_key_is_an_error_that_names_its_line(hostmem, tmp_path, right, wrong, number):
    run, file = run_of(live("a", 8)), tmp_path / "b.json"
    hostmem("baseline", run, "-o", "b.json")
    file.write_text(file.read_text().replace(right, wrong))
    code, out = hostmem("compare", "b.json", run)
    assert (
        code == 2 and f"line {number}: unknown key '{wrong[1:-1]}'" in out and f"mean '{right[1:-1]}'" in out
    )


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ('"8 MiB"', "8", "line 7: live_peak is no size in the line of test_it.py::a"),
        ("}\n]", "},\n]", "line 7: remove the comma"),
        (": 1,", ': "1",', 'it must have "hostmem_baseline": 1'),
    ],
)
def test_other_slips_of_the_hand_are_named(hostmem, tmp_path, right, wrong, cause):
    run, file = run_of(live("a", 8)), tmp_path / "b.json"
    hostmem("baseline", run, "-o", "b.json")
    file.write_text(file.read_text().replace(right, wrong))
    code, out = hostmem("compare", "b.json", run)
    assert code == 2 and cause in out


@pytest.mark.parametrize("selection", [Selection(("",), ("test_it.py",)), Selection(("test_other.py",))])
def test_a_partial_run_does_not_replace_a_file_that_cannot_be_read(hostmem, tmp_path, selection):
    file = tmp_path / "b.json"
    hostmem("baseline", run_of(live("a", 8), live("b", 8)), "-o", "b.json")
    file.write_text(damaged := file.read_text().replace('"sites"', '"site"'))
    partial = replace(WHOLE, selection=selection)
    code, out = hostmem("baseline", run_of(live("a", 8), workers=(partial,)), "-o", "b.json")
    assert (code, file.read_text()) == (2, damaged) and "would be lost" in out


def test_a_run_without_tests_passes_no_comparison(hostmem):
    code, out = hostmem("compare", run_of(live("a", 8)), run_of())
    assert code == 2 and "nothing to compare" in out
