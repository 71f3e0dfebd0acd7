"""How a statistic that needs a model's rows is applied."""

from collections.abc import Callable
from typing import Any

from hatrix._execution import Array, Operand, execute, prepare, xp
from hatrix._kernel import Block, Solution, is_fused, read_block, total, trailing, valid_weights
from hatrix._layouts import Problem


def on_rows(
    statistic: Callable, solved: Operand, problem: Problem, *more: Operand, **options: Any
) -> Any:
    """`statistic(solution, block, *more, **options)` for each model, as `execute` gives it.

    In the block, a row that is omitted or has an invalid weight has weight 0.
    """
    operands = solved, *problem.rows, *more
    return execute(_with_block, *operands, statistic=statistic, omit=problem.omit, **options)


def prepare_on_rows(
    statistic: Callable, solved: Operand, problem: Problem, *more: Operand, **options: Any
) -> Operand:
    """The same, as `prepare` gives it."""
    operands = solved, *problem.rows, *more
    return prepare(_with_block, *operands, statistic=statistic, omit=problem.omit, **options)


def _with_block(
    solution: Solution, *operands: Any, statistic: Callable, omit: bool, **options: Any
) -> Any:
    block = read_block(*operands[:4], omit=omit)
    if block.weights is not None and block.weights.dtype != bool:
        block = block._replace(weights=valid_weights(block, None)[0])
    return statistic(solution, block, *operands[4:], **options)


def leverages(block: Block, Q: Array) -> tuple[Array, Array]:
    """Each row's leverage, and whether it is 1, so that the row's residual says nothing."""
    narrow = is_fused(Q.shape[-1])
    squares: Any = sum(q * q for q in xp.unstack(Q, axis=-1)) if narrow else total(Q * Q, -1)
    leverage = block.weighted(squares)
    return leverage, leverage > 1 - 1e-10


def consecutive(block: Block, values: Array) -> Array:
    """`values (b, m, ...)` with the rows in use moved to the front, in order."""
    if block.weights is None:
        return values
    order = xp.argsort(block.weights == 0, -1, stable=True)
    return xp.take_along_axis(values, trailing(order, values.ndim), 1)
