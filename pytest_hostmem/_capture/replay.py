"""What a tracer's events show: the exact live set at the peak, and buffers that were regrown."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable

from .._attribution.attributor import Attribution, Attributor
from .._model.place import Site
from .._model.records import Regrowth
from .._model.sizes import MiB
from .._model.stack import Origin
from .ledger import Holdings, Ledger
from .tracers import Event, Lines

Chain = tuple[tuple[str, int], ...]  # the user's files and lines in a stack


def exact_shares(
    events: list[Event], crest: Holdings, ledger: Ledger, peak: int, attributor: Attributor
) -> list[tuple[Site, int]] | None:
    """`None` where the requested bytes are not the resident ones, as with mappings that nobody touched."""
    risen = _by_chain(ledger.risen, attributor)

    def touched(event: Event) -> bool:
        seen = sum(risen.get(attributor.user_lines_of(event.lines), {}).values())
        return event.size <= 2 * seen or (event.size < 32 * MiB and not event.mapped)

    def not_importing(event: Event) -> bool:
        return not attributor.of_lines(event.lines).importing

    filters: tuple[Callable[[Event], bool], ...] = (
        lambda event: True,
        lambda event: not event.mapped,
        touched,
    )
    for counts in filters:
        live = _fullest_moment(
            event for event in events if not event.size or (not_importing(event) and counts(event))
        )
        if 0.8 * peak <= sum(event.size for event in live) <= 1.03 * peak + 4 * MiB:
            return _split_lines(live, _by_chain(crest, attributor), risen, attributor)
    return None


def _by_chain(holdings: Holdings, attributor: Attributor) -> dict[Chain, Holdings]:
    chains: dict[Chain, Holdings] = collections.defaultdict(dict)
    for origin, size in holdings.items():
        if size >= MiB:
            chains[attributor.user_lines(origin.stack)][origin] = size
    return chains


def _fullest_moment(events: Iterable[Event]) -> list[Event]:
    live: dict[int, Event] = {}
    fullest: list[Event] = []
    total = most = 0
    at_record = False
    for event in events:
        if event.size:
            live[event.address] = event
            total += event.size
            if total > most:
                most, at_record = total, True
        elif event.address in live:
            if at_record:
                fullest, at_record = list(live.values()), False
            total -= live.pop(event.address).size
    return list(live.values()) if at_record else fullest


def _split_lines(
    live: list[Event], crest: dict[Chain, Holdings], risen: dict[Chain, Holdings], attributor: Attributor
) -> list[tuple[Site, int]]:
    """The tracer knows lines and exact sizes, the sampler the calls within a line. Both know the order."""
    by_chain: dict[Chain, list[Event]] = collections.defaultdict(list)
    for event in live:
        by_chain[attributor.user_lines_of(event.lines)].append(event)
    shares = []
    for chain, allocations in by_chain.items():
        sampled = (crest.get(chain) or risen.get(chain)) if chain else None
        total, before = sum(event.size for event in allocations), 0
        for event in allocations:
            if sampled:
                found = attributor.of_origin(_origin_at(sampled, (before + event.size / 2) / total))
            else:
                found = attributor.of_lines(event.lines)
            shares.append((found.site, event.size))
            before += event.size
    return shares


def _origin_at(holdings: Holdings, fraction: float) -> Origin:
    remaining = fraction * sum(holdings.values())
    for origin, size in holdings.items():
        remaining -= size
        if remaining <= 0:
            return origin
    return next(reversed(holdings))


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class _Place:
    lines: Lines
    count: int = 0
    total: int = 0
    largest: int = 0
    resized: bool = False
    waiting: list[int] = dataclasses.field(default_factory=list)  # record sizes whose forerunner still lives
    freed: list[int] = dataclasses.field(default_factory=list)  # sizes freed since the last allocation here


def regrowths(events: list[Event], attributor: Attributor) -> list[Regrowth]:
    """A record size counts when a smaller buffer from the same line is freed just before or after it."""
    places: dict[Chain, _Place] = {}
    owners: dict[int, tuple[_Place, int]] = {}
    for event in events:
        if not event.size:
            place, size = owners.pop(event.address)
            if place.waiting and size < place.waiting[-1]:
                place.count += 1
                place.waiting.pop()
            else:
                place.freed = [*place.freed[-3:], size]
            continue
        place = places.setdefault(attributor.user_lines_of(event.lines)[:1], _Place(event.lines))
        owners[event.address] = (place, event.size)
        replaced, place.freed, place.waiting = place.freed, [], []
        if event.size >= place.largest:
            smaller = [size for size in replaced if size < event.size]
            place.count += bool(smaller)
            place.freed = smaller[1:]
            place.waiting = [] if smaller else [event.size]
            place.total, place.largest, place.resized = place.total + event.size, event.size, event.resized
    found = []
    for chain, place in places.items():
        attribution = attributor.of_lines(place.lines)
        if chain and place.count and attribution.innermost and not attribution.importing:
            if _is_temporary(attribution) and not place.resized:
                continue
            local = place.resized or attribution.innermost.destination == "variable"
            site = attributor.place(attribution.innermost)
            found.append(Regrowth(site, place.count, place.total, place.largest, local))
    return sorted(found, key=lambda regrowth: -regrowth.count)[:5]


def _is_temporary(attribution: Attribution) -> bool:
    """The line works on its data and keeps no buffer. A bare call may well regrow one in native code."""
    step = attribution.innermost
    return step is not None and step.destination is None and attribution.category != "compute"


def sampled_regrowths(ledger: Ledger, attributor: Attributor) -> list[Regrowth]:
    """What the sampler alone can tell: a line that stores ever larger buffers, which do not pile up."""
    found = []
    for origin, ladder in ledger.ladders.items():
        if ladder.count >= 4 and ladder.total >= 0.6 * ledger.risen[origin]:
            step = attributor.of_origin(origin).innermost
            held = max(holdings.get(origin, 0) for _, holdings in ledger.crests())
            if step and step.destination == "stored" and held <= ladder.total / 2:
                site = attributor.place(step)
                found.append(
                    Regrowth(site, ladder.count - 1, ledger.risen[origin], ladder.largest, False, True)
                )
    return found
