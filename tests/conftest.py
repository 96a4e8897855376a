import pytest
from harness import Suite


@pytest.fixture
def suite(tmp_path):
    """An empty project folder in which real pytest processes run."""
    return Suite(tmp_path)
