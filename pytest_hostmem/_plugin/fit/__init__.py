"""pytest's hooks for the run as a whole on its machine: its peak, and --hostmem-fit."""
