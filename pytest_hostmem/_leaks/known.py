"""The table of known holders and their cures. A cure must never tell the user to clear what is not theirs.

A row with `container`, `inside` or `around` needs nothing else. The others are recognised in `holders/mechanisms.py`.
"""

from __future__ import annotations

from typing import NamedTuple

from .._model.holder import Holder

ATEXIT = "the functions that atexit will call"


class Known(NamedTuple):
    cure: str  # `{container}` is the one that grows, and `{empty}` how to empty it
    clears: bool = False  # the cure changes the container, which must then be the user's own
    container: str | None = None  # a pattern of the path to the container
    label: str | None = None  # shown in place of a path that matches it, or `inside` if there is no pattern
    inside: str | None = None  # a library's class on the path, with its top-level package only
    around: tuple[str, ...] = ()  # classes that are the user's container, or have it as their own attribute
    calls: str | None = None  # a pattern of the calls that store into it
    # Other statements that store, the likeliest first: a verb of `stores/actions.py`, and a pattern of the name.
    stored_by: tuple[tuple[str, str], ...] = ()  # `{name}` is the container's
    avoided_by: tuple[str, ...] = ()  # a statement that uses one of these has stored no such value
    native_side: str | None = None  # a pattern of "library function", for the part that Python does not see
    has_container: bool = True  # if not, each storing line is a leak of its own
    holds_more_than_it_shows: bool = False  # so it is a fault in a loop, however soon it goes
    # It is the user's own, but it is not a deliberate collection of a loop's results.
    keeps_unasked: bool = False
    is_a_result: bool = False  # a library has it, but only as the user's own collection of a loop's results


class Registry(NamedTuple):
    """Where a callback was registered."""

    cure: str
    container: str | None = None
    calls: str | None = None


_ON_USE = (("calls", "{name}"), ("reads", "{name}"))  # a cached function may be a property

# By `Holder.mechanism`. Of the patterns, the first that matches wins.
KNOWN: dict[str | None, Known] = {
    None: Known("Stop adding to {container}, {empty} in teardown, or give it a bound.", clears=True),
    "filled_in": Known(
        "{container} keeps its length, but each case leaves more in one of its entries. Work on a copy of the "
        "entry, or take out in teardown what the test put there."
    ),
    "filling": Known(
        "No leak: it stops growing once it is all written. To take that memory up front, fill it where it is made."
    ),
    "mixed": Known(
        "Stop adding to {container}, or delete in teardown the keys that the test added. It has entries of another "
        "kind too, so clear it only if no test needs those.",
        clears=True,
    ),
    "abc_cache": Known(
        "isinstance() and issubclass() with an ABC have each of its subclasses remember the class in question. "
        "Test `Base in cls.__mro__` instead."
    ),
    "thread": Known(
        "Each case leaves a thread running. Stop the thread and join() it, or shut its pool down, before the test "
        "ends.",
        calls=r"start|submit",
    ),
    "idle_thread": Known(
        "A thread that waits for work keeps its last job in its locals. `del` them before it waits, or do each "
        "job in a function of its own.",
        stored_by=(("assigns", "{name}"),),
    ),
    "pointer_types": Known(
        "ctypes.POINTER() keeps every type that it was given, and an array has a type for each length. Cast to a "
        "pointer to the element, or use string_at() or from_address().",
        container=r"\._pointer_type_cache$",
        calls=r"POINTER|pointer",
    ),
    "figure": Known(
        "pyplot keeps every figure until it is closed: call plt.close(fig) in teardown. The next gc.collect() "
        "then frees it.",
        container=r"Gcf\.figs$",
        label="pyplot's open figures",
        calls=r"figure|subplots|subplot_mosaic",
    ),
    "bound_callback": Known(
        "A registered method keeps its whole object alive. Unregister it when the object is done with, or "
        "register a function that does not refer to the object."
    ),
    "callback": Known("A registered callback keeps all that it refers to. Unregister it in teardown."),
    "librarys_finalizer": Known(
        "A library has registered this finalizer, which keeps all that it refers to until its own object goes. "
        "Close that object in teardown, or drop it. If only closing helps, the finalizer refers to its own object, "
        "which is a fault in the library."
    ),
    "method_cache": Known(
        "A cache on a method keeps every `self` that it was called on. Use functools.cached_property, or make the "
        "cache in __init__, so that it goes with its object.",
        clears=True,
        stored_by=_ON_USE,
        keeps_unasked=True,
    ),
    "cache": Known(
        "Give the cache a small maxsize, or call its cache_clear() in teardown.",
        clears=True,
        stored_by=_ON_USE,
        keeps_unasked=True,
    ),
    "small_cache": Known(
        "This cache stops growing at its maxsize. Lower that, fill it in a wide fixture, or allow for it.",
        clears=True,
        stored_by=_ON_USE,
    ),
    "view": Known(
        "Keep a copy of the slice (`.copy()`, `.clone()`, Arrow's `.take()`), not a view of the whole.",
        avoided_by=("clone", "copy", "item", "take", "tobytes", "tolist"),
        holds_more_than_it_shows=True,
    ),
    "graph": Known(
        "Keep `.detach()` or `.item()` of the result, not the tensor with its graph; or compute under "
        "torch.no_grad().",
        avoided_by=("detach", "float", "item"),
        holds_more_than_it_shows=True,
    ),
    "mock": Known(
        "A mock records the arguments of every call. Call its reset_mock() in teardown, or patch with a plain "
        "function (new=...).",
        stored_by=(("calls", r"{name}(\.(?!reset_mock|assert_)\w+)*"),),
        keeps_unasked=True,
    ),
    "patch": Known(
        "Use the patch in a `with` block, or call its stop() in teardown.",
        container=r"\._active_patches$",
        label="the patches that were started and never stopped",
        calls=r"start",
    ),
    "hook": Known(
        "Keep the handle that registering the hook returns, and call its remove() in teardown.",
        container=r"\._(global_)?\w*ward\w*_hooks$",
        calls=r"register_\w*hook",
    ),
    "module_parts": Known(
        "Each case leaves more among the layers, parameters or buffers of {container}. Take out in teardown what "
        "the test added, or build the module for each case."
    ),
    "traceback": Known(
        "An exception keeps its traceback, and so every local of its frames. Keep str(error); or "
        "error.with_traceback(None), if it has no __cause__ or __context__.",
        avoided_by=("repr", "str", "with_traceback"),
        holds_more_than_it_shows=True,
    ),
    "lost_exception": Known(
        "An extension keeps this exception where Python's collector cannot see it, and with it every local of its "
        "frames. If one of those is an error that wraps it, `del` that in a `finally`. Else try the extension's "
        "latest release.",
        holds_more_than_it_shows=True,
    ),
    "lasting_exception": Known(
        "This exception outlives its test, and keeps every local of the frames that each `raise` passed through. "
        "Raise a new exception each time, and do not keep it.",
        stored_by=(("raises", "{name}"), ("raises", r"\w+")),
        keeps_unasked=True,
    ),
    "import_error": Known(
        "The module keeps that exception, and with it every local of the functions that first imported it. Import "
        "it at the top of the test file, or in conftest.py."
    ),
    "default": Known(
        "A default value is made once, and shared by every call. Default to None, and make the value in the "
        "function.",
        keeps_unasked=True,
    ),
    "defaultdict": Known(
        "A defaultdict adds every key that is looked up. Read it with get(), or clear it in teardown.",
        clears=True,
        stored_by=(("adds", "{name}"), ("indexes", "{name}")),
    ),
    "weak_keys": Known(
        "An entry stays while anything refers to its key, also its own value. Have the value refer to the key "
        "weakly (weakref.proxy), or delete the entry in teardown.",
        keeps_unasked=True,
    ),
    "array_cycle": Known(
        "The collector cannot see into a NumPy array of objects, so a cycle through one is never freed. Make the "
        "reference back a weak one, or use a list and call gc.collect() in teardown.",
        stored_by=(("adds", "{name}"), ("adds", "i?loc|i?at")),
    ),
    "grad_cycle": Known(
        "backward(create_graph=True) ties a tensor and its .grad in a cycle that is never collected. Use "
        "torch.autograd.grad(), or set .grad to None when the test ends.",
        calls=r"backward",
        has_container=False,
        holds_more_than_it_shows=True,
    ),
    "graph_cycle": Known(
        "torch's C++ keeps it, out of the collector's sight. Look for a graph that holds its own output: detach() "
        "what a pack hook returns, a view of the output that is saved, or a result that is written in place into "
        "one of its inputs.",
        calls=r"saved_tensors_hooks|register_\w*hook|save_for_backward",
        has_container=False,
        holds_more_than_it_shows=True,
    ),
    "autocast": Known(
        "autocast keeps each weight that it has cast, and the cast, until its outermost block ends. Enter it in "
        "each test, or pass cache_enabled=False.",
        calls=r"autocast",
        native_side=r"_to_copy",
        keeps_unasked=True,
    ),
    "linked": Known(
        "The newest value keeps all the earlier ones. Do not have it refer to the one before, or put the original "
        "back in teardown."
    ),
    "context": Known(
        "The context keeps the value of every ContextVar that was ever set: reset() it with set()'s token.",
        calls=r"set",
    ),
    "module": Known(
        "Each case loads a module under a new name, and sys.modules keeps them all. Load it once, or delete its "
        "entry in teardown; the next gc.collect() then frees it.",
        stored_by=(("adds", "modules"),),
    ),
    "timer": Known(
        "The loop keeps a timer's callback and arguments until it fires: cancel() its handle in teardown.",
        inside="asyncio.TimerHandle",
        calls=r"call_later|call_at",
    ),
    "tee": Known(
        "itertools.tee keeps every item until all of its iterators have passed it. Drop the one that lags behind, "
        "or make them for each case.",
        inside="itertools._tee",
        calls=r"tee",
        keeps_unasked=True,
    ),
    "repeating": Known(
        "itertools.cycle saves every item to repeat it. Loop over the source again: `while True: yield from "
        "source`.",
        inside="itertools.cycle",
        calls=r"cycle",
        keeps_unasked=True,
    ),
    "unread_queue": Known(
        "All that is put() into a queue waits there until it is read. get() it, or make a queue for each case.",
        inside="multiprocessing.Queue",
        around=("queue.Queue", "_queue.SimpleQueue", "asyncio.Queue"),
        calls=r"put(_nowait)?",
    ),
    "chain_map": Known(
        "A ChainMap keeps each map that was added. Take it out in teardown: after new_child(), go back to `parents`.",
        around=("collections.ChainMap",),
        calls=r"new_child|maps\.(append|insert)",
    ),
    "pickler": Known(
        "A Pickler remembers all that it has dumped. Call its clear_memo(), or make one for each dump.",
        inside="_pickle.Pickler",
        calls=r"dump",
        keeps_unasked=True,
    ),
    "iterparse": Known(
        "iterparse builds the whole tree. Call each element's clear() when you are done with it.",
        inside="xml.IterParseIterator",
        calls=r"iterparse",
        keeps_unasked=True,
    ),
    "exit_stack": Known(
        "An ExitStack keeps all that was entered until it closes. Use one that closes with the test.",
        inside="contextlib._BaseExitStack",
        calls=r"enter_(async_)?context|(push_async_)?callback|push(_async_exit)?",
    ),
    "idle_loop": Known(
        "Callbacks and their results wait for an event loop that is not running. Await each future in that loop.",
        inside="asyncio.Handle",
        calls=r"run_in_executor|call_soon(_threadsafe)?|wrap_future|run_coroutine_threadsafe",
    ),
    "fft_plans": Known(
        "CuPy keeps the plans of its last 16 shapes, each with a work area. Call set_size(), set_memsize() or "
        "clear() on cupy.fft.config.get_plan_cache().",
        label="CuPy's cache of FFT plans",
        inside="cupy._LinkedList",
        calls=r"i?[rh]?fft[2n]?",
    ),
    "local_class": Known(
        "Each case defines a new class, and a library keeps them all. Define it once, outside the function."
    ),
    "log_record": Known(
        "A log record keeps its arguments and its exception, and a handler keeps the records. Log text instead, "
        "or flush() or remove the handler in teardown.",
        inside="logging.LogRecord",
        calls=r"debug|info|warning|error|exception|critical|log",
    ),
    "loggers": Known(
        "logging keeps a logger for each name for ever. Use one name, and put what varies in the message.",
        calls=r"getLogger|getChild",
    ),
    "artist": Known(
        "Each plotting call adds an artist to a figure that outlives the test. Update one artist with set_data(), "
        "or remove() each in teardown.",
        container=r"Gcf\.figs",
        label="a figure that pyplot keeps open",
        inside="matplotlib.Artist",
    ),
    "raises": Known(
        "A pytest.raises object keeps the exception and every local of its frames. Parametrize with the "
        "exception's type, and build pytest.raises inside the test.",
        stored_by=(("defines", "{name}"), ("enters", r"\w+")),
    ),
    "instance": Known(
        "pytest keeps every test's `self`: `del` the attribute in teardown_method, or use a fixture."
    ),
    "properties": Known(
        "pytest keeps all that record_property() is given for the whole run. Record a number or a short text.",
        container=r"^record_property",
        label="the properties that the tests have recorded",
        calls=r"record_property",
    ),
    "pytest_node": Known(
        "pytest keeps its nodes, parameters and config for the whole run: take it off again in teardown."
    ),
    "finalizer": Known(
        "A finalizer keeps all that it refers to until its scope ends. Add it to the test's own request.",
        calls=r"addfinalizer",
    ),
    "cleanups": Known(
        "unittest keeps a class's or a module's cleanups until that ends. Use addCleanup() in the test.",
        container=r"\._(class|module)_cleanups$",
        calls=r"add(Class|Module)Cleanup|enter(Class|Module)Context",
    ),
    "generator": Known(
        "A suspended generator keeps its locals. Run it to its end, or close() and drop it in teardown."
    ),
    "task": Known(
        "A pending task keeps its coroutine's locals. cancel() and await it before the test ends. If the tasks "
        "are all at work, let fewer run at once, as with an asyncio.Semaphore.",
        calls=r"create_task|ensure_future",
        stored_by=(("calls", "{name}"),),
    ),
    "awaited": Known(
        "A finished task keeps its result until all are gathered. Have each task reduce its result before it returns.",
        is_a_result=True,
    ),
    "lost_reference": Known(
        "No Python object refers to it: C code keeps a reference, or never dropped one. Stop it if it is a timer "
        "or a watcher. Else look for a missing Py_DECREF in the extension that made or received it.",
        has_container=False,
    ),
    "in_a_child": Known(
        "Run that line in the test's own process, where the search tells who keeps it. Until that is mended, "
        "replace the workers now and then, as max_tasks_per_child does."
    ),
    "columns": Known(
        "Each case adds columns or rows to this DataFrame. Work on a copy(), or drop them in teardown.",
        is_a_result=True,
    ),
    "kv_cache": Known(
        "A KV cache keeps the keys and values of every token. Begin each sequence with a new one, or crop() it in "
        "teardown.",
        is_a_result=True,
    ),
    "library_object": Known(
        "That object outlives the tests. Make a new one for each case, and close the old one if it can be closed. "
        "If it is not meant to grow, try the library's latest release.",
        keeps_unasked=True,
    ),
    "message": Known(
        "A protobuf message frees nothing until it is dropped, not even on Clear(). Make a new one for each use.",
        keeps_unasked=True,
    ),
    "compiled": Known(
        "The code is compiled again for each case, and every version stays. Compile it once, outside the test, "
        "and pass what varies as an argument. If JAX must see each shape, call jax.clear_caches() in teardown.",
        native_side=r"torch::jit|c10::|llvm|xla|mlir",
    ),
}

# By `Holder.registry`.
REGISTRIES = {
    "atexit": Registry("Call atexit.unregister() with the same function.", ATEXIT, r"atexit\.register"),
    "signal": Registry(
        "Put back the handler that signal.signal() returned.", r"^the signal handler", r"signal"
    ),
    "gc.callbacks": Registry(
        "Call gc.callbacks.remove() with the same function.", r"^gc\.callbacks", r"callbacks\.(append|insert)"
    ),
    "weakref.finalize": Registry(
        "Call the finalizer's detach(), or give it arguments that do not refer to its object.",
        r"\bfinalize\._registry$",
        r"finalize",
    ),
    "logging": Registry("Call the logger's removeHandler(), and close() the handler.", calls=r"addHandler"),
    "addFilter": Registry("Call the logger's removeFilter().", calls=r"addFilter"),
    "add_done_callback": Registry(
        "Call the future's remove_done_callback() with the same function.", calls=r"add_done_callback"
    ),
    "C code": Registry(
        "If nothing registers it, look for a missing Py_DECREF in the extension that received it."
    ),
}


def known_of(holder: Holder) -> Known:
    """The holder's row. A run saved by a later release can have unknown mechanisms, which get the general one."""
    return KNOWN.get(holder.mechanism, KNOWN[None])


def registry_of(holder: Holder) -> Registry | None:
    return REGISTRIES.get(holder.registry or "")
