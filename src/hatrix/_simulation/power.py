"""The exact power of t and F tests under Gaussian errors.

The F statistic of Lβ = value is noncentral F. Its noncentrality is the hypothesis sum of squares
of the error-free response Xβ, over σ². A two-sided t test is the F test of one row. With k Gaussian
predictors, that of a test of q slopes is one row's noncentrality times a χ² on n − 1 − k + q df,
because the inverse of L(XᵀX)⁻¹Lᵀ is Wishart.
"""

from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from hatrix._distributions import (
    f_critical,
    mean_over_chi,
    noncentral_f_sf,
    noncentral_t_sf,
    t_critical,
)
from hatrix._execution import (
    ABSENT,
    Array,
    ArrayLike,
    Operand,
    as_arrays,
    broadcast_batches,
    choice,
    data,
    execute,
    is_traced,
    ops,
    precision,
    prepare,
    xp,
)
from hatrix._fitting.gls import gls
from hatrix._inference.batch import Estimates, beside, linear_rows, operand_of
from hatrix._inference.estimate import Estimate
from hatrix._inference.hypotheses import linear_hypothesis, redundancy
from hatrix._inference.numerics import only, positive, root
from hatrix._kernel import Solution, finite, length, row_products
from hatrix._layouts import solve
from hatrix._simulation.allocation import growth_step
from hatrix._simulation.truth import GaussianDesign, Truth, is_valid, read_truth

Alternative: TypeAlias = Literal["two-sided", "greater", "less", "equivalence"]


def power(
    X: ArrayLike | GaussianDesign,
    coef: ArrayLike,
    sigma2: ArrayLike,
    L: ArrayLike,
    value: ArrayLike = 0,
    *,
    alpha: ArrayLike = 0.05,
    alternative: Alternative = "two-sided",
    margin: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
) -> Array:
    """`(...)`: the probability that the t or F test of Lβ = `value` rejects at level `alpha`.

    Power is differentiable in every argument, and NaN where the test is undefined.

    Args:
        X: `(..., n, p)` of any rank, or a `GaussianDesign` for a test of its slopes.
        coef: `(..., p)`, the true β.
        sigma2: `(...)`, the variance of the errors.
        L: `(..., k, p)`, or `(p,)` for a t test.
        value: `(..., k)`, what the hypothesis says Lβ is.
        alpha: `(...)`.
        alternative: What a t test is to show: that Lβ is `"greater"` or `"less"` than `value`, or
            by two one-sided tests at level `alpha` its `"equivalence"` to that.
        margin: `(...)`, positive. How far from `value` is still equivalent or, in a one-sided
            test, how far on the wrong side of it is still not inferior.
        weights: `(..., n)` precision weights.
        covariance: `(..., n, n)`, that of the errors over `sigma2`. The test is that of `gls`.

    Examples:
        >>> import numpy as np, hatrix as hx
        >>> X = hx.add_intercept(np.repeat([0, 1], 64))
        >>> float(hx.power(X, [0, 0.5], 1, [0, 1]).round(4))
        0.8015
    """
    truth = read_truth(X, coef, sigma2, weights)
    test = _read_test(truth, L, value, alternative, margin, covariance)
    rows = Operand(None if truth.n is None else np.asarray(truth.n, np.int32))
    level = _read_rates(test, alpha=alpha)
    return execute(_power, test, *level, rows, alternative=alternative, random=truth.n is not None)


def sample_size(
    X: ArrayLike | GaussianDesign,
    coef: ArrayLike,
    sigma2: ArrayLike,
    L: ArrayLike,
    value: ArrayLike = 0,
    *,
    power: ArrayLike = 0.8,
    alpha: ArrayLike = 0.05,
    alternative: Alternative = "two-sided",
    margin: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
) -> Array:
    """`(...)`: the fewest rows that give this `power`, if they are in the proportions of X's.

    X may be a pilot study, or hold one row or cluster for each arm. Arms in a simple ratio stay
    whole, and so do the independent blocks of a `covariance`. The `n` of a `GaussianDesign` is not
    used. The result is a whole number as a float, and infinite if the null hypothesis is true. The
    other arguments are those of `power`.

    Examples:
        >>> import hatrix as hx
        >>> float(hx.sample_size([[1, 0], [1, 1]], [0, 0.5], 1, [0, 1], power=0.8))
        128.0
    """
    truth = read_truth(X, coef, sigma2, weights)
    test, step = _read_test(truth, L, value, alternative, margin, covariance), ABSENT
    if truth.n is None:
        V = data(as_arrays(covariance=covariance)[0], 2, test.dtype)
        step = prepare(growth_step, truth.problem.X, truth.problem.weights, V)
    rates = _read_rates(test, alpha=alpha, power=power)
    return execute(_sample_size, test, *rates, step, alternative=alternative)


class _Test(NamedTuple):
    """Each field is `(b,)`. The first two are in standard errors of a study of one row."""

    near: Array
    """How far the truth lies from the null hypothesis, and negative if inside it."""
    far: Array
    """The same, from the other bound of an equivalence test."""
    df: Array
    """0 where there is no test."""
    nobs: Array
    rank: Array


def _read_rates(test: Operand, **rates: ArrayLike) -> list[Operand]:
    arrays = dict(zip(rates, as_arrays(**rates), strict=True))
    for name, rate in arrays.items():
        if rate is None or not (is_traced(rate) or np.all(np.abs(np.asarray(rate) - 0.5) < 0.5)):
            raise ValueError(f"{name} must lie between 0 and 1, but got {rate}.")
    broadcast_batches(test=test.batch, **{name: rate.shape for name, rate in arrays.items()})
    return [data(rate, 0, test.dtype) for rate in arrays.values()]


def _read_test(
    truth: Truth, L: Any, value: Any, alternative: Alternative, margin: Any, covariance: Any
) -> Operand:
    choice("alternative", alternative, get_args(Alternative))
    problem, random, (margin,) = truth.problem, truth.n is not None, as_arrays(margin=margin)
    if alternative == ("equivalence" if margin is None else "two-sided"):
        raise ValueError(
            'A margin is needed for alternative="equivalence", and may also go with "greater" or '
            f'"less", but got alternative={alternative!r} and margin={margin}.'
        )
    if not (margin is None or is_traced(margin) or np.all(np.asarray(margin) >= 0)):
        raise ValueError(f"margin is a distance, and cannot be negative, but got {margin}.")
    if covariance is None:
        design = Estimates(Estimate(solve(problem).value), problem.dtype)
    elif random:
        raise ValueError("covariance needs a fixed design, but X is a GaussianDesign.")
    else:
        zeros = np.zeros(problem.shape[0], problem.dtype)
        design = gls(problem.X.value, zeros, covariance, weights=problem.weights.value)
    rows = linear_rows(design, L, "L")
    if alternative != "two-sided" and rows.value.shape[-2] != 1:
        raise ValueError(f"alternative={alternative!r} needs a t test, with one row in L.")
    if random and not is_traced(rows) and np.any(np.asarray(rows.value)[..., 0]):
        raise ValueError(
            "With a GaussianDesign, L may test only the slopes. For the intercept, count the "
            "rejections among hx.sample_fits."
        )
    named = {"coef": truth.coef, "sigma2": truth.sigma2, "L": rows}
    named |= {"value": beside(rows, value, "value"), "margin": data(margin, 0, problem.dtype)}
    broadcast_batches(X=design.shape, **{name: a.batch for name, a in named.items()})
    operands = operand_of(design), redundancy(rows), *named.values()
    return prepare(_test, *operands, alternative=alternative, random=random)


def _test(
    design: Estimate, rows: Solution, *given: Array, alternative: Alternative, random: bool
) -> _Test:
    """`design` is the fit of a response of zeros, so its gap from −gap is the truth's."""
    (coef, sigma2, L, value, margin), solution = given, design.solution
    margin = xp.zeros(1) if margin is None else margin
    testable = linear_hypothesis(design, L, value, rows).testable
    defined = xp.all(testable, -1) & is_valid(coef, sigma2) & (sigma2 > 0) & xp.isfinite(margin)
    defined = defined & (xp.all(L[..., 0] == 0, -1) & ~solution.aliased.any(-1) if random else True)
    L, coef, value, margin = map(finite, (L, coef, value, margin[:, None]))
    unit = root(positive(finite(sigma2)) * (1 if random else positive(solution.nobs)))[:, None]
    rounding = 4 * np.finfo(precision()).eps * (row_products(xp.abs(L), xp.abs(coef)) + margin)

    def distance(sign: int) -> Array:
        gap = sign * (row_products(L, coef) - value) + margin
        gap = gap - ops.stop_gradient(xp.where(xp.abs(gap) <= rounding, gap, 0))
        along = linear_hypothesis(design, L, -gap, rows).along[:, 0] / unit
        return along[:, 0] if L.shape[1] == 1 else length(along)

    near = far = distance(-1 if alternative == "less" else 1)
    if alternative == "equivalence":
        other = distance(-1)
        near, far = xp.minimum(near, other), xp.maximum(near, other)
    df = xp.where(defined, xp.sum(~rows.aliased, -1), 0)
    return _Test(near, far, df, solution.nobs, solution.rank)


def _power(
    test: _Test, alpha: Array, n: Array | None, *, alternative: Alternative, random: bool
) -> Array:
    n = (test.nobs if n is None else n).astype(float)
    df, df_resid = positive(test.df).astype(float), positive(n - test.rank)
    defined = (test.df > 0) & (n > test.rank) & (alpha > 0) & (alpha < 1)
    alpha = xp.where(defined, alpha, 0.05)
    if alternative == "two-sided":
        critical = f_critical(alpha, df, df_resid)
    else:
        critical = xp.sign(0.5 - alpha) * t_critical(2 * xp.minimum(alpha, 1 - alpha), df_resid)

    def given(size: Array) -> Array:
        if alternative == "two-sided":
            return noncentral_f_sf(critical, df, df_resid, (size * test.near) ** 2)
        far = size * test.far if alternative == "equivalence" else None
        return noncentral_t_sf(critical, df_resid, size * test.near, far)

    if not random:
        return only(defined, given(xp.sqrt(n)))
    chi = df_resid + df
    everywhere = xp.full(defined.shape, xp.inf)
    return only(defined, mean_over_chi(lambda s: given(s * xp.sqrt(chi)), chi, everywhere))


def _sample_size(
    test: _Test, alpha: Array, goal: Array, step: Array | None, *, alternative: Alternative
) -> Array:
    """Double the number of steps until the power is enough, then bisect."""
    test, alpha, goal = ops.stop_gradient((test, alpha, goal))
    size = 1.0 if step is None else step.astype(float)
    defined = (test.df > 0) & (xp.abs(alpha - 0.5) < 0.5) & (xp.abs(goal - 0.5) < 0.5)
    false = test.near != 0 if alternative == "two-sided" else test.near > 0

    def unsettled(low: Array, high: Array) -> Array:
        return (high - low > 1) & (low < 2.0**51) & defined & false

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        steps = xp.where(xp.isinf(high), 2 * low + 1, xp.floor((low + high) / 2))
        found = _power(test, alpha, steps * size, alternative=alternative, random=step is None)
        enough, active = found >= goal, unsettled(low, high)
        return xp.where(active & ~enough, steps, low), xp.where(active & enough, steps, high)

    low = xp.floor(test.rank / size) + 0.0 * defined
    high = ops.while_loop(lambda b: unsettled(*b).any(), narrow, (low, low + xp.inf))[1]
    return only(defined, high * size)
