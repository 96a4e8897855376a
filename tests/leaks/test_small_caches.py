"""An `lru_cache` that cannot get large is no leak, and hides none."""

import pytest


@pytest.mark.parametrize(("bound", "fails"), [(256, False), (100_000, True), (None, True)])
def test_an_lru_cache_that_cannot_get_large_is_no_leak_while_it_fills(suite, bound, fails):
    suite.write(f"""
        import functools

        @functools.lru_cache({bound})
        def recipe(self):
            return [[n] for n in range(100)]

        @pytest.mark.parametrize("case", range(12))
        def test_it(case):
            assert all(recipe(20 * case + n) for n in range(20))
    """)
    findings = suite.measure("--hostmem-strict").findings()
    assert [(each["failed"], "maxsize" in each["remedy"]) for each in findings] == [(True, True)] * fails


@pytest.mark.parametrize(
    "statement", ["KEPT.append(table(n))", "table(n % 4).append(np.ones(300_000, 'u1'))"]
)
def test_a_small_lru_cache_hides_no_leak_beside_it_or_in_its_entries(suite, statement):
    suite.write(f"""
        import functools
        KEPT = []

        @functools.lru_cache(16)
        def table(n):
            return [np.ones(300_000, "u1")]

        @pytest.mark.parametrize("n", range(12))
        def test_it(n):
            {statement}
    """)
    assert suite.measure("--hostmem-strict").finding("growth")["failed"]
