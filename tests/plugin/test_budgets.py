"""A broken budget is an ordinary failure, and bad input is one clear error."""

import xml.etree.ElementTree as ElementTree

import pytest
from harness import MiB

OVER = """
    KEPT = []

    @pytest.mark.hostmem(peak="16 MiB")
    def test_peak():
        np.ones(48 * MiB, np.uint8)

    @pytest.mark.hostmem(retained="1 MiB")
    def test_retained():
        KEPT.append(np.ones(8 * MiB, np.uint8))

    @pytest.mark.hostmem(peak="64 MiB", retained=0)
    def test_within():
        np.ones(48 * MiB, np.uint8)
"""


def test_the_model_fails_the_case_and_names_the_call(suite):
    suite.write("""
        from pytest_hostmem import nbytes

        def comp_pcc(a, b):
            return np.corrcoef(a, b)[0, 1]

        @pytest.fixture
        def copies():
            return 2

        @pytest.mark.hostmem(expected=lambda n, dtype, copies: copies * nbytes(n, dtype))
        @pytest.mark.parametrize("n, dtype", [(8 * MiB, "float32")])
        @pytest.mark.parametrize("lossy", [False, True])
        def test_gather(n, dtype, lossy, copies):
            golden = np.arange(n, dtype=dtype)
            out = golden.copy()
            assert not lossy or comp_pcc(golden, out) > 0.99
    """)
    result = suite.measure()
    assert (result.code, result.counts) == (1, {"failed": 1, "passed": 1})
    assert "the expected 64 MiB (allowed: 96 MiB)" in result.out
    assert f"test_it.py:{suite.line_of('assert not')}  comp_pcc(golden, out)  in numpy.corrcoef" in result.out
    assert "Compare in chunks: pytest_hostmem.compare.assert_pcc" in result.out
    assert [(test["outcome"], test["expected"]) for test in result.tests] == [
        ("passed", 64 * MiB),
        ("failed", 64 * MiB),
    ]
    assert result.finding("budget", failed=True)["subject"] == result.tests[1]["nodeid"]


def test_a_breach_counts_once_everywhere(suite):
    suite.write(OVER)
    result = suite.measure("--junitxml=junit.xml")
    assert (result.code, result.counts) == (1, {"failed": 2, "passed": 1})
    assert "held by test_it.KEPT[0]" in result.out
    totals = ElementTree.parse(suite.path / "junit.xml").find("testsuite").attrib
    assert (totals["tests"], totals["failures"], totals["errors"]) == ("3", "2", "0")
    assert suite.measure("--lf").counts == {"failed": 2}
    assert suite.measure("-x", "-k", "not peak").counts == {"failed": 1, "deselected": 1}


@pytest.mark.parametrize("options", [[], ["--hostmem", "--no-hostmem"], ["--hostmem-report-only"]], ids=str)
def test_nothing_fails_when_off_or_only_reporting(suite, options):
    suite.write(OVER)
    result = suite.pytest("--strict-markers", *options)
    assert (result.code, result.counts) == (0, {"passed": 3})
    assert ("over the `peak` budget" in result.out) == ("--hostmem-report-only" in options)


def test_xfail_and_the_tests_own_failure(suite):
    suite.write("""
        pytestmark = pytest.mark.hostmem(peak="8 MiB")

        @pytest.mark.xfail(strict=True)
        def test_known(): np.ones(32 * MiB, np.uint8)

        @pytest.mark.xfail(raises=KeyError)
        def test_other_reason(): np.ones(32 * MiB, np.uint8)

        @pytest.mark.xfail(strict=True)
        def test_cured(): pass

        def test_own():
            assert np.ones(32 * MiB, np.uint8)[0] == 2, "wrong answer"

        import unittest
        class Case(unittest.TestCase):
            def test_unittest(self): np.ones(32 * MiB, np.uint8)
            def test_unittest_own(self):
                np.ones(32 * MiB, np.uint8)
                self.fail("wrong too")
    """)
    result = suite.measure()
    assert [test["outcome"] for test in result.tests] == ["xfailed"] + ["failed"] * 5
    assert result.counts == {"xfailed": 1, "failed": 5}
    failing = {finding["subject"].rpartition("::")[2] for finding in result.findings(failed=True)}
    assert failing == {"test_other_reason", "test_unittest"}
    assert "test_own - AssertionError: wrong answer" in result.out


def test_markers_merge_key_by_key(suite):
    suite.write("[pytest]\nhostmem_budget =\n  peak = 1 MiB\n  slack=2MiB\n  copy=7M", "pytest.ini")
    suite.write("""
        pytestmark = pytest.mark.hostmem(peak="1 GiB", retained="1 GiB")

        @pytest.mark.hostmem(retained="2 GiB", tolerance="50%")
        class TestIt:
            @pytest.mark.hostmem(expected=lambda **kwargs: kwargs["n"] * MiB, readback=3)
            @pytest.mark.parametrize("n", [pytest.param(10, marks=pytest.mark.hostmem(readback=4, peak=None))])
            def test_it(self, n):
                pass
    """)
    (test,) = suite.measure("--hostmem-budget=copy=9").tests
    sizes = {"slack": 2 * MiB, "copy": 9, "retained": 2048 * MiB, "expected": 10 * MiB, "readback": 4}
    assert test["budgets"] == {**sizes, "tolerance": 0.5}
    assert test["allowed"] == 17 * MiB


def test_a_category_is_judged_at_its_own_highest(suite):
    suite.write("""
        @pytest.mark.hostmem(copy="40 MiB", comparison=0)
        def test_it():
            a = np.ones(64 * MiB, np.uint8)
            a.copy()
            np.ones(128 * MiB, np.uint8)
    """)
    finding = suite.measure().finding("budget")
    assert (finding["budget"], finding["bytes"]) == ("copy", 64 * MiB)
    assert finding["site"]["line"] == suite.line_of("a.copy()")


@pytest.mark.parametrize("options", [[], ["--hostmem"]], ids=["off", "on"])
def test_the_fixture(suite, options):
    suite.write("""
        def test_snapshots(hostmem):
            before = hostmem.snapshot()
            with hostmem.region("readback"):
                out = np.ones(32 * MiB, np.uint8)
            change = hostmem.snapshot() - before
            assert 31 * MiB < change.host < 36 * MiB and change.rss > 31 * MiB

        def test_budget(hostmem):
            out = np.ones(32 * MiB, np.uint8)
            hostmem.budget(expected=out.nbytes // 4)
    """)
    assert suite.pytest(*options).counts == ({"passed": 1, "failed": 1} if options else {"passed": 2})


BAD_MARKERS = {
    "expectd=1": "unknown key 'expectd'. Did you mean 'expected'?",
    "'1 GiB'": "keywords only",
    "peak='1,5 GiB'": "a comma can mark decimals or thousands",
    "peak='5 MiBs'": "Did you mean 'MiB'?",
    "peak=-1": "not negative",
    "peak=True": "not bool",
    "tolerance='wide'": "needs a fraction",
    "reallocations=1.5": "needs a whole number",
    "expected=lambda shap: 1": "asks for 'shap', which this test lacks. Did you mean 'shape'?",
    "expected=lambda shape: 1 / 0": "raised ZeroDivisionError",
    "expected=lambda shape: [1]": "returned something unusable",
    "expected=lambda shape: float('nan')": "must be finite",
}


def test_a_bad_marker_is_one_clear_error(suite):
    tests = (
        f"@pytest.mark.hostmem({keys})\n@pytest.mark.parametrize('shape', [1])\ndef test_{n}(shape): pass\n"
        for n, keys in enumerate(BAD_MARKERS)
    )
    suite.write("".join(tests) + "def test_good(): pass")
    result = suite.measure()
    assert result.counts == {"errors": len(BAD_MARKERS), "passed": 1}
    assert [message for message in BAD_MARKERS.values() if message not in result.out] == []
    assert suite.pytest("--hostmem-report-only").code == 0


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--hostmem-budget=peek=1G", "Did you mean 'peak'?"),
        ("--hostmem-budget=peak", "write KEY=VALUE"),
        ("--hostmem-budget=peak=lots", "is not a size"),
        ("--hostmem-trace=al", "Did you mean 'all'?"),
        ("--hostmem-limit=150%", "not a percentage"),
        ("--hostmem-limit=90", "is a unit or a % missing?"),
        ("--hostmem-json=test_it.py/run.json", "cannot write"),
        ("--hostmem-html=.", "is a folder"),
        ("--hostmem-baseline=nowhere.json", "no such file"),
        ("--override-ini=hostmem=perhaps", "hostmem in"),
    ],
)
def test_a_bad_option_stops_the_run_before_it_begins(suite, option, message):
    suite.write("def test_it(): pass", prelude="")
    result = suite.pytest(option)
    assert result.code == pytest.ExitCode.USAGE_ERROR
    assert message in result.out


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "pytest.ini",
            '[pytest]\nhostmem = true\nhostmem_json = "out/run.json"\nhostmem_budget = peak=16MiB  # why',
        ),
        (
            "pyproject.toml",
            '[tool.pytest.ini_options]\nhostmem = true\nhostmem_json = "out/run.json"\nhostmem_budget = ["peak=16MiB"]',
        ),
    ],
)
def test_ini_keys(suite, name, text):
    suite.write(text, name)
    suite.write("def test_it(): np.ones(32 * MiB, np.uint8)")
    assert suite.pytest().counts == {"failed": 1}
    assert (suite.path / "out" / "run.json").exists()
    assert suite.pytest("--hostmem-budget=peak=1GiB").counts == {"passed": 1}
    assert suite.pytest("-o", "hostmem=false").counts == {"passed": 1}


def test_a_budget_that_cannot_be_measured_fails_or_warns_once(suite):
    suite.write("""
        @pytest.mark.hostmem(reallocations=1)
        @pytest.mark.parametrize("n", range(3))
        def test_it(n): pass
    """)
    failed = suite.measure("--hostmem-trace=off")
    assert failed.counts == {"failed": 3} and "hostmem_unmeasured = warn" in failed.out
    lenient = ("--hostmem-trace=off", "-o", "hostmem_unmeasured=warn")
    result = suite.measure(*lenient)
    assert result.counts == {"passed": 3}
    assert result.out.count("budget was not checked in 3 tests: tracing is switched off") == 1
    assert suite.measure(*lenient, "--hostmem-strict").counts == {"failed": 3}


def test_the_summary_fits_one_screen(suite):
    suite.write(
        "".join(
            f"KEPT{n} = []\n@pytest.mark.parametrize('n', range(3))\ndef test_{n}(n): KEPT{n}.append(np.ones(MiB))\n"
            for n in range(12)
        )
    )

    def summary(*options):
        return suite.pytest("--hostmem", "--hostmem-trace=off", *options).out.partition("= hostmem =")[2]

    short, full = summary(), summary("-v")
    assert len(short.splitlines()) <= 25
    assert short.index("growth:") < short.index("largest tests") < short.index("largest sweeps")
    assert "more findings: -v shows all" in short
    assert full.count("growth:") == 12
