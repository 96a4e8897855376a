"""Sources of pinned and GPU figures. None of them creates a CUDA context or imports a framework."""


class Unavailable(Exception):
    """A source cannot be used here. The message is the one line that the report shows."""
