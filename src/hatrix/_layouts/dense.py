"""Batches in which every model has the same number of rows: its own design, or a shared one."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hatrix._execution import (
    ABSENT,
    DOUBLE,
    Array,
    Operand,
    batch_shape,
    compiles_in,
    evaluate,
    on_cpu,
    ops,
    partitions,
    precision,
    redo,
    run,
    stored_as,
    xp,
)
from hatrix._kernel import (
    DESIGN_FIELDS,
    Basis,
    Block,
    DenseRows,
    RaggedRows,
    Rows,
    Solution,
    TallRows,
    dense_perturbation,
    make_basis,
    read_block,
    solution_tangent,
    solve_carefully,
    solve_on_basis,
    solve_quickly,
)
from hatrix._layouts.problem import Problem

TALL = 8192  # on a CPU, a model with more rows is read in runs that stay in the cache
RUN = 1 << 16  # the numbers of one design in such a run
BLOCK = 512
WIDE = 18  # from here on BLAS gains more on the rows than NumPy loses on the small matrices


def solve(problem: Problem, *, min_norm: bool = False, exact: bool = False) -> Operand:
    """The `Solution` of each model. Without a `y`, only its `DESIGN_FIELDS` have a meaning.

    Unless rows are omitted, those fields have only the batch axes of X and the weights. If the
    values are `exact`, float32 ones get no more allowance for rounding than float64 ones.
    """
    function = _solve_exact if exact else solve_batch
    solution = evaluate(function, _tangent, *problem.rows, omit=problem.omit, min_norm=min_norm)
    return Operand(solution, solution.status.ndim, problem.dtype)


def design_of(solved: Operand) -> Operand:
    """The part of some solutions that does not depend on their responses."""
    others = [name for name in Solution._fields if name not in DESIGN_FIELDS]
    return solved.holding(solved.value._replace(**dict.fromkeys(others)))


def solve_batch(
    X: Operand, y: Operand, weights: Operand, offset: Operand, *, omit: bool, **_: bool
) -> Solution:
    """`solve`, from beneath `evaluate`."""
    batch, (n, p) = batch_shape([X, y, weights, offset]), X.value.shape[-2:]
    X, weights = X.aligned(len(batch)), weights.aligned(len(batch))
    rows, designs = (X, y, weights, offset), batch_shape([X, weights])
    careful_scratch = 4 * (min(n, TALL) + p) * (p + 3)
    if omit or designs == batch or 0 in batch:
        how = {} if omit else _for_numpy(X.value)
        solved, trusted = run(_quick, *rows, lazy=True, scratch=4 * p * p, omit=omit, **how)
        return redo(_careful, solved, trusted, *rows, scratch=careful_scratch, omit=omit)

    design = solve_batch(X, ABSENT, weights, ABSENT, omit=False)
    if math.prod(designs) == 1:
        basis = Operand(run(_basis, X, weights, Operand(design, len(batch))), len(batch))
        solved, trusted = run(_on_basis, *rows, basis, lazy=True, scratch=n + 4 * p)
    else:
        solved, trusted = run(_quick_response, *rows, lazy=True, scratch=4 * p * p)
    solved = redo(_careful_response, solved, trusted, *rows, scratch=careful_scratch)
    return solved._replace(**{name: getattr(design, name) for name in DESIGN_FIELDS})


class _GappedRows(DenseRows):
    """One design, and responses whose origins are sought in their first rows alone.

    On a GPU, a search of all rows is a pass of its own. A response that starts late gets origin 0,
    and is read again if that costs it digits.
    """

    def __init__(self, read: Callable, span: int) -> None:
        super().__init__(lambda: read_block(*read(), omit=True), span)
        self.head = read_block(*jax.tree.map(lambda a: a[:, :16], read()), omit=True)

    def origin(self) -> tuple[Array, Array]:
        return super().origin()[0], self.head.origin()[1]


def _solve_exact(*rows: Operand, **options: Any) -> Solution:
    limit = float(np.finfo(precision()).max)  # which the null vector of a column of zeros exceeds
    with stored_as(DOUBLE):
        found = solve_batch(*rows, **options)
    return found._replace(inverse=found.inverse.clip(-limit / 2, limit / 2))


def _for_numpy(X: Array) -> dict[str, Any]:
    """NumPy reads such designs a few at a time, so a tile need only fit their p×p matrices."""
    n, p = X.shape[-2:]
    if not (isinstance(X, np.ndarray) and X.flags.c_contiguous and n <= TALL):
        return {}
    models = min(max(32, (1 << 18) // (p * p)), (1 << 23) // (n * p) + 1)
    faster = p >= WIDE and n * p >= 8000 and X.size > 8 * n * p
    return {"on_numpy": faster, "at_least": models if p > 8 else 1}


def _rows(read: Callable, omit: bool) -> Rows:
    _, n, p = read()[0].shape
    if omit and not on_cpu() and len(read()[0]) == 1 < len(read()[1]) and partitions(read()) == 1:
        return _GappedRows(read, n)
    if n <= TALL or partitions(read()) > 1 or not on_cpu():
        return DenseRows(lambda: read_block(*read(), omit=omit), n)
    if ops.FUSES and read_block(*read()).models == 1:  # in blocks, XLA spreads it over the cores
        start, blocks = xp.zeros(1, np.int32), min(-(-n // BLOCK), max(1, 4 * RUN // (BLOCK * p)))

        def table() -> list[Any]:
            return [*(None if a is None else a[0] for a in read()), None]

        return RaggedRows(table, start, start + n, omit, BLOCK, blocks)
    runs = -(-n // min(TALL, max(RUN // p, BLOCK)))
    return TallRows(read_block(*read()), omit, -(-n // runs))


def _quick(read: Callable, *, omit: bool) -> tuple[Solution, Array]:
    return solve_quickly(_rows(read, omit), design_only=read()[1] is None)


def _careful(X: Any, y: Any, weights: Any, offset: Any, *, omit: bool) -> Solution:
    return solve_carefully(_rows(lambda: (X, y, weights, offset), omit))


def _basis(X: Any, weights: Any, design: Solution) -> Basis:
    return make_basis(read_block(X, None, weights), design)


def _per_response(solution: Solution) -> Solution:
    left_out: dict[str, Any] = dict.fromkeys(DESIGN_FIELDS)
    return solution._replace(**left_out)


@compiles_in(0.55)
def _on_basis(read: Callable) -> tuple[Solution, Array]:
    solution, trusted = solve_on_basis(lambda: read_block(*read()[:4]), read()[4])
    return _per_response(solution), trusted


def _quick_response(read: Callable) -> tuple[Solution, Array]:
    solution, trusted = _quick(read, omit=False)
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
    y = xp.zeros_like(X[..., 0]) if y is None else y
    dw = None if dw is None else xp.where(xp.isnan(weights), 0, dw)
    return read_block(X, y, weights, offset, omit=omit), Block(dX, dy, dw)
