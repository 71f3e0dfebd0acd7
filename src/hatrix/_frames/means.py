"""Tables of marginal means or slopes, and of contrasts among them, adjusted for their number."""

import itertools
import math
from typing import Any, get_args

import numpy as np

from hatrix._distributions import t_critical, tukey_critical, tukey_pvalue
from hatrix._distributions.dunnett import LargestT
from hatrix._execution import choice, require_memory
from hatrix._fitting.fit import Fit
from hatrix._frames.comparisons import ADJUSTED_BY, Adjustment, Comparisons, Method, comparisons
from hatrix._frames.estimates import Columns, elementwise, linear, require_level
from hatrix._frames.fitted import Fitted, free_name
from hatrix._frames.grid import Cells, require_unabsorbed
from hatrix._frames.table import Frame
from hatrix._inference.multiple import adjust_pvalues

_MOST_JOINT = 1000
"""The correlations of k contrasts, and the law of the largest, take time in k²."""


def means(fitted: Fitted, cells: Cells, level: float, tests: bool = False) -> Columns:
    if not tests:
        fitted.require_every_effect("A marginal mean")
    values = linear(fitted.fit, cells.L, level, -cells.offset)
    for name in ("estimate", "lower", "upper"):
        values[name] = values[name] + cells.offset
    names = ("estimate", "stderr", "df", *("tvalue", "pvalue") * tests, "lower", "upper")
    return {name: values[name] for name in (*names, "estimable")}


def contrasts(
    fitted: Fitted, cells: Cells, method: Method, ref: Any, adjust: Adjustment | None, level: float
) -> Frame:
    """The contrasts within each level of `by`, which is a family of tests in each model."""
    require_level(level)
    if not cells.compared:
        raise ValueError("Name at least one factor to compare.")
    fit, names = fitted.fit, cells.names
    if method in ("pairwise", "revpairwise"):
        count = sum(math.comb(len(family), 2) for family in cells.families)
        size = 256 * count * math.prod(fit.shape)
        require_memory(size, f"{count:,} pairs for each model", "Compare fewer levels.")
    # A run of families with the same levels is one batch, `(families, means)`.
    runs = itertools.groupby(cells.families, lambda family: [names[i] for i in family])
    parts = [(comparisons(method, levels, ref), np.array(list(run))) for levels, run in runs]
    parts = [(rows, families) for rows, families in parts if rows.labels]
    if not parts:
        raise ValueError(f"There is nothing to compare among the means of {cells.compared}.")
    if fitted.sample.absorbed and not cells.slopes:
        for name in cells.compared:
            require_unabsorbed(fitted, name, f"A comparison of the levels of {name}")
        if any(np.any(abs(p.weights.sum(1)) > 1e-12 * abs(p.weights).sum(1)) for p, _ in parts):
            fitted.require_every_effect("A contrast whose weights do not sum to 0")
    if adjust is None:
        adjust = ADJUSTED_BY[method] if isinstance(method, str) else "none"
    choice("adjust", adjust, get_args(Adjustment))

    tables = []
    for rows, families in parts:
        values = _estimates(fit, cells, rows, families)
        if adjust == "tukey":
            pvalue, critical = _tukey(values, rows, cells.present[..., families], 1 - level)
        elif adjust in ("dunnett", "mvt"):
            pairs = _correlations(fit, cells, rows, families, values["stderr"])
            pvalue, critical = _joint(values, pairs, 1 - level)
        else:
            pvalue, critical = _by_count(values, adjust, 1 - level)
        estimate, margin = values["estimate"], critical * values["stderr"]
        table = {name: values[name] for name in ("estimate", "stderr", "df", "tvalue")}
        table |= {"pvalue": pvalue, "lower": estimate - margin, "upper": estimate + margin}
        table |= {"unadjusted_pvalue": values["pvalue"], "estimable": values["estimable"]}
        tables.append({name: a.reshape(*fit.shape, -1) for name, a in table.items()})
    first = np.concatenate([families[:, 0].repeat(len(rows.labels)) for rows, families in parts])
    labels = {free_name(n, {"contrast"}): [cells.labels[n][i] for i in first] for n in cells.within}
    labels["contrast"] = [
        label for rows, families in parts for label in rows.labels * len(families)
    ]
    return fitted.frame(labels, _joined(tables))


def _joined(tables: list[Columns]) -> Columns:
    return {name: np.concatenate([table[name] for table in tables], -1) for name in tables[0]}


def _estimates(fit: Fit, cells: Cells, rows: Comparisons, families: np.ndarray) -> Columns:
    """`(..., families, rows)`, a few at a time: all pairs of 600 means have 10⁸ coefficients."""
    rows = rows.within(families)
    step = max((1 << 19) // cells.L[..., 0, :].size, 16)
    tables = []
    for chunk in (slice(start, start + step) for start in range(0, len(rows.cells), step)):
        offset = rows.of(cells.offset[..., None], chunk)[..., 0]
        values = linear(fit, rows.of(cells.L, chunk), None, -offset)
        tables.append(values | {"estimate": values["estimate"] + offset})
    return {name: a.reshape(*fit.shape, len(families), -1) for name, a in _joined(tables).items()}


def _tukey(
    values: Columns, rows: Comparisons, present: np.ndarray, alpha: float
) -> tuple[np.ndarray, np.ndarray]:
    """p-values `(..., m)` and critical values of |t|. Each family size is one call."""
    differ = np.count_nonzero(rows.weights, 1) == 2
    if not np.all(differ & (rows.weights.sum(1) == 0)):
        raise ValueError('adjust="tukey" is for differences of two means. For others, use "mvt".')
    t, df = values["tvalue"], values["df"]
    family = np.broadcast_to(present.sum(-1, keepdims=True), t.shape)
    pvalue, critical = np.full((2, *t.shape), np.nan)
    for k in np.unique(family[family > 1]):
        chosen = family == k
        pvalue[chosen] = elementwise(tukey_pvalue, np.sqrt(2) * abs(t[chosen]), k, df[chosen])
        distinct, index = np.unique(df[chosen], return_inverse=True)
        critical[chosen] = elementwise(tukey_critical, alpha, k, distinct)[index] / np.sqrt(2)
    return pvalue, critical


def _by_count(values: Columns, adjust: str, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """Adjustments that need only the number of tests. Stepwise ones take Bonferroni's intervals."""
    p = values["pvalue"]
    count = np.broadcast_to(np.maximum(np.sum(~np.isnan(p), -1, keepdims=True), 1), p.shape)
    if adjust == "none":
        each = np.full(p.shape, alpha)
    elif adjust == "sidak":
        with np.errstate(divide="ignore"):
            p, each = -np.expm1(count * np.log1p(-p)), -np.expm1(np.log1p(-alpha) / count)
    else:
        method: Any = "bh" if adjust == "fdr" else adjust
        p, each = adjust_pvalues(p, method, axis=-1), alpha / count
    return p, elementwise(t_critical, each, values["df"])


def _correlations(
    fit: Fit, cells: Cells, rows: Comparisons, families: np.ndarray, stderr: np.ndarray
) -> np.ndarray:
    """`(..., pairs)`, from var(a − b) = var a + var b − 2 cov(a, b), which suits every fit."""
    k = len(rows.labels)
    if k > _MOST_JOINT:
        raise ValueError(
            f'{k:,} contrasts are too many to adjust jointly. Pass adjust="sidak" or "holm".'
        )
    a, b = (stderr[..., index] for index in np.triu_indices(k, 1))
    if k == 1:
        return a
    between = _estimates(fit, cells, rows.differences(), families)["stderr"]
    with np.errstate(all="ignore"):
        return np.clip(np.nan_to_num((a / b + b / a - between / a * between / b) / 2), -1, 1)


def _joint(values: Columns, pairs: np.ndarray, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """By the law of the largest |t|, which is found once for models with equal correlations."""
    shape = values["tvalue"].shape
    k = shape[-1]
    t, df = (values[name].reshape(-1, k) for name in ("tvalue", "df"))
    patterns = np.c_[~np.isnan(t), pairs.reshape(len(t), pairs.shape[-1]).round(10) + 0]
    alike: dict[bytes, list[int]] = {}
    for model, pattern in enumerate(patterns):
        alike.setdefault(pattern.tobytes(), []).append(model)
    pvalue, critical = np.full((2, *t.shape), np.nan)
    for models in alike.values():
        tested, upper = np.flatnonzero(patterns[models[0], :k]), np.zeros((k, k))
        if tested.size:
            upper[np.triu_indices(k, 1)] = patterns[models[0], k:]
            law = LargestT((np.eye(k) + upper + upper.T)[np.ix_(tested, tested)])
            chosen = np.repeat(models, len(tested)), np.tile(tested, len(models))
            pvalue[chosen] = law.pvalue(t[chosen], df[chosen])
            critical[chosen] = law.critical(alpha, df[chosen])
    return pvalue.reshape(shape), critical.reshape(shape)
