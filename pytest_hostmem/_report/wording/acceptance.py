"""Findings that are known."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence

from ..._model.records import Finding, Policy
from ..._verdicts.acceptance import NEVER_ACCEPTED, AcceptLine
from ..._verdicts.verdict import Verdict
from ..text import plural

_KEY = "hostmem_accept = "


def how_to_accept(verdict: Verdict, policy: Policy) -> list[str]:
    if not verdict.accept_with:
        return []
    as_list = json.dumps(verdict.accept_with, ensure_ascii=False)
    first, *more = [as_list] if policy.is_toml else verdict.accept_with
    return [
        f"If it is known, accept it in the {'TOML' if policy.is_toml else 'ini'} file (one key takes all such lines):",
        f"  {_KEY}{first}",
        *(f"  {' ' * len(_KEY)}{line}" for line in more),
    ]


def is_ini_line(line: str) -> bool:
    """Whether it is one of those that `how_to_accept` gives to paste."""
    return line.lstrip().startswith(_KEY) or line.startswith(" " * len(_KEY))


def accepted_line(findings: Sequence[Finding]) -> str | None:
    kinds = Counter(finding.kind for finding in findings if finding.accepted)
    listed = ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
    return f"{plural(kinds.total(), 'finding')} accepted: {listed}" if kinds else None


def unused_line(line: AcceptLine) -> str:
    why = f"a `{line.kind}` finding is never accepted" if line.kind in NEVER_ACCEPTED else "it can go"
    return f"hostmem_accept: '{line.text}' matches nothing in this run: {why}"
