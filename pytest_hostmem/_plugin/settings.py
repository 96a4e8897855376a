"""Options and ini keys, checked before any test runs."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import pytest

from .._fit.cap import parse_memory
from .._host import launcher, neighbours
from .._model.frozen import frozen
from .._model.records import Policy
from .._model.sizes import MiB, format_size, suggest
from .._recording.options import TRACE_MODES, Measuring
from .._report.wording.fit import below_idle
from .._storage.baselines import load_baseline
from .._storage.files import UnreadableRun
from .._storage.outputs import BadOutput, Form, Output, check_outputs, make_writable_folder
from .._verdicts.acceptance import AcceptLine
from .._verdicts.baseline import Baseline
from . import markers

SMALLEST_LIMIT = 16 * MiB


@frozen
class Settings:
    policy: Policy
    budgets: dict[str, float | None]
    measuring: Measuring
    journal: bool
    rank: str | None
    outputs: tuple[Output, ...]
    baseline: Baseline | None
    fit: int | None
    fit_gpu: str | None  # as it was written, since a percentage is of each card


class _Source:
    """Reads a setting from the command line, or else from the ini file."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def given(self, name: str) -> Any:
        return getattr(self._config.option, f"hostmem_{name}", None)

    def ini(self, name: str) -> Any:
        try:
            return self._config.getini(f"hostmem_{name}")
        except (TypeError, ValueError, pytest.UsageError) as error:
            raise pytest.UsageError(f"hostmem_{name}: {error}") from None

    def value(self, name: str) -> Any:
        if self.given(name) == "":
            raise self.error(name, "needs a value")
        value = self.given(name) or self.ini(name)
        return _unquoted(value) if isinstance(value, str) else value

    def folder(self, name: str) -> Path:
        """The folder that the setting's path is relative to."""
        ini = self._config.inipath
        return ini.parent if ini and not self.given(name) else self._config.invocation_params.dir

    def path(self, name: str) -> Path | None:
        value = self.value(name)
        return self.folder(name) / os.path.expanduser(os.path.expandvars(str(value))) if value else None

    def label(self, name: str) -> str:
        return f"hostmem_{name}" if self.given(name) is None else f"--hostmem-{name.replace('_', '-')}"

    def error(self, name: str, cause: object) -> pytest.UsageError:
        return pytest.UsageError(f"{self.label(name)}: {cause}")


def _unquoted(text: str) -> str:
    """Strips the quotes and trailing comments that people write out of habit, and that ini files keep."""
    text = re.sub(r"\s+[#;]\s.*", "", text).strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def read_settings(config: pytest.Config) -> Settings:
    source = _Source(config)
    number = launcher.rank()
    rank = None if number is None else f"rank{number}"
    fit, baseline = _fit(source), _baseline_path(source)
    return Settings(
        policy=Policy(
            bool(source.value("strict")),
            bool(source.value("report_only")),
            _limit(source),
            _accept(source),
            str(baseline) if baseline else None,
            _fails_unmeasured(source),
            is_toml=bool(config.inipath and config.inipath.suffix == ".toml"),
        ),
        budgets=parse_budgets(source.ini("budget"), "hostmem_budget")
        | parse_budgets(source.given("budget"), "--hostmem-budget"),
        measuring=_measuring(source),
        journal=bool(source.ini("journal")) and not config.getoption("collectonly", False),
        rank=rank,
        outputs=() if hasattr(config, "workerinput") else _outputs(config, source, rank, baseline),
        baseline=_baseline(source, baseline),
        fit=fit,
        fit_gpu=_fit_gpu(source),
    )


def _fails_unmeasured(source: _Source) -> bool:
    word = str(source.value("unmeasured") or "fail").lower()
    if word not in ("fail", "warn"):
        raise source.error("unmeasured", f"needs fail or warn, not {word!r}")
    return word == "fail"


def _measuring(source: _Source) -> Measuring:
    # On the command line, `captures` asks for memray. As an ini key it only names the folder, for the runs that use
    # memray.
    is_implied = source.given("captures") and source.given("trace") is None
    trace = "all" if is_implied else str(source.value("trace") or "auto").lower()
    if trace not in TRACE_MODES:
        raise source.error("trace", f"unknown mode {trace!r}.{suggest(trace, TRACE_MODES, 'Modes')}")
    if source.given("captures") and trace != "all":
        raise source.error("captures", f"it keeps memray's captures, and --hostmem-trace={trace} makes none")
    captures = source.path("captures")
    if captures and trace == "all":
        try:
            make_writable_folder(captures)
        except OSError as error:
            raise source.error("captures", f"cannot write in {captures}: {error.strerror or error}") from None
    names = {
        category: re.findall(r"[^\s,'\"]+", " ".join(map(_unquoted, source.ini(category))))
        for category in ("readback", "comparison", "copy")
    }
    return Measuring(
        trace,
        bool(source.value("cuda")),
        bool(source.ini("settle")),
        names,
        captures,
        bool(source.ini("follow_children")),
        has_files=any(map(source.value, ("json", "html", "baseline"))),
    )


def parse_budgets(lines: list[str] | None, label: str) -> dict[str, float | None]:
    budgets = {}
    for line in lines or ():
        for setting in re.split(r"[,;\s]+(?=[A-Za-z_-]+\s*=)", _unquoted(line).rstrip(",")):
            key, equals, value = (_unquoted(part) for part in setting.partition("="))
            if not equals:
                raise pytest.UsageError(f"{label}: write KEY=VALUE, such as peak=4GiB, not {setting!r}")
            try:
                budgets[key] = markers.parse(key, None if value.lower() == "none" else value)
            except markers.BadBudget as error:
                raise pytest.UsageError(f"{label}: {error}") from None
    return budgets


def _accept(source: _Source) -> tuple[str, ...]:
    lines = (_unquoted(str(line).rstrip(",")) for line in source.ini("accept"))
    try:
        return tuple(AcceptLine(line).text for line in lines if line and not line.startswith("#"))
    except ValueError as error:
        raise source.error("accept", error) from None


def _memory(source: _Source, name: str) -> int | None:
    text = str(source.value(name) or "")
    try:
        return parse_memory(text) if text else None
    except ValueError as error:
        raise source.error(name, error) from None


def _limit(source: _Source) -> int | None:
    limit = _memory(source, "limit")
    if limit is not None and limit < SMALLEST_LIMIT and not str(source.value("limit")).endswith("%"):
        cause = f"{format_size(limit)} is less than Python itself needs: is a unit or a % missing?"
        raise source.error("limit", cause)
    return limit


def _fit(source: _Source) -> int | None:
    fit = _memory(source, "fit")
    if fit is not None and fit < (idle := neighbours.own_memory()):
        raise source.error("fit", below_idle(fit, idle))
    return fit


def _fit_gpu(source: _Source) -> str | None:
    size, text = _memory(source, "fit_gpu"), str(source.value("fit_gpu") or "")
    if size is not None and size < SMALLEST_LIMIT and not text.endswith("%"):
        cause = f"{format_size(size)} is less than a CUDA context needs: is a unit or a % missing?"
        raise source.error("fit_gpu", cause)
    return text or None


def _outputs(
    config: pytest.Config, source: _Source, rank: str | None, baseline: Path | None
) -> tuple[Output, ...]:
    outputs = []
    try:
        for name, form in (("html", Form.HTML), ("json", Form.JSON)):
            # An IDE collects all the time, and that must not replace the last run.
            if source.value(name) and (source.given(name) or not config.getoption("collectonly", False)):
                label, folder, text = source.label(name), source.folder(name), str(source.value(name))
                file, _, test = text.partition("::")
                if test and (folder / file).exists():
                    raise source.error(
                        name, f"{text} is a test: the option needs the file to write, as =PATH"
                    )
                outputs.append(Output.named(label, form, os.path.expandvars(text), folder, rank))
        check_outputs(outputs, {baseline: "the baseline that this run is judged against"} if baseline else {})
    except BadOutput as error:
        raise pytest.UsageError(str(error)) from None
    return tuple(outputs)


def _baseline_path(source: _Source) -> Path | None:
    path = source.path("baseline")
    number = launcher.rank()
    if path and number is not None and not path.exists():
        path = path.with_name(f"{path.stem}.rank{number}{path.suffix}")
    return path


def _baseline(source: _Source, path: Path | None) -> Baseline | None:
    try:
        return load_baseline(path) if path else None
    except UnreadableRun as error:
        raise source.error("baseline", error) from None
