import pytest

pytest.register_assert_rewrite("harness")

from harness import Suite  # noqa: E402


@pytest.fixture
def suite(tmp_path):
    """An empty project folder in which real pytest processes run."""
    return Suite(tmp_path)


def pytest_itemcollected(item):
    """A fixture that makes a folder of its own does so to share a build or a run among several tests."""
    fixtures = item._fixtureinfo.name2fixturedefs
    sharing = {name for name, (*_, fixture) in fixtures.items() if "tmp_path_factory" in fixture.argnames}
    makes_a_suite = "tmp_path" in fixtures and hasattr(item.module, "Suite")
    if makes_a_suite or sharing - {"tmp_path"} or {"suite", "browser"} & fixtures.keys():
        item.add_marker("slow")
