"""Contains our own errors: each loses the step in which it happened, and nothing else."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from types import TracebackType

from .._host import privacy
from .._host.signals import is_from_handler


class Faults:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self.latest: str | None = None
        self._warn = warn
        self._plain = OptionalStep(self, {}, ())

    def note(self, error: Exception) -> str:
        """Warns if this is the first error. Returns the reason to give for a missing figure."""
        is_first, self.latest = (
            self.latest is None,
            f"an error in pytest-hostmem: {privacy.error_text(error)}",
        )
        if is_first:
            places = [
                f"{os.path.basename(f.f_code.co_filename)}:{n}"
                for f, n in traceback.walk_tb(error.__traceback__)
            ]
            self._warn(f"some figures are not measured, after {self.latest} ({''.join(places[-1:])})")
        return self.latest

    def step(self, reasons: dict[str, str] | None = None, *figures: str) -> OptionalStep:
        """Guards a `with` block. If it fails, the reason is entered in `reasons` for each of the figures."""
        return self._plain if reasons is None else OptionalStep(self, reasons, figures)


class OptionalStep:
    __slots__ = ("_faults", "_figures", "_reasons")

    def __init__(self, faults: Faults, reasons: dict[str, str], figures: tuple[str, ...]) -> None:
        self._faults = faults
        self._reasons = reasons
        self._figures = figures

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if kind is None or not isinstance(error, Exception) or is_from_handler(error):
            return False
        self._reasons.update(dict.fromkeys(self._figures, self._faults.note(error)))
        return True
