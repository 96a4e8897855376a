"""The costly steps are taken seldom, and leaving them out raises no false alarm and hides no leak."""

import pytest
from harness import KiB, about

COUNTING = """
    import gc

    def pytest_runtestloop(session):
        gc.callbacks.append(lambda phase, info: full.append(1) if (phase, info["generation"]) == ("start", 2) else 0)

    def pytest_terminal_summary():
        print("full collections:", len(full))

    full = []
"""
# Enough new containers that Python's collector moves whatever the test holds to its oldest generation.
AGEING = "[[] for _ in range(30_000)]"


def full_collections(result):
    return int(result.out.partition("full collections:")[2].split()[0])


@pytest.mark.parametrize("marker", ["", "@pytest.mark.hostmem(growth='100 KiB')"])
def test_refilling_pythons_free_lists_does_not_cost_a_collection_each_time(suite, marker):
    suite.write(COUNTING, "conftest.py")
    suite.write(f"""
        BALLAST = [[] for _ in range(2_000_000)]  # so that Python makes no full collection by itself

        {marker}
        @pytest.mark.parametrize("n", range(40))
        def test_it(n):
            [tuple(range(size)) for size in (2, 3, 4) for _ in range(700)], {AGEING}
    """)
    result = suite.measure("--hostmem-strict")
    assert (result.code, result.findings("growth")) == (0, []), result.out
    assert full_collections(result) <= 10


def test_small_garbage_that_has_aged_is_no_growth(suite):
    suite.write(COUNTING, "conftest.py")
    suite.write(f"""
        BALLAST = [[] for _ in range(2_000_000)]

        @pytest.mark.parametrize("n", range(80))
        def test_it(n):
            nodes = [[] for _ in range(1200)]
            for node in nodes:
                node.append(node)
            {AGEING}
    """)
    result = suite.measure("--hostmem-strict")
    assert (result.code, result.findings("growth")) == (0, []), result.out
    assert full_collections(result) <= 20


def test_a_leak_that_begins_late_and_fits_in_free_pools_is_found(suite):
    suite.write("""
        HOLES = [str(number) * 8 for number in range(600_000)][::40]
        KEPT = []

        @pytest.mark.parametrize("n", range(240))
        def test_it(n):
            if n >= 160:
                KEPT.append([str(number) * 8 for number in range(100_000, 101_000)])
    """)
    leak = suite.measure().finding("growth")
    assert (leak["holder"].partition("[")[0], leak["total"]) == ("test_it.KEPT", about(80 * 117 * KiB))
