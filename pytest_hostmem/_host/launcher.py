"""The launcher that started this process as one of several ranks: torchrun, mpirun or srun."""

from __future__ import annotations

import contextlib
import os
import re

# Each launcher's variables for the rank and for the number of ranks. The innermost launcher comes first.
# SLURM_NTASKS will not do: a batch script has it too, with SLURM_PROCID=0, and is a single process.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("PMIX_RANK", None),
)
_LAST_ORDINARY_STEP = 0xFFFFFFF0  # Slurm numbers the batch script and salloc's shell above this


def rank() -> int | None:
    for rank_variable, size_variable in _LAUNCHERS:
        if rank_variable == "SLURM_PROCID" and _is_slurm_shell():
            return None
        number = _number(rank_variable)
        if number is not None and (size_variable is None or (_number(size_variable) or 0) > 1):
            return number
    return None


def launch_id() -> str:
    """The same for the ranks of one launch, and different for the next."""
    if "PMIX_NAMESPACE" in os.environ:
        name = os.environ["PMIX_NAMESPACE"]
    elif (_number("SLURM_STEP_NUM_TASKS") or 0) > 1 and not _is_slurm_shell():
        name = f"slurm-{os.environ.get('SLURM_JOB_ID')}-{os.environ.get('SLURM_STEP_ID')}"
    else:
        name = _launching_process()
    return re.sub(r"[^\w.-]", "-", name)


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _is_slurm_shell() -> bool:
    """Whether this is the shell of `salloc` or `srun --pty`, which runs a command once for all tasks."""
    has_terminal = "SLURM_PTY_PORT" in os.environ and _number("SLURM_PROCID") == 0
    return has_terminal or (_number("SLURM_STEP_ID") or 0) > _LAST_ORDINARY_STEP


def _launching_process() -> str:
    import psutil

    ours = {variable: os.environ[variable] for variable, _ in _LAUNCHERS if variable in os.environ}
    launcher = psutil.Process()
    with contextlib.suppress(psutil.Error):
        for launcher in psutil.Process().parents():  # past any wrapper script of this rank's
            if not ours.items() <= launcher.environ().items():
                break
    return f"{launcher.pid}-{launcher.create_time():.0f}"
