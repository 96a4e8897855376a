"""The values on a running frame's stack, whose slots may be stale."""

import ctypes
import sys

import pytest

from pytest_hostmem._native import core

pytestmark = pytest.mark.skipif(
    not (core and core.can_peek()), reason="needs the C extension, and to read memory"
)


def lists_of_the_caller():
    return core.own_operands([sys._getframe(1)], (list,))


def test_the_result_does_not_hold_itself():
    for _ in range(20):
        len((0, 0, 0, 0, [], [], [], [], [], []))  # these go to the free list, and their slots stay
        found = lists_of_the_caller()
        assert not any(each is found for each in found)


def test_a_list_is_found_unless_c_code_has_yet_to_fill_it():
    new_list = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_ssize_t)(("PyList_New", ctypes.pythonapi))
    whole, with_gaps = [sys], new_list(3)
    pair = (whole, with_gaps, found := lists_of_the_caller())
    assert [any(each is own for each in found) for own in pair[:2]] == [True, False]
