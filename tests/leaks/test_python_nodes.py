"""Graphs that save their tensors in Python objects: custom Functions, checkpoints, compiled code and hooks."""

import pytest
from harness import Suite

SOURCE = """
    import torch
    from torch.utils.checkpoint import checkpoint

    class Saves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, gradient): return gradient * 2

    class Remembers(Saves):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return x * 2

    def step(x): return (x.sin() * x).cos()

    def masked(x):
        mask, y = torch.ones(MiB), x.mean()
        y.register_hook(lambda gradient: gradient * mask[0])
        return y.expand(MiB)

    WAYS = {
        "saves": Saves.apply,
        "remembers": Remembers.apply,
        "reentrant": lambda x: checkpoint(step, x, use_reentrant=True),
        "checkpoint": lambda x: checkpoint(step, x, use_reentrant=False),
        "compiled": torch.compile(step, backend="aot_eager"),
        "hook": masked,
    }
    weight = torch.ones(MiB, requires_grad=True)
    for way in WAYS.values():
        way(weight + 1).sum().backward()

    def unrolled(rounds, keeps_loss=True):
        for _ in range(rounds):
            x = weight + 1
            for _ in range(20):
                x = Remembers.apply(x)
            loss = x.sum()
            loss.backward()
            if not keeps_loss: del loss

    def test_clean_chain(): unrolled(1)

    def test_clean_chains(): unrolled(4)

    def test_clean_chains_that_go_at_once(): unrolled(3, keeps_loss=False)

    def test_graph_goes():
        import sys

        def graph():
            x = weight + 1
            for _ in range(20):
                x = Remembers.apply(x)
            return x.sum()

        graphs, seen = [graph()], []
        sys.setprofile(lambda frame, *_: seen.append(frame.f_code.co_name))
        graphs.clear()
        sys.setprofile(None)
        assert set(seen) == {"test_graph_goes"}

    def test_used_and_then_kept():
        seen = 0
        for _ in range(6):
            total = 0
            for _ in range(8):
                total += Remembers.apply(weight + 1).sum()
            total.backward()
            seen += total

"""
FOR_EACH_WAY = """
    def test_sum_{way}():
        total_{way} = 0
        for _ in range(16):
            total_{way} += WAYS["{way}"](weight + 1).sum()

    def test_clean_{way}():
        total = 0
        for _ in range(2):
            x = weight + 1
            for _ in range(8):
                x = WAYS["{way}"](x).exp().clamp(0, 1)
            x.sum().backward()
            total += x.sum().item()
        results = [WAYS["{way}"](weight + 1).detach() for _ in range(16)]

    KEPT_{way} = []

    @pytest.mark.parametrize("n", range(5))
    def test_sweep_{way}(n):
        KEPT_{way}.append(WAYS["{way}"](weight + 1).sum())
"""
WAYS = ("saves", "remembers", "reentrant", "checkpoint", "compiled", "hook")


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    pytest.importorskip("torch")
    suite = Suite(tmp_path_factory.mktemp("nodes"))
    suite.write(SOURCE + "".join(FOR_EACH_WAY.format(way=way) for way in WAYS))
    return suite.measure(timeout=300)


@pytest.mark.parametrize("way", WAYS)
def test_the_holder_is_the_tensor_at_the_top_of_the_graph(result, way):
    in_a_loop = result.finding("accumulation", subject=f"test_it.py::test_sum_{way}")
    assert (in_a_loop["holder"], ".detach()" in in_a_loop["remedy"]) == (f"local total_{way}.grad_fn", True)
    in_a_sweep = result.finding("growth", subject=f"test_it.py::test_sweep_{way}")
    # The index is that of the newest graph when the search first succeeds.
    assert in_a_sweep["holder"].startswith(f"test_it.KEPT_{way}["), result.out
    assert in_a_sweep["frees"] >= 5 * 4 * 2**20, result.out


def test_graphs_that_pile_up_after_their_backward_pass_are_found(result):
    finding = result.finding("accumulation", subject="test_it.py::test_used_and_then_kept")
    assert ".detach()" in finding["remedy"]


def test_activations_and_whole_results_are_no_finding(result):
    assert [each for each in result.findings("accumulation") if "clean" in each["subject"]] == [], result.out


def test_a_profiler_sees_none_of_our_code_as_a_followed_graph_goes(result):
    assert result.test("test_graph_goes")["outcome"] == "passed", result.out
