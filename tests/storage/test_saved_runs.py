import dataclasses
import json
import os
import random
import typing
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
from harness import MiB, mib
from records import FORMAT_1, case, hostile_run, run_of

from pytest_hostmem._model.baseline import Change, Comparison
from pytest_hostmem._model.records import Finding, Run
from pytest_hostmem._storage.files import UnreadableRun, load_run, save_run, write_atomically
from pytest_hostmem._storage.merge import merge

SCHEMA = json.loads((resources.files("pytest_hostmem._storage") / "format-1.schema.json").read_bytes())


def validate(data):
    jsonschema.validate(data, SCHEMA, jsonschema.Draft202012Validator)


def test_a_file_from_the_first_release_still_opens():
    validate(json.loads(FORMAT_1.read_bytes()))
    run = load_run(FORMAT_1)
    largest = max(run.tests, key=lambda test: test.peak)
    assert (largest.nodeid, largest.peak) == ("test_ccl.py::test_gather[64]", mib(256))
    assert sum(site.bytes for site in largest.sites) == largest.peak
    assert {"budget", "growth"} <= {finding.kind for finding in run.findings}


def test_a_journal_from_the_first_release_still_opens(suite):
    result = suite.hostmem("report", FORMAT_1.with_suffix(".jsonl"), "--json", "run.json")
    result.run = json.loads((suite.path / "run.json").read_bytes())
    assert [(test["outcome"], test["peak"]) for test in result.tests] == [
        *[("passed", mib(8, within=0.5))] * 4,
        ("killed", mib(124)),
    ]
    assert result.finding("growth")["holder"] == "test_sweep.KEPT[3]"
    assert [scope["name"] for scope in result.run["scopes"]] == ["test_sweep.py", "table"]


def test_real_output_fits_the_schema(suite):
    suite.write("""
        KEPT = []

        @pytest.fixture(scope="module")
        def table():
            return np.ones(8 * MiB, np.uint8)

        @pytest.mark.hostmem(peak="24 MiB", gpu="1 GiB")
        @pytest.mark.parametrize("size", [8, 16, 24, 32, 40, 48])
        def test_keeps(size, table):
            KEPT.append(np.ones(4 * MiB, np.uint8))
            np.ones(size * MiB, np.uint8).sum()

        @pytest.mark.parametrize("odd", [float("nan"), object(), {1: b"x"}])
        def test_skips(odd):
            pytest.skip()
    """)
    result = suite.measure(f"--hostmem-baseline={FORMAT_1}")
    assert result.findings("budget") and result.run["baseline"] and result.run["scopes"]
    validate(result.run)
    json.dumps(result.run, allow_nan=False)  # other languages' parsers refuse NaN


def test_the_schema_describes_every_field_of_every_record():
    pending = [Run]
    while pending:
        hint = pending.pop()
        pending += typing.get_args(hint)
        if dataclasses.is_dataclass(hint):
            fields = typing.get_type_hints(hint)
            described = SCHEMA if hint is Run else SCHEMA["$defs"][hint.__name__]
            assert described["properties"].keys() - {"format"} == fields.keys(), hint
            pending += fields.values()


@pytest.mark.parametrize("change", [{"peak": "1 MiB"}, {"peak": 1.5}, {"nodeid": None}, {"sites": [{}]}])
def test_the_schema_refuses_wrong_values(change):
    test = {"nodeid": "t", "sweep": "t", "outcome": "passed", "added_later": 1}
    validate({"format": 1, "tests": [test]})
    with pytest.raises(jsonschema.ValidationError):
        validate({"format": 1, "tests": [test | change]})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_saved_again_reads_the_same(tmp_path, encoding):
    run = run_of(case("test_größe[日本]", 20_000))
    path = tmp_path / "run.json"
    save_run(run, path)
    text = json.dumps(
        json.loads(path.read_bytes()) | {"later": 1}, indent="\t", sort_keys=True, ensure_ascii=False
    )
    path.write_bytes(text.replace("\n", "\r\n").replace("20971520000", "2.097152e+10").encode(encoding))
    assert load_run(path) == run


def test_any_text_survives_saving(tmp_path):
    save_run(hostile_run(), tmp_path / "run.json")
    assert load_run(tmp_path / "run.json") == hostile_run()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "is empty"),
        (b'{"format": 2, "tests": 7}', "format 2 is newer"),
        (b'{"tests": []}', 'no "format"'),
        (b"[1]", 'no "format"'),
        (b'{"format": 1, "tests": [],}', "broken JSON"),
        (b'{"format": 1}', 'no "tests"'),
        (b"<!doctype html>", "HTML or XML"),
        (b"PK\x03\x04\x14\x00", "unpack it"),
        (b"\x89PNG\r\n\x1a\n\xff", "not JSON"),
        (b'{"a": 1}\n{"a": 2}', "more follows"),
        (b'{"format": 1,\n<<<<<<< HEAD\n"tests": []}', "merge-conflict markers, from line 2"),
        (b'{"format": 1, "tests": [{"nodeid": "t"}]}', "sweep, outcome is missing"),
        (b'{"format": 1, "tests": [], "started": "today"}', "started: expected"),
        pytest.param(b"[" * 200_000, "nested more than 64 deep", id="deep"),
    ],
)
def test_an_unreadable_file_gives_its_name_and_the_cause_in_one_line(tmp_path, content, cause):
    path = tmp_path / "run.json"
    path.write_bytes(content)
    with pytest.raises(UnreadableRun, match=cause) as error:
        load_run(path)
    assert str(error.value).startswith(f"{path}: ") and "\n" not in str(error.value)


def test_a_file_cut_anywhere_is_called_cut(tmp_path):
    whole, path = FORMAT_1.read_bytes().strip(), tmp_path / "cut.json"
    for length in random.Random(0).sample(range(1, len(whole)), 300):
        path.write_bytes(whole[:length])
        with pytest.raises(UnreadableRun, match="cut short"):
            load_run(path)


def test_writing_makes_folders_follows_links_and_keeps_the_mode(tmp_path):
    target, link = tmp_path / "a" / "b" / "run.json", tmp_path / "latest.json"
    write_atomically(target, "old")
    target.chmod(0o600)
    link.symlink_to(target)
    with target.open() as reader:
        write_atomically(link, "new")
        assert reader.read() == "old"
    assert link.is_symlink() and target.read_text() == "new"
    assert target.stat().st_mode & 0o777 == 0o600
    assert list(target.parent.iterdir()) == [target]


def test_a_write_that_fails_half_way_leaves_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    path = tmp_path / "run.json"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_atomically(path, "x" * 2000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, "text")
        assert reader.read() == b"text"
    assert pipe.is_fifo()


@pytest.mark.parametrize(
    ("workers", "lanes"),
    [
        ({"unit.json": None, "slow.json": None}, ["unit", "slow"]),
        ({"a/run.json": None, "b/run.json": None}, ["a", "b"]),
        ({"a/x/run.json": None, "b/x/run.json": None}, ["run-1", "run-2"]),
        ({"a.json": "gw0", "b.json": "gw0"}, ["a/gw0", "b/gw0"]),
        ({"a.json": "rank0", "b.json": "rank1"}, ["rank0", "rank1"]),
    ],
)
def test_merging_gives_every_process_its_own_lane(workers, lanes):
    def run(worker):
        finding = Finding("regression", "test_it.py::t", MiB, "up", worker=worker)
        return run_of(case("t", worker=worker), findings=(finding,))

    merged = merge({Path(name): run(worker) for name, worker in workers.items()})
    assert [test.worker for test in merged.tests] == [finding.worker for finding in merged.findings] == lanes


def test_a_test_is_missing_only_if_no_shard_ran_it():
    def shard(own, other, **fields):
        change = Change(f"test_it.py::{own}", None, "peak", MiB, MiB, "same")
        comparison = Comparison(missing=(f"test_it.py::{other}", "gone"), changes=(change,))
        return run_of(case(own), baseline=comparison, **fields)

    merged = merge({Path("1.json"): shard("a", "b"), Path("2.json"): shard("b", "a", finished=False)})
    assert merged.baseline.missing == ("gone",)
    assert [change.worker for change in merged.baseline.changes] == ["1", "2"]
    assert not merged.finished


@pytest.mark.parametrize("option", ["--hostmem-json", "--hostmem-html"])
@pytest.mark.parametrize("name", ["test_it.py", "doctests.rst"])
def test_an_output_option_without_its_path_does_not_replace_the_tests(suite, option, name):
    file = suite.write("def test_it(): pass", name)
    before = file.read_bytes()
    result = suite.pytest(option, name)
    assert (result.code, "is not a report" in result.out, file.read_bytes()) == (4, True, before)


def test_only_collecting_leaves_the_last_runs_files_alone(suite):
    suite.write("[pytest]\nhostmem = true\nhostmem_json = saved.txt", "pytest.ini")
    suite.write("def test_it(): pass")
    assert [suite.pytest().code, suite.pytest().code, suite.pytest("--collect-only").code] == [0, 0, 0]
    assert len(load_run(suite.path / "saved.txt").tests) == 1
    assert "1 test measured" in suite.hostmem("report").out
