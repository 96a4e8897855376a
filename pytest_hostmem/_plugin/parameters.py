"""A case's parameters as plain data: short text to show, and numbers that could be sizes.

None of the user's code runs: a subclass is read through its built-in base, and any other object through `static`.
Text that is not public becomes a placeholder.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
import numbers
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._host import privacy
from .._host.privacy import PublicText
from .._inspection import is_a
from .._model.placeholders import has_placeholder, key_placeholder, placeholder
from .._nbytes import item_size
from .static import MISSING, class_attribute, is_trusted, name_of, own_attributes, shape_and_dtype, stored

_LONGEST_TEXT = 80
_LONGEST_DTYPE_NAME = 31
_LONGEST_LABEL = 24
_MOST_ENTRIES = 12
_MOST_INDEXED = 4  # the items of a longer sequence are seldom sizes, each by itself
_DEEPEST = 2
LARGEST_NUMBER = 2**53


def plain(value: object, public: PublicText, depth: int = 0) -> Any:
    """The value as JSON data if that is short, and otherwise as text. It never prints anything large."""
    if value is None or type(value) is bool:
        return value
    if type(value) is int:
        return value if abs(value) < LARGEST_NUMBER else "<a huge int>"
    if type(value) is float:
        return value if abs(value) < LARGEST_NUMBER else repr(value)
    if type(value) is str:
        return _short(_shown(value, public))
    name = name_of(type(value))
    try:
        if (fields := _fields(value)) is not None:
            count, pairs = fields
            if count > _MOST_ENTRIES or depth >= _DEEPEST:
                return f"<{name} of {count}>"
            return {
                _key_text(value, key, index, public): plain(item, public, depth + 1)
                for index, (key, item) in enumerate(pairs)
            }
        if (base := _base(value, list, tuple, set, frozenset)) is not None:
            if (count := base.__len__(value)) > _MOST_ENTRIES or depth >= _DEEPEST:
                return f"<{name} of {count}>"
            items = [plain(item, public, depth + 1) for item in base.__iter__(value)]
            # A set's order differs from run to run.
            return items if base in (list, tuple) else sorted(items, key=repr)
        return _short(_text(value, name, public))
    except Exception:  # a library's object in a state that it cannot describe
        return f"<{name}>"


def _shown(text: str, public: PublicText) -> str:
    return text if privacy.is_dtype_name(text) else public.stand_in(text) or text


def _name(name: object, owner: object, public: PublicText) -> str:
    """The name of a member or a function, hidden if it is private, since a program can make these up too."""
    if type(name) is not str:
        return placeholder()
    return name if all(public.has(part, [owner]) for part in name.split("|")) else _shown(name, public)


def _key_text(value: object, key: object, index: int, public: PublicText) -> str:
    if type(key) is str:
        return _short(key) if _is_public_key(value, key, public) else key_placeholder(index)
    text = str(plain(key, public, _DEEPEST))
    return key_placeholder(index) if has_placeholder(text) else text


def _is_public_key(value: object, key: str, public: PublicText) -> bool:
    """Whether the key may be shown. A record's fields always may, since its class declares them."""
    return not is_a(value, (dict, types.SimpleNamespace)) or public.has(key, [value])


def _text(value: Any, name: str, public: PublicText) -> str:
    if is_a(value, enum.Enum):
        member = stored(value, "_name_")
        return f"{name}.{member if member is None else _name(member, value, public)}"
    if is_a(value, str):
        return _shown(str.__getitem__(value, slice(privacy.LONGEST_TEXT)), public)
    if base := _base(value, bytes, bytearray):
        start = base.__getitem__(value, slice(privacy.LONGEST_TEXT))
        return public.stand_in(bytes(start)) or repr(start)
    if is_a(value, type):
        return name_of(value)
    if is_a(value, types.FunctionType) and value.__name__ != value.__code__.co_name:
        return _name(value.__name__, vars(value).get("__wrapped__", value), public)
    if is_a(value, (types.FunctionType, types.BuiltinFunctionType)):
        return str(value.__name__)
    if is_a(value, types.ModuleType):
        return _name(stored(value, "__name__"), value, public)
    if is_trusted(type(value)) and (is_a(value, numbers.Number) or _is_dtype_or_device(name)):
        return privacy.dtype_text(value, public)
    if base := _base(value, int, float, complex):
        return str(base.__repr__(value))
    if array := _array(value):
        extents, dtype = array
        kind = (
            privacy.dtype_text(dtype, public) if is_trusted(type(dtype)) else plain(dtype, public, _DEEPEST)
        )
        return f"<{name} {extents} {kind}>"
    # Any other repr may print a tensor, read a device back, or never end.
    return f"<{name}>"


def _is_dtype_or_device(class_name: str) -> bool:
    return class_name in ("dtype", "device") or class_name.endswith("DType")


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."


def _base(value: object, *builtins: type) -> Any:
    """Which of these types the value has. A member of an enum has none, whatever type it mixes in."""
    kind = type(value)
    for builtin in builtins:
        if issubclass(kind, builtin):
            return None if issubclass(kind, enum.Enum) else builtin
    return None


def _array(value: object) -> tuple[tuple[int, ...], object] | None:
    if (found := shape_and_dtype(value)) is None:
        return None
    shape, dtype = found
    base = _base(shape, tuple, list)
    if base is None and not is_trusted(type(shape)):
        return None
    extents = tuple(base.__iter__(shape) if base else shape)
    return (extents, dtype) if all(type(extent) is int for extent in extents) else None


def _fields(value: Any) -> tuple[int, Iterable[tuple[object, object]]] | None:
    """How many named parts the value has, and those parts."""
    kind = type(value)
    if kind is tuple or kind is list or is_a(value, enum.Enum):
        return None
    if is_a(value, types.SimpleNamespace):
        value = vars(types.SimpleNamespace)["__dict__"].__get__(value)
    if is_a(value, dict):
        return dict.__len__(value), dict.items(value)
    if type(declared := class_attribute(kind, "__dataclass_fields__")) is dict:
        stand_in: Any = types.SimpleNamespace(__dataclass_fields__=declared)
        found = [(field.name, stored(value, field.name)) for field in dataclasses.fields(stand_in)]
        found = [(name, item) for name, item in found if item is not MISSING]
        return len(found), found
    if is_a(value, tuple) and type(names := class_attribute(kind, "_fields")) is tuple:
        return len(names), zip(names, tuple.__iter__(value), strict=True)
    return None


def is_constant(value: Any) -> bool:
    """Whether the value cannot change, and is small enough to keep."""
    kind = type(value)
    if kind is tuple:
        return len(value) <= _MOST_ENTRIES and all(type(item) is int or item is None for item in value)
    if value is None or kind is bool or kind is int or kind is float:
        return True
    if kind is types.ModuleType or kind is types.FunctionType or kind is types.BuiltinFunctionType:
        return True  # only its name is shown
    if kind is str:
        return len(value) <= _LONGEST_TEXT
    if is_a(value, type):
        return is_trusted(value)
    return is_trusted(kind) and _is_dtype_or_device(name_of(kind))


def factors(parameters: Mapping[str, object], public: PublicText) -> dict[str, float]:
    """Each key is the Python expression that gives the value, so that a fitted model can be pasted."""
    found: dict[str, float] = {}
    for name, value in parameters.items():
        try:
            for expression, factor in _factors(name, value, public, 0):
                if 0 <= factor < LARGEST_NUMBER:
                    found[expression] = factor
        except Exception:  # a library's object in a state that it cannot describe
            continue
    return found


def _factors(expression: str, value: Any, public: PublicText, depth: int) -> Iterator[tuple[str, float]]:
    if value is None or type(value) is bool:
        return
    if type(value) is int or type(value) is float:
        yield expression, value
    elif is_a(value, str) and not is_a(value, enum.Enum):
        if size := _item_size(value):
            yield f"nbytes(1, {expression})", size
        elif type(value) is str and not depth and len(value) <= _LONGEST_LABEL and public.has(value):
            yield f"({expression} == {value!r})", 1  # such as an operation's name
    elif base := _base(value, int, float):
        yield expression, base.__float__(value)
    elif (fields := _fields(value)) is not None:
        pairs = itertools.islice(fields[1], _MOST_ENTRIES if depth < _DEEPEST else 0)
        for index, (key, item) in enumerate(pairs):
            if type(key) is str and _is_public_key(value, key, public):
                inner = f"{expression}[{key!r}]" if is_a(value, dict) else f"{expression}.{key}"
                yield from _factors(inner, item, public, depth + 1)
            elif type(key) is str and is_a(value, dict):
                yield from _factors(f"[*{expression}.values()][{index}]", item, public, depth + 1)
    elif base := _base(value, list, tuple):
        items = list(itertools.islice(base.__iter__(value), _MOST_ENTRIES + 1))
        if 0 < len(items) <= _MOST_ENTRIES and all(type(item) is int for item in items):
            yield f"nbytes({expression}, 1)", math.prod(items)
        if depth < _DEEPEST and 1 < len(items) <= _MOST_INDEXED:
            for index, item in enumerate(items):
                yield from _factors(f"{expression}[{index}]", item, public, depth + 1)
    elif is_trusted(type(value)) and is_a(value, numbers.Integral):
        yield expression, int(value)
    elif array := _array(value):
        if size := _item_size(array[1]):
            yield f"nbytes({expression})", math.ceil(math.prod(array[0]) * size)
    elif size := _item_size(value):
        yield f"nbytes(1, {expression})", size
    elif not depth and not is_a(value, (type, enum.Enum, types.ModuleType)):
        # An object such as a model's configuration can have sizes among its attributes.
        sizes = (
            (name, item)
            for name, item in own_attributes(value)
            if type(item) is int and name[:1] != "_" and public.has(name, [value])
        )
        yield from ((f"{expression}.{name}", item) for name, item in itertools.islice(sizes, _MOST_ENTRIES))


def _item_size(dtype: Any) -> float | None:
    """A dtype's size. `item_size` calls into its argument, so it gets only names and trusted objects."""
    kind = type(dtype)
    if is_a(dtype, enum.Enum):
        return _item_size(stored(dtype, "_name_"))
    if is_a(dtype, str):
        name = str.__getitem__(dtype, slice(_LONGEST_DTYPE_NAME + 1))
        return item_size(name) if len(name) <= _LONGEST_DTYPE_NAME else None
    if is_a(dtype, type):
        is_pythons = dtype is bool or dtype is int or dtype is float or dtype is complex
        return item_size(dtype) if is_pythons or is_trusted(dtype) else None
    if type(members := class_attribute(kind, "__entries")) is dict:  # a pybind11 enum
        return next((_item_size(name) for name, (member, _) in members.items() if member is dtype), None)
    if class_attribute(kind, "itemsize") is MISSING:
        return None
    size = dtype.itemsize if is_trusted(kind) else stored(dtype, "itemsize")
    return size if type(size) is int else None
