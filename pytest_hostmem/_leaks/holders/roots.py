"""Where a holder search starts."""

from __future__ import annotations

import contextvars
import copy
import functools
import gc
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Set
from typing import NamedTuple

from ..._host import privacy
from ..._host.ownership import Owner, Ownership
from ..._host.signals import handler_of
from ..._inspection import file_of, is_a, module_of, name_of, namespace
from ..._model.edges import Edge, Via
from ..._native import core
from ..known import ATEXIT
from .classes import attributes
from .methods import function_in
from .owners import LIBRARY, PYTEST, USER, owner_of_code

Named = tuple[Edge, object]

CONTEXT = "the ContextVar"
MODULES = "sys.modules"
FROM_C = Edge(Via.C_CODE)

# How each kind of root is shown. Any other kind is shown by its name alone.
_WORDS: dict[str, str] = {
    Via.GLOBAL: "{within}.{name}",
    Via.FIXTURE: "fixture {name}",
    Via.INSTANCE: "{name} instance ",
    Via.PARAMETERS: "the parametrize values of {within}",
    Via.LOCAL: "local {name}",
    Via.THREAD: "`{name}` in {within}",
    Via.CONTEXT: f"{CONTEXT} {{name}}",
    Via.SIGNAL: "the signal handler for {name}",
    Via.ATEXIT: ATEXIT,
    Via.REQUEST: "{within}.{name}",
}

# Libraries keep here what the user gave them. Any other library's globals wait for a full search.
_REGISTRIES = (
    ("gc", "callbacks"),
    ("weakref", "finalize._registry"),
    ("unittest.mock", "_patch._active_patches"),
    ("matplotlib._pylab_helpers", "Gcf.figs"),
)


class Root(NamedTuple):
    start: Edge
    value: object
    owner: str
    thread: threading.Thread | None = None  # `value` is one of its locals
    is_lasting: bool = False  # that thread was not started by the same case
    holds_anew: bool = False  # it held nothing of an earlier case

    @property
    def name(self) -> str:
        """The root as it is shown; empty for an object that only C code refers to."""
        return worded(self.start)

    @property
    def is_module(self) -> bool:
        """Whether `value` is a module's globals."""
        return self.start.via == Via.MODULE


class Roots:
    def __init__(
        self,
        ownership: Ownership,
        of_tests: Callable[[], Iterable[Named]],
        of_pytest: list[Named],
        stops: tuple[type, ...],
        of_reports: Callable[[], Iterable[object]] = tuple,
    ) -> None:
        """`stops` are pytest's own types. A search does not enter them, since they lead to everything."""
        self.ownership = ownership
        self.of_pytest = [Root(start, value, PYTEST) for start, value in of_pytest]
        self.stops = stops
        self.locals: list[Named] = []  # of the running test, during a look in the middle of it
        self.has_threads = True  # whether the locals of other threads are among the roots
        self._of_tests = of_tests
        self._of_reports = of_reports
        self._users: list[str] = []
        self._modules_seen = -1

    def with_more(self, named: list[Named]) -> Roots:
        more = copy.copy(self)
        more._of_tests = lambda: [*self._of_tests(), *named]
        return more

    def of_tests(self) -> list[Root]:
        """Fixtures' values, test instances and the context."""
        context = ((Edge(Via.CONTEXT, key.name), value) for key, value in contextvars.copy_context().items())
        return [Root(start, value, USER) for start, value in (*self._of_tests(), *self.locals, *context)]

    def of_reports(self) -> list[Root]:
        """What pytest has recorded of the tests, such as their warnings."""
        start = Edge(Via.REPORTS, "its reports")
        return [Root(start, each, PYTEST) for each in self._of_reports() if each is not None]

    def of_modules(self, names: Iterable[str]) -> list[Root]:
        users = set(self.user_modules())
        return [
            Root(Edge(Via.MODULE, name), globals_of(module), USER if name in users else LIBRARY)
            for name in names
            if is_a(module := sys.modules.get(name), types.ModuleType)
        ]

    def of_threads(self) -> list[Root]:
        """The locals of other threads, the outermost frames first. Our own threads are not among `threading`'s."""
        if threading.active_count() == 1 or not self.has_threads:
            return []
        threads = {attributes(thread).get("_ident"): thread for thread in threading.enumerate()}
        owners = {key: owner_of_code(_work_of(each), self.ownership) for key, each in threads.items()}
        roots = []
        for key, (file, function, name, value) in reversed(core.locals_of_threads()):
            # The main thread has pytest's frames, whose locals lead to the whole session.
            if key in threads and owners[key] != PYTEST and self.ownership.of(file) is not Owner.RUNNER:
                if self.ownership.is_users(file):  # from here inwards it does the user's work, as in a pool
                    owners[key] = USER
                roots.append(
                    Root(Edge(Via.THREAD, name, function), value, owners[key] or LIBRARY, thread=threads[key])
                )
        return roots

    def instances_from(self, files: Set[str]) -> list[object]:
        """The instances of the classes that these files define, where the file is the user's."""
        classes = {
            id(value): value
            for name in self.user_modules()
            if file_of(module := sys.modules.get(name)) in files
            for value in list(globals_of(module).values())
            if is_a(value, type) and module_of(value) == name
        }
        instances = gc.get_referrers(*classes.values()) if classes else []
        return [each for each in instances if id(type(each)) in classes]

    def user_modules(self) -> list[str]:
        if self._modules_seen != len(sys.modules):
            self._modules_seen = len(sys.modules)
            files = ((name, file_of(module)) for name, module in modules().items())
            self._users = sorted(name for name, file in files if file and self.ownership.is_users(file))
        return [name for name in self._users if name in sys.modules]

    def user_files(self) -> list[str]:
        files = (file_of(sys.modules.get(name)) for name in self.user_modules())
        return [file for file in files if file and file.endswith(".py")]

    def library_modules(self) -> list[str]:
        """The names of the libraries' modules, the last imported first."""
        users = set(self.user_modules())
        return [
            name
            for name in reversed(modules())
            if name not in users and not name.startswith(("_pytest", "pytest"))
        ]


def worded(start: Edge) -> str:
    words = _WORDS.get(start.via, "{name}").format(name=start.name, within=start.within)
    return f"{start.within}'s {words}" if start.via == Via.LOCAL and start.within else words


def registry_with(root: Root) -> str | None:
    """The registry in which this root is one entry, if each case may add a root of its own there."""
    if root.is_module and _is_made_up(root.start.name):
        return MODULES
    return CONTEXT if root.start.via == Via.CONTEXT else None


def without_private_text(root: Root) -> tuple[Edge, str]:
    """The root's edge and name, with private text hidden. A program can make up names of modules and variables."""
    via, name, within = root.start.via, root.start.name, root.start.within
    if root.is_module and _is_made_up(name):
        return Edge(via), f"{MODULES}[{privacy.quoted(name)}]"
    hidden = None
    if via == Via.CONTEXT:
        hidden = privacy.stand_in(name, _users_of(root))
    elif via in (Via.GLOBAL, Via.REQUEST) and root.owner == USER:
        hidden = privacy.stand_in(name, [sys.modules.get(within)])
    if via == Via.GLOBAL and _is_made_up(within) and (module := privacy.stand_in(within)):
        return Edge(via, "" if hidden else name), f"{MODULES}[{module}].{hidden or name}"
    return Edge(via, "" if hidden else name, within), worded(Edge(via, hidden or name, within))


def _users_of(context: Root) -> Iterator[object]:
    """The modules that have the ContextVar as a global. One of them has named it."""
    variables = {id(key) for key, value in contextvars.copy_context().items() if value is context.value}
    for module in modules().values():
        if not variables.isdisjoint(map(id, list(globals_of(module).values()))):
            yield module


def _is_made_up(name: str) -> bool:
    """Whether the module is registered under a name by which no import would find it."""
    module = sys.modules.get(name)
    if (file := file_of(module)) is None:
        return attributes(module).get("__spec__") is None and name != "__main__"
    return name != "__main__" and name.rpartition(".")[2] not in file


def modules() -> dict[str, types.ModuleType]:
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), types.ModuleType)
    }


def globals_of(module: object) -> dict[str, object]:
    namespace: dict[str, object] = object.__getattribute__(module, "__dict__")
    return namespace


def registries() -> Iterator[Root]:
    for module, path in _REGISTRIES:
        value: object = sys.modules.get(module)
        for name in path.split("."):
            value = (namespace(value) if is_a(value, type) else attributes(value)).get(name)
        if value is not None:
            yield Root(Edge(Via.GLOBAL, path, module), value, LIBRARY)
    for number in signal.Signals:
        if callable(handler := handler_of(number)) and not _cancels_the_main_task(handler):
            yield Root(Edge(Via.SIGNAL, number.name), handler, LIBRARY)


def _cancels_the_main_task(handler: object) -> bool:
    """`asyncio.run` has such a handler while it runs. It leads to all that the task waits for, and keeps nothing."""
    function = function_in(handler.func) if type(handler) is functools.partial else None
    return function is not None and function.__module__ == "asyncio.runners"


def running_loop() -> object:
    """The event loop that this thread is running, if any."""
    asyncio = sys.modules.get("_asyncio")
    return asyncio and asyncio._get_running_loop()


def of_the_running_loop() -> Iterator[Root]:
    """The loop leads to the tasks that sleep, and its present task to those that wait for it."""
    if (loop := running_loop()) is not None:
        yield Root(Edge(Via.GLOBAL, "get_running_loop()", "asyncio"), loop, LIBRARY)
        if (task := sys.modules["asyncio"].current_task()) is not None:
            yield Root(Edge(Via.GLOBAL, "current_task()", "asyncio"), task, LIBRARY)


def _work_of(thread: threading.Thread) -> object:
    own = attributes(thread)
    return function_in(own.get("_target")) or function_in(own.get("function")) or type(thread)


def target_of(thread: threading.Thread) -> str:
    work = _work_of(thread)
    if is_a(work, types.FunctionType):
        is_pools = work.__module__ == "concurrent.futures.thread"
        return "a ThreadPoolExecutor's work" if is_pools else work.__qualname__.rpartition("<locals>.")[2]
    return f"{name_of(type(thread))}.run"
