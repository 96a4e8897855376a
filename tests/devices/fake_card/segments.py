"""torch's caching allocator with its segments, its snapshot and its error. CPU tensors stand for the blocks."""

import weakref

import frameworks
import torch

MiB = 1 << 20
CAPACITY = 1024 * MiB

_pool = frameworks.Pool(lambda address, size: frameworks._report(address, size, _pool.live, _pool.reserved))
_segments = []
taken_by_others = 0


def _snapshot():
    return [
        {
            "device": 0,
            "total_size": size,
            "blocks": [
                {"address": address, "size": own, "requested_size": own, "state": "active_allocated"}
                for address, own in blocks.items()
            ],
        }
        for size, blocks in _segments
    ]


def _statistics(device):
    live = {"current": _pool.live, "peak": _pool.peak, "allocated": _pool.handed_out}
    return {"allocated_bytes": {"all": live}, "reserved_bytes": {"all": {"current": _pool.reserved}}}


def _free(blocks, address):
    _pool._move(address, -blocks.pop(address))


def _new_segment(size):
    _segments[:] = [each for each in _segments if each[1]]
    reserved = sum(size for size, _ in _segments)
    if size > (free := CAPACITY - taken_by_others - reserved):
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {size / MiB:.2f} MiB. GPU 0 has a total capacity of 1.00 GiB "
            f"of which {free / MiB:.2f} MiB is free. Process 7 has 1.00 GiB memory in use. Of the allocated memory "
            f"{_pool.live / MiB:.2f} MiB is allocated by PyTorch, and {(reserved - _pool.live) / MiB:.2f} MiB is "
            "reserved by PyTorch but unallocated."
        )
    _segments.append((size, {}))
    return _segments[-1][1]


def empty(size):
    roomy = [blocks for total, blocks in _segments if total - sum(blocks.values()) >= size]
    blocks = roomy[-1] if roomy else _new_segment(size)
    tensor = torch.empty(size, dtype=torch.uint8)
    blocks[tensor.data_ptr()] = size
    _pool._move(tensor.data_ptr(), size)
    weakref.finalize(tensor.untyped_storage(), _free, blocks, tensor.data_ptr())
    return tensor


frameworks.start_cuda()
torch.cuda.memory_snapshot, torch.cuda._initialized = _snapshot, True
vars(torch._C).update(
    _cuda_memoryStats=_statistics, _cuda_getDeviceCount=lambda: 1, _cuda_getAllocatorBackend=lambda: "native"
)
