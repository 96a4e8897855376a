"""What is said when a real card runs out."""

from gpu_harness import gpu_mib, needs, needs_gpu, run

pytestmark = [needs_gpu, needs("torch")]


def test_the_cause_the_lines_and_the_holders(suite):
    suite.write("""
        import torch
        MASKS, KEPT = [], []

        def empty(mib): return torch.empty(mib * MiB, dtype=torch.uint8, device="cuda")

        def test_starts():
            torch.cuda.set_per_process_memory_fraction(1024 * MiB / torch.cuda.mem_get_info()[1])

        def test_pins():
            for mib in (200, 300, 400):
                torch.empty(mib * MiB, dtype=torch.uint8, device="cuda")
                fill = [empty(each - 2) for each in (200, 300) if each < mib]
                MASKS.append(torch.zeros(2 * MiB, dtype=torch.uint8, device="cuda"))
                del fill

        def test_fragmented(): empty(500)

        def test_keeps():
            MASKS.clear()
            torch.cuda.empty_cache()
            KEPT.append(torch.ones(600 * MiB, dtype=torch.uint8, device="cuda"))

        def test_crowded():
            batch = empty(100)
            empty(500)

        def test_greedy(): empty(4096)
    """)
    result = run(suite)
    found = {each["subject"].rpartition("::")[2]: each for each in result.findings("out_of_memory")}
    assert "fragmentation left no room for 500 MiB" in found["test_fragmented"]["message"], result.out
    pin = result.test("test_fragmented")["full_card"]["pins"][0]
    assert (pin["count"], pin["segments"], pin["holes"]) == (3, 3, gpu_mib(894))
    assert (pin["site"]["line"], pin["holder"]["group"]) == (suite.line_of("MASKS.append"), "test_it.MASKS")
    assert pin["earlier_test"] == "test_it.py::test_pins"
    for said in ("live tensors left no room", "held by test_it.KEPT", "held by test_crowded's local batch"):
        assert said in found["test_crowded"]["message"]
    assert "more than it could ever have had" in found["test_greedy"]["message"]


@needs("jax")
def test_jaxs_live_arrays(suite):
    suite.write("""
        import jax.numpy as jnp
        KEPT = []

        def ones(): return jnp.ones(int(jnp.ones(1).device.memory_stats()["bytes_limit"] * 0.6), "u1")

        def test_keeps(): KEPT.append(ones().block_until_ready())

        def test_runs_out(): ones().block_until_ready()
    """)
    result = run(suite, env={"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.01"})
    assert result.finding("out_of_memory")["holder"].startswith("test_it.KEPT"), result.out
