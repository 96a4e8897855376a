"""On random programs the tracker finds the live set that memray finds in a process of its own."""

import json
import random
import sys

import pytest
from harness import KiB, MiB, Suite, import_extension

import_extension()
pytest.importorskip("memray")

SEEDS = range(8)
SLOTS = 7  # few enough for each live block to have a site of its own

# Each writes all that it allocates, since memray counts what was asked for and we count what is resident.
MAKERS = [
    "np.ones({size}, np.uint8)",
    "np.full({size} // 8, 1.5)",
    "b'x' * {size}",
    "[None] * ({size} // 8)",
    "np.ones({size} // 2, np.uint8).repeat(2)",
]

ORACLE = """
    import collections, json, memray, test_it

    live_sets = {}
    for name in [name for name in vars(test_it) if name.startswith("test_")]:
        with memray.Tracker(f"{name}.bin"):
            getattr(test_it, name)()
        live_sets[name] = by_line = collections.Counter()
        for record in memray.FileReader(f"{name}.bin").get_high_watermark_allocation_records():
            lines = [line for function, _, line in record.stack_trace() if function == name]
            by_line[lines[0] if lines else 0] += record.size
    print(json.dumps(live_sets))
"""


def program(seed):
    chance = random.Random(seed)
    lines = [f"def test_{seed}():", f"held = [None] * {SLOTS}"]
    for _ in range(40):
        size = int(256 * KiB * 32 ** chance.random())
        value = "None" if chance.random() < 0.3 else chance.choice(MAKERS).format(size=size)
        lines.append(f"held[{chance.randrange(SLOTS)}] = {value}")
    return "\n    ".join(lines) + "\n"


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("random"))
    suite.write("".join(map(program, SEEDS)))
    oracle = suite.command(sys.executable, suite.write(ORACLE, "oracle.py"))
    assert oracle.code == 0, oracle.out
    return suite.measure(), json.loads(oracle.out.splitlines()[-1])


@pytest.mark.parametrize("seed", SEEDS)
def test_each_line_holds_at_the_peak_what_memray_says(both, seed):
    run, live_sets = both
    test, true = run.test(f"::test_{seed}"), live_sets[f"test_{seed}"]
    peak = sum(true.values())
    error = max(0.02 * peak, 160 * KiB)
    assert (test["attribution"], peak > 4 * MiB) == ("tracker", True)
    assert test["live_peak"] == pytest.approx(peak, abs=error)
    found = dict.fromkeys(true, 0)
    for site in test["sites"]:
        if site["line"]:
            found[str(site["line"])] = found.get(str(site["line"]), 0) + site["bytes"]
    assert found == pytest.approx(dict.fromkeys(found, 0) | true, abs=error)
