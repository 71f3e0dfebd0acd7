"""Maximum likelihood by iteration on derivatives from automatic differentiation.

The iteration runs in coordinates that make the design orthonormal. They come from X alone, and
take bad scaling and rank deficiency out of the optimiser's way.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    as_arrays,
    broadcast_batches,
    count,
    data,
    evaluate,
    import_extra,
    run,
)
from hatrix._fitting.fit import Fit
from hatrix._fitting.likelihood import gaussian_loglik, per_model
from hatrix._fitting.projection import orthonormal_basis
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import only, positive
from hatrix._kernel import (
    Solution,
    epsilon,
    finite,
    is_double,
    length,
    rank_tolerance,
    row_products,
)
from hatrix._layouts import solve
from hatrix._layouts.problem import read_problem


class MLE(NamedTuple):
    """The result of `mle`."""

    coef: Array
    """`(..., p)`. An aliased coefficient keeps its starting value."""
    sigma2: Array
    """`(...)`: the maximum-likelihood estimate, RSS/n."""
    loglik: Array
    converged: Array
    """`(...)`: whether the score vanished. It cannot for a perfect fit, which has no maximum."""
    steps: Array


def mle(
    X: ArrayLike,
    y: ArrayLike,
    init: ArrayLike = None,
    optimizer: Any = None,
    *,
    max_steps: int = 1000,
) -> MLE:
    """Maximise `loglik` over β and σ² for every model, without using the closed form.

    Args:
        X: `(..., n, p)`, of any rank.
        y: `(..., n)`.
        init: The starting coefficients `(..., p)`, or a tuple `(coef, sigma2)`. By default they
            are 0, and σ² is the mean squared residual there.
        optimizer: Any optax optimiser. By default each step is a damped Newton step.
        max_steps: A model that has not converged by then is returned as it stands.

    The results are differentiable, as the maximum is.
    """
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be like optax.lbfgs(), but got {optimizer!r}.")
    problem = read_problem(X, y)
    p, dtype = problem.shape[1], problem.X.dtype
    paired = isinstance(init, tuple) and len(init) == 2 and jnp.ndim(as_arrays(init=init[0])[0]) > 0
    coef, sigma2 = as_arrays(init=init[0] if paired else init, sigma2=init[1] if paired else None)
    if coef is not None and coef.shape[-1:] != (p,):
        raise ValueError(f"init must have shape (..., {p}) to match X, but got {coef.shape}.")
    start = data(coef, 1, dtype), data(sigma2, 0, dtype)
    broadcast_batches(
        X=problem.X.batch, y=problem.y.batch, init=start[0].batch, sigma2=start[1].batch
    )
    options = {"optimizer": optimizer, "max_steps": count("max_steps", max_steps, minimum=0)}
    return evaluate(_maximize, _tangent, problem.X, problem.y, *start, **options)


def _maximize(X: Operand, y: Operand, *start: Operand, **options: Any) -> MLE:
    n, p = X.value.shape[-2:]
    return run(_tile, Operand(solve(X), X.ndim), X, y, *start, scratch=16 * n * p, **options)


def _tile(design: Solution, X: Any, y: Any, coef: Any, sigma2: Any, **options: Any) -> MLE:
    coef = jnp.zeros_like(X[:1, 0]) if coef is None else coef
    left, n = y - row_products(X, coef), X.shape[1]
    valid = ~design.failed & jnp.isfinite(left).all(-1)
    left = jnp.where(valid[:, None], left, 0)
    scale = positive(length(left))
    variance = jnp.full_like(scale, 1 / n) if sigma2 is None else sigma2 / scale / scale
    valid &= variance > 0

    def climb(Q: jax.Array, target: jax.Array, variance: jax.Array) -> tuple[jax.Array, ...]:
        return _climb(Q, target, jnp.log(positive(finite(variance))), **options)

    Q = orthonormal_basis(design, X)
    effects, log_variance, value, converged, steps = per_model(
        climb, Q, left / scale[:, None], variance
    )
    return MLE(
        only(valid[:, None], coef + row_products(design.live_inverse, effects) * scale[:, None]),
        only(valid, jnp.exp(log_variance) * scale * scale),
        only(valid, value - n * jnp.log(scale)),
        converged & valid,
        steps,
    )


def _climb(
    Q: jax.Array, y: jax.Array, log_variance: jax.Array, optimizer: Any, max_steps: int
) -> tuple[jax.Array, ...]:
    """Maximise for one model, over its effects and log σ². The response has length 1."""
    n, eps = len(y), epsilon(y.dtype)

    def loss(point: jax.Array) -> jax.Array:
        return -gaussian_loglik(point[:-1], jnp.exp(point[-1]), Q, y) / n

    def verdict(point: jax.Array, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Whether the score is 0 in standard errors, and whether σ has fallen to rounding."""
        sigma = jnp.exp(point[-1] / 2)
        tolerance = (1e-9 if is_double(y.dtype) else 1e-5) + 8 * eps / sigma
        score = jnp.append(gradient[:-1] * sigma * n, gradient[-1])
        unbounded = sigma * n**0.5 < rank_tolerance(y.dtype)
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

    def unfinished(carry: tuple[Any, ...]) -> jax.Array:
        point, value, gradient, _, steps = carry
        converged, unbounded = verdict(point, gradient)
        return ~converged & ~unbounded & jnp.isfinite(value) & (steps < max_steps)

    point = jnp.append(jnp.zeros_like(Q[0] * y[0]), log_variance)
    memory = None if optimizer is None else optimizer.init(point)
    start = point, *jax.value_and_grad(loss)(point), memory, jnp.zeros_like(point[0], jnp.int32)
    point, value, gradient, _, steps = lax.while_loop(unfinished, step, start)
    return point[:-1], point[-1], -n * value, verdict(point, gradient)[0], steps


def _newton_step(gradient: jax.Array, hessian: jax.Array) -> jax.Array:
    """A Newton step in each coordinate alone, as the expected information here is diagonal.

    In log σ² the loss is exponential, so a plain step would overshoot downwards and crawl upwards.
    It is damped to the logarithm of the observed information over the expected, which is 1/2.
    """
    curvature = jnp.diagonal(hessian)
    change = -gradient / positive(curvature)
    ratio = 2 * curvature[-1]
    return change.at[-1].set(jnp.log(jnp.maximum(ratio, epsilon(ratio.dtype) ** 2)))


def _tangent(operands: Any, tangents: Any, result: MLE, **_: Any) -> MLE:
    """The maximum moves as the least-squares solution does, wherever the iteration started."""
    X, y = operands[:2]

    def maximum(design: jax.Array, observed: jax.Array) -> tuple[jax.Array, ...]:
        fit = Fit(Estimate(solve(data(design, 2, X.dtype), data(observed, 1, y.dtype))))
        return fit.coef, fit.rss / design.shape[-2], fit.loglik

    pairs = zip(operands[:2], tangents, strict=False)
    changes = [jnp.zeros_like(a.value) if t.value is None else t.value for a, t in pairs]
    coef, sigma2, value = jax.jvp(maximum, [X.value, y.value], changes)[1]
    return MLE(coef, sigma2, value, None, None)
