"""Small cycles are no leak only as long as the user lets Python's collector run."""

import pytest

CYCLES = """
    import gc, multiprocessing

    def cycles(count):
        for _ in range(count):
            ring = []
            ring.append(ring)
"""
IS_OFF = "Python's collector is off"
SIZE = pytest.approx(300_000 * 88, rel=0.35)  # sampled; of a list with room for four items


@pytest.mark.parametrize("switch", ["gc.disable()", "gc.set_threshold(0)", "gc.enable()"])
def test_a_loop_and_a_sweep(suite, switch):
    suite.write(f"""{CYCLES}
    {switch}

    def test_loop():
        cycles(300_000)

    @pytest.mark.parametrize("n", range(15))
    def test_sweep(n):
        for _ in range(20_000):
            node = {{}}
            node["next"] = node
    """)
    result = suite.measure("--hostmem-strict")
    found = {(f["kind"], f["cause"], f["failed"], IS_OFF in f["remedy"]) for f in result.findings()}
    leaks = {(kind, "cycle", True, True) for kind in ("accumulation", "growth")}
    assert found == (set() if "enable" in switch else leaks), result.out


def test_only_what_was_made_while_it_was_off(suite):
    suite.write(f"""{CYCLES}
    def test_it():
        aged = []
        for _ in range(300_000):
            aged.append(ring := [])
            ring.append(ring)
        del aged
        gc.collect()
        gc.disable()
        cycles(300_000)
        gc.enable()
        gc.collect()
    """)
    result = suite.measure("--hostmem-strict")
    finding = result.finding("accumulation", cause="cycle", stays=0, failed=False)
    assert (finding["bytes"], IS_OFF in finding["remedy"]) == (SIZE, True)


@pytest.mark.parametrize(("ending", "cause"), [("gc.collect()", "cycle"), ("pass", "unknown")])
def test_in_a_child(suite, ending, cause):
    suite.write(f"""{CYCLES}
    def work():
        gc.disable()
        cycles(300_000)
        {ending}

    def test_it():
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
    """)
    finding = suite.measure().finding("accumulation", cause=cause)
    assert "Python's collector" in finding["message"] + finding["remedy"]
