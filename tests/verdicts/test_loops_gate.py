"""Accumulations against a baseline. Every rise here is inside the slack."""

import pytest
from harness import Suite

GATE = ("--hostmem-baseline=b.json", "--hostmem-budget=slack=48MiB")
LOOPS = """
    OLD, NEW = [], []

    def changed(name): return name in os.environ.get("CHANGED", "")

    def test_keeps():
        for _ in range(24):
            OLD.append(np.ones(MiB // (1 if changed("old") else 2), np.uint8))
            part = np.ones(MiB // 2, np.uint8)
            if changed("new"):
                NEW.append(part)

    @pytest.mark.parametrize("n", range(4 if changed("case") else 3))
    def test_views(n):
        rows = []
        for _ in range(24):
            whole = np.ones(MiB // 2, np.uint8)
            rows.append(whole[:8] if changed("views") else whole[:8].copy())
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("loops"))
    suite.write(LOOPS)
    assert suite.measure("--hostmem-strict").finding("accumulation")["failed"]
    assert suite.hostmem("baseline", "run.json", "-o", "b.json").code == 0
    return suite


def test_one_that_the_baseline_had_is_accepted(project):
    result = project.measure(*GATE, "--hostmem-strict", env={"CHANGED": "case"})
    assert result.code == 0 and result.finding("accumulation")["accepted"], result.out


def test_a_larger_one_and_a_new_one_that_does_not_stay_fail_without_strict(project):
    result = project.measure(*GATE, env={"CHANGED": "old views"})
    larger, new = sorted(result.findings("regression", failed=True), key=lambda each: each["subject"])
    assert larger["message"].startswith("keeps 12 MiB more") and "test_it.OLD" in larger["holder"]
    assert new["message"].startswith("needs 1") and "2 other cases" in new["message"]
    assert new["stored_at"]["line"] == project.line_of("rows.append")
    assert result.code == project.hostmem("compare", "b.json", "run.json").code == 1


def test_the_old_one_stays_accepted_beside_a_new_one(project):
    result = project.measure(*GATE, "--hostmem-strict", env={"CHANGED": "new"})
    assert "test_it.NEW" in result.finding("regression")["holder"]
    assert "test_it.OLD" in result.finding("accumulation", accepted=True)["holder"]
    assert "test_it.NEW" in result.finding("accumulation", failed=True)["holder"]
