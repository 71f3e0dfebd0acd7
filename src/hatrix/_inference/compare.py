"""Tests between nested fits."""

from hatrix._distributions import chi2_pvalue, f_log_pvalue
from hatrix._execution import Array, Result, ops, xp
from hatrix._inference.batch import Estimates, apply, operand_of, precision_of_fit, require_fit
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import from_log, only, positive
from hatrix._kernel import TOLERANCE, rank_tolerance


class Comparison(Result):
    """Each field is `(...)`."""

    fvalue: Array
    df: Array
    """The difference in rank."""
    df_resid: Array
    """That of the larger model."""
    pvalue: Array
    log_pvalue: Array
    lr: Array
    """The likelihood-ratio statistic."""
    lr_pvalue: Array
    """From its asymptotic χ² distribution."""


def compare(fit: Estimates, other: Estimates) -> Comparison:
    """F and likelihood-ratio tests of the smaller of two nested fits, given in either order.

    The tests are NaN where the fits cannot be nested: their ranks are equal, their responses,
    offsets, rows, weights or covariances differ, or the larger fits worse. A `Fit` holds no
    columns, so only `Model.compare` can also check that the larger spans those of the smaller.
    """
    for given in (require_fit(fit), require_fit(other, "other")):
        if given.cov_type != "classical":
            raise ValueError(
                f'compare needs classical fits, but got cov="{given.cov_type}". For a robust test, '
                "use f_test on the larger fit."
            )
    dtypes = precision_of_fit(fit), precision_of_fit(other)
    if dtypes[0] != dtypes[1]:
        raise TypeError(f"The fits differ in precision: {dtypes[0]} and {dtypes[1]}.")
    return apply(fit, _compare, operand_of(other))


def _same_rows(one: Estimate, two: Estimate, slack: float) -> Array:
    """Whether the response has the same length in both fits, and the same mean if both tell."""
    a, b = one.solution, two.solution
    about = [xp.hypot(e.explained_length, e.residual_length) for e in (one, two)]
    whole = [xp.hypot(size, e.mean_effect) for size, e in zip(about, (one, two), strict=True)]
    same_mean = xp.abs(one.mean_effect - two.mean_effect) <= slack * whole[0]
    same_spread = xp.abs(about[0] - about[1]) <= slack * about[0]
    return (
        (a.nobs == b.nobs)
        & (xp.abs(a.log_weight - b.log_weight) <= slack * (a.nobs + xp.abs(a.log_weight)))
        & (xp.abs(whole[0] - whole[1]) <= slack * whole[0])
        & xp.where(a.centered & b.centered, same_mean & same_spread, True)
    )


def _compare(one: Estimate, two: Estimate) -> Comparison:
    a, b, slack = one.solution, two.solution, max(512 * TOLERANCE, 4 * rank_tolerance())
    larger = a.rank > b.rank
    full = xp.where(larger, one.residual_length, two.residual_length)
    reduced = xp.where(larger, two.residual_length, one.residual_length)
    df, df_resid = xp.abs(a.rank - b.rank), xp.minimum(a.df_resid, b.df_resid)
    nested = (df > 0) & (reduced >= full * (1 - slack))
    nested = nested & _same_rows(*ops.stop_gradient((one, two)), slack)
    nested = nested & xp.where(larger, a.centered >= b.centered, b.centered >= a.centered)
    defined = nested & (df_resid > 0) & (full > 0)
    gain = xp.maximum((reduced / positive(full)) ** 2 - 1, 0)
    F, lr = only(defined, gain * df_resid / positive(df)), only(defined, a.nobs * xp.log1p(gain))
    log_p = f_log_pvalue(F, ops.alike(df), ops.alike(df_resid))
    return Comparison(F, df, df_resid, from_log(log_p), log_p, lr, chi2_pvalue(lr, ops.alike(df)))
