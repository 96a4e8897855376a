"""Native memory has no types, so a pointer that was left behind looks like any other."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import MiB, Suite, about

from pytest_hostmem._leaks.holders.owners import USER
from pytest_hostmem._leaks.holders.roots import Root
from pytest_hostmem._leaks.holders.stale import credible, lost_objects
from pytest_hostmem._leaks.holders.walker import Reached
from pytest_hostmem._model.allocations import Block
from pytest_hostmem._model.edges import Edge, Via


def test_a_container_that_kept_its_length_gives_way_to_another_holder(suite):
    suite.write("""
        import ctypes

        libc = ctypes.CDLL(None)
        libc.calloc.restype = ctypes.c_void_p

        def pointers(*addresses):
            block = libc.calloc(16, 8)
            (ctypes.c_void_p * len(addresses)).from_address(block)[:] = addresses
            return block

        TABLE = pointers()
        UNRELATED = [ctypes.c_void_p(pointers(TABLE))]

        @pytest.fixture(scope="module")
        def store():
            return ctypes.c_void_p(pointers(pointers(pointers(TABLE))))

        @pytest.mark.parametrize("n", range(6))
        def test_it(store, n):
            block = libc.calloc(2 * MiB, 1)
            ctypes.memset(block, 1, 2 * MiB)
            (ctypes.c_void_p * 16).from_address(TABLE)[n] = block
    """)
    finding = suite.measure().finding("growth")
    assert (finding["holder"], finding["bytes"]) == ("fixture store", pytest.approx(2 * MiB, rel=0.2))


def test_native_objects_that_use_up_one_walk_between_them_are_each_followed(suite):
    suite.write("""
        import ctypes

        libc = ctypes.CDLL(None)
        libc.calloc.restype = ctypes.c_void_p

        def pointers(*addresses):
            block = libc.calloc(len(addresses) + 4, 8)
            (ctypes.c_void_p * len(addresses)).from_address(block)[:] = addresses
            return block

        CATALOGS = [pointers(*(libc.calloc(32, 1) for _ in range(30_000))) for _ in range(6)]
        CONNECTIONS = []

        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            near, far = [ctypes.memset(libc.calloc(size, 1), 1, size) for size in (MiB, 3 * MiB)]
            inner = pointers(CATALOGS[n], pointers(pointers(pointers(far))))
            CONNECTIONS.append(ctypes.c_void_p(pointers(near, pointers(pointers(inner)))))
    """)
    finding = suite.measure().finding("growth")
    assert (finding["holders"], finding["frees"]) == (["test_it.CONNECTIONS[5]"], about(24 * MiB))


def test_a_long_way_counts_only_from_a_global_that_the_allocating_code_names(suite):
    suite.write("""
        import ctypes

        libc = ctypes.CDLL(None)
        libc.calloc.restype = ctypes.c_void_p
        pytestmark = pytest.mark.parametrize("n", range(6))

        def behind_pointers(block):
            for _ in range(10):
                ctypes.c_void_p.from_address(outer := libc.calloc(16, 8)).value = block
                block = outer
            return ctypes.c_void_p(block)

        TABLES = [libc.calloc(16, 8) for _ in range(2)]
        BYSTANDER, SESSION = map(behind_pointers, TABLES)

        def fill(table, n):
            (ctypes.c_void_p * 16).from_address(table)[n] = ctypes.memset(libc.calloc(2, MiB), 1, 2 * MiB)

        def test_unnamed(n):
            fill(TABLES[0], n)

        def test_named(n):
            assert SESSION
            fill(TABLES[1], n)
    """)
    holders = {name: each["holder"] for name, each in suite.measure().by_sweep().items()}
    assert holders == {"test_unnamed": None, "test_named": "test_it.SESSION"}


def test_only_many_objects_without_a_root_are_followed_far():
    def ways(ends, hops):
        return [Reached(Block(n, 1, 1, 0, 0, 0, None), None, [end], hops) for n, end in enumerate(ends)]

    many, lone = ways([bytearray() for _ in range(3)], 2), ways([{}] * 3, 2)
    typed = ways([[]], 0)
    assert lost_objects([*many, *lone, *typed]) == [*many, *typed]


def test_a_pointer_to_freed_memory_does_not_lead_to_the_searchs_own_list(suite):
    script = """
        import ctypes
        from pytest_hostmem._leaks.holders.walker import Walker
        from pytest_hostmem._model.allocations import Block

        libc = ctypes.CDLL(None)
        libc.malloc.restype = libc.calloc.restype = ctypes.c_void_p
        lost = sorted(Block(libc.malloc(4000), 4000, 4000, 0, 0, 0, None) for _ in range(50))
        freed = [libc.calloc(size, 1) for size in range(520, 1032, 16) for _ in range(7)]
        handle = ctypes.c_void_p(libc.calloc(len(freed), 8))
        (ctypes.c_void_p * len(freed)).from_address(handle.value)[:] = freed
        for address in freed:
            libc.free(ctypes.c_void_p(address))
        print(len(Walker((), is_glibc=True).from_objects(lost, [handle])))
    """
    assert suite.command(sys.executable, suite.write(script, "walk.py")).out == "0\n"


@pytest.fixture(scope="module")
def in_loops(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("stale"))
    suite.write("""
        import ctypes

        libc = ctypes.CDLL(None)
        libc.calloc.restype = libc.malloc.restype = ctypes.c_void_p

        def pointers(*addresses):
            block = libc.calloc(16, 8)
            (ctypes.c_void_p * len(addresses)).from_address(block)[:] = addresses
            return block

        def block():
            return ctypes.memset(libc.calloc(MiB, 1), 1, MiB)

        CHAINS = []

        def test_chain():
            total, latest, links = ctypes.c_void_p(), ctypes.c_void_p(), [None]
            for n in range(40):
                links.append(pointers(links[-1], block()))
                total.value, latest.value = links[-1], pointers(links[max(n - 1, 0)])
            CHAINS.append(total)

        def test_handle_that_frees_nothing():
            handle = ctypes.c_void_p()
            for n in range(40):
                handle.value = pointers(handle.value, ctypes.memset(libc.malloc(MiB), 1, MiB))

        UNRELATED = ctypes.c_void_p()

        def test_a_few_of_many():
            for n in range(40):
                address = block()
                ctypes.pythonapi.Py_IncRef(ctypes.py_object([ctypes.c_void_p(address)]))
                if n < 3:
                    UNRELATED.value = pointers(UNRELATED.value, address)
    """)
    return suite.measure().by_sweep()


def test_a_pointer_into_the_middle_of_a_chain_gives_way_to_its_head(in_loops):
    assert in_loops["test_chain"]["holder"] == "local total"


def test_what_outlives_its_handle_is_native(in_loops):
    assert in_loops["test_handle_that_frees_nothing"]["cause"] == "native"


def test_pointers_to_a_few_blocks_of_one_test_name_no_holder_for_all(in_loops):
    assert in_loops["test_a_few_of_many"]["holder"] == "a list that only C code refers to"


STALE_BESIDE_GRAPHS = """
    import ctypes, torch

    def loss_of(inputs):
        weight = torch.ones(1, dtype=torch.float64, requires_grad=True)
        return (inputs * weight).sum(), weight.detach().view(torch.int64)

    def inputs():
        return torch.ones(MiB // 4, dtype=torch.float64)

    pytestmark = pytest.mark.parametrize("n", range(5))
    libc = ctypes.CDLL(None)
    libc.calloc.restype = ctypes.c_void_p
    HANDLE, BESIDE_A_HANDLE, OLDER, WORDS, BESIDE_GRAPHS = ctypes.c_void_p(libc.calloc(16, 8)), [], [], [], []

    def test_from_a_handle(n):
        BESIDE_A_HANDLE.append(loss_of(own := inputs())[0])
        ctypes.c_void_p.from_address(HANDLE.value).value = own.data_ptr()

    for loss, word in (loss_of(torch.ones(1)) for _ in range(5)):
        OLDER.append(loss)
        WORDS.append(word.data_ptr())

    def test_from_other_graphs(n):
        BESIDE_GRAPHS.append(loss_of(own := inputs())[0].neg().neg().neg())
        ctypes.c_void_p.from_address(WORDS[n]).value = own.data_ptr()
"""


def test_a_stale_pointer_takes_nothing_from_a_list_of_graphs(suite, torch):
    suite.write(STALE_BESIDE_GRAPHS)
    assert {name: each["holders"] for name, each in suite.measure().by_sweep().items()} == {
        "test_from_a_handle": ["test_it.BESIDE_A_HANDLE[4].grad_fn"],
        "test_from_other_graphs": ["test_it.BESIDE_GRAPHS[4].grad_fn"],
    }


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def believed(end, blocks):
    """How many of the blocks count as the object's, if native pointers lead from it to them all."""
    root = Root(Edge(Via.LOCAL, "x"), end, USER)
    return len(credible([Reached(block, root, [end], 9) for block in blocks], blocks))


def test_a_tensor_without_a_graph_does_not_hold_the_far_blocks_of_many_epochs(torch):
    blocks = [Block(4096 * epoch, MiB, MiB, 0, 0, epoch, None) for epoch in range(1, 6)]
    leaf = torch.ones(1, requires_grad=True)
    assert [believed(end, blocks) for end in (leaf, sum([leaf] * 100))] == [0, 5]


def blocks_of(tensors):
    return [Block(each.data_ptr(), MiB, MiB, 0, 0, epoch, None) for epoch, each in enumerate(tensors)]


def test_a_short_graph_holds_what_it_has_saved_and_not_what_other_turns_have(torch):
    weight, inputs = torch.ones(1, requires_grad=True), [torch.ones(MiB // 4) for _ in range(5)]
    losses = [(each * weight).sum() for each in inputs]
    total, blocks = sum(losses), blocks_of(inputs)
    assert (believed(losses[-1], blocks), believed(total, blocks)) == (0, 5)
    assert believed(losses[-1], blocks[:2]) == 0
    total.backward()
    assert believed(total, blocks) == 0


def test_a_graph_is_read_beside_another_thread_unless_that_is_in_a_backward_pass(torch):
    weight, inputs = torch.ones(1, requires_grad=True), [torch.ones(MiB // 4) for _ in range(5)]
    loss, blocks, counts = (inputs[0] * weight).sum(), blocks_of(inputs), []
    with ThreadPoolExecutor(1) as pool:

        def count(_):
            counts.append(pool.submit(believed, loss, blocks).result())

        count(None)
        weight.register_hook(count)
        weight.sum().backward()
    assert counts == [0, 5]


def test_a_graph_that_hides_what_it_has_saved_is_believed(torch):
    weight, inputs = torch.ones(2, MiB // 4, requires_grad=True), [torch.ones(MiB // 4) for _ in range(5)]
    in_place = weight.clone()
    for each in inputs:
        in_place[0].mul_(each)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: [each], lambda packed: packed[0]):
        packed = sum((each * weight).sum() for each in inputs)
    assert [believed(end, blocks_of(inputs)) for end in (in_place, packed)] == [5, 5]
