"""The responses of a model: from the left of its formula, or from a matrix beside the frame."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hatrix._execution import as_arrays
from hatrix._frames.expressions import Categories, Expression
from hatrix._frames.extras import nw
from hatrix._frames.table import Series, Table, as_numbers, as_series, is_numeral
from hatrix._layouts.problem import response


def from_formula(
    expressions: Sequence[Expression], data: Mapping[str, Series], role: str = "response"
) -> tuple[np.ndarray, Sequence[Any]]:
    """`(k, n)` values and their names. Booleans count as 0 and 1."""
    columns: list[np.ndarray] = []
    names = []
    for expression in expressions:
        value = expression.evaluate(data)
        if isinstance(value, Categories):
            numbers = as_numbers(as_series(value.levels), f"The {role} {expression.name!r}")
            columns.append(np.append(numbers, np.nan)[value.codes])
            names.append(expression.name)
        else:
            columns += value.columns
            names += value.names
    return np.array(columns), names


def from_matrix(matrix: Any, table: Table, axis: int) -> tuple[np.ndarray, Sequence[Any]]:
    """`(k, n)` values and their names. Labelled samples are put in the order of the table."""
    across = down = None
    if isinstance(matrix, Mapping) or nw.dependencies.is_into_dataframe(matrix):
        matrix, down, across = _read_frame(Table(matrix, "responses"))
    (matrix,) = as_arrays(responses=matrix)
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"responses must be a matrix, but has shape {matrix.shape}.")
    Y = np.asarray(response(matrix, table.size, axis, "responses"))
    names, samples = (across, down) if axis in (0, -2) else (down, across)
    if samples is not None:
        text = (table.column(name) for name in table.names if table.is_text(name))
        numbered = samples == list(range(table.size))  # the labels of an unlabelled frame
        candidates = [] if numbered else itertools.chain([table.writer.row_index], text)
        Y = Y[:, table.order_of(samples, candidates)]
    return np.array(Y, float, order="C"), range(len(Y)) if names is None else names


def _read_frame(given: Table) -> tuple[np.ndarray, list | None, list]:
    """Values and the labels of rows and columns. A first column of text stands in for an index."""
    names, index = given.names, given.writer.row_index
    down = None if index is None else index.to_flat_index().tolist()
    if given.is_text(names[0]) and down in (None, list(range(given.size))):
        labels = given.column(names[0])
        if not is_numeral(labels.dropna()):
            down, names = labels.tolist(), names[1:]
    columns = [
        as_numbers(given.column(name), f"The column {name!r} of responses") for name in names
    ]
    return np.array(columns).T, down, names
