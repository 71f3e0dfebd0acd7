"""The axes of a reference grid: sets of variables that vary together, apart from all others.

Most are one factor with its levels, or one covariate at its mean. Nested factors share an axis,
and so do covariates that read the same column.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from hatrix._execution import require_memory
from hatrix._frames.design import Product
from hatrix._frames.expressions import Expression, Numbers, categories
from hatrix._frames.extras import pd
from hatrix._frames.fitted import Fitted
from hatrix._frames.groups import determines
from hatrix._frames.table import as_numbers, as_series, is_quantity
from hatrix._frames.times import require_same_kind, time_kind


class Axis(NamedTuple):
    """m points, and the weights with which they are averaged."""

    variables: Collection[str]
    codes: Mapping[str, np.ndarray]
    """`(m,)` for each factor or column of data: which of its values each point has."""
    weights: np.ndarray
    """`(..., m)`: 0 where a model lacks a level, and NaN where it lacks a cell that is needed."""
    products: Callable[[Product], np.ndarray]
    """`(..., m, columns)`: the design's columns for a product of these variables."""


def connected(sets: Iterable[Iterable[str]]) -> list[list[str]]:
    """The unions of the sets that overlap."""
    unions: list[list[str]] = []
    for members in map(list, sets):
        touching = [union for union in unions if set(union) & set(members)]
        unions = [union for union in unions if union not in touching]
        unions.append(list(dict.fromkeys(itertools.chain(*touching, members))))
    return unions


def crossing(sizes: Sequence[int]) -> np.ndarray:
    """`(axes, points)`: every combination of positions. `np.indices` stops at 64 axes."""
    strides = np.array([math.prod(sizes[i + 1 :]) for i in range(len(sizes))], int)
    return np.arange(math.prod(sizes)) // strides[:, None] % np.array(sizes, int)[:, None]


def _rowwise_product(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Every product of a column of each `(..., m, columns)`. The last part varies fastest."""

    def times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        both = a[..., :, None] * b[..., None, :]
        return both.reshape(*both.shape[:-2], -1)

    return functools.reduce(times, parts)


def nesting(fitted: Fitted) -> dict[str, list[str]]:
    """The factors in which each factor is nested.

    b is nested in a if each of its levels occurs with one level of a, or if the formula has it
    only together with a, as in `a / b`; and in either case the reverse is not so.
    """
    factors, sample = fitted.design.factors, fitted.sample
    rows = sample.used.any(0)
    group = sample.groups.codes[rows].astype(np.int64) if sample.groups else 0

    @functools.cache
    def lies_in(b: str, a: str) -> bool:
        key = pd.factorize(group * len(factors[b].levels) + factors[b].codes[rows])[0]
        return determines(key, factors[a].codes[rows])

    def needs(b: str, a: str) -> bool:
        return all(a in term for term in fitted.design.formula.terms if b in term)

    parents: dict[str, list[str]] = {name: [] for name in factors}
    for inside in (lies_in, needs):
        for b, a in itertools.permutations(factors, 2):
            possible = len(factors[a].levels) > 1 and b not in parents[a]
            if possible and inside(b, a) and not inside(a, b):
                for child in [b, *(c for c in factors if b in parents[c])]:
                    parents[child] = list(dict.fromkeys([*parents[child], *parents[a], a]))
    return parents


def factor_axis(
    fitted: Fitted, parents: Mapping[str, list[str]], chosen: Mapping[str, np.ndarray]
) -> Axis:
    """The levels of each factor that occur within its `parents`, of those that are `chosen`.

    A factor's levels have equal weights within each cell of its parents.
    """
    design, sample = fitted.design, fitted.sample
    codes: dict[str, np.ndarray] = {}
    weights = np.ones(1)
    for name in sorted(parents, key=lambda name: len(parents[name])):
        family = [design.factors[member] for member in (*parents[name], name)]
        sizes = [len(factor.levels) for factor in family]
        present = sample.has_levels(*family)
        present = present.reshape(*present.shape[:-1], -1, sizes[-1])
        if name in chosen:
            present = present & np.isin(np.arange(sizes[-1]), chosen[name])
        count = present.sum(-1, keepdims=True)
        shares = present / np.maximum(count, 1)
        if parents[name]:  # a cell of the parents with nothing in it keeps one point, as NaN
            shares[..., :1] = np.where(count == 0, np.nan, shares[..., :1])
            outer = np.ravel_multi_index([codes[p] for p in parents[name]], sizes[:-1])
        else:
            outer = np.zeros(weights.shape[-1], int)
        occurs = (shares != 0).reshape(-1, *shares.shape[-2:]).any(0)
        point, level = np.nonzero(occurs[outer])
        codes = {other: a[point] for other, a in codes.items()} | {name: level}
        before = weights[..., point]
        weights = np.where(before == 0, 0, before * shares[..., outer[point], level])

    def products(parts: Product) -> np.ndarray:
        return _rowwise_product([design.coding(*part).matrix.T[codes[part[0]]] for part in parts])

    return Axis(list(parents), codes, weights, products)


def is_numeric(fitted: Fitted, column: str, expressions: Iterable[Expression]) -> bool:
    """Whether the formula uses a column as a number, so that it has a mean and a slope."""
    series = fitted.design.data[column]
    if time_kind(series):
        return all(e.takes_days(column) for e in expressions if column in e.columns)
    return is_quantity(series)


def read_values(fitted: Fitted, column: str, given: Sequence[Any]) -> Any:
    """The values in `at` as a series. Dates may be written as text."""
    own, values = fitted.design.data[column], as_series(list(given))
    if own.dtype.kind == "M" and all(isinstance(value, str) for value in given):
        values = pd.to_datetime(values)
    require_same_kind(own, values, column)
    return values


def level_codes(fitted: Fitted, name: str, given: Sequence[Any]) -> np.ndarray:
    return categories(list(given)).within(fitted.design.factors[name].levels, name).codes


def covariate_axis(
    fitted: Fitted, expressions: Sequence[Expression], at: Mapping[str, Any], var: str | None
) -> Axis:
    """Each column at its series in `at`, at both values if it has two, or else at its mean.

    If it reads `var`, the products are their derivatives with respect to it.
    """
    design, sample = fitted.design, fitted.sample
    batch = sample.tally().shape[:-1]
    settings: dict[str, Any] = {}
    for column in dict.fromkeys(c for e in expressions for c in e.columns):
        numeric = is_numeric(fitted, column, expressions)
        if column in at:
            settings[column] = as_numbers(at[column], "at") if numeric else at[column].to_numpy()
        elif numeric:
            settings[column] = sample.typical(as_numbers(design.data[column], column))
    sizes = [values.shape[-1] for values in settings.values()]
    shape = (*batch, math.prod(sizes))
    require_memory(64 * math.prod(shape), f"{shape[-1]:,} values of covariates", "Set some in at.")
    codes = dict(zip(settings, crossing(sizes), strict=True))
    points = {c: np.broadcast_to(a[..., codes[c]], shape) for c, a in settings.items()}

    def evaluate(expression: Expression, points: Mapping[str, np.ndarray]) -> np.ndarray:
        lacking = [column for column in expression.columns if column not in points]
        if not lacking:
            flat = {c: as_series(points[c].flatten()) for c in expression.columns}
            value = cast(Numbers, design.evaluate(expression, flat))
            return np.stack(value.columns, -1).reshape(*shape, -1)
        if {*at, var} & set(expression.columns):
            raise ValueError(f"To evaluate {expression.name}, give {lacking[0]!r} in at too.")
        # Text has no mean, so what is made of it is averaged instead.
        value = cast(Numbers, expression.evaluate(design.data))
        means = np.stack(list(map(sample.mean, value.columns)), -1)
        return np.broadcast_to(means, (*shape, len(value.columns)))

    def products_at(points: Mapping[str, np.ndarray]) -> Callable[[Product], np.ndarray]:
        values = {expression.name: evaluate(expression, points) for expression in expressions}
        return lambda parts: _rowwise_product([values[name] for name, _ in parts])

    names, weights = [e.name for e in expressions], np.ones(shape[-1])
    if var is None or var not in points:
        return Axis(names, codes, weights, products_at(points))
    low, high = _either_side(points[var], as_numbers(design.data[var], var))
    below, above = (products_at(points | {var: end}) for end in (low, high))
    return Axis(names, codes, weights, lambda p: (above(p) - below(p)) / (high - low)[..., None])


def _either_side(x: np.ndarray, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ends of a central difference. They stay within the data, where a spline is defined.

    A relative step of 1e-5 balances rounding and curvature near 1e-10. The scale is the spread of
    the column or, if it is positive and so may be under a logarithm, x where that is smaller.
    """
    column = column[np.isfinite(column)]
    least, most = column.min(), column.max()
    spread = column.std() or abs(most) or 1
    step = 1e-5 * np.where((least > 0) & (x > 0), np.minimum(x, spread), spread)
    step = np.maximum(step, 4 * np.spacing(abs(x)))
    inside = (least <= x) & (x <= most) & (least < most)
    low, high = x - step, x + step
    return np.where(inside, np.maximum(low, least), low), np.where(
        inside, np.minimum(high, most), high
    )
