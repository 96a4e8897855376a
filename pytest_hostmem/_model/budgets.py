"""The marker's keys. A new budget on a single test is one row here."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto

from .frozen import frozen
from .kinds import Kind
from .records import TestRecord

Reader = Callable[[TestRecord], int | None]

PARAM = "_param"  # a model's argument `<fixture>_param` gets that fixture's `request.param`


class Unit(Enum):
    BYTES = auto()
    COUNT = auto()
    FRACTION = auto()


@frozen
class Budget:
    unit: Unit = Unit.BYTES
    read: Reader | None = None  # the test's figure; None where the key is no budget on a single test
    figure: str = ""  # that figure's name in `TestRecord.lower_bounds`
    at_least: Reader | None = None  # reads a lower bound, for when the figure is missing
    warmup: Reader | None = None  # reads how much warm-up was left out of the figure
    needs: tuple[str, ...] = ()  # the other names under which `unmeasured` may say why it is missing
    memory: str = "host"
    kind: Kind = Kind.BUDGET  # the kind of finding that a breach gives


def _category(name: str) -> Budget:
    return Budget(
        read=lambda t: None if t.peak is None else t.category_peaks.get(name, 0), figure="categories"
    )


def _exact_regrowths(test: TestRecord) -> int:
    return max((each.count for each in test.regrowths or () if not each.approximate), default=0)


def _reallocations(test: TestRecord) -> int | None:
    if test.regrowths is None or any(each.approximate for each in test.regrowths):
        return None
    return _exact_regrowths(test)


def _gpu_retained(test: TestRecord) -> int | None:
    if test.device is None:
        return None if test.gpu_peak is None else 0
    return test.device.gpu_retained


def _of_device(field: str) -> Reader:
    return lambda test: getattr(test.device, field) if test.device else None


_PEAK = Budget(read=lambda t: t.peak, figure="peak", warmup=lambda t: t.peak_warmup)
_GPU = ("gpu", "cuda")
DRIVER = ("cuda", "pinned", "gpu")

BUDGETS = {
    "expected": _PEAK,
    "tolerance": Budget(Unit.FRACTION),
    "slack": Budget(),
    "peak": _PEAK,
    "retained": Budget(read=lambda t: t.retained, figure="retained", warmup=lambda t: t.warmup),
    "copy": _category("copy"),
    "readback": _category("readback"),
    "comparison": _category("comparison"),
    "growth": Budget(),  # judged over the whole sweep
    "step_growth": Budget(
        read=lambda t: max(t.steps.growth.values()) if t.steps else None, figure="step_growth"
    ),
    "reallocations": Budget(Unit.COUNT, _reallocations, "reallocations", _exact_regrowths, kind=Kind.CHURN),
    "children": Budget(read=lambda t: t.children_peak, figure="children"),
    "pinned": Budget(read=lambda t: t.pinned_peak, figure="pinned", needs=DRIVER, memory="pinned"),
    "gpu": Budget(
        read=lambda t: t.gpu_peak,
        figure="gpu_peak",
        at_least=_of_device("gpu_live_peak"),
        needs=_GPU,
        memory="gpu",
    ),
    "gpu_retained": Budget(
        read=_gpu_retained,
        figure="gpu_retained",
        at_least=_of_device("gpu_live_retained"),
        needs=_GPU,
        memory="gpu",
    ),
    "pinned_allocations": Budget(
        Unit.COUNT,
        _of_device("pinned_allocations"),
        "pinned_allocations",
        needs=DRIVER,
        memory="pinned",
        kind=Kind.PINNED_ALLOCATIONS,
    ),
    "pageable_readback": Budget(
        read=_of_device("pageable_readback"),
        figure="pageable_readback",
        needs=DRIVER,
        kind=Kind.PAGEABLE_READBACK,
    ),
}
