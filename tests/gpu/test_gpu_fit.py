"""--hostmem-fit-gpu on a real card."""

from gpu_harness import needs, needs_gpu, run

pytestmark = [needs_gpu, needs("torch", "xdist")]


def test_a_sweep_that_runs_out_passes_once_its_workers_take_turns(suite):
    suite.write("""
        import torch

        @pytest.mark.parametrize("n", range(4))
        def test_it(n):
            total = torch.cuda.get_device_properties(0).total_memory
            block = torch.empty(total * 55 // 100, dtype=torch.uint8, device="cuda")
            time.sleep(0.3)
    """)
    options = ("-p", "xdist", "-n2")
    assert run(suite, *options).findings("out_of_memory")
    result = run(suite, *options, "--hostmem-fit-gpu=90%")
    assert result.counts == {"passed": 4}, result.out
    assert {each["source"] for each in result.run["admissions"]} == {"journal", "ran_out"}
    assert result.findings() == result.run["warnings"] == []
    assert all(0 <= (test["device"]["gpu_retained"] or 0) < 64 << 20 for test in result.tests)
