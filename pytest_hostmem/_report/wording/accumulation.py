"""Memory that piled up inside one test, or from step to step."""

from __future__ import annotations

from ..._model.accumulation import Accumulation
from ..._model.sizes import format_size
from ..._verdicts.accumulation import SETUP, diagnosis_of, verdict_on
from ..._verdicts.verdict import Growth, OverSteps, PiledUp, Verdict
from ..text import plural
from . import devices, remedies
from .budgets import over
from .children import children_words
from .kept import explanation
from .words import Words, at, case_name, some_of

_MOST_SWEEPS = 3
_MOST_ROLES = 4
_IN_SHARED_MEMORY = "  it is shared memory, as of a DataLoader's batches or of share_memory_()"
_FOR_SHARED_MEMORY = (
    "Drop each such tensor in its step. A view keeps all of it, so clone() the part that you keep."
)
_FOR_JOBS = "Have those processes drop what each step leaves in them. A longer loop would show its holder."


def accumulation(verdict: Verdict, evidence: PiledUp) -> Words:
    pile = evidence.pile
    what = f"{format_size(pile.bytes)} of {devices.NAMES.get(pile.memory, 'memory')}"
    where = " of this fixture's setup" if evidence.test.outcome == SETUP else _in_children(pile.children)
    headline = f"{what} piled up in a loop{where} ({pile.cause})"
    headline += f", {format_size(pile.step_bytes)} a step" if pile.step_bytes else ""
    if evidence.test.outcome == "killed":  # the figure is from the last look before that
        headline = f"at least {headline}"
    else:
        headline += f"; {format_size(pile.stays)} of it stays" if pile.stays else "; none of it stays"
    lines, remedy = why_it_piles_up(evidence)
    if (verdict.count or 1) > 1:
        lines.append(f"  the same happens in {plural((verdict.count or 1) - 1, 'other case')} of this test")
    if verdict.also:
        names = some_of([case_name(other.subject) for other in verdict.also], _MOST_SWEEPS)
        lines.append(f"  the same cause piles up in {names}")
    return Words([headline, *lines], remedy)


def _in_children(roles: tuple[str, ...]) -> str:
    if all(roles):
        return f" in {some_of(roles, _MOST_ROLES)}" if roles else ""
    return " in a child process" if len(roles) == 1 else f" in {len(roles)} child processes"


def over_step_budget(verdict: Verdict, evidence: OverSteps) -> Words:
    steps = evidence.test.steps
    if steps is None:
        return Words(
            ["the `step_growth` budget has no steps to judge"],
            "Mark them in the test's own process: `for batch in pytest_hostmem.steps(loader)`. "
            "At least one step must come to its end.",
        )
    what = f"{format_size(evidence.check.figure or 0)} of {devices.NAMES.get(verdict.memory, 'memory')}"
    counted = plural(steps.count - steps.warmup, "step")
    pile = next((each for each in steps.kept if each.memory == verdict.memory), None)
    where = " in its child processes" * (verdict.memory == "children")
    headline = f"keeps {what} a step{where}, on average over {counted}: {over(evidence.check)}"
    if verdict.memory == "tmpfs":
        return Words([headline, _IN_SHARED_MEMORY], _FOR_SHARED_MEMORY)
    if pile is None:
        return Words(children_words(evidence.test, headline).lines, _FOR_JOBS) if where else Words([headline])
    lines, remedy = why_it_piles_up(PiledUp(evidence.test, pile, diagnosis_of(evidence.test, pile)))
    others = [_brief(each) for each in steps.kept if each is not pile and 10 * each.bytes >= pile.bytes]
    return Words([headline, *lines, *others], remedy)


def _brief(pile: Accumulation) -> str:
    where = f"is held by {pile.holder.group}" if pile.holder else "stays"
    line = f", from {at(pile.place)}" if pile.place else ""
    return f"  another {format_size(pile.step_bytes or 0)} a step {where}{line}"


def why_it_piles_up(evidence: PiledUp) -> Words:
    lines, remedy = explanation(verdict_on(evidence.test, evidence.pile), Growth(1, 1, evidence.diagnosis))
    remedy = remedy and remedies.in_a_loop(remedy)
    if remedy and evidence.pile.children:
        remedy = remedies.in_a_child(remedy, evidence.pile.holder)
    return Words(lines, remedy)
