"""Every threshold that decides a leak, with its reason. No budget is subject to a floor."""

from __future__ import annotations

from .._model.sizes import KiB, MiB

FEWEST_EPOCHS = 3  # one epoch that keeps something is a cache, and two may be two caches
MOST_OF_IT = 0.8  # a part with this share stands for the whole; the rest is rounding, overhead and sampling
FINEST_BUDGET = KiB  # for each case: Python's own tables and free lists move by less
FEWEST_SLICES = 5  # in one test: fewer slices are a few large values, and not a loop
WARMUP_STEPS = 5  # an optimizer makes its state in the first, and a compiler can take a few more
# Python collects everything once its old objects have grown by a quarter. So garbage whose buffers are at most this
# many times its objects, as a closed figure's are, never piles up beyond the size of Python's own heap.
PACED_BY_OBJECTS = 4

# The smallest totals that are reported without a budget.
WORTH_SAYING = 768 * KiB  # three small tensors, where a holder in the user's code is proof
WORTH_SAYING_UNHELD = 2 * MiB  # libraries' small caches fill up to about this
WORTH_SAYING_IN_A_TEST = 8 * MiB  # a smaller pile that stays still shows as growth of the sweep
NOTICEABLE = 16 * MiB  # slow growth, and growth that is not a leak, is reported only from this size on
SLOWEST_CREEP = 16 * KiB  # bytes a case, below which a leak counts as slow
LARGE_POOL = 64 * MiB  # one of glibc's arenas, and more than any cache that fills in passing
