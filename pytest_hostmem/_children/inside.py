"""What runs in a descendant: it starts the tracker, says which child this is, and finishes its record.

In a new interpreter pytest_hostmem.pth runs this file by its path. It imports only what Python has built in, and
leaves nothing of ours in `sys.modules`, so the child's own imports go as they would without it. Only a child in which
memory piles up imports the code that finds its holder.
"""

import _imp
import _thread
import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any
if __name__ != "__hostmem_child__":
    from .._native import core

VARIABLE = "PYTEST_HOSTMEM_CHILDREN"  # this file, and then the folder for the records
INTERPRETER = "interpreter"  # a file in that folder

_LOOPS = "pytest_hostmem._recording.in_child"
_FIRST_PILE = 3 << 20  # leaves enough slices before a pile is worth a finding
_NOT_THE_USERS = ("<", os.path.dirname(os.__file__) + os.sep)
_CORE = "pytest_hostmem._native._core"
_HOOKS_INTO_MALLOC = ("LD_PRELOAD", "PYTHONMALLOC", "NV_TPS_LAUNCH_TOKEN", "NSYS_PROFILING_SESSION_ID")
# By a process's target: the word for it, and the parameter that has its number.
_ROLES = {
    ("torch.multiprocessing.spawn", "_wrap"): ("rank", "i"),
    ("torch.utils.data._utils.worker", "_worker_loop"): ("worker", "worker_id"),
}
_BATCH = {"idx", "fetcher"}  # the locals of a worker's loop with its number and its epoch
_FEWEST_BATCHES = 3


def interpreter() -> bytes:
    """A fingerprint of the interpreter.

    The tracker can run in any child that has the same one as the test's process.
    """
    return os.fsencode(ascii([sys.version, sys.prefix, *map(os.environ.get, _HOOKS_INTO_MALLOC)]))


def _folder() -> bytes:
    return os.fsencode(os.environ.get(VARIABLE, "").partition(os.pathsep)[2])


def _role(process: object) -> str:
    """The role of a `multiprocessing.Process`, or else the rank.

    A process's name could be private, so it is not used.
    """
    fields = getattr(process, "__dict__", {})
    target, arguments = fields.get("_target"), fields.get("_args", ())
    if type(target) is type(_role) and (known := _ROLES.get((target.__module__, target.__name__))):
        number = dict(zip(target.__code__.co_varnames, arguments, strict=False)).get(known[1])
        if type(number) is int:
            return f"{known[0]} {number}"
    rank = os.environ.get("RANK", "")
    return f"rank {rank}" if rank.isdecimal() else ""


def _is_from_a_handler(error: Exception) -> bool:
    """Whether a signal handler raised it. This repeats `signals.is_from_handler`, which a child must not import."""
    trace = error.__traceback__
    while trace and (inner := trace.tb_next):
        for value in inner.tb_frame.f_locals.values():
            if any(each is trace.tb_frame for each in (value if type(value) is tuple else (value,))):
                return True
        trace = inner
    return False


def _is_in_users_code() -> bool:
    """A rough test that needs no import. What piles up outside the user's code is never a finding."""
    frame = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_NOT_THE_USERS) or "-packages" in frame.f_code.co_filename:
        if frame.f_back is None:
            return False
        frame = frame.f_back
    return True


def _may_import() -> bool:
    """Whether a new interpreter can safely import our code, which brings some MiB of standard modules."""
    if __import__("_tracemalloc").is_tracing():
        return False
    # `threading` takes whichever thread imports it for the main one.
    return not _thread._count() or "threading" in sys.modules


class _Shadowed:
    """Stops our imports at a standard module whose name a file of the user's has. We would run that file."""

    def __init__(self) -> None:
        self._folder = sys.path[0] or "."
        self._thread = _thread.get_ident()

    def find_spec(self, name: str, *_: object) -> None:
        if name in sys.stdlib_module_names and _thread.get_ident() == self._thread:
            files = (f"{name}.py", os.path.join(name, "__init__.py"))
            if any(os.path.exists(os.path.join(self._folder, file)) for file in files):
                raise ImportError(name)


def _import_loops() -> "Any":
    return __import__(_LOOPS, fromlist=["ChildLoops"]).ChildLoops


def _import_in_a_new_interpreter() -> "Any":
    finder: Any = _Shadowed()
    # Another thread may be going through the list, so it is replaced and not changed.
    own, sys.meta_path = sys.meta_path, [finder, *sys.meta_path]
    try:
        return _import_loops()
    finally:
        own[:] = [each for each in sys.meta_path if each is not finder]
        sys.meta_path = own


class Follower:
    """Follows one child. It must raise no error of its own, since the child's output is not ours to add to."""

    def __init__(self) -> None:
        self._folder, self._is_forked = b"", False
        self._loops: Any = None
        self._batches: list[object] = []  # those in which a pile has risen
        self._busy = _thread.allocate_lock()
        os.register_at_fork(after_in_child=self._in_fork)

    def start(self) -> None:
        if core.follow(folder := _folder(), False):
            self._watch_piles(folder, is_forked=False)
            core.mark_arenas(os.environ.get("PYTHONMALLOC", "").startswith("mimalloc"))
            core.sample_objects(not os.environ.get("PYTHONMALLOC", "").startswith("malloc"))
            core.name_role(_role(None))
            atexit.register(core.stop)  # no thread may read frames while the interpreter frees them
            atexit.register(self.finish)

    def _in_fork(self) -> None:
        try:
            if (folder := _folder()) and core.follow(folder, True):
                self._watch_piles(folder, is_forked=True)
                caller = sys._getframe(1)
                is_process = caller.f_code.co_name == "_launch"
                core.name_role(_role(caller.f_locals.get("process_obj") if is_process else None))
                # multiprocessing ends a forked child with os._exit, and runs only threading's handlers before.
                getattr(sys.modules.get("threading"), "_threading_atexits", []).insert(0, self.finish)
                atexit.register(self.finish)
        except Exception:
            pass

    def _watch_piles(self, folder: bytes, *, is_forked: bool) -> None:
        self._folder, self._is_forked, self._loops = folder, is_forked, None
        self._batches = []
        self._busy = _thread.allocate_lock()  # a thread of the parent's may have held it
        core.watch_piles(self._on_due)
        core.ignore_piles_below(_FIRST_PILE)

    def _on_due(self) -> None:
        """Runs between two instructions of any thread."""
        busy = self._busy
        if not busy.acquire(blocking=False):
            return
        try:
            self._name_role()
            if self._loops is None and _thread._count() and not _is_in_users_code():
                return  # the thread that has the pile comes here next
            is_early = self._loops is None and core.ignore_piles_below(_FIRST_PILE)
            if is_early or sys.modules["_frozen_importlib"]._module_locks:  # a module may be half imported
                return
            if self._loops is None:
                if self._may_be_a_batch() or not (_is_in_users_code() and (self._is_forked or _may_import())):
                    return
                loops = _import_loops() if self._is_forked else _import_in_a_new_interpreter()
                self._loops = loops(os.fsdecode(self._folder), is_forked=self._is_forked)
                core.ignore_piles_below(0)
            self._loops.on_due()
        except Exception as error:
            core.watch_piles(None)
            if _is_from_a_handler(error):
                raise
        finally:
            busy.release()

    def _may_be_a_batch(self) -> bool:
        """Whether the pile may be only a DataLoader's batch. A leak reaches new heights in batch after batch."""
        frame = sys._getframe().f_back
        while frame and frame.f_code.co_name != "_worker_loop":
            frame = frame.f_back
        rows = core.own_locals([frame] if frame else [])  # touching the parent's would copy their pages
        batch = [value if type(value) is int else id(value) for *_, name, value in rows if name in _BATCH]
        if batch and [batch] != self._batches[-1:]:
            self._batches = [*self._batches[-_FEWEST_BATCHES:], batch]
        return 0 < len(self._batches) < _FEWEST_BATCHES

    def _name_role(self) -> None:
        """Names the role again, since a spawned process learns what it is to run only after its imports."""
        if role := _role(getattr(sys.modules.get("multiprocessing.process"), "_current_process", None)):
            core.name_role(role)

    def finish(self) -> None:
        try:
            self._name_role()
            core.finish_record()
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
        globals()["core"] = _load_core()
        Follower().start()


if __name__ == "__hostmem_child__":
    _start_in_new_interpreter()
