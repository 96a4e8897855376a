"""What torch's modules, hooks and graphs hold."""

import pytest
from cures import Cures

# These have a process of their own: a stale pointer in one of the user's graphs can seem to lead to them.
UNROOTED = """
    import torch

    @pytest.fixture(scope="class")
    def mixed_precision():
        with torch.autocast("cpu", cache_enabled=not CURED):  # autocast
            yield

    class TestOpenBlock:
        def test_autocast(self, n, mixed_precision):
            torch.ones(1, 1024) @ torch.ones(1024, 1024, requires_grad=True)

    def test_create_graph(n):
        x = torch.ones(512, 1024, requires_grad=True)
        loss = x.tanh().sum()
        loss.backward(create_graph=True)  # create_graph
        if CURED: x.grad = None

    @pytest.mark.filterwarnings("ignore")
    def test_grad_and_output(n):
        x = torch.ones(512, 1024, requires_grad=True)
        y = x.tanh()
        y.backward(torch.ones_like(y), create_graph=True)  # grad_and_output
        if CURED: x.grad = None

    def test_pack_hook(n):
        pack = torch.Tensor.detach if CURED else lambda tensor: tensor
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):  # pack_hook
            torch.ones(512, 1024, requires_grad=True).relu().sum()

    class Repeat(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = x.repeat(512, 1)
            ctx.save_for_backward(out.view(-1).detach() if CURED else out.view(-1))  # saved_view
            return out

    def test_saved_view(n):
        Repeat.apply(torch.ones(1, 1024, requires_grad=True))
"""

SOURCE = """
    import torch

    def remember(layer, args, output):
        layer.inputs.append(args[0].detach())  # layer

    @pytest.fixture(scope="module")
    def model():
        net = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Identity())
        net[1].inputs = []
        net[1].register_forward_hook(remember)
        return net

    def test_layer(n, model):
        model(torch.ones(512, 1024))
        if CURED: model[1].inputs.clear()

    ADAPTERS = torch.nn.ModuleDict()
    SHARED = torch.nn.Identity()

    def test_adapter(n):
        ADAPTERS[f"task_{n}"] = torch.nn.Linear(1024, 512)  # adapter
        if CURED: del ADAPTERS[f"task_{n}"]

    def test_hook(n):
        mask = torch.ones(512, 1024)
        handle = SHARED.register_forward_hook(lambda layer, args, output: output * mask)  # hook
        if CURED: handle.remove()

    LOSSES = []

    def test_graph(n):
        loss = (torch.ones(512, 1024) * torch.ones(1, requires_grad=True)).sum()
        LOSSES.append(loss.detach() if CURED else loss)  # graph

    ROWS = {}

    def test_tensor_view(n):
        row = torch.ones(512, 1024)[0]
        ROWS[n] = row.clone() if CURED else row  # tensor_view

    class Meter:
        total = 0
        def update(self, value):
            self.total += value.detach() if CURED else value  # meter

    METERS = {}

    def test_meter(n):
        if "loss" not in METERS:
            METERS["loss"] = Meter()
        METERS["loss"].update((torch.ones(512, 1024) * torch.ones(1, requires_grad=True)).sum())
"""

EXPECTED = {
    "meter": ("test_it.METERS['loss'].total", ".detach()"),
    "layer": ("fixture model[1].inputs[4]", "Stop adding to fixture model[1].inputs,"),
    "adapter": ("test_it.ADAPTERS.task_4.weight", "layers, parameters or buffers of test_it.ADAPTERS."),
    "hook": ("test_it.SHARED._forward_hooks[", "remove()"),
    "graph": ("test_it.LOSSES[4].grad_fn", ".detach()"),
    "tensor_view": ("test_it.ROWS[4]", "Keep a copy"),
}

EXPECTED_UNROOTED = {
    "create_graph": ("a tensor whose .grad has a graph", "set .grad to None", 6),
    "grad_and_output": ("a tensor ", "set .grad to None", 8),
    "pack_hook": ("a tensor that only an autograd graph refers to", "what a pack hook returns", 4),
    "saved_view": ("a tensor that only an autograd graph refers to", "a view of the output"),
    "autocast": ("the cache of an autocast block", "cache_enabled=False", 6),
}


EXPECTED_LASTING = {"create_graph": ("test_it.LAYER.", "set .grad to None")}


class TestWhatNoPythonObjectHolds(Cures):
    source = UNROOTED
    expected = EXPECTED_UNROOTED
    needs = ("torch",)


class TestTorch(Cures):
    source = SOURCE
    expected = EXPECTED
    needs = ("torch",)

    @pytest.mark.parametrize(
        "name, words",
        [
            ("layer", "it holds torch.float32 (512, 1024)"),
            ("tensor_view", "a view of 4 KiB keeps all 2 MiB alive"),
        ],
    )
    def test_what_is_held_is_described(self, leaks, name, words):
        assert words in leaks.finding(name)["message"]


class TestALastingParameter(Cures):
    """It has a run of its own, since a stale pointer in its long graph can lead into another sweep's."""

    source = """
    import torch

    LAYER = torch.nn.Linear(16, 1024)

    @pytest.mark.filterwarnings("ignore")
    def test_create_graph(n):
        loss = LAYER(torch.ones(512, 16)).tanh().sum()
        loss.backward(create_graph=True)  # create_graph
        if CURED: LAYER.zero_grad()
"""
    expected = EXPECTED_LASTING
    needs = ("torch",)
