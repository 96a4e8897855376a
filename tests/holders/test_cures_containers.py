"""The user's own containers and objects."""

import pytest
from cures import Cures

SOURCE = """
    import abc, collections

    class App:
        def __init__(self):
            self.history = []
        def record(self, value):
            self.history.append(value)  # container

    APPS = {}

    def test_container(n):
        if "main" not in APPS:
            APPS["main"] = App()
        APPS["main"].record(block())
        if CURED: APPS["main"].history.clear()

    HEADS = []

    def test_view(n):
        head = block()[:4]
        HEADS.append(head.copy() if CURED else head)  # view

    @functools.cache
    def golden(n): return block()

    def test_cache(n):
        golden(n)  # cache
        if CURED: golden.cache_clear()

    def test_method_cache(n):
        model = Model()
        model.own_norm if CURED else model.norm()  # method_cache

    def note(event, events=None if CURED else []):
        if events is None: events = []
        events.append(event)  # default

    def test_default(n): note(block())

    PLANS = weakref.WeakKeyDictionary()

    def test_weak_keys(n):
        model = Model()
        PLANS[model] = [weakref.proxy(model) if CURED else model]  # weak_keys

    def test_array_cycle(n):
        model = Model()
        model.sites = np.empty(1, object)
        model.sites[0] = weakref.ref(model) if CURED else model  # array_cycle

    class TestSelf:
        def setup_method(self):
            self.data = block()  # instance
        def teardown_method(self):
            if CURED: del self.data
        def test_instance(self, n): pass

    def test_node(n, request):
        request.node.result = block()  # node
        if CURED: del request.node.result

    def test_lost_object(n):
        model = Model()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(model))
        if CURED: ctypes.pythonapi.Py_DecRef(ctypes.py_object(model))

    def test_lost_method(n):
        ctypes.pythonapi.Py_IncRef(method := ctypes.py_object(Model().close))  # lost_method
        if CURED: ctypes.pythonapi.Py_DecRef(method)

    class Timer:
        def __init__(self, callback):
            self.callback = callback
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        def stop(self):
            self.callback = None
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))

    class Poller(Model):
        def poll(self):
            self.timer = Timer(self.poll)  # lost_on_a_cycle

    def test_lost_on_a_cycle(n):
        poller = Poller()
        poller.poll()
        if CURED: poller.timer.stop()

    class Key(Model):
        @property
        @functools.cache
        def slot(self): return 1

    def test_property_cache(n):
        key = Key()
        assert key.own_norm if CURED else key.slot  # property_cache

    SEEN = {}

    def test_text_keys(n):
        SEEN[str(n) * 2 * MiB] = True  # text_keys
        if CURED: SEEN.clear()

    LOCAL = threading.local()
    LOCAL.crumbs = []

    def test_thread_local(n):
        LOCAL.crumbs.append(block())  # thread_local
        if CURED: LOCAL.crumbs.clear()

    LATEST = []

    def test_linked(n):
        model = Model()
        model.history = [] if CURED else LATEST[:]  # linked
        LATEST[:] = [model]

    class Recent:
        models = []

    def test_short_history(n):
        model = Model()
        model.before = [] if CURED else list(Recent.models)  # short_history
        Recent.models = [*Recent.models, model][-1 if CURED else -2:]

    def forward(): pass

    def test_wrapped(n):
        global forward
        original, table = forward, block()
        forward = lambda: (original(), table)  # wrapped
        if CURED: globals().update(forward=original)

    class Bus:
        def __init__(self):
            self.subscribers = []
            self.subscribers.append(queue.Queue())
        def publish(self, message):
            for inbox in self.subscribers:
                inbox.put(message)  # alias

    BUS = Bus()

    def test_alias(n):
        BUS.publish(block())
        if CURED: BUS.subscribers[0].get()

    INBOX, SCOPE = queue.SimpleQueue(), collections.ChainMap()

    def test_simple_queue(n):
        INBOX.put(block())  # simple_queue
        if CURED: INBOX.get()

    def test_chain_map(n):
        global SCOPE
        SCOPE = SCOPE.new_child({"x": block()})  # chain_map
        if CURED: SCOPE = SCOPE.parents

    TABLE = np.empty(5, object)

    def test_in_an_array(n):
        TABLE[n] = Model()  # in_an_array
        if CURED: TABLE.fill(None)

    OUTPUT, ROWS = None, []

    def test_beside_a_replaced_value(n):
        global OUTPUT
        OUTPUT = np.ones(20 * MiB, np.uint8)
        ROWS.append(block())  # beside_a_replaced_value
        if CURED: ROWS.clear()

    class Trace:
        def __init__(self):
            self.latest, self.steps = None, []
        def note(self, value):
            self.latest = value
            self.steps.append({"value": value})  # behind_the_latest

    TRACE = Trace()

    def test_behind_the_latest(n):
        TRACE.note(block())
        if CURED: TRACE.steps.clear()

    COUNTS = collections.defaultdict(int)

    def count(word):
        return COUNTS.get(word, 0) if CURED else COUNTS[word]  # lookup

    def test_lookup(n):
        assert count(str(n) * 2 * MiB) == 0

    RECENT = collections.deque(maxlen=100)

    def test_bounded(n):
        RECENT.append({"output": block()})  # bounded
        if CURED: RECENT.clear()

    def save(episodes, name, episode):
        episodes[name] = episode  # under_another_name

    CALLBACKS = [functools.partial(save, {})]

    def test_under_another_name(n):
        for callback in CALLBACKS:
            callback(n, block())
        if CURED: CALLBACKS[0].args[0].clear()

    OPTIONS = [{"size": n} for n in range(5)]

    def test_filled_in(n):
        options = dict(OPTIONS[n]) if CURED else OPTIONS[n]
        options["model"] = Model()  # filled_in

    NETS = [[Model()] for _ in range(5)]

    def record(layer, output):
        layer.output = output  # set_on_an_entry

    def explain(net, hook):
        hook(net[0], block())

    def test_set_on_an_entry(n):
        explain(NETS[n], record)
        if CURED: del NETS[n][0].output

    class Base(abc.ABC): pass
    KINDS = [type("Kind", (Base,), {}) for _ in range(800)]  # enough for their samples to be steady
    OTHERS = [[type("Other", (), {}) for _ in range(60)] for _ in range(5)]

    def test_abc(n):
        for other in OTHERS[n]:
            Base in other.__mro__ if CURED else issubclass(other, Base)  # abc

    CELLS = np.empty((5, 5000), object)

    def test_cells(n):
        CELLS[n] = [{"text": "x" * 170 + str(each)} for each in range(5000)]  # cells
        if CURED: CELLS.fill(None)

    SETTINGS = {"rate": 0.1}

    def test_settings(n):
        SETTINGS[f"golden_{n}"] = block() if SETTINGS["rate"] else None  # settings
        if CURED: del SETTINGS[f"golden_{n}"]

    def test_property(n, record_property):
        record_property("output", block().size if CURED else block())  # property

    class Results: pass

    def test_numbered(n):
        setattr(Results, f"run_{n}", block())  # numbered
        if CURED: delattr(Results, f"run_{n}")
"""

EXPECTED = {
    "container": ("test_it.APPS['main'].history[4]", "Stop adding to test_it.APPS['main'].history,"),
    "view": ("test_it.HEADS[4]", "Keep a copy"),
    "cache": ("test_it.golden (its lru_cache)", "cache_clear()"),
    "method_cache": ("test_it.Model.norm (its lru_cache)", "cached_property"),
    "property_cache": ("test_it.Key.slot (its lru_cache)", "cached_property"),
    "text_keys": ("test_it.SEEN (a key)", "Stop adding to test_it.SEEN,"),
    "default": ("test_it.note.__defaults__[0][4]", "Default to None"),
    "weak_keys": ("test_it.PLANS.data[", "refer to the key weakly"),
    "array_cycle": ("a cycle through the array Model.sites", "NumPy array of objects"),
    "instance": ("TestSelf instance .data", "teardown_method"),
    "node": ("request.node.result", "take it off again"),
    "lost_object": ("a Model that only C code refers to", "Py_DECREF"),
    "lost_method": ("a callback that the interpreter or an extension keeps", "Py_DECREF"),
    "lost_on_a_cycle": ("a Timer that only C code refers to", "Stop it"),
    "thread_local": ("test_it.LOCAL.crumbs[4]", "Stop adding to test_it.LOCAL.crumbs,"),
    "linked": ("test_it.LATEST[0].weights", "Do not have it refer to the one before"),
    "short_history": ("test_it.Recent.models[1].weights", "Do not have it refer to the one before"),
    "wrapped": ("test_it.forward.__closure__", "put the original back"),
    "alias": ("test_it.BUS.subscribers[0].queue[4]", "get() it"),
    "simple_queue": ("test_it.INBOX", "get() it"),
    "chain_map": ("test_it.SCOPE.maps[0]['x']", "`parents`"),
    "in_an_array": ("test_it.TABLE (an element).weights", "Stop adding to test_it.TABLE,"),
    "beside_a_replaced_value": ("test_it.ROWS[4]", "Stop adding to test_it.ROWS,"),
    "behind_the_latest": ("test_it.TRACE.steps[3]['value']", "Stop adding to test_it.TRACE.steps,"),
    "lookup": ("test_it.COUNTS (a key)", "Read it with get()"),
    "bounded": ("test_it.RECENT[4]['output']", "Stop adding to test_it.RECENT,"),
    "under_another_name": ("test_it.CALLBACKS[0].args[0][4]", "Stop adding to test_it.CALLBACKS[0].args[0],"),
    "filled_in": ("test_it.OPTIONS[4]['model']", "test_it.OPTIONS keeps its length"),
    "set_on_an_entry": ("test_it.NETS[4][0].output", "take out in teardown"),
    "abc": ("the caches of abstract classes", "__mro__", 8.4),
    "cells": ("test_it.CELLS", "Stop adding to test_it.CELLS,"),
    "settings": ("test_it.SETTINGS['golden_4']", "the keys that the test added"),
    "property": ("the properties that the tests have recorded", "Record a number"),
    "numbered": ("test_it.Results.run_4", "Stop adding to test_it.Results.run_*,"),
}


class TestContainers(Cures):
    source = SOURCE
    expected = EXPECTED

    @pytest.mark.parametrize(
        "name, words",
        [
            ("container", "it holds uint8 (2097152,)"),
            ("linked", "each new one holds the one before it, as `history`"),
        ],
    )
    def test_what_is_held_is_described(self, leaks, name, words):
        assert words in leaks.finding(name)["message"]
