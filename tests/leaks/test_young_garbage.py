"""Garbage is a leak only if it would pile up without the plugin, which collects it first."""

import pytest

CALLBACKS = """
    class Callback:
        def __init__(self, size=MiB):
            self.weights, self.locals = np.ones(size), {"callback": self}

    def collections(): [[] for _ in range(100_000)]
"""


@pytest.mark.parametrize(
    ("body", "causes"),
    [
        ("collections(); Callback()", []),
        ("callback = Callback(); collections()", ["cycle"]),
        ("Callback()", ["cycle"]),
        ("old = Callback(MiB // 2); collections(); Callback()", ["cycle"]),
    ],
    ids=["freed in the next test", "grown old", "no collection comes", "old beside larger young"],
)
def test_where_each_test_leaves_some_on_a_line_of_its_own(suite, body, causes):
    suite.write(CALLBACKS + "".join(f"    def test_{n}(): {body}\n" for n in range(8)))
    assert [finding["cause"] for finding in suite.measure().findings()] == causes
