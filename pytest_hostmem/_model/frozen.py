"""A frozen dataclass that is quick to define and to make, since every run and every test pays for both."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")

# One dict for all records, since a run keeps a record for each test. It must never be changed.
EMPTY: dict[Any, Any] = {}
_OF_DATACLASS = ("__init__", "__dataclass_fields__", "__dataclass_params__")


class _OnFirstUse:
    """Builds an attribute of `dataclass` on first use, since a run without findings uses few record classes."""

    def __init__(self, declared: type, name: str) -> None:
        self._declared = declared
        self._name = name

    def __get__(self, record: object, made: type) -> Any:
        # A copy, since `dataclass` changes its class, and two threads can be here at once.
        copy = type(made.__name__, (), dict(vars(self._declared), __doc__=made.__doc__))
        complete: type = dataclasses.dataclass(copy, eq=False, repr=False)
        for name in _OF_DATACLASS:
            setattr(made, name, vars(complete)[name])
        return getattr(made if record is None else record, self._name)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: type[T]) -> type[T]:
    """Only mypy forbids changes, because `frozen=True` would call `object.__setattr__` for each field."""
    names = tuple(cls.__annotations__)
    values = operator.attrgetter(*names)
    body = {key: each for key, each in vars(cls).items() if key not in (*names, "__dict__", "__weakref__")}
    body |= {name: _OnFirstUse(cls, name) for name in _OF_DATACLASS}
    body |= {
        "__slots__": names,
        "__match_args__": names,
        "__doc__": cls.__doc__ or cls.__name__,  # without one, dataclass spends time rendering the signature
        "__eq__": lambda self, other: type(other) is type(self) and values(self) == values(other),
        "__ne__": lambda self, other: type(other) is not type(self) or values(self) != values(other),
        "__hash__": lambda self: hash(values(self)),
        "__repr__": _describe,
    }
    return type(cls.__name__, (), body)


def _describe(record: Any) -> str:
    fields = ", ".join(f"{name}={getattr(record, name)!r}" for name in record.__slots__)
    return f"{type(record).__name__}({fields})"
