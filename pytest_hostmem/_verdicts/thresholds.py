"""Every threshold of the verdicts, with its reason. What measuring can resolve is in `_model.accuracy`."""

from __future__ import annotations

from .._model.sizes import KiB, MiB

# Budgets and baselines

TOLERANCE = 0.25  # a model counts the tensors, and not the scratch space that scales with them
SLACK = 16 * MiB  # nor does it count what any test needs, whatever its size
# Without a tracker, a sample at the edge between two calls can put this share of the peak on the wrong one.
SAMPLING_ERROR = 0.025
SAMPLING_ERROR_RANGE = (2 * MiB, 16 * MiB)  # from one huge page to what can be filled between two samples
UNCHANGED_WITHIN = 0.05  # two runs of one test differ by this much
GROWN_SITE_SHARE = 0.1  # of a regression: sites that grew less are not where to look
MOST_GROWN_SITES = 3
UNTRACKED_FROM = 8 * MiB  # a smaller rise that no block explains is Python's pools and threads' stacks
RISEN_SHARE = 0.5  # if this share of a sweep's cases rise, it is a leak, however small each step is
# Smaller steps are a few samples of small blocks, or what a library sets up at first use.
CLEAR_STEP = 384 * KiB
# The small file saves steps from half of both thresholds, so that no step that it left out can count against it.
SAVED_SHARE = RISEN_SHARE / 2
SAVED_STEP = CLEAR_STEP // 2
SAVED_SITE_SHARE = 0.06  # of a peak: if a smaller site grows into a regression, it is nearly all new
SAVED_SITE = 2 * MiB  # smaller ones come and go with the sampling of small blocks

# Growth. The thresholds of its rule are in `_leaks.thresholds`.

BLAMED_SHARE = 0.1  # of the growth that broke a budget: a smaller cause is not what to mend
SAME_BYTES = 0.2  # two figures this close, taken in different ways, are one thing seen twice

# Churn

THRASHING_COUNT = 4  # fewer replacements are a buffer that finds its size
THRASHING_TOTAL = 8 * MiB  # less costs no time that shows
THRASHING_RATIO = 2.2  # a buffer that doubles allocates twice its final size in all, and that is the cure

# Fragmentation

FRAGMENTED_RATIO = 2  # of the peak to the live peak: any heap has some holes
FRAGMENTED_BYTES = 32 * MiB  # glibc keeps this much at the top of a sound heap

# Learned models

FIT_TOLERANCE = 0.15  # well inside TOLERANCE, so that the marker holds when it is pasted
FIT_AGREEMENT = 0.8  # of the cases, which leaves room for outliers
FIT_FEWEST_CASES = 4  # a line goes through any two, and nearly any three
FEWEST_TELLING = 3  # the fewest cases or sizes that show anything: two always agree with a line
FIT_LIVE_ACCURACY = 512 * KiB  # large blocks are exact, and a few samples of small ones come to this
FIT_SMALLEST_PEAK = 3  # times the accuracy: a sweep whose largest case has less shows no slope
FIT_RANGE = 1.8  # predictions must nearly double, or a constant would do as well
FIT_MOST_CASES = 48  # the search looks at only this many, to stay quick; the verdict looks at all
FIT_MOST_FACTORS = 10  # likewise
FIT_MOST_SITES = 4  # likewise
FIT_MOST_CANDIDATES = 20  # products to choose a sum from, likewise
FIT_MOST_PRODUCTS = 3  # nobody writes a longer sum
FIT_LARGEST_COUNT = 64  # a larger parameter is a size, beside which an offset of 1 to 3 does not show
FIT_ERROR_FLOOR = 0.02  # smaller errors are noise, and buy no further term
FIT_TERM_COST = 1.15  # a further term must cut the error by this factor
FIT_ROUNDING = 0.03  # a slope this near to a whole number or a power of two is that number
CEILING_SPREAD = 3  # a ceiling further above most cases would guard none of them
FLAT_FEWEST_CASES = 20  # fewer small cases may be only the small end of a list of sizes
FLAT_SHARE = 0.95  # of the cases: where more are large, they are a part of the sweep's design
MANY_SIBLINGS = 100  # this many agreeing cases predict another, even if each tries something else
SCALING_SMALLEST_PEAK = 12 * MiB  # below it, a square hurts nobody yet
OUTLIER_RATIO = 2.0  # one more copy of everything
OUTLIER_BYTES = 24 * MiB  # over SLACK, so that the marker fails what is called an outlier
BLOW_UP_RATIO = 8  # to the largest sibling: different operations on one input differ by a few copies of it
BLOW_UP_SIBLINGS = 5  # fewer do not show what is usual
BLOW_UP_SHARE = 0.25  # of the cases: where more are large, they are a part of the sweep's design
RANK_RATIO = 1.5  # ranks run the same case, so a smaller ratio is already suspect
UNMODELLED_RATIO = 1.5  # a parameter this far above every sibling's explains a peak by itself
SCALING_EXPONENT = 1.25  # of the peak against the input's size: nearer to 1 is linear
SCALING_INPUT_SHARE = 1 / 12  # of the peak: such an input is itself n by n

# Outside the tests

RESIDENT = 62 * MiB  # 64 MiB, as it reads when some of it fills free heap
WORTH_NAMING = 4 * MiB  # among what filled a process that was killed or stopped
SMALLEST_HOLDING = MiB  # at the end of the run; smaller ones are reported as one
MOST_HOLDINGS = 50  # keeps the saved run small

# Savings

SMALLEST_SAVING = 0.1  # of the run's peak: less is not worth a change
MOST_SAVINGS = 3

# Devices

MOSTLY_TENSORS = 0.9  # of a GPU peak: the rest is then no more than the pool's rounding
PINNING_CALLS = 8  # between transfers: fewer are a pool that fills
PINNING_BYTES = 16 * MiB  # less takes no time that shows
READBACK_BYTES = 256 * MiB  # likewise
READBACK_COPY = MiB  # smaller copies are bound by latency, which pinning does not mend
READBACK_COUNT = 3  # one or two are a test that fetches its results
NAMED_READBACK_COUNT = 16  # for a line that says that it fetches
NAMED_READBACK_COPY = 64 * MiB  # smaller copies are chunks of a single fetch
GPU_POOL_SEGMENT = 20 * MiB  # what torch takes from the driver for a tensor of 1 to 10 MiB
