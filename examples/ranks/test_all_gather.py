"""An all-gather whose ranks are processes of their own. The memory is theirs, and so are the lines in the report.

pytest --hostmem examples/ranks          # the fault
FIX=1 pytest --hostmem examples/ranks    # the fix
"""

import os

import numpy as np
import pytest

from pytest_hostmem import compare

torch = pytest.importorskip("torch")

RANKS = 2


def comp_pcc(golden, calculated):
    """The fault: corrcoef makes two float64 copies of both tensors, in every rank."""
    return np.corrcoef(golden, calculated)[0, 1]


if os.environ.get("FIX"):
    comp_pcc = compare.pcc


def run_rank(rank, size, rendezvous):
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    golden = torch.rand(size, generator=torch.Generator().manual_seed(0))
    out = torch.empty(size)
    torch.distributed.all_gather(list(out.chunk(RANKS)), golden.chunk(RANKS)[rank])
    assert comp_pcc(golden, out) > 0.999
    torch.distributed.destroy_process_group()


@pytest.mark.hostmem(comparison="100 MiB")
def test_all_gather(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (8 << 20, tmp_path / "rendezvous"), nprocs=RANKS)
