from ..._model.stack import Stack

CAPACITY: int

def arm(pointer_query: int, bell: int, /) -> int:
    """Takes the addresses of cuPointerGetAttributes and of the sampler's bell, and gives that of the CUPTI callback."""

def callback_ids() -> list[int]:
    """The driver functions that the callback understands."""

def drain() -> tuple[list[tuple[int, int, int, bool, int, int, bool, Stack]], int]:
    """The fields of each `Event`, and how many calls found the buffer full and are only in totals."""

def foreign_call_running() -> bool:
    """Whether a thread other than the test's is inside a traced call."""

def set_test_thread() -> None:
    """The calling thread runs the tests."""

def should_drain() -> bool:
    """The buffer is filling up, or holds a call whose line must come from the sampler."""
