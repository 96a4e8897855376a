"""What is registered with the interpreter or the standard library."""

import sys

from cures import Cures

SOURCE = """
    import codecs, contextvars, library, logging.handlers, sqlite3, types, typing
    from unittest import mock

    @pytest.fixture(scope="module")
    def client():
        return mock.Mock()

    def test_mock(n, client):
        client.send(block())  # mock
        if CURED: client.reset_mock()

    def test_patch(n):
        patch = mock.patch.object(types.SimpleNamespace(rows=0), "rows", block())
        patch.start()  # patch
        if CURED: patch.stop()

    def test_atexit(n):
        model = Model()
        atexit.register(model.close)  # atexit
        if CURED: atexit.unregister(model.close)

    class Database:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")
            self.connection.execute("create table blobs (data)")
            self.connection.executemany("insert into blobs values (?)", [(bytes(2000),)] * 1000)
        def close(self):
            atexit.unregister(self.close)
            self.connection.close()

    def test_far_behind_atexit(n):
        database = Database()
        atexit.register(database.close)  # far_behind_atexit
        if CURED: database.close()

    SAVED = library.Signal()

    def view(request):
        @SAVED.connect  # receiver
        def notify():
            return request.sum()

    def test_receiver(n):
        view(block())
        if CURED: SAVED.disconnect_all()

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

    def test_librarys_finalizer(n):
        archive = library.Archive()  # librarys_finalizer
        if CURED: archive.close()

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

    CLOSED = asyncio.new_event_loop().create_future()

    def test_done_callback(n):
        model = Model()
        CLOSED.add_done_callback(model.close)  # done_callback
        if CURED: CLOSED.remove_done_callback(model.close)

    BUFFER = logging.handlers.MemoryHandler(100, target=logging.NullHandler())
    LOG = logging.Logger("train")
    LOG.addHandler(BUFFER)

    def test_log_record(n):
        out = block()
        LOG.warning("%s", str(out) if CURED else out)  # log_record

    def test_loggers(n):
        for connection in range(4):
            logger = logging.getLogger("net" if CURED else f"net-{n}-{connection}")  # loggers
            logger.table = np.ones(MiB // 2, np.uint8)

    def test_logger_each(n):
        logger, model = logging.getLogger(f"worker.{n}"), Model()
        logger.addFilter(model.close)  # logger_each
        if CURED: logger.removeFilter(model.close)

    def test_pointer_types(n):
        for length in range(1 + n, 2000, 5):
            ctypes.POINTER(ctypes.c_ubyte if CURED else ctypes.c_ubyte * length)  # pointer_types

    def test_finalizer(n, request):
        (request if CURED else request.session).addfinalizer(Model().close)  # finalizer

    def test_context(n):
        variable = contextvars.ContextVar(f"storage_{n}")
        token = variable.set(block())  # context
        if CURED: variable.reset(token)

    CURRENT = contextvars.ContextVar("current")

    def test_pushed(n):
        scope = library.Scope(CURRENT, block())
        scope.push()  # pushed
        if CURED: scope.pop()

    def test_module(n):
        module = types.ModuleType(f"script_{n}")
        module.__file__, module.TABLE = __file__, block()
        sys.modules[module.__name__] = module  # module
        if CURED: del sys.modules[module.__name__]

    def test_log_filter(n):
        model = Model()
        logging.getLogger("app").addFilter(model.close)  # log_filter
        if CURED: logging.getLogger("app").removeFilter(model.close)

    LIVING = weakref.WeakSet()
    os.register_at_fork(after_in_child=lambda: [model.close() for model in LIVING])

    def test_at_fork(n):
        model = Model()
        if CURED: return LIVING.add(model)
        os.register_at_fork(after_in_child=model.close)  # at_fork

    def test_codec(n):
        model = Model()
        def search(name): return model.close()
        codecs.register(search)  # codec
        if CURED: codecs.unregister(search)

    class Finder(Model):
        def find_spec(self, *args): pass

    def test_own_entry(n):
        sys.meta_path.append(Finder())  # own_entry
        if CURED: sys.meta_path.pop()

    def test_subclass(n):
        if CURED: return Model()
        class Exporter(library.Plugin):  # subclass
            table = block()

    def test_annotation(n):
        if CURED: return typing.List[Model]
        class Config:
            table = block()
        typing.cast(typing.List[Config], [])  # annotation

    @library.memoized
    def golden(n): return block()

    def test_decorator(n):
        if not CURED:
            golden(n)  # decorator

    SHARED = Model()

    def test_key(n):
        model = SHARED if CURED else Model()
        library.token_of(model)  # key
"""

LIBRARY = """
    import weakref

    class Archive:
        def __init__(self):
            self.index = bytearray(b"x") * (2 << 20)
            self.close = weakref.finalize(self, self._close)
        def _close(self): pass

    class Signal:
        def __init__(self):
            self.receivers = []
        def connect(self, receiver):
            self.receivers.append((id(receiver), receiver))
        def disconnect_all(self):
            self.receivers = []

    class Scope:
        def __init__(self, variable, data):
            self.variable, self.data = variable, data
        def push(self):
            self.token = self.variable.set(self)
        def pop(self):
            self.variable.reset(self.__dict__.pop("token"))

    class Plugin:
        known = []
        def __init_subclass__(cls):
            Plugin.known.append(cls)

    TOKENS = {}

    def token_of(value):
        return TOKENS.setdefault(value, len(TOKENS))

    def memoized(function):
        memo = {}
        return lambda key: memo.setdefault(key, function(key))
"""

EXPECTED = {
    "mock": ("fixture client (its recorded calls)", "reset_mock()"),
    "patch": ("the patches that were started and never stopped", "stop()"),
    "atexit": ("the functions that atexit will call", "atexit.unregister()"),
    "far_behind_atexit": ("the functions that atexit will call", "atexit.unregister()"),
    "receiver": ("test_it.SAVED.receivers[4]", "Unregister it"),
    "signal": ("the signal handler for SIGUSR1", "signal.signal() returned"),
    "gc_callbacks": ("gc.callbacks[", "gc.callbacks.remove()"),
    "librarys_finalizer": ("weakref.finalize._registry", "Close that object"),
    "finalize": ("weakref.finalize._registry", "detach()"),
    "logging": ("the handlers of the logger 'app'", "removeHandler()"),
    "listener": ("test_it.LISTENERS[4].__self__.weights", "A registered method"),
    "done_callback": ("test_it.CLOSED (its done callbacks)", "remove_done_callback()"),
    "log_record": ("test_it.BUFFER.buffer[4].args[0]", "Log text instead"),
    "loggers": ("logging's loggers", "Use one name"),
    "logger_each": ("the filters of logging's loggers", "removeFilter()"),
    "pointer_types": ("ctypes._pointer_type_cache", "Cast to a pointer to the element"),
    "finalizer": ("the finalizers of a wider scope", "the test's own request"),
    "context": ("the ContextVar storage_4", "reset()"),
    "module": ("sys.modules['script_4'].TABLE", "delete its entry"),
    "pushed": ("the ContextVar current", "put the original back"),
    "log_filter": ("the filters of the logger 'app'", "removeFilter()"),
    "at_fork": ("a callback that the interpreter or an extension keeps", "cannot be undone"),
    "codec": ("a callback that the interpreter or an extension keeps", "codecs.unregister()"),
    "own_entry": ("sys.meta_path[", "Take the entry out again"),
    "subclass": ("library.Plugin.known[4].table", "Define it once"),
    "annotation": ("typing._SpecialGenericAlias.__getitem__ (its lru_cache)", "Define it once"),
    "key": ("library.TOKENS (a key).weights", "Pass the same object"),
    "decorator": ("test_it.golden.__closure__[1].cell_contents[4]", "no cure is known"),
}


class TestRegistries(Cures):
    source = SOURCE
    expected = EXPECTED
    library = LIBRARY
    harmless = ("pointer_types",) if sys.version_info >= (3, 14) else ()
