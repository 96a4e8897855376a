import psutil
import pytest
from harness import MiB

from pytest_hostmem._host import cgroup

NO_LIMIT_V1 = 9223372036854771712


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroup, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroup, "_MOUNT", tmp_path)
    return lay_out


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 96 * MiB}),
        ("0::/job/step", {"job/step/memory.max": 200 * MiB, "job/step/memory.high": 96 * MiB}),
        ("0::/job/step", {"job/step/memory.high": "max", "job/memory.high": 96 * MiB}),
        ("0::/", {"memory.max": 96 * MiB, "memory.high": 200 * MiB}),
        (
            "5:cpu:/other\n4:memory:/job",
            {"memory/job/memory.limit_in_bytes": 96 * MiB, "other/memory.max": 1},
        ),
        (
            "4:memory:/pod/container",  # of which the container sees only its own, at the mount's top
            {
                "memory/memory.limit_in_bytes": NO_LIMIT_V1,
                "memory/memory.stat": f"rss 4096\nhierarchical_memory_limit {96 * MiB}\ntotal_rss 4096",
            },
        ),
    ],
)
def test_the_ceiling_is_the_tightest_limit(lay_out, membership, files):
    lay_out(membership, files)
    assert cgroup.memory_ceiling() == 96 * MiB


@pytest.mark.parametrize("membership", ["", "garbage", "0::/", "4:memory:/"])
def test_without_a_limit_the_ceiling_is_the_machines_memory(lay_out, membership):
    lay_out(
        membership, {"memory.max": "max", "memory/memory.stat": f"hierarchical_memory_limit {NO_LIMIT_V1}"}
    )
    assert cgroup.memory_ceiling() == psutil.virtual_memory().total


def test_oom_kills_are_not_confused_with_their_neighbours(lay_out):
    lay_out("4:memory:/", {"memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3"})
    assert cgroup.oom_kills(cgroup.oom_counter()) == 3
