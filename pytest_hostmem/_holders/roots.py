"""Where a holder search starts."""

from __future__ import annotations

import contextvars
import sys
import types
from collections.abc import Callable, Iterable, Iterator

from .._host.ownership import Ownership
from .._inspection import file_of

Named = tuple[str, object]


class Roots:
    def __init__(
        self,
        ownership: Ownership,
        of_tests: Callable[[], Iterable[Named]],
        of_pytest: list[Named],
        stops: tuple[type, ...],
    ) -> None:
        """`stops`: pytest's own kinds of object, through which everything is within reach."""
        self.ownership = ownership
        self.of_pytest = of_pytest
        self.stops = stops
        self._of_tests = of_tests
        self._users: list[str] = []
        self._modules_seen = -1

    def of_tests(self) -> list[Named]:
        """Fixtures' values, test instances and the context."""
        context = contextvars.copy_context().items()
        return [
            *self._of_tests(),
            *((f"the ContextVar {variable.name}", value) for variable, value in context),
        ]

    def user_modules(self) -> list[str]:
        if self._modules_seen != len(sys.modules):
            self._modules_seen = len(sys.modules)
            files = ((name, file_of(module)) for name, module in modules().items())
            self._users = sorted(name for name, file in files if file and self.ownership.is_users(file))
        return [name for name in self._users if name in sys.modules]

    def library_modules(self) -> list[str]:
        """The latest first."""
        users = set(self.user_modules())
        return [
            name
            for name in reversed(modules())
            if name not in users and not name.startswith(("_pytest", "pytest"))
        ]


def modules() -> dict[str, types.ModuleType]:
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), types.ModuleType)
    }


def globals_of(module: object) -> dict[str, object]:
    namespace: dict[str, object] = object.__getattribute__(module, "__dict__")
    return namespace


def namespaces(names: Iterable[str]) -> Iterator[tuple[str, dict[str, object]]]:
    for name in names:
        if issubclass(type(module := sys.modules.get(name)), types.ModuleType):
            yield name, globals_of(module)
