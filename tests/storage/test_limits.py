"""Files that no run writes: each gives one line and exit code 2, never a traceback."""

import json
import sys

import pytest
from harness import MiB
from records import FORMAT_1

from pytest_hostmem._cli import report
from pytest_hostmem._cli.main import main
from pytest_hostmem._host import cgroup
from pytest_hostmem._storage.files import UnreadableRun, load_run

OPENING = FORMAT_1.with_suffix(".jsonl").read_text().splitlines()[0]


def holding(fields, folder, suffix):
    test = f'{{"nodeid": "t", "sweep": "t", "outcome": "passed", {fields}}}'
    path = folder / f"bad{suffix}"
    path.write_text(
        f'{OPENING}\n{{"test": {test}}}\n' if suffix == ".jsonl" else f'{{"format": 1, "tests": [{test}]}}'
    )
    return path


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (f'"params": {{"x": {"[" * 900}{"]" * 900}}}', "nested more than 64 deep"),
        (f'"params": {{"x": {"[" * 90_000}{"]" * 90_000}}}', "nested more than 64 deep"),
        (f'"peak": {10**400}', "(401 digits) is out of range"),
        (f'"peak": {"9" * 90_000}', "out of range"),
        ('"duration": -1e400', "-1e400 is out of range"),
    ],
    ids=["deep", "deeper", "large", "larger", "infinite"],
)
def test_what_is_past_a_limit_is_refused(tmp_path, capsys, suffix, fields, cause):
    path = holding(fields, tmp_path, suffix)
    assert main(["compare", str(FORMAT_1), str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"hostmem: {path}: ") and cause in line


def test_what_is_just_inside_the_limits_is_read(tmp_path):
    nested = "[" * 60 + "]" * 60
    (test,) = load_run(holding(f'"peak": {2**63 + 1}, "params": {{"x": {nested}}}', tmp_path, ".json")).tests
    assert (test.peak, test.params) == (2**63 + 1, {"x": json.loads(nested)})


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("big.json", 8000, "larger than 1 GiB"),
        ("big.jsonl", 8000, "larger than 1 GiB"),
        ("big.json", 600, "too large"),
        ("big.jsonl", 600, "a line of more than 64 MiB"),
    ],
)
def test_a_huge_file_is_refused_under_a_memory_cap(suite, name, size, cause):
    with (suite.path / name).open("wb") as file:
        file.write(b'{"format": 1, "tests": [')
        file.truncate(size * MiB)  # sparse
    capped = 'ulimit -v 400000; exec "$@"'
    result = suite.command("sh", "-c", capped, "sh", sys.executable, "-m", "pytest_hostmem", "report", name)
    (line,) = result.out.splitlines()
    assert result.code == 2 and line.startswith(f"hostmem: {name}: ") and cause in line


def test_a_small_file_that_would_fill_the_cgroup_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroup, "memory_ceiling", lambda: 100 * MiB)
    path = holding(f'"params": {{"x": [{"[]," * 2_000_000}[]]}}', tmp_path, ".json")
    with pytest.raises(UnreadableRun, match="too large to read in the 100 MiB"):
        load_run(path)


def test_a_bad_baseline_stops_pytest_with_the_cause(suite):
    baseline = holding(f'"peak": {10**400}', suite.path, ".json")
    result = suite.pytest(f"--hostmem-baseline={baseline}")
    assert result.code == pytest.ExitCode.USAGE_ERROR and "out of range" in result.out


def test_an_error_of_our_own_does_not_exit_like_a_regression(monkeypatch, capsys):
    monkeypatch.setattr(report, "execute", lambda options: 1 // 0)
    assert main(["report"]) == 2
    assert "unexpected ZeroDivisionError" in capsys.readouterr().err
