"""Real sweeps over their `growth` budget."""

from harness import mib

SWEEP = """
    KEPT = []

    def test_before():
        pass

    @pytest.mark.hostmem(growth="1 MiB")
    @pytest.mark.parametrize("n", range(8))
    def test_leak(n):
        if n < {leaking}:
            KEPT.append(np.ones(16 * MiB, np.uint8))

    def test_after():
        pass
"""


def test_stepwise_stops_at_a_sweep_that_leaks_in_its_first_half_and_goes_on_from_its_first_case(suite):
    suite.write(SWEEP.format(leaking=4))
    result = suite.measure("--sw")
    assert result.counts == {"passed": 9, "failed": 1}
    assert result.finding("growth", failed=True)["bytes"] == mib(8, within=1)
    suite.write(SWEEP.format(leaking=0) + "    # mended")
    assert suite.measure("--sw").counts == {"passed": 9, "deselected": 1}
