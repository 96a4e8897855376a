"""A chain of references, written the way a person would follow it."""

from __future__ import annotations

import collections
import gc
import itertools
import operator
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..._host import privacy
from ..._inspection import bases, is_a, name_of, namespace
from ..._model.edges import ENTRIES, Edge, Via
from ..._model.placeholders import has_placeholder
from .buffers import has_objects, is_autograd_node, reader_for
from .classes import SEQUENCES, attributes, is_named, slots

METHOD_WRAPPERS = (property, classmethod, staticmethod)

_LONGEST_KEY = 40
_TORCH_TABLES = ("_modules", "_parameters", "_buffers")
_FRAMES: dict[type, str] = {
    types.FrameType: "f_code",
    types.GeneratorType: "gi_code",
    types.CoroutineType: "cr_code",
    types.AsyncGeneratorType: "ag_code",
}
_DESCRIPTORS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__defaults__", "__kwdefaults__", "__code__"),
    types.CellType: ("cell_contents",),
    types.TracebackType: ("tb_next",),
    types.FrameType: ("f_back",),
    BaseException: ("__traceback__", "__context__", "__cause__", "args"),
}


class Step(NamedTuple):
    """From one object to the next. It has no text where a person would not write one."""

    text: str = ""
    edge: Edge = Edge(Via.PART)
    attribute: str | None = None  # the real name, which may be private: only `text` and `edge` may be shown
    of: object = None  # whose attribute it is; `None` for a module's global

    @property
    def is_entry(self) -> bool:
        return self.edge.via in ENTRIES


def member(words: str) -> Step:
    return Step(f" ({words})", Edge(Via.MEMBER))


def steps_along(objects: list[object], *, starts_with_globals: bool = False) -> list[Step]:
    steps: list[Step] = []
    for index, (parent, child) in enumerate(itertools.pairwise(objects)):
        before = objects[index - 1] if index else None
        if is_autograd_node(parent) or is_a(parent, METHOD_WRAPPERS):
            steps.append(Step())
        elif index == 0 and starts_with_globals:
            steps.append(_attribute(None, parent, child, objects))
        elif type(parent) is dict and (local := _thread_local_above(objects, index)) is not None:
            steps.append(_attribute(local, parent, child, objects))
        elif type(parent) is dict and _is_dict_of(before, parent, child):
            steps.append(_attribute(before, parent, child, objects))
        elif steps and is_a(parent, dict) and _is_table_of_names(steps[-1]):
            steps[-1], step = Step(), _child_by_name(steps[-1].of, parent, child, objects)
            steps.append(step)
        elif name := _variable(objects[max(index - 2, 0) : index + 2]):
            steps.append(_step(parent, child, objects)._replace(edge=Edge(Via.VARIABLE, name)))
        else:
            steps.append(_step(parent, child, objects))
    return steps


def _variable(objects: list[object]) -> str | None:
    """The closure's variable, or the argument with a default, whose value is the last of the objects."""
    match objects:
        case [*_, function, values, value] if is_a(function, types.FunctionType):
            code, defaults = function.__code__, function.__defaults__ or ()
            names = reversed(code.co_varnames[: code.co_argcount])
            pairs = zip(names, reversed(defaults) if values is defaults else (), strict=False)
        case [function, _, value, _] if is_a(function, types.FunctionType):
            pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        case _:
            return None
    return next((name for name, own in pairs if own is value), None)


def _thread_local_above(objects: list[object], index: int) -> object:
    """The `threading.local` that owns this dict, if any. It keeps its attributes in a dict for each thread."""
    is_inner = index >= 2 and type(objects[index - 1]) is dict
    above = objects[index - 2] if is_inner else objects[index - 1] if index else None
    return above if is_named(above, "_thread._local") else None


def _is_dict_of(owner: object, space: dict[Any, Any], child: object) -> bool:
    if is_a(owner, type):
        return _position(namespace(owner).values(), child) is not None
    return attributes(owner) is space


def _is_table_of_names(step: Step) -> bool:
    """Whether the dict's entries are written as attributes: `model.head`, not `model._modules['head']`."""
    if step.attribute in _TORCH_TABLES:
        return is_named(step.of, "torch.Module")
    return step.attribute == "_mock_children"


def is_table_of_parts(module: object, table: object) -> bool:
    """Whether a torch module keeps its layers, its parameters or its buffers in this dict."""
    return is_named(module, "torch.Module") and any(
        attributes(module).get(name) is table for name in _TORCH_TABLES
    )


def _child_by_name(owner: object, table: Any, child: object, path: list[object]) -> Step:
    step = _attribute(owner, table, child, path)
    if not step.attribute or step.attribute.isidentifier():
        return step
    is_index = step.attribute.isdecimal() and int(step.attribute) <= dict.__len__(table)
    key = step.attribute if is_index else privacy.quoted(step.attribute, path)
    return step._replace(text=f"[{key}]", edge=Edge(Via.PART))


def _step(parent: Any, child: object, path: list[object]) -> Step:
    if is_a(parent, dict) and (key := _key_of(parent, child)):
        return Step(f"[{_short(key[0], path)}]", Edge(Via.ITEM))
    for sequence in SEQUENCES:
        if is_a(parent, sequence) and (index := _position(sequence.__iter__(parent), child)) is not None:
            return Step(f"[{index}]", Edge(Via.PART if sequence is tuple else Via.ITEM))
    if child is attributes(parent):
        return Step()
    if child is type(parent):
        return Step(".__class__")
    named = attributes(parent) | slots(parent)
    for kind, names in _DESCRIPTORS.items():
        if is_a(parent, kind):
            named |= {name: vars(kind)[name].__get__(parent) for name in names}
    if is_a(parent, type):
        named = dict(namespace(parent))
    if (step := _attribute(parent, named, child, path)).text:
        return step
    if is_a(parent, dict | set):
        return Step(" (a key)", Edge(Via.KEY)) if is_a(parent, dict) else member("a member")
    if code := code_of(parent):
        return Step(f" (a local of {code.co_name})")
    if is_named(parent, "torch.Tensor") and type(child) is collections.OrderedDict:
        return member("its hooks")
    if is_named(parent, "numpy.ndarray"):
        return member("an element") if has_objects(parent) else Step()
    is_hidden = reader_for(type(parent)) is None and _position(gc.get_referents(parent), child) is None
    return member("in its native memory") if is_hidden else Step()


def code_of(value: object) -> types.CodeType | None:
    """The code of a frame, a generator or a coroutine."""
    return next((getattr(value, name) for kind, name in _FRAMES.items() if type(value) is kind), None)


def _attribute(owner: object, space: Any, child: object, path: list[object]) -> Step:
    key = _key_of(space, child)
    if not key or type(name := key[0]) is not str:
        return Step()
    if name.startswith("__") and name.endswith("__"):  # the interpreter's, which no line stores into
        return Step(f".{name}", Edge(Via.PART), name, owner)
    hidden = None if _is_declared(name, owner, space) else privacy.stand_in(name, path)
    return Step(f".{hidden or name}", Edge(Via.ATTRIBUTE, "" if hidden else name), name, owner)


def _is_declared(name: str, owner: object, space: Any) -> bool:
    """Whether a class declares the name, or a module that has no source to look in."""
    if owner is None:
        return not str(space.get("__file__")).endswith(".py")
    return any(name in namespace(base) for base in bases(type(owner)))


def _position(values: Iterable[object], child: object) -> int | None:
    """The child's index, by identity. The loop runs in C, so no other thread can change the container meanwhile."""
    try:
        return operator.indexOf(map(id, values), id(child))
    except (ValueError, RuntimeError):
        return None


def _key_of(mapping: Mapping[Any, Any], child: object) -> tuple[Any, ...]:
    """The child's key as a tuple of one, or an empty tuple if it is not among the values."""
    plain: Any = dict
    index = _position(plain.values(mapping), child)
    return () if index is None else tuple(itertools.islice(plain.keys(mapping), index, index + 1))


def _is_plain(key: object) -> bool:
    """Whether the key's `repr` is short and runs none of the user's code."""
    if type(key) is tuple:
        return len(key) <= 8 and all(map(_is_plain, key))
    if type(key) is int:
        return key.bit_length() <= 128
    is_atom = any(type(key) is kind for kind in (str, float, bool, bytes, type(None)))
    return is_atom or is_named(key, "torch.dtype", "numpy.dtype")


def _short(key: object, path: list[object]) -> str:
    text = _literal(key, path) if _is_plain(key) else f"<{name_of(type(key))}>"
    return text if len(text) <= _LONGEST_KEY or has_placeholder(text) else text[: _LONGEST_KEY - 3] + "..."


def _literal(key: Any, path: list[object]) -> str:
    """The key's `repr`, with private text hidden."""
    if type(key) is tuple:
        return f"({', '.join(_literal(item, path) for item in key)}{',' * (len(key) == 1)})"
    if is_named(key, "numpy.dtype") and key.names:
        return f"dtype({privacy.dtype_text(key)})"
    return privacy.quoted(key, path) if type(key) in (str, bytes) else repr(key)
