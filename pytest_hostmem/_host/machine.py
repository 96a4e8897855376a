"""Facts about the machine, the cgroup and the launcher that this process runs under."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_LIBRARIES = ("pytest", "numpy", "scipy", "torch", "jax", "cupy", "onnxruntime", "ttnn")

# Each launcher's variables for the rank and for the number of ranks. The innermost launcher comes first.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("PMIX_RANK", None),
)


def describe_machine() -> dict[str, str]:
    return {
        "platform": f"{platform.system()} {platform.machine()}",
        "kernel": platform.release(),
        "python": platform.python_version(),
        "cpus": str(os.cpu_count()),
    }


def imported_libraries() -> dict[str, str]:
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {name: str(version) for name, version in versions.items() if version is not None}


def rank() -> int | None:
    for rank_variable, size_variable in _LAUNCHERS:
        number = os.environ.get(rank_variable, "")
        size = os.environ.get(size_variable, "") if size_variable else "2"
        if number.isdigit() and size.isdigit() and int(size) > 1:
            return int(number)
    return None


def launch_id() -> str:
    """The same for the ranks of one launch, and different for the next."""
    environment = os.environ
    if "SLURM_STEP_ID" in environment and "TORCHELASTIC_RUN_ID" not in environment:
        name = f"slurm-{environment.get('SLURM_JOB_ID')}-{environment['SLURM_STEP_ID']}"
    elif "PMIX_NAMESPACE" in environment:
        name = environment["PMIX_NAMESPACE"]
    else:
        import psutil

        variables = {rank_variable for rank_variable, _ in _LAUNCHERS} & set(environment)
        ours = {variable: environment[variable] for variable in variables}
        launcher = psutil.Process()
        with contextlib.suppress(psutil.Error):
            for launcher in psutil.Process().parents():  # past any wrapper script of this rank's
                if not ours.items() <= launcher.environ().items():
                    break
        name = f"{launcher.pid}-{launcher.create_time():.0f}"
    return re.sub(r"[^\w.-]", "-", name)


def _cgroups() -> Iterator[Path]:
    """This process's memory cgroup and its ancestors, for versions 1 and 2."""
    try:
        entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, name in entries:
        if controllers == "" or "memory" in controllers.split(","):
            mount = Path("/sys/fs/cgroup/memory" if controllers else "/sys/fs/cgroup")
            group = mount / name.lstrip("/")
            yield from (folder for folder in (group, *group.parents) if folder.is_relative_to(mount))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def memory_ceiling() -> int:
    """The tightest cgroup limit, else the machine's memory."""
    import psutil

    limits = [_read(group / name) for group in _cgroups() for name in ("memory.max", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def oom_counter() -> str | None:
    """The file that counts the OOM kills in this process's cgroup."""
    files = (group / name for group in _cgroups() for name in ("memory.events", "memory.oom_control"))
    return next((str(file) for file in files if oom_kills(str(file)) is not None), None)


def oom_kills(counter: str) -> int | None:
    match = re.search(r"^oom_kill (\d+)", _read(Path(counter)), re.MULTILINE)
    return int(match[1]) if match else None
