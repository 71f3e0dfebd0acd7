"""Puts labelled values in the order of labelled rows. Position is for what has no labels."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from hatrix._frames.extras import pd

Order = np.ndarray | slice


def is_numbering(labels: Any) -> bool:
    """Whether these are the labels that pandas or polars gives to what has none."""
    if labels.dtype.kind in "iu":
        return np.array_equal(labels, np.arange(len(labels)))
    return all(isinstance(a, str) and a == f"column_{i}" for i, a in enumerate(labels))


def is_key(name: Any) -> bool:
    """Whether a column's name says that its numbers identify rows."""
    words = "id|sample|subject|index|key|gene|geneid|entrez|probe"
    return bool(re.search(rf"(?i:(^|_| )({words})($|_id$| id$))|I[Dd]$", str(name)))


def find_order(labels: Any, own: Any) -> np.ndarray | None:
    """Where each of `own` is among `labels`, if both indexes hold the same ones."""
    if labels.equals(own):
        return np.arange(len(own))
    if len(labels) != len(own) or not labels.is_unique or not own.is_unique:
        return None
    order = labels.to_flat_index().get_indexer(own.to_flat_index())
    return order if np.all(order >= 0) else None


def require_order(labels: Any, own: Any, what: str, where: str, remedy: str) -> np.ndarray:
    order = find_order(labels, own)
    if order is not None:
        return order
    labels, own = labels.to_flat_index(), own.to_flat_index()
    faults = {
        f"Only in {what}": labels[~labels.isin(own)],
        f"Only in {where}": own[~own.isin(labels)],
        "Repeated": labels[labels.duplicated()].append(own[own.duplicated()]).unique(),
    }
    listed = "".join(f"{words}: {_some(found)}. " for words, found in faults.items() if len(found))
    raise ValueError(f"The labels of {what} do not match {where}. {listed}{remedy}")


def _some(labels: Any) -> str:
    more = f" and {len(labels) - 8:,} more" if len(labels) > 8 else ""
    return ", ".join(map(repr, labels[:8].tolist())) + more


def match_rows(labels: Any, index: Any, columns: Mapping[str, Any], what: str) -> Order:
    """Where each row of a frame is among `labels`, by its `index` or by one of its `columns`."""
    remedy = "Correct the names or, to go by position, pass a NumPy array."
    numbered = index is not None and index.dtype.kind in "iu" and labels.dtype.kind in "iu"
    if is_numbering(labels):
        where = "the index of data"
        return require_order(labels, index, what, where, remedy) if numbered else slice(None)
    named = index is not None and not is_numbering(index)
    if named and (order := find_order(labels, index)) is not None:
        return order

    # A file's header is text, even where the column that lists the same names was read as numbers.
    text = labels.to_flat_index().map(str)
    places = {"the index of data": index} if named else {}
    places |= {f"the column {name!r} of data": pd.Index(a) for name, a in columns.items()}
    spelt = {where: own.to_flat_index().map(str) for where, own in places.items()}
    orders = {w: o for w, own in spelt.items() if (o := find_order(text, own)) is not None}
    if numbered and (order := find_order(labels, index)) is not None:
        orders["the index of data"] = order
    if len({order.tobytes() for order in orders.values()}) > 1:
        raise ValueError(
            f"The labels of {what} match {' and '.join(orders)}, in different orders. Make the "
            "right one the index of data, or leave the other out."
        )
    if orders:
        return next(iter(orders.values()))

    # Nothing matches. That is a fault if the frame names its rows, or has most of these names.
    shared = {where: text.isin(own).mean() for where, own in spelt.items()}
    for where in sorted(places, key=lambda where: -shared[where]):
        own = places[where]
        if own is index or shared[where] > 0.5 or (own.dtype.kind == "O" and own.is_unique):
            return require_order(text, spelt[where], what, where, remedy)
    if numbered:
        return require_order(labels, index, what, "the index of data", remedy)
    return slice(None)
