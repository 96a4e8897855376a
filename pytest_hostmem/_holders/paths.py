"""A chain of references, written the way a person would follow it."""

from __future__ import annotations

import collections
import functools
import itertools
import types
from collections.abc import Iterable

from .._inspection import is_a
from .buffers import is_autograd_node

_LRU_CACHE = type(functools.lru_cache(len))
_LONGEST_SEARCH = 1_000_000


def attributes(value: object) -> dict[str, object] | None:
    """An instance's own dict, unless getting it would run the user's code."""
    for base in type(value).__mro__:
        if "__dict__" in vars(base):
            plain = is_a(vars(base)["__dict__"], types.GetSetDescriptorType | types.MemberDescriptorType)
            found = object.__getattribute__(value, "__dict__") if plain else None
            return found if type(found) is dict else None
    return None


def steps_along(chain: list[object], *, starts_with_globals: bool = False) -> tuple[list[str], str | None]:
    """One for each reference, as far as a person could follow them; and a note on how the chain holds."""
    steps: list[str] = []
    note = None
    for owner, (parent, child) in zip([None, *chain], itertools.pairwise(chain), strict=False):
        if type(parent) is _LRU_CACHE:
            return [*steps, " (its lru_cache)"], None
        if is_autograd_node(child):
            return [*steps, ".grad_fn"], "its autograd graph keeps the saved tensors alive"
        if is_a(owner, types.FunctionType) and parent is owner.__closure__:
            names = zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True)
            note = f"the closure's variable `{(_key_of(names, child) or '?')[0]}`"
        is_attributes = (
            starts_with_globals if owner is None else is_a(owner, type) or attributes(owner) is parent
        )
        steps.append(_step(parent, child, as_attribute=is_attributes))
    return steps, note


def _step(parent: object, child: object, *, as_attribute: bool) -> str:
    kind = type(parent)
    if issubclass(kind, dict):
        key = _key_of(dict.items(parent), child)  # type: ignore[arg-type]
        return " (a key)" if key is None else f".{key[0]}" if as_attribute else f"[{_short(key[0])}]"
    for sequence in (list, tuple, collections.deque):
        if issubclass(kind, sequence):
            index = _key_of(enumerate(sequence.__iter__(parent)), child)  # type: ignore[arg-type]
            return f"[{index[0]}]" if index else ""
    if is_a(parent, types.FunctionType | BaseException):
        special = ("__closure__", "__defaults__", "__kwdefaults__", "__traceback__", "__context__", "args")
        if name := _key_of(((name, getattr(parent, name, None)) for name in special), child):
            return f".{name[0]}"
    if is_a(parent, types.CellType):
        return ".cell_contents"
    if is_a(parent, types.TracebackType):
        return ".tb_next" if child is parent.tb_next else ".tb_frame"
    if is_a(parent, types.FrameType) and child is parent.f_back:
        return ".f_back"
    if is_a(parent, types.FrameType | types.GeneratorType):
        code = parent.f_code if is_a(parent, types.FrameType) else parent.gi_code
        return f" (a local of {code.co_name})"
    if is_a(parent, types.MethodType):
        return ".__self__"
    name = _key_of([*(attributes(parent) or {}).items(), *_slots(parent)], child)
    return f".{name[0]}" if name else ""


def _slots(value: object) -> Iterable[tuple[str, object]]:
    for base in type(value).__mro__:
        for name, member in vars(base).items():
            if is_a(member, types.MemberDescriptorType) and name != "__dict__":
                try:
                    yield name, member.__get__(value)
                except AttributeError:
                    continue


def _key_of(entries: Iterable[tuple[object, object]], child: object) -> tuple[object] | None:
    entries = list(itertools.islice(entries, _LONGEST_SEARCH))
    return next(((key,) for key, value in entries if value is child), None)


def _short(key: object) -> str:
    def plain(value: object) -> bool:
        if is_a(value, tuple):
            return len(value) <= 8 and all(map(plain, value))
        return type(value) in (str, int, float, bool, bytes, type(None)) or type(value).__name__ == "dtype"

    text = repr(key) if plain(key) else f"<{type(key).__name__}>"
    return text if len(text) <= 40 else text[:37] + "..."
