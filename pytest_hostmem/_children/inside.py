"""What runs in a descendant: it starts the tracker, says which child this is, and finishes its record.

In a new interpreter pytest_hostmem.pth runs this file by its path. It imports only what Python has built in, and
leaves nothing of ours in `sys.modules`, so the child's own imports go as they would without it.
"""

import _imp
import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "PYTEST_HOSTMEM_CHILDREN"  # this file, and then the folder for the records
INTERPRETER = "interpreter"  # a file in that folder

_CORE = "pytest_hostmem._native._core"
_HOOKS_INTO_MALLOC = ("LD_PRELOAD", "PYTHONMALLOC", "NV_TPS_LAUNCH_TOKEN", "NSYS_PROFILING_SESSION_ID")
# By a process's target: the word for it, and the parameter that has its number.
_ROLES = {
    ("torch.multiprocessing.spawn", "_wrap"): ("rank", "i"),
    ("torch.utils.data._utils.worker", "_worker_loop"): ("worker", "worker_id"),
}


def interpreter() -> bytes:
    """The test's process has checked that the tracker can run, which holds for any process with the same answer."""
    return os.fsencode(ascii([sys.version, sys.prefix, *map(os.environ.get, _HOOKS_INTO_MALLOC)]))


def _folder() -> bytes:
    return os.fsencode(os.environ.get(VARIABLE, "").partition(os.pathsep)[2])


def _role(process: object) -> str:
    """Of a `multiprocessing.Process`, if there is one. Its name could be private, so that is not used."""
    fields = getattr(process, "__dict__", {})
    target, arguments = fields.get("_target"), fields.get("_args", ())
    if type(target) is type(_role) and (known := _ROLES.get((target.__module__, target.__name__))):
        number = dict(zip(target.__code__.co_varnames, arguments, strict=False)).get(known[1])
        if type(number) is int:
            return f"{known[0]} {number}"
    rank = os.environ.get("RANK", "")
    return f"rank {rank}" if rank.isdecimal() else ""


class Follower:
    """No error of its own may reach the child, whose output is not ours to add to."""

    def __init__(self, core: "Any") -> None:
        self._core = core
        os.register_at_fork(after_in_child=self._in_fork)

    def start(self) -> None:
        if self._core.follow(_folder(), False):
            self._core.mark_arenas()
            self._core.sample_objects(not os.environ.get("PYTHONMALLOC", "").startswith("malloc"))
            self._core.name_role(_role(None))
            atexit.register(self._core.stop)  # no thread may read frames while the interpreter frees them
            atexit.register(self.finish)

    def _in_fork(self) -> None:
        try:
            if (folder := _folder()) and self._core.follow(folder, True):
                caller = sys._getframe(1)
                is_process = caller.f_code.co_name == "_launch"
                self._core.name_role(_role(caller.f_locals.get("process_obj") if is_process else None))
                # multiprocessing ends a forked child with os._exit, and runs only threading's handlers before.
                getattr(sys.modules.get("threading"), "_threading_atexits", []).insert(0, self.finish)
                atexit.register(self.finish)
        except Exception:
            pass

    def finish(self) -> None:
        try:
            if role := _role(getattr(sys.modules.get("multiprocessing.process"), "_current_process", None)):
                self._core.name_role(role)
            self._core.finish_record()
        except Exception:
            pass


def _load_core() -> object:
    native = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_native", "_core")
    spec = type(sys.__spec__)(_CORE, None, origin=native + _imp.extension_suffixes()[0])
    try:
        return _imp.create_dynamic(spec)
    finally:
        sys.modules.pop(_CORE, None)


def _start_in_new_interpreter() -> None:
    with open(os.path.join(_folder(), os.fsencode(INTERPRETER)), "rb") as file:
        is_alike = file.read() == interpreter()
    if is_alike and _CORE not in sys.modules:
        Follower(_load_core()).start()


if __name__ == "__hostmem_child__":
    _start_in_new_interpreter()
