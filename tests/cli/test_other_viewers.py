"""What is saved for speedscope and for memray's own reporters."""

import json
import sys
from pathlib import Path

import pytest
from records import FORMAT_1


def test_a_report_for_speedscope_replaces_an_earlier_one_but_no_saved_run(suite):
    for _ in range(2):
        assert suite.hostmem("report", FORMAT_1, "--speedscope", "peaks.json").code == 0
    largest = json.loads((suite.path / "peaks.json").read_text())["profiles"][0]
    assert largest["endValue"] == max(test["peak"] or 0 for test in json.loads(FORMAT_1.read_text())["tests"])
    (suite.path / "run.json").write_bytes(FORMAT_1.read_bytes())
    assert "is not replaced" in suite.hostmem("report", "--speedscope", "run.json", FORMAT_1).out


def test_memrays_reporters_open_a_kept_capture(suite):
    pytest.importorskip("memray")
    suite.write("""
        def make_golden(): return np.ones(32 * MiB, np.uint8)

        @pytest.mark.parametrize("name", ["a/b", "a:b", "x" * 300])
        def test_it(name): make_golden()
    """)
    tests = suite.measure("--hostmem-captures=kept").tests
    assert {test["attribution"] for test in tests} == {"memray"}
    assert sorted(Path(test["memray_file"]) for test in tests) == sorted((suite.path / "kept").iterdir())
    assert "test_it-a-b" in tests[0]["memray_file"]
    assert (
        suite.command(
            sys.executable, "-m", "memray", "flamegraph", "-o", "f.html", tests[0]["memray_file"]
        ).code
        == 0
    )
    assert "make_golden" in (suite.path / "f.html").read_text()


def test_captures_are_kept_only_when_asked_for(suite):
    suite.write("def test_it(): pass", prelude="")
    assert suite.measure("--hostmem-trace=all").tests[0]["memray_file"] is None
    assert suite.measure("-o", "hostmem_captures=kept").tests[0]["attribution"] != "memray"
    assert not list(suite.path.rglob("*.bin"))
    assert "makes none" in suite.pytest("--hostmem-captures=kept", "--hostmem-trace=off").out
    assert "cannot write in" in suite.pytest("--hostmem-captures=test_it.py/kept").out
