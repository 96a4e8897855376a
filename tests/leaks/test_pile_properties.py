"""The rule for one test's slices, against a naive model that keeps a list of every live block."""

import collections

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_hostmem._leaks.history import History
from pytest_hostmem._leaks.piles import top_of
from pytest_hostmem._leaks.thresholds import FEWEST_SLICES

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)

# No block is so much larger than the others that it alone is the pile.
sizes = st.lists(st.integers(100, 200), min_size=20, max_size=60)


def play(turns, bound=None, emptied_over=0):
    """Each turn is a slice. A holder keeps the latest `bound` blocks, and may be emptied over a few more slices."""
    history, alive = History([]), collections.deque()
    for now, size in enumerate(turns):
        history.born[now] = size
        alive.append((now, size))
        if bound and len(alive) > bound:
            history.deaths.append((now, *alive.popleft()))
    left = sum(size for _, size in alive)
    for index, block in enumerate(alive if emptied_over else ()):
        history.deaths.append((len(turns) + index * emptied_over // len(alive), *block))
    return history, left


@seeded
@given(sizes, st.integers(0, 8))
def test_what_is_all_kept_piles_up_however_it_goes_in_the_end(turns, emptied_over):
    history, left = play(turns, emptied_over=emptied_over)
    top = top_of(history)
    assert (top.bytes, top.is_bounded) == (left, False)


@seeded
@given(sizes, st.integers(1, 18), st.integers(0, 8))
def test_a_holder_that_lets_old_blocks_go_is_bounded(turns, bound, emptied_over):
    top = top_of(play(turns, bound, emptied_over)[0])
    assert top is None or top.is_bounded or (top.is_renewed and bound < FEWEST_SLICES)


@seeded
@given(sizes, st.integers(1, 2))
def test_the_temporaries_of_the_same_line_hide_nothing(turns, lifetime):
    history, left = play(turns)
    for now in range(len(turns) - lifetime - 1):
        history.born[now] += 50
        history.deaths.append((now + lifetime, now, 50))
    top = top_of(history)
    assert (top.bytes, top.is_bounded) == (left, False)


@seeded
@given(st.lists(st.integers(1, 10**9), min_size=1, max_size=4))
def test_a_few_values_are_no_pile_however_large(turns):
    assert top_of(play(turns)[0]) is None
