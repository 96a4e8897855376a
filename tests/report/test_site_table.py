"""What a failure says about the sites of a peak."""

import pytest
from harness import MiB
from records import case, judged

from pytest_hostmem._model.place import Blocks, NativeFunction, Part, Site
from pytest_hostmem._report.terminal import summary
from pytest_hostmem._report.wording.sites import site_table


def run_over_budget(*sites, **fields):
    peak = sum(site.bytes for site in sites) / MiB
    return judged(case("t", peak, sites=sites, budgets={"peak": MiB}, **fields))


def test_what_lies_beneath_each_large_site():
    upcast = Part(
        512 * MiB, ("numpy.corrcoef", "numpy.cov"), None, (Blocks(4, 128 * MiB, "8 bytes × shape"),)
    )
    gelu = Part(200 * MiB, ("GPT2MLP.forward",), NativeFunction("libtorch_cpu.so", "at::native::gelu"))
    sparse = Part(100 * MiB, native=NativeFunction("libdev.so"), blocks=(Blocks(1, 400 * MiB),))
    (finding,) = run_over_budget(
        Site("comparison", 512 * MiB, "t.py", 9, "pcc(a, b)", "numpy.corrcoef", beneath=(upcast,)),
        Site("compute", 301 * MiB, "t.py", 7, "model(x)", beneath=(gelu, sparse, Part(MiB, ("tiny",)))),
        Site("input", 187 * MiB, "t.py", 5, "load()", approximate=True, beneath=(Part(187 * MiB),)),
    ).findings
    assert finding.message.splitlines()[1:] == [
        "  comparison  512 MiB  51%  t.py:9  pcc(a, b)  in numpy.corrcoef",
        "    - 4 × 128 MiB (8 bytes × shape)  in numpy.cov",
        "  compute     301 MiB  30%  t.py:7  model(x)",
        "    - 200 MiB  in GPT2MLP.forward > at::native::gelu (libtorch_cpu.so)",
        "    - 100 MiB out of 1 × 400 MiB  in libdev.so",
        "  input       187 MiB  19%  t.py:5  load()  (approximate)",
    ]


NUMPY = "_multiarray_umath.cpython-311-x86_64-linux-gnu.so"
ONE = (Blocks(1, 64 * MiB),)


@pytest.mark.parametrize(
    ("function", "frames", "native", "blocks", "row"),
    [
        ("numpy.ones", ("ones",), (NUMPY, "array_empty"), ONE, None),
        (
            "numpy.ones",
            ("ones",),
            (NUMPY, "array_empty"),
            (Blocks(1, 64 * MiB, "8 bytes × n"),),
            "1 × 64 MiB (8 bytes × n)",
        ),
        (None, (), ("libtorch_cpu.so", "at::native::clone"), (Blocks(8, 8 * MiB),), "8 × 8 MiB"),
        (
            None,
            ("ReLU.forward", "relu"),
            ("libtorch_cpu.so", "at::native::relu"),
            (),
            "64 MiB  in ReLU.forward",
        ),
        (
            "transformers.GPT2Model.forward",
            ("GPT2Model.forward", "GPT2MLP.forward"),
            ("libtorch_cpu.so", "torch::autograd::VariableType::addmm"),
            ONE,
            "1 × 64 MiB  in GPT2MLP.forward > aten::addmm (libtorch_cpu.so)",
        ),
        (None, (), ("_dev.cpython-312-aarch64-linux-gnu.so", "dev::f"), (), "64 MiB  in dev::f (_dev.so)"),
        (None, (), ("libopenblas64_p-r0-0cf96a72.3.23.dev.so", None), (), "64 MiB  in libopenblas64_p-r0.so"),
    ],
)
def test_a_row_says_only_what_the_users_line_does_not(function, frames, native, blocks, row):
    part = Part(64 * MiB, frames, NativeFunction(*native), blocks)
    rows = site_table([Site("compute", 64 * MiB, "t.py", 1, "f(x)", function, beneath=(part,))], 64 * MiB)
    assert rows[1:] == ([f"    - {row}"] if row else [])


def test_parts_that_read_alike_are_one_row():
    parts = tuple(Part(64 * MiB, ("fft", "_raw_fft"), NativeFunction(NUMPY, name), ONE) for name in "ab")
    rows = site_table(
        [Site("compute", 128 * MiB, "t.py", 1, "fft(x)", "numpy.fft.fft", beneath=parts)], 128 * MiB
    )
    assert rows[1:] == ["    - 2 × 64 MiB  in _raw_fft"]


def test_the_short_summary_drops_what_lies_beneath_before_it_overflows():
    sites = [Site("input", 64 * MiB, "t.py", n, beneath=(Part(64 * MiB, ("lib.f",)),)) for n in range(1, 7)]
    run = run_over_budget(*sites)
    assert "lib.f" not in "".join(summary(run))
    assert "lib.f" in "".join(summary(run, verbosity=1))
    assert "lib.f" in "".join(summary(run_over_budget(*sites[:2])))


@pytest.mark.parametrize(
    ("category", "attribution", "advice"),
    [
        ("allocator", "tracker", "MALLOC_MMAP_THRESHOLD_"),
        ("unattributed", "tracker", "No tracked block explains it. --hostmem-trace=all"),
        ("unattributed", "sampler", "No tracker ran"),
        ("unattributed", "memray", "No allocation explains it"),
    ],
)
def test_the_advice_for_what_has_no_line(category, attribution, advice):
    assert advice in run_over_budget(Site(category, 64 * MiB), attribution=attribution).findings[0].remedy


def test_a_gpu_budget_shows_the_sites_of_the_gpus_peak():
    sites = (Site("compute", 64 * MiB, "t.py", 7, "model(x)"),)
    (finding,) = judged(case("t", gpu_peak=64 * MiB, gpu_sites=sites, budgets={"gpu": MiB})).findings
    assert finding.message.splitlines()[1:] == ["  compute   64 MiB 100%  t.py:7  model(x)"]
    assert finding.site.line == 7
