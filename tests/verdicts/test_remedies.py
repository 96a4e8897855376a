"""Each mechanism's cure, on made-up records."""

import re

import pytest
from records import judged, leak

from pytest_hostmem._leaks.known import KNOWN
from pytest_hostmem._report.wording.remedies import in_a_loop

CURES = {
    "thread": "join()",
    "figure": "plt.close",
    "bound_callback": "registered method",
    "callback": "Unregister",
    "librarys_finalizer": "Close that object",
    "method_cache": "cached_property",
    "cache": "cache_clear()",
    "view": ".copy()",
    "graph": ".detach()",
    "mock": "reset_mock()",
    "hook": "remove()",
    "cleanups": "addCleanup()",
    "properties": "a number or a short text",
    "mixed": "the keys that the test added",
    "module_parts": "build the module for each case",
    "traceback": "with_traceback(None)",
    "raises": "pytest.raises inside the test",
    "instance": "teardown_method",
    "pytest_node": "take it off again",
    "generator": "close()",
    "task": "cancel()",
    "awaited": "reduce its result",
    "lost_reference": "Py_DECREF",
    "message": "not even on Clear()",
    "compiled": "Compile it once",
    "patch": "stop()",
    "small_cache": "stops growing at its maxsize",
    "lost_exception": "An extension keeps this exception",
    "in_a_child": "in the test's own process",
    "lasting_exception": "Raise a new exception",
    "unread_queue": "get() it",
    "chain_map": "`parents`",
    "import_error": "at the top of the test file",
    "default": "Default to None",
    "defaultdict": "get()",
    "filled_in": "a copy of the entry",
    "abc_cache": "__mro__",
    "weak_keys": "weakref.proxy",
    "array_cycle": "a weak one",
    "grad_cycle": "torch.autograd.grad()",
    "graph_cycle": "pack hook",
    "filling": "fill it where it is made",
    "kv_cache": "a new one",
    "autocast": "cache_enabled=False",
    "linked": "the one before",
    "context": "reset()",
    "module": "sys.modules",
    "timer": "cancel()",
    "finalizer": "own request",
    "tee": "lags behind",
    "repeating": "yield from source",
    "pickler": "make one for each dump",
    "iterparse": "each element",
    "exit_stack": "closes with the test",
    "idle_loop": "Await each future",
    "fft_plans": "get_plan_cache()",
    "local_class": "Define it once",
    "log_record": "Log text",
    "loggers": "one name",
    "idle_thread": "before it waits",
    "pointer_types": "pointer to the element",
    "reserved": "No leak",
    "artist": "set_data()",
    "columns": "Work on a copy()",
    "library_object": "a new one for each case",
    None: "Stop adding to m.CACHE",
}


def remedy(**held):
    return judged(*leak(held=held)).findings[0].remedy


@pytest.mark.parametrize("mechanism", [*KNOWN])
def test_each_mechanism_has_its_cure_and_none_clears_what_is_not_the_users(mechanism):
    assert CURES[mechanism] in remedy(mechanism=mechanism)
    for owner in ("library", "pytest"):
        assert not re.search(r"clear it|cache_clear", remedy(mechanism=mechanism, owner=owner))


@pytest.mark.parametrize("mechanism", [*KNOWN])
def test_a_loops_cure_does_not_wait_for_the_end_of_the_test(mechanism):
    assert not re.search(r"teardown|[Ee]ach (case|test)|test ends", in_a_loop(remedy(mechanism=mechanism)))


def test_a_callbacks_cure_names_its_registry_and_a_later_mechanism_gets_the_plain_one():
    assert remedy(mechanism="bound_callback", registry="atexit").endswith(
        "atexit.unregister() with the same function."
    )
    assert remedy(mechanism="from a later release") == remedy()
