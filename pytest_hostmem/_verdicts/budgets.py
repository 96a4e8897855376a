"""Verdicts on one test: its budgets, and the limit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from .._model.records import Finding, Policy, TestRecord
from .._model.sizes import MiB, format_size
from .churn import regrowth_finding
from .device import device_breaches, device_figures
from .wording import CAUSE_REMEDIES, advice, at, holder_line, holder_remedy, site_table

TOLERANCE = 0.25
SLACK = 16 * MiB
_CATEGORIES = ("copy", "readback", "comparison")
_DRIVER = ("pinned", "pinned_allocations", "pageable_readback")


def allowance(budgets: Mapping[str, float]) -> int | None:
    if "expected" not in budgets:
        return None
    return round(
        budgets["expected"] * (1 + budgets.get("tolerance", TOLERANCE)) + budgets.get("slack", SLACK)
    )


def breaches(test: TestRecord, policy: Policy, unmeasured: Mapping[str, str]) -> list[Finding]:
    """What the test broke. Whether that fails it depends on its own outcome as well."""
    found = list(_over_limit(test, policy.limit))
    if not test.budgets or test.outcome in ("skipped", "killed"):
        return found
    for check in (_over_peak, _over_categories, _over_retained, _over_reallocations, _over_children):
        found += check(test)
    found += device_breaches(test)
    if policy.strict:
        for key, reason in unchecked(test, unmeasured).items():
            message = f"the `{key}` budget cannot be measured, and --hostmem-strict is on: {reason}"
            found.append(Finding("budget", test.nodeid, None, message, budget=key))
    return found


def unchecked(test: TestRecord, unmeasured: Mapping[str, str]) -> dict[str, str]:
    """The budgets whose figure is missing, and why."""
    if not test.budgets or test.outcome in ("skipped", "killed"):
        return {}
    measured = figures(test)
    reasons = {**unmeasured, **test.unmeasured}
    return {key: _reason(key, reasons) for key in test.budgets if key in measured and measured[key] is None}


def figures(test: TestRecord) -> dict[str, int | None]:
    """What each of a single test's budgets is checked against."""
    regrowths = test.regrowths
    traced = regrowths is not None and not any(regrowth.approximate for regrowth in regrowths)
    return {
        "expected": test.peak,
        "peak": test.peak,
        **{name: None if test.peak is None else test.category_peaks.get(name, 0) for name in _CATEGORIES},
        "retained": test.retained,
        "children": test.children_peak,
        "reallocations": max((regrowth.count for regrowth in regrowths or ()), default=0) if traced else None,
        **device_figures(test),
    }


def _reason(key: str, reasons: Mapping[str, str]) -> str:
    related: tuple[str, ...] = ("gpu", "cuda") if key.startswith("gpu") else ()
    otherwise = "it was not measured"
    if key in _DRIVER:
        related = ("cuda", "pinned", "gpu")
        otherwise = "it came too late to trace the driver: put it in the test's marker, or use --hostmem-cuda"
    return next((reasons[name] for name in (key, "peak", *related) if name in reasons), otherwise)


def _peak_finding(test: TestRecord, kind: str, key: str | None, headline: str) -> Finding:
    peak = test.peak or 0
    totals: dict[str, int] = {}
    for site in test.sites:
        totals[site.category] = totals.get(site.category, 0) + site.bytes
    remedy = None
    if totals:
        worst = max(totals, key=lambda category: totals[category])
        if key == "expected" and test.expected:
            needs = f"needs {totals[worst] / test.expected:.1f}x the model"
        else:
            needs = f"holds {totals[worst] / max(peak, 1):.0%} of the peak"
        remedy = f"The {'unattributed part' if worst == 'unattributed' else worst} {needs}. "
        remedy += advice(worst, test.sites)
    message = "\n".join([headline, *site_table(test.sites, peak)])
    place = next((site.place for site in test.sites if site.place), None)
    return Finding(kind, test.nodeid, peak, message, remedy, site=place, budget=key)


def _over_limit(test: TestRecord, limit: int | None) -> Iterator[Finding]:
    if limit is not None and test.reached is not None and test.outcome != "killed":
        headline = (
            f"the process reached {format_size(test.reached)}, over --hostmem-limit of {format_size(limit)}; "
            f"this test took {format_size(test.peak or 0)} of that"
        )
        if test.stack and (test.peak or 0) < MiB:  # it happened in a wide fixture
            message = f"{headline.partition(';')[0]}, in a fixture at {test.stack[0]}"
            yield Finding("limit", test.nodeid, test.reached, message, site=test.stack[0])
        else:
            yield _peak_finding(test, "limit", None, headline)


def _over_peak(test: TestRecord) -> Iterator[Finding]:
    if test.peak is None:
        return
    peak = f"host peak {format_size(test.peak)}"
    if test.allowed is not None and test.expected is not None and test.peak > test.allowed:
        ratio = f"{test.peak / test.expected:.1f}x" if test.expected else "over"
        headline = f"{peak}, {ratio} the expected {format_size(test.expected)} (allowed: {format_size(test.allowed)})"
        yield _peak_finding(test, "budget", "expected", headline)
    if "peak" in test.budgets and test.peak > test.budgets["peak"]:
        yield _peak_finding(test, "budget", "peak", f"{peak}, {_over(test.peak, test, 'peak')}")


def _over(figure: int, test: TestRecord, key: str) -> str:
    budget = test.budgets[key]
    return f"{format_size(figure - budget)} over the `{key}` budget of {format_size(budget)}"


def _over_categories(test: TestRecord) -> Iterator[Finding]:
    # A sample at the edge between two calls can put this much on the wrong one.
    margin = min(max(2 * MiB, 0.025 * (test.peak or 0)), 16 * MiB)
    for category in _CATEGORIES:
        held = test.category_peaks.get(category, 0)
        if category in test.budgets and held > test.budgets[category] + margin:
            sites = [site for site in test.category_sites if site.category == category]
            headline = f"{category} held {format_size(held)} at once, {_over(held, test, category)}"
            message = "\n".join([headline, *site_table(sites, held)])
            place = sites[0].place if sites else None
            yield Finding(
                "budget", test.nodeid, held, message, advice(category, sites), site=place, budget=category
            )


def _over_retained(test: TestRecord) -> Iterator[Finding]:
    if "retained" not in test.budgets or test.retained is None or test.retained <= test.budgets["retained"]:
        return
    lines = [
        f"retained {format_size(test.retained)} after teardown, {_over(test.retained, test, 'retained')}"
    ]
    kept = test.kept
    cause = max(CAUSE_REMEDIES, key=lambda cause: getattr(kept, cause)) if kept else "live"
    holder = next((holder for holder in test.holders if holder.memory == "host"), None)
    if holder:
        lines.append(holder_line(holder))
    if kept and kept.cycle:
        lines.append(
            f"  {format_size(kept.cycle)} is garbage in a cycle of {', '.join(kept.cycle_types) or 'objects'}"
        )
    if kept and kept.native:
        lines.append(f"  {format_size(kept.native)} has no holder among the test's Python objects")
    site = test.kept_sites[0].place if test.kept_sites else None
    if site:
        lines.append(f"  allocated at {at(site)}")
    remedy = holder_remedy(holder) if cause == "live" else CAUSE_REMEDIES[cause]
    path = holder.path if holder else None
    yield Finding(
        "budget",
        test.nodeid,
        test.retained,
        "\n".join(lines),
        remedy,
        holder=path,
        site=site,
        budget="retained",
    )


def _over_reallocations(test: TestRecord) -> Iterator[Finding]:
    exact = [regrowth for regrowth in test.regrowths or () if not regrowth.approximate]
    if "reallocations" in test.budgets and exact:
        worst = max(
            exact, key=lambda regrowth: (regrowth.count > test.budgets["reallocations"], not regrowth.local)
        )
        if worst.count > test.budgets["reallocations"]:
            yield regrowth_finding(test.nodeid, worst, test.budgets["reallocations"])


def _over_children(test: TestRecord) -> Iterator[Finding]:
    held = test.children_peak
    if "children" in test.budgets and held is not None and held > test.budgets["children"]:
        remedy = (
            "Use fewer workers, or keep shared data in arrays: "
            "a forked worker copies every page of Python objects that it reads."
        )
        message = f"child processes held {format_size(held)}, {_over(held, test, 'children')}"
        yield Finding("budget", test.nodeid, held, message, remedy, budget="children")
