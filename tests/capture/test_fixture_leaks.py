"""Memory that outlives the wide fixture that made it."""

import pytest
from harness import MiB, about

PARAMETRIZED = """
    KEPT, LATEST = [], {{}}

    @pytest.fixture(scope="module", params=range(6))
    def weights():
        made = np.ones(8 * MiB, np.uint8)
        {statement}
        return made

    def test_it(weights):
        assert weights[0]
"""

CLASSES = """
    import unittest

    class Base:
        @classmethod
        def setUpClass(cls):
            cls.table = np.ones(8 * MiB, np.uint8)

        @classmethod
        def tearDownClass(cls):
            {statement}

        def test_it(self):
            assert self.table[0]

    class TestA(Base, unittest.TestCase): pass
    class TestB(Base, unittest.TestCase): pass
    class TestC(Base, unittest.TestCase): pass
    class TestD(Base, unittest.TestCase): pass
"""


def test_a_fixture_that_adds_to_a_global_at_each_setup(suite):
    suite.write(PARAMETRIZED.format(statement="KEPT.append(made)"))
    result = suite.measure("--hostmem-strict")
    finding = result.finding("growth")
    assert (finding["subject"], finding["bytes"], result.code) == ("weights", about(8 * MiB), 1)
    assert finding["stored_at"]["line"] == suite.line_of("KEPT.append")
    assert finding["remedy"].startswith("Stop adding to test_it.KEPT")
    assert len([scope for scope in result.run["scopes"] if scope["name"] == "weights"]) == 6
    assert sum(each["bytes"] for each in result.run["balances"][0]["holdings"]) == about(48 * MiB)


def test_a_fixture_that_adds_to_a_session_fixture(suite):
    source = PARAMETRIZED.format(statement="registry.append(made)").replace(
        "weights():", "weights(registry):"
    )
    suite.write(f"""{source}
    @pytest.fixture(scope="session")
    def registry():
        return []
    """)
    finding = suite.measure().finding("growth")
    assert (finding["holder"][:17], finding["count"]) == ("fixture registry[", 6)


def test_classes_that_keep_what_their_setup_made(suite):
    suite.write(CLASSES.format(statement="pass"))
    finding = suite.measure().finding("growth")
    assert (finding["subject"], finding["total"]) == ("setUpClass", about(32 * MiB))
    assert "tearDownClass" in finding["remedy"]


@pytest.mark.parametrize(
    "source",
    [
        PARAMETRIZED.format(statement="pass"),
        PARAMETRIZED.format(statement="LATEST['weights'] = made"),
        CLASSES.format(statement="del cls.table"),
        PARAMETRIZED.format(statement="KEPT.append(made); request.addfinalizer(KEPT.clear)")
        .replace("weights():", "weights(request):")
        .replace("module", "session"),
    ],
    ids=["nothing kept", "the latest kept", "deleted in teardown", "a session fixture that clears up"],
)
def test_setups_that_take_each_others_place_are_no_growth(suite, source):
    suite.write(source)
    assert suite.measure().findings() == []


def test_what_a_factorys_finalizers_keep_is_growth(suite):
    suite.write("""
        @pytest.fixture(scope="session")
        def make(request):
            def make():
                data = np.ones(4 * MiB, np.uint8)
                request.addfinalizer(lambda: data.fill(0))
            return make

        @pytest.mark.hostmem(growth="1 MiB")
        @pytest.mark.parametrize("n", range(6))
        def test_it(make, n): make()
    """)
    (finding,) = suite.measure().findings(budget="growth")
    assert finding["holder"] == "the finalizers of a wider scope"
