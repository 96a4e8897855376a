"""An earlier run's figure alone keeps no case from running."""

import pytest

FIT = "--hostmem-fit=200MiB"
GROWS = """
    def test_it():
        held = []
        for _ in range(int(os.environ["SIZE"]) // 4):
            held.append(np.ones(4 * MiB, np.uint8))
            time.sleep(0.005)
        assert len(held) > 2, "its own failure"

    def test_after(): pass
"""


@pytest.mark.parametrize("workers", [[], ["-p", "xdist", "-n2"]], ids=["alone", "xdist"])
def test_a_case_is_skipped_only_while_it_is_too_large(suite, workers):
    suite.write(GROWS)
    suite.measure(env={"SIZE": "320"})
    still = suite.measure(FIT, "-rs", *workers, env={"SIZE": "320"})
    assert (still.code, still.counts) == (0, {"passed": 1, "skipped": 1}), still.out
    assert "hostmem: stopped" in still.out and "1 case cannot fit" in still.out
    strict = suite.measure(FIT, "--hostmem-strict", *workers, env={"SIZE": "320"})
    assert strict.counts == {"passed": 1, "failed": 1}
    shrunk = suite.measure(FIT, *workers, env={"SIZE": "8"})
    assert shrunk.counts == {"passed": 1, "failed": 1} and "its own failure" in shrunk.out
    assert "cannot fit" not in shrunk.out


def test_one_allocation_that_the_machine_cannot_hold_is_refused(suite):
    suite.write(
        "from pytest_hostmem._host import cgroup\ncgroup.memory_ceiling = lambda: 220 << 20", "conftest.py"
    )
    suite.write("""
        import resource

        def test_it():
            data = np.ones(320 * MiB, np.uint8)

        def test_after():
            assert resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY
    """)
    suite.measure()
    result = suite.measure(FIT)
    assert (result.code, result.counts) == (0, {"passed": 1, "skipped": 1}), result.out
    assert result.run["peak"] < 200 << 20
