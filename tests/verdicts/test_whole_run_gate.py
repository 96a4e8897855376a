"""A baseline covers what no single test pays for, whichever test comes first."""

import json

import pytest
from harness import Suite

GATE = "--hostmem-baseline=b.json"
SIZE = "def size(name, usual, more): return (more if name in os.environ.get('MORE', '') else usual) << 20\n"
FIRST = """
    import heavy
    from sizes import size

    TABLE = np.ones(size("table", 1, 48), np.uint8)

    @pytest.fixture(scope="session")
    def model():
        np.ones(size("setup", 1, 64), np.uint8)
        return np.ones(size("model", 8, 48), np.uint8)

    def test_model(model): pass

    def test_child():
        if not (pid := os.fork()):
            held = np.ones(size("child", 8, 96), np.uint8)
            time.sleep(0.3)
            os._exit(0)
        os.waitpid(pid, 0)

    def test_lazy():
        import heavy
        heavy.first_use(size("library", 1, 48))
        if size("lazy", 0, 1):
            import extra

    @pytest.mark.parametrize("n", range(4))
    def test_small(n):
        np.ones(size("small", 3, 13), np.uint8)
"""
SECOND = """
    import wrapper
    from sizes import size

    for n in range(8):
        @pytest.fixture(scope="session", name=f"part{n}")
        def part():
            return np.ones(size("parts", 0, 14) + 1, np.uint8)
        globals()[f"fixture{n}"] = part

    def test_parts(part0, part1, part2, part3, part4, part5, part6, part7): pass
"""
LIBRARIES = {
    "heavy": "DATA = b'x' * (48 << 20)\nKEPT = []\ndef first_use(n): KEPT.append(b'x' * n)",
    "wrapper": "import heavy",
    "extra": "DATA = b'x' * (40 << 20)",
}


def gate(suite, *options, more=""):
    return suite.measure(*options, env={"MORE": more, "PYTHONPATH": str(suite.path / "env/site-packages")})


def make(suite):
    suite.write(FIRST, "test_first.py")
    suite.write(SECOND, "test_second.py")
    suite.write(f"import os\n{SIZE}", "sizes.py")
    suite.write("from sizes import size\nDATA = b'x' * size('conftest', 0, 48)", "conftest.py")
    for name, source in LIBRARIES.items():
        suite.write(source, f"env/site-packages/{name}.py")
    assert gate(suite).code == suite.hostmem("baseline", "run.json", "-o", "b.json").code == 0
    return suite


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make(Suite(tmp_path_factory.mktemp("gate")))


@pytest.mark.parametrize(
    "options", [[], ["test_second.py"], ["test_second.py", "test_first.py"], ["-p", "xdist", "-n2"]], ids=str
)
def test_unchanged_code_passes_whoever_pays_first(project, options):
    result = gate(project, GATE, "--hostmem-strict", *options)
    assert (result.code, result.run["baseline"]["warnings"]) == (0, []), result.out


@pytest.mark.parametrize(
    ("more", "subject", "line"),
    [
        ("table", "module test_first.py", "TABLE ="),
        ("model", "fixture model", '"model"'),
        ("setup", "fixture model", '"setup"'),
        ("lazy", "import extra", "import extra"),
        ("library", "warm-up of a first call of heavy", "first_use"),
        ("small", "test_first.py::test_small", '"small"'),
        ("child", "test_first.py::test_child", "held ="),
        ("conftest", "startup", None),
        ("parts", "run in one process", None),
    ],
)
def test_each_rise_fails_once_and_names_its_line(project, more, subject, line):
    result = gate(project, GATE, more=more)
    finding = result.finding("regression", failed=True)
    assert (result.code, result.counts["failed"], finding["subject"]) == (1, 1, subject), result.out
    assert not line or finding["site"]["line"] == project.line_of(line, "test_first.py")
    assert project.hostmem("compare", "b.json", "run.json").code == 1


def test_a_cost_can_be_accepted_or_only_reported(project):
    assert gate(project, GATE, "-o", "hostmem_accept=regression fixture model", more="model").code == 0
    assert gate(project, GATE, "--hostmem-report-only", more="model").code == 0


def test_what_only_new_tests_pay_for_fails_nothing(suite):
    make(suite).write(
        "import extra\nTABLE = np.ones(64 * MiB, np.uint8)\ndef test_new(): pass", "test_new.py"
    )
    assert gate(suite, GATE).code == gate(suite, GATE, "test_new.py").code == 0


def test_a_suite_that_no_longer_matches_its_baseline_fails(suite):
    suite.write("def test_x(): pass")
    suite.measure()
    suite.hostmem("baseline", "run.json", "-o", "b.json")
    (suite.path / "test_it.py").rename(suite.path / "test_moved.py")
    result = suite.measure(GATE)
    assert result.code == 1 and "nothing was compared" in result.finding("regression")["message"]


def test_an_update_removes_only_the_lines_of_tests_that_are_gone(suite):
    def update(*options):
        gate(suite, *options)
        suite.hostmem("baseline", "run.json", "-o", "b.json")
        return (suite.path / "b.json").read_text()

    whole = (make(suite).path / "b.json").read_text()
    assert update("-k", "small") == update("test_second.py") == whole
    suite.write(FIRST.replace("def test_model", "def gone"), "test_first.py")
    assert "test_model" not in (text := update("test_first.py")) and "test_parts" in text


def test_a_first_baseline_from_some_of_the_tests_says_so(project):
    gate(project, "-k", "small")
    assert "the run left tests out" in project.hostmem("baseline", "run.json", "-o", "part.json").out
    (project.path / "run.json").rename(project.path / "small.json")
    assert "the baseline's run left tests out" in gate(project, "--hostmem-baseline=small.json").out


def test_a_baseline_without_the_runs_costs_judges_tests_and_says_what_it_lacks(project):
    older = json.loads((project.path / "b.json").read_text())
    del older["costs"]
    project.write(json.dumps(older), "older.json")
    result = gate(project, "--hostmem-baseline=older.json", more="table model")
    assert result.code == 0 and "the baseline does not cover imports" in result.out


def test_a_new_line_that_doubles_a_test_gets_half_the_slack(suite):
    source = """
        def work(): {}

        def test_small(): work()

        def test_large():
            data = np.ones(32 * MiB, np.uint8)
            work()

        def test_varies(): np.ones(int(os.environ.get("MORE") or 3) * MiB, np.uint8)
    """
    suite.write(source.format("pass"))
    suite.measure()
    suite.hostmem("baseline", "run.json", "-o", "b.json")
    suite.write(source.format("scratch = b'x' * (8 * MiB)"))
    finding = gate(suite, GATE, more="13").finding("regression")
    assert (finding["subject"], finding["site"]["line"]) == (
        "test_it.py::test_small",
        suite.line_of("scratch"),
    )
    assert gate(suite, GATE, "--hostmem-budget=slack=32MiB").code == 0


def test_a_value_that_each_case_replaces_passes_in_any_order(suite):
    suite.write("""
        STATE = {}

        @pytest.mark.parametrize("mib", map(int, os.environ["MORE"].split()))
        def test_it(mib):
            STATE["last"] = np.ones(mib * MiB, np.uint8)
    """)
    orders = {"rising": "8 12 16 20 24 40", "falling": "40 24 20 16 12 8"}
    for name, order in orders.items():
        gate(suite, more=order)
        (suite.path / "run.json").rename(suite.path / f"{name}.json")
    for old, new in (("rising", "falling"), ("falling", "rising")):
        suite.hostmem("baseline", f"{old}.json", "-o", f"{old}-baseline.json")
        compared = suite.hostmem("compare", f"{old}-baseline.json", f"{new}.json")
        assert compared.code == 0, compared.out


def test_a_rise_inside_a_helper_with_a_copys_name_has_its_own_line(suite):
    suite.write("""
        def clone():
            return b"x" * (int(os.environ["MORE"]) * MiB)

        def test_it():
            clone()
    """)
    gate(suite, more="1")
    suite.hostmem("baseline", "run.json", "-o", "b.json")
    message = gate(suite, GATE, more="40").finding("regression")["message"]
    assert f"in  clone at test_it.py:{suite.line_of('return b')}" in message


def test_a_size_that_was_raised_by_hand_passes_the_runs_line_too(suite):
    suite.write("def test_it(): np.ones(int(os.environ['SIZE']) * MiB, np.uint8)")
    suite.measure(env={"SIZE": "64"})
    suite.hostmem("baseline", "run.json", "-o", "b.json")
    file = suite.path / "b.json"
    file.write_text(file.read_text().replace('"live_peak": "64 MiB"', '"live_peak": "200 MiB"'))
    assert [suite.measure(GATE, env={"SIZE": size}).code for size in ("200", "300")] == [0, 1]
