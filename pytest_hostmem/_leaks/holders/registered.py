"""The mechanisms in which something was handed to a cache, a registry or a library's container."""

from __future__ import annotations

import re
import types
import weakref

from ..._host import privacy
from ..._inspection import bases, is_a, module_of
from ..._model.edges import Via
from ..known import KNOWN, REGISTRIES
from .classes import attributes, is_named, short_name, slots
from .methods import function_in, uses
from .owners import LIBRARY, PYTEST, USER, owner_of_code
from .paths import Step
from .route import CALLABLES, NEAR_AN_ENTRY, Mechanism, Route, is_cache, records_calls

_COMPILERS = re.compile(
    r"(torch\.(_dynamo|_inductor|fx|jit)|numba|triton|jax\._src\.(pjit|compiler|dispatch|interpreters)|linecache)\b"
)
_JITTED = ("numba.Dispatcher", "triton.JITFunction", "jaxlib.PjitFunction")


def local_class(route: Route) -> Mechanism | None:
    if route.owner != LIBRARY or route.local_class is None or not route.root.name:
        return None
    of_a_cache = cache(route)
    return Mechanism(
        "local_class", f"it keeps the class {route.local_class}", of_a_cache and of_a_cache.shown_as
    )


def cache(route: Route) -> Mechanism | None:
    if not is_cache(wrapper := route.objects[route.grows]):
        return None
    if (function := function_in(wrapper)) is None:
        return Mechanism("cache")
    is_a_method = function.__code__.co_varnames[:1] == ("self",) and "." in function.__qualname__
    name = "method_cache" if is_a_method else "cache"
    name = "compiled" if compiled(route) else name
    # A library may list its caches, and that is the shortest way to them.
    is_listed = route.owner == LIBRARY and any(step.is_entry for step in route.steps[: route.grows])
    own_name = f"{function.__module__}.{function.__qualname__} (its lru_cache)"
    return Mechanism(name, shown_as=own_name if is_listed else None, subject=function.__name__)


def known_container(route: Route) -> Mechanism | None:
    rows = (
        (name, row)
        for name, row in KNOWN.items()
        if row.container and re.search(row.container, route.container)
    )
    return next((Mechanism(name, shown_as=row.label) for name, row in rows), None)


def mock(route: Route) -> Mechanism | None:
    return Mechanism("mock") if any(map(records_calls, route.steps[route.grows :][:2])) else None


def log_handler(route: Route) -> Mechanism | None:
    step = next((each for each in route.steps if each.attribute in ("handlers", "filters")), Step())
    if not is_named(step.of, "logging.Logger") or route.owner != LIBRARY:
        return None
    if route.has("_pytest.LogCaptureHandler"):
        return None
    registry = "logging" if step.attribute == "handlers" else "addFilter"
    logger = privacy.quoted(str(attributes(step.of).get("name")), route.objects)
    name = f"the {step.attribute} of the logger {logger}"
    return Mechanism("callback", shown_as=name, registry=registry)


def loggers(route: Route) -> Mechanism | None:
    if not (route.container.endswith(".loggerDict") and route.has("logging.Manager")):
        return None
    if added := log_handler(route):  # these would pile up even if the loggers shared one name
        return added._replace(shown_as=f"{(added.shown_as or '').partition(' of ')[0]} of logging's loggers")
    return Mechanism("loggers", shown_as="logging's loggers")


def done_callback(route: Route) -> Mechanism | None:
    index = route.first(
        lambda value: is_named(value, "_asyncio.Future", "asyncio.Future", "concurrent.Future")
    )
    if (
        index is None
        or route.grows < index
        or any(step.is_entry for step in route.steps[index : route.grows])
    ):
        return None
    is_called = (is_a(each, CALLABLES) for each in route.objects[index + 1 :][:4])
    if route.grows > index + 2 or not any(is_called):
        return None
    future = route.container.removesuffix("._done_callbacks").removesuffix("._callbacks")
    return Mechanism("callback", shown_as=f"{future} (its done callbacks)", registry="add_done_callback")


def inside_a_library(route: Route) -> Mechanism | None:
    """Matches a known class of a library on the path.

    It does not apply if the user's own container gains such objects, if each test's `self` has its own, or if they
    lead to a task: then that is the leak.
    """
    objects = route.objects
    if route.root.start.via == Via.INSTANCE and route.is_new:
        return None
    is_pytests = route.owner == PYTEST and route.array is None
    if is_pytests or any(is_a(value, types.CoroutineType) for value in objects[route.grows :]):
        return None
    if route.owner == USER and any(step.is_entry for step in route.steps[route.grows :]):
        named = (index + 1 for index, step in enumerate(route.steps[: route.grows]) if step.text)
        objects = objects[max(named, default=0) : route.grows + 1]
    found = (
        Mechanism(name, shown_as=None if row.container else row.label)
        for name, row in KNOWN.items()
        if row.inside and any(is_named(value, row.inside) for value in objects)
    )
    return next(found, None)


def around_the_container(route: Route) -> Mechanism | None:
    """Its entries are the user's, but the user cannot simply clear it."""
    if route.owner != USER or route.gain == 0:
        return None
    step = route.steps[route.grows - 1] if route.grows else Step()
    owning = (base for base in bases(type(step.of)) if step.attribute and uses(base, step.attribute))
    classes = {short_name(each) for each in (*owning, *bases(type(route.named)))}
    found = (name for name, row in KNOWN.items() if classes.intersection(row.around))
    return next(map(Mechanism, found), None)


def librarys_finalizer(route: Route) -> Mechanism | None:
    """Nothing says who made a finalizer. It is a library's if its function is, in a module that can make one."""
    index = route.first(lambda value: is_named(value, "weakref._Info"))
    function = None if index is None else function_in(slots(route.objects[index]).get("func"))
    if function is None or owner_of_code(function, route.ownership) != LIBRARY:
        return None
    if not any(each is weakref or each is weakref.finalize for each in list(function.__globals__.values())):
        return None
    name = f"{function.__module__}.{function.__qualname__}"
    return Mechanism("librarys_finalizer", f"it is kept for a call of {name}, by weakref.finalize")


def callback(route: Route) -> Mechanism | None:
    rows = (
        name
        for name, row in REGISTRIES.items()
        if row.container and re.search(row.container, route.container)
    )
    registry = next(rows, None)
    entry = route.objects[route.grows :][:NEAR_AN_ENTRY]
    name = "bound_callback" if any(is_a(value, types.MethodType) for value in entry) else "callback"
    if registry:
        return Mechanism(name, registry=registry)
    is_listed = any(step.is_entry for step in route.steps[route.grows :][:1])
    # A registry often keeps a callback in a tuple, beside its key or its arguments.
    listed = [each for each in entry[1:] if not is_a(each, tuple)]
    called = listed[:1] if is_listed else entry[:1] if not route.root.name else []
    if not any(is_a(each, CALLABLES) for each in called):
        return None
    if route.root.name:
        return Mechanism(name)
    label = "a callback that the interpreter or an extension keeps"
    return Mechanism(name, "only C code refers to it", label, registry="C code")


def abc_cache(route: Route) -> Mechanism | None:
    name = "the caches of abstract classes"
    return Mechanism("abc_cache", shown_as=name) if route.has("_abc._abc_data") else None


def message(route: Route) -> Mechanism | None:
    return (
        Mechanism("message")
        if is_named(route.objects[route.grows], "google.Message") and not route.is_new
        else None
    )


def jitted(route: Route) -> Mechanism | None:
    """Memory inside a jitted function. The function is the user's, but nothing in its compiled form is."""
    is_inside = any(is_named(value, *_JITTED) for value in route.objects[: route.grows + 1])
    return Mechanism("compiled") if is_inside else None


def compiled(route: Route) -> Mechanism | None:
    places = [route.root.name, *(module_of(type(value)) for value in route.objects[: route.grows + 1])]
    return Mechanism("compiled") if route.owner == LIBRARY and any(map(_COMPILERS.match, places)) else None
