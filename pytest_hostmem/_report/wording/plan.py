"""What `hostmem plan` prints."""

from __future__ import annotations

from ..._fit.plan import Option, Plan, Shrinking
from ..._fit.policy import HEADROOM
from ..._fit.replay import Case
from ..._model.sizes import format_size
from ..text import plural, printable
from .fit import duration

_MOST_ROWS = 5  # without -v


def plan_lines(plan: Plan, *, everything: bool = False) -> list[str]:
    most = None if everything else _MOST_ROWS
    lines = [
        f"{plural(plan.tests, 'test')} in {format_size(plan.memory)} of host memory, on {plural(plan.cores, 'core')}",
        f"a worker holds up to {format_size(plan.held)} between tests, and xdist's controller "
        f"{format_size(plan.controller)}",
        *[f"the tests leave {format_size(plan.kept)} behind in all"] * (plan.kept > HEADROOM),
        "",
        _row("", "workers that fit", "run with", "peak", "at worst", "time"),
        _option("plain pytest", plan.plain),
        _option("--hostmem", plan.measured),
        _option("--hostmem-fit", plan.fitted),
        "",
        "The --hostmem rows are as measured, with the heap trimmed between tests.",
        "Plain pytest does not trim: its row adds an estimate of the heap that stays.",
    ]
    if plan.too_large:
        title = f"{plural(len(plan.too_large), 'test')} cannot fit at all, which --hostmem-fit would skip:"
        lines += ["", title, *_cases(plan.too_large, most)]
    lines += _one_more("without", plan.measured, plan.for_measured, most)
    lines += _one_more("with", plan.fitted, plan.for_fitted, most)
    return [printable(line) for line in lines]


def _row(name: str, fit: str, use: str, peak: str, worst: str, time: str) -> str:
    return f"{name:<13}  {fit:>16}  {use:>8}  {peak:>9}  {worst:>9}  {time:>7}"


def _option(name: str, option: Option) -> str:
    use = "-" if not option.most else f"-n{option.workers}" if option.workers > 1 else "-n0"
    figures = format_size(option.peak), format_size(option.worst), duration(option.seconds)
    return _row(name, str(option.most), use, *(figures if option.peak else ("-", "-", "-")))


def _one_more(how: str, option: Option, shrinking: Shrinking | None, most: int | None) -> list[str]:
    if shrinking is None:
        return []
    title = (
        f"{option.most + 1} workers would fit {how} --hostmem-fit if {plural(len(shrinking.cases), 'test')} "
        f"needed at most {format_size(shrinking.to)}:"
    )
    return ["", title, *_cases(shrinking.cases, most)]


def _cases(cases: list[Case], most: int | None) -> list[str]:
    lines = [f"{format_size(case.need):>9}  {case.nodeid}" for case in cases[:most]]
    return lines + [f"  ... and {len(cases) - len(lines)} more: -v shows all"] * (len(lines) < len(cases))
