"""The responses of a model: from the left of its formula, or from a matrix beside the frame."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from hatrix._execution import as_arrays
from hatrix._frames.expressions import Categories, Expression
from hatrix._frames.extras import nw, pd
from hatrix._frames.matching import Order, is_key, is_numbering, require_order
from hatrix._frames.table import Series, Table, as_numbers, as_series, from_xarray, is_numeral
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


class Matrix(NamedTuple):
    """Responses by samples, or their weights."""

    values: np.ndarray
    """`(k, n)`, with the samples in the order of the table."""
    names: Sequence[Any]
    """A range, if it has none."""
    order: Order = slice(None)
    """Where each row of the table was in the matrix as it was given."""


def is_matrix(given: object) -> bool:
    if isinstance(given, Mapping) or nw.dependencies.is_into_dataframe(given):
        return True
    return np.ndim(cast(Any, given)) == 2


def from_matrix(
    matrix: Any,
    table: Table,
    axis: int,
    covariates: Sequence[str],
    what: str = "responses",
    order: Order = slice(None),
) -> Matrix:
    """Labelled samples are matched to the table. Others are taken in this `order`."""
    names = samples = None
    matrix, down = from_xarray(matrix), axis in (0, -2)
    if isinstance(matrix, Mapping) or nw.dependencies.is_into_dataframe(matrix):
        matrix, rows, columns = _read_frame(Table(matrix, what), table, down)
        names, samples = (columns, rows) if down else (rows, columns)
    (matrix,) = as_arrays(**{what: matrix})
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"{what} must be a matrix, but has shape {matrix.shape}.")
    transposed = matrix.shape[down] == table.size != matrix.shape[not down]
    if samples is not None and not transposed:
        labels = pd.Index(samples, tupleize_cols=False)
        if is_numbering(labels):
            _require_unshuffled(labels, table, what)
        else:
            order = table.order_of(labels, what, covariates)
    Y = np.asarray(response(matrix, table.size, axis, what))[:, order]
    return Matrix(np.array(Y, float, order="C"), range(len(Y)) if names is None else names, order)


def weights_like(
    responses: Matrix, given: Any, table: Table, axis: int, covariates: Sequence[str]
) -> np.ndarray:
    """`(k, n)`. Weights without names are laid out as the responses were given."""
    weights = from_matrix(given, table, axis, covariates, "weights", responses.order)
    if len(weights.values) != len(responses.values):
        raise ValueError(
            f"weights has values for {len(weights.values):,} responses, but there are "
            f"{len(responses.values):,}. For weights that all share, pass a vector."
        )
    labels, own = (pd.Index(a.names, tupleize_cols=False) for a in (weights, responses))
    if is_numbering(labels) or is_numbering(own):
        return weights.values
    remedy = "Correct the names or, to go by position, pass a NumPy array."
    return weights.values[require_order(labels, own, "weights", "responses", remedy)]


def _require_unshuffled(samples: Any, table: Table, what: str) -> None:
    index = table.writer.row_index
    numbered = index is not None and index.dtype.kind == samples.dtype.kind == "i"
    if numbered and not index.is_monotonic_increasing and is_numbering(index.sort_values()):
        raise ValueError(
            f"The samples of {what} are numbered in order, and the index of data has the same "
            "numbers in another order. To match them by number, pass data.sort_index(). To go by "
            "position, pass data.reset_index(drop=True)."
        )


def _read_frame(given: Table, table: Table, down: bool) -> tuple[np.ndarray, list | None, list]:
    """Values and the labels of rows and columns. A first column of names stands in for an index."""
    names, index = given.names, given.writer.row_index
    rows = None if index is None else index.to_flat_index().tolist()
    if len(names) > 1 and rows in (None, list(range(given.size))):
        first = given.column(names[0])
        words = first.dtype.kind == "O" and not is_numeral(first.dropna())
        # Numbers and dates name the samples if data has such a column too. Whole numbers could
        # also be a response that was copied from data, so there the column's name decides.
        shared = down and names[0] in table.names and first.is_unique
        key = first.dtype.kind in "OM" or (first.dtype.kind in "iu" and is_key(names[0]))
        # One column too many, under a name such as gene_id, is no sample.
        spare = not down and len(names) == table.size + 1 and is_key(names[0])
        if words or (shared and key) or spare:
            rows, names = first.tolist(), names[1:]
    columns = [
        as_numbers(given.column(name), f"The column {name!r} of {given.name}") for name in names
    ]
    return np.array(columns).T, rows, names
