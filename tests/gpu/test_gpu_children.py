"""Ranks in processes of their own, on a real card."""

import pytest
from gpu_harness import gpu_mib, needs, needs_gpu, run
from harness import Suite, with_startup_file

pytestmark = [needs_gpu, needs("torch", "cupy")]

SUITE = """
    import concurrent.futures, torch

    SPAWN = torch.multiprocessing.get_context("spawn")
    KEPT = []

    def large(rank, together):
        data = torch.ones(512 * MiB, dtype=torch.uint8, device="cuda")  # the tensor
        staging = torch.empty(64 * MiB, dtype=torch.uint8, pin_memory=True)  # the staging
        together.wait()

    def small(rank, together):
        layer = torch.nn.Linear(1024, 1024).cuda()
        layer(torch.ones(8, 1024, device="cuda")).sum().backward()
        assert layer.weight.grad.sum().item()
        together.wait()

    @pytest.mark.hostmem(gpu="100 MiB", pinned="100 MiB")
    def test_large(): torch.multiprocessing.spawn(large, (SPAWN.Barrier(2),), nprocs=2)

    @pytest.mark.hostmem(gpu="64 MiB", pinned="1 MiB", gpu_retained=0)
    def test_small(): torch.multiprocessing.spawn(small, (SPAWN.Barrier(2),), nprocs=2)

    def clean():
        torch.ones(128 * MiB, dtype=torch.uint8, device="cuda")

    def keeps():
        KEPT.append(torch.ones(32 * MiB, dtype=torch.uint8, device="cuda"))  # the leak

    def with_cupy():
        import cupy
        cupy.empty(200 * MiB, "u1")  # in CuPy

    @pytest.fixture(scope="module")
    def worker():
        with concurrent.futures.ProcessPoolExecutor(1, SPAWN) as pool:
            pool.submit(clean).result()
            yield lambda job: pool.submit(job).result()

    @pytest.mark.hostmem(gpu="150 MiB", gpu_retained=0)
    @pytest.mark.parametrize("job", [clean, keeps])
    def test_job(worker, job): worker(job)

    @pytest.mark.hostmem(gpu="100 MiB")
    def test_cupy(worker): worker(with_cupy)

    @pytest.mark.hostmem(gpu="1 GiB")
    def test_workers_forked_beside_a_context():
        torch.ones(1, device="cuda")
        list(torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=lambda batch: time.sleep(0.3)))
"""


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("ranks"))
    suite.write(SUITE)
    result = run(suite, "-o", "hostmem_unmeasured=fail", env=with_startup_file(suite.path), timeout=300)
    result.line_of = suite.line_of
    return result


@pytest.mark.parametrize(
    ("name", "budget", "size", "line"),
    [
        ("large", "gpu", 1024, "# the tensor"),
        ("large", "pinned", 128, "# the staging"),
        ("job[keeps]", "gpu_retained", 32, "# the leak"),
        ("cupy", "gpu", 200, "# in CuPy"),
    ],
)
def test_budgets_that_children_break(result, name, budget, size, line):
    broken = result.finding("budget", subject=f"test_it.py::test_{name}", budget=budget)
    assert (broken["bytes"], broken["site"]["line"]) == (gpu_mib(size), result.line_of(line)), result.out


def test_each_rank_has_its_share(result):
    ranks = {child["role"]: child["gpu_peak"] for child in result.test("test_large")["child_processes"]}
    assert ranks == {"rank 0": gpu_mib(512), "rank 1": gpu_mib(512)}


@pytest.mark.parametrize("name", ["small", "job[clean]", "workers_forked_beside_a_context"])
def test_contexts_workspaces_and_caches_break_none(result, name):
    test = result.test(f"test_{name}")
    assert test["outcome"] == "passed", (test["gpu_sites"], test["lower_bounds"], result.out)
