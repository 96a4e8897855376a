"""A plugin for `hostmem isolate` alone: runs exactly the listed cases, in one process and in their order."""

from __future__ import annotations

import json
from collections.abc import Generator
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--hostmem-trial-order", type=Path, help="a JSON file that lists node ids")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    if hasattr(config.option, "numprocesses"):  # the project's addopts may ask for xdist
        config.option.numprocesses = 0
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    collected = {item.nodeid: item for item in items}
    yield
    order = json.loads(config.option.hostmem_trial_order.read_text())
    items[:] = [collected[nodeid] for nodeid in order if nodeid in collected]
