"""What the sdist holds, and what it requires on each kind of machine."""

import platform
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile

import pytest
from harness import ROOT

setuptools = pytest.importorskip("setuptools", minversion="77")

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
    # Or an installer would take the requirements of the machine that made the sdist.
    assert "Dynamic: requires-dist" in (suite.path / "pytest_hostmem.egg-info/PKG-INFO").read_text("utf-8")


@pytest.mark.parametrize(
    ("system", "machine", "libc", "is_free_threaded", "is_required"),
    [
        ("linux", "x86_64", "glibc", False, True),
        ("linux", "aarch64", "glibc", False, True),
        ("linux", "x86_64", "musl", False, True),
        ("darwin", "arm64", "", False, True),
        ("linux", "x86_64", "glibc", True, False),
        ("linux", "aarch64", "musl", False, False),
        ("linux", "aarch64", "", False, False),  # musl, before Python 3.14
        ("linux", "ppc64le", "glibc", False, False),
        ("win32", "AMD64", "", False, False),
    ],
)
def test_memray_is_required_only_where_it_has_wheels(system, machine, libc, is_free_threaded, is_required):
    given = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(setuptools, "setup", given.update)
        patch.setattr(sys, "platform", system)
        patch.setattr(platform, "machine", lambda: machine)
        patch.setattr(platform, "libc_ver", lambda: (libc, ""))
        patch.setattr(sysconfig, "get_config_var", {"Py_GIL_DISABLED": is_free_threaded}.get)
        runpy.run_path(ROOT / "setup.py")
    assert any(name.startswith("memray") for name in given["install_requires"]) == is_required
