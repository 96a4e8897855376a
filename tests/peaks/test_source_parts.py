"""Only the function around a line is parsed, and that must give what the whole file would."""

import argparse
import ast
import asyncio.tasks
import doctest
import inspect

import pytest

from pytest_hostmem._peaks.source import SourceFile

AWKWARD = '''\
@decorated(
    first(),
)
def one(a=default()): return a()

class Outer:
    @mark(value())
    async def two(
        self,
    ):
        text = """
def not_code():
    inside()
"""
        call(text, [
1, inner(),
        ])
# a comment at the margin
        def three():
            return deep()
        return last() \\
    + continued()

try:
    tried()
except Error:
    caught()
else:
\ttabbed()
'''


class WholeFile(SourceFile):
    def _tree_with(self, line):
        return self._whole


def described(spot):
    return spot and (ast.dump(spot.node, include_attributes=True), spot.function and spot.function.name)


@pytest.mark.parametrize("module", [None, argparse, asyncio.tasks, doctest])
def test_each_call_is_found_as_in_the_whole_file(module):
    text = inspect.getsource(module) if module else AWKWARD
    parts, whole = SourceFile(text), WholeFile(text)
    lines = sorted({node.lineno for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)})
    for line in lines[:: 8 if module else 1]:
        assert [*map(described, parts.calls_on(line))] == [*map(described, whole.calls_on(line))], line


def test_a_line_in_a_function_leaves_the_rest_unparsed():
    source = SourceFile("def test_it():\n    call()\n\nthis is no Python (\n")
    assert [source.text(spot.node) for spot in source.calls_on(2)] == ["call()"]
    assert source.calls_on(4) == source.calls_on(99) == []
