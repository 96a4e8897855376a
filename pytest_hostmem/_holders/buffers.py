"""The storage behind arrays and tensors, read without importing their libraries."""

from __future__ import annotations

import functools
import mmap
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .._host.allocators import touched_bytes
from .._inspection import is_a
from .._model.sizes import MiB, format_size


class Buffer(NamedTuple):
    address: int
    size: int
    memory: str = "host"
    note: str | None = None
    is_addressable: bool = False  # `address` is where the bytes are, in this process

    def resident(self) -> int:
        """Pages that nobody has touched are not memory."""
        return (
            touched_bytes(self.address, self.size)
            if self.is_addressable and self.size >= 4 * MiB
            else self.size
        )


# An object's own storage, if it has any, and what else it keeps alive out of the collector's sight.
Contents = tuple[Buffer | None, list[object]]


def _view_note(shown: int, size: int) -> str | None:
    return (
        f"a view of {format_size(shown)} keeps all {format_size(size)} alive" if 2 * shown <= size else None
    )


def _ndarray(array: Any) -> Contents:
    ndarray = sys.modules["numpy"].ndarray
    owner = array
    while is_a(base := ndarray.base.__get__(owner), ndarray):
        owner = base
    size, shown = ndarray.nbytes.__get__(owner), ndarray.nbytes.__get__(array)
    if base is not None:
        return None, [base]
    address = ndarray.__array_interface__.__get__(owner)["data"][0] if size >= 4096 else id(owner)
    elements = list(ndarray.flat.__get__(owner)[:100_000]) if ndarray.dtype.__get__(owner).kind == "O" else []
    return Buffer(address, size, note=_view_note(shown, size), is_addressable=True), elements


def _tensor(tensor: Any) -> Contents:
    """Nothing here may reach a subclass or a mode, or ask for the data, which would end a copy-on-write."""
    torch = sys.modules["torch"]
    base = torch._C.TensorBase if hasattr(torch._C, "TensorBase") else torch._C._TensorBase

    def read(name: str) -> Any:
        return getattr(base, name).__get__(tensor)

    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if torch._C._dispatch_keys(tensor).has(
            torch._C.DispatchKey.Python
        ):  # fake, or a wrapper of other tensors
            return None, []
        beside = [read("grad") if read("is_leaf") else read("grad_fn")]
        if read("device").type not in ("cpu", "cuda"):
            return None, beside
        if read("layout") is torch.sparse_coo:
            return None, [*beside, base._indices(tensor), base._values(tensor)]
        if read("layout") is torch.sparse_csr:
            return None, [*beside, base.crow_indices(tensor), base.col_indices(tensor), base.values(tensor)]
        storage = base.untyped_storage(tensor)
        is_lazy = hasattr(torch._C, "_is_cow_tensor") and torch._C._is_cow_tensor(tensor)
        address = torch._C._data_address(tensor) if is_lazy else storage.data_ptr()
        # Asking whether a tensor is pinned can start CUDA.
        pinned = not is_lazy and torch.cuda.is_initialized() and base.is_pinned(tensor)
        memory = "gpu" if read("is_cuda") else "pinned" if pinned else "host"
        note = _view_note(base.numel(tensor) * base.element_size(tensor), storage.nbytes())
        return Buffer(address, storage.nbytes(), memory, note, memory == "host"), beside


def _storage(storage: Any) -> Contents:
    return Buffer(storage._cdata, storage.nbytes(), "gpu" if storage.is_cuda else "host"), []


def _autograd_node(node: Any) -> Contents:
    beside = [following for following, _ in node.next_functions]
    node_type: Any = type(node)
    for name in _saved_names(node_type):
        saved = getattr(node, name, None)
        # `.data` skips unpack hooks, which could run the user's code.
        beside += [getattr(one, "data", None) for one in (saved if is_a(saved, tuple) else [saved])]
    return None, [*beside, getattr(node, "variable", None)]


@functools.cache
def _saved_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def _jax_array(array: Any) -> Contents:
    if array.is_deleted():
        return None, []
    on_host = all(device.platform == "cpu" for device in array.devices())
    return Buffer(id(array), array.nbytes, "host" if on_host else "gpu"), []


def _cupy_array(array: Any) -> Contents:
    memory = array.data.mem
    return Buffer(memory.ptr, memory.size, "gpu", _view_note(array.nbytes, memory.size)), []


def _mapping(mapping: mmap.mmap) -> Contents:
    return Buffer(id(mapping), len(mapping)), []


def _ctypes_array(array: Any) -> Contents:
    ctypes = sys.modules["ctypes"]
    return Buffer(ctypes.addressof(array), ctypes.sizeof(array)) if array._b_needsfree_ else None, []


_READERS: dict[tuple[str, str], Callable[[Any], Contents]] = {
    ("numpy", "ndarray"): _ndarray,
    ("torch", "Tensor"): _tensor,
    ("torch", "UntypedStorage"): _storage,
    ("jaxlib", "ArrayImpl"): _jax_array,
    ("cupy", "ndarray"): _cupy_array,
    ("mmap", "mmap"): _mapping,
    ("_ctypes", "Array"): _ctypes_array,
}


def reader_for(kind: type) -> Callable[[Any], Contents] | None:
    for base in type.mro(kind) if type(kind) is type else kind.__mro__:
        reader = _READERS.get(
            (str(vars(base).get("__module__") or base.__module__).partition(".")[0], base.__name__)
        )
        if reader:
            return reader
        if "next_functions" in vars(base):
            return _autograd_node
    return None


def is_autograd_node(value: object) -> bool:
    return reader_for(type(value)) is _autograd_node


def contents(value: object, reader: Callable[[Any], Contents]) -> Contents:
    try:
        return reader(value)
    except Exception:  # sparse, fake, closed or freed: there is no storage to count
        return None, []
