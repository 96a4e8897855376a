"""What torch's allocator did on an H200, replayed into the ledger. gpu/record_torch.py saved it."""

import json

import pytest
from harness import ROOT, MiB
from test_fake_card import libraries, measure  # noqa: F401

REPLAY = """
    import json
    from ctypes import c_size_t, c_uint64
    from frameworks import driver, made

    PAGE = 2 * MiB
    pool, segments = frameworks.start_torch(), {}

    def on_the_fake_card(address):
        start = next((start for start, (_, size) in segments.items() if 0 <= address - start < size), None)
        return address if start is None else segments[start][0] + address - start

    def test_it():
        for action, address, size in json.load(open(os.environ["RECORDING"]))["events"]:
            if action == "segment_alloc":
                segments[address] = made("cuMemAlloc_v2", c_size_t(size)), size
            elif action == "segment_free":
                driver.cuMemFree_v2(c_uint64(segments.pop(address)[0]))
            elif action == "segment_map":
                page = 20 * MiB if size % (20 * MiB) == 0 else PAGE
                for start in range(address, address + size, page):
                    handle = c_uint64(made("cuMemCreate", c_size_t(page), (ctypes.c_int * 4)(1, 0, 1, 0)))
                    driver.cuMemMap(c_uint64(start), c_size_t(page), c_size_t(0), handle)
                    driver.cuMemRelease(handle)
            elif action == "segment_unmap":
                driver.cuMemUnmap(c_uint64(address), c_size_t(size))
            else:
                pool._move(on_the_fake_card(address), size if action == "alloc" else -size)
"""


@pytest.mark.parametrize("name", ["segments", "expandable"])
def test_the_ledger_agrees_with_torch(measure, name):  # noqa: F811
    path = ROOT / f"tests/data/torch-{name}.json"
    torch = json.loads(path.read_text())
    (test,) = measure(REPLAY, env={"RECORDING": str(path)}).tests
    device = test["device"]
    assert (device["gpu_live_peak"], device["gpu_live_retained"]) == (torch["peak"], torch["left"])
    assert test["gpu_peak"] == torch["reserved_peak"]
    cache = sum(site["bytes"] for site in test["gpu_sites"] if site["category"] == "allocator")
    assert cache == pytest.approx(torch["reserved_peak"] - torch["peak"], abs=MiB)
