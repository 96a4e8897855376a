"""Identifies a call from bytecode, where its source or its file is missing, or an assert has lost its positions."""

from __future__ import annotations

import bisect
import builtins
import dis
import functools
import gc
import types
from collections.abc import Iterator

from .._model.stack import PICKLED_FILE, Frame

_CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}
_NAMED_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")


def callee_name(frame: Frame) -> str | None:
    """The called function's name: the last name loaded at the position where the call's text begins."""
    instructions = _instructions_up_to(frame)
    if not instructions or instructions[-1].opname not in _CALLS:
        return None
    *before, call = instructions
    for instruction in reversed(before):
        if instruction.opname.startswith(_NAMED_LOADS) and _start(instruction) == _start(call):
            name = instruction.argval
            return str(name[0] if isinstance(name, tuple) else name)
    return None


def number_of_call(frame: Frame) -> int | None:
    """The call's index among those that share its position, or `None` if it is no call.

    All calls share one in an assert that pytest 8.0 rewrote.
    """
    instructions = _instructions_up_to(frame)
    if not instructions or instructions[-1].opname not in _CALLS:
        return None
    return sum(i.opname in _CALLS and i.positions == instructions[-1].positions for i in instructions[:-1])


def code_of(frame: Frame) -> types.CodeType | None:
    """`None` for a module's own code, and for a function that has gone."""
    return _functions_in(frame.file).get((frame.function, frame.first_line))


def with_its_file(frame: Frame) -> Frame:
    """Gives a pickled function's frame its file back, if only one of this process's has that code in that place."""
    if frame.file != PICKLED_FILE:
        return frame
    position = (frame.line, frame.end_line, frame.column, frame.end_column)
    namesakes = _functions_named(frame.function, frame.first_line)
    files = {code.co_filename for code in namesakes if position in code.co_positions()} - {PICKLED_FILE}
    return frame._replace(file=files.pop()) if len(files) == 1 else frame


def _instructions_up_to(frame: Frame) -> list[dis.Instruction]:
    code = code_of(frame)
    if code is None or frame.offset < 0:
        return []
    instructions = list(dis.get_instructions(code))
    count = max(bisect.bisect_right([instruction.offset for instruction in instructions], frame.offset), 1)
    # Python 3.11 makes some calls from the instruction before CALL.
    return instructions[: count + (instructions[count - 1].opname == "PRECALL")]


@functools.lru_cache(maxsize=16)
def _functions_in(file: str) -> dict[tuple[str, int], types.CodeType]:
    codes = (code for outer in _live_code() if outer.co_filename == file for code in _with_inner(outer))
    return {(code.co_qualname, code.co_firstlineno): code for code in codes}


@functools.lru_cache(maxsize=256)
def _functions_named(name: str, first_line: int) -> tuple[types.CodeType, ...]:
    """A closure has often gone by now, but its code is a constant of the function around it."""
    around = (outer for outer in _live_code() if name.startswith(outer.co_qualname))
    codes = (code for outer in around for code in _with_inner(outer))
    return tuple(code for code in codes if (code.co_qualname, code.co_firstlineno) == (name, first_line))


def _live_code() -> list[types.CodeType]:
    """Finds every function through the builtins, which each refers to.

    Unlike gc.get_objects, this is safe beside other threads.
    """
    return [each.__code__ for each in gc.get_referrers(vars(builtins)) if type(each) is types.FunctionType]


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _with_inner(constant)


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None] | None:
    position = instruction.positions
    return position and (position.lineno, position.col_offset)
