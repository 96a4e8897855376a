"""The source around every site, stored with a run so that its report needs nothing else."""

from __future__ import annotations

import collections
import dataclasses
import os
import tokenize
from collections.abc import Iterator

from .._model.place import Place
from .._model.records import Run
from .._model.sizes import MiB

_CONTEXT = 3
_LONGEST_LINE = 300
_LARGEST_SOURCE = 16 * MiB  # far above any file that a person wrote


def with_sources(run: Run) -> Run:
    wanted: dict[str, set[int]] = collections.defaultdict(set)
    for place in _places(run):
        if place is not None:
            wanted[place.file].add(place.line)
    sources = {}
    for file, centres in wanted.items():
        lines = _lines(run.root, file)
        numbers = {n for centre in centres for n in range(centre - _CONTEXT, centre + _CONTEXT + 1)}
        shown = {str(n): lines[n - 1][:_LONGEST_LINE] for n in sorted(numbers) if 0 < n <= len(lines)}
        if shown:
            sources[file] = shown
    return dataclasses.replace(with_code_of_savings(run), sources=sources)


def with_code_of_savings(run: Run) -> Run:
    """Adds the code to the savings' lines.

    That of a line which only left something behind is not read during the tests.
    """
    savings = (
        dataclasses.replace(each, site=with_code(each.site, run.root))
        if each.site and not each.site.code
        else each
        for each in run.savings
    )
    return dataclasses.replace(run, savings=tuple(savings))


def with_code(place: Place, root: str | None) -> Place:
    lines = _lines(root, place.file)
    if not 0 < place.line <= len(lines):
        return place
    return dataclasses.replace(place, code=lines[place.line - 1].strip()[:_LONGEST_LINE])


def _lines(root: str | None, file: str) -> list[str]:
    path = os.path.join(root or "", file)
    try:
        # A journal from elsewhere can name anything, such as a pipe or a data file.
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_SOURCE:
            with tokenize.open(path) as source:
                return [line.removesuffix("\n") for line in source]
    except (OSError, SyntaxError, ValueError):
        pass
    return []


def _places(run: Run) -> Iterator[Place | None]:
    for test in run.tests:
        of_devices = (test.gpu_sites, test.pinned_sites, test.device and test.device.kept_sites)
        for sites in (test.sites, test.kept_sites, test.child_sites, *of_devices):
            yield from (site.place for site in sites or ())
        yield from (regrowth.site for regrowth in test.regrowths or ())
        yield from (calls.site for calls in (test.device.calls if test.device else ()))
        yield from (site.place for child in test.child_processes for site in child.sites)
        yield from test.stack
    yield from (site.place for scope in run.scopes for site in scope.sites)
    yield from (place for finding in run.findings for place in (finding.site, finding.stored_at))
