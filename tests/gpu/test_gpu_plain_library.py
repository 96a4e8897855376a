"""A CUDA C++ library, which has no allocator to ask."""

import pytest
from gpu_harness import calls, gpu_mib, needs_gpu, retained, run, summary
from harness import MiB, Suite

pytestmark = needs_gpu

SOURCE = """
from plain import holding_the_gil, lib
KEPT = []

def test_first():
    KEPT.append(lib.device_alloc(64 * MiB))
    block = lib.device_alloc(192 * MiB)
    lib.device_free(block)

def test_pinned():
    blocks = [lib.pinned_alloc(size) for size in (129 * MiB, 3 * MiB + 5, MiB)]
    for block in blocks:
        lib.pinned_free(block)

def test_shared_mapping():
    import mmap
    with mmap.mmap(-1, 64 * MiB) as shared:
        shared.write(bytes(64 * MiB))
        time.sleep(0.1)

def test_spike():
    lib.device_free(lib.device_alloc(512 * MiB))

def test_registered():
    array = np.ones(10 * MiB + 3, np.uint8)
    lib.host_register(array.ctypes.data, array.size)
    lib.copy(array.ctypes.data, KEPT[0], array.size)
    lib.host_unregister(array.ctypes.data)

def test_copies():
    pageable, pinned = np.ones(32 * MiB, np.uint8).copy(), lib.pinned_alloc(32 * MiB)
    for _ in range(5):
        lib.copy(pageable.ctypes.data, KEPT[0], 3 * MiB)
    lib.copy(pinned, KEPT[0], 7 * MiB)
    lib.copy(KEPT[0], pageable.ctypes.data, 11 * MiB)
    lib.copy(KEPT[0], KEPT[0] + 32 * MiB, 13 * MiB)
    lib.copy_rows(pageable.ctypes.data, KEPT[0], 1024, 100)
    lib.copy_cube(pageable.ctypes.data, KEPT[0], 64)
    lib.pinned_free(pinned)

def test_worker_under_the_gil():
    array = np.empty(64 * MiB, np.uint8)
    address = array.ctypes.data
    for _ in range(20):
        holding_the_gil.copy_on_worker(address, KEPT[0], 64 * MiB)

def test_oddly_named_readback():
    array = np.empty(64 * MiB, np.uint8)
    lib.copy(array.ctypes.data, KEPT[0], 64 * MiB)  # fills the pages
    time.sleep(0.05)

def test_async_pool():
    lib.async_alloc_and_free(512 * MiB)

def test_exported():
    KEPT.append(lib.export_and_free(128 * MiB))

def test_exported_and_closed():
    os.close(lib.export_and_free(128 * MiB))

@pytest.fixture
def descriptors():
    yield (opened := [])
    os.close(*opened)

@pytest.mark.xfail
def test_closed_in_teardown_after_a_failure(descriptors):
    descriptors.append(lib.export_and_free(128 * MiB))
    assert False

@pytest.fixture(scope="module")
def wide():
    return lib.device_alloc(300 * MiB), lib.pinned_alloc(20 * MiB)

def test_with_wide_fixture(wide):
    pass

@pytest.mark.parametrize("case", range(6))
def test_leak(case):
    lib.device_alloc(16 * MiB)
    lib.pinned_alloc(8 * MiB)
"""


def measured(tmp_path_factory, library, *options):
    suite = Suite(tmp_path_factory.mktemp("plain"))
    suite.write(library, "plain.py")
    suite.write(SOURCE)
    result = run(suite, *options, timeout=120)
    assert result.code == 0, result.out
    result.line_of = suite.line_of
    return result


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory, plain_library):
    return measured(tmp_path_factory, plain_library)


@pytest.fixture(scope="module")
def traced(tmp_path_factory, plain_library):
    return measured(tmp_path_factory, plain_library, "--hostmem-cuda")


@pytest.fixture(params=["wrapped", "traced"])
def either(request):
    return request.getfixturevalue(request.param)


def test_the_context_is_warm_up_and_the_first_allocations_are_not(either):
    first = either.test("test_first")
    assert first["gpu_peak"] == gpu_mib(256)
    assert retained(first) == gpu_mib(64)
    assert first["device"]["gpu_warmup"] > 100 * MiB
    assert first["retained"] < 4 * MiB


def test_pinned_bytes_equal_the_planted_ones(either):
    assert either.test("test_pinned")["pinned_peak"] == 133 * MiB + 5
    assert either.test("test_pinned")["device"]["pinned_retained"] == 0


def test_an_ordinary_shared_mapping_is_not_pinned(either):
    assert either.test("test_shared_mapping")["pinned_peak"] == 0


def test_the_drivers_pool_is_cache(either):
    assert retained(either.test("test_async_pool")) == gpu_mib(0)


def test_a_wide_fixture_is_not_charged_to_its_first_test(either):
    test = either.test("test_with_wide_fixture")
    assert (test["gpu_peak"], test["pinned_peak"]) == (0, 0)
    (scope,) = [scope for scope in either.run["scopes"] if scope["name"] == "wide"]
    assert (scope["gpu_peak"], scope["pinned_peak"]) == (gpu_mib(300), 20 * MiB)


def test_leaks_are_native_growth(either):
    assert either.finding("growth", memory="gpu", cause="native")["bytes"] == gpu_mib(16)
    assert either.finding("growth", memory="pinned", cause="native")["bytes"] == 8 * MiB


def test_a_leak_has_its_line(either):
    assert either.finding("growth", memory="gpu")["site"]["line"] == either.line_of("alloc(16 * MiB)")


def test_no_spike_is_missed(either):
    assert either.test("test_spike")["gpu_peak"] == gpu_mib(512)


def test_registration_pins_and_makes_a_copy_not_pageable(traced):
    test = traced.test("test_registered")
    assert test["pinned_peak"] == 10 * MiB + 3
    assert (test["device"]["pinned_allocations"], test["device"]["pageable_readback"]) == (1, 0)


def test_copies_have_direction_bytes_kind_and_line(traced):
    test, line = traced.test("test_copies"), traced.line_of
    assert summary(calls(test, "device_to_host", pageable=True)) == [
        (line("KEPT[0], 3 * MiB"), 5, 15 * MiB),
        (line("copy_rows"), 1, 102400),
        (line("copy_cube"), 1, 64**3),
    ]
    assert summary(calls(test, "device_to_host", pageable=False)) == [(line("7 * MiB"), 1, 7 * MiB)]
    assert summary(calls(test, "host_to_device", pageable=True)) == [(line("11 * MiB"), 1, 11 * MiB)]
    assert summary(calls(test, "device_to_device")) == [(line("13 * MiB"), 1, 13 * MiB)]
    assert not any(line["approximate"] for line in test["device"]["calls"])


def test_a_worker_copies_while_the_extension_holds_the_gil(traced):
    test = traced.test("test_worker_under_the_gil")
    assert test["device"]["pageable_readback"] == 20 * 64 * MiB
    largest = calls(test, "device_to_host")[0]
    assert (largest["site"]["line"], largest["approximate"]) == (traced.line_of("copy_on_worker"), True)


def test_a_real_copy_makes_a_readback_whatever_its_name(traced):
    site = traced.test("test_oddly_named_readback")["sites"][0]
    assert (site["category"], site["line"]) == ("readback", traced.line_of("fills the pages"))


def test_an_open_descriptor_keeps_freed_memory(traced):
    finding = traced.finding("gpu_unreleased")
    assert (finding["subject"], finding["bytes"]) == ("test_it.py::test_exported", 128 * MiB)
    assert "close the descriptor" in finding["remedy"]
