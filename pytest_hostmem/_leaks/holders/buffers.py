"""The storage behind arrays and tensors, read without importing their libraries."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..._host import privacy
from ..._host.allocators import touched_bytes
from ..._inspection import bases, is_a, name_of, namespace
from ..._model.sizes import MiB
from .classes import attributes, is_named, short_name

ARROW = ("pyarrow.Table", "pyarrow.RecordBatch", "pyarrow.ChunkedArray", "pyarrow.Array")
_MOST_COLUMNS = 3
# A node that Python has seen keeps its Python object, and torch then frees it by recursion. A chain of 40,000 of
# them overflows the stack, so only so many of the live ones are expanded.
_MOST_EXPANDED = 4000
# A node takes no weak reference. So each expanded one has this in its metadata, and its references count them.
_EXPANDED = object()
# A smaller buffer mostly gets used heap, and is not worth asking the kernel about.
_MAY_BE_UNTOUCHED = 4 * MiB


class Buffer(NamedTuple):
    address: int
    size: int
    memory: str = "host"
    is_addressable: bool = False  # `address` is where the bytes are, in this process

    def resident(self) -> int:
        """Pages that nobody has touched are not memory."""
        return (
            touched_bytes(self.address, self.size)
            if self.is_addressable and self.size >= _MAY_BE_UNTOUCHED
            else self.size
        )


# An object's own storage, if it has any, and the objects that it keeps alive without the collector seeing them.
Contents = tuple[Buffer | None, Iterable[object]]


class ArrayInfo(NamedTuple):
    """What is shown of an array or a tensor, and what decides how it holds its memory."""

    text: str  # its dtype and shape
    shown: int | None  # the bytes of its own elements
    has_graph: bool = False
    requires_grad: bool = False
    grad_has_graph: bool = False


def _ndarray(array: Any) -> Contents:
    ndarray = sys.modules["numpy"].ndarray
    owner = array
    while is_a(base := ndarray.base.__get__(owner), ndarray):
        owner = base
    size = ndarray.nbytes.__get__(owner)
    if base is not None:
        return None, [base]
    address = ndarray.__array_interface__.__get__(owner)["data"][0] if size >= 4096 else id(owner)
    # The elements are read only on demand: while one is replaced, its slot points at an object that is being freed.
    elements = ndarray.flat.__get__(owner) if ndarray.dtype.__get__(owner).kind == "O" else ()
    return Buffer(address, size, is_addressable=True), itertools.islice(elements, 100_000)


def _info_of_ndarray(array: Any) -> ArrayInfo:
    ndarray = sys.modules["numpy"].ndarray
    dtype, shape, size = (getattr(ndarray, name).__get__(array) for name in ("dtype", "shape", "nbytes"))
    return ArrayInfo(f"{privacy.dtype_text(dtype)} {shape}", None if dtype.hasobject else size)


@contextlib.contextmanager
def unseen_by_torch() -> Iterator[tuple[Any, Any]]:
    """Yields torch and its base class of tensors, with subclasses' overrides and modes switched off."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield torch, torch._C.TensorBase if hasattr(torch._C, "TensorBase") else torch._C._TensorBase


def is_python_tensor(torch: Any, tensor: Any) -> bool:
    """Whether it is a fake tensor or a wrapper of others. Even reading its shape may run Python code."""
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


def _info_of_tensor(tensor: Any) -> ArrayInfo | None:
    with unseen_by_torch() as (torch, base):
        if is_python_tensor(torch, tensor):
            return None
        dtype, shape, layout, is_leaf, requires_grad = (
            getattr(base, name).__get__(tensor)
            for name in ("dtype", "shape", "layout", "is_leaf", "requires_grad")
        )
        grad = base.grad.__get__(tensor) if is_leaf else None
        grad_has_graph = grad is not None and not base.is_leaf.__get__(grad)
        shown = base.numel(tensor) * base.element_size(tensor) if layout is torch.strided else None
        return ArrayInfo(f"{dtype} {tuple(shape)}", shown, not is_leaf, requires_grad, grad_has_graph)


def _tensor(tensor: Any, *, wants_size: bool = True) -> Contents:
    """Reads a tensor's storage. It never asks for a lazy clone's data, which would force the copy."""

    def read(name: str) -> Any:
        return getattr(base, name).__get__(tensor)

    with unseen_by_torch() as (torch, base):
        if is_python_tensor(torch, tensor):
            return None, []
        has_grad = read("is_leaf") or read("retains_grad")
        beside = [read("grad") if has_grad else None, read("grad_fn")]
        if read("device").type not in ("cpu", "cuda"):
            return None, beside
        if read("layout") is torch.sparse_coo:
            return None, [*beside, base._indices(tensor), base._values(tensor)]
        if read("layout") is torch.sparse_csr:
            return None, [*beside, base.crow_indices(tensor), base.col_indices(tensor), base.values(tensor)]
        if not wants_size:
            return Buffer(torch._C._data_address(tensor), 0), beside
        storage = base.untyped_storage(tensor)
        is_lazy = hasattr(torch._C, "_is_cow_tensor") and torch._C._is_cow_tensor(tensor)
        address = torch._C._data_address(tensor) if is_lazy else storage.data_ptr()
        # Asking whether a tensor is pinned can start CUDA.
        pinned = not is_lazy and torch.cuda.is_initialized() and base.is_pinned(tensor)
        memory = "gpu" if read("is_cuda") else "pinned" if pinned else "host"
        return Buffer(address, storage.nbytes(), memory, memory == "host"), beside


def address_alone(tensor: Any) -> Contents:
    """Makes no Python object for the storage. torch would keep that, and it would seem to be lost."""
    return _tensor(tensor, wants_size=False)


def address_of(value: object) -> int | None:
    """Where the data of a tensor or an array begins."""
    reader = reader_for(type(value))
    own = (
        contents(value, address_alone if reader is _tensor else reader)[0]
        if reader in (_tensor, _ndarray)
        else None
    )
    return own.address if own else None


def shares_its_storage(value: Any) -> bool:
    """Whether it is a tensor, and torch's C++ has a second reference to it or to its storage."""
    if is_named(value, "torch.Tensor"):
        with contextlib.suppress(RuntimeError, AttributeError), unseen_by_torch() as (torch, base):
            if not is_python_tensor(torch, value):
                storage = base.untyped_storage(value)  # which is one reference more
                return bool(base._use_count(value) > 1 or torch._C._storage_Use_Count(storage._cdata) > 2)
    return False


def can_read_graphs() -> bool:
    return sys.getrefcount(_EXPANDED) < _MOST_EXPANDED


def is_expanded(node: Any) -> bool:
    return __name__ in node.metadata


def following(node: Any) -> list[object]:
    """The next nodes of an autograd graph, as long as asking for them is safe."""
    if can_read_graphs():
        node.metadata[__name__] = _EXPANDED
    return [each for each, _ in node.next_functions if each is not None] if is_expanded(node) else []


def _storage(storage: Any) -> Contents:
    return Buffer(storage._cdata, storage.nbytes(), "gpu" if storage.is_cuda else "host"), []


def saved_by(node: Any) -> Iterator[Any]:
    """The node's saved variables. Their `.data` skips unpack hooks, which could run the user's code."""
    names = (name for base in bases(type(node)) for name in namespace(base))
    for name in [name for name in names if name.startswith("_raw_saved_")]:
        saved = getattr(node, name, None)
        yield from saved if is_a(saved, tuple) else [saved]


def _autograd_node(node: Any) -> Contents:
    saved = (getattr(one, "data", None) for one in saved_by(node))
    return None, [*following(node), *saved, getattr(node, "variable", None)]


def _jax_array(array: Any) -> Contents:
    if array.is_deleted():
        return None, []
    on_host = all(device.platform == "cpu" for device in array.devices())
    return Buffer(id(array), array.nbytes, "host" if on_host else "gpu"), []


def _cupy_array(array: Any) -> Contents:
    memory = array.data.mem
    return Buffer(memory.ptr, memory.size, "gpu"), []


def _info_of_device_array(array: Any) -> ArrayInfo:
    return ArrayInfo(f"{array.dtype} {array.shape}", array.nbytes)


def arrow_class(value: object) -> Any:
    """The nearest of Arrow's own classes, since a subclass may run the user's code."""
    return next(base for base in bases(type(value)) if short_name(base) in ARROW)


def _arrow_type(value: Any) -> str:
    own, arrow = arrow_class(value), sys.modules["pyarrow.lib"]
    if hasattr(own, "schema"):
        return str(own.schema.__get__(value).to_string(show_field_metadata=False, show_schema_metadata=False))
    return str(arrow.DataType.__str__(own.type.__get__(value)))


def _arrow_data(value: Any) -> Contents:
    """Reads Arrow data down to its buffers, since a slice keeps the whole of its parent's."""
    own = arrow_class(value)
    if "extension<" in (kind := _arrow_type(value)) or "dictionary<" in kind:
        # Unwrapping the first would call the user's class, and the second does not list its dictionary's buffers.
        return Buffer(id(value), own.get_total_buffer_size(value)), []
    if hasattr(own, "buffers"):
        return None, own.buffers(value)
    return None, (own.chunks if hasattr(own, "chunks") else own.columns).__get__(value)


def _arrow_buffer(buffer: Any) -> Contents:
    if buffer.parent is not None:
        return None, [buffer.parent]
    return Buffer(buffer.address, buffer.size, "host" if buffer.is_cpu else "gpu"), []


def _info_of_arrow(value: Any) -> ArrayInfo:
    own = arrow_class(value)
    if hasattr(own, "schema"):
        columns = itertools.islice(own.schema.__get__(value), _MOST_COLUMNS)
        kind = ", ".join(
            f"{privacy.shown(column.name)}: {_without_fields(column.type)}" for column in columns
        )
    else:
        kind = _without_fields(own.type.__get__(value))
    return ArrayInfo(
        f"an Arrow {name_of(own)} of {own.__len__(value):,} rows ({kind})", own.nbytes.__get__(value)
    )


def _without_fields(arrow_type: Any) -> str:
    """The type's name alone, `struct` for `struct<name: string>`, since field names come from the user's data."""
    return str(sys.modules["pyarrow.lib"].DataType.__str__(arrow_type)).partition("<")[0]


def _polars_data(value: Any) -> Contents:
    """Asks the Rust object for its size, since a subclass may run the user's code."""
    own = attributes(value)
    data = own["_df"] if "_df" in own else own["_s"]
    return Buffer(id(data), data.estimated_size()), []


def _info_of_memoryview(view: memoryview) -> ArrayInfo:
    return ArrayInfo(f"a memoryview of shape {view.shape}", view.nbytes)


def _mapping(mapping: mmap.mmap) -> Contents:
    return Buffer(id(mapping), mmap.mmap.__len__(mapping)), []


def _ctypes_array(array: Any) -> Contents:
    ctypes = sys.modules["ctypes"]
    return Buffer(ctypes.addressof(array), ctypes.sizeof(array)) if array._b_needsfree_ else None, []


_READERS: dict[str, Callable[[Any], Contents]] = {
    "numpy.ndarray": _ndarray,
    "torch.Tensor": _tensor,
    "torch.UntypedStorage": _storage,
    "jaxlib.ArrayImpl": _jax_array,
    "cupy.ndarray": _cupy_array,
    "mmap.mmap": _mapping,
    "_ctypes.Array": _ctypes_array,
    "polars.DataFrame": _polars_data,
    "polars.Series": _polars_data,
    "pyarrow.Buffer": _arrow_buffer,
    **dict.fromkeys(ARROW, _arrow_data),
}
_INFO_READERS: dict[str, Callable[[Any], ArrayInfo | None]] = {
    "numpy.ndarray": _info_of_ndarray,
    "torch.Tensor": _info_of_tensor,
    "jaxlib.ArrayImpl": _info_of_device_array,
    "cupy.ndarray": _info_of_device_array,
    "builtins.memoryview": _info_of_memoryview,
    **dict.fromkeys(ARROW, _info_of_arrow),
}


def reader_for(kind: type) -> Callable[[Any], Contents] | None:
    for base in bases(kind):
        if reader := _READERS.get(short_name(base)):
            return reader
        if is_a(namespace(base).get("next_functions"), types.GetSetDescriptorType):
            return _autograd_node
    return None


def info_of(value: object) -> ArrayInfo | None:
    name = next((name for name in _INFO_READERS if is_named(value, name)), None)
    try:
        return _INFO_READERS[name](value) if name else None
    except Exception:  # nested, released or deleted: it has no shape to tell
        return None


def has_objects(array: object) -> bool:
    return bool(sys.modules["numpy"].ndarray.dtype.__get__(array).hasobject)


def is_autograd_node(value: object) -> bool:
    return reader_for(type(value)) is _autograd_node


def contents(value: object, reader: Callable[[Any], Contents]) -> Contents:
    try:
        return reader(value)
    except Exception:  # sparse, fake, closed or freed: there is no storage to count
        return None, []
