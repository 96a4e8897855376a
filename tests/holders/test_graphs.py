"""An autograd graph is followed along its own edges, however long it is and wherever stale pointers lead."""

import ctypes

import pytest

from pytest_hostmem._leaks.holders.owners import LIBRARY, USER
from pytest_hostmem._leaks.holders.roots import FROM_C, Root
from pytest_hostmem._leaks.holders.walker import LIBRARIES_HOPS, Tier, Walker
from pytest_hostmem._model.allocations import Block
from pytest_hostmem._model.stack import Stack

torch = pytest.importorskip("torch")

TURNS = 3000


@pytest.fixture
def graph():
    """A running sum, the latest loss in it, and the blocks that its graph has saved."""
    weight, total, blocks = torch.ones(64, requires_grad=True), 0, []
    for turn in range(TURNS):
        inputs = torch.ones(64)
        blocks.append(Block(inputs.data_ptr(), 256, 256, 0, 0, turn, Stack()))
        loss = (inputs * weight).sum()
        total = total + loss
    del inputs
    return total, loss, blocks


def owners(blocks, *values, owner=USER, most_hops=64):
    """The value that each block is charged to, by the block's turn."""
    tier = Tier([Root(FROM_C, each, owner) for each in values], most_hops)
    return {way.block.epoch: way.root.value for way in Walker((), True).walk(blocks, [tier])[0]}


def share_of(value, found):
    return sum(each is value for each in found.values()) / TURNS


def test_its_far_end_is_reached_with_little_work_and_from_a_library(graph):
    total, _, blocks = graph
    assert share_of(total, owners(blocks, total, owner=LIBRARY, most_hops=LIBRARIES_HOPS)) == 1


def test_its_top_node_owns_it_too(graph):
    total, _, blocks = graph
    node = total.grad_fn
    assert share_of(node, owners(blocks, node)) == 1


def test_the_latest_loss_has_its_own_turn(graph):
    total, loss, blocks = graph
    found = owners(blocks, loss, total)
    assert (found[TURNS - 1] is loss, share_of(total, found) > 0.99) == (True, True)


def test_a_pointer_to_the_tensor_itself_takes_nothing_from_it(graph):
    total, _, blocks = graph
    table = (ctypes.c_void_p * 128)(total._cdata)
    assert share_of(total, owners(blocks, ctypes.c_void_p(ctypes.addressof(table)), total)) == 1


def test_a_native_object_that_leads_everywhere_does_not_use_up_its_work(graph):
    total, _, blocks = graph
    arrays = [(ctypes.c_void_p * 128)() for _ in range(20_000)]
    addresses = [ctypes.addressof(each) for each in arrays]
    for index, array in enumerate(arrays):
        array[:8] = [addresses[(8 * index + step) % len(arrays)] for step in range(1, 9)]
    assert share_of(total, owners(blocks, ctypes.c_void_p(addresses[0]), total)) > 0.99


def test_a_moving_average_with_a_graph_is_found_beside_an_optimizer(suite):
    suite.write("""
        import torch

        def test_it():
            model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            average = [each.clone() for each in model.parameters()]
            for _ in range(2500):
                optimizer.zero_grad()
                model(torch.randn(4, 8)).sum().backward()
                optimizer.step()
                average = [0.9 * old + 0.1 * new for old, new in zip(average, model.parameters())]
    """)
    holder = suite.measure().finding("accumulation")["holder"]
    assert holder.startswith("local average[") and holder.endswith(".grad_fn")


def test_graphs_are_named_by_what_must_let_go(suite):
    suite.write("""
        import torch

        def test_carried():
            cell, state = torch.nn.GRUCell(64, 64), torch.zeros(128, 64)
            for _ in range(100):
                loss = (state := cell(torch.rand(128, 64), state)).sum()

        def test_packed():
            weight, total = torch.ones(MiB // 4, requires_grad=True), 0
            for _ in range(20):
                with torch.autograd.graph.save_on_cpu():
                    total = total + (torch.rand(MiB // 4) * weight).sum()

        def test_written_into_a_view():
            weight, total = torch.ones(2, MiB // 4, requires_grad=True), 0
            for _ in range(20):
                (rows := weight.clone())[0].mul_(torch.rand(MiB // 4))
                total = total + rows.sum()

        def test_gradient():
            layer = torch.nn.Linear(64, 64)
            for _ in range(100):
                layer(torch.rand(512, 64)).tanh().sum().backward(create_graph=True)
    """)
    findings = suite.measure().findings("accumulation")
    assert sorted((each["subject"].partition("::")[2], each["holder"]) for each in findings) == [
        ("test_carried", "local state.grad_fn"),
        ("test_gradient", "a tensor whose .grad has a graph that leads back to it"),
        ("test_packed", "local total.grad_fn"),
        ("test_written_into_a_view", "local total.grad_fn"),
    ]


def test_a_graph_that_is_older_than_the_test_holds_nothing_of_its_loop(suite):
    suite.write("""
        import ctypes, torch
        weight = torch.ones(64, requires_grad=True)

        def long_graph(saved):
            total = weight[saved].sum()
            for _ in range(40):
                total = total + 1
            return total

        # What its graph has saved will look like pointers to the results, as reused memory can.
        indices = torch.zeros(64, dtype=torch.int64)
        start, OLD = indices.data_ptr(), long_graph(indices)
        del indices

        def result(turn):
            made = torch.ones(MiB // 2)
            ctypes.c_void_p.from_address(start + 8 * turn).value = made.data_ptr()
            return made

        def test_results():
            assert [result(turn) for turn in range(16)]

        def test_its_sum_goes_on():
            total = OLD
            for turn in range(16):
                total = total + (result(turn) * weight[0]).sum()
    """)
    found = [(each["subject"], each["holder"]) for each in suite.measure().findings()]
    assert found == [("test_it.py::test_its_sum_goes_on", "local total.grad_fn")]
