"""Moderated tests of named contrasts over many responses, best first."""

from collections.abc import Mapping

import numpy as np

from hatrix._fitting.fit import Fit
from hatrix._frames.estimates import Columns, linear
from hatrix._frames.fitted import Fitted, tidy
from hatrix._frames.grid import Names
from hatrix._frames.hypotheses import read_hypotheses
from hatrix._frames.table import Frame, Repeated
from hatrix._inference.moderate import with_moderated_variance
from hatrix._inference.multiple import Adjustment, adjust_pvalues

_FIRST = ("estimate", "tvalue", "fvalue", "pvalue", "adjusted_pvalue", "mean")


def top_table(
    fitted: Fitted,
    hypotheses: Names | Mapping[str, Names],
    trend: bool,
    adjust: Adjustment,
    level: float,
) -> Frame:
    """The first axis of the batch runs over a family of tests, and a second over the families."""
    if not isinstance(trend, bool | np.bool_):
        raise TypeError("trend must be True or False. For another covariate, use hx.moderate.")
    fitted.require_independent("top_table", "Use contrast or f_test, and hx.adjust_pvalues.")
    named = hypotheses if isinstance(hypotheses, Mapping) else {"": hypotheses}
    if not named:
        raise ValueError('Name a contrast, as in {"treated": "arm[T.drug]"}.')
    read = [read_hypotheses(given, fitted.design.names) for given in named.values()]
    shape, mean = fitted.fit.shape, fitted.sample.mean_response()
    fit = with_moderated_variance(fitted.fit, mean if trend else None, int(len(shape) > 1))[0]
    tables = [_tests(fit, *hypothesis, level) | {"mean": mean} for hypothesis in read]
    for table in tables:
        table["adjusted_pvalue"] = adjust_pvalues(table["pvalue"], adjust, axis=0)
    found = dict.fromkeys(name for table in tables for name in table)
    names = sorted(found, key=lambda name: (*_FIRST, name).index(name))

    # Columns are laid out as (contrasts, [families], tests). What has no test comes last.
    def stacked(name: str) -> np.ndarray:
        return np.stack([np.broadcast_to(table.get(name, np.nan), shape).T for table in tables])

    order = np.argsort(stacked("log_pvalue"), -1, kind="stable")
    values = {name: np.take_along_axis(stacked(name), order, -1) for name in names}
    several = fitted.sample.y.ndim > 1
    groups = {
        name: column if several else Repeated(column.values, order)
        for name, column in fitted.group_labels().items()
    }
    labels = {}
    if isinstance(hypotheses, Mapping):
        position = np.arange(len(named)).reshape(-1, *[1] * len(shape))
        labels["contrast"] = Repeated(list(map(str, named)), position)
    labels["response"] = Repeated(fitted.responses, order * several)
    return tidy(fitted.writer, order.shape, groups, labels, values)


def _tests(fit: Fit, labels: list[str], L: np.ndarray, value: np.ndarray, level: float) -> Columns:
    """`(...)` columns: a t test of one hypothesis, or an F test of several."""
    if len(L) == 1:
        values = linear(fit, L, level, value, "log_pvalue")
        return {name: column[..., 0] for name, column in values.items()}
    each, joint = fit.contrast(L, value), fit.f_test(L, value)
    values = {f"estimate[{label}]": each.estimate[..., j] for j, label in enumerate(labels)}
    fields = ("fvalue", "pvalue", "df_den", "log_pvalue")
    return values | {"df_num": joint.df} | {name: getattr(joint, name) for name in fields}
