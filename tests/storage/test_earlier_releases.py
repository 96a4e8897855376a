"""Runs, journals and baselines that earlier releases really wrote open whole in every command."""

import json
import shutil

import jsonschema
import pytest
from harness import ROOT, MiB, mib

from pytest_hostmem._cli.main import main

STORED = ROOT / "tests/data/releases"
SCHEMA = json.loads((ROOT / "pytest_hostmem/_storage/format-1.schema.json").read_bytes())
RELEASES = ["050f606", "5ddbe74"]
# The details that the changelog says are gone. What they told is in the upgraded run's lifetimes.
REWRITTEN = ("kept", "holders", "traced")


def reported(source, folder):
    outputs = {"--json": "run.json", "--html": "run.html", "--markdown": "run.md"}
    options = [f"{option}={folder / name}" for option, name in outputs.items()]
    assert main(["report", str(source), "-v", *options]) == 0
    run = json.loads((folder / "run.json").read_bytes())
    jsonschema.validate(run, SCHEMA)
    assert "test_leak" in (folder / "run.md").read_text(encoding="utf-8")
    return run


def as_in(old, new):
    """`new` without the keys that have been added since."""
    if isinstance(old, dict):
        return {key: as_in(old[key], new[key]) for key in old}
    if isinstance(old, list):
        return [as_in(*pair) for pair in zip(old, new, strict=True)]
    return new


def holders(test):
    return [(each["path"], each["bytes"]) for each in test.get("holders", ())]


def check_tests(old, new):
    for then, now in zip(old, new, strict=True):
        stated = {key: value for key, value in then.items() if key not in REWRITTEN}
        assert (as_in(stated, now), holders(now)) == (stated, holders(then))


@pytest.mark.parametrize("release", RELEASES)
def test_a_saved_run_loses_nothing(release, tmp_path):
    old = json.loads((STORED / release / "run.json").read_bytes())
    new = reported(STORED / release / "run.json", tmp_path)
    check_tests(old.pop("tests"), new["tests"])
    assert as_in(old, new) == old
    assert reported(shutil.move(tmp_path / "run.json", tmp_path / "again.json"), tmp_path) == new


@pytest.mark.parametrize("release", RELEASES)
def test_a_killed_runs_journal_is_judged_anew(release, tmp_path):
    lines = (STORED / release / "journal/main.jsonl").read_text(encoding="utf-8").splitlines()
    run = reported(STORED / release / "journal", tmp_path)
    check_tests([each["test"] for each in map(json.loads, lines) if "test" in each], run["tests"][:-1])
    assert not run["warnings"]
    found = {each["subject"].partition("::")[2]: each for each in run["findings"]}
    assert {
        name: (each["kind"], each["cause"]) for name, each in found.items() if name != "test_regrown"
    } == {
        "test_over_budget": ("budget", None),
        "test_leak": ("growth", "live"),
        "test_cycle": ("growth", "cycle"),
        "test_native": ("growth", "native"),
        "test_outlier[24]": ("outlier", None),
        "test_last": ("killed", None),
        "": ("resident", None),
    }
    assert (found["test_leak"]["holder"], found["test_leak"]["bytes"]) == (
        "test_faults.KEPT[4]",
        mib(4, within=0.5),
    )
    assert found["test_regrown"]["holder"] == "test_faults.STAGING['buffer']"
    assert found["test_last"]["site"]["line"] == 18


@pytest.mark.parametrize("source", ["run.json", "journal"])
@pytest.mark.parametrize("release", RELEASES)
def test_the_other_commands_take_them(release, source, tmp_path, capsys):
    stored, baseline = str(STORED / release / source), tmp_path / "baseline.json"
    assert main(["plan", stored, "--memory=1GiB"]) == 0
    assert main(["baseline", stored, f"--output={baseline}"]) == 0
    assert len(json.loads(baseline.read_bytes())["tests"]) == 31
    assert main(["compare", str(baseline), stored]) == 0
    assert f"{29 if source == 'journal' else 30} unchanged" in capsys.readouterr().out


def test_their_baselines_pass_the_same_code_and_fail_a_regression(suite):
    shutil.copy(STORED / "faults.py", suite.path / "test_faults.py")
    small = shutil.copy(STORED / "5ddbe74/baseline.json", suite.path)
    result = suite.measure(f"--hostmem-baseline={small}", "--hostmem-strict", env={"LAST": "64"})
    failures = {(each["kind"], each["subject"].partition("::")[2]) for each in result.findings(failed=True)}
    assert failures == {("budget", "test_over_budget"), ("regression", "test_last")}, result.out
    assert result.finding("regression")["bytes"] == pytest.approx(56 * MiB, abs=MiB)
    assert "does not cover imports" in result.out
    for release in RELEASES:
        compared = suite.hostmem("compare", STORED / release / "run.json", "run.json")
        assert compared.code == 1 and "1 regressed" in compared.out, compared.out
    assert suite.hostmem("baseline", "run.json", "-o", small).code == 0
    assert "fixture model" in (suite.path / "baseline.json").read_text(encoding="utf-8")
