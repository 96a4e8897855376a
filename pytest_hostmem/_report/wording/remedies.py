"""The cures for memory that stays. Those of known holders are in `_leaks/known.py`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..._leaks.caches import FFT_PLANS
from ..._leaks.known import KNOWN, known_of, registry_of
from ..._model.edges import Via, names_of
from ..._model.holder import Blame, Cycle, Holder
from ..._model.kinds import Cause
from ..._model.place import NativeFunction, Place
from ..._model.pools import Pool, pool_of
from ..._model.records import ends_with_its_users
from .words import all_of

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
    r"(jax|xla).*(llvm|mlir|compil|WeakrefLRUCache)": (
        "A compiler keeps each version of the code. Compile it once, outside the test. If JAX must see each shape, "
        "call jax.clear_caches() in teardown."
    ),
    r"llvm|mlir": "A compiler keeps something of each compilation. Compile it once, outside the test.",
    r"cudnn": (
        "torch caches a cuDNN plan for each shape. For convolutions, set TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT to a "
        "small number. For attention (SDP) the cache has no bound: call torch.backends.cuda.enable_cudnn_sdp(False)."
    ),
    r"cufft": (
        "A cuFFT plan is cached for each shape. Bound the cache: torch.backends.cuda.cufft_plan_cache.max_size, "
        "or CuPy's fft.config.get_plan_cache().set_size()."
    ),
    r"libnccl": (
        "Each NCCL communicator has buffers of its own until it is destroyed. Call destroy_process_group(group) in "
        "teardown for each group that the test made, or share one group."
    ),
    FFT_PLANS: (
        "The FFT keeps the plans of the lengths that it used last. That cache is bounded and has no setting: "
        "use fewer lengths, as scipy.fft.next_fast_len gives them, or allow for it."
    ),
    r"\bH5[DZ]_|\bh5z\.|libhdf5\S* None": (
        "HDF5 keeps a cache of chunks for each open dataset. Close its file before the test ends, or lower rdcc_nbytes."
    ),
    r"H5FD_+core": (
        "HDF5 keeps a file of the core driver in memory while it is open, which it is while any of its h5py objects "
        "lives. Close each file before the test ends."
    ),
    r"tensorstore": (
        "A TensorStore Context keeps chunks up to its cache_pool's total_bytes_limit. "
        "Lower that, or make a Context for each case."
    ),
    r"fftw": "An FFTW plan stays until it is destroyed: call fftw_destroy_plan, or reuse one plan for each shape.",
}

# For cycles that the user did not make, and so cannot simply break. By a pattern of the types' names.
_BY_TYPE_ON_A_CYCLE = {
    r"Backward\b": (
        "An autograd Function's ctx leads back to its own output. Keep outputs with ctx.save_for_backward(), and let "
        "no function that ctx or checkpoint() keeps refer to them; or call gc.collect() in teardown."
    ),
    r"\bframe of .*\b(traceback|ExceptionInfo)\b|\btraceback\b.*\bframe of ": (
        "A kept exception, as after `with pytest.raises(...) as excinfo`, ties up every local of its frames: "
        "`del` it when you are done with it, keep only its text, or call gc.collect() in teardown."
    ),
    r"\b(Magic|Async)?Mock\b": (
        "A mock is a cycle, and records the arguments of every call. Call its reset_mock(), "
        "patch with a plain function (new=...), or call gc.collect() in teardown."
    ),
    r"\b(Figure|Axes\w*|[XY]Axis)\b": (
        "A figure is a cycle, even when closed: call gc.collect() in teardown, or reuse one."
    ),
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

_COLLECTOR_IS_OFF = "Python's collector is off (gc.disable(), or a threshold of 0). Turn it on if you can. "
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
_LOST_ARRAY = (
    "A Py_DECREF is missing, most likely in an extension or in compiled code that was given this value. "
    "Leave out those calls one by one. If it leaks without them, this is a fault in {library}."
)
_LOST_VALUE = (
    "This is a fault in {library}, or in an extension that was given the value: a Py_DECREF is missing."
)
_LOST_BY_A_CALLEE = (
    "C code has not let go of these Python objects. Unless it is meant to keep them, this is a fault in {library}, "
    "the only extension that the calling code imports beside NumPy and torch, or in one that it calls: "
    "a Py_DECREF is missing."
)
_MAKE_VALUES = ("_multiarray_umath", "libtorch", "numpy ", "torch ")  # a library, or a release
_REPORT_IT = " Try its latest release, or report it with this finding."

_IN_A_LOOP = {
    r"in teardown|(before|when) the test ends": "at the end of each turn",
    r"\b([Ee]ach|every|one) (case|test)\b": r"\1 turn",
    r"(outlives?|outside) (the|its) tests?\b": r"\1 the loop's turns",
}

BY_CAUSE = {
    Cause.LIVE: "Stop adding to the holder, clear it in teardown, or give it a bound.",
    Cause.NATIVE: (
        "Free the handle that this call makes, or bound the library's cache. "
        "If it has neither, the leak is the library's own."
    ),
    Cause.UNKNOWN: "A Python object or native code may hold it: start from what allocated it.",
    Cause.CYCLE: (
        "Break the cycle if it is your own (a weakref, or `del` the back reference), or call gc.collect() in teardown."
    ),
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


FOR_COPIES = (
    "That is no leak: each process copies a page only once, when it writes to it or counts a reference. "
    "For less, fork fewer workers, or keep their data in arrays and not in many objects."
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
    return (
        "Stop each process before its test ends: terminate() and join() it, or close its pool. "
        "If a shared pool starts its workers on demand, start them all in a wider fixture."
    )


def in_a_child(cure: str, holder: Holder | None) -> str:
    """The cure for what a child process keeps. Only the user's objects are searched there."""
    if holder is None or holder.mechanism == "in_a_child":
        return KNOWN["in_a_child"].cure if cure == BY_CAUSE[Cause.UNKNOWN] else cure
    return (
        f"{cure} That must happen in the child: it has its own copy, which the test's process cannot reach."
    )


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
    """The cure for a holder.

    `native` allocated the bytes: an extension's object that stays the same may have a known pool behind it.
    `beside` are the other containers that grow in the same object.
    """
    if holder is None:
        return BY_CAUSE[Cause.LIVE]
    mechanism = holder.mechanism
    known = known_of(holder)
    if mechanism in (None, "library_object") and (pool := for_native(native)):
        return pool
    container, line = holder.group, (holder.stored_at and holder.stored_at.code) or ""
    text = known.cure
    if mechanism in ("callback", "bound_callback"):
        text = _for_callback(holder, line)
    elif mechanism == "library_object" and holder.reset:
        text = _OWN_RESET
    elif known.clears and holder.owner != "user":
        text = _NOT_THE_USERS.get(holder.owner, _NOT_THE_USERS["library"])
        adding = (
            rf"\.{re.escape(name)}(\.(append|insert|add)\(|\[.*\] =)" for name in names_of(holder.edges[-1:])
        )
        if any(re.search(pattern, line) for pattern in adding):
            text = _OWN_ENTRY
        elif holder.owner == "library" and [each.via for each in holder.beyond[:2]] == [
            Via.KEY,
            Via.ATTRIBUTE,
        ]:
            text = _LIBRARYS_KEYS
    cure = text.format(container=container, empty=_emptying(holder, beside))
    by_cure: dict[str, list[str]] = {}
    for other in holder.also:
        own = "" if other.mechanism is None and other.owner == "user" else for_holder(other.as_holder())
        by_cure.setdefault(own, []).append(other.group)
    for own, groups in by_cure.items():
        holds = "holds" if len(groups) == 1 else "hold"
        cure += f" {all_of(groups)} also {holds} some of it, and must let go too." + f" {own}" * (
            own not in cure
        )
    return cure


def _emptying(holder: Holder, beside: Sequence[Holder]) -> str:
    if holder.reset:
        return f"call {holder.inside}.{holder.reset}()"
    return " and ".join(["clear it", *(each.group for each in beside if each.owner == "user")])


def for_class_setup(name: str) -> str | None:
    teardown = {"setUpClass": "tearDownClass", "setup_class": "teardown_class"}.get(name)
    return (
        teardown
        and f"A class outlives its tests, and so does all that was put on it: `del` that in {teardown}."
    )


def _for_callback(holder: Holder, line: str) -> str:
    if special := next((text for call, text in _BY_REGISTERING_CALL.items() if call in line), None):
        return special
    registry = registry_of(holder)
    return known_of(holder).cure + (f" {registry.cure}" if registry else "")


def for_cycle(cycle: Cycle) -> str:
    known = (cure for kind, cure in _BY_TYPE_ON_A_CYCLE.items() if re.search(kind, ",".join(cycle.types)))
    general = _LIBRARYS_CYCLE.format(library=cycle.library) if cycle.library else BY_CAUSE[Cause.CYCLE]
    return _COLLECTOR_IS_OFF * cycle.is_collector_off + next(known, general)


def for_cause(cause: Cause, native: NativeFunction | None, blame: Blame | None = None) -> str:
    if known := for_native(native):
        return known
    if pool := pool_of(native):
        return (
            _IN_A_POOL.format(pool=pool.name)
            if pool.is_counted
            else f"It may be no leak: {pool.name} keeps freed pages. {for_pool(pool)}"
        )
    if cause is Cause.NATIVE and blame and blame.release and not blame.entry:
        return _LOST_BY_A_CALLEE.format(library=blame.release) + _REPORT_IT
    if cause is not Cause.NATIVE or not (blame and blame.entry and (blame.is_lost or blame.kept_by)):
        return BY_CAUSE[cause]
    library = blame.release or blame.entry.library
    if library.startswith(_MAKE_VALUES) and not blame.kept_by:
        return _LOST_ARRAY.format(library=library)
    return (_IN_GLOBALS if blame.kept_by else _LOST).format(library=library) + _REPORT_IT * bool(
        blame.release
    )


def for_lost_reference(blame: Blame | None) -> str | None:
    """The cure if an extension has made the object, or only one can have been given it."""
    if blame and blame.release and not blame.entry:
        return _LOST_BY_A_CALLEE.format(library=blame.release) + _REPORT_IT
    if not (blame and blame.entry) or (library := blame.release or blame.entry.library).startswith(
        _MAKE_VALUES
    ):
        return None
    return _LOST_VALUE.format(library=library) + _REPORT_IT * bool(blame.release)


def in_a_loop(remedy: str) -> str:
    """The same cure for turns in place of tests: a teardown comes too late for them."""
    for of_tests, of_turns in _IN_A_LOOP.items():
        remedy = re.sub(of_tests, of_turns, remedy)
    return remedy


def for_pool(pool: Pool) -> str:
    return f"{pool.setting} to have its free pages returned."


def for_native(native: NativeFunction | None) -> str | None:
    name = native.search_text if native else ""
    return next(
        (cure for pattern, cure in _BY_NATIVE_FUNCTION.items() if re.search(pattern, name, re.I)), None
    )
