"""Tests between nested fits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from hatrix._distributions import chi2_pvalue, f_log_pvalue, f_pvalue
from hatrix._execution import Array, Operand
from hatrix._fitting.fit import Fit, apply, precision, require_fit
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import only, positive
from hatrix._kernel import error_tolerance


class Comparison(NamedTuple):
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


def compare(fit: Fit, other: Fit) -> Comparison:
    """F and likelihood-ratio tests of the smaller of two nested fits, given in either order.

    The tests are NaN where the fits cannot be nested: their ranks are equal, their rows or weights
    differ, or the larger fits worse. That the columns are nested is up to the caller.
    """
    for given in (require_fit(fit), require_fit(other, "other")):
        if given.cov_type != "classical":
            raise ValueError(
                f'compare needs classical fits, but got cov="{given.cov_type}". For a robust test, '
                "use f_test on the larger fit."
            )
    if precision(fit) != precision(other):
        raise TypeError(f"The fits differ in precision: {precision(fit)} and {precision(other)}.")
    return apply(fit, _compare, Operand(other._state, len(other.shape)))


def _compare(one: Estimate, two: Estimate) -> Comparison:
    a, b = one.solution, two.solution
    rss_a, rss_b = a.rss, b.rss * (b.scale / a.scale) ** 2
    larger = one.rank > two.rank
    full, reduced = jnp.where(larger, rss_a, rss_b), jnp.where(larger, rss_b, rss_a)
    df, df_resid = jnp.abs(one.rank - two.rank), jnp.minimum(one.df, two.df)
    slack = 64 * error_tolerance(full.dtype)
    nested = (a.nobs == b.nobs) & (df > 0) & (reduced >= full * (1 - slack))
    nested &= jnp.abs(a.log_weight - b.log_weight) <= slack * (a.nobs + jnp.abs(a.log_weight))
    defined = nested & (df_resid > 0) & (full > 0)
    gain = jax.nn.relu(reduced - full) / positive(full)
    F, lr = only(defined, gain * df_resid / positive(df)), only(defined, a.nobs * jnp.log1p(gain))
    tails = f_pvalue(F, df, df_resid), f_log_pvalue(F, df, df_resid)
    return Comparison(F, df, df_resid, *tails, lr, chi2_pvalue(lr, df))
