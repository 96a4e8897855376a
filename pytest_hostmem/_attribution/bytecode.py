"""What an instruction is, and what becomes of its result. Needs no source."""

from __future__ import annotations

import bisect
import dis
import functools
import itertools
from types import CodeType
from typing import NamedTuple

_CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}
_OPERATORS = {"BINARY_OP", "BINARY_SUBSCR", "BINARY_SLICE", "COMPARE_OP", "UNARY_NEGATIVE", "UNARY_INVERT"}
_BINDS = ("STORE_FAST", "STORE_DEREF", "STORE_NAME")
_UNBINDS = (*_BINDS, "DELETE_FAST", "DELETE_DEREF", "DELETE_NAME")
_STORES = {"STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "LIST_APPEND", "MAP_ADD", "SET_ADD", "YIELD_VALUE"}
_NAMED_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")


class Destination(NamedTuple):
    kind: str  # variable, stored, returned, or temporary
    offset: int  # of the instruction that takes the value
    name: str | None = None


class Bytecode:
    def __init__(self, code: CodeType) -> None:
        self._instructions: list[dis.Instruction] = list(dis.get_instructions(code))
        self._offsets = [instruction.offset for instruction in self._instructions]

    def _index(self, offset: int) -> int:
        index = max(bisect.bisect_right(self._offsets, offset) - 1, 0)
        # Python 3.11 makes some calls from the instruction before CALL.
        return index + 1 if self._instructions[index].opname == "PRECALL" else index

    def at(self, offset: int) -> dis.Instruction:
        return self._instructions[self._index(offset)]

    def is_call(self, offset: int) -> bool:
        return self.at(offset).opname in _CALLS

    def is_operator(self, offset: int) -> bool:
        return self.at(offset).opname in _OPERATORS

    def is_in_loop(self, offset: int) -> bool:
        later = self._instructions[self._index(offset) :]
        return any("BACKWARD" in jump.opname and jump.argval <= offset for jump in later)

    def callee_name(self, offset: int) -> str | None:
        """The last name loaded from where the call's own text begins."""
        index = self._index(offset)
        call = self._instructions[index]
        if call.opname not in _CALLS:
            return None
        for instruction in reversed(self._instructions[max(index - 200, 0) : index]):
            if instruction.opname.startswith(_NAMED_LOADS) and _start(instruction) == _start(call):
                return _names(instruction)[0]
        return None

    def calls_before(self, offset: int) -> int:
        """How many earlier calls share this one's position, as all do in an assert that pytest 8.0 rewrote."""
        index = self._index(offset)
        position = self._instructions[index].positions
        return sum(i.opname in _CALLS and i.positions == position for i in self._instructions[:index])

    def operator_before(self, offset: int) -> int | None:
        """The last arithmetic since the previous call. Python offers the GIL after calls, but not after operators."""
        for instruction in reversed(self._instructions[: self._index(offset)]):
            if instruction.opname in _CALLS:
                break
            if instruction.opname == "BINARY_OP":
                return int(instruction.offset)
        return None

    def work_before(self, offset: int) -> int | None:
        """The last call or arithmetic."""
        earlier = reversed(self._instructions[: self._index(offset)])
        return next((i.offset for i in earlier if i.opname in _CALLS or i.opname == "BINARY_OP"), None)

    def destination(self, offset: int) -> Destination:
        """Follows the instruction's result along the evaluation stack."""
        if self.at(offset).opname in _STORES:
            return Destination("stored", offset)
        height = 0  # of what lies above it
        following = self._instructions[self._index(offset) + 1 :]
        for instruction in following[:100]:
            name = instruction.opname
            if name.startswith(_BINDS) and height == 0:
                return Destination("variable", instruction.offset, _names(instruction)[0])
            if name == "RETURN_VALUE":
                return Destination("returned", instruction.offset)
            height += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
            if name in _STORES and height < 0:
                return Destination("stored", instruction.offset)
            if height < 0 or (height == 0 and (name in _CALLS or name in _OPERATORS)):
                return Destination("temporary", instruction.offset)
        return Destination("stored", offset)

    def returns(self, variable: str | None) -> bool:
        pairs = itertools.pairwise(self._instructions)
        return any(
            then.opname == "RETURN_VALUE" and load.opname.startswith("LOAD") and variable in _names(load)
            for load, then in pairs
        )

    def fills_result(self, offset: int) -> bool:
        """A statement such as `copyto(a, 1)` or `a[:] = b` touches a buffer that was made before."""
        index = self._index(offset)
        return self._instructions[index].opname == "STORE_SUBSCR" or any(
            instruction.opname == "POP_TOP" for instruction in self._instructions[index + 1 : index + 2]
        )

    def unbinds(self, variable: str, after: int, until: int) -> bool:
        """Whether the variable is deleted or set again between the two offsets."""
        between = self._instructions[self._index(after) + 1 : self._index(until)]
        return any(i.opname.startswith(_UNBINDS) and variable in _names(i) for i in between)


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None] | None:
    position = instruction.positions
    return position and (position.lineno, position.col_offset)


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    value = instruction.argval
    return value if isinstance(value, tuple) else (value,)


@functools.lru_cache(maxsize=64)
def bytecode_of(code: CodeType) -> Bytecode:
    return Bytecode(code)


def line_of(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
    return next(lines, code.co_firstlineno)
