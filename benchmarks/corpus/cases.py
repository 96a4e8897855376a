"""Leaks with their cures, and clean code that looks like them. Each is run as a sweep and as one test's loop.

The right answers are model-labelled. `turn` is one case or one turn: it sees `n`, and `state`, which is a module's
fixture in the sweep and a local in the loop. With `CURED` it does what its finding should tell the reader to do.
"""

from typing import NamedTuple


class Case(NamedTuple):
    turn: str
    cause: str | None = None  # `None` where it is clean
    holders: tuple[str, ...] = ()  # a pattern for each
    words: str = ""  # of the cure
    setup: str = ""
    state: str = "None"
    turns: int = 20
    pins: str = ""  # the release that has the fault
    forms: tuple[str, ...] = ("sweep", "loop")


PRELUDE = """
import collections, ctypes, functools, gc, os
import numpy as np, pytest, ruler

CURED = os.environ.get("CURED") == "1"

def block(mib=2):
    return np.ones(mib << 17)
"""

PLANTED = {
    "list": Case("KEPT.append(block()); CURED and KEPT.clear()", "live", ("KEPT",), "clear it", "KEPT = []"),
    "two_holders": Case(
        """
        FIRST.append(value := block())
        LOG["entries"].append(value)
        if CURED:
            FIRST.clear(), LOG["entries"].clear()
        """,
        "live",
        ("FIRST", r"LOG\['entries'\]"),
        "must let go too",
        "FIRST, LOG = [], {'entries': []}",
    ),
    "beside_a_drained_list": Case(
        "state.pop(); SEEN.append(block(3)); CURED and SEEN.clear()",
        "live",
        ("SEEN",),
        "clear it",
        "SEEN = []",
        "[np.empty(2 << 17) for _ in range(20)]",
    ),
    "small_objects": Case(
        "TEXTS[n] = [str(each) * 4 for each in range(20_000)]; CURED and TEXTS.clear()",
        "live",
        ("TEXTS",),
        "TEXTS, clear it",
        "TEXTS = {}",
    ),
    "list_for_each_group": Case(
        "GROUPS.setdefault(n // 5, []).append(block()); CURED and GROUPS.clear()",
        "live",
        ("GROUPS",),
        "GROUPS, clear it",
        "GROUPS = {}",
    ),
    "view": Case(
        "head = block()[:8]; state.append(head.copy() if CURED else head)",
        "live",
        ("state",),
        ".copy()",
        state="[]",
    ),
    "cache": Case(
        "table(n); CURED and table.cache_clear()",
        "live",
        ("table",),
        "cache_clear()",
        "table = functools.cache(lambda n: block())",
    ),
    "cycle": Case("ring = [block()]; ring.append(None if CURED else ring)", "cycle", words="Break the cycle"),
    "malloc": Case(
        "address = ctypes.memset(libc.malloc(2 << 20), 1, 2 << 20); CURED and libc.free(ctypes.c_void_p(address))",
        "native",
        words="Free the handle",
        setup="libc = ctypes.CDLL(None); libc.malloc.restype = ctypes.c_void_p",
    ),
    "temporaries": Case("(block(n + 1) + 1).sum()"),
    "own_lru": Case(
        "RECENT[n] = block(); len(RECENT) > 6 and RECENT.popitem(last=False)",
        setup="RECENT = collections.OrderedDict()",
    ),
    "lru_cache": Case("recent(n)", setup="recent = functools.lru_cache(6)(lambda n: block())"),
    "latest_value": Case("SLOT['last'] = block()", setup="SLOT = {}"),
    "built_once": Case("TABLE or TABLE.append(block(16))", setup="TABLE = []"),
    "collected_results": Case("state.append(block())", state="[]", forms=("loop",)),
}

REAL = {
    "torch_running_loss": Case(
        """
        error = NETWORK(torch.randn(512, 256)).square().mean()
        state["total"] += error.detach() if CURED else error
        """,
        "live",
        (r"state\['total'\]",),
        ".detach()",
        """
        import torch
        NETWORK = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 1))
        """,
        "{'total': 0}",
    ),
    "torch_create_graph": Case(
        """
        x = torch.randn(400_000, requires_grad=True)
        x.tanh().backward(torch.ones_like(x), create_graph=True)
        if CURED:
            x.grad = None
        """,
        "live",
        (r"\.grad has a graph",),
        "set .grad to None",
        "import torch",
    ),
    "torch_from_numpy": Case(
        """
        ARRAYS.append(block())
        TENSORS.append(torch.from_numpy(ARRAYS[-1]))
        if CURED:
            ARRAYS.clear(), TENSORS.clear()
        """,
        "live",
        ("ARRAYS", "TENSORS"),
        "must let go too",
        "import torch; ARRAYS, TENSORS = [], []",
    ),
    "torchmetrics_states": Case(
        """
        state(torch.rand(8192, 8), torch.randint(0, 2, (8192, 8)))
        if CURED:
            state.reset()
        """,
        "live",
        (r"state\.",),
        "state.reset()",
        "import torch, torchmetrics",
        "torchmetrics.AveragePrecision(task='multilabel', num_labels=8)",
        turns=40,
        pins="torchmetrics==1.8.2 lightning-utilities==0.15.2",
    ),
    "tokenizers_cache": Case(
        """
        encoder = tokenizer() if CURED else state
        for text in range(5 * n, 5 * n + 5):
            encoder.encode(f"{text} " * 4000)
        """,
        "live",
        ("state|encoder",),  # two names of one object
        "Make a new one",
        """
        from tokenizers import Tokenizer, models
        def tokenizer():
            return Tokenizer(models.BPE({text: n for n, text in enumerate([*"0123456789 ", "1 "])}, [("1", " ")]))
        """,
        "tokenizer()",
        pins="tokenizers==0.19.1",
    ),
    "duckdb_tables": Case(
        """
        connection = duckdb.connect() if CURED else state
        connection.execute(f"create table t{n} as select random() from range(500000)")
        """,
        "live",
        ("state",),
        "Make a new one",
        "import duckdb",
        "duckdb.connect()",
        pins="duckdb==1.1.3",
        forms=("sweep",),
    ),
    "duckdb_registered_frames": Case(
        "state.register('frame' if CURED else f'frame{n}', pandas.DataFrame(block()))",
        "live",
        ("state",),
        "Make a new one",
        "import duckdb, pandas",
        "duckdb.connect()",
        pins="duckdb==1.1.3",
        forms=("sweep",),
    ),
    "scipy_lbfgs_cycle": Case(
        """
        minimize(lambda w, data: ((w - data[:5]) ** 2).sum(), np.zeros(5), args=(block(8),), method="L-BFGS-B")
        CURED and gc.collect()
        """,
        "cycle",
        words="scipy makes this cycle",
        setup="from scipy.optimize import minimize",
        pins="scipy==1.13.1 numpy==1.26.4",
    ),
    "polars_jemalloc": Case(
        "pl.scan_parquet(state).collect()",
        "allocator",
        words="_RJEM_MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0",
        setup="""
        if CURED:
            os.environ["_RJEM_MALLOC_CONF"] = "dirty_decay_ms:0,muzzy_decay_ms:0"
        import polars as pl
        pl.DataFrame({str(each): np.random.rand(200_000) for each in range(40)}).write_parquet("wide.parquet")
        """,
        state="'wide.parquet'",
        pins="polars==1.30.0",
    ),
    "numpy_eye": Case(
        "for _ in range(2000): np.eye(8, dtype=complex)",
        "native",
        words="a fault in numpy 2.4.0",
        pins="numpy==2.4.0",
    ),
    "pyarrow_nested_dicts": Case(
        "pyarrow.array([{'row': {str(each): 'text' * (20_000 + n) for each in range(30)}}])",
        "live",
        ("only C code refers to",),
        "a fault in pyarrow 15.0.2",
        "import pyarrow",
        pins="pyarrow==15.0.2 numpy==1.26.4",
    ),
    "ujson_keys": Case(
        "for each in range(30_000): ujson.dumps({f'{each} of {n}': 0})",
        "native",
        words="a fault in ujson 2.0.1",
        setup="import ujson",
        pins="ujson==2.0.1",
    ),
}
