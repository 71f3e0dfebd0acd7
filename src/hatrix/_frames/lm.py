"""Linear models from a formula and a data frame."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypedDict, Unpack, overload

import numpy as np

from hatrix._errors import Method, Structures
from hatrix._execution import ArrayLike
from hatrix._frames.design import Design
from hatrix._frames.errors import Reading, as_structures, as_text
from hatrix._frames.fitted import Fitted
from hatrix._frames.formula import Formula, name_of, parse
from hatrix._frames.groups import Groups, read_grouping
from hatrix._frames.model import Model
from hatrix._frames.order import order_in_time, require_ordered_lags
from hatrix._frames.responses import Matrix, from_formula, from_matrix, is_matrix, weights_like
from hatrix._frames.rolling import RollingModel, Rows, Window, require_window
from hatrix._frames.sample import Sample, as_names, read_numbers, read_offset
from hatrix._frames.table import Frame, Table
from hatrix._frames.text import column_of_labels, read_labels, read_variables
from hatrix._inference.robust import Cov, read_covariance

Column: TypeAlias = str | ArrayLike
"""A column's name, or a value for each row."""


class _Keywords(TypedDict, total=False):
    lags: int | None
    time: str | None
    responses: ArrayLike | Mapping[str, ArrayLike] | None
    axis: int
    errors: Structures | None
    method: Method
    context: Mapping[str, Any] | None


@overload
def lm(
    formula: str,
    data: Frame,
    by: str | Sequence[str] | None = None,
    weights: Column | None = None,
    offset: Column | None = None,
    cov: Cov | None = None,
    clusters: Column | Sequence[Column] | None = None,
    *,
    window: None = None,
    **keywords: Unpack[_Keywords],
) -> Model: ...


@overload
def lm(
    formula: str,
    data: Frame,
    by: str | Sequence[str] | None = None,
    weights: Column | None = None,
    offset: Column | None = None,
    cov: Cov | None = None,
    clusters: Column | Sequence[Column] | None = None,
    *,
    window: Window,
    min_rows: int | None = None,
    **keywords: Unpack[_Keywords],
) -> RollingModel: ...


def lm(
    formula: str,
    data: Frame,
    by: str | Sequence[str] | None = None,
    weights: Column | None = None,
    offset: Column | None = None,
    cov: Cov | None = None,
    clusters: Column | Sequence[Column] | None = None,
    *,
    lags: int | None = None,
    time: str | None = None,
    window: Window | None = None,
    min_rows: int | None = None,
    responses: ArrayLike | Mapping[str, ArrayLike] | None = None,
    axis: int = -1,
    errors: Structures | None = None,
    method: Method = "reml",
    context: Mapping[str, Any] | None = None,
) -> Model | RollingModel:
    """Fit a linear model for each response in each group. Each drops its own incomplete rows.

    A formula is evaluated as Python code, so never take one from a source that you do not trust.

    Args:
        formula: Such as `"y ~ a * b + log(x)"`, or `"y1 + y2 ~ x"` for two responses.
            `"y ~ x + (1 + x | subject)"` has random effects, and `"y ~ x | firm + year"` absorbs
            fixed ones.
        data: A pandas or polars frame, an Arrow table or a dict of columns, of n rows. Results
            are frames of the same library, and of pandas for a dict.
        by: The columns whose labels divide the rows into groups.
        weights: A column's name or `(n,)` values, as for `ols`. Or a matrix like `responses`.
        offset: A column's name or `(n,)` values. The formula may also hold `offset(...)`.
        cov: As for `ols`.
        clusters: A column's name or `(n,)` labels, as for `ols`. Two, for `cov="cluster"`.
        lags: For `cov="HAC"`.
        time: The column of numbers or dates that orders each group's rows, for `window` and for
            `cov="HAC"`. Without it, they are taken as they stand.
        window: A number of rows, or `"expanding"`. It gives a `RollingModel`, with a fit for the
            window that ends at each row.
        min_rows: As for `ols_rolling`.
        responses: A `(k, n)` array or frame, such as genes by samples, for a formula with nothing
            on its left.
        axis: The axis of `responses` that runs over the rows of `data`.
        errors: A structure as for `gls`, with columns by name, such as `hx.AR1("year")`.
        method: `"reml"` or `"ml"`, for random effects or `errors`.
        context: Functions and constants for the formula to use, by name.

    Examples:
        >>> import hatrix as hx
        >>> model = hx.lm("y ~ x", {"x": [0, 1, 2, 3, 4, 5], "y": [1, 3, 2, 5, 4, 7]})
        >>> model.coefficients()[["term", "estimate", "pvalue"]].round(4)
                term  estimate  pvalue
        0  Intercept    1.0952  0.2401
        1          x    1.0286  0.0172
    """
    robust, table, by = read_covariance(cov, clusters, lags), Table(data), as_names(by, "by")
    require_window(window, min_rows, time, robust)
    ways, structures = _ways(clusters, table), as_structures(errors, method)
    others = (weights, offset, *ways, time, *(name for s in structures for name in s.columns))
    reserved = [*by, *(name for name in others if isinstance(name, str))]
    reserved = [column_of_labels(table, name) for name in reserved]
    terms = [text for text in map(as_text, structures) if text]
    parsed = parse(formula, table.names, reserved, context or {}, terms)
    as_structures(errors, method, bool(parsed.random))
    _require_compatible(parsed, bool(structures), robust.kind, window)
    if bool(parsed.responses) == (responses is not None):
        raise ValueError(
            'Give the responses once: on the left of the formula, as in "y ~ x", or as '
            f"responses= beside a formula with nothing on its left. Got {formula!r}."
        )
    columns = table.read(parsed.columns)
    if responses is None:
        matrix = Matrix(*from_formula(parsed.responses, columns))
    else:
        matrix = from_matrix(responses, table, axis, parsed.columns)
    values = read_variables(table, parsed.variables, columns)

    groups = Groups(table, by) if by else None
    if groups:
        for expression in parsed.expressions + [
            e for t in parsed.random for e in t.effects.expressions
        ]:
            expression.require_no_lag()
    codes = tuple(read_labels(table, way, "clusters")[0] for way in ways)
    absorbed = {name_of(g): read_grouping(table, g, "absorbed").codes for g in parsed.absorbed}
    reading = Reading(table, parsed.random, [s for s in structures if not as_text(s)], groups)
    if responses is not None and is_matrix(weights):
        precisions: np.ndarray | None = weights_like(matrix, weights, table, axis, parsed.columns)
    else:
        precisions = read_numbers(table, weights, "weights")
    known = read_offset(table, offset, parsed)
    gaps: dict[str, Any] = {name: value.missing for name, value in values.items()}
    for role, numbers in (("a weight", precisions), ("an offset", known)):
        gaps[role] = np.False_ if numbers is None else np.isnan(numbers)
    gaps["a group"] = groups.codes < 0 if groups else np.False_
    gaps["a cluster"] = np.any([way < 0 for way in codes], 0)
    for name, missing in (*reading.gaps.items(), *((n, a < 0) for n, a in absorbed.items())):
        gaps[name] = gaps.get(name, False) | missing
    if groups:
        absorbed = {name: groups.crossed(levels) for name, levels in absorbed.items()}
    order = None
    if time is not None:
        order, gaps["a time"] = order_in_time(table, time, groups)
        require_ordered_lags(parsed, order, gaps["a time"], groups)
    Y, names = matrix.values, matrix.names
    used = _rows_in_use(Y, gaps, precisions)

    design = Design(parsed, columns, values, np.asarray(used.any(0)))
    single = responses is None and len(Y) == 1
    y, structure = Y[0] if single else Y, reading.errors(np.asarray(used.any(0)), method)
    sample = Sample(y, used, precisions, known, groups, codes, robust, order, absorbed, structure)
    given = {"weights": weights, "offset": offset}
    named = {role: a if isinstance(a, str) else None for role, a in given.items() if a is not None}
    X = design.matrix(design.values, table.size)
    if window is not None:
        placed = ~(gaps["a group"] | gaps.get("a time", np.zeros(table.size, bool)))
        keys = reserved[: len(by)] + ([] if time is None else [time])
        shown = {name: table.frame.get_column(name) for name in keys}
        rows = Rows(sample, X, placed, shown, names, table.writer)
        return RollingModel(formula, design, rows, window, min_rows)
    return Model(Fitted(formula, design, sample, names, table.writer, named, X, sample.fit(X)))


def _ways(clusters: Any, table: Table) -> list[Any]:
    """Each way of clustering. A list of text is names, unless it has a label for each row."""
    if not isinstance(clusters, list | tuple) or not clusters:
        return [] if clusters is None else [clusters]
    text = all(isinstance(a, str) for a in clusters)
    names = text and (len(clusters) != table.size or set(clusters) <= set(table.names))
    if not ((names and len(clusters) <= 4) or any(np.ndim(a) == 1 for a in clusters[:2])):
        return [clusters]
    if len(clusters) > 2:
        raise ValueError(f"Errors can be clustered in one way or two, but got {len(clusters)}.")
    return list(clusters)


def _require_compatible(formula: Formula, errors: bool, cov: Cov, window: Window | None) -> None:
    mixed = errors or formula.random
    if mixed and formula.absorbed:
        raise ValueError(
            "Absorbed effects cannot be combined with random effects or errors=. Fit them as "
            "factors, or as random terms."
        )
    if mixed and cov != "classical":
        raise ValueError(
            "Random effects and errors= model the covariance themselves, so they exclude cov and "
            "clusters."
        )
    if window is not None and (mixed or formula.absorbed):
        raise ValueError("window fits least squares, without errors= or a | in the formula.")


def _rows_in_use(Y: np.ndarray, gaps: dict[str, Any], weights: np.ndarray | None) -> np.ndarray:
    used = ~np.isnan(Y) & (True if weights is None else weights != 0)
    for gap in gaps.values():
        if gap.any():
            used &= ~gap
    if not used.any():
        gaps = gaps | {"the response": np.isnan(Y).all(0)}
        counts = "".join(f" {gap.sum():,} lack {name}." for name, gap in gaps.items() if gap.any())
        raise ValueError(f"None of the {Y.shape[1]:,} rows is complete and has weight.{counts}")
    return used
