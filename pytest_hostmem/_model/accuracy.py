"""What measuring can resolve."""

from __future__ import annotations

from .sizes import KiB, MiB

SMALLEST_STEP = 48 * KiB  # of a level, where there are no blocks: pytest's reports stay well below it
TRACKER_ACCURACY = 160 * KiB  # of a category's bytes, since small blocks are only sampled
PEAK_ACCURACY = 4 * MiB  # two huge pages
