"""A frozen dataclass that is quick to define and to make, since every run and every test pays for both."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")

EMPTY: dict[Any, Any] = {}  # shared by all records, which nobody changes: a run keeps one for each test


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: type[T]) -> type[T]:
    """It is mypy that forbids changes: `frozen=True` would call `object.__setattr__` for each field."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # or dataclass renders the signature
    made: Any = dataclasses.dataclass(cls, slots=True, eq=False, repr=False)
    values = operator.attrgetter(*made.__slots__)
    made.__eq__ = lambda self, other: type(other) is made and values(self) == values(other)
    made.__ne__ = lambda self, other: type(other) is not made or values(self) != values(other)
    made.__repr__ = _describe
    made.__hash__ = lambda self: hash(values(self))
    return made  # type: ignore[no-any-return]


def _describe(record: Any) -> str:
    fields = ", ".join(f"{name}={getattr(record, name)!r}" for name in record.__slots__)
    return f"{type(record).__name__}({fields})"
