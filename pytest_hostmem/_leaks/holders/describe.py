"""From a chain of references to a holder: its path, the container that grows, whose it is, and how it holds."""

from __future__ import annotations

import itertools
from collections.abc import Sequence, Set
from typing import NamedTuple

from ..._host.ownership import Ownership
from ..._inspection import is_a, module_of, name_of
from ..._model.edges import Edge, Via
from ..._model.holder import Holder
from ..thresholds import FEWEST_EPOCHS
from .buffers import ArrayInfo, contents, info_of, is_autograd_node, reader_for
from .classes import CONTAINERS, attributes, is_named, length_of
from .mechanisms import recognise
from .methods import emptying_method
from .owners import (
    LIBRARY,
    USER,
    is_code,
    owner_of_attribute,
    owner_of_code,
    owner_of_locals,
    users_callback,
    users_local_class,
)
from .paths import METHOD_WRAPPERS, Step, is_table_of_parts, member, steps_along
from .roots import Root, registry_with, target_of, without_private_text
from .route import NEAR_AN_ENTRY, Mechanism, Route, is_cache, records_calls
from .started import Started
from .views import shows_all

_MOST_REMEMBERED = 4096
_LONGEST_CHAIN = 40  # a linked list is followed this far from each end
_MOST_STEPS = 14  # the most that are written out in a path


class Chain(NamedTuple):
    root: Root
    objects: list[object]  # from the root's value to the object that holds the memory
    block: int  # the size of the largest block that the last object holds
    bytes: int  # of all its blocks
    epoch: int  # in which that block was born
    shared: Set[int] = frozenset()  # the ids of the objects that lead to the blocks of earlier epochs too
    link: Sequence[object] = ()  # from the first object that is new to the one whose place it took
    common: Set[int] | None = None  # the ids of the objects that lead to nearly all of the site's bytes
    is_guessed: bool = False  # only native pointers lead to that block


class Described(NamedTuple):
    holder: Holder
    container: object  # the one that grows
    keeper: object  # what must let go: that, or the library's object around it; `None` for the value itself
    is_shared: bool  # whether several epochs have added to the container
    is_old_entry: bool  # whether the entry on the path is shared by several epochs too


class _ContainerState(NamedTuple):
    identity: int
    length: int | None
    epoch: int


def outermost_container(root: Root | None, objects: list[object]) -> int:
    """A key that is the same for all chains that can share one description."""
    if root and root.thread:
        return id(root.thread)
    for index in range(bool(root and root.is_module), len(objects) - 1):
        value, before = objects[index], objects[index - 1] if index else None
        is_own_dict = type(value) is dict and (is_a(before, type) or attributes(before) is value)
        if is_a(value, CONTAINERS) and not is_own_dict:
            return id(value)
    return id(objects[-1])


class Describer:
    """Describes chains.

    The container that grows is the innermost on the path that an earlier epoch added to as well, and that has
    nearly all of the memory.
    """

    def __init__(self, ownership: Ownership, started: Started) -> None:
        self._ownership = ownership
        self._started = started
        self._epoch = 0
        self._earlier: dict[str, _ContainerState] = {}  # of each container, by its path
        self._now: dict[str, _ContainerState] = {}

    def begin_look(self, epoch: int) -> None:
        if len(self._earlier) > _MOST_REMEMBERED:
            self._earlier.clear()
        self._earlier |= self._now
        self._now, self._epoch = {}, epoch

    def _seen_before(self, path: str, value: object, epoch: int) -> _ContainerState | None:
        """Notes the container, and returns how it was at a look before that epoch, if it is the same object."""
        self._now[path] = _ContainerState(id(value), length_of(value), self._epoch)
        earlier = self._earlier.get(path)
        return earlier if earlier and earlier.identity == id(value) and earlier.epoch < epoch else None

    def describe(self, chain: Chain) -> Described:
        root, objects = chain.root, chain.objects
        if len(objects) > 2 * _LONGEST_CHAIN:
            objects = objects[:_LONGEST_CHAIN] + objects[-_LONGEST_CHAIN:]
        start, name = without_private_text(root)
        name = name or f"a {name_of(type(objects[0]))} that only C code refers to"
        if root.thread:
            name = f"the thread that runs {target_of(root.thread)}, in its local {root.name}"
            is_lasting = self._started.is_lasting(root.thread, chain.epoch)
            root = root._replace(is_lasting=is_lasting, holds_anew=not chain.shared)
        steps = steps_along(objects, starts_with_globals=root.is_module)
        if objects is not chain.objects:
            steps[_LONGEST_CHAIN - 1] = Step()  # over the part that was left out
        written = _as_written(objects, steps)
        paths = list(itertools.accumulate((step.text for step in written), initial=name))
        owners = self._owners(root, objects, steps)
        places = _places_that_can_grow(root, objects, written, owners)
        before = {index: self._seen_before(paths[index], objects[index], chain.epoch) for index in places}
        seen = [index for index in places if before[index] or id(objects[index]) in chain.shared]
        if chain.common is not None:
            seen[1:] = [index for index in seen[1:] if id(objects[index]) in chain.common]
        if not seen and (shared := _tuple_or_chain(objects[: len(written)], chain.shared)) is not None:
            seen = [shared]
        if (table := _table_of_parts(chain, objects, written, seen)) is not None:
            seen = [table]
        grows = seen[-1] if seen and not (root.thread and not root.is_lasting) else places[0]
        is_opaque = _ends_in_a_librarys_extension(objects[-1], owners)
        if (
            is_opaque
            and grows in seen
            and not any(step.is_entry for step in steps[grows : owners.index(LIBRARY)])
        ):
            # The object is the same, so it grew inside.
            grows = max(grows, min(owners.index(LIBRARY), len(written)))
        array, is_graph = _end_of(chain, objects, steps, grows)
        link, gain = _link(chain.link), _gain(before.get(grows), objects[grows])
        classes = (users_local_class(each, self._ownership) for each in objects[grows + 1 :][:NEAR_AN_ENTRY])
        local_class = next(filter(None, classes), None)
        named = objects[_last_named(steps[:grows])]
        mechanism = recognise(
            Route(
                root,
                objects,
                steps,
                grows,
                paths[grows],
                named,
                owners[grows],
                array,
                chain.block,
                is_graph,
                not seen,
                link,
                local_class,
                gain,
                self._ownership,
            )
        )
        if mechanism.name in (None, "library_object") and is_opaque:
            # Cut the path short: which of the object's parts points to the memory is of no use to the reader.
            is_listed = grows in seen and is_a(objects[grows], CONTAINERS)
            written = written[: max(owners.index(LIBRARY) - 1, grows * is_listed)]
        group, path = paths[min(grows, len(written))], name + _text(written)
        edges, beyond = (start, *_edges(written[:grows])), (link,) if link else _edges(written[grows:])
        if is_graph and len(written) == len(steps):
            path += ".grad_fn"
        if (
            mechanism.shown_as
            or mechanism.name in ("lost_reference", "lost_exception")
            or start.via == Via.ATEXIT
        ):
            group = path = mechanism.shown_as or name
            edges, beyond = (Edge(Via.LABEL, mechanism.subject) if mechanism.shown_as else start,), ()
        elif mechanism.name in ("module", "context"):  # however many of them one case adds
            group = registry_with(root) or group
        entry = (chain.link or objects[grows:])[:NEAR_AN_ENTRY]
        callbacks = (users_callback(each, self._ownership) for each in entry)
        at = None if root.thread else _object_around(objects, steps, owners, grows)
        around = steps[at] if at is not None and at < len(written) else Step()
        variable = start.name if start.via in (Via.FIXTURE, Via.LOCAL) else name
        holder = Holder(
            path,
            group,
            0,
            note=_note(mechanism, steps),
            edges=edges,
            beyond=beyond,
            owner=owners[grows],
            mechanism=mechanism.name,
            contents=array.text if array and not is_graph else None,
            callback=next(filter(None, callbacks), local_class),
            registry=mechanism.registry,
            inside=variable + _text(written[:at]) if around.attribute else None,
            reset=around.attribute and emptying_method(type(around.of), around.attribute),
        )
        is_old_entry = any(
            step.is_entry and id(objects[at + 1]) in chain.shared for at, step in enumerate(steps)
        )
        own = named if objects[grows] is objects[-1] else objects[grows]  # a `tee` shows no container
        keeper = own if holder.owner == USER or around.of is None else around.of
        has_keeper = root.owner == USER and keeper is not objects[-1] and not root.thread
        return Described(holder, objects[grows], keeper if has_keeper else None, grows in seen, is_old_entry)

    def _owners(self, root: Root, objects: list[object], steps: list[Step]) -> list[str]:
        """The owner of each object on the chain."""
        owners = [root.owner]
        for value, step in zip(objects, steps, strict=False):
            own = owner_of_attribute(step, self._ownership) or owner_of_locals(value, self._ownership)
            owners.append(own or owners[-1])
        return [
            (is_cache(value) and owner_of_code(value, self._ownership)) or owner
            for value, owner in zip(objects, owners, strict=True)
        ]


def _object_around(objects: list[object], steps: list[Step], owners: list[str], grows: int) -> int | None:
    """The index of the step that leads from an instance toward what grows in it.

    The instance is the outermost of a library's, or else the user's own.
    """
    if owners[0] != USER:
        return None
    at = owners.index(LIBRARY) - 1 if LIBRARY in owners else -1
    if at < 0 or not (owners[grows] == LIBRARY or steps[at].of is objects[grows]):
        at = grows - 1
    return at if at >= 0 and steps[at].of is not None and not is_code(steps[at].of) else None


def _gain(earlier: _ContainerState | None, container: object) -> int | None:
    """How many entries the container has gained."""
    length = length_of(container)
    return None if earlier is None or earlier.length is None or length is None else length - earlier.length


def _as_written(objects: list[object], steps: list[Step]) -> list[Step]:
    """The steps, cut off where a person would stop following the path."""
    steps = _with_parameters_named(steps)
    for index, (value, step) in enumerate(zip(objects, steps, strict=False)):
        if is_cache(value):  # one without a name is a part of an extension's object
            has_a_name = not index or steps[index - 1].text or is_a(objects[index - 1], METHOD_WRAPPERS)
            return [*steps[:index], member("its lru_cache") if has_a_name else Step("", Edge(Via.MEMBER))]
        if records_calls(step):
            at = next(n for n in range(index, -1, -1) if objects[n] is step.of)
            return [*steps[:at], member("its recorded calls")]
        if is_named(value, "_io._IOBase") and step.attribute is None:
            return steps[:index]
        if is_named(value, "_pytest.AbstractRaises", "_pytest.RaisesContext"):
            return [*steps[:index], Step(".excinfo")]
        if step.attribute == "__traceback__" and not any(each.is_entry for each in steps):
            return steps[: index + 1]  # it is raised again and again, so the rest differs from case to case
    return steps


def _with_parameters_named(steps: list[Step]) -> list[Step]:
    """Replaces `.pytestmark[0].args[1]` by "(its parameters)"."""
    start = next((index for index, step in enumerate(steps) if step.attribute == "pytestmark"), None)
    end = next((index + 2 for index, step in enumerate(steps) if step.attribute == "args"), 0)
    if start is None or not start < end <= len(steps) or not is_named(steps[end - 2].of, "_pytest.Mark"):
        return steps
    return [*steps[:start], Step(" (its parameters)"), *[Step()] * (end - start - 1), *steps[end:]]


def _places_that_can_grow(
    root: Root, objects: list[object], steps: list[Step], owners: list[str]
) -> list[int]:
    """The containers, the library's objects that the user holds, and an object at the end that is not an array."""
    places = {index for index, step in enumerate(steps) if step.is_entry}
    for index, step in enumerate(steps):
        if owners[index] == USER != owners[index + 1] and step.of is not None and not is_code(step.of):
            places.add(index if objects[index] is step.of else max(index - 1, 0))
    end = objects[len(steps)]
    is_cut_short = len(steps) < len(objects) - 1
    if not places or not (is_cut_short or reader_for(type(end)) or is_a(end, str | bytes | bytearray)):
        places.add(len(steps))
    # These roots are themselves what is added to, or what there is one more of.
    return [0] if root.start.via in (Via.C_CODE, Via.ATEXIT, Via.SIGNAL) else sorted(places)


def _tuple_or_chain(objects: list[object], shared: Set[int]) -> int | None:
    """Where several epochs share no container, they may share a tuple, or a chain that grows at its far end."""
    common = [index for index, each in enumerate(objects) if id(each) in shared and type(each) is not dict]
    if not common:
        return None
    if (kind := type(objects[common[-1]])) is tuple:
        return common[-1]
    alike = [index for index in common if type(objects[index]) is kind]
    return alike[0] if len(alike) >= FEWEST_EPOCHS else None


def _table_of_parts(chain: Chain, objects: list[object], steps: list[Step], seen: list[int]) -> int | None:
    """Where the ways of several epochs part among a torch module's layers, and no container in those grows."""
    common = [index for index in range(len(steps) + 1) if id(objects[index]) in (chain.common or ())]
    if not common or (at := common[-1]) == len(steps) or id(objects[at]) not in chain.shared:
        return None
    has_a_container = any(step.is_entry for index in seen if index > at for step in steps[index:][:1])
    return at if is_table_of_parts(steps[at].of, objects[at]) and not has_a_container else None


def _ends_in_a_librarys_extension(end: object, owners: list[str]) -> bool:
    is_data = module_of(type(end)) == "builtins" or reader_for(type(end)) is not None
    return owners[0] == USER and owners[-1] == LIBRARY and not is_data


def _text(steps: list[Step]) -> str:
    texts = [step.text for step in steps if step.text]
    if len(texts) > _MOST_STEPS:
        texts = [*texts[: _MOST_STEPS // 2], " ... ", *texts[-(_MOST_STEPS // 4) :]]
    return "".join(texts)


def _edges(steps: list[Step]) -> tuple[Edge, ...]:
    return tuple(step.edge for step in steps if step.text)[-_MOST_STEPS:]


def _note(mechanism: Mechanism, steps: list[Step]) -> str | None:
    if mechanism.note or mechanism.registry:
        return mechanism.note or f"it is registered with {mechanism.registry}"
    cells = (step.edge.name for step in steps if step.edge.via == Via.VARIABLE and step.attribute)
    return next((f"the closure's variable `{name}`" for name in cells), None)


def _last_named(steps: list[Step]) -> int:
    """The index of the object at which the path's text ends."""
    return max((index + 1 for index, step in enumerate(steps) if step.text), default=0)


def _end_of(
    chain: Chain, objects: list[object], steps: list[Step], grows: int
) -> tuple[ArrayInfo | None, bool]:
    """The array at which the path ends, and whether most of the memory is in its autograd graph."""
    for at in range(_last_named(steps), len(objects)):
        if array := info_of(value := objects[at]):
            is_tensor = is_named(value, "torch.Tensor")
            reader = reader_for(type(value)) if is_tensor or is_named(value, "numpy.ndarray") else None
            own = contents(value, reader)[0] if reader else None
            # A stale pointer can lead to another turn's block, so the size of its own storage decides.
            is_stale = (
                is_tensor and own and chain.is_guessed and not chain.block / 2 < own.size <= chain.block
            )
            if is_stale or (own and own.size == array.shown):
                array = array._replace(shown=None)  # it is no view of the block, which may be its header
            elif array.shown and shows_all(objects[min(grows, at) : at + 1], array.shown, chain.block):
                array = array._replace(shown=None)
            is_more = array.has_graph and own is not None and chain.bytes >= 1.5 * own.size
            return array, is_more or any(map(is_autograd_node, objects))
    return None, False


def _link(objects: Sequence[object]) -> Edge | None:
    """The edge that best names a link. A closure's variable says more than the attribute that has the closure."""
    edges = [step.edge for step in steps_along(list(objects)) if step.edge.name]
    unnamed = Edge(Via.PART) if objects else None
    return min(edges, key=lambda edge: edge.via != Via.VARIABLE, default=unnamed)
