import pytest

pytest.register_assert_rewrite("harness")

from harness import Suite  # noqa: E402


@pytest.fixture
def suite(tmp_path):
    """An empty project folder in which real pytest processes run."""
    return Suite(tmp_path)
