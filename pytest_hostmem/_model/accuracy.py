"""The smallest differences that the measurements can resolve."""

from __future__ import annotations

from .sizes import KiB, MiB

# The least rise that counts where no block explains it; pytest's reports stay well below it.
SMALLEST_STEP = 48 * KiB
TRACKER_ACCURACY = 160 * KiB  # of a category's bytes, since small blocks are only sampled
SMALLEST_PEAK = MiB  # below it a peak is pytest's own, and the terminal shows no sites
PEAK_ACCURACY = 4 * MiB  # two huge pages
