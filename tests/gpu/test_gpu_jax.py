import pytest
from gpu_harness import calls, gpu_mib, needs, needs_gpu, retained, run
from harness import MiB, Suite

pytestmark = [needs_gpu, needs("jax")]

SOURCE = """
import jax
import jax.numpy as jnp
CACHE = []
jax.devices()

def test_first():
    jnp.ones(512 * MiB, jnp.uint8).block_until_ready()

def test_inside_the_pool():
    array = jnp.ones(100 * MiB, jnp.uint8).block_until_ready()

def test_temporaries():
    jax.jit(lambda x: jnp.sort(x * 2)[::1024].sum())(jnp.ones(16 * MiB)).block_until_ready()

@pytest.mark.hostmem(pageable_readback=0)
def test_readback():
    array = jnp.ones(256 * MiB, jnp.uint8).block_until_ready()
    np.asarray(array)

@pytest.mark.parametrize("size", [3, 9, 21, 51, 131, 301, 601])
def test_clean(size):
    jax.device_put(np.ones(size * MiB, np.uint8)) + 1

@pytest.mark.parametrize("case", range(6))
def test_leak(case):
    CACHE.append(jnp.ones(24 * MiB, jnp.uint8))
"""


@pytest.fixture(scope="module", params=["--hostmem", "--hostmem-cuda"])
def result(request, tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("jax"))
    suite.write(SOURCE)
    result = run(suite, request.param, env={"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.05"})
    assert result.code == 0, result.out
    result.line_of = suite.line_of
    return result


def test_the_preallocated_pool_is_not_the_first_tests(result):
    first = result.test("::test_first")
    assert (first["gpu_peak"], retained(first)) == (gpu_mib(512), gpu_mib(0))
    assert first["retained"] < 16 * MiB
    assert result.test("test_inside_the_pool")["gpu_peak"] == gpu_mib(100)


def test_all_of_a_peak_has_its_line_also_inside_a_compiled_function(result):
    test = result.test("test_temporaries")
    on_the_line = [site["bytes"] for site in test["gpu_sites"] if site["line"] == result.line_of("jax.jit")]
    assert sum(on_the_line) == pytest.approx(test["gpu_peak"], rel=0.02)
    assert test["gpu_peak"] >= 128 * MiB


@pytest.mark.parametrize("allocator", ["cuda_async", "platform"])
def test_other_allocators(suite, allocator):
    suite.write("""
        import jax.numpy as jnp
        KEPT = []

        @pytest.mark.hostmem(gpu="64 MiB", gpu_retained="8 MiB")
        def test_first(): jnp.ones(1024).block_until_ready()

        @pytest.mark.hostmem(gpu_retained="16 MiB")
        def test_leaks(): KEPT.append(jnp.ones(32 * MiB).block_until_ready())
    """)
    env = {"XLA_PYTHON_CLIENT_ALLOCATOR": allocator, "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.02"}
    finding = run(suite, env=env).finding("budget")
    assert (finding["subject"], finding["bytes"]) == ("test_it.py::test_leaks", gpu_mib(128))
    assert "KEPT" in finding["holder"]


def test_a_copy_on_jaxs_own_thread_gets_the_users_line(result):
    test = result.test("test_readback")
    (copy,) = calls(test, "device_to_host")
    assert (copy["count"], copy["bytes"], copy["pageable"]) == (1, 256 * MiB, False)
    assert (copy["site"]["line"], copy["approximate"]) == (result.line_of("np.asarray(array)"), True)
    assert test["pinned_peak"] == sum(line["bytes"] for line in calls(test, "pinned_allocation")) == 256 * MiB


def test_only_the_leak_grows_on_the_device(result):
    (growth,) = [finding for finding in result.findings("growth") if finding["memory"] != "host"]
    assert result.findings("growth", cause="native") == []
    assert (growth["subject"], growth["cause"]) == ("test_it.py::test_leak", "live")
    assert growth["bytes"] == gpu_mib(24)
    assert "CACHE" in growth["holder"]
