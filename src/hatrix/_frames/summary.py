"""A model as text or HTML: R's table for one, and an overview for a batch."""

import dataclasses
import html
import math

import numpy as np

from hatrix._execution import Array
from hatrix._fitting.fit import Fit
from hatrix._fitting.mixed import MixedFit
from hatrix._frames.components import Component, components, estimates
from hatrix._frames.errors import Errors
from hatrix._frames.estimates import coefficients, loglik
from hatrix._frames.fitted import Fitted
from hatrix._frames.sample import Sample
from hatrix._inference.describe import flag_counts, status_in_words, text_table

_MOST_ROWS = 60


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Lines above and below a table. It shows itself in a terminal and in a notebook."""

    above: list[str]
    header: list[str]
    rows: list[list[str]]
    below: list[str]

    def __repr__(self) -> str:
        return "\n".join([*self.above, "", text_table(self.header, self.rows), "", *self.below])

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: list[str]) -> str:
            # Notebooks typeset whatever lies between two dollar signs of one element.
            escaped = (html.escape(text).replace("$", "<span>$</span>") for text in texts)
            return "".join(f"<{tag}>{text}</{tag}>" for text in escaped)

        body = "".join(f"<tr>{tagged('th', r[:1])}{tagged('td', r[1:])}</tr>" for r in self.rows)
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{tagged("div", self.above)}'
            f"<table><thead><tr>{tagged('th', self.header)}</tr></thead><tbody>{body}</tbody>"
            f"</table>{tagged('div', self.below)}</div>"
        )


def summarize(fitted: Fitted, whole: bool = True) -> Summary:
    """Unless it is `whole`, a long table is cut short."""
    summary = _overview(fitted) if fitted.fit.shape else _one(fitted)
    sample = fitted.sample
    if sample.absorbed:
        summary.above.append(f"Absorbed: {_levels(sample, sample.absorbed)}")
    if sample.errors:
        summary.above.append(_errors(sample, sample.errors))
    elif fitted.fit.cov_type != "classical":
        summary.above.append(f"Covariance: {_covariance(sample, fitted.fit.cov_type)}")
    for role, source in fitted.sources.items():
        summary.above.append(f"{role.capitalize()}: {source or 'given'}")
    if not whole and len(summary.rows) > _MOST_ROWS:
        summary.below.insert(0, f"summary() has {len(summary.rows) - _MOST_ROWS:,} more rows.")
        del summary.rows[_MOST_ROWS:]
    return summary


def _levels(sample: Sample, factors: dict[str, np.ndarray]) -> str:
    counts = {name: _range(sample.count_levels(codes)) for name, codes in factors.items()}
    return ", ".join(
        f"{name} ({count} level{'s' * (count != '1')})" for name, count in counts.items()
    )


def _errors(sample: Sample, errors: Errors) -> str:
    kind = type(errors.parts[0].structure).__name__
    groups = {p.group: getattr(p.structure, "groups", None) for p in errors.parts}
    levels = _levels(sample, {name: codes for name, codes in groups.items() if codes is not None})
    return f"Errors: {kind}{' in ' * bool(levels)}{levels}, by {errors.method.upper()}"


def _components(fitted: Fitted) -> list[tuple[str, Component, np.ndarray]]:
    """Each one's label and estimates. A covariance is shown as its correlation."""
    if not fitted.sample.errors or not isinstance(fitted.fit, MixedFit):
        return []
    listed = [c for c in components(fitted.sample.errors) if c.parameter != "covariance"]
    values = np.moveaxis(estimates(fitted.fit, listed), -1, 0)
    labels = (" ".join(filter(None, (c.group, c.term, c.parameter))) for c in listed)
    return list(zip(labels, listed, values, strict=True))


def _quality(fitted: Fitted) -> list[str]:
    fit = fitted.fit
    if not fitted.sample.errors:
        within = f", within {fit.within_r2:.4g}" if fitted.sample.absorbed else ""
        return [
            f"Residual standard error {fit.sigma2**0.5:.4g} on {fit.df_resid:,} degrees of freedom",
            f"R² {fit.r2:.4g}, adjusted {fit.adj_r2:.4g}{within}",
        ]
    lines = [
        f"{label} {value:.4g}" + (f" (SD {value**0.5:.4g})" if c.parameter == "variance" else "")
        for label, c, value in _components(fitted)
    ]
    if len(lines) > _MOST_ROWS:
        lines[_MOST_ROWS:] = [f"variance_components() has {len(lines) - _MOST_ROWS:,} more."]
    name = "REML log-likelihood" if fit.cov_type == "reml" else "Log-likelihood"
    return [*lines, f"{name} {loglik(fit):.2f}, AIC {fit.aic:.2f}, BIC {fit.bic:.2f}"]


def _kind(sample: Sample) -> str:
    return "linear mixed model" if sample.errors and sample.errors.effects else "linear model"


def _covariance(sample: Sample, kind: str) -> str:
    lags = sample.robust.lags
    if sample.clusters:
        counts = " and ".join(_range(sample.count_levels(codes)) for codes in sample.clusters)
        return f"{kind}, with {counts} clusters"
    return kind if lags is None else f"{kind}, with {lags} lag{'s' * (lags != 1)}"


def _range(values: np.ndarray) -> str:
    ends = (_degrees(values.min()), _degrees(values.max()))
    return " to ".join(dict.fromkeys(ends))


def _degrees(df: float | Array) -> str:
    return "" if math.isnan(df) else f"{df:,.2f}".rstrip("0").removesuffix(".")


def _has_own_df(fit: Fit) -> bool:
    """Whether any t test has other df than the residuals do."""
    return bool(np.any(abs(fit.df - np.asarray(fit.df_resid)[..., None]) > 0))


def _number(value: float | Array) -> str:
    return "" if math.isnan(value) else f"{value + 0:.4g}"


def _pvalue(p: float | Array) -> str:
    return "<1e-300" if p < 1e-300 else _number(p)


def _one(fitted: Fitted) -> Summary:
    fit, values = fitted.fit, coefficients(fitted, 0.95)
    p = values["pvalue"]
    marks = np.select(
        [fit.aliased, ~fit.estimable, p < 0.001, p < 0.01, p < 0.05],
        ["aliased", "not estimable", "***", "**", "*"],
        "",
    )
    columns = {name: map(_number, values[name]) for name in ("estimate", "stderr")}
    if _has_own_df(fit):
        columns["df"] = map(_degrees, values["df"])
    columns |= {"t": map(_number, values["tvalue"]), "p": map(_pvalue, p)}
    rows = zip(fitted.design.names, *columns.values(), map(str, marks), strict=True)
    below = ["*** p < 0.001, ** p < 0.01, * p < 0.05", *_quality(fitted)]
    if not math.isnan(fit.fvalue):
        degrees = f"{fit.df_model} and {_degrees(fit.df_den)} degrees of freedom"
        below.append(f"F {fit.fvalue:.4g} on {degrees}, p {_pvalue(fit.f_pvalue)}")
    if fit.status:
        below.append(f"Flagged: {status_in_words(int(fit.status))}")
    if fit.aliased.any():
        below.append(
            "An aliased column depends on earlier ones. A coefficient that is not estimable "
            "would change if another column were dropped in its place."
        )
    above = [
        f"{_kind(fitted.sample).capitalize()}: {fitted.formula}",
        f"{fit.nobs:,} rows used, {fitted.sample.dropped():,} dropped as incomplete",
    ]
    return Summary(above, ["", *columns, ""], list(map(list, rows)), below)


def _spread(values: Array) -> list[str]:
    known = np.asarray(values)[np.isfinite(np.asarray(values))]
    return list(map(_number, np.percentile(known, [5, 50, 95]))) if known.size else [""] * 3


def _overview(fitted: Fitted) -> Summary:
    fit, sample, values = fitted.fit, fitted.sample, coefficients(fitted, 0.95)
    parts = [f"{len(sample.y):,} responses"] if sample.y.ndim > 1 else []
    if sample.groups:
        parts.append(f"{sample.groups.size:,} groups by {', '.join(sample.groups.labels)}")
    dropped = np.broadcast_to(sample.dropped(), fit.shape)
    above = [
        f"{math.prod(fit.shape):,} {_kind(sample)}s: {fitted.formula}",
        " × ".join(parts),
        f"Rows per model: {fit.nobs.min():,} to {fit.nobs.max():,}. {dropped.sum():,} dropped as "
        f"incomplete, from {np.count_nonzero(dropped):,} of the models",
    ]
    if sample.groups and sample.groups.codes.min() < 0:
        above.append(f"Rows dropped for lack of a group: {np.sum(sample.groups.codes < 0):,}")
    df = values["df"][~np.isnan(values["df"])]
    if _has_own_df(fit) and df.size:
        above.append(f"Degrees of freedom of the t tests: {_range(df)}")
    rows = []
    for j, name in enumerate(fitted.design.names):
        known = fit.estimable[..., j]
        counts = np.sum(values["pvalue"][..., j][known] < 0.05), np.sum(~known)
        rows.append(
            [name, *_spread(values["estimate"][..., j][known]), *(f"{c:,}" for c in counts)]
        )
    measures: list[tuple[str, Array]] = [
        (label, values) for label, _, values in _components(fitted)
    ]
    for label, column in measures or [("σ", fit.sigma2**0.5), ("R²", fit.r2)]:
        rows.append([label, *_spread(column), "", ""])
    flagged = np.flatnonzero(fit.status)
    below = [f"Flagged: {len(flagged):,}" if len(flagged) else "No model is flagged."]
    if len(flagged):
        reasons = ", ".join(f"{n:,} {words}" for words, n in flag_counts(fit.status).items())
        first = "; ".join(map(fitted.describe, flagged[:5].tolist()))
        below = [f"{below[0]} ({reasons})", f"Among them: {first}. statistics() lists every model."]
    return Summary(above, ["", "5%", "median", "95%", "p < 0.05", "not estimable"], rows, below)
