"""How much of a storage its views show between them. The rows of an array show all of it, and are no fault."""

from __future__ import annotations

import contextlib
import gc
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..thresholds import MOST_OF_IT
from .buffers import ARROW, arrow_class, is_python_tensor, unseen_by_torch
from .classes import is_named

_NEIGHBOURS = 1000  # on each side of a view; reading one takes some microseconds


class _Extent(NamedTuple):
    storage: int  # the same for all views of it
    start: float  # in bytes
    is_contiguous: bool


def shows_all(path: Sequence[object], shown: int, size: int) -> bool:
    """Whether a storage's views cover its `size`. The path leads from a container to one, of `shown` bytes."""
    return shown >= MOST_OF_IT * size or _shown_by_all(path, shown) >= MOST_OF_IT * size


def _shown_by_all(path: Sequence[object], shown: int) -> float:
    """Reference counts tell how many views there are, and the container's other entries how far they overlap."""
    view = path[-1]
    count = _count(view)
    if (own := _extent(view)) is None:
        return shown * count
    extents = map(_extent, {id(each): each for each in (*_siblings(path), view)}.values())
    starts = sorted(each.start for each in extents if each and each.storage == own.storage)
    if len(starts) == 1:
        return shown * count
    gaps = (later - earlier for earlier, later in itertools.pairwise(starts) if later > earlier)
    added = sum(min(gap, shown) if own.is_contiguous else shown for gap in gaps)
    return shown + added * max((count - 1) / (len(starts) - 1), 1)


def _siblings(path: Sequence[object]) -> list[object]:
    """The nearest views that the container leads to through objects of the path's types, or their dicts."""
    on_path, kinds = set(map(id, path)), {id(dict), *map(id, map(type, path))}
    views: list[object] = []
    level = list(path[:1])
    for _ in path[1:]:
        level = gc.get_referents(*level)
        at = next((index for index, each in enumerate(level) if id(each) in on_path), 0)
        level = [
            each for each in level[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS] if id(type(each)) in kinds
        ]
        views += (each for each in level if type(each) is type(path[-1]))
    return views


def _count(view: Any) -> int:
    """How many views there are of its storage, itself among them. Arrow does not tell."""
    for library in ("numpy", "cupy"):
        if is_named(view, f"{library}.ndarray"):
            base = sys.modules[library].ndarray.base.__get__(view)
            return 1 if base is None else (sys.getrefcount(base) - 2) * _count(base)  # less our two
    if type(view) is memoryview:
        return sum(sys.getrefcount(managed) - 3 for managed in gc.get_referents(view))  # and the list's
    if is_named(view, "torch.Tensor"):
        with contextlib.suppress(RuntimeError, AttributeError), unseen_by_torch() as (torch, base):
            storage = base.untyped_storage(view)  # which is one reference more, as is a view's base
            return max(int(torch._C._storage_Use_Count(storage._cdata)) - 1 - bool(base._is_view(view)), 1)
    return 1


def _of_ndarray(view: Any) -> _Extent:
    ndarray = sys.modules["numpy"].ndarray
    start = ndarray.__array_interface__.__get__(view)["data"][0]
    return _Extent(id(ndarray.base.__get__(view)), start, ndarray.flags.__get__(view).forc)


def _of_cupy_array(view: Any) -> _Extent:
    return _Extent(view.data.mem.ptr, view.data.ptr, view.flags.forc)


def _of_tensor(view: Any) -> _Extent | None:
    with unseen_by_torch() as (torch, base):
        if is_python_tensor(torch, view):
            return None
        start = base.storage_offset(view) * base.element_size(view)
        return _Extent(torch._C._data_address(view), start, base.is_contiguous(view))


def _of_arrow_data(view: Any) -> _Extent:
    """A table is sliced as its first column is."""
    own, array = arrow_class(view), view
    row = own.nbytes.__get__(view) / own.__len__(view)
    while not hasattr(own, "buffers"):
        array = (own.chunks if hasattr(own, "chunks") else own.columns).__get__(array)[0]
        own = arrow_class(array)
    return _Extent(own.buffers(array)[-1].address, own.offset.__get__(array) * row, is_contiguous=True)


_READERS: dict[str, Callable[[Any], _Extent | None]] = {
    "numpy.ndarray": _of_ndarray,
    "cupy.ndarray": _of_cupy_array,
    "torch.Tensor": _of_tensor,
    **dict.fromkeys(ARROW, _of_arrow_data),
}


def _extent(view: object) -> _Extent | None:
    try:
        return next((read(view) for name, read in _READERS.items() if is_named(view, name)), None)
    except Exception:  # sparse, empty or freed: it has no place in a storage
        return None
