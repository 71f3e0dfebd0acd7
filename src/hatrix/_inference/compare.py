"""Tests between nested fits."""

import numpy as np

from hatrix._distributions import chi2_pvalue, f_log_pvalue
from hatrix._errors import contains, filled, inverse_factor, join, product
from hatrix._execution import Array, Result, broadcast_batches, is_traced, ops, xp
from hatrix._inference.batch import Estimates, apply, operand_of, precision_of_fit, require_fit
from hatrix._inference.estimate import Estimate
from hatrix._inference.estimated import Estimated, Evidence, Lengths
from hatrix._inference.hypotheses import Hypothesis, f_statistic
from hatrix._inference.nesting import spans
from hatrix._inference.numerics import from_log, only, positive, root
from hatrix._inference.terms import effects_along
from hatrix._kernel import TOLERANCE, length, orthonormalize, rank_tolerance


class Comparison(Result):
    """Each field is `(...)`."""

    fvalue: Array
    """NaN if the fits differ in their error structures."""
    df: Array
    """The difference in rank, and in the number of error parameters."""
    df_resid: Array
    """The denominator df of `fvalue`: for classical fits, `df_resid` of the larger model."""
    pvalue: Array
    """That of the F test or, between error structures, `lr_pvalue`."""
    log_pvalue: Array
    lr: Array
    """The likelihood-ratio statistic."""
    lr_pvalue: Array
    """From its asymptotic χ² distribution, which is conservative for a variance of 0."""


def compare(fit: Estimates, other: Estimates) -> Comparison:
    """F and likelihood-ratio tests of the smaller of two nested fits, given in either order.

    The tests are NaN where the fits cannot be nested: their ranks are equal, their responses,
    offsets, rows, weights or covariances differ, the larger fits worse, or it is seen not to span
    the columns or the error structure of the smaller. Columns are checked in up to 1,024 rows that
    `ols` and `gls` set aside for a shared design or a small batch. That is not done for traced
    arrays or absorbed effects, and a fit loses them when it is pickled or passed to `jit`.
    `Model.compare` checks all rows.

    Fits with an error structure must share a method, and either may be a plain `ols`. REML
    compares structures only, and refuses different fixed effects.
    """
    kinds = {require_fit(fit).cov_type, require_fit(other, "other").cov_type} - {"classical"}
    if robust := kinds - {"reml", "ml"}:
        raise ValueError(
            f'compare needs classical fits, but got cov="{min(robust)}". For a robust test, '
            "use f_test on the larger fit."
        )
    if len(kinds) > 1:
        raise ValueError('One fit is by REML and the other by ML. Fit both with method="ml".')
    dtypes = precision_of_fit(fit), precision_of_fit(other)
    if dtypes[0] != dtypes[1]:
        raise TypeError(f"The fits differ in precision: {dtypes[0]} and {dtypes[1]}.")
    broadcast_batches(fit=fit.shape, other=other.shape)
    given = operand_of(other), spans(fit, other), spans(other, fit)
    if not kinds:
        return apply(fit, _compare, *given)
    found, refused = apply(fit, _compare_structures, *given, restricted="reml" in kinds)
    if not is_traced(refused) and np.any(refused):
        raise ValueError(
            "The REML likelihoods of fits with different fixed effects cannot be compared. Use "
            'f_test or anova on the larger fit, or fit both with method="ml".'
        )
    return found


def _slack() -> float:
    return max(512 * TOLERANCE, 4 * rank_tolerance())


def _evidence(estimate: Estimate) -> Evidence:
    if isinstance(estimate.covariance, Estimated):
        return estimate.covariance.evidence
    zero = xp.zeros_like(estimate.solution.rss)
    return Evidence(Lengths.of(estimate), zero, zero.astype(np.int32), zero, None)


def _same_weights(one: Estimate, two: Estimate) -> Array:
    a, b = ops.stop_gradient([_evidence(e).plain.log_weight for e in (one, two)])
    n = one.solution.nobs
    return (n == two.solution.nobs) & (xp.abs(a - b) <= _slack() * (n + xp.abs(a)))


def _spread(estimate: Estimate) -> Array:
    """The length of the response about its mean, or NaN if the fit does not tell."""
    solution = estimate.solution
    if solution.absorbed is not None:
        return root(solution.absorbed.tss) * solution.scale
    return only(solution.centered, xp.hypot(estimate.explained_length, estimate.residual_length))


def _same_rows(one: Estimate, two: Estimate) -> Array:
    """Whether the response has the same length in both fits, and the same mean if both tell."""
    (a, b), slack = ops.stop_gradient([_evidence(e).plain for e in (one, two)]), _slack()
    about = [xp.hypot(sizes.explained, sizes.residual) for sizes in (a, b)]
    whole = xp.hypot(about[0], a.mean), xp.hypot(about[1], b.mean)
    same_mean = xp.abs(a.mean - b.mean) <= slack * whole[0]
    same_spread = xp.abs(about[0] - about[1]) <= slack * about[0]
    return (
        _same_weights(one, two)
        & (xp.abs(whole[0] - whole[1]) <= slack * whole[0])
        & xp.where(one.solution.centered & two.solution.centered, same_mean & same_spread, True)
    )


def _compare(one: Estimate, two: Estimate, one_spans: Array, two_spans: Array) -> Comparison:
    a, b = one.solution, two.solution
    larger = a.rank > b.rank
    full = xp.where(larger, one.residual_length, two.residual_length)
    reduced = xp.where(larger, two.residual_length, one.residual_length)
    df, df_resid = xp.abs(a.rank - b.rank), xp.minimum(a.df_resid, b.df_resid)
    nested = (df > 0) & (reduced >= full * (1 - _slack())) & xp.where(larger, one_spans, two_spans)
    if a.absorbed is None and b.absorbed is None:
        constant = xp.where(larger, a.centered >= b.centered, b.centered >= a.centered)
        nested = nested & _same_rows(one, two) & constant
    else:  # absorbing takes the response's mean away
        first, second = map(_spread, ops.stop_gradient((one, two)))
        nested = nested & _same_weights(one, two) & (xp.abs(first - second) <= _slack() * first)
    defined = nested & (df_resid > 0) & (full > 0)
    gain = xp.maximum((reduced / positive(full)) ** 2 - 1, 0)
    F, lr = only(defined, gain * df_resid / positive(df)), only(defined, a.nobs * xp.log1p(gain))
    log_p = f_log_pvalue(F, ops.alike(df), ops.alike(df_resid))
    return Comparison(F, df, df_resid, from_log(log_p), log_p, lr, chi2_pvalue(lr, ops.alike(df)))


def _added_columns(full: Estimate, reduced: Estimate) -> tuple[Array, Array, Array]:
    """F and its denominator df for what one design adds to another, and whether it spans that."""
    outer, inner = _evidence(full).sketch, ops.stop_gradient(_evidence(reduced).sketch)
    if outer is None or inner is None:
        return xp.full_like(full.solution.rss, xp.nan), 1.0 * full.solution.df_resid, xp.array(True)
    W, pivots = inverse_factor(filled(product(outer.mT, outer), full.solution.aliased))
    spanned = product(product(product(inner.mT, outer), W.mT), W)
    left = length(inner.mT - product(spanned, outer.mT))
    inside = xp.all(left <= rank_tolerance() ** 0.4 * length(inner.mT), -1)
    rows = join([spanned, xp.eye(W.shape[-1]) * ~full.solution.aliased[..., None]], 1)
    basis = orthonormalize(rows, 1e-4 * length(rows))[0][:, None, spanned.shape[1] :]
    resolved = xp.all(pivots > 0, -1)
    F, df_den = f_statistic(full, Hypothesis(basis, effects_along(full, basis), resolved[:, None]))
    return F[:, 0], df_den[:, 0], inside | ~resolved


def _compare_structures(
    one: Estimate, two: Estimate, one_spans: Array, two_spans: Array, *, restricted: bool
) -> tuple[Comparison, Array]:
    """Also where REML fits have different fixed effects."""
    (a, b), (first, second) = (one.solution, two.solution), map(_evidence, (one, two))
    columns, parameters = a.rank - b.rank, first.parameters - second.parameters
    sign, df = xp.sign(columns + parameters), xp.abs(columns + parameters)
    left = first.plain.residual, second.plain.residual
    usable = _same_rows(one, two) & (a.rss > 0) & (b.rss > 0)
    same_design = (columns == 0) & (xp.abs(left[0] - left[1]) <= _slack() * left[0])

    kinds = {e.covariance.kind for e in (one, two) if isinstance(e.covariance, Estimated)}
    related = len(kinds) == 1 or "CustomErrors" in kinds
    alike = xp.abs(first.signature - second.signature) <= 1e-6 * xp.abs(first.signature)
    nested = usable & related & (df > 0) & (columns * parameters >= 0) & (alike | (parameters != 0))
    nested = nested & (same_design if restricted else same_design | (columns != 0))
    tests = _added_columns(one, two), _added_columns(two, one)
    F: Array
    F, df_den, spanned = (xp.where(sign > 0, *pair) for pair in zip(*tests, strict=True))

    lr: Array = sign * (
        first.gain - second.gain - 2 * a.nobs * xp.log(positive(left[0]) / positive(left[1]))
    )
    nested = nested & spanned & xp.where(sign > 0, one_spans, two_spans) & (lr > -1e-4)
    if len(kinds) == 1 and first.fingerprint is not None and second.fingerprint is not None:
        both = first.fingerprint, second.fingerprint
        nested = nested & xp.where(sign > 0, contains(*both), contains(*both[::-1]))
    lr, F = only(nested, xp.maximum(lr, 0)), only(nested & (parameters == 0), F)
    lr_pvalue = chi2_pvalue(lr, df)
    log_p = xp.where(parameters == 0, f_log_pvalue(F, df, df_den), xp.log(lr_pvalue))
    found = Comparison(F, df, df_den, from_log(log_p), log_p, lr, lr_pvalue)
    return found, usable & restricted & ~same_design
