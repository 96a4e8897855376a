"""Takes the private text out of what earlier releases saved, before it goes into a baseline.

The tests are not loaded, so only their ids, their files and their conftest.py files can show a text to be public.
"""

from __future__ import annotations

import os
import re
from collections.abc import Set
from dataclasses import replace
from typing import Any

from .._host.privacy import PublicText, is_dtype_name
from .._model.baseline import SavedCase, SavedSuite
from .._model.placeholders import key_placeholder, placeholder
from .._model.records import Run

# What was saved of a value that is no text: <Config>, <list of 40>, <ndarray (2, 3) int16>.
_DESCRIPTION = re.compile(r"<\w+( \d+| of \d+| \([\d, ]*\) [\w.]+)?>")
# A key in a holder's path, which may have been cut short, or the name of a logger or a ContextVar.
_TEXT_IN_A_PATH = re.compile(
    r"""(?<![\w'])b?(['"])(?P<quoted>(?:\\.|.)*?)(?:\1|\.\.\.(?=\]))|(?<=^the ContextVar )(?P<name>[^\[]+)"""
)


def scrubbed_run(run: Run) -> Run:
    """Only what a baseline keeps of it is scrubbed."""
    if run.redacted:
        return run
    tests = []
    for test in run.tests:
        public = _public_text(test.nodeid, run.root)
        holders = tuple(replace(each, group=_path(each.group, public)) for each in test.holders)
        tests.append(replace(test, params=_params(test.params, public), holders=holders))
    return replace(run, tests=tuple(tests))


def scrubbed_suite(suite: SavedSuite, root: str | None, current: SavedSuite) -> SavedSuite:
    """Scrubs a baseline. A holder that `current` has too is public, whichever file shows that."""
    known = {holder for case in current.cases for holder in case.holders}
    return replace(suite, cases=tuple(_case(case, root, known) for case in suite.cases))


def _case(case: SavedCase, root: str | None, known: Set[str]) -> SavedCase:
    public = _public_text(case.nodeid, root)
    holders = (each if each in known else _path(each, public) for each in case.holders)
    return replace(case, params=_params(case.params, public), holders=tuple(dict.fromkeys(holders)))


def _public_text(nodeid: str, root: str | None) -> PublicText:
    """The test's public text.

    Its file is looked for here first, since the run may come from another machine or folder.
    """
    files = (os.path.join(folder, nodeid.partition("::")[0]) for folder in (os.getcwd(), root) if folder)
    return PublicText(
        nodeid, next((file for file in files if file.endswith(".py") and os.path.isfile(file)), None)
    )


def _params(params: dict[str, Any], public: PublicText) -> dict[str, Any]:
    return {name: _value(value, public) for name, value in params.items()}


def _value(value: Any, public: PublicText) -> Any:
    if isinstance(value, list):
        return [_value(item, public) for item in value]
    if isinstance(value, dict):
        return {
            key if _is_public(key, public) else key_placeholder(index): _value(item, public)
            for index, (key, item) in enumerate(value.items())
        }
    return value if not isinstance(value, str) or _is_public(value, public) else placeholder()


def _is_public(text: str, public: PublicText) -> bool:
    return _DESCRIPTION.fullmatch(text) is not None or is_dtype_name(text) or public.has(text)


def _path(path: str, public: PublicText) -> str:
    def shown(match: re.Match[str]) -> str:
        return match[0] if _is_public(match["quoted"] or match["name"] or "", public) else placeholder()

    return _TEXT_IN_A_PATH.sub(shown, path)
