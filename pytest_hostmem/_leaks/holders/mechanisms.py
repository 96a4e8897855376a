"""Recognises how a chain holds memory, where that takes more than a pattern. Its cure is in `_leaks/known.py`."""

from __future__ import annotations

import collections
import itertools
import sys
import threading
import types

from ..._inspection import is_a, module_of, name_of
from ..._model.edges import Via
from ..._model.sizes import format_size
from . import registered
from .buffers import is_autograd_node, reader_for
from .classes import CONTAINERS, attributes, is_named
from .graphs import does_autocast_cache
from .methods import function_in
from .owners import LIBRARY, PYTEST, USER, is_code, owner_of_code
from .paths import is_table_of_parts, steps_along
from .referrers import cycle_through_an_array
from .roots import CONTEXT, MODULES, registry_with, running_loop, target_of
from .route import CALLABLES, Mechanism, Route

_COLLECTORS = {"columns": "pandas.DataFrame", "kv_cache": "transformers.Cache"}

# What has not ended


def _thread(route: Route) -> Mechanism | None:
    index = route.first(lambda value: is_a(value, threading.Thread))
    thread = route.root.thread if index is None or index < route.grows else route.objects[index]
    if not any(thread is running for running in threading.enumerate()) or route.root.is_lasting:
        return None
    assert isinstance(thread, threading.Thread)
    is_listed = route.root.thread is None and route.lists(thread)
    return Mechanism("thread", shown_as=None if is_listed else f"a thread that runs {target_of(thread)}")


def _thread_local(route: Route) -> Mechanism | None:
    if not (route.is_new and route.has("_thread._local")) or threading.active_count() == 1:
        return None
    return Mechanism("thread", "each thread that is left running has its own")


def _idle_thread(route: Route) -> Mechanism | None:
    """A pool's thread that keeps its last value, and not a growing container."""
    is_container = is_a(route.objects[route.grows], list | dict | set | collections.deque)
    is_idle = route.root.is_lasting and route.root.holds_anew and route.owner == USER and not is_container
    return Mechanism("idle_thread") if is_idle else None


def _new_root(route: Route) -> Mechanism | None:
    name = {CONTEXT: "context", MODULES: "module"}.get(registry_with(route.root) or "")
    return Mechanism(name) if name and route.is_new else None


def _suspended(route: Route) -> Mechanism | None:
    for value in route.objects[route.grows :]:
        if is_a(value, types.CoroutineType):
            shown_as = None if route.lists(value) else f"a pending task that runs {value.__qualname__}"
            return Mechanism("task", shown_as=shown_as, subject=value.__name__)
        if is_a(value, types.GeneratorType | types.AsyncGeneratorType):
            return Mechanism("generator")
    return None


def _awaited(route: Route) -> Mechanism | None:
    """The results of finished tasks that the running event loop has yet to hand over, as in `gather`."""
    if running_loop() is None or route.owner == USER or route.root.start.via == Via.LOCAL:
        return None
    future = sys.modules["_asyncio"].Future
    futures = (each for each in route.objects[route.grows :] if is_a(each, future))
    return Mechanism("awaited") if any(map(future.done, futures)) else None


def _exception(route: Route) -> Mechanism | None:
    index = route.first(lambda value: is_a(value, types.TracebackType))
    if index is None or (index < route.grows and any(step.is_entry for step in route.steps[route.grows :])):
        return None
    if route.has("_pytest.AbstractRaises", "_pytest.RaisesContext"):
        return Mechanism("raises", "a pytest.raises object keeps its exception's traceback")
    if route.root.owner == PYTEST:
        return None
    is_collected = any(step.is_entry for step in route.steps[:index]) and not route.has("_pytest.Mark")
    if not (is_collected and route.owner == USER) and _was_caught_in_an_import(route.objects[index:]):
        return Mechanism("import_error", "it was caught during an import")
    if is_collected:
        return Mechanism("traceback")
    return Mechanism("lasting_exception" if route.root.name else "lost_exception")


def _was_caught_in_an_import(objects: list[object]) -> bool:
    """Whether the path from the traceback leads through the import system's frames, to those that imported."""
    frames = (each for each in objects if is_a(each, types.FrameType))
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame in frames)


# What outlives its use by accident


def _default_argument(route: Route) -> Mechanism | None:
    for step, value in zip(route.steps[: route.grows], route.steps[1:], strict=False):
        if step.attribute == "__defaults__" and value.edge.via == Via.VARIABLE and route.owner == USER:
            return Mechanism("default", f"the default of `{value.edge.name}`")
    return None


def _default_dict(route: Route) -> Mechanism | None:
    """Applies only where the keys or the table itself stay, and not the values."""
    has_values = any(step.edge.via == Via.ITEM for step in route.steps[route.grows :][:1])
    is_one = is_a(route.objects[route.grows], collections.defaultdict) and route.owner == USER
    return Mechanism("defaultdict") if is_one and not has_values else None


def _weak_keys(route: Route) -> Mechanism | None:
    is_weak = route.grows and is_named(route.steps[route.grows - 1].of, "weakref.WeakKeyDictionary")
    return Mechanism("weak_keys") if is_weak and route.owner == USER else None


def _module_parts(route: Route) -> Mechanism | None:
    is_one = route.root.owner == USER and is_table_of_parts(route.named, route.objects[route.grows])
    return Mechanism("module_parts") if is_one else None


def _linked(route: Route) -> Mechanism | None:
    if route.link is None or route.is_graph:
        return None
    return Mechanism(
        "linked", "each new one holds the one before it" + f", as `{route.link.name}`" * bool(route.link.name)
    )


def _array_cycle(route: Route) -> Mechanism | None:
    if route.root.name or not (cycle := cycle_through_an_array(route.objects[0])):
        return None
    steps = (step for step in reversed(steps_along(cycle)) if step.attribute and step.of is not None)
    last = next(
        (each for each in steps if not module_of(type(each.of)).startswith(("numpy", "pandas"))), None
    )
    name = f"{name_of(type(last.of))}{last.text}" if last else name_of(type(cycle[0]))
    return Mechanism(
        "array_cycle", shown_as=f"a cycle through the array {name}", subject=last.edge.name if last else ""
    )


def _graph_cycle(route: Route) -> Mechanism | None:
    """A cycle through an autograd graph, which the collector cannot see into."""
    array, is_node = route.array, is_autograd_node(route.objects[0])
    if route.root.name or not (is_node or (array and array.requires_grad)):
        return None
    if array and not array.has_graph and does_autocast_cache():
        return Mechanism("autocast", shown_as="the cache of an autocast block that is still open")
    if array and array.grad_has_graph:
        return Mechanism("grad_cycle", shown_as="a tensor whose .grad has a graph that leads back to it")
    return Mechanism("graph_cycle", shown_as="a tensor that only an autograd graph refers to")


# What pytest keeps


def _test_instance(route: Route) -> Mechanism | None:
    return Mechanism("instance") if route.root.start.via == Via.INSTANCE else None


def _finalizer(route: Route) -> Mechanism | None:
    start = route.first(lambda value: is_named(value, "_pytest.SetupState", "_pytest.FixtureDef"))
    pairs = itertools.pairwise(route.objects[start:] if start is not None else ())
    holder, called = next(((a, b) for a, b in pairs if is_a(b, CALLABLES)), (None, None))
    function = function_in(called) if type(holder) is list else None
    is_users = function is not None and "_pytest" not in function.__code__.co_filename
    return (
        Mechanism("finalizer", shown_as="the finalizers of a wider scope")
        if is_users and route.array
        else None
    )


def _pytest_node(route: Route) -> Mechanism | None:
    """An array on one of pytest's objects is the user's doing. Text there is pytest's own."""
    is_on_request = route.root.start.via == Via.REQUEST
    is_parameter = any(is_named(value, "_pytest.Mark") for value in route.objects)
    is_users = is_parameter or (is_on_request and (route.root.owner == USER or route.array is not None))
    is_on_fixture = route.root.owner == USER and route.owner == PYTEST and route.array is not None
    return Mechanism("pytest_node") if is_users or is_on_fixture else None


# A small tensor that holds much


def _graph(route: Route) -> Mechanism | None:
    note = "its autograd graph keeps the saved tensors alive"
    note += "; it is a view too, so also clone() it" if _view(route) else ""
    return Mechanism("graph", note) if route.is_graph else None


def _graph_of_a_grad(route: Route) -> Mechanism | None:
    """A parameter that lasts, and whose .grad adds up the graphs of all the backward passes."""
    is_the_same = _module_parts(route) or not any(step.is_entry for step in route.steps[route.grows :])
    has_it = route.array and route.array.grad_has_graph and is_the_same
    return Mechanism("grad_cycle", "its .grad has an autograd graph") if has_it else None


def _view(route: Route) -> Mechanism | None:
    if route.array is None or route.array.shown is None or 2 * route.array.shown > route.block:
        return None
    note = f"a view of {format_size(route.array.shown)} keeps all {format_size(route.block)} alive"
    note += "; it has a graph too, so also detach() it" * route.array.has_graph
    return Mechanism("view", note) if route.owner == USER else None


# Where nothing more is known


def _lost_reference(route: Route) -> Mechanism | None:
    return None if route.root.name else Mechanism("lost_reference")


def _filled_on_purpose(route: Route) -> Mechanism | None:
    """A library's object that is there to collect the user's arrays."""
    around = route.objects[: route.grows + 1]
    names = (name for name, kind in _COLLECTORS.items() if any(is_named(each, kind) for each in around))
    is_plain = route.array is not None and not route.array.has_graph
    return next(map(Mechanism, names), None) if is_plain and _library_object(route) else None


def _library_object(route: Route) -> Mechanism | None:
    """The container is a library's object, or an attribute of one."""
    container = route.named
    holders = [step.of for step in route.steps[: route.grows] if step.of is not None]
    if route.root.owner != USER:
        return None
    is_librarys = owner_of_code(type(container), route.ownership) == LIBRARY
    is_own_dict = attributes(container) is route.objects[route.grows]
    if route.owner == LIBRARY and holders and not any(map(is_code, holders)):
        container = holders[-1]
    elif not is_librarys or is_own_dict or is_a(container, CONTAINERS) or reader_for(type(container)):
        return None
    return Mechanism("library_object", f"it grows inside a library's {name_of(type(container))}")


def _filled_in(route: Route) -> Mechanism | None:
    """A container whose entries grow while its length does not, such as a table of parameters that the tests need."""
    is_inside = any(step.is_entry for step in route.steps[route.grows :][:1])
    return Mechanism("filled_in") if route.gain == 0 and route.owner == USER and is_inside else None


def _mixed(route: Route) -> Mechanism | None:
    """A dict whose first value is of another type than what piles up in it, such as a configuration."""
    table, step = route.objects[route.grows], route.steps[route.grows :][:1]
    if route.owner != USER or not is_a(table, dict) or [each.edge.via for each in step] != [Via.ITEM]:
        return None
    first = next(iter(dict.values(table)), None)
    return Mechanism("mixed") if type(first) is not type(route.objects[route.grows + 1]) else None


# The first that applies decides the remedy.
_ROWS = (
    registered.jitted,
    registered.local_class,
    registered.cache,
    registered.known_container,
    registered.mock,
    _thread,
    _thread_local,
    _exception,
    _awaited,
    registered.loggers,
    registered.inside_a_library,
    _suspended,
    _finalizer,
    registered.log_handler,
    registered.done_callback,
    registered.librarys_finalizer,
    registered.callback,
    _linked,
    _new_root,
    registered.abc_cache,
    registered.compiled,
    registered.message,
    _test_instance,
    _pytest_node,
    _default_argument,
    _default_dict,
    _weak_keys,
    _array_cycle,
    _graph_cycle,
    _lost_reference,
    _graph_of_a_grad,
    _graph,
    _view,
    _idle_thread,
    registered.around_the_container,
    _module_parts,
    _filled_on_purpose,
    _library_object,
    _filled_in,
    _mixed,
)


def recognise(route: Route) -> Mechanism:
    return next(filter(None, (row(route) for row in _ROWS)), Mechanism(None))
