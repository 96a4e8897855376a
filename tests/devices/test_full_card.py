"""What is said when a card runs out. A real run, on the stand-ins of fake_card/."""

import shutil

import pytest
from harness import MiB
from test_fake_card import HAS_A_DRIVER, SOURCES, libraries, measure  # noqa: F401

from pytest_hostmem._devices.torch_segments import refusal_in
from pytest_hostmem._model.full_card import Refusal

SUITE = """
    import segments
    from segments import empty
    MASKS, KEPT = [], []

    @pytest.mark.parametrize("mib", [200, 300, 400])
    def test_pins(mib):
        empty(mib * MiB)
        MASKS.append(empty(2 * MiB))

    def test_fragmented(): empty(500 * MiB)

    def test_keeps():
        MASKS.clear()
        KEPT.append(empty(600 * MiB))

    def test_crowded():
        batch = empty(100 * MiB)
        empty(500 * MiB)

    def test_temporaries():
        KEPT.clear()
        [empty(300 * MiB) for _ in range(4)]

    def test_greedy(): empty(4096 * MiB)

    def test_shares_the_card():
        segments.taken_by_others = 900 * MiB
        empty(400 * MiB)
"""


@pytest.fixture(scope="module")
def result(measure, libraries):  # noqa: F811
    pytest.importorskip("torch")
    shutil.copy(SOURCES / "segments.py", libraries / "site-packages")
    (libraries / "libc10.so").unlink()  # torch brings the real one
    return measure(SUITE, conftest="import torch\n" + HAS_A_DRIVER)


def finding(result, name):
    return result.finding("out_of_memory", subject=f"test_it.py::{name}")


def test_fragmentation_names_the_blocks_that_pin_the_segments(result):
    found = finding(result, "test_fragmented")
    for said in (
        "fragmentation left no room for 500 MiB",
        "3 blocks of 6 MiB in all pin 3 segments of 900 MiB in all, with 894 MiB free",
        f"allocated at test_it.py:{result.line_of('MASKS.append')}",
        "during test_pins[200] and 2 later tests",
        "held by test_it.MASKS",
    ):
        assert said in found["message"] and said in result.out.partition("who held the GPU's memory")[2]
    assert found["holder"].startswith("test_it.MASKS") and "expandable_segments" in found["remedy"]


def test_live_tensors_have_their_holders_also_among_the_tests_locals(result):
    found = finding(result, "test_crowded")
    own, _, earlier = found["message"].partition("600 MiB in tensors from earlier tests")
    assert "live tensors left no room" in own and "held by test_crowded's local batch" in own
    assert "during test_keeps" in earlier and "test_it.KEPT" in found["remedy"]


def test_temporaries_that_the_error_has_freed_still_count(result):
    message = finding(result, "test_temporaries")["message"]
    assert "900 MiB in live tensors" in message and "empty(300 * MiB)" in message.partition("at its peak")[2]


def test_no_tensor_is_blamed_for_a_request_or_a_neighbour(result):
    greedy, shares = finding(result, "test_greedy"), finding(result, "test_shares_the_card")
    assert "more than it could ever have had" in greedy["message"]
    assert "900 MiB outside torch" in shares["message"] and "--hostmem-fit-gpu" in shares["remedy"]
    assert greedy["holder"] is shares["holder"] is None


def test_a_fraction_of_the_card_and_private_pools_in_torchs_message():
    message = (
        "CUDA out of memory. Tried to allocate 1.50 GiB. GPU 1 has a total capacity of 80.00 GiB of which 70.00 GiB "
        "is free. Including non-PyTorch memory, this process has 2.50 GiB memory in use. 2.00 GiB allowed; Of the "
        "allocated memory 1.00 GiB is allocated by PyTorch, with 20.00 MiB allocated in private pools (e.g., CUDA "
        "Graphs), and 0 bytes is reserved by PyTorch but unallocated."
    )
    assert refusal_in(message) == (1, Refusal(1536 * MiB, 1024 * MiB, 0, 1024 * MiB, 2048 * MiB, 0))
    assert refusal_in("Out of memory allocating 1,024 bytes") is None
