"""Made-up captures, and their analysis."""

from functools import partial

from harness import MiB

from pytest_hostmem._capture.faults import Faults
from pytest_hostmem._host.ownership import Ownership
from pytest_hostmem._host.symbols import Library
from pytest_hostmem._model.allocations import Allocation, AllocationLog, BlockKind
from pytest_hostmem._model.capture import Capture
from pytest_hostmem._model.lifetimes import AllocationSite
from pytest_hostmem._model.readings import Reading
from pytest_hostmem._model.records import TestRecord
from pytest_hostmem._model.retained import RetainedMemory, Share
from pytest_hostmem._model.stack import IMPORT_FUNCTION, Frame, Stack
from pytest_hostmem._peaks.attributor import Attributor
from pytest_hostmem._peaks.rules import Rules
from pytest_hostmem._recording.record import analyse

IMPORTING = Stack((Frame("<frozen importlib._bootstrap>", IMPORT_FUNCTION, 1),))

_AT_REST = Reading.of(100 * MiB, 0, 0, 0, 100 * MiB, 0, 0, 1)
_NOTHING = RetainedMemory()
_RUNTIME = Library("/opt/libruntime.so")
_NATIVE = [(Library("/lib/libc.so.6"), "malloc"), (_RUNTIME, "std::vector::resize"), (_RUNTIME, "rt::stage")]
IN_THE_RUNTIME = tuple(range(len(_NATIVE)))  # as addresses
LOADING_KERNELS = (len(_NATIVE),)
_NATIVE.append((Library("/lib/libcuda.so.1"), "cuLibraryLoadData"))
IN_BLAS = (len(_NATIVE),)
_NATIVE.append((Library("/lib/libopenblas.so.0"), "dgemm"))


class Symbols:
    def library(self, address):
        return _NATIVE[address][0]

    def load(self, addresses):
        pass

    def function(self, address):
        return _NATIVE[address][1]


def at(line, category=None, native=()):
    """The user's file does not exist, so a region gives the category."""
    return Stack((Frame("/project/test_it.py", "test_it", line),), native, (category,) if category else ())


def log_of(*moments, kind=BlockKind.HEAP, **fields):
    """Each moment gives the MiB that a stack holds from then on, in one block."""
    rows = {}
    changes = tuple(
        tuple(
            (rows.setdefault(stack, len(rows)), int(size > 0), int(size * MiB))
            for stack, size in held.items()
        )
        for held in moments
    )
    return AllocationLog(tuple(Allocation(stack, 0, kind) for stack in rows), changes, **fields)


def warm_up(size, library, *stacks):
    site = AllocationSite(0, 0, 0, library=library)
    return RetainedMemory(warmup=(Share(site, size * MiB),), warmup_stacks=frozenset(stacks))


def capture_of(log, rise, *, rises=None, retained=_NOTHING, **fields):
    """Resident memory rose by `rise` MiB. Unless `rises` says otherwise, the blocks explain that."""
    rises = rises or log_of({at(1): rise}, kind=BlockKind.EXPLAINED_RISE)
    fields = {"retained": retained, "source": "tracker" if log else "sampler"} | fields
    return Capture(_AT_REST, _AT_REST, rise=int(rise * MiB), rises=rises, log=log, **fields)


def analysed(capture, **fields):
    """An error in an optional step is raised."""

    def fail(warning):
        raise AssertionError(warning)

    blank = partial(TestRecord, "test_it.py::test_it", "test_it.py::test_it", "passed", **fields)
    return analyse(capture, blank, Attributor(Ownership("/project"), Rules({})), Symbols(), Faults(fail).step)


def shares_of(sites):
    return [(site.category, site.line, site.bytes / MiB) for site in sites]
