"""Maximum likelihood by iteration on derivatives from automatic differentiation.

The iteration runs in coordinates that make the design orthonormal. They come from X alone, and
take bad scaling and rank deficiency out of the optimiser's way.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    Result,
    as_arrays,
    broadcast_batches,
    count,
    data,
    evaluate,
    import_extra,
    needs_autodiff,
    rounded,
    run,
)
from hatrix._inference import summaries
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import only, positive, root
from hatrix._kernel import (
    EPSILON,
    Solution,
    finite,
    length,
    orthonormal_basis,
    rank_tolerance,
    read_block,
    row_products,
)
from hatrix._layouts import NanPolicy, Problem, read_problem, solve
from hatrix._layouts.dense import solve_batch


class MLE(Result):
    """The result of `mle`."""

    coef: Array
    """`(..., p)`. An aliased coefficient keeps its starting value."""
    sigma2: Array
    """`(...)`: the maximum-likelihood estimate, RSS/n."""
    loglik: Array
    converged: Array
    """`(...)`: whether the score vanished. It cannot for a perfect fit, which has no maximum."""
    steps: Array

    _batched_like = "steps", 0


def mle(
    X: ArrayLike,
    y: ArrayLike,
    init: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    optimizer: Any = None,
    *,
    max_steps: int = 1000,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
) -> MLE:
    """Maximise `loglik` over β and σ² for every model, without using the closed form.

    Args:
        X: `(..., n, p)`, of any rank.
        y: `(..., n)`.
        init: The starting coefficients `(..., p)`, or a tuple `(coef, sigma2)`. By default they
            are 0, and σ² is the mean squared residual there.
        optimizer: Any optax optimiser. By default each step is a damped Newton step.
        max_steps: A model that has not converged by then is returned as it stands.

    The other arguments are those of `ols`. The results are differentiable, as the maximum is.
    """
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be like optax.lbfgs(), but got {optimizer!r}.")
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    p, dtype = problem.shape[1], problem.X.dtype
    given: tuple[Any, Any] = init, None
    if isinstance(init, tuple) and len(init) == 2 and np.ndim(as_arrays(init=init[0])[0]) > 0:
        given = init
    coef, sigma2 = as_arrays(init=given[0], sigma2=given[1])
    if coef is not None and coef.shape[-1:] != (p,):
        raise ValueError(f"init must have shape (..., {p}) to match X, but got {coef.shape}.")
    start = data(coef, 1, dtype), data(sigma2, 0, dtype)
    broadcast_batches(rows=problem.batch, init=start[0].batch, sigma2=start[1].batch)
    options = {"optimizer": optimizer, "max_steps": count("max_steps", max_steps, minimum=0)}
    found = evaluate(_maximize, _tangent, *problem.rows, *start, omit=problem.omit, **options)
    return jax.tree.map(lambda leaf: rounded(leaf, dtype), found)


def _maximize(*operands: Operand, omit: bool, **options: Any) -> MLE:
    n, p = operands[0].value.shape[-2:]
    solution = solve_batch(*operands[:4], omit=omit)  # of which only the design's part is used
    design = Operand(solution, solution.status.ndim)
    return run(_tile, design, *operands, scratch=2 * n * p, omit=omit, **options)


@needs_autodiff
def _tile(design: Solution, *tile: Any, omit: bool, **options: Any) -> MLE:
    block, (coef, sigma2) = read_block(*tile[:4], omit=omit), tile[4:]
    coef = jnp.zeros_like(block.X[:1, 0]) if coef is None else coef
    roots, n = root(finite(block.row_weights)), positive(design.nobs)
    left = roots * block.kept(block.y - row_products(block.X, coef))
    valid = ~design.failed & jnp.isfinite(left).all(-1)
    left = jnp.where(valid[:, None], left, 0)
    scale = positive(length(left))
    variance = jnp.ones_like(scale) / n if sigma2 is None else sigma2 / scale / scale
    valid &= variance > 0

    Q, start = (
        roots[..., None] * orthonormal_basis(block, design),
        jnp.log(positive(finite(variance))),
    )
    tile = Q, left / scale[:, None], 1.0 * n, start
    size = max(map(len, tile)) if all(map(len, tile)) else 0  # a shared argument is not mapped
    climb = jax.vmap(
        functools.partial(_climb, **options), [0 if len(a) == size else None for a in tile]
    )
    effects, log_variance, value, converged, steps = climb(
        *(a if len(a) == size else a[0] for a in tile)
    )
    return MLE(
        only(valid[:, None], coef + row_products(design.live_inverse, effects) * scale[:, None]),
        only(valid, jnp.exp(log_variance) * scale * scale),
        only(valid, value - n * jnp.log(scale) + design.log_weight / 2),
        converged & valid,
        steps,
    )


def _climb(
    Q: Array,
    y: Array,
    n: Array,
    log_variance: Array,
    optimizer: Any,
    max_steps: int,
) -> tuple[Array, ...]:
    """Maximise for one model, over its effects and log σ². The response has length 1."""

    def loss(point: Array) -> Array:
        """Minus the log-likelihood, over n. Rows that are not in use are 0."""
        residuals = (y - jnp.dot(Q, point[:-1], precision="highest")) / jnp.exp(point[-1] / 2)
        return (math.log(2 * math.pi) + point[-1] + jnp.sum(residuals**2) / n) / 2

    def verdict(point: Array, gradient: Array) -> tuple[Array, Array]:
        """Whether the score is 0 in standard errors, and whether σ has fallen to rounding."""
        sigma = jnp.exp(point[-1] / 2)
        tolerance = 1e-9 + 8 * EPSILON / sigma
        score = jnp.append(gradient[:-1] * sigma * n, gradient[-1])
        unbounded = sigma * n**0.5 < rank_tolerance()
        return jnp.all(jnp.abs(score) < tolerance) & ~unbounded, unbounded

    if optimizer is not None:
        optimizer = import_extra("optax", "optax").with_extra_args_support(optimizer)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        point, value, gradient, memory, steps = carry
        if optimizer is None:
            change = _newton_step(gradient, jax.hessian(loss)(point))
        else:
            change, memory = optimizer.update(
                gradient, memory, point, value=value, grad=gradient, value_fn=loss
            )
        point = point + change.astype(point.dtype)
        return point, *jax.value_and_grad(loss)(point), memory, steps + 1

    def unfinished(carry: tuple[Any, ...]) -> Array:
        point, value, gradient, _, steps = carry
        converged, unbounded = verdict(point, gradient)
        return ~converged & ~unbounded & jnp.isfinite(value) & (steps < max_steps)

    point = jnp.append(jnp.zeros_like(Q[0] * y[0]), log_variance)
    memory = None if optimizer is None else optimizer.init(point)
    start = point, *jax.value_and_grad(loss)(point), memory, jnp.zeros_like(point[0], jnp.int32)
    point, value, gradient, _, steps = lax.while_loop(unfinished, step, start)
    return point[:-1], point[-1], -n * value, verdict(point, gradient)[0], steps


def _newton_step(gradient: Array, hessian: Array) -> Array:
    """A Newton step in each coordinate alone, as the expected information here is diagonal.

    In log σ² the loss is exponential, so a plain step would overshoot downwards and crawl upwards.
    It is damped to the logarithm of the observed information over the expected, which is 1/2.
    """
    curvature = jnp.diagonal(hessian)
    change = -gradient / positive(curvature)
    ratio = 2 * curvature[-1]
    return jnp.asarray(change).at[-1].set(jnp.log(jnp.maximum(ratio, EPSILON**2)))


def _tangent(operands: Any, tangents: Any, result: MLE, *, omit: bool, **_: Any) -> MLE:
    """The maximum moves as the least-squares solution does, wherever the iteration started."""
    rows = operands[:4]
    moving = [i for i, tangent in enumerate(tangents[:4]) if tangent.value is not None]

    def maximum(*values: Array) -> tuple[Array, ...]:
        moved = dict(zip(moving, values, strict=True))
        X, y, weights, offset = (a.holding(moved.get(i, a.value)) for i, a in enumerate(rows))
        estimate = Estimate(solve(Problem(X, y, weights, offset, omit)).value)
        variance = estimate.rss / positive(estimate.solution.nobs)
        return estimate.value(None), variance, summaries.loglik(estimate)

    point, changes = ([each[i].value for i in moving] for each in (rows, tangents))
    return MLE(*jax.jvp(maximum, point, changes)[1], None, None)  # type: ignore[call-arg,arg-type]
