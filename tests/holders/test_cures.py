"""Each way of holding memory is recognised, its storing line is found, and its remedy ends the growth.

The sweeps share one pytest run. With CURED=1 each does what its remedy says.
"""

import pytest
from harness import MiB, Suite

PLAIN = """
    import asyncio, atexit, ctypes, functools, gc, linecache, logging, queue, signal, sqlite3, threading, weakref
    from unittest import mock
    import library

    CURED = os.environ.get("CURED") == "1"
    pytestmark = pytest.mark.parametrize("n", range(5))

    def block():
        return np.ones(2 * MiB, np.uint8)

    class Model:
        def __init__(self):
            self.weights = block()
        def close(self, *args): pass
        @functools.lru_cache(maxsize=128)
        def norm(self): return 1
        @functools.cached_property
        def own_norm(self): return 1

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

    def produce(ready, stop):
        batch = block()
        ready.set()
        stop.wait()

    def test_thread(n):
        ready, stop = threading.Event(), threading.Event()
        thread = threading.Thread(target=produce, args=(ready, stop), daemon=True)
        thread.start()  # thread
        ready.wait()
        if CURED: stop.set(), thread.join()

    def serve(jobs):
        done = []
        while True:
            jobs.get()
            done.append(block())  # lasting_thread
            if CURED: done.clear()
            jobs.task_done()

    @pytest.fixture(scope="module")
    def jobs():
        jobs = queue.Queue()
        threading.Thread(target=serve, args=(jobs,), daemon=True).start()
        return jobs

    def test_lasting_thread(n, jobs):
        jobs.put(n)
        jobs.join()

    def batches():
        data = block()
        yield 1

    STREAMS = []

    def test_generator(n):
        stream = batches()
        next(stream)
        STREAMS.append(stream)  # generator
        if CURED: stream.close()

    async def poll():
        data = block()
        await asyncio.sleep(3600)

    @pytest.fixture(scope="module")
    def loop():
        return asyncio.new_event_loop()

    def test_task(n, loop):
        task = loop.create_task(poll())  # task
        loop.run_until_complete(asyncio.sleep(0))
        if CURED:
            task.cancel()
            loop.run_until_complete(asyncio.wait([task]))

    ERRORS = []

    def fail():
        data = block()
        raise KeyError

    def test_traceback(n):
        try:
            fail()
        except KeyError as error:
            ERRORS.append(str(error) if CURED else error)  # traceback

    MISSING = KeyError()

    def test_lasting_exception(n):
        def get(record):
            if CURED: raise KeyError()
            raise MISSING  # lasting_exception
        with pytest.raises(KeyError):
            get(block())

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
        model.sites[0] = weakref.ref(model) if CURED else model

    EXPECTED = [pytest.raises(KeyError) for _ in range(5)]  # raises

    def test_raises(n):
        with pytest.raises(KeyError) if CURED else EXPECTED[n]:
            fail()

    @pytest.fixture(scope="module")
    def client():
        return mock.Mock()

    def test_mock(n, client):
        client.send(block())  # mock
        if CURED: client.reset_mock()

    def test_patch(n):
        patch = mock.patch.object(App(), "history", block())
        patch.start()  # patch
        if CURED: patch.stop()

    def test_atexit(n):
        model = Model()
        atexit.register(model.close)  # atexit
        if CURED: atexit.unregister(model.close)

    def test_signal(n):
        model, before = Model(), signal.getsignal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, lambda *args: (model, before))  # signal
        if CURED: getattr(signal, "signal")(signal.SIGUSR1, before)

    def test_gc_callbacks(n):
        model = Model()
        gc.callbacks.append(model.close)  # gc_callbacks
        if CURED: gc.callbacks.remove(model.close)

    def test_finalize(n):
        model = Model()
        finalizer = weakref.finalize(model, model.close)  # finalize
        if CURED: finalizer.detach()

    def test_logging(n):
        handler = logging.NullHandler()
        handler.model = Model()
        logging.getLogger("app").addHandler(handler)  # logging
        if CURED: logging.getLogger("app").removeHandler(handler)

    LISTENERS = []

    def test_listener(n):
        model = Model()
        LISTENERS.append(model.close)  # listener
        if CURED: LISTENERS.remove(model.close)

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

    def test_compiled(n):
        library.generate(0 if CURED else n)

    @pytest.fixture(scope="function" if CURED else "module")
    def session():
        return library.Session()

    def test_library_object(n, session):
        session.run(block())

    @pytest.fixture(scope="function" if CURED else "module")
    def store():
        store = library.Store()
        yield store
        store._connection.close()

    def test_library_extension(n, store):
        store.save(2 * MiB)

    @pytest.fixture(scope="module")
    def database():
        database = sqlite3.connect(":memory:")
        database.execute("create table blobs (data)")
        return database

    def test_sqlite(n, database):
        database.executemany("insert into blobs values (?)", [(bytes(2000),)] * 1000)
        if CURED: database.execute("delete from blobs")
"""

LIBRARY = """
    import linecache, sqlite3

    class Store:
        def __init__(self):
            self._connection = sqlite3.connect(":memory:")
            self._connection.execute("create table blobs (data)")
        def save(self, size):
            self._connection.executemany("insert into blobs values (?)", [(bytes(2000),)] * (size // 2048))

    class Session:
        def __init__(self):
            self._feeds = []
        def run(self, feed):
            self._feeds.append(feed)

    def generate(n):
        name = f"<generated {n}>"
        if name not in linecache.cache:
            source = f"scale = {n}  # " + "x" * (2 << 20)
            exec(compile(source, name, "exec"), {})
            linecache.cache[name] = (len(source), None, [source], name)
"""

TORCH = """
    import torch

    CURED = os.environ.get("CURED") == "1"
    pytestmark = pytest.mark.parametrize("n", range(5))

    def remember(layer, args, output):
        layer.inputs.append(args[0].detach())  # layer

    @pytest.fixture(scope="module")
    def model():
        net = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Identity())
        net[1].inputs = []
        net[1].register_forward_hook(remember)
        return net

    def test_layer(n, model):
        model(torch.ones(512, 1024))
        if CURED: model[1].inputs.clear()

    SHARED = torch.nn.Identity()

    def test_hook(n):
        mask = torch.ones(512, 1024)
        handle = SHARED.register_forward_hook(lambda layer, args, output: output * mask)  # hook
        if CURED: handle.remove()

    LOSSES = []

    def test_graph(n):
        loss = (torch.ones(512, 1024) * torch.ones(1, requires_grad=True)).sum()
        LOSSES.append(loss.detach() if CURED else loss)  # graph

    ROWS = {}

    def test_tensor_view(n):
        row = torch.ones(512, 1024)[0]
        ROWS[n] = row.clone() if CURED else row  # tensor_view
"""

OTHERS = """
    import gc, matplotlib
    matplotlib.use("agg")
    import matplotlib.pyplot as plt
    import pyarrow as pa, pyarrow.compute as pc
    from google.protobuf import wrappers_pb2

    CURED = os.environ.get("CURED") == "1"
    pytestmark = pytest.mark.parametrize("n", range(5))

    def test_figure(n):
        figure = plt.figure()  # figure
        figure.figimage(np.ones((512, 512)))
        if CURED:
            plt.close(figure)
            del figure
            gc.collect()

    PREVIEWS = {}

    def test_arrow(n):
        table = pa.table({"value": pc.multiply(pa.array(np.ones(MiB)), n)})
        if CURED:
            PREVIEWS[n] = table.take([0, 1])
        else:
            PREVIEWS[n] = table.slice(0, 2)  # arrow

    MESSAGES = []

    def test_protobuf(n):
        MESSAGES.append(wrappers_pb2.BytesValue(value=b"x" * (2 * MiB)))  # protobuf
        if CURED: MESSAGES.clear()
"""

# Each sweep's holder, and words of its remedy. A comment with the sweep's name marks the storing line.
EXPECTED = {
    "plain": {
        "container": ("test_it.APPS['main'].history[4]", "Stop adding to test_it.APPS['main'].history,"),
        "view": ("test_it.HEADS[4]", "Keep a copy"),
        "cache": ("test_it.golden (its lru_cache)", "cache_clear()"),
        "method_cache": ("test_it.Model.norm (its lru_cache)", "cached_property"),
        "thread": ("a thread that runs produce", "Stop the thread"),
        "lasting_thread": ("the thread that runs serve, in its local `done` in serve[4]", "Stop adding"),
        "generator": ("test_it.STREAMS[4] (a local of batches)", "close() it"),
        "task": ("a pending task that runs poll", "cancel()"),
        "traceback": ("test_it.ERRORS[4].__traceback__.tb_next.tb_frame (a local of fail)", "str(error)"),
        "raises": ("test_it.EXPECTED[4].excinfo", "inside the test"),
        "lasting_exception": ("test_it.MISSING.__traceback__", "Raise a new exception"),
        "default": ("test_it.note.__defaults__[0][4]", "Default to None"),
        "weak_keys": ("test_it.PLANS.data[", "refer to the key weakly"),
        "array_cycle": ("a cycle through the array Model.sites", "NumPy array of objects"),
        "mock": ("fixture client (its recorded calls)", "reset_mock()"),
        "patch": ("the patches that were started and never stopped", "stop()"),
        "atexit": ("the functions that atexit will call", "atexit.unregister()"),
        "signal": ("the signal handler for SIGUSR1", "signal.signal() returned"),
        "gc_callbacks": ("gc.callbacks[", "gc.callbacks.remove()"),
        "finalize": ("weakref.finalize._registry", "detach()"),
        "logging": ("the handlers of the logger 'app'", "removeHandler()"),
        "listener": ("test_it.LISTENERS[4].__self__.weights", "A registered method"),
        "instance": ("TestSelf instance .data", "teardown_method"),
        "node": ("request.node.result", "take it off again"),
        "lost_object": ("a Model that only C code refers to", "Py_DECREF"),
        "compiled": ("linecache.cache['<generated ", "Compile it once"),
        "library_object": ("fixture session._feeds[4]", "a new one for each case"),
        "library_extension": ("fixture store", "a new one for each case"),
        "sqlite": ("fixture database", "Stop adding to fixture database,"),
    },
    "torch": {
        "layer": ("fixture model[1].inputs[4]", "Stop adding to fixture model[1].inputs,"),
        "hook": ("test_it.SHARED._forward_hooks[", "remove()"),
        "graph": ("test_it.LOSSES[4].grad_fn", ".detach()"),
        "tensor_view": ("test_it.ROWS[4]", "Keep a copy"),
    },
    "others": {
        "figure": ("pyplot's open figures", "plt.close(fig)"),
        "arrow": ("test_it.PREVIEWS[4]", "Keep a copy"),
        "protobuf": ("test_it.MESSAGES[4]", "Stop adding to test_it.MESSAGES,"),
    },
}
SOURCES = {
    "plain": (PLAIN, []),
    "torch": (TORCH, ["torch"]),
    "others": (OTHERS, ["matplotlib", "pyarrow", "google.protobuf"]),
}


def run(folder, group, *, cured):
    source, needs = SOURCES[group]
    for name in needs:
        pytest.importorskip(name)
    suite = Suite(folder)
    suite.write(source)
    suite.write(LIBRARY, "site-packages/library.py")
    result = suite.measure(env={"CURED": str(int(cured)), "PYTHONPATH": str(folder / "site-packages")})
    assert result.counts == {"passed": 5 * len(EXPECTED[group])}, result.out
    return suite, result


@pytest.fixture(scope="module")
def leaking(tmp_path_factory):
    runs = {}

    def of(group):
        if group not in runs:
            runs[group] = run(tmp_path_factory.mktemp(group), group, cured=False)
        return runs[group]

    return of


@pytest.mark.parametrize("group, name", [(group, name) for group in EXPECTED for name in EXPECTED[group]])
def test_the_holder_the_storing_line_and_the_remedy(leaking, group, name):
    suite, result = leaking(group)
    holder, remedy = EXPECTED[group][name]
    (finding,) = [each for each in result.findings() if each["subject"].endswith(f"::test_{name}")]
    lines = (suite.path / "test_it.py").read_text().splitlines()
    stored = next((number for number, line in enumerate(lines, 1) if line.endswith(f"# {name}")), None)
    assert (finding["cause"], finding["holder"][: len(holder)]) == ("live", holder)
    assert remedy in finding["remedy"]
    assert (finding["stored_at"] or {}).get("line") == stored
    assert finding["bytes"] == pytest.approx((8 if name == "arrow" else 2) * MiB, rel=0.25)


@pytest.mark.parametrize(
    "group, name, words",
    [
        ("plain", "container", "it holds uint8 (2097152,)"),
        ("torch", "layer", "it holds torch.float32 (512, 1024)"),
        ("torch", "tensor_view", "a view of 4 KiB keeps all 2 MiB alive"),
        ("others", "arrow", "it holds an Arrow Table of 2 rows (value: double)"),
    ],
)
def test_what_is_held_is_described(leaking, group, name, words):
    assert words in leaking(group)[1].by_sweep()[f"test_{name}"]["message"]


@pytest.mark.parametrize("group", EXPECTED)
def test_the_remedies_end_the_growth(tmp_path, group):
    assert run(tmp_path, group, cured=True)[1].findings() == []
