"""A fit as text: a table for one model, and an overview for a batch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hatrix._kernel import Status


def status_in_words(status: int) -> str:
    """Such as "rank deficient, perfect fit", or "ok"."""
    names = (str(flag.name).lower().replace("_", " ") for flag in Status(int(status)))
    return ", ".join(names).replace("non finite", "non-finite input") or "ok"


def flag_counts(status: Any) -> dict[str, int]:
    """How many models have each flag that any has."""
    counts = {status_in_words(f): np.count_nonzero(np.asarray(status) & int(f)) for f in Status}
    return {words: int(number) for words, number in counts.items() if number}


def clusters_in_words(count: Any) -> str:
    """Such as ", 10 clusters" or ", 6 to 10 clusters", and nothing for None."""
    if count is None or not np.size(count):
        return ""
    ends = dict.fromkeys(f"{int(end(count)):,}" for end in (np.min, np.max))
    return f", {' to '.join(ends)} cluster{'' if list(ends) == ['1'] else 's'}"


def text_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Aligned columns: the first to the left, the others to the right."""
    cells = [list(header)] + [
        [c if isinstance(c, str) else f"{c:.4g}" for c in row] for row in rows
    ]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in cells)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def describe(fit: Any) -> str:
    names = [f"x{j}" for j in range(fit.num_columns)]
    kind = f"{fit.cov_type} covariance{clusters_in_words(fit.num_clusters)}"
    if not fit.shape:
        marks = np.where(fit.aliased, "aliased", np.where(fit.estimable, "", "not estimable"))
        columns = {"coef": fit.coef, "stderr": fit.stderr, "t": fit.tvalue, "p": fit.pvalue}
        if fit.num_clusters is not None or np.any(fit.df[~np.isnan(fit.df)] != fit.df_resid):
            columns["df"] = fit.df
        rows = list(zip(names, *map(np.asarray, columns.values()), marks, strict=True))
        absorbed, within = fit._estimate.solution.absorbed, ""
        if absorbed is not None:
            within = f", {fit.within_r2:.4g} within {int(absorbed.rank):,} absorbed effects"
        return (
            f"Fit of one model ({kind}): {status_in_words(fit.status)}\n"
            + text_table(["", *columns, ""], rows)
            + f"\n{fit.nobs} rows, rank {fit.rank}, σ {fit.sigma2**0.5:.4g} on {fit.df_resid} df, "
            f"R² {fit.r2:.4g}{within}"
        )
    flags = ", ".join(f"{number:,} {words}" for words, number in flag_counts(fit.status).items())
    head = (
        f"Fit of {math.prod(fit.shape):,} models, batch shape {fit.shape} "
        f"({kind}): {flags or 'none flagged'}"
    )
    coef = np.where(fit.aliased, np.nan, fit.coef).reshape(-1, fit.num_columns)
    known = [column[~np.isnan(column)] for column in coef.T]
    spread = [np.percentile(c, [5, 50, 95]) if c.size else [np.nan] * 3 for c in known]
    rows = [(name, *quantiles) for name, quantiles in zip(names, spread, strict=True)]
    return head + "\n" + text_table(["coef", "5%", "median", "95%"], rows)
