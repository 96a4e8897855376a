"""The marker's keys: merged, checked, and worked out for one test."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping

import pytest

from .._host import privacy
from .._model.budgets import BUDGETS, PARAM, Unit
from .._model.sizes import parse_size, suggest
from .._verdicts.acceptance import parse_kind
from .cases import case_of
from .compat import fixture_values

ACCEPT = "accept"
_MEANT_AS_PERCENT = 5  # nobody allows six times the model, and many write 5 for 5%


class BadBudget(ValueError):
    """The message names the key and the cause."""

    def __init__(self, message: str, saved: str | None = None) -> None:
        """`saved` is the message for a report, if the full one has text from the user's model."""
        super().__init__(message)
        self.saved = saved or message


def declared(item: pytest.Item, defaults: Mapping[str, object]) -> Mapping[str, object]:
    """The test's marker keys. Nearer markers win: the module's over the defaults, and so on down to the case's."""
    merged = defaults
    for node in item.listchain():
        for mark in node.own_markers:
            if mark.name == "hostmem":
                merged = {**merged, **keys_of(mark)}
    return merged


def keys_of(mark: pytest.Mark) -> Mapping[str, object]:
    return {"*": mark.args} if mark.args else mark.kwargs


def resolve(keys: Mapping[str, object], item: pytest.Item) -> dict[str, float | None]:
    if "*" in keys:
        raise BadBudget("the marker takes keywords only, as in hostmem(peak='1 GiB')")
    return {key: _resolve(key, value, item) for key, value in keys.items() if key != ACCEPT}


def accepted_kinds(keys: Mapping[str, object]) -> tuple[str, ...]:
    given = keys.get(ACCEPT)
    if isinstance(given, str):
        given = given.replace(",", " ").split()
    words = given if isinstance(given, list | tuple | set | frozenset) else [] if given is None else [given]
    try:
        return tuple(sorted({parse_kind(word).value for word in words}))
    except ValueError as error:
        raise BadBudget(f"`{ACCEPT}`: {error}") from None


def _resolve(key: str, value: object, item: pytest.Item) -> float | None:
    if key in BUDGETS and callable(value):
        result = _call(key, value, item)
        try:
            return None if result is None else _number(key, result)
        except ValueError as error:
            trouble = f"the `{key}` model returned something unusable"
            raise BadBudget(f"{trouble}: {error}", trouble) from None
    return parse(key, value)


def parse(key: str, value: object) -> float | None:
    if key == ACCEPT:
        raise BadBudget(
            f"`{ACCEPT}` is no budget: for every test, write hostmem_accept = KIND * in the ini file"
        )
    if key not in BUDGETS:
        raise BadBudget(
            f"unknown key {key!r}.{suggest(key.removesuffix('_peak'), [*BUDGETS, ACCEPT], 'Keys')}"
        )
    try:
        return None if value is None else _number(key, value)
    except ValueError as error:
        raise BadBudget(f"`{key}`: {error}") from None


def _number(key: str, value: object) -> float:
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):  # such as torch.prod(...)
        value = value.item()
    unit = BUDGETS[key].unit
    if unit is Unit.BYTES:
        return parse_size(value)
    whole = unit is Unit.COUNT
    wanted = "a whole number" if whole else "a fraction such as 0.25, or '25%'"
    percent = not whole and isinstance(value, str) and value.strip().endswith("%")
    try:
        number = float(value.strip().removesuffix("%" * percent) if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not 0 <= number < math.inf or (whole and not number.is_integer()):
        raise ValueError(f"needs {wanted}, not {repr(value)[:60]}")
    if not (whole or percent) and number >= _MEANT_AS_PERCENT:
        raise ValueError(
            f'{number:g} would allow {number + 1:g} times the figure: write {number / 100:g} or "{number:g}%". '
            f'If you do mean that much, write "{100 * number:g}%"'
        )
    return int(number) if whole else number / 100 if percent else number


def _call(key: str, model: Callable[..., object], item: pytest.Item) -> object:
    parameters = parameters_of(item)
    aliases = {name + PARAM: value for name, value in parameters.items()}
    offered = {**aliases, **parameters, **fixture_values(item)}
    try:
        signature = inspect.signature(model).parameters.values()
    except (TypeError, ValueError) as error:
        raise BadBudget(f"the `{key}` model's arguments cannot be read: {error}") from None
    positional = []
    named: dict[str, object] = {}
    for wanted in signature:
        if wanted.kind is wanted.VAR_KEYWORD:
            consumed = {other.name for other in signature if other.kind is other.POSITIONAL_ONLY}
            named |= {name: offered[name] for name in parameters if name not in consumed}
        elif wanted.name in offered and wanted.kind is wanted.POSITIONAL_ONLY:
            positional.append(offered[wanted.name])
        elif wanted.name in offered:
            named[wanted.name] = offered[wanted.name]
        elif wanted.default is wanted.empty and wanted.kind is not wanted.VAR_POSITIONAL:
            names = sorted(name for name in offered if not name.startswith("_") and name not in aliases)
            hint = suggest(wanted.name, names, "Names on offer")
            raise BadBudget(f"the `{key}` model asks for {wanted.name!r}, which this test lacks.{hint}")
    try:
        return model(*positional, **named)
    except (Exception, SystemExit) as error:
        trouble = f"the `{key}` model raised"
        hint = ". Add `from pytest_hostmem import nbytes`." * (
            isinstance(error, NameError) and error.name == "nbytes"
        )
        raise BadBudget(
            f"{trouble} {type(error).__name__}: {error}{hint}", f"{trouble} {privacy.error_text(error)}"
        ) from None


def parameters_of(item: pytest.Item) -> Mapping[str, object]:
    return case_of(item).parameters


def indirect(item: pytest.Item, parameters: Mapping[str, object]) -> tuple[str, ...]:
    """The parameters from which a fixture of the same name makes another value."""
    values = fixture_values(item)
    return tuple([name for name, value in parameters.items() if values.get(name, value) is not value])
