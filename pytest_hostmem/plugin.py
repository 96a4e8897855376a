"""The entry point. pytest loads it in every run, so it imports the rest only when switched on."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from argparse import Namespace
    from collections.abc import Generator

    from ._fixture import HostMem

_FLAGS = {
    "strict": "also fail on growth, accumulation, outlier and churn findings",
    "report_only": "report everything and fail nothing",
    "cuda": "trace the CUDA driver for the whole run",
}
_VALUES = {
    "json": ("PATH", "write the run as JSON"),
    "html": ("PATH", "write the run as one HTML file"),
    "trace": ("auto|all|off", "what records allocations: the tracker (auto), memray too (all), or nothing"),
    "captures": ("FOLDER", "trace with memray, and keep each test's capture here for its own reporters"),
    "limit": ("SIZE|N%", "stop a test that takes the process past this much host memory"),
    "fit": ("SIZE|N%", "keep the whole run, every xdist worker together, within this much host memory"),
    "fit_gpu": ("SIZE|N%", "keep the whole run within this much of each GPU's memory"),
    "baseline": ("PATH", "fail tests that need clearly more than in this baseline or saved run"),
}
_BUDGET_HELP = "a default for every test's marker, such as peak=4GiB"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("hostmem", "host, pinned and GPU memory")
    group.addoption("--hostmem", action="store_true", help="measure every test, and enforce budgets")
    group.addoption("--no-hostmem", action="store_true", help="switch the plugin off, whatever else is set")
    parser.addini("hostmem", "switch the plugin on", type="bool", default=False)
    for name, text in _FLAGS.items():
        group.addoption(f"--hostmem-{name.replace('_', '-')}", action="store_true", help=text)
        parser.addini(f"hostmem_{name}", text, type="bool", default=False)
    for name, (metavar, text) in _VALUES.items():
        group.addoption(f"--hostmem-{name.replace('_', '-')}", metavar=metavar, help=text)
        parser.addini(f"hostmem_{name}", text)
    group.addoption(
        "--hostmem-budget", action="append", metavar="KEY=VALUE", help=f"{_BUDGET_HELP}; repeatable"
    )
    parser.addini("hostmem_budget", _BUDGET_HELP, type="linelist")
    parser.addini("hostmem_accept", "findings that are known, as lines of KIND GLOB", type="linelist")
    parser.addini(
        "hostmem_settle", "trim the heap and collect garbage between tests", type="bool", default=True
    )
    parser.addini(
        "hostmem_unmeasured", "what a budget that is not measured does: fail or warn", default="fail"
    )
    parser.addini("hostmem_follow_children", "find the lines of child processes", type="bool", default=True)
    parser.addini("hostmem_journal", "keep a journal under .hostmem/", type="bool", default=True)
    for category in ("copy", "readback", "comparison"):
        parser.addini(
            f"hostmem_{category}", f"globs of function names that are a {category}", type="linelist"
        )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py can start CUDA, or end the run before it has a journal and so let the last pass for the latest."""
    home, options = early_config.rootpath / ".hostmem", early_config.known_args_namespace
    with contextlib.suppress(OSError, TypeError, ValueError, pytest.UsageError):  # these are told later
        if options.collectonly or options.version or not _is_switched_on(early_config, options):
            return
        from ._devices.early import hook_early

        hook_early()
        if os.path.isdir(home) and early_config.getini("hostmem_journal"):
            (home / "starting").touch()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "hostmem(expected=, tolerance=, slack=, peak=, retained=, copy=, readback=, comparison=, growth=, "
        "step_growth=, reallocations=, children=, pinned=, gpu=, gpu_retained=, pinned_allocations=, "
        "pageable_readback=, accept=): memory budgets, enforced under --hostmem",
    )
    if _is_switched_on(config, config.option):
        from ._host.generations import hidden_from_collector

        with hidden_from_collector():
            from ._plugin.session import Session

        config.pluginmanager.register(Session(config), "hostmem-session")
    elif not config.option.no_hostmem and _has_unfinished_journal(config):
        from ._plugin.deaths import DeathNotices

        config.pluginmanager.register(DeathNotices(config), "hostmem-deaths")


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, int, int]:
    wanted = yield
    if not _is_switched_on(config, config.option):
        return wanted
    from ._plugin.fit.auto import auto_workers

    return auto_workers(config, wanted)


def _is_switched_on(config: pytest.Config, options: Namespace) -> bool:
    if options.no_hostmem or options.help or options.markers:
        return False
    given = (getattr(options, f"hostmem_{name}") for name in (*_FLAGS, *_VALUES, "budget"))
    if options.hostmem or any(value not in (None, False) for value in given):
        return True
    try:
        return bool(config.getini("hostmem"))
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"hostmem in {config.inipath or 'the ini options'}: {error}") from None


def _has_unfinished_journal(config: pytest.Config) -> bool:
    home = config.rootpath / ".hostmem"
    return os.path.isdir(home) and any(home.glob("*/*.running"))


@pytest.fixture
def hostmem(request: pytest.FixtureRequest) -> HostMem:
    """Memory snapshots, regions, and budgets that only the test's body knows."""
    from ._fixture import HostMem, take_snapshot

    runner = request.config.pluginmanager.get_plugin("hostmem-runner")
    if runner is None:
        return HostMem(take_snapshot, lambda keys: None)
    return HostMem(runner.snapshot, runner.add_budgets)
