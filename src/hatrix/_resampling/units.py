"""The units that are resampled: single rows, or the clusters or blocks that labels make."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hatrix._execution import ABSENT, Array, ArrayLike, Operand, execute, is_traced, ops, xp
from hatrix._inference.numerics import root
from hatrix._kernel import Block, Solution, fitted_rows, read_block
from hatrix._layouts import Problem, encode


class Units(NamedTuple):
    codes: Array
    """`(n,)`: the number of each row's unit."""
    slots: int
    """Above every code."""


def read_units(labels: ArrayLike | None, n: int, name: str) -> Units:
    """Without labels, each row is a unit."""
    if labels is None:
        return Units(np.arange(n, dtype=np.int32), n)
    if np.shape(labels) != (n,):  # type: ignore[arg-type]
        raise ValueError(
            f"{name} must have shape ({n},), a label for each row, not {np.shape(labels)}."  # type: ignore[arg-type]
        )
    if is_traced(labels):
        return Units(jnp.unique_inverse(jnp.asarray(labels), size=n)[1].astype(np.int32), n)
    distinct, codes = encode(labels, name)
    if name == "clusters" and len(distinct) < 2:
        raise ValueError("clusters needs two or more labels.")
    return Units(codes.astype(np.int32), len(distinct))


def add_up(values: Array, codes: Array | None, slots: int) -> Array:
    """`(b, slots, ...)`: the sums of `values (b, n, ...)` in the units `codes (b, n)`, if any."""
    return values if codes is None else ops.level_sums(values, codes, slots)


def renumbered(used: Array, codes: Array) -> Array:
    """`(b, n)`: the codes as they would be without the rows that are not `used`, which get −1."""
    present = add_up(used.astype(np.int32), codes, codes.shape[1]) > 0
    return xp.where(used, xp.take_along_axis(xp.cumsum(present, -1), codes, -1) - 1, -1)


def in_use(problem: Problem, units: Units) -> Operand:
    """The `renumbered` codes, which models share if they use the same rows by construction."""
    if problem.weights.value is None and not problem.omit:
        return Operand(units.codes)
    rows = problem.rows if problem.omit else (ABSENT, ABSENT, problem.weights, ABSENT)
    codes = execute(_in_use, Operand(units.codes), *rows)
    return Operand(codes, codes.ndim - 1)


def _in_use(codes: Array, X: Array | None, y: Array, weights: Array, offset: Array) -> Array:
    found = weights if X is None else read_block(X, y, weights, offset, omit=True).row_weights
    return renumbered(found != 0, codes)


def whitened(solution: Solution, block: Block) -> tuple[Array, Array]:
    """Q and the residuals over √RSS, times √W. The columns of both then have length 1 or 0."""
    Q, residuals = fitted_rows(block, solution)
    if block.weights is None:
        return Q, residuals
    factor = root(block.row_weights)
    return Q * factor[..., None], residuals * factor
