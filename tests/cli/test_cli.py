import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import mib
from records import FORMAT_1, case, hostile_run, run_of

from pytest_hostmem._storage.files import load_run, save_run

LEAKING = """
    KEPT = []

    @pytest.mark.parametrize("n", range(12))
    def test_leaks(n):
        KEPT.append(np.ones((16 if n < 6 else 0) * MiB, np.uint8))
"""


def test_a_saved_run_is_printed_and_written_in_every_form(suite):
    result = suite.hostmem("report", FORMAT_1, "--html=a/r.html", "--json=b/r.json", "--markdown=c/r.md")
    assert result.code == 0
    assert "test_gather[64]" in result.out and "wrote a/r.html" in result.out
    assert load_run(suite.path / "b/r.json") == load_run(FORMAT_1)
    assert "test_gather[64]" in (suite.path / "a/r.html").read_text(encoding="utf-8")
    assert "test_gather[64]" in (suite.path / "c/r.md").read_text(encoding="utf-8")


def test_the_installed_command_is_the_same_program(suite):
    script = Path(sys.executable).with_name("hostmem")
    assert suite.command(script, "report", FORMAT_1) == suite.hostmem("report", FORMAT_1)


def test_reports_import_no_array_library_and_no_pytest(suite):
    code = (
        "import sys; from pytest_hostmem._cli.main import main; main(sys.argv[1:]);"
        "print({'numpy', 'torch', 'plotly', 'pytest'} & set(sys.modules))"
    )
    result = suite.command(sys.executable, "-c", code, "report", FORMAT_1, "--html", "r.html")
    assert result.out.splitlines()[-2:] == ["wrote r.html", "set()"]


@pytest.mark.parametrize("stdout", ["-", "/dev/stdout"])
def test_an_output_on_stdout_comes_alone_and_can_be_appended_to_a_file(suite, stdout):
    assert json.loads(suite.hostmem("report", FORMAT_1, "--json", stdout).out)["format"] == 1
    summary = suite.path / "summary.md"
    summary.write_text("earlier step\n")
    with summary.open("a") as file:
        argv = [sys.executable, "-m", "pytest_hostmem", "report", FORMAT_1, "--markdown", stdout]
        subprocess.run(argv, stdout=file, check=True)
    assert summary.read_text(encoding="utf-8").startswith("earlier step\n## Memory report")


def test_a_closed_pipe_is_no_error(suite):
    argv = [sys.executable, "-m", "pytest_hostmem", "report", FORMAT_1]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_with_no_file_it_reads_the_latest_journal(suite):
    suite.write(LEAKING)
    live = suite.measure("-k", "not 6 and not 7 and not 8 and not 9 and not 10 and not 11")
    assert suite.hostmem("report", "--json", "journal.json").code == 0
    rebuilt = load_run(suite.path / "journal.json")
    assert [(test.nodeid, test.peak) for test in rebuilt.tests] == [
        (t["nodeid"], t["peak"]) for t in live.tests
    ]
    assert [finding.message for finding in rebuilt.findings] == [live.finding("growth")["message"]]


def test_shards_merge_and_are_judged_apart(suite):
    suite.write(LEAKING)
    for name, cases in (("leaky", range(6)), ("clean", range(6, 12))):
        suite.pytest(f"--hostmem-json={name}.json", *(f"test_it.py::test_leaks[{n}]" for n in cases))
    result = suite.hostmem("report", "leaky.json", "--json", "all.json", "clean.json", "./leaky.json")
    assert result.code == 0, result.out
    merged = load_run(suite.path / "all.json")
    assert [test.worker for test in merged.tests] == ["leaky"] * 6 + ["clean"] * 6
    assert [(f.kind, f.worker, f.bytes) for f in merged.findings] == [("growth", "leaky", mib(16, within=1))]


def test_compare_says_what_moved_and_exits_1_only_on_a_regression(suite):
    save_run(run_of(case("up", 100), case("down", 100), case("flat", 100), case("gone")), suite.path / "old")
    save_run(run_of(case("up", 120), case("down", 40), case("flat", 101), case("new")), suite.path / "fine")
    save_run(run_of(case("up", 300)), suite.path / "worse")

    fine = suite.hostmem("compare", "old", "fine")
    assert fine.code == 0
    assert [" ".join(line.split()) for line in fine.out.splitlines()] == [
        *("grew:", "+20 MiB test_it.py::up host peak 100 MiB -> 120 MiB"),
        *("shrank:", "-60 MiB test_it.py::down host peak 100 MiB -> 40 MiB"),
        *("new:", "test_it.py::new", "missing:", "test_it.py::gone"),
        "1 grew, 1 shrank, 1 unchanged, 1 new, 1 missing",
    ]
    worse = suite.hostmem("compare", "old", "worse", "--markdown", "pr.md", "--json", "judged")
    assert worse.code == 1
    assert "host peak 300 MiB, up from 100 MiB in the baseline (allowed: 141 MiB)" in worse.out
    assert "| 100 MiB | 300 MiB | +200 MiB | **regressed** |" in (suite.path / "pr.md").read_text("utf-8")
    assert suite.hostmem("compare", "worse", "judged").code == 0  # the earlier verdict is not carried over


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize("argv", [("report", "-v", "odd.json"), ("compare", "plain.json", "odd.json")])
def test_users_text_cannot_control_the_terminal(suite, argv, encoding):
    save_run(hostile_run(), suite.path / "odd.json")
    save_run(run_of(case("test_größe")), suite.path / "plain.json")
    result = suite.hostmem(*argv, env={"PYTHONIOENCODING": encoding})
    assert result.code == 0 and "<b>bold</b>" in result.out
    assert all(line.isprintable() for line in result.out.split("\n"))


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("", "report,compare,isolate"),
        ("repot", "invalid choice"),
        ("report --pdf x", "--pdf"),
        ("report", "no journal"),
        ("report absent.json", "absent.json: no such file"),
        ("report absent.jsonl", "absent.jsonl"),
        ("report run.json cut.json", "cut.json: the file is cut short"),
        ("compare run.json", "NEW"),
        ("compare cut.json run.json", "cut short"),
        ("report run.json --html run.json/r.html", "cannot write run.json/r.html"),
        ("report run.json --html .", ". is a folder"),
        ("report run.json --json run.json", "is being read"),
        ("report --html cut.json run.json", "cut.json is not a report of this kind"),
        ("report run.json --html r --markdown r", "both go to r"),
        ("isolate test_absent run.json", "test_absent"),
    ],
)
def test_a_wrong_call_gives_one_line_and_exit_2(suite, argv, cause):
    shutil.copy(FORMAT_1, suite.path / "run.json")
    (suite.path / "cut.json").write_bytes(FORMAT_1.read_bytes()[:500])
    result = suite.hostmem(*argv.split())
    (line,) = result.out.splitlines()
    assert result.code == 2 and line.startswith("hostmem: ") and cause in line
    assert (suite.path / "run.json").read_bytes() == FORMAT_1.read_bytes()
