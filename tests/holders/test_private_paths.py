"""A holder's path shows text only where it stands in a test's id or in the source."""

import json
import re

import pytest
from harness import Suite

SECRET = "xyzzy42"

SOURCE = f'''
    """The token is {SECRET}, and to say so in a docstring does not make it public."""
    import contextvars, logging, types

    TOKEN = os.environ["TOKEN"]  # nor does a comment: "{SECRET}"
    pytestmark = pytest.mark.parametrize("n", range(5))
    KEYS, PAIRS, BYTES, BY_ID, NUMBERED, ROWS = {{}}, {{}}, {{}}, {{}}, {{}}, []
    TENANTS = {{TOKEN: {{"history": []}}, TOKEN * 2: {{"history": []}}}}
    STATE = types.SimpleNamespace(**{{TOKEN: []}})
    VARIABLE = contextvars.ContextVar(TOKEN)
    VARIABLE.set([])
    globals()[TOKEN] = []

    def block():
        return np.ones(2 * MiB, np.uint8)

    class Handler(logging.NullHandler):
        def __init__(self):
            super().__init__()
            self.buffer = block()

    def test_key(n): KEYS[f"Bearer {{TOKEN}} {{n}}"] = block()
    def test_tuple(n): PAIRS["get", TOKEN, n] = block()
    def test_bytes(n): BYTES[TOKEN.encode() * (n + 1)] = block()
    def test_outer_key(n): TENANTS[TOKEN]["history"].append(block())
    def test_attribute(n): getattr(STATE, TOKEN).append(block())
    def test_global(n): globals()[TOKEN].append(block())
    def test_context(n): VARIABLE.get().append(block())
    def test_logger(n): logging.getLogger(TOKEN).addHandler(Handler())
    def test_field(n): ROWS.append(np.ones(2 * MiB, [(TOKEN, "u1")]))
    def test_id(n, request): BY_ID[request.node.name] = block()
    def test_numbered(n): NUMBERED[f"layer_{{n}}"] = block()

    def test_module(n):
        module = sys.modules[f"{{TOKEN}}_{{n}}"] = types.ModuleType("made")
        module.table = block()
'''

HOLDERS = {
    "key": r"test_it.KEYS\[<str #\d+>\]",
    "tuple": r"test_it.PAIRS\[\('get', <str #\d+>, 4\)\]",
    "bytes": r"test_it.BYTES\[<bytes #\d+>\]",
    "outer_key": r"test_it.TENANTS\[<str #\d+>\]\['history'\]\[4\]",
    "attribute": r"test_it.STATE.<str #\d+>\[4\]",
    "global": r"test_it.<str #\d+>\[4\]",
    "context": r"the ContextVar <str #\d+>\[4\]",
    "logger": r"the handlers of the logger <str #\d+>",
    "field": r"test_it.ROWS\[4\]",
    "id": r"test_it.BY_ID\['test_id\[4\]'\]",
    "numbered": r"test_it.NUMBERED\['layer_4'\]",
    "module": r"sys.modules\[<str #\d+>\].table",
}


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("paths"))
    suite.write(SOURCE)
    return suite


@pytest.fixture(scope="module")
def result(suite):
    return suite.measure("-vv", env={"TOKEN": SECRET})


@pytest.mark.parametrize("sweep", HOLDERS)
def test_the_leak_is_found_and_its_path_has_no_private_text(result, sweep):
    finding = result.by_sweep()[f"test_{sweep}"]
    assert re.fullmatch(HOLDERS[sweep], finding["holder"]), finding["message"]


def test_different_keys_stay_different(suite):
    result = suite.measure("-k", "test_key", "--hostmem-budget=retained=1MiB", env={"TOKEN": SECRET})
    paths = [test["holders"][0]["path"] for test in result.tests if "::test_key[" in test["nodeid"]]
    assert len(set(paths)) == 5


@pytest.mark.parametrize("trace", ["auto", "off"])
def test_no_part_of_the_run_has_it(suite, result, trace):
    if trace == "off":  # a census then finds the holders
        result = suite.measure("-vv", "--hostmem-trace=off", env={"TOKEN": SECRET})
    assert "test_it.KEYS[<str #" in result.out
    assert SECRET not in result.out + json.dumps(result.run | {"sources": None})
