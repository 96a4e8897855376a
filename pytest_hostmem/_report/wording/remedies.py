"""The cures for memory that stays. Add a row for a new one; none may have the user clear what is not theirs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..._leaks.caches import FFT_PLANS
from ..._model.holder import Blame, Holder, OtherHolder
from ..._model.kinds import Cause
from ..._model.place import NativeFunction, Place
from ..._model.pools import Pool, pool_of
from ..._model.records import ends_with_its_users


class Cure(NamedTuple):
    """`{container}` is the one that grows."""

    text: str
    clears: bool = False  # it empties or changes the container, which must then be the user's own


# By `Holder.mechanism`.
_BY_MECHANISM: dict[str | None, Cure] = {
    None: Cure("Stop adding to {container}, {empty} in teardown, or give it a bound.", clears=True),
    "filled_in": Cure(
        "{container} keeps its length, but each case leaves more in one of its entries. "
        "Work on a copy of the entry, or take out in teardown what the test put there."
    ),
    "abc_cache": Cure(
        "isinstance() and issubclass() with an ABC have each of its subclasses remember the class in question. "
        "Test `Base in cls.__mro__` instead."
    ),
    "thread": Cure(
        "Each case leaves a thread running. Stop the thread and join() it, or shut its pool down, before the test ends."
    ),
    "idle_thread": Cure(
        "A thread that waits for work keeps its last job in its locals. `del` them before it waits, "
        "or do each job in a function of its own."
    ),
    "pointer_types": Cure(
        "ctypes.POINTER() keeps every type that it was given, and an array has a type for each length. "
        "Cast to a pointer to the element, or use string_at() or from_address()."
    ),
    "figure": Cure(
        "pyplot keeps every figure until it is closed: call plt.close(fig) in teardown. "
        "The next gc.collect() then frees it."
    ),
    "bound_callback": Cure(
        "A registered method keeps its whole object alive. Unregister it when the object is done with, "
        "or register a function that does not refer to the object."
    ),
    "callback": Cure("A registered callback keeps all that it refers to. Unregister it in teardown."),
    "method_cache": Cure(
        "A cache on a method keeps every `self` that it was called on. "
        "Use functools.cached_property, or make the cache in __init__, so that it goes with its object.",
        clears=True,
    ),
    "cache": Cure("Give the cache a small maxsize, or call its cache_clear() in teardown.", clears=True),
    "view": Cure(
        "Keep a copy of the slice (`.copy()`, `.clone()`, Arrow's `.take()`), not a view of the whole."
    ),
    "graph": Cure(
        "Keep `.detach()` or `.item()` of the result, not the tensor with its graph; or compute under torch.no_grad()."
    ),
    "mock": Cure(
        "A mock records the arguments of every call. Call its reset_mock() in teardown, "
        "or patch with a plain function (new=...)."
    ),
    "patch": Cure("Use the patch in a `with` block, or call its stop() in teardown."),
    "hook": Cure("Keep the handle that registering the hook returns, and call its remove() in teardown."),
    "traceback": Cure(
        "An exception keeps its traceback, and so every local of its frames. "
        "Keep str(error), or error.with_traceback(None)."
    ),
    "lasting_exception": Cure(
        "This exception outlives its test, and keeps every local of the frames that each `raise` passed through. "
        "Raise a new exception each time, and do not keep it."
    ),
    "import_error": Cure(
        "The module keeps that exception, and with it every local of the functions that first imported it. "
        "Import it at the top of the test file, or in conftest.py."
    ),
    "default": Cure(
        "A default value is made once, and shared by every call. Default to None, and make the value in the function."
    ),
    "defaultdict": Cure(
        "A defaultdict adds every key that is looked up. Read it with get(), or clear it in teardown.",
        clears=True,
    ),
    "weak_keys": Cure(
        "An entry stays while anything refers to its key, also its own value. "
        "Have the value refer to the key weakly (weakref.proxy), or delete the entry in teardown."
    ),
    "array_cycle": Cure(
        "The collector cannot see into a NumPy array of objects, so a cycle through one is never freed. "
        "Make the reference back a weak one, or use a list and call gc.collect() in teardown."
    ),
    "grad_cycle": Cure(
        "backward(create_graph=True) ties a tensor and its .grad in a cycle that is never collected. "
        "Use torch.autograd.grad(), or set .grad to None when the test ends."
    ),
    "graph_cycle": Cure(
        "torch's C++ keeps it, out of the collector's sight. Look for a graph that holds its own output: "
        "detach() what a pack hook returns, a view of the output that is saved, or a result that is written in place "
        "into one of its inputs."
    ),
    "autocast": Cure(
        "autocast keeps each weight that it has cast, and the cast, until its outermost block ends. "
        "Enter it in each test, or pass cache_enabled=False."
    ),
    "linked": Cure(
        "The newest value keeps all the earlier ones. Do not have it refer to the one before, "
        "or put the original back in teardown."
    ),
    "context": Cure(
        "The context keeps the value of every ContextVar that was ever set: reset() it with set()'s token."
    ),
    "module": Cure(
        "Each case loads a module under a new name, and sys.modules keeps them all. Load it once, "
        "or delete its entry in teardown; the next gc.collect() then frees it."
    ),
    "timer": Cure(
        "The loop keeps a timer's callback and arguments until it fires: cancel() its handle in teardown."
    ),
    "tee": Cure(
        "itertools.tee keeps every item until all of its iterators have passed it. "
        "Drop the one that lags behind, or make them for each case."
    ),
    "repeating": Cure(
        "itertools.cycle saves every item to repeat it. Loop over the source again: `while True: yield from source`."
    ),
    "unread_queue": Cure(
        "Nothing reads this queue, so all that was put() waits in it. get() it, or make a queue for each case."
    ),
    "pickler": Cure(
        "A Pickler remembers all that it has dumped. Call its clear_memo(), or make one for each dump."
    ),
    "iterparse": Cure(
        "iterparse builds the whole tree. Call each element's clear() when you are done with it."
    ),
    "exit_stack": Cure(
        "An ExitStack keeps all that was entered until it closes. Use one that closes with the test."
    ),
    "idle_loop": Cure(
        "Callbacks and their results wait for an event loop that is not running. Await each future in that loop."
    ),
    "local_class": Cure(
        "Each case defines a new class, and a library keeps them all. Define it once, outside the function."
    ),
    "log_record": Cure(
        "A log record keeps its arguments and its exception, and a handler keeps the records. "
        "Log text instead, or flush() or remove the handler in teardown."
    ),
    "loggers": Cure(
        "logging keeps a logger for each name for ever. Use one name, and put what varies in the message."
    ),
    "artist": Cure(
        "Each plotting call adds an artist to a figure that outlives the test. "
        "Update one artist with set_data(), or remove() each in teardown."
    ),
    "raises": Cure(
        "A pytest.raises object keeps the exception and every local of its frames. "
        "Parametrize with the exception's type, and build pytest.raises inside the test."
    ),
    "instance": Cure(
        "pytest keeps every test's `self`: `del` the attribute in teardown_method, or use a fixture."
    ),
    "pytest_node": Cure(
        "pytest keeps its nodes, parameters and config for the whole run: take it off again in teardown."
    ),
    "finalizer": Cure(
        "A finalizer keeps all that it refers to until its scope ends. Add it to the test's own request."
    ),
    "generator": Cure(
        "A suspended generator keeps its locals. Run it to its end, or close() and drop it in teardown."
    ),
    "task": Cure("A pending task keeps its coroutine's locals. cancel() and await it before the test ends."),
    "lost_reference": Cure(
        "No Python object refers to it: C code keeps a reference, or never dropped one. "
        "Stop it if it is a timer or a watcher. "
        "Else look for a missing Py_DECREF in the extension that made or received it."
    ),
    "library_object": Cure(
        "That object outlives the tests. Make a new one for each case, and close the old one if it can be closed."
    ),
    "message": Cure(
        "A protobuf message frees nothing until it is dropped, not even on Clear(). Make a new one for each use."
    ),
    "compiled": Cure(
        "The code is compiled again for each case, and every version stays. "
        "Compile it once, outside the test, and pass what varies as an argument."
    ),
}

# How to leave a registry, by words of `Holder.note`.
_UNREGISTER = {
    "atexit": "Call atexit.unregister() with the same function.",
    "signal": "Put back the handler that signal.signal() returned.",
    "gc.callbacks": "Call gc.callbacks.remove() with the same function.",
    "logging": "Call the logger's removeHandler(), and close() the handler.",
    "addFilter": "Call the logger's removeFilter().",
    "add_done_callback": "Call the future's remove_done_callback() with the same function.",
    "finalize": "Call the finalizer's detach(), or give it arguments that do not refer to its object.",
    "only C code": "If nothing registers it, look for a missing Py_DECREF in the extension that received it.",
}

# The interpreter does not show these registries, so only the storing line tells which it is.
_FOR_EVER = (
    "This cannot be undone, and the callback keeps all that it refers to. "
    "Register one function, once, that finds the objects through a WeakSet."
)
_BY_REGISTERING_CALL = {
    "register_at_fork(": _FOR_EVER,
    "addaudithook(": _FOR_EVER,
    "codecs.register(": "A search function keeps all that it refers to. Call codecs.unregister() with it in teardown.",
}

FILLING = "No leak: it stops growing once it is all written. To take that memory up front, fill it where it is made."

_FULL_CACHE = (
    "The cache is full, so its values grow. Do not add to them, or call its cache_clear() in teardown."
)

_OWN_RESET = "That object outlives the tests: {empty} in teardown, or make a new one for each case."

_OWN_ENTRY = (
    "That line adds to a library's {container}. Take the entry out again in teardown, or add it only once."
)

_LIBRARYS_KEYS = (
    "A library's {container} keeps each key that it was given, and all that the key refers to. "
    "Pass the same object in every case, or one that refers to less."
)

_NOT_THE_USERS = {
    "library": "{container} is a library's own, and no cure is known for it.",
    "pytest": "{container} is pytest's own, and no cure is known for it.",
}

# By a pattern of "library function", in any case. The first that is found wins.
_BY_NATIVE_FUNCTION = {
    r"onnxruntime": (
        "ONNX Runtime's arena only grows, until its session is dropped. Set enable_cpu_mem_arena = False in the "
        "SessionOptions, or make a session for each case."
    ),
    r"dnnl|mkldnn|ideep": (
        "oneDNN caches a primitive for each shape, 1,024 of them by default. Set ONEDNN_PRIMITIVE_CACHE_CAPACITY, "
        "and for torch also LRU_CACHE_CAPACITY, to a small number."
    ),
    r"torch::profiler|kineto": (
        "torch's profiler keeps every event until it is stopped. Profile one test at a time, in a `with` block."
    ),
    r"torch::jit": "TorchScript keeps part of each trace and script for ever. Make it once, outside the test.",
    r"cudnn": "torch caches a cuDNN plan for each shape: set TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT to a small number.",
    r"cufft": (
        "A cuFFT plan is cached for each shape. Bound the cache: torch.backends.cuda.cufft_plan_cache.max_size, "
        "or CuPy's fft.config.get_plan_cache().set_size()."
    ),
    FFT_PLANS: (
        "The FFT keeps the plans of the lengths that it used last. That cache is bounded and has no setting: "
        "use fewer lengths, as scipy.fft.next_fast_len gives them, or allow for it."
    ),
    r"\bH5[DZ]_|\bh5z\.|libhdf5\S* None": (
        "HDF5 keeps a cache of chunks for each open dataset. Close its file before the test ends, or lower rdcc_nbytes."
    ),
    r"tensorstore": (
        "A TensorStore Context keeps chunks up to its cache_pool's total_bytes_limit. "
        "Lower that, or make a Context for each case."
    ),
    r"fftw": "An FFTW plan stays until it is destroyed: call fftw_destroy_plan, or reuse one plan for each shape.",
}

# For cycles that the user did not make, and so cannot simply break. By a pattern of the types' names.
_BY_TYPE_ON_A_CYCLE = {
    r"Backward\b": "Keep an autograd Function's outputs with ctx.save_for_backward(), not as attributes of ctx.",
    r"\bframe of .*\b(traceback|ExceptionInfo)\b|\btraceback\b.*\bframe of ": (
        "A kept exception, as after `with pytest.raises(...) as excinfo`, ties up every local of its frames: "
        "`del` it when you are done with it, keep only its text, or call gc.collect() in teardown."
    ),
    r"\b(Magic|Async)?Mock\b": (
        "A mock is a cycle, and records the arguments of every call. Call its reset_mock(), "
        "patch with a plain function (new=...), or call gc.collect() in teardown."
    ),
    r"\b(Figure|Axes\w*)\b": "A figure is a cycle, even when closed: call gc.collect() in teardown, or reuse one.",
    r"\bc_\w+_Array_|\bLP_\w": (
        "ctypes.cast() puts its argument on a cycle. Pass ctypes.addressof() of it (of its .contents, for a pointer), "
        "or call gc.collect() in teardown."
    ),
    r"\bConnection\b.*\b_lru_cache_wrapper\b|\b_lru_cache_wrapper\b.*\bConnection\b": (
        "An SQLite connection is a cycle, and its `with` block does not close it. "
        "Call close(), or use contextlib.closing."
    ),
    r"\btype\b": "A class is a cycle: define it once, outside the function, or call gc.collect() in teardown.",
}

_LIBRARYS_CYCLE = "{library} makes this cycle, so you cannot break it: call gc.collect() in teardown."

_IN_A_POOL = "It is in use in {pool}. Drop or close that library's objects when the test ends."
_IN_GLOBALS = (
    "Free the handle that this call makes, or bound or empty the cache. "
    "If there is no call for either, this is a fault in {library}."
)
_LOST = (
    "This is a fault in {library}, unless the call returns a handle for you to free: "
    "a free() or a Py_DECREF is missing."
)
_LOST_VALUE = (
    "This is a fault in {library}, or in an extension that was given the value: a Py_DECREF is missing."
)
_MAKE_VALUES = ("_multiarray_umath", "libtorch")
_REPORT_IT = " Try its latest release, or report it with the line, the functions and the sizes above."

BY_CAUSE = {
    Cause.LIVE: "Stop adding to the holder, clear it in teardown, or give it a bound.",
    Cause.NATIVE: (
        "Free the handle that this call makes, or bound the library's cache. "
        "If it has neither, the leak is the library's own."
    ),
    Cause.UNKNOWN: "A Python object or native code may hold it: start from what allocated it.",
    Cause.CYCLE: "Break the cycle (a weakref, or `del` the back reference), or call gc.collect() in teardown.",
}


def for_tmpfs(file: str | None) -> str:
    if ends_with_its_users(file):
        return (
            "Such a file lives as long as something maps it or keeps it open. "
            "Close it, or drop the shared tensors, before the test ends."
        )
    return (
        "Delete each file when its test ends (for tmp_path, set tmp_path_retention_policy = failed), "
        "or write to a disk (--basetemp, TMPDIR)."
    )


def for_children(started_at: Place | None, *, are_the_same: bool) -> str:
    if are_the_same:
        return (
            "If it goes on, have that process drop what each job leaves in it, or start a new one for each case. "
            "It may be no leak: a child's free heap counts too."
        )
    if started_at and "DataLoader(" in (started_at.code or ""):
        return (
            "A DataLoader's workers live as long as its iterator, and with persistent_workers as long as the loader. "
            "Drop both before the test ends."
        )
    return "Stop each process before its test ends: terminate() and join() it, or close its pool."


def for_growing_value(holder: Holder | None) -> str:
    cure = "Drop the old data, or begin afresh in each test."
    if holder and holder.mechanism == "cache":
        cure = _FULL_CACHE
    elif holder and holder.mechanism == "library_object":
        cure = for_holder(holder)
    return (
        f"If each value is built from the last, as by concatenation, that is a leak. {cure} "
        "If it only follows the size of each case, it is none."
    )


def for_holder(
    holder: Holder | None, native: NativeFunction | None = None, beside: Sequence[Holder] = ()
) -> str:
    """`native` allocated the bytes: an extension object that stays the same may have a known pool behind it.

    `beside` are the other containers that grow in the same object.
    """
    if holder is None:
        return BY_CAUSE[Cause.LIVE]
    mechanism = holder.mechanism
    cure = _BY_MECHANISM.get(mechanism, _BY_MECHANISM[None])
    if mechanism in (None, "library_object") and (pool := _known(native)):
        return pool
    container, line = holder.group, (holder.stored_at and holder.stored_at.code) or ""
    text = cure.text
    if mechanism in ("callback", "bound_callback"):
        text = _for_callback(cure, holder.note or "", line)
    elif mechanism == "library_object" and holder.reset:
        text = _OWN_RESET
    elif cure.clears and holder.owner != "user":
        text = _NOT_THE_USERS.get(holder.owner, _NOT_THE_USERS["library"])
        if re.search(rf"\.{re.escape(container.rpartition('.')[2])}(\.(append|insert|add)\(|\[.*\] =)", line):
            text = _OWN_ENTRY
        elif holder.owner == "library" and holder.path.startswith(f"{container} (a key)."):
            text = _LIBRARYS_KEYS
    return text.format(container=container, empty=_emptying(holder, beside)) + "".join(
        map(_for_other_holder, holder.also)
    )


def _emptying(holder: Holder, beside: Sequence[Holder]) -> str:
    if holder.reset:
        return f"call {holder.inside}.{holder.reset}()".replace("call fixture ", "call ")
    return " and ".join(["clear it", *(each.group for each in beside if each.owner == "user")])


def _for_other_holder(other: OtherHolder) -> str:
    is_plain = other.mechanism is None and other.owner == "user"
    cure = "" if is_plain else f" {for_holder(other.as_holder())}"
    return f" {other.group} has the same values, and must let go too.{cure}"


def for_class_setup(name: str) -> str | None:
    teardown = {"setUpClass": "tearDownClass", "setup_class": "teardown_class"}.get(name)
    return (
        teardown
        and f"A class outlives its tests, and so does all that was put on it: `del` that in {teardown}."
    )


def _for_callback(cure: Cure, note: str, line: str) -> str:
    if special := next((text for call, text in _BY_REGISTERING_CALL.items() if call in line), None):
        return special
    return " ".join([cure.text, *(how for word, how in _UNREGISTER.items() if word in note)])


def for_cycle(types: Sequence[str], library: str | None) -> str:
    """`library` made it."""
    known = (cure for kind, cure in _BY_TYPE_ON_A_CYCLE.items() if re.search(kind, ",".join(types)))
    return next(known, _LIBRARYS_CYCLE.format(library=library) if library else BY_CAUSE[Cause.CYCLE])


def for_cause(cause: Cause, native: NativeFunction | None, blame: Blame | None = None) -> str:
    if known := _known(native):
        return known
    if pool := pool_of(native):
        return (
            _IN_A_POOL.format(pool=pool.name)
            if pool.is_counted
            else f"It may be no leak: {pool.name} keeps freed pages. {for_pool(pool)}"
        )
    if cause is not Cause.NATIVE or not (blame and blame.entry and (blame.is_lost or blame.kept_by)):
        return BY_CAUSE[cause]
    library = blame.release or blame.entry.library
    lost = _LOST_VALUE if blame.entry.library.startswith(_MAKE_VALUES) else _LOST
    text = _IN_GLOBALS if blame.kept_by else lost
    return text.format(library=library) + _REPORT_IT * bool(blame.release)


def for_pool(pool: Pool) -> str:
    return f"{pool.setting} to have its free pages returned."


def _known(native: NativeFunction | None) -> str | None:
    name = f"{native.library} {native.function}" if native else ""
    return next(
        (cure for pattern, cure in _BY_NATIVE_FUNCTION.items() if re.search(pattern, name, re.I)), None
    )
