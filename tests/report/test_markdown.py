from dataclasses import replace

from harness import MiB
from markdown_it import MarkdownIt
from records import FORMAT_1, HOSTILE, case, hostile_run, run_of

from pytest_hostmem._fit.peak import with_peak
from pytest_hostmem._model.machine import Admission, WorkerRecord
from pytest_hostmem._model.records import Finding
from pytest_hostmem._report.judging import against
from pytest_hostmem._report.markdown import render_markdown
from pytest_hostmem._report.text import printable
from pytest_hostmem._storage.files import load_run
from pytest_hostmem._verdicts.baseline import Baseline


def tokens(run):
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(render_markdown(run))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def test_findings_come_first_with_their_evidence_and_remedy():
    run = load_run(FORMAT_1)
    text = render_markdown(run)
    worst = max((f for f in run.findings if f.kind == "budget"), key=lambda finding: finding.bytes)
    assert text.index(worst.message) < text.index("**Remedy:**") < text.index("### Largest tests")
    assert f"at `{worst.site}`" in text


def test_users_text_never_becomes_markup():
    run = hostile_run()
    parsed = tokens(against(Baseline(run_of(replace(run.tests[0], peak=0), case(HOSTILE))), run))
    kinds = {token.type for token in parsed}
    assert not kinds & {"html_inline", "html_block", "link_open", "image", "em_open", "s_open"}
    assert not [token for token in parsed if token.type == "text" and "@team" in token.content]
    in_code = [token.content for token in parsed if token.type == "code_inline"]
    assert in_code.count(printable(run.tests[0].nodeid)) == 4  # two findings, and a cell of each table
    assert all(line.isprintable() for line in render_markdown(run).split("\n"))


def test_a_quoted_command_is_one_code_span():
    finding = Finding("regression", "t", MiB, "it rose", "Run `hostmem baseline`, or `a <b> @c` and *d*.")
    in_code = [token.content for token in tokens(run_of(findings=(finding,))) if token.type == "code_inline"]
    assert in_code == ["t", "hostmem baseline", "a <b> @c", "*d*"]


def test_a_message_cannot_close_its_code_block():
    finding = Finding("budget", "t", MiB, "first\n```\n# heading")
    (block,) = [token for token in tokens(run_of(findings=(finding,))) if token.type == "fence"]
    assert block.content == finding.message + "\n"


def test_a_large_run_fits_in_a_comment_on_a_pull_request():
    long = "x" * 5000
    tests = [case(f"test_{sweep}[{n}{long}]", 500) for sweep in range(30) for n in range(10)]
    findings = tuple(Finding("budget", t.nodeid, MiB, f"{long}\n" * 20, long, True) for t in tests)
    saved = run_of(*(case(f"gone[{n}{long}]") for n in range(50)), *(replace(t, peak=0) for t in tests[50:]))
    text = render_markdown(against(Baseline(saved), run_of(*tests, findings=findings, warnings=(long,))))
    assert len(text) < 65_536
    assert "450 more findings" in text


def test_the_runs_peak_and_the_cases_that_cannot_fit_are_there():
    worker = WorkerRecord(None, "here", 1.8e9 - 1, 30 * MiB, 100 * MiB, 1024 * MiB)
    refused = Admission("test_it.py::test_huge", None, 3072 * MiB, "expected", room=900 * MiB)
    text = render_markdown(with_peak(run_of(case("t", 500), workers=(worker,), admissions=(refused,))))
    assert "the run's host peak was 600 MiB of the 1 GiB allowed, during test_it.py::t\n" in text
    assert "3 GiB  test_it.py::test_huge, by its `expected`" in text


def test_what_was_not_measured_never_reads_as_a_pass_or_as_zero():
    text = render_markdown(run_of(case("t", retained=None, budgets={"retained": MiB})))
    assert "**No findings. 1 budget could not be checked.**" in text
    assert "| 64 MiB |  | not measured |" in text
