"""Batches in which every model has the same number of rows: its own design, or a shared one."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._execution import ABSENT, Operand, evaluate, is_traced, partitions, redo, run
from hatrix._kernel import (
    Basis,
    Block,
    DenseRows,
    RaggedRows,
    Rows,
    Solution,
    dense_perturbation,
    make_basis,
    read_block,
    solution_tangent,
    solve_carefully,
    solve_on_basis,
    solve_quickly,
)

TALL = 8192  # a model with more rows is summed in blocks, which keeps rounding from piling up
SPAN = 512
SHORT = 1024  # up to here a single model takes no longer to fit than to hand over to JAX

_DESIGN_FIELDS = ("inverse", "aliased", "centered", "nobs", "log_weight")


def solve(
    X: Operand,
    y: Operand = ABSENT,
    weights: Operand = ABSENT,
    offset: Operand = ABSENT,
    *,
    omit: bool = False,
    min_norm: bool = False,
) -> Solution:
    """The solution of each model. Without a `y`, only what concerns the design is meaningful.

    What a shared design determines keeps batch axes of length 1.
    """
    return evaluate(_solve, _tangent, X, y, weights, offset, omit=omit, min_norm=min_norm)


def _solve(
    X: Operand, y: Operand, weights: Operand, offset: Operand, *, omit: bool, **_: bool
) -> Solution:
    designs = np.broadcast_shapes(X.batch, weights.batch)
    batch = np.broadcast_shapes(designs, y.batch, offset.batch)
    if not is_traced(X) and X.value.shape[-2] <= SHORT and math.prod(batch) == 1:
        X, y, weights, offset = _padded(X, y, weights, offset)
    (n, p), itemsize = X.value.shape[-2:], np.dtype(X.dtype).itemsize
    careful_scratch = 4 * (n + p) * (p + 3) * itemsize
    if omit or math.prod(designs) != 1 or math.prod(batch) <= 1:
        rows = X, y, weights, offset
        solved, trusted = run(_quick, *rows, lazy=True, scratch=4 * p * p * itemsize, omit=omit)
        return redo(_careful, solved, trusted, *rows, scratch=careful_scratch, omit=omit)

    X, weights = X.aligned(len(batch)), weights.aligned(len(batch))
    design, rows = _solve(X, ABSENT, weights, ABSENT, omit=False), (X, y, weights, offset)
    basis = Operand(run(_basis, X, weights, Operand(design, len(batch))), len(batch))
    solved, trusted = run(_on_basis, *rows, basis, lazy=True, scratch=(n + 4 * p) * itemsize)
    solved = redo(_careful_response, solved, trusted, *rows, scratch=careful_scratch)
    return solved._replace(**{name: getattr(design, name) for name in _DESIGN_FIELDS})


def _padded(X: Operand, y: Operand, weights: Operand, offset: Operand) -> list[Operand]:
    """A short model with rows of weight 0 added, so that a new n seldom compiles anything."""
    n = X.value.shape[-2]
    rows = next(size for size in (64, 256, SHORT) if n <= size)

    def pad(operand: Operand, core: int) -> Operand:
        if operand.value is None:
            return operand
        padded = np.zeros((*operand.batch, rows, *operand.value.shape[operand.ndim + 1 :]), X.dtype)
        padded.swapaxes(-core, -1)[..., :n] = operand.value.swapaxes(-core, -1)
        return Operand(padded, operand.ndim, X.dtype)

    weights = Operand(np.ones(n)) if weights.value is None else weights
    return [pad(X, 2), pad(y, 1), pad(weights, 1), pad(offset, 1)]


def _rows(read: Callable, omit: bool) -> Rows:
    def block_of(omit: bool) -> Block:
        return read_block(*read(), omit=omit)

    _, n, p = read()[0].shape
    if n <= TALL or partitions(read()) > 1:
        return DenseRows(lambda: block_of(omit), n)
    block = block_of(omit=False)
    models = block.models

    def stack(column: jax.Array) -> jax.Array:
        return jnp.broadcast_to(column, (models, *column.shape[1:])).reshape(
            1, -1, *column.shape[2:]
        )

    start = jnp.arange(models, dtype=jnp.int32) * n
    blocks = min(-(-n // SPAN), max(1, (1 << 18) // (SPAN * p)))
    return RaggedRows(
        jax.tree.map(stack, block), start, jnp.full_like(start, n), omit, SPAN, blocks
    )


def _quick(read: Callable, *, omit: bool) -> tuple[Solution, jax.Array]:
    return solve_quickly(_rows(read, omit), design_only=read()[1] is None)


def _careful(X: Any, y: Any, weights: Any, offset: Any, *, omit: bool) -> Solution:
    return solve_carefully(_rows(lambda: (X, y, weights, offset), omit))


def _basis(X: Any, weights: Any, design: Solution) -> Basis:
    return make_basis(read_block(X, None, weights), design)


def _per_response(solution: Solution) -> Solution:
    return solution._replace(**dict.fromkeys(_DESIGN_FIELDS))


def _on_basis(read: Callable) -> tuple[Solution, jax.Array]:
    solution, trusted = solve_on_basis(lambda: read_block(*read()[:4]), read()[4])
    return _per_response(solution), trusted


def _careful_response(X: Any, y: Any, weights: Any, offset: Any) -> Solution:
    return _per_response(_careful(X, y, weights, offset, omit=False))


def _tangent(
    operands: Any, tangents: Any, solution: Solution, *, omit: bool, min_norm: bool
) -> Solution:
    change = dense_perturbation(*moving_rows(operands, tangents, omit), solution)
    return solution_tangent(solution, change, min_norm)


def moving_rows(operands: Any, tangents: Any, omit: bool) -> tuple[Block, Block]:
    """The rows (X, y, weights, offset) that come first among some operands, and their changes."""
    ndim = max(operand.ndim for operand in operands)
    X, y, weights, offset = (operand.aligned(ndim).value for operand in operands[:4])
    dX, dy, dw, doffset = (tangent.aligned(ndim).value for tangent in tangents[:4])
    if doffset is not None:
        dy = -doffset if dy is None else dy - doffset
    y = jnp.zeros_like(X[..., 0]) if y is None else y
    return read_block(X, y, weights, offset, omit=omit), Block(dX, dy, dw)
