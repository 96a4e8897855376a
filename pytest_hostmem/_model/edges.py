"""The typed edges of a holder's path. Code decides by these, and never by the path's text."""

from __future__ import annotations

from collections.abc import Iterable
from enum import StrEnum, auto

from .frozen import frozen


class Via(StrEnum):
    # Where a path starts.
    MODULE = auto()  # at its globals
    GLOBAL = auto()  # at one of them
    FIXTURE = auto()
    INSTANCE = auto()  # of a test class
    PARAMETERS = auto()  # of a test function
    LOCAL = auto()
    ARGUMENT = auto()  # of a child process's target, or of `assert_no_leak`
    THREAD = auto()  # at one of its locals
    CONTEXT = auto()  # at a ContextVar's value
    SIGNAL = auto()  # at its handler
    ATEXIT = auto()
    REQUEST = auto()  # at one of pytest's objects, or at an attribute that the user has put on one
    REPORTS = auto()  # at what pytest has recorded of the tests
    C_CODE = auto()  # at an object that nothing else refers to
    LABEL = auto()  # at a description that replaces a path through a library's internals

    # How it goes on.
    ATTRIBUTE = auto()
    VARIABLE = auto()  # a closure's, or an argument with a default
    ITEM = auto()  # of a list or a dict
    KEY = auto()
    MEMBER = auto()  # of any other container that can grow
    PART = auto()  # of what cannot grow, such as a tuple or a frame


ENTRIES = (Via.ITEM, Via.KEY, Via.MEMBER)


@frozen
class Edge:
    via: str
    name: str = ""  # as source code would write it; empty where there is none, or it is private
    within: str = ""  # the module of a global, or the function of a local


def names_of(edges: Iterable[Edge]) -> list[str]:
    """The names of the variables and attributes along the edges."""
    return [each.name for each in edges if each.name and each.via not in (Via.MODULE, Via.INSTANCE)]
