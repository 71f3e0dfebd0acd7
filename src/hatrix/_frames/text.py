"""Columns of text that are unlikely to be meant as the labels that they would be taken for."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from hatrix._frames.expressions import Categories, Expression, Numbers
from hatrix._frames.table import Series, Table, example_of_text, factorize, is_numeral
from hatrix._layouts.spelling import require_distinct

_GAPS = frozenset(
    ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "#N/A", r"\N", ".", "?")
)
_PLAIN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
# As people and spreadsheets write numbers: 1,5 and 1 000 and $3 and (4) and 5%.
_WRITTEN = re.compile(r"[\s'=\"($€£¥+\-−–]*[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?[\s%$€£)\"]*")
_BAND = re.compile(r"[\d.]+ ?(\+|(-|–|to) ?[\d.]+)")


def read_variables(
    table: Table, variables: Mapping[str, Expression], data: Mapping[str, Series]
) -> dict[str, Numbers | Categories]:
    values = {name: expression.evaluate(data) for name, expression in variables.items()}
    for name, value in values.items():
        if isinstance(value, Categories) and name in table.names and value.levels.dtype.kind == "O":
            _require_factor(name, value, data[name], declared=not table.is_text(name))
    return values


def _require_factor(name: str, factor: Categories, column: Series, declared: bool) -> None:
    """Check a column in a formula. A `declared` one is of a categorical type."""
    levels, rows = factor.levels, len(column)
    remedy = f"If it is a factor as it stands, write C({name})."
    if not declared:
        texts, k = list(map(str, levels)), len(levels)
        blanks = factor.missing.sum() > column.isna().sum()
        stray = _stray_among_numbers(texts + [""] * bool(blanks))
        if stray is not None or (k > min(20, max(4, rows / 2)) and is_numeral(texts)):
            example = example_of_text(texts) if stray is None else stray
            raise ValueError(
                f"{name!r} looks like numbers or dates that were read as text because of values "
                f"such as {example!r}, and would become {k:,} levels. "
                f"Convert it, or tell the file's reader how it writes numbers and gaps. {remedy}"
            )
        if k > 1000:
            raise ValueError(f"{name!r} is text that would become {k:,} levels. {remedy}")
        _require_no_gap(repr(name), levels, remedy)
    require_distinct(repr(name), levels.tolist(), remedy)


def column_of_labels(table: Table, given: str) -> str:
    """The column that `by` or `clusters` names: `"C(g)"` is g, with its labels unchecked."""
    wrapped = given not in table.names and re.fullmatch(r"C\(`?(.*?)`?\)", given)
    return wrapped[1] if wrapped else given


def read_labels(table: Table, given: Any, role: str) -> tuple[np.ndarray, Any]:
    """The codes and levels of `by` or `clusters`."""
    named = isinstance(given, str)
    name = column_of_labels(table, given) if named else given
    codes, levels = factorize(table.beside(name, role))
    if levels.dtype.kind == "O" and (not named or name == given):
        what = f"The {role} column {name!r}" if named else role
        remedy = "To take it as it stands, pass " + (f'"C({name})".' if named else "integer codes.")
        # A group called NA is there for all to see, and changes no other.
        if role == "by":
            require_distinct(what, levels.tolist(), remedy)
        else:
            require_labels(what, levels, remedy)
    return codes, levels


def require_labels(what: str, levels: Any, remedy: str) -> None:
    if levels.dtype.kind == "O":
        require_distinct(what, levels.tolist(), remedy)
        _require_no_gap(what, levels, remedy)


def _stray_among_numbers(texts: list[str]) -> str | None:
    """What kept a reader from taking numbers as numbers. If nothing did, text was meant."""
    odd = [text for text in texts if not _PLAIN.fullmatch(text)]
    others = [text for text in odd if not _WRITTEN.fullmatch(text)]
    words = [text for text in others if text.strip() not in {"", *_GAPS}]
    if not odd or len(texts) - len(others) <= len(words) or any(map(_BAND.fullmatch, words)):
        return None
    return (others or odd)[0]


def _require_no_gap(what: str, levels: Any, remedy: str) -> None:
    for label in levels.tolist():
        if isinstance(label, str) and label.strip() in _GAPS:
            raise ValueError(
                f"{what} has the label {label!r}, which may stand for a missing value. If it does, "
                f"make it null, as polars does with null_values={label!r}. {remedy}"
            )
