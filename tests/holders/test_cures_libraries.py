"""What other libraries' objects hold."""

import pytest
from cures import Cures

SOURCE = """
    import io, itertools, multiprocessing, pickle, sqlite3, library, matplotlib
    from xml.etree import ElementTree
    matplotlib.use("agg")
    import matplotlib.pyplot as plt
    import pandas as pd, pyarrow as pa, pyarrow.compute as pc
    from google.protobuf import wrappers_pb2

    def test_figure(n):
        figure = plt.figure()  # figure
        figure.figimage(np.ones((512, 512)))
        if CURED:
            plt.close(figure)
            del figure
            gc.collect()

    @pytest.fixture(scope="module")
    def results():
        unread = multiprocessing.Queue()
        unread.cancel_join_thread()
        if not CURED:
            unread.put(bytes(MiB))  # fills its pipe
        return unread

    def test_unread_queue(n, results):
        results.put(block())  # unread_queue
        if CURED: results.get()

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

    class Decoder:
        def __init__(self):
            self.last = wrappers_pb2.BytesValue()

    DECODER = Decoder()

    def test_message(n):
        wire = wrappers_pb2.BytesValue(value=b"x" * (2 * MiB)).SerializeToString()
        message = wrappers_pb2.BytesValue() if CURED else None
        (message or DECODER.last).ParseFromString(wire)  # message

    AXES = matplotlib.figure.Figure().add_subplot()

    def test_artist(n):
        if CURED and AXES.images:
            AXES.images[0].set_data(np.ones((512, 512)))
        else:
            AXES.imshow(np.ones((512, 512)))  # artist

    def test_one_open_figure(n):
        figure = plt.figure("shared")
        if CURED and figure.images:
            figure.images[0].set_data(np.ones((512, 512)))
        else:
            figure.figimage(np.ones((512, 512)))  # one_open_figure

    def test_frame_cycle(n):
        model = Model()
        model.rows = pd.DataFrame({"owner": [None]})
        model.rows.loc[0, "owner"] = weakref.ref(model) if CURED else model  # frame_cycle

    @pytest.fixture(scope="module")
    def streams():
        blocks = (block() for _ in itertools.count())
        return [blocks] if CURED else itertools.tee(blocks)  # tee

    def test_tee(n, streams):
        next(streams[0])

    def batches():
        while True: yield block()

    @pytest.fixture(scope="module")
    def epochs():
        return batches() if CURED else itertools.cycle(batches())  # repeating

    def test_repeating(n, epochs):
        next(epochs)

    PICKLER = pickle.Pickler(open(os.devnull, "wb"))

    def test_pickler(n):
        PICKLER.dump({"state": bytes([n]) * (2 * MiB)})  # pickler
        if CURED: PICKLER.clear_memo()

    @pytest.fixture(scope="module")
    def elements():
        text = b"<all>" + (b"<one>" + b"x" * 20_000 + b"</one>") * 600 + b"</all>"
        return ElementTree.iterparse(io.BytesIO(text))  # iterparse

    def test_iterparse(n, elements):
        for _, element in itertools.islice(elements, 100):
            if CURED: element.clear()

    def test_compiled(n):
        library.generate(0 if CURED else n)  # compiled

    KERNEL = library.Dispatcher()

    def test_jitted(n):
        KERNEL(0 if CURED else n)  # jitted

    @pytest.fixture(scope="function" if CURED else "module")
    def session():
        return library.Session()

    def test_library_object(n, session):
        session.run(block())  # library_object

    @pytest.fixture(scope="function" if CURED else "module")
    def columns():
        return library.Table()

    def test_lazy_property(n, columns):
        values = columns[n].values  # lazy_property
        assert values.count(0)

    @pytest.fixture(scope="function" if CURED else "module")
    def store():
        store = library.Store()
        yield store
        store._connection.close()

    def test_library_extension(n, store):
        store.save(2 * MiB)  # library_extension

    @pytest.fixture(scope="module")
    def database():
        database = sqlite3.connect(":memory:")
        database.execute("create table blobs (data)")
        return database

    def test_sqlite(n, database):
        database.executemany("insert into blobs values (?)", [(bytes(2000),)] * 1000)  # sqlite
        if CURED: database.execute("delete from blobs")
"""

LIBRARY = """
    import functools, linecache, sqlite3

    class Column:
        @functools.cached_property
        def values(self): return bytearray(2 << 20)

    class Table:
        def __init__(self):
            self._columns = [Column() for _ in range(9)]
        def __getitem__(self, n): return self._columns[n]

    class Store:
        def __init__(self):
            self._connection = sqlite3.connect(":memory:")
            self._connection.execute("create table blobs (data)")
        def save(self, size):
            self._connection.executemany("insert into blobs values (?)", [(bytes(2000),)] * (size // 2048))

    class Dispatcher:
        __module__ = "numba.core"
        def __init__(self):
            self.overloads = {}
        def __call__(self, signature):
            self.overloads.setdefault(signature, bytearray(2 << 20))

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

EXPECTED = {
    "figure": ("pyplot's open figures", "plt.close(fig)"),
    "arrow": ("test_it.PREVIEWS[", "Keep a copy", 8),  # its pool has no blocks to tell the newest by
    "protobuf": ("test_it.MESSAGES[4]", "Stop adding to test_it.MESSAGES,"),
    "message": ("test_it.DECODER.last", "Make a new one for each use"),
    "lazy_property": ("fixture columns._columns[4]", "a new one for each case"),
    "artist": ("test_it.AXES._children[4]", "set_data()"),
    "one_open_figure": ("a figure that pyplot keeps open", "set_data()"),
    "frame_cycle": ("a cycle through the array Model.rows", "Make the reference back a weak one"),
    "unread_queue": ("fixture results._buffer[4]", "get() it"),
    "tee": ("fixture streams[1]", "Drop the one that lags"),
    "repeating": ("fixture epochs[4]", "Loop over the source again"),
    "pickler": ("test_it.PICKLER", "clear_memo()"),
    "iterparse": ("fixture elements", "each element's clear()"),
    "compiled": ("linecache.cache[", "Compile it once"),
    "jitted": ("test_it.KERNEL.overloads[4]", "Compile it once"),
    "library_object": ("fixture session._feeds[4]", "a new one for each case"),
    "library_extension": ("fixture store", "a new one for each case"),
    "sqlite": ("fixture database", "a new one for each case"),
}


class TestLibraries(Cures):
    source = SOURCE
    expected = EXPECTED
    needs = ("matplotlib", "pandas", "pyarrow", "google.protobuf")
    library = LIBRARY

    @pytest.mark.parametrize("name, words", [("arrow", "it holds an Arrow Table of 2 rows (value: double)")])
    def test_what_is_held_is_described(self, leaks, name, words):
        assert words in leaks.finding(name)["message"]
