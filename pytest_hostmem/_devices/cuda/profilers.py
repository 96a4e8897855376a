"""Notices other users of CUPTI, which takes one subscriber.

If we hold it when torch.profiler first starts, that profiler records no CUDA events for the rest of the
process, so we must let go before it asks.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

# Tools that start the process and attach when it initialises CUDA.
_LAUNCHERS = {
    "NSYS_PROFILING_SESSION_ID": "Nsight Systems",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR": "Nsight Compute",
    "NV_SANITIZER_INJECTION_PORT_BASE": "Compute Sanitizer",
    "KINETO_USE_DAEMON": "torch's profiler daemon",
    "CUDA_INJECTION64_PATH": "the tool in CUDA_INJECTION64_PATH",
}

# What each profiler calls first. These names are looked up at that time, whatever alias the user calls.
_ENTRANCES = {
    ("torch.autograd.profiler", "_prepare_profiler"): "torch.profiler",
    ("jaxlib._profiler", "ProfilerSession"): "JAX's profiler",
    ("jaxlib._profiler", "start_server"): "JAX's profiler",
}


def launching_tool() -> str | None:
    return next((tool for variable, tool in _LAUNCHERS.items() if os.environ.get(variable)), None)


class ProfilerWatch:
    """Calls `step_aside` with a profiler's name just before it starts."""

    def __init__(self, step_aside: Callable[[str], None]) -> None:
        self._step_aside = step_aside
        self._replaced: dict[tuple[str, str], tuple[Any, Any]] = {}

    def start(self) -> None:
        self._wrap_entrances()
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Finds nothing. A framework imports many more modules after its profiler, so this runs in time."""
        self._wrap_entrances()

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)
        for (module, name), (original, wrapper) in self._replaced.items():
            if getattr(sys.modules.get(module), name, None) is wrapper:
                setattr(sys.modules[module], name, original)
        self._replaced.clear()

    def _wrap_entrances(self) -> None:
        for (module, name), profiler in _ENTRANCES.items():
            original = getattr(sys.modules.get(module), name, None)
            if original is not None and (module, name) not in self._replaced:
                wrapper = self._announcing(original, profiler)
                self._replaced[module, name] = (original, wrapper)
                setattr(sys.modules[module], name, wrapper)

    def _announcing(self, entrance: Callable[..., Any], profiler: str) -> Callable[..., Any]:
        @functools.wraps(entrance, updated=())
        def enter(*args: Any, **kwargs: Any) -> Any:
            self._step_aside(profiler)
            return entrance(*args, **kwargs)

        return enter
