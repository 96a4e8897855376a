"""Whether a run is of the whole suite."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

_NARROWING = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise", "collectonly")


def is_whole_suite(config: pytest.Config) -> bool:
    if any(config.getoption(option, None) for option in _NARROWING):
        return False
    if not config.option.file_or_dir and config.invocation_params.dir == config.rootpath:
        return True
    given = [Path(os.path.abspath(config.invocation_params.dir / each)) for each in config.args]
    if not all(map(os.path.exists, given)):  # a test's id, or a module's name
        return False
    return all(any(map(file.is_relative_to, given)) for file in _test_files(config))


def _test_files(config: pytest.Config) -> Iterator[Path]:
    def matches(name: str, key: str) -> bool:
        return any(fnmatch.fnmatch(name, pattern) for pattern in config.getini(key))

    tops = [path for glob in config.getini("testpaths") for path in config.rootpath.glob(f"{glob}/")]
    for top in tops or [config.rootpath]:
        for folder, subfolders, files in os.walk(top):
            if "pyvenv.cfg" in files:
                subfolders.clear()
            subfolders[:] = [name for name in subfolders if not matches(name, "norecursedirs")]
            yield from (Path(folder, name) for name in files if matches(name, "python_files"))
