"""Adds to the report of a test that ran out of device memory who held it."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from .._capture.faults import Faults
from .._devices.pool_blocks import live_blocks
from .._host.symbols import Symbols
from .._native import core
from .._peaks.attributor import Attributor
from .._peaks.devices import block_charges
from .._peaks.sites import SiteMaker
from .._report.text import printable
from .._report.wording.devices import held_at_out_of_memory


class OutOfMemoryReports:
    def __init__(self, attributor: Attributor, faults: Faults) -> None:
        self._attributor = attributor
        self._faults = faults
        self._earlier = 0  # the last window before this test's

    def pytest_runtest_logstart(self) -> None:
        self._earlier = core.pool_windows_so_far()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        # torch's and CuPy's.
        if call.excinfo is not None and call.excinfo.type.__name__ == "OutOfMemoryError":
            with self._faults.step():
                # The traceback still holds the test's tensors.
                blocks, maker = live_blocks(), SiteMaker(Symbols(), {})
                own, older = (
                    block_charges(
                        (b for b in blocks if (b.epoch > self._earlier) == is_own), self._attributor
                    )
                    for is_own in (True, False)
                )
                sites = (
                    maker.sites(charges, sum(each.bytes for each in charges)) for charges in (own, older)
                )
                if lines := held_at_out_of_memory(*sites):
                    report.sections.append(
                        ("hostmem: who held the GPU's memory", "\n".join(map(printable, lines)))
                    )
        return report
