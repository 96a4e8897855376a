"""What a class's methods do to an attribute of `self`. It is read from their bytecode, and none of them runs."""

from __future__ import annotations

import dis
import functools
import re
import types
from collections.abc import Iterator

from ..._inspection import bases, is_a, name_of, namespace
from .classes import attributes, slots

_EMPTYING = re.compile(r"(reset|clear)(_\w+)?|[a-z]\w*_(reset|clear)")


def function_in(value: object) -> types.FunctionType | None:
    """What a method or a decorator's wrapper calls."""
    for _ in range(8):
        inner = attributes(value).get("__wrapped__", slots(value).get("__func__"))
        if inner is None:
            break
        value = inner
    return value if is_a(value, types.FunctionType) else None


def uses(cls: type, attribute: str) -> bool:
    """Whether the class itself, without its bases, uses the attribute.

    A constructor may also set it by name, as a torch module's does.
    """
    return attribute in namespace(cls) or any(
        _uses_of(code, attribute) or (name == "__init__" and attribute in _texts_in(code))
        for name, code in _methods(cls)
    )


def emptying_method(cls: type, attribute: str) -> str | None:
    """A public method without arguments that rebinds or clears the attribute. The shortest name wins."""
    methods = list(_methods_in_use(cls))
    # A mapping inherits a `clear` that deletes its keys one by one.
    has_the_items = any(name == "__delitem__" and _uses_of(code, attribute) for name, code in methods)
    found = [
        name
        for name, code in methods
        if _EMPTYING.fullmatch(name)
        and code.co_argcount + code.co_kwonlyargcount == 1
        and (
            _uses_of(code, attribute) & {"STORE_ATTR", "clear"}
            or (name == "reset" and "setattr" in code.co_names)  # it goes through a table of its states
            or (name == "clear" and has_the_items and not _uses_of(code, attribute))
        )
    ]
    return min(found, key=len, default=None)


def _methods_in_use(cls: type) -> Iterator[tuple[str, types.CodeType]]:
    """A base's method counts unless it is overridden by one that does not call it."""
    replaced = set()
    for name, code in (method for base in bases(cls) for method in _methods(base)):
        if name not in replaced:
            yield name, code
        if not (name in code.co_names and {"super", *map(name_of, bases(cls))}.intersection(code.co_names)):
            replaced.add(name)


def _methods(cls: type) -> Iterator[tuple[str, types.CodeType]]:
    for name, member in list(namespace(cls).items()):
        if type(name) is str and is_a(member, types.FunctionType):
            yield name, (function_in(member) or member).__code__ if member.__dict__ else member.__code__


def _texts_in(code: types.CodeType) -> list[str]:
    return [each for each in code.co_consts if type(each) is str]


def _uses_of(code: types.CodeType, attribute: str) -> frozenset[str]:
    return _read_uses(code, attribute) if attribute in code.co_names else frozenset()


@functools.lru_cache(maxsize=256)
def _read_uses(code: types.CodeType, attribute: str) -> frozenset[str]:
    """The instructions that touch `self.attribute`, and the names that follow them, as `clear` may."""
    steps = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "COPY")]
    found = set()
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        # Since Python 3.13 one instruction may load two locals.
        loaded = before.argval[-1:] if type(before.argval) is tuple else (before.argval,)
        if step.opcode in dis.hasname and step.argval == attribute and loaded == code.co_varnames[:1]:
            found |= {step.opname, after.argval if after.opcode in dis.hasname else ""}
    return frozenset(found)
