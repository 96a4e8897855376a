"""Whose code a file is."""

from pathlib import Path

import pytest

from pytest_hostmem._host.ownership import Owner, Ownership


def test_what_pip_installed_into_a_folder_is_a_library_and_its_neighbours_are_not(tmp_path, monkeypatch):
    (tmp_path / "tensors-1.0.dist-info").mkdir()
    (tmp_path / "tensors-1.0.dist-info/RECORD").write_text("tensors/core.py,sha256=x,1\nsingle.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    names = ("tensors/core.py", "single.py", "tensors/own.py", "app/tensors/core.py")
    owners = [Ownership(str(tmp_path)).of(str(tmp_path / name)) for name in names]
    assert owners == [Owner.LIBRARY, Owner.LIBRARY, Owner.USER, Owner.USER]


def test_a_module_that_torch_compile_wrote_is_torchs_wherever_its_cache_is(tmp_path):
    codecache = pytest.importorskip("torch._inductor.codecache")
    _, _, written = codecache.get_path(codecache.code_hash("pass"), "py")
    moved = tmp_path.joinpath(*Path(written).parts[-2:])
    owners = [Ownership(str(tmp_path)).of(str(file)) for file in (written, moved, tmp_path / moved.name)]
    assert owners == [Owner.LIBRARY, Owner.LIBRARY, Owner.USER]


def test_so_is_one_that_torch_geometric_wrote_from_a_template(tmp_path):
    names = ("torch_geometric.nn.conv.gat_conv_GATConv_propagate_nbbcz11k.py", "torch_geometric.py")
    assert [Ownership(str(tmp_path)).of(str(tmp_path / name)) for name in names] == [
        Owner.LIBRARY,
        Owner.USER,
    ]
