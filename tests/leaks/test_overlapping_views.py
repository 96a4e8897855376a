"""Many views of one storage are a fault in a loop only if they show little of it between them."""

import pytest
from harness import Suite

PRELUDE = """
    import pyarrow as pa
    import torch

    class Sample:
        def __init__(self, row): self.row = row

    def array(): return np.ones((256, 1024))
    def tensor(): return torch.ones(256, 2048)
    def table(): return pa.table({"value": array().ravel()})
    def buffer(): return memoryview(bytearray(b"x") * (2 * MiB))
"""
LOOP = """
    def test_{name}():
        kept = []
        for _ in range(20):
            whole = {whole}()
            kept += {views}
"""
FAULTS = {
    "one_row": ("array", "[whole[0] for _ in range(256)]"),
    "one_row_of_a_tensor": ("tensor", "[whole[0] for _ in range(256)]"),
    "one_column": ("array", "[whole[:, 0] for _ in range(1024)]"),
    "one_row_in_dicts": ("array", "[{'row': whole[0], 'n': n} for n in range(256)]"),
    "one_row_in_instances": ("array", "[Sample(whole[0]) for _ in range(256)]"),
    "windows_at_the_start": ("array", "[whole[n : n + 16] for n in range(16)]"),
    "one_slice_of_a_table": ("table", "[whole.slice(0, 2**15) for _ in range(8)]"),
}
WHOLE = {
    "rows": ("array", "list(whole)"),
    "rows_of_a_tensor": ("tensor", "list(whole)"),
    "columns": ("array", "list(whole.T)"),
    "rows_in_instances": ("array", "map(Sample, whole)"),
    "windows": ("array", "[whole[n : n + 16] for n in range(240)]"),
    "chunks": ("tensor", "[whole.chunk(4, dim=1)]"),
    "batches": ("table", "whole.to_batches(2**14)"),
    "parts_of_a_buffer": ("buffer", "[whole[n : n + 2**17] for n in range(0, 2 * MiB, 2**17)]"),
}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    pytest.importorskip("torch")
    pytest.importorskip("pyarrow")
    suite = Suite(tmp_path_factory.mktemp("views"))
    loops = (
        LOOP.format(name=name, whole=whole, views=views) for name, (whole, views) in (FAULTS | WHOLE).items()
    )
    suite.write(PRELUDE + "".join(loops))
    return suite.measure()


@pytest.mark.parametrize("name", FAULTS)
def test_views_that_overlap_keep_more_than_they_show(result, name):
    finding = result.finding("accumulation", subject=f"test_it.py::test_{name}")
    assert finding["holder"].startswith("local kept[") and "Keep a copy" in finding["remedy"]


@pytest.mark.parametrize("name", WHOLE)
def test_views_that_cover_their_storage_are_whole_results(result, name):
    assert result.test(f"::test_{name}")["outcome"] == "passed"
    assert result.findings(subject=f"test_it.py::test_{name}") == [], result.out


def test_views_are_found_beside_larger_whole_results_in_one_list(suite):
    suite.write("""
        def test_it():
            results = []
            for _ in range(30):
                whole = np.ones(2 * MiB, np.uint8)
                results.append((whole, np.ones(MiB, np.uint8)[:10]))
    """)
    assert "not a view" in suite.measure().finding("accumulation")["remedy"]
