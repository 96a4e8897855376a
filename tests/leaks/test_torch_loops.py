"""Loops that build autograd graphs and torch modules."""

import pytest


def test_graphs_are_found_and_activations_are_not(suite):
    pytest.importorskip("torch")
    suite.write("""
        import gc, threading, torch

        threading.Thread(target=threading.Event().wait, daemon=True).start()  # as tqdm's monitor does

        class Deep(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(30))
            def forward(self, x):
                for layer in self.layers:
                    x = layer(x).tanh()
                return x

        def test_running_loss():
            net, total = torch.nn.Linear(32, 256), 0
            for _ in range(60):
                total += net(torch.randn(512, 32)).tanh().mean()

        def test_running_loss_of_new_models():
            total = 0
            for _ in range(12):
                total += Deep()(torch.randn(512, 32)).mean()

        def test_running_loss_of_small_batches():
            net, total = torch.nn.Linear(32, 32), 0
            for _ in range(1500):
                total += net(torch.randn(64, 32)).tanh().mean()

        def test_carried_state():
            cell, total = torch.nn.Linear(256, 256), torch.zeros(512, 256)
            for _ in range(60):
                latest = cell(total).tanh()
                total = latest  # carried
                assert total.isfinite().all()
                del latest

        def test_sum_of_losses():
            net = torch.nn.Linear(32, 256)
            total = sum(net(torch.randn(512, 32)).tanh().mean() for _ in range(60))

        def test_losses_in_a_comprehension():
            net = torch.nn.Linear(32, 256)
            losses = [net(torch.randn(512, 32)).sin().mean() for _ in range(60)]

        def test_mapped_losses():
            net = torch.nn.Linear(32, 256)
            total = sum(map(lambda n: net(torch.randn(512, 32)).cos().mean(), range(60)))

        def test_gradients_with_a_graph():
            net, x = torch.nn.Linear(256, 256), torch.randn(256, 256, requires_grad=True)
            for _ in range(40):
                (gradient,) = torch.autograd.grad(net(x).relu().pow(2).sum(), x, create_graph=True)
                x = x + gradient / 100

        def test_inner_steps_and_then_backward():
            net, x = torch.nn.Linear(512, 512), torch.randn(256, 512)
            weight = net.weight
            for _ in range(15):
                (gradient,) = torch.autograd.grad((x @ weight).pow(2).mean(), weight, create_graph=True)
                weight = weight - gradient / 100
            (x @ weight).mean().backward()

        def test_sum_and_then_backward():
            net = torch.nn.Linear(32, 256)
            sum(net(torch.randn(512, 32)).tanh().mean() for _ in range(60)).backward()

        def test_whole_results_in_a_comprehension():
            net = torch.nn.Linear(32, 256)
            outputs = [net(torch.randn(512, 32)) for _ in range(60)]

        def test_whole_results_beside_their_losses():
            net = torch.nn.Linear(32, 256)
            pairs = [(y, y.mean()) for y in (net(torch.randn(512, 32)).softmax(1) for _ in range(60))]

        def test_one_forward_pass():
            output = Deep()(torch.randn(8192, 32))

        def test_unrolled_and_then_backward():
            cell, state = torch.nn.Linear(256, 256), torch.randn(512, 256)
            for _ in range(60):
                state = cell(state).tanh()
            state.sum().backward()

        def test_garbage_that_goes_during_backward():
            gc.collect()
            for _ in range(30):
                (ring := [torch.ones(MiB // 4, requires_grad=True).tanh().sum()]).append(ring)
            (x := torch.ones(1, requires_grad=True)).register_hook(lambda _: [gc.collect(), None][1])
            x.backward()

        def test_model_that_is_built_in_a_loop():
            layers = torch.nn.ModuleList()
            for _ in range(30):
                layers.append(torch.nn.Linear(512, 512))
    """)
    result = suite.measure()
    found = {each["subject"].partition("::")[2]: each["holder"] for each in result.findings("accumulation")}
    assert result.finding("accumulation", cause="cycle")["subject"].endswith("during_backward")
    del found["test_garbage_that_goes_during_backward"]
    assert found.pop("test_losses_in_a_comprehension").startswith("local <unfinished result>[")
    assert found.pop("test_gradients_with_a_graph").endswith(".grad_fn")
    carried = result.finding("accumulation", subject="test_it.py::test_carried_state")
    assert carried["stored_at"]["line"] == suite.line_of("# carried")
    assert found == dict.fromkeys(
        [
            "test_running_loss",
            "test_running_loss_of_new_models",
            "test_running_loss_of_small_batches",
            "test_carried_state",
        ],
        "local total.grad_fn",
    ) | dict.fromkeys(["test_sum_of_losses", "test_mapped_losses"], "local <unfinished result>.grad_fn")


def test_a_loop_in_a_modules_init_can_leak(suite):
    pytest.importorskip("torch")
    suite.write("""
        import torch

        KEPT = []

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                for _ in range(60):
                    KEPT.append(np.ones(2 * MiB, np.uint8))

        def test_it(): Net()
    """)
    assert suite.measure().finding("accumulation")["holder"].startswith("test_it.KEPT[")


def test_what_torchs_own_code_keeps_is_one_finding_with_its_cure(suite):
    pytest.importorskip("torch")
    suite.write("""
        import torch

        def attack(**options):
            net, x = torch.nn.Linear(512, 8), torch.randn(512, 512)
            with torch.autocast("cpu", **options):
                for _ in range(40):
                    (gradient,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x)
                    x = x.detach() + gradient.sign()

        def test_autocast(): attack()
        def test_autocast_without_its_cache(): attack(cache_enabled=False)

        def test_create_graph():
            net = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256))
            for _ in range(20):
                loss = net(torch.randn(512, 256)).square().mean()
                loss.backward(create_graph=True)
    """)
    found = sorted((each["subject"], each["remedy"]) for each in suite.measure().findings("accumulation"))
    assert [subject for subject, _ in found] == ["test_it.py::test_autocast", "test_it.py::test_create_graph"]
    assert "cache_enabled=False" in found[0][1] and "torch.autograd.grad()" in found[1][1]
