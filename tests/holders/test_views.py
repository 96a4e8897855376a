"""A view is a fault only if nothing wants the rest of its storage."""

import pytest

# What each turn keeps of `batch`, which has 64 rows.
WHOLE = {
    "rows": "kept.extend(batch)",
    "halves": "kept.append(batch[:32]), others.append(batch[32:])",
    "label_and_features": "kept.append(batch[:, 0]), others.append(batch[:, 1:])",
    "row_and_whole": "kept.append(batch[0]), others.append(batch)",
    "record": "kept.append({'first': batch[0], 'all': batch})",
}
PARTS = {
    "few_rows": "kept.extend(batch[:4])",
    "third": "kept.append(batch[:20])",
    "two_rows": "kept.append(batch[0]), others.append(batch[1])",
}
BATCHES = {
    "array": "np.ones((64, 2048))",
    "tensor": "torch.ones(64, 4096)",
    "converted": "torch.ones(64, 4096).numpy()",
}
LOOP = """
def test_{name}():
    kept, others = [], []
    for _ in range(16):
        batch = {batch}
        {keep}
"""
LOOPS = {
    f"{way}_of_{kind}": {"batch": batch, "keep": keep}
    for way, keep in (WHOLE | PARTS).items()
    for kind, batch in BATCHES.items()
} | {
    "pieces_of_bytes": {
        "batch": "memoryview(bytearray(b'x') * MiB)",
        "keep": "kept.extend(batch[at : at + 4096] for at in range(0, MiB, 4096))",
    },
    "start_of_bytes": {
        "batch": "memoryview(bytearray(b'x') * MiB)",
        "keep": "kept.append(batch[: MiB // 4])",
    },
}


def test_only_the_loops_that_keep_a_part_are_findings(suite):
    pytest.importorskip("torch")
    suite.write("import torch\n" + "".join(LOOP.format(name=name, **loop) for name, loop in LOOPS.items()))
    findings = suite.measure().findings("accumulation")
    assert {each["subject"].partition("::test_")[2] for each in findings} == {
        "start_of_bytes",
        *(f"{way}_of_{kind}" for way in PARTS for kind in BATCHES),
    }
    assert all("Keep a copy of the slice" in each["remedy"] for each in findings)
