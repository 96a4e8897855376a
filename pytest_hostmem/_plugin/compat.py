"""Everything that the plugin knows of pytest beyond its documented API.

tests/plugin/test_compat.py has a test for each function, which fails when a release of pytest changes it.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pytest
from _pytest.logging import catching_logs
from _pytest.skipping import evaluate_skip_marks

_NODE_ATTRIBUTES = frozenset(
    "name parent config session path fspath keywords own_markers extra_keyword_matches stash user_properties "  # noqa: SIM905
    "location originalname callspec fixturenames funcargs".split()
)

# Tests


def parametrize_values(item: pytest.Item) -> Mapping[str, object]:
    callspec = getattr(item, "callspec", None)
    return callspec.params if callspec else {}


def sections_of(item: pytest.Item) -> int:
    """How many texts `captured_output` has so far."""
    return len(item._report_sections)


def captured_output(item: pytest.Item, first: int = 0) -> list[str]:
    """A text for each phase and stream, those of earlier attempts first."""
    return [text for _, _, text in item._report_sections[first:]]


def instance_of(item: pytest.Item) -> object:
    """The test class's instance, while pytest has one. `item.instance` would make a new one after it was dropped."""
    return getattr(vars(item).get("_obj"), "__self__", vars(item).get("_instance"))


def added_attributes(item: pytest.Item) -> Iterator[tuple[str, object]]:
    """The item's attributes that pytest did not set."""
    return (
        (name, value) for name, value in vars(item).items() if name[0] != "_" and name not in _NODE_ATTRIBUTES
    )


def is_marked_to_skip(item: pytest.Item) -> bool:
    """Whether a mark skips the test. If a condition is wrong, it raises what the test's setup would."""
    return evaluate_skip_marks(item) is not None


def earlier_warnings(config: pytest.Config) -> object:
    """The warnings so far. pluggy keeps the arguments of each call of that hook, for plugins that register later."""
    return config.hook.pytest_warning_recorded._call_history


# Fixtures


def fixture_values(item: pytest.Item) -> dict[str, object]:
    """The test's fixture values. This is pytest's own dict, which it drops just after the teardown's report."""
    return getattr(item, "funcargs", None) or {}


def requested_fixtures(item: pytest.Item) -> Sequence[str]:
    """The names of all fixtures that the test has got so far, also through `getfixturevalue`."""
    request = getattr(item, "_request", None)
    return list(request._fixture_defs) if request else list(fixture_values(item))


def requesters_of(request: Any) -> Iterator[str]:
    """The fixtures whose setup has asked for the one of this request, the nearest first."""
    while (request := request._parent_request).fixturename:
        yield request.fixturename


class FixtureResult(NamedTuple):
    value: object
    has_raised: bool


def fixture_result(fixture: pytest.FixtureDef[Any]) -> FixtureResult | None:
    """The fixture's cached result, or `None` before its setup and after its teardown."""
    cached = fixture.cached_result
    return None if cached is None else FixtureResult(cached[0], cached[2] is not None)


class FixtureGraph(NamedTuple):
    arguments: Sequence[str]  # the test's own
    roots: Sequence[str]  # those, and what `autouse` and `usefixtures` add
    needs: Mapping[str, Sequence[str]]  # each fixture's arguments


def fixture_graph(item: pytest.Item) -> FixtureGraph:
    info = getattr(item, "_fixtureinfo", None)
    if info is None:
        return FixtureGraph((), (), {})
    needs = {
        name: [argument for definition in definitions for argument in definition.argnames]
        for name, definitions in info.name2fixturedefs.items()
    }
    return FixtureGraph(info.argnames, info.initialnames, needs)


def fixture_name(name: str) -> str:
    """The name to show for a fixture. pytest wraps setUpClass and its kin in fixtures with made-up names."""
    return re.sub(r"^_(?:unittest|xunit)_(\w+?)_fixture_(.+)", r"\2.\1", name)


# Teardown

# The nodes that are set up, the session first. Each has its finalizers, of which the last runs first.
OpenScopes = dict[Any, tuple[list[Callable[[], object]], Any]]


def open_scopes(item: pytest.Item) -> OpenScopes:
    """The scopes that are set up. This is pytest's own dict, and not a copy."""
    return item.session._setupstate.stack


def add_last_finalizer(item: pytest.Item, finalizer: Callable[[], object]) -> None:
    """Adds a finalizer that runs after the test's own fixtures have ended, and before any wider one does."""
    if item in (scopes := open_scopes(item)):
        scopes[item][0].insert(0, finalizer)


def ends_wide_fixtures(item: pytest.Item, next_item: pytest.Item | None) -> bool:
    staying = (item, *(next_item.listchain() if next_item else ()))
    # A node's first finalizer is its own `teardown`.
    return any(len(its[0]) > 1 for node, its in open_scopes(item).items() if node not in staying)


def tear_down(item: pytest.Item, next_item: pytest.Item | None) -> None:
    """Ends the scopes that the next test is not in."""
    __tracebackhide__ = True
    item.session._setupstate.teardown_exact(next_item)


@contextlib.contextmanager
def teardown_resumed(item: pytest.Item, report: pytest.TestReport) -> Iterator[None]:
    """Continues a teardown that already has its report. Output and logs are captured, and added to that report."""
    plugins, first = item.config.pluginmanager, sections_of(item)
    with contextlib.ExitStack() as stack:
        os.environ["PYTEST_CURRENT_TEST"] = f"{item.nodeid} (teardown)".replace("\0", "(null)")
        stack.callback(os.environ.pop, "PYTEST_CURRENT_TEST", None)
        if capture := plugins.get_plugin("capturemanager"):
            stack.enter_context(capture.item_capture("teardown", item))
        if logs := plugins.get_plugin("logging-plugin"):
            handler = stack.enter_context(catching_logs(logs.report_handler, level=logs.log_level))
            handler.reset()
            stack.callback(
                lambda: item.add_report_section("teardown", "log", handler.stream.getvalue().strip())
            )
        yield
    report.sections += [(f"Captured {key} {when}", text) for when, key, text in item._report_sections[first:]]


def may_be_rerun(item: pytest.Item) -> bool:
    """Whether pytest-rerunfailures runs it."""
    return hasattr(item, "execution_count")


# Reports


def is_strict_xpass(report: pytest.TestReport) -> bool:
    return isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS(strict)]")


def tell_last_failed(config: pytest.Config, report: pytest.TestReport) -> None:
    """Logs a report to --lf's plugin alone."""
    _tell(config, "lfplugin", report)


def tell_stepwise(config: pytest.Config, report: pytest.TestReport) -> None:
    """Logs a report to --sw's plugin alone."""
    _tell(config, "stepwiseplugin", report)


def _tell(config: pytest.Config, name: str, report: pytest.TestReport) -> None:
    if (plugin := config.pluginmanager.get_plugin(name)) is not None:
        plugin.pytest_runtest_logreport(report)
