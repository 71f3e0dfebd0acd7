"""Tables with a row for each term, as text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hatrix._execution import Array, is_traced
from hatrix._inference.describe import clusters_in_words, text_table


def describe_terms(table: Any, fields: Sequence[str]) -> str:
    """The table of one model. For a batch, how often each term is tested and significant."""
    kind = type(table).__name__
    names = [":".join(map(str, t)) if isinstance(t, tuple) else str(t) for t in table.terms]
    if is_traced(table) or not isinstance(table.df, Array):
        return f"{kind}(terms={table.terms})"
    ambiguous = np.asarray(table.ambiguous)
    if table.df.ndim == 1:
        notes = np.where(np.asarray(table.df) == 0, "aliased", "")
        notes = np.where(ambiguous, "Type III undefined: an interaction absorbs part of it", notes)
        count = getattr(table, "num_clusters", None)
        df_den = table.df_den if "fvalue" in fields and hasattr(table, "df_den") else table.df_resid
        if "df_den" not in fields and (count is not None or np.any(df_den != table.df_resid)):
            fields = [fields[0], "df_den", *fields[1:]]
        columns = (np.asarray(getattr(table, field)) for field in fields)
        rows = list(zip(names, *columns, notes, strict=True))
        foot = f"\n{table.df_resid} residual df{clusters_in_words(count)}"
        return text_table(["", *fields, ""], rows) + foot
    p = np.asarray(table.pvalue).reshape(-1, len(names))
    counts = (~np.isnan(p), p < 0.05, ambiguous.reshape(p.shape))
    rows = list(zip(names, *([f"{n:,}" for n in c.sum(0)] for c in counts), strict=True))
    header = ["", "tested", "p < 0.05", "ambiguous"]
    clusters = clusters_in_words(getattr(table, "num_clusters", None))
    return f"{kind} of {len(p):,} models{clusters}\n" + text_table(header, rows)
