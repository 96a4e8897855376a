"""Who keeps memory alive."""

from __future__ import annotations

from .edges import ENTRIES, Edge, Via
from .frozen import frozen
from .place import NativeFunction, Place


@frozen
class OtherHolder:
    path: str
    group: str
    stored_at: Place | None = None
    owner: str = "user"
    mechanism: str | None = None

    def as_holder(self) -> Holder:
        return Holder(self.path, self.group, 0, owner=self.owner, mechanism=self.mechanism)


@frozen
class Holder:
    """A path to the Python objects that keep some memory."""

    path: str  # to one of the newest, such as mymod.CACHE[3]
    group: str  # the container that grows, such as mymod.CACHE
    bytes: int
    memory: str = "host"  # host, pinned or gpu
    note: str | None = None  # how a small object holds much: a view, an autograd graph
    edges: tuple[Edge, ...] = ()  # from the root to the container
    beyond: tuple[Edge, ...] = ()  # from there to the value
    owner: str = "user"  # whose container it is: user, library or pytest
    mechanism: str | None = None  # how it holds, which decides the remedy
    stored_at: Place | None = None  # the line that put the value there
    allocated_at: Place | None = None
    contents: str | None = None  # the shape and dtype of what it holds
    callback: str | None = None  # the user's function or class that was handed over, and refers to the value
    registry: str | None = None  # where that was registered: a key of `REGISTRIES`
    inside: str | None = None  # an expression for the object that has the container among its attributes
    reset: str | None = None  # that object's own method which empties the container
    also: tuple[OtherHolder, ...] = ()  # others that hold some of it, and must let go too

    def as_other(self) -> OtherHolder:
        return OtherHolder(self.path, self.group, None, self.owner, self.mechanism)

    @property
    def root(self) -> Edge:
        return self.edges[0] if self.edges else Edge(Via.GLOBAL)

    @property
    def module(self) -> str:
        """The module in whose globals the path starts; empty if it starts elsewhere."""
        root = self.root
        return root.name if root.via == Via.MODULE else root.within if root.via == Via.GLOBAL else ""

    @property
    def is_plain_attribute(self) -> bool:
        """No container is on the path, so the attribute itself is what stays."""
        return bool(self.edges) and not any(each.via in ENTRIES for each in self.edges + self.beyond)


@frozen
class Blame:
    """The library that is responsible for memory that no Python object holds."""

    entry: NativeFunction | None = None  # the outermost native function, which Python called
    release: str | None = (
        None  # the distribution that has installed it; or else the only one that can be to blame
    )
    kept_by: str | None = None  # the library whose globals lead to the memory
    is_lost: bool = False  # a finished search found no pointer to it


@frozen
class Cycle:
    """The reference cycle that holds most of some garbage."""

    types: tuple[str, ...] = ()
    closed_at: Place | None = None  # the line that made the reference back
    library: str | None = None  # whose closure is on it, where no function or local is the user's
    is_collector_off: bool = False  # by the user's own choice
