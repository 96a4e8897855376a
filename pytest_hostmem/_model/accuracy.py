"""What measuring can resolve. The capture explains every change this large, and the verdicts count none smaller."""

from __future__ import annotations

from .sizes import KiB, MiB

SMALLEST_STEP = 48 * KiB  # in one case: pytest's reports and the interpreter's caches stay well below it
SLOWEST_CREEP = 16 * KiB  # a case, on average: one smallest step in every third case
SMALL_GARBAGE = 128 * KiB  # a case, below the smallest tensors: Python's collector keeps up with that
TRACKER_ACCURACY = 160 * KiB  # of a category's bytes, since small blocks are only sampled
PEAK_ACCURACY = 4 * MiB  # two huge pages
