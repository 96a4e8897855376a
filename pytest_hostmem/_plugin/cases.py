"""Which sweep a test belongs to, and with which arguments, whoever generated it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import pytest

from .._inspection import is_a
from .compat import parametrize_values
from .static import class_attribute

_MOST_WRAPPERS = 16  # `__wrapped__` can lead in a circle


class Case(NamedTuple):
    nodeid: str
    sweep: str
    parameters: Mapping[str, object]


class _Generated(NamedTuple):
    """A method that a library made from the user's function."""

    function: Any
    args: Sequence[object] = ()
    kwargs: Mapping[str, object] = {}
    is_sweep: bool = True


def case_of(item: pytest.Item) -> Case:
    nodeid, parameters = item.nodeid, parametrize_values(item)
    if nodeid.startswith("::") or not nodeid:
        nodeid = _module_path(item.parent if isinstance(item, pytest.Function) else item) + nodeid
    file, separator, name = nodeid.partition("::")
    sweep = name.partition("[")[0]
    try:
        if made := _generated(item):
            parameters = {**_arguments(made, is_method="::" in sweep), **parameters}
            if made.is_sweep:
                sweep = "".join(sweep.rpartition("::")[:2]) + made.function.__name__
    except (AttributeError, LookupError, TypeError, ValueError):
        pass  # a version of that library with other internals: the method is then a test by itself
    return tuple.__new__(Case, (nodeid, sys.intern(file + separator + sweep), parameters))


def file_of(collector: pytest.Collector, *, is_imported: bool) -> str:
    """The collector's file, as in its tests' ids.

    Its module is used only once imported, since asking would import it.
    """
    file = collector.nodeid.partition("::")[0]
    return file or (_module_path(collector) if is_imported else collector.path.name)


@functools.lru_cache(maxsize=1)
def _module_path(node: Any) -> str:
    """A path made from the module's name. pytest's ids have none for a file outside the root, as under --pyargs."""
    module = getattr(node, "module", None)
    return str(module.__name__.replace(".", "/") + ".py" if module else node.path.name)


def _generated(item: pytest.Item) -> _Generated | None:
    if sys.modules.keys().isdisjoint(_GENERATING_MODULES) or not isinstance(item, pytest.Function):
        return None
    # Not `item.obj`, which makes an instance, and which torch wraps once more.
    owner, name = getattr(item.parent, "obj", None), item.originalname
    function = class_attribute(owner, name) if is_a(owner, type) else vars(owner).get(name)
    for _ in range(_MOST_WRAPPERS):
        if type(function) is not FunctionType:
            break
        package, read = _GENERATORS.get(function.__code__.co_name, (None, None))
        if read and package == str(function.__globals__.get("__name__")).partition(".")[0]:
            return read(function)
        function = vars(function).get("__wrapped__")
    return None


def _enclosed(function: FunctionType, name: str) -> Any:
    return (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents


def _of_parameterized(method: FunctionType) -> _Generated:
    param = _enclosed(method, "p")
    return _Generated(_enclosed(method, "func"), param.args, param.kwargs)


def _of_absl(method: FunctionType) -> _Generated:
    function, given = _enclosed(method, "test_method"), _enclosed(method, "testcase_params")
    if issubclass(type(given), dict):
        return _Generated(function, kwargs=given)
    return _Generated(function, given if issubclass(type(given), tuple | list) else [given])


def _of_torch(method: FunctionType) -> _Generated:
    """Every test of a device's class is generated, so one whose only argument is the device is not a sweep."""
    (kwargs,) = method.__defaults__ or ()
    return _Generated(method, kwargs=kwargs, is_sweep=bool(kwargs.keys() - {"device", "devices"}))


_GENERATING_MODULES = ("parameterized", "absl.testing.parameterized", "torch.testing._internal.common_utils")
# The key is the name that the package gives to the code of each generated method.
_GENERATORS: dict[str, tuple[str, Callable[[FunctionType], _Generated]]] = {
    "standalone_func": ("parameterized", _of_parameterized),
    "bound_param_test": ("absl", _of_absl),
    "instantiated_test": ("torch", _of_torch),
}


def _arguments(made: _Generated, *, is_method: bool) -> dict[str, object]:
    """The case's arguments by name, with the defaults of those that it leaves out."""
    signature = inspect.signature(made.function).parameters.values()
    wanted = list(signature)[is_method:]
    found = {each.name: each.default for each in wanted if each.default is not each.empty}
    for index, each in enumerate(wanted[: len(made.args)]):
        if each.kind is each.VAR_POSITIONAL:
            found[each.name] = tuple(made.args[index:])
            break
        found[each.name] = made.args[index]
    return found | dict(made.kwargs)
