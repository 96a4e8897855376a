"""xdist workers, ranks, child processes and shared memory."""

import json
import sys
from pathlib import Path

import pytest
from harness import MiB, mib

BIN = Path(sys.executable).parent

SWEEPS = """
    KEPT = []

    @pytest.mark.hostmem(growth="1 MiB")
    @pytest.mark.parametrize("n", range(8))
    def test_leak(n):
        KEPT.append(np.ones(16 * MiB, np.uint8))

    @pytest.mark.hostmem(peak="24 MiB")
    @pytest.mark.parametrize("size", [8, 48])
    def test_peak(size):
        np.ones(size * MiB, np.uint8)

    ONCE = []

    @pytest.mark.parametrize("n", range(6))
    def test_fills_a_cache_once(n):
        if not ONCE:
            ONCE.append(np.ones(16 * MiB, np.uint8))
"""


@pytest.mark.parametrize("mode", ["load", "loadscope", "loadfile", "loadgroup", "worksteal", "each"])
def test_xdist_gives_the_same_verdicts(suite, mode):
    suite.write(SWEEPS)
    result = suite.measure("-p", "xdist", "-n2", f"--dist={mode}")
    copies = 2 if mode == "each" else 1
    assert result.counts == {"passed": 15 * copies, "failed": copies + 1}
    assert len(result.tests) == 16 * copies
    assert {test["worker"] for test in result.tests} <= {"gw0", "gw1"}
    assert (result.finding("growth")["bytes"], result.finding("growth")["failed"]) == (
        mib(16, within=1),
        True,
    )
    assert {finding["subject"] for finding in result.findings("budget")} == {"test_it.py::test_peak[48]"}


def test_a_crashed_worker_loses_nothing(suite):
    suite.write("""
        import signal
        HELD = []

        @pytest.mark.parametrize("n", range(5))
        def test_it(n):
            HELD.append(np.ones(32 * MiB, np.uint8))
            if n == 3:
                time.sleep(0.05)
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    result = suite.measure("-p", "xdist", "-n1")
    assert result.counts == {"passed": 4, "failed": 1}
    assert [test["outcome"] for test in result.tests] == ["passed"] * 3 + ["killed", "passed"]
    assert "still held 96 MiB" in result.finding("killed")["message"]


LAUNCHERS = {
    "mpirun": ["-n", "2", sys.executable],
    "torchrun": ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_have_their_own_files_and_one_report(suite, launcher):
    if not (BIN / launcher).exists():
        pytest.skip(f"{launcher} is not installed")
    suite.write("""
        RANK = int(os.environ.get("RANK") or os.environ["PMI_RANK"])
        def test_reduce():
            np.ones((40 + 80 * RANK) * MiB, np.uint8)
    """)
    pytest_command = ["-m", "pytest", "-p", "hostmem", "--hostmem-json=run.json"]
    launched = suite.command(BIN / launcher, *LAUNCHERS[launcher], *pytest_command)
    assert launched.code == 0, launched.out
    for files in (["run.rank0.json", "run.rank1.json"], []):
        suite.hostmem("report", *files, "--json", "merged.json")
        merged = json.loads((suite.path / "merged.json").read_text())
        assert [(test["worker"], test["peak"]) for test in merged["tests"]] == [
            ("rank0", mib(40)),
            ("rank1", mib(120)),
        ]
        assert [(finding["kind"], finding["worker"]) for finding in merged["findings"]] == [
            ("outlier", "rank1")
        ]


@pytest.mark.parametrize(("tasks", "name"), [("4", "run.rank2.json"), ("1", "run.json")])
def test_slurm_variables(suite, tasks, name):
    suite.write("def test_it(): pass", prelude="")
    step = {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": tasks, "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
    suite.pytest("--hostmem-json=run.json", env=step)
    assert [file.name for file in suite.path.glob("*.json")] == [name]


@pytest.mark.alone
def test_children_count_shared_pages_once(suite):
    suite.write("""
        import multiprocessing, subprocess
        INHERITED = np.ones(256 * MiB, np.uint8)

        def work(barrier):
            own = np.ones(64 * MiB, np.uint8)
            INHERITED.sum()
            barrier.wait()
            time.sleep(0.5)

        @pytest.mark.hostmem(children="100 MiB")
        @pytest.mark.parametrize("count", [0, 1, 2])
        def test_forked(count):
            context = multiprocessing.get_context("fork")
            barrier = context.Barrier(count or 1)
            workers = [context.Process(target=work, args=[barrier]) for _ in range(count)]
            [worker.start() for worker in workers]
            [worker.join() for worker in workers]

        def test_spawned():
            subprocess.run([sys.executable, "-c", "import time; a = bytearray(96 << 20); time.sleep(0.5)"])

        def test_many_short_ones():
            for _ in range(100):
                subprocess.run(["true"])
    """)
    result = suite.measure()
    assert [test["children_peak"] for test in result.tests] == [
        0,
        *(mib(size, within=18) for size in (72, 144, 100, 0)),
    ]
    assert result.finding("budget")["subject"] == "test_it.py::test_forked[2]"


@pytest.mark.alone
def test_loader_workers_copy_a_list_but_not_an_array(suite):
    pytest.importorskip("torch")
    suite.write("""
        import torch

        class Lengths(torch.utils.data.Dataset):
            def __init__(self, rows): self.rows = rows
            def __len__(self): return 2
            def __getitem__(self, index):
                total = sum(map(len, self.rows))
                time.sleep(0.3)
                return total

        @pytest.mark.parametrize("kind", [list, np.array])
        def test_scan(kind):
            rows = kind([b"%0480d" % n for n in range(200_000)])
            list(torch.utils.data.DataLoader(Lengths(rows), batch_size=None, num_workers=2))
    """)
    as_list, as_array = (test["children_peak"] for test in suite.measure().tests)
    assert as_list - as_array == mib(200, within=30)


def test_a_slow_poll_that_a_new_process_spoils_is_soon_repeated(suite):
    suite.write(
        """
        import time
        from pytest_hostmem._host.children import Children

        def held(self, read=Children.held, polls=[]):
            polls.append(None)
            return time.sleep(0.2) if len(polls) == 1 else read(self)

        Children.held = held
        """,
        "conftest.py",
    )
    suite.write("""
        import subprocess

        def test_it():
            subprocess.run([sys.executable, "-Sc", "import time; data = b'x' * 2**26; time.sleep(2)"])
    """)
    assert suite.measure().tests[0]["children_peak"] == mib(68, within=8)


def test_shared_memory_that_is_left_behind(suite):
    suite.write("""
        from multiprocessing import shared_memory

        @pytest.mark.parametrize("unlink", [False, True])
        def test_it(unlink):
            segment = shared_memory.SharedMemory(create=True, size=32 * MiB)
            np.frombuffer(segment.buf, np.uint8)[:] = 1
            segment.close()
            if unlink:
                segment.unlink()
    """)
    finding = suite.measure().finding("shared_memory")
    assert (finding["subject"], finding["bytes"]) == ("test_it.py::test_it[False]", 32 * MiB)
    assert finding["holder"].startswith("/dev/shm/")
