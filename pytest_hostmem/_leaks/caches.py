"""Caches that lifetimes cannot tell from a leak until they are full, and that are known to have a bound.

Their growth is reported only once it is large, and counts against a budget. It does not fail a strict run.
"""

from __future__ import annotations

import re

from .._host.ownership import package_of
from .._model.kinds import Cause
from .._model.lifetimes import AllocationSite, first_use_of
from .._model.place import Site, native_function
from .._model.pools import ARROWS, pool_of
from .._model.stack import Stack
from .warmup import STARTING_CUDA

BLAS = r"openblas|libblis|libmkl|\bmkl_"
CUDA_COMPILERS = r"libcudnn|libcublasLt|libnvrtc|libnvJitLink|libnvidia-"
CUDA_LIBRARIES = r"lib(cublas|cudnn|cufft|cusolver|cusparse|curand|cutensor|nccl|nvinfer)"
CUDA_ITSELF = r"libcuda(rt)?\.so|libcupti"
_ONEDNN = (
    r"dnnl::impl::|Xbyak::|ideep::utils::lru_cache"  # its kernels and their caches, and no tensor's data
)
FFT_PLANS = r"pocketfft|duccfft|ducc0"  # SciPy caches the plans for its last few lengths
_FFT_KERNELS = r"pocketfft::detail::|ducc0::detail_fft::"  # they make plans, and NumPy makes the results

# Patterns that match "library function" of the code that allocated.
LOADING_KERNELS = r"\bcu(da)?(Library|Kernel|Module|LaunchKernel|Func|Occupancy)"  # each can load one lazily
PINNING = r"libcuda\.so\S* (None|cuMemHostAlloc|cuMemAllocHost)"  # they may leave no frame of their own
_BY_ALLOCATOR = re.compile(
    "|".join(
        (
            BLAS,
            CUDA_COMPILERS,
            "libcupti",
            LOADING_KERNELS,
            PINNING,  # The driver's slabs and tables. The pinned blocks themselves are judged from the ledger.
            r"cudnn_frontend::|run_cudnn_SDP_|cublasLtMatmul",
            FFT_PLANS,
            _ONEDNN,
        )
    )
)
_RUNTIMES = re.compile(
    "|".join((BLAS, _ONEDNN, _FFT_KERNELS, CUDA_ITSELF, CUDA_COMPILERS, CUDA_LIBRARIES, "cudnn_frontend::"))
)
# The package that holds the cache.
_BY_PACKAGE = ("linecache", "re", "encodings", "mimetypes", "sysconfig", "typing")
# The functions of torch whose C++ code keeps a tensor for good: the state of cuDNN's dropout.
_KEEP_STATE = ("LSTM.forward", "GRU.forward", "RNN.forward")


def state_on_a_device(stack: Stack) -> str | None:
    """The label for a device's block that no Python object holds, if its caller is known to make one at first use."""
    is_known = any(
        each.function in _KEEP_STATE and package_of(each.file) == "torch" for each in stack.frames[:1]
    )
    return first_use_of("libcudnn") if is_known else None


def is_a_runtimes_own(site: AllocationSite) -> bool:
    """Whether the memory is a runtime's own, which no Python object can hold.

    A search would mislead: every CUDA object leads to the context, and so seems to hold it.
    """
    if site.library == STARTING_CUDA or site.cause == Cause.ALLOCATOR:
        return True
    native = native_function(filter(None, [site.origin]))
    return bool(native and site.memory == "host" and _RUNTIMES.search(native.search_text))


def is_made_for_a_known_cache(origin: Site) -> bool:
    """For a line whose holder cannot be searched for, as in a child process."""
    is_pythons = (origin.function or "").partition(".")[0] in _BY_PACKAGE
    return is_pythons or is_known_cache(AllocationSite(0, 0, 0, origin=origin))


def is_known_cache(site: AllocationSite) -> bool:
    if site.holders:
        main = site.holders[0]
        package = main.module.partition(".")[0]
        is_pythons = main.owner == "library" and main.mechanism is None and package in _BY_PACKAGE
        return is_pythons or main.mechanism == "small_cache"
    native = native_function(filter(None, [site.origin]))
    if pool_of(native) not in (None, ARROWS):
        return True  # Its threads' caches count as in use. Only Arrow counts exactly.
    # The driver has many entry points, so what it keeps for a compiler is known by the outer call.
    entry = site.blame and site.blame.entry
    is_for_cudnn = bool(entry and site.memory == "host" and "cudnn" in entry.search_text)
    return is_for_cudnn or bool(native and _BY_ALLOCATOR.search(native.search_text))
