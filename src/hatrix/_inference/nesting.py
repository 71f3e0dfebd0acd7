"""A few rows of a fit's data, in which `compare` can see that two designs are not nested.

The factors of two fits cannot show that: whenever the larger fits better, some nested designs have
the same factors. But columns that are nested in all rows are nested in any of them.
"""

import functools
import math
from typing import Any

import numpy as np

from hatrix._execution import ABSENT, Array, Operand, data, execute, in_host_memory, is_traced
from hatrix._inference.batch import Estimates
from hatrix._inference.estimate import Estimate
from hatrix._kernel import Solution, rank_tolerance, read_block
from hatrix._layouts import Problem, solve

NUMBERS = 1 << 14
"""The most that are copied, which takes some tens of microseconds."""


@functools.lru_cache(maxsize=64)
def _rows(n: int) -> np.ndarray:
    """An order of the rows of which every beginning is spread over all of them."""
    stride = next(k for k in range(int(0.618 * n), n + 1) if math.gcd(k, n) == 1)
    return np.arange(min(n, 1024)) * stride % n


def with_glimpse[AnyFit: Estimates](fit: AnyFit, problem: Problem) -> AnyFit:
    """The fit, with some rows of its design and of what decides whether they are in use."""
    parts = problem.rows if problem.omit else (problem.X, ABSENT, problem.weights, ABSENT)
    arrays, (n, p) = [part.value for part in parts if part.value is not None], problem.shape
    count = NUMBERS * n // max(sum(a.size for a in arrays), 1)
    if count > p and not is_traced(arrays) and in_host_memory(arrays):
        rows, ndim = _rows(n)[:count], len(fit.shape)
        vars(fit)["_glimpse"] = [
            None
            if part.value is None
            else np.asarray(part.value)[(None,) * (ndim - part.ndim)][
                (slice(None),) * ndim + (rows,)
            ]
            for part in parts
        ]
    return fit


def spans(fit: Estimates, other: Estimates) -> Operand:
    """`(...)`: False where some column of the `other` is seen to lie outside the fit's design."""
    if fit._glimpse is None or other._glimpse is None:
        return Operand(np.True_)
    m, dtype = min(fit._glimpse[0].shape[-2], other._glimpse[0].shape[-2]), fit._dtype
    first = (slice(None),) * len(fit.shape) + (slice(m),)
    own: Any = [None if a is None else a[first] for a in fit._glimpse]
    X, *rows = own
    given = data(X, 2, dtype), *(data(a, 1, dtype) for a in rows)
    used = execute(_in_use, *given, omit=rows[0] is not None)
    columns = data(other._glimpse[0][..., :m, :].mT, 1, dtype)
    each = Problem(data(X[..., None, :, :], 2, dtype), columns, data(used[..., None, :], 1))
    return data(execute(_explained, solve(each)).all(-1), 0)


def _in_use(*rows: Array, omit: bool) -> Array:
    return read_block(*rows, omit=omit).row_weights > 0


def _explained(solution: Solution) -> Array:
    estimate = Estimate(solution)
    return estimate.residual_length <= rank_tolerance() ** 0.4 * estimate.explained_length
