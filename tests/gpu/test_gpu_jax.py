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
    time.sleep(0.2)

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
    assert result.test("test_inside_the_pool")["gpu_peak"] == gpu_mib(100)


def test_a_copy_on_jaxs_own_thread_gets_the_users_line(result):
    test = result.test("test_readback")
    (copy,) = calls(test, "device_to_host")
    assert (copy["count"], copy["bytes"], copy["pageable"]) == (1, 256 * MiB, False)
    assert (copy["site"]["line"], copy["approximate"]) == (result.line_of("np.asarray(array)"), True)
    assert test["pinned_peak"] == sum(line["bytes"] for line in calls(test, "pinned_allocation")) == 256 * MiB


def test_only_the_leak_grows_on_the_device(result):
    (growth,) = [finding for finding in result.findings("growth") if finding["memory"] != "host"]
    assert (growth["subject"], growth["cause"]) == ("test_it.py::test_leak", "live")
    assert growth["bytes"] == gpu_mib(24)
    assert "CACHE" in growth["holder"]
