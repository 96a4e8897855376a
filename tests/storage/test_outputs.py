"""An output replaces only an empty file or an earlier output of its kind, and its failure is the run's."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from records import FORMAT_1

from pytest_hostmem._cli.main import main

OPTIONS = ("--html", "--json", "--markdown", "--speedscope", "--output")
USERS_FILES = {
    "package.json": '{"name": "app", "format": 1, "hostmem_baseline": "b.json"}',
    "suite.json": '{"format": 1, "tests": []}',
    "index.html": "<!doctype html>\n<html><head><title>Memory report</title>",
    "README.md": "## Memory report\n\n**Draft.** What we found.",
    "Makefile": "all:\n",
    "weights": "\0" * 64,
    "padded": " " * (2 << 20) + "text",
}
# How the first release began those whose form has changed since.
FIRST_RELEASE = {
    "--html": """

<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>Memory report</title>
""",
    "--markdown": "## Memory report\n\n**No findings.** 1 test: 1 passed.\n",
    "--json": FORMAT_1.read_text(),
}
RUNS = "def test_it(): open('ran', 'w').close()"

needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@pytest.fixture
def write(tmp_path, monkeypatch, capsys):
    """Has the `hostmem` command write a saved run in another form. Returns the exit code and the errors."""
    monkeypatch.chdir(tmp_path)

    def call(option, name, *more):
        code = main(["baseline" if option == "--output" else "report", str(FORMAT_1), option, name, *more])
        return code, capsys.readouterr().err

    return call


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", USERS_FILES)
def test_a_users_file_stays_also_behind_a_link(write, option, name):
    Path(name).write_text(USERS_FILES[name])
    Path("link").symlink_to(name)
    for given in (name, "link"):
        code, error = write(option, given)
        assert code == 2 and error.startswith(f"hostmem: {option}: {given} is no")
    assert Path(name).read_text() == USERS_FILES[name]


def test_each_form_replaces_its_own_kind_and_no_other(write):
    for option in OPTIONS:
        assert write(option, option.strip("-")) == (0, "")
    codes = {(option, other): write(option, other.strip("-"))[0] for option in OPTIONS for other in OPTIONS}
    assert codes == {(option, other): 0 if option == other else 2 for option, other in codes}


@pytest.mark.parametrize("option", OPTIONS)
def test_an_empty_file_is_replaced_and_so_is_an_output_that_was_saved_again(write, option):
    write(option, "out")
    first = Path("out").read_bytes()
    text = first.decode()
    forms = [b"", b"\xef\xbb\xbf\r\n", text.replace("\n", "\r\n").encode(), text.encode("utf-8-sig")]
    forms += [text.encode("utf-16"), first[:900], FIRST_RELEASE.get(option, "").encode()]
    if text.startswith("{"):
        forms.append(json.dumps(json.loads(text), indent=2, sort_keys=True).encode())
    for form in forms:
        Path("out").write_bytes(form)
        assert write(option, "out") == (0, ""), form[:100]
        assert len(Path("out").read_bytes()) == len(first)


def test_a_link_stays_a_link(write):
    Path("link").symlink_to("build/run.json")
    assert [write("--json", "link"), write("--json", "link")] == [(0, "")] * 2
    assert Path("link").is_symlink() and json.loads(Path("build/run.json").read_text())["tests"]


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("folder", "is a folder"),
        ("new/", "is a folder"),
        ("file/out", "a part of that path is a file"),
        ("loop", "Too many levels of symbolic links"),
        ("x" * 300, "too long"),
        pytest.param("/dev/full", "No space left", marks=needs_dev_full),
    ],
    ids=lambda text: text[:12],
)
def test_what_cannot_be_written_is_an_error_with_its_cause(write, option, name, cause):
    Path("folder").mkdir()
    Path("file").touch()
    Path("loop").symlink_to("loop")
    code, error = write(option, name)
    assert code == 2 and cause in error and name.rstrip("/") in error


def test_two_names_of_one_file_are_refused_and_a_refusal_writes_nothing(write):
    Path("empty").touch()
    Path("notes").write_text("mine")
    Path("soft").symlink_to("empty")
    Path("hard").hardlink_to("empty")
    for name in ("./empty", "soft", "hard"):
        assert "would both go to" in write("--html", "empty", "--json", name)[1]
    assert write("--html", "new/report.html", "--markdown", "notes")[0] == 2
    assert (sorted(os.listdir()), Path("empty").read_text()) == (["empty", "hard", "notes", "soft"], "")


@needs_dev_full
def test_one_output_that_fails_does_not_cost_the_others(write):
    assert write("--html", "/dev/full", "--json", "run.json")[0] == 2
    assert json.loads(Path("run.json").read_text())["tests"]


# pytest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hostmem-json=package.json", "package.json is not a report"),
        ("--hostmem-html=index.html", "index.html is not a report"),
        ("--hostmem -o hostmem_html=README.md", "README.md is not a report"),
        ("--hostmem-html=saved.json", "saved.json is not a report"),
        ("--hostmem-json test_it.py::test_it", "test_it.py::test_it is a test"),
        ("--hostmem-json=out --hostmem-html=./out", "would both go to"),
        ("--hostmem-baseline=saved.json --hostmem-json=link", "link is the baseline that this run is judged"),
        ("--hostmem-json=/proc/self/out", "cannot write /proc/self/out"),
    ],
)
def test_pytest_refuses_before_any_test_runs(suite, arguments, message):
    suite.write(RUNS)
    files = USERS_FILES | {"saved.json": FORMAT_1.read_text()}
    for name, text in files.items():
        (suite.path / name).write_text(text)
    (suite.path / "link").symlink_to("saved.json")
    result = suite.pytest(*arguments.split())
    assert (result.code, (suite.path / "ran").exists()) == (4, False) and message in result.out
    assert {name: (suite.path / name).read_text() for name in files} == files


def test_a_rank_does_not_replace_its_own_baseline(suite):
    suite.write(RUNS)
    shutil.copy(FORMAT_1, suite.path / "run.rank1.json")
    launch = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}
    result = suite.pytest("--hostmem-json=run.json", "--hostmem-baseline=run.json", env=launch)
    assert result.code == 4 and "run.rank1.json is the baseline" in result.out


def test_a_journals_report_does_not_replace_its_baseline(suite):
    suite.write(RUNS)
    shutil.copy(FORMAT_1, suite.path / "saved.json")
    suite.pytest("--hostmem-baseline=saved.json")
    result = suite.hostmem("report", "--json", "saved.json")
    assert result.code == 2 and "saved.json is the baseline" in result.out


def test_standard_output_may_lead_to_a_log(suite):
    suite.write(RUNS)
    log = suite.write("earlier step\n", "log")
    with log.open("a") as file:
        argv = [sys.executable, "-m", "pytest", "-p", "hostmem", "--hostmem-json=/dev/stdout"]
        subprocess.run(argv, stdout=file, cwd=suite.path, env=suite.environment(), check=True)
    assert log.read_text().startswith("earlier step\n") and '{"format":1' in log.read_text()


@needs_dev_full
@pytest.mark.parametrize("more", ["", "--no-summary", "--hostmem-report-only", "-p xdist -n1"])
def test_a_full_disk_fails_a_run_that_passed(suite, more):
    suite.write(RUNS)
    result = suite.measure("--hostmem-html=/dev/full", *more.split())
    assert (result.code, result.counts) == (3, {"passed": 1})
    assert result.out.count("error: --hostmem-html: cannot write /dev/full: No space left") == 1


@pytest.mark.parametrize(("outcome", "code"), [(True, 3), (False, 1)])
def test_a_file_that_the_run_itself_has_made_stays(suite, outcome, code):
    suite.write(
        f"def test_it():\n    print('results', file=open('out', 'w'), flush=True)\n    assert {outcome}"
    )
    result = suite.pytest("--hostmem-json=out")
    assert (result.code, (suite.path / "out").read_text()) == (code, "results\n")
    assert "out is not a report" in result.out


# hostmem run


@needs_dev_full
@pytest.mark.parametrize(("own", "code"), [(0, 2), (7, 7)])
def test_a_scripts_exit_code_tells_of_an_output_that_failed(suite, own, code):
    suite.write(f"log = open('log', 'w')\nlog.write('never closed')\nraise SystemExit({own})", "script.py")
    result = suite.hostmem("run", "--json", "/dev/full", "script.py")
    assert (result.code, (suite.path / "log").read_text()) == (code, "never closed")
    assert "error: --json: cannot write /dev/full" in result.out


# Which run `hostmem report` shows


def test_a_report_says_when_its_run_began(suite):
    saved = json.loads(FORMAT_1.read_text()) | {"started": 86400 + 3660}
    suite.write(json.dumps(saved), "run.json")
    for form in ((), ("--markdown", "-")):
        assert "run began on 1970-01-02 01:01 UTC" in suite.hostmem("report", "run.json", *form).out


@pytest.mark.parametrize(
    ("conftest", "code"),
    [
        ("import absent", 4),
        ("import os\nos.kill(os.getpid(), 9)", -signal.SIGKILL),
        ("import os\ndef pytest_configure(): os._exit(9)", 9),
    ],
    ids=["raises", "killed", "exits"],
)
def test_an_older_run_does_not_pass_for_one_that_died_in_its_conftest(suite, conftest, code):
    suite.write("def test_older(): pass")
    suite.pytest("--hostmem")
    file = suite.write(conftest, "conftest.py")
    assert suite.pytest("--hostmem").code == code
    report = suite.hostmem("report", "-vv", "--markdown", "summary.md").out
    assert "test_older" not in report and "the run did not finish" in report and "conftest.py" in report
    assert "The run did not finish." in (suite.path / "summary.md").read_text()
    earlier = report.partition("for the run before it: hostmem report ")[2].split()[0]
    assert "test_older" in suite.hostmem("report", "-vv", earlier).out

    file.unlink()
    suite.pytest("--hostmem", "-p", "xdist", "-n1")
    assert "1 test measured, no findings\n" in suite.hostmem("report").out


def test_a_run_that_keeps_no_journal_does_not_hide_the_latest(suite):
    suite.write("def test_older(): pass")
    suite.pytest("--hostmem")
    for options in ("", "--hostmem --collect-only", "--hostmem --help", "--hostmem -o hostmem_journal=false"):
        suite.pytest(*options.split())
    assert "test_older" in suite.hostmem("report", "-vv").out


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("def test_it(): die(os.getpid())", ()),
        ("def test_it(): pass\ndie(os.getpid())", ()),
        ("def test_it(): time.sleep(1), die(os.getppid()), die(os.getpid())", ("-p", "xdist", "-n1")),
    ],
    ids=["test", "collection", "xdist"],
)
def test_an_older_saved_run_does_not_pass_for_one_that_was_killed(suite, source, options):
    suite.write(f"def die(pid): 'DIE' in os.environ and os.kill(pid, 9)\n{source}")
    suite.measure()
    assert suite.pytest("--hostmem-json=run.json", *options, env={"DIE": "1"}).code == -signal.SIGKILL
    assert json.loads((suite.path / "run.json").read_text())["finished"] is False
    assert "killed (fails): test_it.py" in suite.hostmem("report", "run.json").out
    shutil.rmtree(suite.path / ".hostmem")
    assert "the run was killed, or is still going" in suite.hostmem("report", "run.json").out


@pytest.mark.parametrize("options", [(), ("-p", "xdist", "-n1")])
def test_a_mistyped_path_leaves_the_saved_run(suite, options):
    suite.write("def test_it(): pass")
    saved = suite.measure().run
    assert suite.pytest("--hostmem-json=run.json", "tset_it.py", *options).code == pytest.ExitCode.USAGE_ERROR
    assert json.loads((suite.path / "run.json").read_text()) == saved
