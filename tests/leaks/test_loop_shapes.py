"""Loops whose sizes or whose rhythm could mislead."""

from harness import MiB, about


def test_one_lines_large_and_small_blocks_count_once(suite):
    suite.write("""
        KEPT = []
        def test_it():
            for turn in range(4000):
                KEPT.append(np.ones(100_000 if turn % 100 == 0 else 8000, np.uint8))
    """)
    finding = suite.measure().finding("accumulation")
    assert (finding["bytes"], finding["stays"]) == (about(34 * MiB), about(34 * MiB))


def test_a_buffer_that_is_emptied_when_full_is_no_leak_but_one_that_was_emptied_once_is(suite):
    suite.write("""
        FLUSHED, KEPT = [], []
        def fill(buffer, turns, is_due):
            for turn in range(turns):
                if is_due(turn):
                    buffer.clear()
                buffer.append(np.ones(MiB, np.uint8))
        def test_flushed(): fill(FLUSHED, 215, lambda turn: turn % 20 == 0)
        def test_emptied_once(): fill(KEPT, 70, lambda turn: turn == 10)
    """)
    assert suite.measure().finding("accumulation")["subject"].endswith("test_emptied_once")


def test_one_call_of_a_recursive_library_function_is_no_loop(suite):
    suite.write("""
        import copy
        def test_it():
            root = {"children": []}
            root["children"] += [{"parent": root, "data": np.zeros(MiB, np.uint8)} for _ in range(40)]
            copy.deepcopy(root)
            root.clear()
    """)
    assert suite.measure().findings("accumulation") == []


def test_a_last_round_that_fills_a_global_does_not_pass_for_a_flushed_buffer(suite):
    suite.write("""
        KEPT = []
        def test_it():
            for epoch in range(3):
                results = KEPT if epoch == 2 else []
                for _ in range(40):
                    results.append(np.ones(MiB, np.uint8))
    """)
    assert suite.measure().finding("accumulation")["stays"] == about(40 * MiB)
