"""How much of the suite a run has."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

import pytest

from .._model.machine import Selection

_NARROWING = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise", "collectonly")


def is_whole_suite(config: pytest.Config) -> bool:
    if any(config.getoption(option, None) for option in _NARROWING):
        return False
    if _has_no_paths(config):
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


class SelectionReport:
    """Learns which files a process runs in full, so that a baseline knows a removed test from one that was left out."""

    def __init__(self) -> None:
        self._incomplete: set[str] = set()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._incomplete.add(_file_of(report.nodeid))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        """Not every plugin that drops items says so through `pytest_deselected`."""
        collected = items.copy()
        yield
        if len(items) != len(collected):
            self._incomplete |= {_file_of(item.nodeid) for item in set(collected).difference(items)}

    def selection(self, config: pytest.Config) -> Selection:
        if any(config.getoption(option, None) for option in ("ignore_glob", "lf", "stepwise", "collectonly")):
            return Selection()
        ignored = _as_in_ids(config, config.getoption("ignore", None) or ())
        paths = [""] if _has_no_paths(config) else _as_in_ids(config, config.args)
        return Selection(tuple(paths), tuple(sorted({*self._incomplete, *ignored})))


def _has_no_paths(config: pytest.Config) -> bool:
    return not config.option.file_or_dir and config.invocation_params.dir == config.rootpath


def _file_of(nodeid: str) -> str:
    return nodeid.partition("::")[0]


def _as_in_ids(config: pytest.Config, arguments: Iterable[str]) -> list[str]:
    """The paths as ids write them. Tests' ids, modules' names and paths outside the root are left out."""
    paths = (Path(os.path.abspath(config.invocation_params.dir / each)) for each in arguments)
    inside = (path for path in paths if os.path.exists(path) and path.is_relative_to(config.rootpath))
    return ["/".join(path.relative_to(config.rootpath).parts) for path in inside]
