import random

import pytest

from pytest_hostmem._report.short_ids import short_ids, terse


def of_one_sweep(*parameters):
    return short_ids([f"tests/test_a.py::test_x[{each}]" for each in parameters])


@pytest.mark.parametrize(
    ("parameters", "labels"),
    [
        (["arch=b0-n=1-tile", "arch=b0-n=2-tile"], ["n=1", "n=2"]),
        (["1-2", "2-1"], ["1-2", "2-1"]),
        (["dim=-1-a", "dim=-2-a"], ["dim=-1", "dim=-2"]),
        (["a--1", "a--2"], ["-1", "-2"]),
        (["a-1e-05", "a-1e-06"], ["1e-05", "1e-06"]),
        (["shape=(1, 32)-f32", "shape=(1, 64)-f32"], ["shape=(1, 32)", "shape=(1, 64)"]),
        (["cpu-bert-base-f32", "cpu-gpt2-f32"], ["bert-base", "gpt2"]),
        (["m=Config(tiled=True, kind=DRAM)", "m=Config(tiled=True, kind=L1)"], ["kind=DRAM", "kind=L1"]),
        (["a", "a-b"], ["a", "a-b"]),
        (["n=1-tile"], ["n=1-tile"]),
        (["n=1-tile", "n=1-tile", "n=2-tile"], ["n=1", "n=1", "n=2"]),
        ([], []),
    ],
)
def test_a_label_keeps_the_parameters_that_differ(parameters, labels):
    assert of_one_sweep(*parameters) == labels


def test_tests_of_one_file_keep_their_names_and_others_their_files():
    assert short_ids(["a.py::test_x", "a.py::Suite::test_y"]) == ["test_x", "Suite::test_y"]
    assert short_ids(["a.py::test_x", "b.py::test_x"]) == ["a.py::test_x", "b.py::test_x"]


@pytest.mark.parametrize(
    ("labels", "shorter"),
    [
        (["n=1-kind=BufferType.DRAM", "n=1.5-kind=BufferType.L1"], ["n=1-DRAM", "n=1.5-L1"]),
        (["tiled=True", "tiled=False"], ["tiled=True", "tiled=False"]),
        (["Input.TILE", "Output.TILE"], ["Input.TILE", "Output.TILE"]),
    ],
)
def test_a_word_loses_its_name_unless_that_tells_two_apart(labels, shorter):
    assert terse(labels) == shorter


def test_different_ids_never_share_a_label():
    rng = random.Random(0)
    for _ in range(2000):
        parameters = {
            "".join(rng.choices("ab-=(),]", k=rng.randrange(7))) for _ in range(rng.randrange(1, 5))
        }
        labels = of_one_sweep(*sorted(parameters))
        assert len(set(labels)) == len(parameters) and all(labels)
