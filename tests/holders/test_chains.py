"""Values that no list or dict collects: a tuple that is made anew, and linked lists that grow at either end."""

import pytest
from harness import MiB, about

STRUCTURES = """
    class Node:
        def __init__(self):
            self.data, self.next = np.ones(MiB, np.uint8), None

    ROWS, HEAD = (), None
    FIRST = LAST = Node()

    def to_a_tuple():
        global ROWS
        ROWS += (np.ones(MiB, np.uint8),)

    def at_the_head():
        global HEAD
        node = Node()
        node.next, HEAD = HEAD, node

    def at_the_tail():
        global LAST
        LAST.next = Node()
        LAST = LAST.next
"""
FORMS = {
    "growth": """
    @pytest.mark.parametrize("n", range(12))
    def test_it(n):
        {add}()
    """,
    "accumulation": """
    def test_it():
        for _ in range(12):
            {add}()
    """,
}


@pytest.mark.parametrize("kind", FORMS)
@pytest.mark.parametrize(
    ("add", "holder", "remedy"),
    [
        ("to_a_tuple", "test_it.ROWS[", "Stop adding to test_it.ROWS,"),
        ("at_the_head", "test_it.HEAD.", "The newest value keeps all the earlier ones"),
        ("at_the_tail", "test_it.FIRST.next.", "Stop adding to test_it.FIRST,"),
    ],
)
def test_the_variable_that_keeps_them_all_is_named(suite, kind, add, holder, remedy):
    suite.write(STRUCTURES + FORMS[kind].format(add=add))
    finding = suite.measure().finding(kind)
    assert finding["holder"].startswith(holder), finding["message"]
    assert remedy in finding["remedy"]
    assert finding["frees"] == about(12 * MiB)
