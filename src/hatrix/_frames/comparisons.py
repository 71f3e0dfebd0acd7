"""Families of contrasts among means, by the names that emmeans gives them."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np

from hatrix._execution import choice
from hatrix._frames.table import unknown

Method = (
    Literal["pairwise", "revpairwise", "trt.vs.ctrl", "dunnett", "consec", "poly", "eff"]
    | Mapping[str, Sequence[float] | Mapping[Any, float]]
)
Adjustment = Literal["tukey", "dunnett", "mvt", "sidak", "bonferroni", "holm", "fdr", "none"]

ADJUSTED_BY: dict[str, Adjustment] = {
    "pairwise": "tukey",
    "revpairwise": "tukey",
    "trt.vs.ctrl": "dunnett",
    "dunnett": "dunnett",
    "consec": "mvt",
    "poly": "none",
    "eff": "fdr",
}
_DEGREES = ("linear", "quadratic", "cubic", "quartic", "degree 5", "degree 6")


class Comparisons(NamedTuple):
    """Row i is `weights[i]` times the means at `cells[i]`. Both are `(m, terms)`."""

    labels: list[str]
    cells: np.ndarray
    weights: np.ndarray

    def of(self, values: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        """`(..., rows, p)` from `values (..., means, p)`. A mean of weight 0 may be NaN."""
        total: Any = 0
        for index, weight in zip(self.cells[rows].T, self.weights[rows].T[..., None], strict=True):
            total += np.where(weight == 0, 0, weight * values[..., index, :])
        return total

    def within(self, families: np.ndarray) -> "Comparisons":
        """The same rows for each of the `families (f, means)` in turn."""
        cells = families[:, self.cells].reshape(-1, self.cells.shape[1])
        return Comparisons([], cells, np.tile(self.weights, (len(families), 1)))

    def differences(self) -> "Comparisons":
        """Each row minus each later one."""
        i, j = np.triu_indices(len(self.cells), 1)
        return Comparisons(
            [], np.c_[self.cells[i], self.cells[j]], np.c_[self.weights[i], -self.weights[j]]
        )


def comparisons(method: Method, names: list[str], ref: Any) -> Comparisons:
    """Among the means with these `names`. `ref` is the control's level."""
    k = len(names)
    if not isinstance(method, Mapping):
        choice("method", method, list(ADJUSTED_BY))
    if ref is not None and method not in ("trt.vs.ctrl", "dunnett"):
        raise ValueError('ref names the control of method="dunnett", and no other method has one.')
    if isinstance(method, Mapping):
        rows = [_weights(label, given, names) for label, given in method.items()]
        return _dense(list(map(str, method)), np.reshape(rows, (-1, k)))
    if method == "poly":
        return _dense(list(_DEGREES[: k - 1]), _polynomials(k))
    if method == "eff":
        return _dense([f"{name} effect" for name in names], np.eye(k) - 1 / k)
    if method == "pairwise":
        first, second = np.triu_indices(k, 1)
    elif method == "revpairwise":
        first, second = np.tril_indices(k, -1)
    elif method == "consec":
        first, second = np.arange(1, k), np.arange(k - 1)
    else:
        control = 0 if ref is None else _position(ref, names)
        first, second = np.delete(np.arange(k), control), np.full(k - 1, control)
    labels = [f"{names[i]} - {names[j]}" for i, j in zip(first, second, strict=True)]
    return Comparisons(labels, np.c_[first, second], np.tile([1.0, -1.0], (len(first), 1)))


def _dense(labels: list[str], weights: np.ndarray) -> Comparisons:
    return Comparisons(labels, np.broadcast_to(np.arange(weights.shape[1]), weights.shape), weights)


def _position(level: Any, names: list[str]) -> int:
    """A cell of several factors is a tuple of their levels, or its name."""
    name = " ".join(map(str, level if isinstance(level, tuple | list) else [level]))
    spellings = [name, f"{name}.0", name.removesuffix(".0")]
    for spelling in spellings[: 1 if isinstance(level, str) else 3]:
        if names.count(spelling) > 1:
            raise ValueError(f"Several means are called {spelling!r}. Rename a level.")
        if spelling in names:
            return names.index(spelling)
    raise unknown("level", level, names, "the means")


def _weights(label: str, given: Any, names: list[str]) -> np.ndarray:
    if hasattr(given, "items"):
        weights = np.zeros(len(names))
        for level, weight in given.items():
            weights[_position(level, names)] += weight
    else:
        weights = np.asarray(given, float)
    if weights.shape != (len(names),) or not np.isfinite(weights).all() or not weights.any():
        raise ValueError(
            f"The contrast {label!r} needs a finite weight for each of {names}, not all 0, or a "
            f"dict of weights by level, but got {given!r}."
        )
    return weights


def _polynomials(k: int) -> np.ndarray:
    """Orthogonal polynomials on k equal steps, in the smallest whole numbers, as in tables."""
    x = np.array([Fraction(2 * i - k + 1, 2) for i in range(k)])
    before, current, rows = 0 * x, x**0, []
    for n in range(min(k - 1, len(_DEGREES))):  # the recurrence of Gram's polynomials
        step = Fraction(n * n * (k * k - n * n), 4 * (4 * n * n - 1))
        before, current = current, x * current - step * before
        whole = [int(a) for a in current * math.lcm(*(a.denominator for a in current))]
        divisor = math.gcd(*whole)
        rows.append([a // divisor for a in whole])
    return np.array(rows, float).reshape(-1, k)
