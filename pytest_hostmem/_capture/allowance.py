"""A share of the run's time for work that is useful but not required."""

from __future__ import annotations

from .._host import system


class Allowance:
    """Work done in a `with` block is paid for out of a credit that the passing time refills."""

    def __init__(self, *, share: float, credit: float) -> None:
        self._share = share
        self._most = self._credit = credit
        self._refilled = self._began = system.now()
        self.last_cost = 0.0

    def __bool__(self) -> bool:
        moment = system.now()
        self._credit = min(self._most, self._credit + (moment - self._refilled) * self._share)
        self._refilled = moment
        return self._credit > 0

    def __enter__(self) -> None:
        self._began = system.now()

    def __exit__(self, *exception: object) -> None:
        self.last_cost = system.now() - self._began
        # The debt is capped, so that work which was required does not silence the rest for long.
        self._credit = max(-self._most, self._credit - self.last_cost)
