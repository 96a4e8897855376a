"""A finding's cure is applied as it is printed, without the plugin. malloc's own count shows what that frees."""

import json
import re
import sys

import pytest
from harness import MiB, Suite, about

LIBRARY = """
    import ctypes

    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    SEEN = []

    class Base:
        def add_state(self, name):
            self.__dict__.setdefault("_states", []).append(name)
            setattr(self, name, [])
        def reset(self):
            for name in self._states:
                setattr(self, name, [])

    class Metric(Base):
        def __init__(self):
            self.add_state("scores")
            self.add_state("labels")
        def update(self, scores, labels):
            self.scores.append(scores)
            self.labels.append(labels)
        def compute(self):
            assert len(self.scores) == len(self.labels)

    class Encoder:
        def __init__(self):
            self._memo, self.vocabulary = {}, {"a": 1}
        def encode(self, key):
            self._memo[key] = b"x" * (self.vocabulary["a"] << 21)
        def reset(self):
            self.vocabulary = {}
        def clear_cache(self):
            self._memo.clear()

    class Recorder:
        def __init__(self):
            self.events = []
        def reset(self):
            self.events.append("reset")

    class Connection:
        "Its pointers are numbers, which no search follows."
        def __init__(self):
            self._pages = []
        def insert(self):
            self._pages.append(ctypes.memset(libc.malloc(2 << 20), 1, 2 << 20))
        def close(self):
            while self._pages:
                libc.free(ctypes.c_void_p(self._pages.pop()))
        __del__ = close

    def note(value):
        SEEN.append(value)
"""

TESTS = """
    import functools, library
    from unittest import mock
    pytestmark = pytest.mark.parametrize("n", range(6))

    def block(mib=2):
        return np.ones(mib * MiB, np.uint8)

    class History:
        def __init__(self):
            self.inputs, self.outputs = [], []

    @functools.cache
    def load(n):
        return block()

    METRIC, ENCODER, RECORDER, HISTORY = library.Metric(), library.Encoder(), library.Recorder(), History()
    FIRST, LOG, LOADED, SENT, NOTED, ALL, HALF, SEND = [], {"entries": []}, [], [], [], [], [], mock.Mock()

    def test_metric(n):
        METRIC.update(block(1), block(3))
        METRIC.compute()

    def test_encoder(n):
        ENCODER.encode(n)

    def test_recorder(n):
        RECORDER.events.append(block())

    def test_history(n):
        HISTORY.inputs.append(block(3))
        HISTORY.outputs.append(block(2))

    def test_two_lists(n):
        value = block()
        FIRST.append(value)
        LOG["entries"].append(value)

    def test_some_in_another(n):
        ALL.append(block())
        if n % 2:
            HALF.append(ALL[-1])

    import ctypes
    A, B, C, D, BY_NAME, BY_GROUP = [], [], [], [], {"large": [], "small": []}, {}

    def test_four_lists(n):
        value = block()
        A.append(value), B.append(value), C.append(value), D.append(value)

    def test_two_lists_of_one_dict(n):
        BY_NAME["large"].append(block(3))
        BY_NAME["small"].append(block(2))

    def test_a_list_for_each_group(n):
        BY_GROUP.setdefault(n // 3, []).append(block())

    import collections, itertools, queue, types

    class Layers(collections.abc.MutableMapping):
        def __init__(self): self.layers = [{}]
        def __delitem__(self, key): del self.layers[0][key]
        def clear(self): self.layers[0].clear()
        __getitem__ = __setitem__ = __iter__ = __len__ = None

    class Outer:
        class Inner:
            store = {}

    LAYERS, PROXY, POOL = Layers(), types.MappingProxyType(Outer.Inner.store), queue.Queue()
    for _ in range(6):
        POOL.put(History())

    def test_layers(n):
        LAYERS.layers.append({"x": block()})

    def test_proxy(n):
        Outer.Inner.store[n] = block()

    def test_pool(n):
        worker = POOL.get()
        worker.buffer = block()
        POOL.put(worker)

    LEADING, LAGGING = itertools.tee(block() for _ in itertools.count())

    def test_tee(n):
        next(LEADING)

    def test_list_and_cache(n):
        LOADED.append(load(n))

    def test_list_and_mock(n):
        SENT.append(block())
        SEND(SENT[-1])

    def test_list_and_library(n):
        NOTED.append(block())
        library.note(NOTED[-1])

    @pytest.fixture(scope="module")
    def closed():
        connection = library.Connection()
        yield connection
        connection.close()

    @pytest.fixture(scope="module")
    def dropped():
        return library.Connection()

    @pytest.fixture(scope="module")
    def innocent():
        return library.Connection()

    @pytest.fixture(scope="module")
    def registry():
        addresses = []
        yield addresses
        for address in addresses:
            ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address))

    def test_registry(n, registry):
        value = [block()]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        registry.append(id(value))

    def test_closed(n, innocent, closed):
        closed.insert()

    def test_dropped(n, dropped, innocent):
        dropped.insert()
"""

# It runs each sweep, applies its cure, and runs one more case.
APPLY = """
    import ctypes, gc, json, sys, test_it

    class Info(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    def in_use():
        gc.collect()
        libc = ctypes.CDLL(None)
        libc.mallinfo2.restype = Info
        counts = libc.mallinfo2().counts
        return counts[4] + counts[7]

    freed = {}
    for name, cure in json.loads(sys.argv[1]).items():
        for n in range(6):
            getattr(test_it, name)(n)
        before = in_use()
        exec(cure)
        freed[name] = before - in_use()
        getattr(test_it, name)(6)
    print(json.dumps(freed))
"""

HOLDERS = {
    "test_metric": ["METRIC.labels", "METRIC.scores"],
    "test_encoder": ["ENCODER._memo"],
    "test_history": ["HISTORY.inputs", "HISTORY.outputs"],
    "test_two_lists": ["FIRST", "LOG['entries']"],
    "test_some_in_another": ["ALL", "HALF"],
    "test_four_lists": ["A", "B", "C", "D"],
    "test_two_lists_of_one_dict": ["BY_NAME['large']"],
    "test_a_list_for_each_group": ["BY_GROUP"],
    "test_list_and_cache": ["LOADED", "load (its lru_cache)"],
    "test_list_and_mock": ["SENT", "SEND (its recorded calls)"],
}


def as_code(remedy):
    """What a reader would type."""
    lines = re.findall(r"call (test_it\S+\(\))", remedy)
    if cleared := re.search(r"Stop adding to (\S+), clear it(?: and (\S+))?", remedy):
        lines += [f"{name}.clear()" for name in cleared.groups() if name]
    for names, how in re.findall(
        r"(?<=\. )(test_it.*?) also holds? some of it.*?(\w+\(\)|(?= test_it)|$)", remedy
    ):
        lines += [f"{name}.{how or 'clear()'}" for name in re.findall(r"test_it[^\s,]+", names)]
    return "\n".join(lines)


@pytest.fixture(scope="module")
def leaking(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("proven"))
    suite.write(LIBRARY, "site-packages/library.py")
    suite.write(TESTS)
    return suite, {"PYTHONPATH": str(suite.path / "site-packages")}


@pytest.fixture(scope="module")
def found(leaking):
    suite, environment = leaking
    return suite.measure(env=environment).by_sweep()


@pytest.fixture(scope="module")
def freed(leaking, found):
    suite, environment = leaking
    cures = {name: as_code(found[name]["remedy"]) for name in HOLDERS}
    result = suite.command(sys.executable, suite.write(APPLY, "apply.py"), json.dumps(cures), env=environment)
    if "undefined symbol: mallinfo2" in result.out:
        pytest.skip("needs glibc 2.33")
    assert result.code == 0, result.out
    return json.loads(result.out)


@pytest.mark.parametrize("sweep", HOLDERS)
def test_all_holders_are_named(found, sweep):
    named = [re.sub(r"^test_it\.|(\[\d+\])+$", "", each) for each in found[sweep]["holders"]]
    assert named == HOLDERS[sweep], found[sweep]["message"]


@pytest.mark.parametrize("sweep", HOLDERS)
def test_the_cure_frees_what_it_claims_and_the_test_still_passes(found, freed, sweep):
    assert found[sweep]["frees"] >= 10 * MiB
    assert freed[sweep] == about(found[sweep]["frees"]), found[sweep]["remedy"]


def test_a_method_that_would_not_empty_the_container_is_not_named(found):
    assert "reset" not in found["test_recorder"]["remedy"]
    assert "Make a new one for each case" in found["test_recorder"]["remedy"]


def test_a_librarys_table_that_has_the_same_values_is_named(found):
    assert found["test_list_and_library"]["holders"] == ["test_it.NOTED[5]", "library.SEEN[5]"]


def test_nor_is_one_that_empties_only_a_part(found):
    assert "clear()" not in found["test_layers"]["remedy"]


def test_a_container_under_two_names_is_one_holder(found):
    assert len(found["test_proxy"]["holders"]) == 1


def test_a_queue_that_keeps_its_length_is_not_unread(found):
    assert "keeps its length" in found["test_pool"]["remedy"]


def test_items_that_have_no_container_are_held_by_all_that_lead_to_them(found):
    assert found["test_tee"]["holders"] == ["test_it.LEADING", "test_it.LAGGING"]
    assert found["test_tee"]["remedy"].count("itertools.tee") == 1


@pytest.mark.parametrize("fixture", ["closed", "dropped", "registry"])
def test_what_a_fixtures_end_frees_was_that_fixtures(found, fixture):
    finding = found[f"test_{fixture}"]
    assert (finding["holders"], finding["frees"]) == ([f"fixture {fixture}"], about(12 * MiB))
