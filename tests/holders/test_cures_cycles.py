"""A cycle that the user did not make has a remedy of its own, and that ends the growth."""

import pytest
from cures import Leaks

SOURCE = """
    from unittest import mock

    def test_excinfo(n):
        data = block()
        with pytest.raises(ValueError) as excinfo:
            data.reshape(7, -1)
        if CURED: del excinfo

    def test_mock(n):
        client = mock.MagicMock()
        client(block())
        if CURED: client.reset_mock()

    def test_class(n):
        if CURED: return Model().close()
        class Local:
            weights = block()
"""

REMEDIES = {"excinfo": "`del` it", "mock": "reset_mock()", "class": "define it once"}


@pytest.fixture(scope="module")
def leaks(tmp_path_factory):
    return Leaks(tmp_path_factory.mktemp("leaks"), SOURCE, REMEDIES)


@pytest.mark.parametrize("name", REMEDIES)
def test_the_remedy(leaks, name):
    finding = leaks.finding(name)
    assert finding["cause"] == "cycle"
    assert REMEDIES[name] in finding["remedy"], finding["message"]


def test_the_remedies_end_the_growth(leaks):
    assert leaks.run(cured=True).findings() == []
