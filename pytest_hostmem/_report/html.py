"""The report as one HTML file that needs no network."""

from __future__ import annotations

import functools
import importlib.util
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from .._host.system import collector_paused
from .._model.place import Place
from .._model.records import Finding, Run
from .._storage.files import write_atomically
from . import view
from .changes import tally
from .labels import Labels
from .page_data import packed, packed_data
from .text import printable
from .wording.fit import run_lines
from .wording.savings import amount, peak_note

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = (
    *("common.js", "data.js", "address.js", "charts.js", "flame.js", "timeline.js", "sweeps.js"),
    *("machines.js", "table.js", "sites.js", "test.js", "main.js"),
)
_CONTEXT_LINES = 2
_LONGEST_LINE = 200  # before its ids are shortened
_QUOTED_NAME = re.compile(r"`([\w.()= -]+)`")  # as the verdicts write a key, a call or a command


def write_html(run: Run, path: Path) -> None:
    write_atomically(path, render_html(run))


@collector_paused()  # the page's data is millions of small lists: collecting would take a third of the time
def render_html(run: Run) -> str:
    import jinja2
    from markupsafe import Markup

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(size=view.size, signed_size=view.signed_size, counted=view.counted)
    environment.globals.update(
        view=view,
        run_lines=Labels(run).narrowed(run_lines(run, everything=False), _LONGEST_LINE),
        peak_note=peak_note(run),
        amount=amount,
        tally=tally,
        link=_link,
        split_at_code=_QUOTED_NAME.split,
        evidence=_Evidence(run),
        source=functools.partial(_source, run),
    )
    cards: Any = environment.get_template("cards.html.j2").module
    plotly_licence, plotly = _packed_plotly()
    # Everything that is marked as safe is the package's own or Plotly's, or base64.
    return environment.get_template("report.html.j2").render(
        run=run,
        started=view.started(run),
        styles=Markup(_asset("report.css")),
        scripts=Markup("\n".join(map(_asset, _SCRIPTS))),
        plotly_licence=plotly_licence,
        plotly=Markup(plotly),
        data=((name, Markup(block)) for name, block in packed_data(run, cards.card)),
    )


def _asset(name: str) -> str:
    return (_PAGE / name).read_text(encoding="utf-8")


def _packed_plotly() -> tuple[str, str]:
    """Plotly's licence and script. They are read as a file, because importing plotly can import NumPy and pandas."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise FileNotFoundError("the HTML report needs the plotly package: pip install plotly")
    script = (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()
    # Under a debugger or automation, the stack trace of this one error has Chromium parse it all three times more.
    script = script.replace(b".prototype=new Error,", b".prototype=Object.create(Error.prototype),")
    return script[: script.find(b"*/")].decode().lstrip("/*"), packed(script)


def _link(**target: str | None) -> str:
    return "#" + urlencode({key: printable(value) for key, value in target.items() if value is not None})


class _Evidence:
    """Finds the part of the page that backs a finding up."""

    def __init__(self, run: Run) -> None:
        self._tests = {test.nodeid for test in run.tests}
        self._sweeps = {test.sweep for test in run.tests} | {test.partition("::")[0] for test in self._tests}
        self._scopes = {scope.name for scope in run.scopes}

    def __call__(self, finding: Finding) -> tuple[str, str]:
        """A link and its text."""
        if finding.kind in ("resident", "growth") and finding.subject in self._scopes:
            return "#scopes", "See collection and fixtures"
        if finding.subject in self._tests:
            return _link(test=finding.subject, worker=finding.worker), "Open the test"
        if finding.subject in self._sweeps:
            return _link(sweep=finding.subject), "See the sweep"
        return "#timeline", "See the timeline"


def _source(run: Run, place: Place) -> list[tuple[int, str]]:
    saved = run.sources.get(place.file, {})
    around = range(place.line - _CONTEXT_LINES, place.line + _CONTEXT_LINES + 1)
    lines = [(number, saved[str(number)].expandtabs(4)) for number in around if str(number) in saved]
    while lines and not lines[-1][1].strip():
        lines.pop()
    return lines or ([(place.line, place.code)] if place.code else [])
