"""A sample can come after the instruction that took the memory. This steps back to it."""

from __future__ import annotations

from collections.abc import Callable

from .._model.stack import Origin, Stack
from .bytecode import bytecode_of
from .rules import CHEAP_CALLS


def true_stack(origin: Origin, is_written: Callable[[str], bool]) -> Stack:
    """Empty where the instruction seen cannot have done it, and no other is known."""
    stack, earlier = origin.stack, origin.earlier
    if origin.sudden and stack and bytecode_of(stack[0][0]).at(stack[0][1]).opname == "RESUME":
        stack, earlier = stack[1:], True
    if not stack or not is_written(stack[0][0].co_filename):
        return stack
    code, offset = stack[0]
    bytecode = bytecode_of(code)
    callee = bytecode.callee_name(offset)

    # An operator that holds the GIL is only noticed at the next call or loop.
    is_work = bytecode.is_operator(offset) or (bytecode.is_call(offset) and callee not in CHEAP_CALLS)
    if (
        origin.sudden
        and (earlier or not is_work)
        and (operator := bytecode.operator_before(offset)) is not None
    ):
        return ((code, operator), *stack[1:])

    # The sampler had no core, or the work of the step before goes on in the background.
    if callee in CHEAP_CALLS and callee != "append":
        before = bytecode.work_before(offset)
        if before is not None:
            return ((code, before), *stack[1:])
        return _operator_in_caller(stack[1:]) if origin.sudden else ()
    return stack


def _operator_in_caller(callers: Stack) -> Stack:
    """Another thread got the GIL first, and by our turn the test had entered its next function."""
    operator = bytecode_of(callers[0][0]).operator_before(callers[0][1]) if callers else None
    return () if operator is None else ((callers[0][0], operator), *callers[1:])
