"""Ranks in processes of their own, on a real card."""

from gpu_harness import gpu_mib, needs, needs_gpu, run
from harness import with_startup_file

pytestmark = [needs_gpu, needs("torch")]


def test_budgets_cover_two_spawned_ranks(suite):
    suite.write("""
        import torch

        def on_the_card(rank, together):
            data = torch.ones(512 * MiB, dtype=torch.uint8, device="cuda")  # the tensor
            together.wait()

        def pins(rank, together):
            data = torch.empty(64 * MiB, dtype=torch.uint8, pin_memory=True)
            time.sleep(2)

        def on_the_host(rank, together):
            assert torch.cuda.is_available()
            time.sleep(2)

        def spawn(rank):
            torch.multiprocessing.spawn(rank, (torch.multiprocessing.get_context("spawn").Barrier(2),), nprocs=2)

        @pytest.mark.hostmem(gpu="100 MiB")
        def test_tensors(): spawn(on_the_card)

        @pytest.mark.hostmem(pinned="1 MiB")
        def test_pinned(): spawn(pins)

        @pytest.mark.hostmem(gpu="100 MiB")
        def test_only_asks(): spawn(on_the_host)

        @pytest.mark.hostmem(gpu="100 MiB")
        def test_workers_forked_beside_a_context():
            torch.ones(1, device="cuda")
            list(torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=lambda batch: time.sleep(0.3)))
    """)
    result = run(suite, "--hostmem-strict", env=with_startup_file(suite.path), timeout=300)
    broken = result.finding("budget", subject="test_it.py::test_tensors")
    assert (broken["bytes"], broken["site"]["line"]) == (gpu_mib(1024), suite.line_of("# the tensor"))
    ranks = {child["role"]: child["gpu_peak"] for child in result.test("test_tensors")["child_processes"]}
    assert ranks == {"rank 0": gpu_mib(512), "rank 1": gpu_mib(512)}
    assert [test["outcome"] for test in result.tests] == ["failed", "failed", "passed", "passed"], result.out
