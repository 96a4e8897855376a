"""What the sdist holds, and what it requires on each kind of machine."""

import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
from email import message_from_string

import pytest
from harness import ROOT
from markdown_it import MarkdownIt
from packaging.requirements import Requirement

pytest.importorskip("setuptools", minversion="77")

ONLY_FOR_THE_REPOSITORY = (".ci/", ".github/", ".gitignore")


def test_the_sdist_holds_every_file_and_nothing_that_was_built(suite):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    files = {name for name in listed if (ROOT / name).is_file()}
    for name in files:
        (suite.path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, suite.path / name)
    built = {"pytest_hostmem/_native/_core.so", "tests/__pycache__/harness.pyc", "examples/.hostmem/run.json"}
    for name in built:
        suite.write("", name)

    result = suite.command(sys.executable, "-c", "import setuptools.build_meta as b; b.build_sdist('dist')")
    assert result.code == 0, result.out
    with tarfile.open(next((suite.path / "dist").iterdir())) as sdist:
        held = {name.partition("/")[2] for name in sdist.getnames()}
    assert {name for name in files - held if not name.startswith(ONLY_FOR_THE_REPOSITORY)} == set()
    assert not built & held

    metadata = message_from_string((suite.path / "pytest_hostmem.egg-info/PKG-INFO").read_text("utf-8"))
    assert "requires-dist" not in metadata.get_all("Dynamic")  # or a lock file takes one machine's for all
    page = MarkdownIt("gfm-like").disable("linkify").render(metadata.get_payload())
    assert "<h1>pytest-hostmem</h1>" in page
    assert not re.findall(r'(?:href|src)="(?!https://|#).*?"', page)


@pytest.mark.parametrize(
    ("system", "machine", "implementation", "is_required"),
    [
        ("linux", "x86_64", "cpython", True),
        ("darwin", "arm64", "cpython", True),
        ("linux", "x86_64", "pypy", False),
        ("linux", "aarch64", "cpython", False),  # it may have musl
        ("linux", "ppc64le", "cpython", False),
        ("win32", "AMD64", "cpython", False),
    ],
)
def test_memray_is_required_only_where_it_has_wheels(system, machine, implementation, is_required):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    (memray,) = [each for each in map(Requirement, project["dependencies"]) if each.name == "memray"]
    environment = {"sys_platform": system, "platform_machine": machine, "implementation_name": implementation}
    assert memray.marker.evaluate(environment) == is_required
