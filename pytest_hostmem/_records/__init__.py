"""Plain, frozen data about a run, and its forms on disk."""
