"""Records to plain JSON values and back, driven by the records' own annotations."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from .._model.frozen import EMPTY

T = TypeVar("T")


class Malformed(ValueError):
    """A JSON value does not have the shape of its record."""


@functools.cache
def _names(record_type: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(record_type))


@functools.cache
def _layout(record_type: Any) -> tuple[tuple[str, ...], Callable[[Any], Any], tuple[object, ...]]:
    """The fields' names, a function that gives their values, and their defaults."""
    names = _names(record_type)
    values = operator.attrgetter(*names, names[0])  # one name alone would give no tuple
    return names, values, tuple(map(_default_of, dataclasses.fields(record_type)))


def _default_of(field: dataclasses.Field[Any]) -> object:
    return EMPTY if field.default_factory is dict else field.default


def all_fields(record: Any) -> dict[str, Any]:
    """A record's fields as a dict, for `json`'s `default`."""
    kind: Any = type(record)
    names, values_of, _ = _layout(kind)
    return dict(zip(names, values_of(record), strict=False))


def changed_fields(record: Any) -> dict[str, Any]:
    """For `json`'s `default`: a record without the fields that are their defaults themselves."""
    kind: Any = type(record)
    names, values_of, defaults = _layout(kind)
    values = values_of(record)
    return dict(itertools.compress(zip(names, values, strict=False), map(operator.is_not, values, defaults)))


def decode(record_type: Callable[..., T], data: Any) -> T:
    """Unknown keys are ignored and missing ones take their default, so that fields can be added."""
    return typing.cast(T, _decoder(record_type)(data))


def _expect(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise Malformed(f"expected {kinds[0].__name__}, found {type(value).__name__}")
    return value


@functools.cache
def _decoder(hint: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return lambda value: value
    if origin in (types.UnionType, typing.Union):
        present = _decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is dict:
        entry = _decoder(arguments[1])
        return lambda value: {key: entry(item) for key, item in _expect(value, dict).items()}
    if origin is tuple and arguments[-1] is Ellipsis:
        element = _decoder(arguments[0])
        return lambda value: tuple(map(element, _expect(value, list)))
    if origin is tuple:
        return functools.partial(_decode_row, [_decoder(argument) for argument in arguments])
    if dataclasses.is_dataclass(hint):
        fields = {name: _decoder(inner) for name, inner in typing.get_type_hints(hint).items()}
        return functools.partial(_decode_record, hint, fields)
    kinds = (float, int) if hint is float else (hint,)
    return lambda value: _expect(value, *kinds)


def _decode_row(columns: list[Callable[[Any], Any]], value: Any) -> tuple[Any, ...]:
    if len(_expect(value, list)) < len(columns):
        raise Malformed(f"expected {len(columns)} values, found {len(value)}")
    return tuple(column(item) for column, item in zip(columns, value, strict=False))


def _decode_record(record_type: Any, fields: dict[str, Callable[[Any], Any]], value: Any) -> Any:
    decoded = {}
    for name, item in _expect(value, dict).items():
        if name in fields:
            try:
                decoded[name] = fields[name](item)
            except Malformed as error:
                raise Malformed(f"{name}: {error}") from None
    try:
        return record_type(**decoded)
    except TypeError:
        required = [
            field.name
            for field in dataclasses.fields(record_type)
            if field.default is field.default_factory and field.name not in decoded
        ]
        raise Malformed(f"{', '.join(required)} is missing") from None
