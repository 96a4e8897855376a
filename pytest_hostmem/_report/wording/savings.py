"""What to change first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._leaks.thresholds import MOST_OF_IT
from ..._model.kinds import Cause, Kind
from ..._model.place import Place, Site, first_place, is_inside_a_library
from ..._model.records import Run, ScopeRecord, TestRecord
from ..._model.saving import Saving
from ..._model.sizes import format_size
from ..._verdicts.accumulation import diagnosis_of, kept_by_accident
from ..._verdicts.candidates import Candidate, Source, outermost_line
from ..._verdicts.diagnosis import cycle_name, diagnose, diagnose_records, located
from ..._verdicts.savings import has_parameters, module_of
from ..._verdicts.sweeps import WHOLE_RUN, subject_of
from ..._verdicts.thresholds import SMALLEST_SAVING
from ..._verdicts.verdict import Diagnosis, Growth, PiledUp, Verdict
from ..text import plural
from . import kept
from .accumulation import why_it_piles_up
from .devices import gpu_remedy
from .remedies import in_a_loop
from .sites import IN_PIECES, advice


class _Told(NamedTuple):
    subject: str
    site: Place | None
    message: str
    remedy: str
    at_most: bool = False


def worded_saving(candidate: Candidate) -> Saving:
    subject, site, message, remedy, at_most = _WORDINGS[candidate.source](candidate)
    return Saving(candidate.fall, subject, remedy, site, message, candidate.memory, candidate.peak, at_most)


def amount(saving: Saving) -> str:
    return "maybe " * saving.at_most + format_size(saving.bytes)


def peak_note(run: Run) -> str | None:
    """A note for when the savings are taken from a higher peak than the one that was measured."""
    plain = next((each.peak for each in run.savings if each.memory == "host"), None)
    if not (plain and run.peak) or plain - run.peak < SMALLEST_SAVING * plain:
        return None
    return f"these assume a peak of {format_size(plain)}: without the plugin, garbage and free heap may stay"


def _tests(candidate: Candidate) -> list[TestRecord]:
    return list({id(each): each for _, each in candidate.windows if isinstance(each, TestRecord)}.values())


def _subject(candidate: Candidate) -> str:
    """The window that has the most of it, or its sweep if the other cases have a real share."""
    largest = candidate.largest
    if isinstance(largest, ScopeRecord):
        return largest.name
    group = subject_of(largest.nodeid, largest.sweep)
    alike = Counter[str]()
    for size, each in candidate.windows:
        if isinstance(each, TestRecord) and subject_of(each.nodeid, each.sweep) == group:
            alike[each.nodeid] += size
    return largest.nodeid if alike[largest.nodeid] >= MOST_OF_IT * alike.total() else group


def _who_leaves(tests: Sequence[TestRecord]) -> str:
    return f"{plural(len(tests), 'test')} {'leaves' if len(tests) == 1 else 'leave'}"


def _cure_for_growth(diagnosis: Diagnosis, cause: Cause | None, memory: str) -> str:
    """The same cure as in the finding, if there is one."""
    evidence = Growth(len(diagnosis.cases), len(diagnosis.cases), diagnosis)
    verdict = located(Verdict(Kind.GROWTH, WHOLE_RUN, 0, evidence, cause=cause, memory=memory), diagnosis)
    return kept.explanation(verdict, evidence).remedy or ""


def _accumulation(candidate: Candidate) -> _Told:
    test, pile = max(candidate.piles, key=lambda pair: pair[1].bytes)
    remedy = why_it_piles_up(PiledUp(test, pile, diagnosis_of(test, pile))).remedy or ""
    what = "garbage that" if pile.cause == Cause.CYCLE else "what"
    message = f"{what} piles up in a loop" + (f", in {pile.holder.group}" if pile.holder else "")
    return _Told(_subject(candidate), pile.place, message, in_a_loop(remedy))


def _leftovers(candidate: Candidate) -> _Told:
    # We collected the garbage that outlived its test, so when Python would have is not known.
    at_most = any(share.site.cause == Cause.CYCLE for share in candidate.shares)
    at_most |= bool(candidate.sites)  # they were only taken to be part of a graph
    if candidate.piles and not (candidate.shares and len(_tests(candidate)) > 1):
        return _accumulation(candidate)._replace(at_most=at_most)
    tests, cause = _tests(candidate), Cause(candidate.shares[0].site.cause)
    diagnosis = diagnose(candidate.shares, tests)
    who = _who_leaves(tests) if tests else "this fixture leaves"
    if cause is Cause.CYCLE:
        message = f"garbage that {who} in {cycle_name(diagnosis) or 'a cycle'}"
    else:
        message = f"what {who} " + (f"in {diagnosis.holders[0].group}" if diagnosis.holders else "behind")
    remedy = _cure_for_growth(diagnosis, cause, candidate.memory)
    holder = diagnosis.holders[0] if diagnosis.holders and cause is Cause.LIVE else None
    # The cures of these containers say that they grow.
    if candidate.is_bounded and holder and holder.owner == "user" and holder.mechanism in (None, "filled_in"):
        remedy = f"Let go of {holder.group} in teardown, so that the next test starts without it."
    caveat = " It saves nothing if the later tests need it." * (len(tests) == 1 and cause is not Cause.CYCLE)
    return _Told(_subject(candidate), diagnosis.site, message, remedy + caveat, at_most)


def _line_of_cohorts(candidate: Candidate) -> Place | None:
    """The cohorts' line.

    A peak's site on it supplies the code, since a cohort's is read only once it is searched for.
    """
    place = diagnose(candidate.shares, ()).site
    known = (site.place for site in candidate.largest.sites)
    return next((each for each in known if each and str(each) == str(place)), place)


def _fixture(candidate: Candidate) -> _Told:
    scope = candidate.largest
    assert isinstance(scope, ScopeRecord)
    remedy = f"Narrow the scope of `{scope.name}`, so that it ends before the tests that do not use it."
    if scope.autouse:
        remedy = (
            f"Drop autouse from `{scope.autouse}` and narrow its scope, if the largest tests do not need it."
        )
    if piled := kept_by_accident(scope):
        remedy = why_it_piles_up(piled).remedy or remedy
    message = f"what this {scope.scope}-scoped fixture keeps during later tests"
    message += ", with its child processes" * bool(scope.children)
    return _Told(scope.name, _line_of_cohorts(candidate), message, remedy)


def _collection(candidate: Candidate) -> _Told:
    scope = candidate.largest
    assert isinstance(scope, ScopeRecord)
    message = f"{scope.holder or 'what this file builds'}, kept from collection to the end of the run"
    remedy = "Build the data in a fixture, so that it is only there while its tests run."
    if has_parameters(scope):
        remedy = "Parametrize with shapes or seeds, and build the data in the test."
    return _Told(scope.name, _line_of_cohorts(candidate), message, remedy)


def _import(candidate: Candidate) -> _Told:
    module, window = module_of(candidate.shares), candidate.largest
    name = window.name if isinstance(window, ScopeRecord) else window.nodeid
    return _Told(
        module or name,
        _line_of_cohorts(candidate),
        f"the import of {module}, first made by {name}" if module else "the modules that it imports",
        "Do without the import, here and elsewhere, or run the tests that need it by themselves.",
        at_most=True,  # other modules may need much of what it imported
    )


def _childrens_leftovers(candidate: Candidate) -> _Told:
    found = diagnose_records(tests := _tests(candidate), "children")
    message = f"what {_who_leaves(tests)} in child processes"
    message += f", in {found.holders[0].group}" if found.holders else ""
    return _Told(_subject(candidate), found.site, message, _cure_for_growth(found, None, "children"))


def _children_left(candidate: Candidate) -> _Told:
    tests, largest = _tests(candidate), candidate.largest
    assert isinstance(largest, TestRecord)
    found = diagnose_records([each for each in tests if each.sweep == largest.sweep], "children")
    site = found.stored_at or found.site  # the line that starts them, if that is known
    message = f"child processes that {_who_leaves(tests)} running"
    remedy = "End them with each such test: shut down the pool or the executor, or join each process."
    # A resource tracker or a fork server outlives the pool that started it.
    return _Told(_subject(candidate), site, message, remedy, at_most=True)


def _output(candidate: Candidate) -> _Told:
    remedy = "Print and log less, or run with -s and a higher --log-level."
    return _Told(_subject(candidate), None, "the output and logs that pytest has captured", remedy)


def _free_heap(candidate: Candidate) -> _Told:
    return _Told(
        _subject(candidate),
        first_place(candidate.largest.sites),
        "memory that was freed, and that malloc keeps",
        "Run pytest with MALLOC_MMAP_THRESHOLD_=131072, which gives large blocks back at once.",
        at_most=True,  # threads that wait for new pages overlap more
    )


def _children(candidate: Candidate) -> _Told:
    if candidate.piles:
        return _accumulation(candidate)
    site = max(candidate.sites, key=lambda site: site.bytes)
    if site.place:
        return _of_a_line(candidate, site, "what one line holds in its child processes")
    what = {"imports": "import", "forked": "copy from their parent"}.get(site.category, "hold")
    remedy = "Do the work in the test's own process or in threads, or in fewer processes."
    return _Told(_subject(candidate), None, f"what its child processes {what}", remedy)


def _temporary(candidate: Candidate) -> _Told:
    site, window = max(candidate.sites, key=lambda site: site.bytes), candidate.largest
    whose = "test's" if isinstance(window, TestRecord) else "setup's"
    return _of_a_line(candidate, site, f"what {site.function or 'one line'} holds at the {whose} peak")


def _activations(candidate: Candidate) -> _Told:
    site = max(candidate.sites, key=lambda site: site.bytes)
    # The records do not show whether autograd was on.
    remedy = "Use a smaller batch. Or, if autograd is on and the test needs no gradients, torch.no_grad()."
    call = outermost_line(site)
    return _Told(_subject(candidate), call, "what the model's forward pass holds", remedy, at_most=True)


def _input(candidate: Candidate) -> _Told:
    site = max(candidate.sites, key=lambda site: site.bytes)
    return _of_a_line(candidate, site, f"an input of {format_size(site.bytes)}, with any copies of it")


def _original(candidate: Candidate) -> _Told:
    site = max(candidate.sites, key=lambda site: site.bytes)
    remedy = "Make the data in its final dtype and layout, so that it needs no copy."
    message = "an input that is held beside this copy of it"  # only its size says so
    return _Told(_subject(candidate), site.place, message, remedy, at_most=True)


def _outer_call(candidate: Candidate) -> _Told:
    call = outermost_line(max(candidate.sites, key=lambda site: site.bytes))
    remedy = "Test with a tenth of the data that this call gets."
    return _Told(_subject(candidate), call, "what this call holds, by several lines", remedy, at_most=True)


def _call(candidate: Candidate) -> _Told:
    site = max(candidate.sites, key=lambda site: site.bytes)
    return _of_a_line(candidate, site, f"what {site.function or 'one call'} holds, with its data")


def _of_a_line(candidate: Candidate, site: Site, message: str) -> _Told:
    """A line's result shows only once a later line allocates, and never in a child or on a GPU."""
    at_most = site.category not in ("input", "comparison")
    message += f", called from {site.callers[-1]}" if site.callers else ""
    return _Told(_subject(candidate), site.place, message, _cure_for_line(site, candidate), at_most)


def _cure_for_line(site: Site, candidate: Candidate) -> str:
    if site.category == "input" and (site.function or "").startswith("torch.nn."):
        return "Test with a smaller model: this line makes a layer's weights."
    if site.category == "input":
        return "Test with a tenth of this data, or less."
    if (site.function or "").endswith(".backward"):
        return "Test with a smaller model or less data: backward() makes a gradient for every parameter and result."
    if site.category not in ("comparison", "readback") and is_inside_a_library(site):
        return "Test with a tenth of the data that this call gets. The library's own code takes the memory."
    sites = sorted(candidate.sites, key=lambda each: -each.bytes)
    remedy = gpu_remedy([site]) if candidate.memory == "gpu" else advice(site.category, sites, None)
    if remedy == IN_PIECES or site.category == "copy":  # a `del` would come after the peak
        return "Work in place (out=...), or in pieces that are dropped in turn."
    return remedy


_WORDINGS: dict[Source, Callable[[Candidate], _Told]] = {
    Source.LEFTOVERS: _leftovers,
    Source.CHILDRENS_LEFTOVERS: _childrens_leftovers,
    Source.FIXTURE: _fixture,
    Source.COLLECTION: _collection,
    Source.IMPORT: _import,
    Source.CHILDREN_LEFT: _children_left,
    Source.OUTPUT: _output,
    Source.FREE_HEAP: _free_heap,
    Source.CHILDREN: _children,
    Source.ACTIVATIONS: _activations,
    Source.ORIGINAL: _original,
    Source.TEMPORARY: _temporary,
    Source.INPUT: _input,
    Source.CALL: _call,
    Source.OUTER_CALL: _outer_call,
}
