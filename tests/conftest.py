import os
import sys
from pathlib import Path

import pytest

# Without bytecode, each of several hundred children would compile the package and rewrite its plugins' asserts anew.
# Whoever switched bytecode off wants none beside the sources, so it goes to the build folder.
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
    sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(Path(__file__).parents[1] / "build/pycache")
    sys.dont_write_bytecode = False

# Idle threads of torch and BLAS spin, which on cores that other tests use makes a second's work take half a minute.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

pytest.register_assert_rewrite("harness")

from harness import Suite  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def no_bytecode_for_temporary_files(request):
    """It would pile up in the build folder. A file in the place of its folder keeps it out."""
    if not sys.pycache_prefix:
        yield
        return
    temporary = request.getfixturevalue("tmp_path_factory").getbasetemp()
    blocker = Path(sys.pycache_prefix, *temporary.parts[1:])
    blocker.parent.mkdir(parents=True, exist_ok=True)
    blocker.touch()
    yield
    blocker.unlink(missing_ok=True)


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
