"""Growth on a tmpfs and in child processes, on made-up records."""

import pytest
from harness import MiB
from records import judged, keeper, sweep

from pytest_hostmem._model.holder import Holder
from pytest_hostmem._model.records import Kept, Segment

SIZE = 8 * MiB


@pytest.mark.parametrize(("memory", "said"), [("tmpfs", "/dev/shm/a.npy"), ("children", "left running")])
def test_memory_outside_the_process_grows_too(memory, said):
    kept = Kept(**{memory: 16 * MiB}, tmpfs_file="/dev/shm/a.npy")
    (finding,) = judged(*sweep([kept] * 4), strict=True).findings
    assert (finding.kind, finding.memory, finding.bytes, finding.failed) == ("growth", memory, 16 * MiB, True)
    assert said in finding.message
    assert judged(*sweep([kept] * 4, budgets={"growth": MiB})).findings[0].budget == "growth"
    assert judged(*sweep([kept, Kept(**{memory: -16 * MiB})] * 4)).findings == ()
    assert judged(*sweep([kept, *[Kept()] * 4])).findings == ()


def test_a_segment_is_not_told_again_as_a_file_on_a_tmpfs():
    tests = [
        keeper(f"t[{n}]", Kept(tmpfs=SIZE), segments=(Segment(f"/dev/shm/{n}", SIZE),)) for n in range(4)
    ]
    assert [finding.kind for finding in judged(*tests).findings] == ["shared_memory"]


@pytest.mark.parametrize(("counts", "fails"), [((1, 2, 3, 4, 5), True), ((1, 2, 2, 2, 2), False)])
def test_only_children_that_become_more_fail_a_strict_run(counts, fails):
    (finding,) = judged(*sweep(Kept(children=SIZE, child_count=n) for n in counts), strict=True).findings
    assert (finding.failed, "left running" in finding.message) == (fails, fails)
    assert ("rose from 1 to 5" in finding.message) == fails


@pytest.mark.parametrize(("held", "named"), [(SIZE, "m.BATCHES[0]"), (SIZE // 8, None)])
def test_who_maps_a_small_part_of_the_files_is_not_their_holder(held, named):
    kept = Kept(tmpfs=SIZE, tmpfs_holder=Holder("m.BATCHES[0]", "m.BATCHES", held))
    assert [finding.holder for finding in judged(*sweep([kept] * 5)).findings] == [named]


@pytest.mark.parametrize(
    ("name", "cure"), [("torch_71_8215_0", "drop the shared"), ("torch_model.pt", "Delete")]
)
def test_only_torchs_own_files_need_no_deleting(name, cure):
    (finding,) = judged(*sweep([Kept(tmpfs=SIZE, tmpfs_file=f"/dev/shm/{name}")] * 5)).findings
    assert cure in finding.remedy
