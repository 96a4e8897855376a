"""The right holder is named where something could mislead the search or make it run the user's code."""

import re

import pytest
from harness import MiB, about


def test_a_second_holder_behind_native_pointers_is_named_if_a_count_confirms_it(suite):
    pytest.importorskip("torch")
    suite.write("""
        import torch
        pytestmark = pytest.mark.parametrize("n", range(6))
        ARRAYS, TENSORS, INPUTS, LOSSES, ALONE, SUMS = [], [], [], [], [], []
        WEIGHT = torch.ones(1, requires_grad=True)

        def test_borrowed(n):
            ARRAYS.append(np.ones(2 * MiB, np.uint8))
            TENSORS.append(torch.from_numpy(ARRAYS[-1]))

        def test_a_third_is_saved(n):
            INPUTS.append(torch.ones(MiB // 2))
            if n % 3 == 0:
                LOSSES.append((INPUTS[-1] * WEIGHT).sum())

        def test_only_read(n):
            ALONE.append(np.ones(2 * MiB, np.uint8))
            SUMS.append(torch.from_numpy(ALONE[-1]).sum())
    """)
    assert {name: each["holders"] for name, each in suite.measure().by_sweep().items()} == {
        "test_borrowed": ["test_it.ARRAYS[5]", "test_it.TENSORS[5]"],
        "test_a_third_is_saved": ["test_it.INPUTS[5]", "test_it.LOSSES[1].grad_fn"],
        "test_only_read": ["test_it.ALONE[5]"],
    }


def test_hooks_that_each_keep_all_later_outputs_are_one_holder(suite):
    pytest.importorskip("torch")
    suite.write("""
        import torch
        LAYER = torch.nn.Sequential(torch.nn.Tanh())

        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            outputs = []
            LAYER[0].register_forward_hook(lambda layer, inputs, output: outputs.append(output.detach()))
            LAYER(torch.ones(MiB // 2))
    """)
    finding = suite.measure().finding("growth")
    assert (len(finding["holders"]), "remove()" in finding["remedy"]) == (1, True), finding["remedy"]


def test_a_running_sum_is_found_beside_an_object_that_uses_up_the_walk(suite):
    pytest.importorskip("torch")
    suite.write("""
        import torch
        WEIGHT = torch.ones(1, requires_grad=True)
        WIDE = torch.cat([WEIGHT * WEIGHT for _ in range(40_000)])

        def test_it():
            total = 0
            for _ in range(60):
                total += (torch.ones(MiB // 4) * WEIGHT).sum()
    """)
    assert suite.measure().finding("accumulation")["holder"] == "local total.grad_fn"


def test_a_census_names_both_holders(suite):
    suite.write("""
        FIRST, SECOND = [], []

        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            FIRST.append(np.ones(2 * MiB, np.uint8))
            SECOND.append(FIRST[-1])
    """)
    holders = suite.measure("--hostmem-trace=off").finding("growth")["holders"]
    assert [each.partition("[")[0] for each in holders] == ["test_it.FIRST", "test_it.SECOND"]


def test_a_loops_first_row_is_not_taken_for_its_table(suite):
    suite.write("""
        TABLE = {}

        def test_it():
            for row in range(6):
                TABLE[row] = []
                for _ in range(30):
                    TABLE[row].append(np.ones(MiB // 4, np.uint8))
    """)
    finding = suite.measure().finding("accumulation")
    assert (len(finding["holders"]), finding["frees"]) == (1, about(45 * MiB))
    assert finding["remedy"].startswith("Stop adding to test_it.TABLE, ")


def test_a_long_chain_is_named_by_its_head_and_a_scalar_is_no_view(suite):
    suite.write("""
        pytestmark = pytest.mark.parametrize("n", range(6))
        SCALARS = []

        class Node:
            head = None
            def __init__(self, before, value):
                self.before, self.value = before, value

        def test_chain(n):
            for each in range(4000):
                Node.head = Node(Node.head, "x" * 400 + str(each))

        def test_scalars(n):
            SCALARS.extend(np.ones(1) for _ in range(10_000))
    """)
    found = suite.measure().by_sweep()
    assert ".before.before" not in found["test_chain"]["remedy"]
    assert found["test_scalars"]["remedy"].startswith("Stop adding to test_it.SCALARS,")


def test_an_earlier_leak_of_many_tensors_does_not_hide_a_loops_holder(suite):
    pytest.importorskip("torch")
    suite.write("""
        import torch
        SMALL, KEPT = [torch.ones(1) for _ in range(40_000)], []

        def test_it():
            for _ in range(12):
                KEPT.append(torch.ones(256, 256).to_sparse())
    """)
    assert suite.measure().finding("accumulation")["holder"].startswith("test_it.KEPT[")


def test_an_array_of_objects_is_not_entered_while_an_element_is_replaced(suite):
    suite.write("""
        class Job:
            def __init__(self, kept): self.kept = kept
            def __del__(self): self.kept[0][0][0].append(bytearray(b"y") * MiB)

        def test_it():
            slots, kept = np.empty(1, object), [[[[]]]]
            for _ in range(40):
                slots[0] = (Job(kept), [[each] for each in range(50)], b"x" * 40_000_000)
    """)
    assert suite.measure().tests[0]["outcome"] == "passed"


def test_a_subclass_of_ndarray_is_described_without_running_its_code(suite):
    suite.write("""
        KEPT, MADE = [], []

        class Cells(np.ndarray):
            def __array_finalize__(self, parent): MADE.append(1)

        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            KEPT.append(Cells((500_000,), object))
            assert len(MADE) == len(KEPT)
    """)
    run = suite.measure()
    assert [test["outcome"] for test in run.tests] == ["passed"] * 6
    assert run.finding("growth")["holder"].startswith("test_it.KEPT[")


def test_an_array_holds_what_its_dicts_hold_and_no_more(suite):
    suite.write("""
        import string

        class Row: pass

        ROWS, COUNTS, IDS = np.zeros(6, "O,i8"), np.empty(1200, object), np.empty(6, object)
        string.SEEN, string.LOGGED = [], []
        sweep = pytest.mark.parametrize("n", range(6))

        @sweep
        def test_shared_keys(n):
            row = Row()
            row.values = np.ones(MiB // 2)
            ROWS[n] = vars(row), n

        @sweep
        def test_stale_end_of_a_table(n):
            string.SEEN.append(b"x" * (4 * MiB + n))
            [[string.SEEN[-1]] * 16 for _ in range(200)]
            for each in range(200):
                COUNTS[n * 200 + each] = {"n": each}

        @sweep
        def test_only_its_id(n):
            string.LOGGED.append({"blob": b"x" * (4 * MiB + n)})
            IDS[n] = np.array([id(string.LOGGED[-1])] * 4, "u8")
    """)
    holders = sorted(re.match(r"[\w.]+", each["holder"])[0] for each in suite.measure().findings("growth"))
    assert holders == ["string.LOGGED", "string.SEEN", "test_it.ROWS"]


def test_a_graph_holds_its_saved_tensors_also_once_they_have_python_objects(suite):
    """Only a full search meets those objects. The compiled function uses up the near search."""
    pytest.importorskip("torch")
    suite.write("""
        import torch
        pytestmark = pytest.mark.parametrize("n", range(6))
        COMPILED = torch.compile(lambda x: x + 1, backend="aot_eager")
        COMPILED(torch.ones(1))
        WEIGHT, RESULTS, INPUTS = torch.ones(MiB // 2, requires_grad=True), 0, 0

        def test_results(n):
            global RESULTS
            RESULTS = RESULTS + WEIGHT.exp().sum()

        def test_inputs(n):
            global INPUTS
            INPUTS = INPUTS + (WEIGHT * torch.ones(MiB // 2)).sum()
    """)
    assert {name: each["holder"] for name, each in suite.measure().by_sweep().items()} == {
        "test_results": "test_it.RESULTS.grad_fn",
        "test_inputs": "test_it.INPUTS.grad_fn",
    }
