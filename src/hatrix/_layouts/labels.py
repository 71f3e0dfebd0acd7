"""Group and cluster labels of any type, as integer codes."""

from typing import Any

import numpy as np

from hatrix._execution import ArrayLike
from hatrix._layouts.spelling import require_distinct


def encode(labels: ArrayLike, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels in sorted order, and each label's position among them."""
    if isinstance(labels, list | tuple) and any(isinstance(label, str) for label in labels):
        labels = np.array(labels, object)  # or NumPy would turn a NaN into the text "nan"
    if isinstance(labels, np.ma.MaskedArray) and np.ma.is_masked(labels):
        raise _missing(name, np.ma.getmaskarray(labels))
    array = np.asarray(labels)
    if array.dtype.kind in "fmM" and np.isnan(array).any():
        raise _missing(name, np.isnan(array))
    if array.dtype.kind in "iu" and array.size:
        low, high = int(array.min()), int(array.max())
        if high - low < 4 * array.size and high < 1 << 62:  # counting beats sorting
            shifted = (
                array.astype(np.intp, copy=False) - low
                if low
                else array.astype(np.intp, copy=False)
            )
            present = np.bincount(shifted.ravel()) > 0
            codes = shifted if present.all() else (np.cumsum(present) - 1)[shifted]
            return (np.flatnonzero(present) + low).astype(array.dtype), codes
    if array.dtype.kind in "OUST":
        return _encode_objects(array, name)
    distinct, codes = np.unique(array, return_inverse=True)
    return distinct, codes.reshape(array.shape)


def _encode_objects(array: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Hash the labels and sort only the distinct ones."""
    items = array.ravel().tolist()
    seen = set(items)
    if any(map(_is_missing, seen)):
        raise _missing(name, np.array([_is_missing(item) for item in items]))
    try:
        distinct = sorted(seen)
    except TypeError as error:
        raise TypeError(f"{name} must be labels of one type, so that they sort: {error}.") from None
    if distinct and isinstance(distinct[0], str):
        require_distinct(name, distinct, "To take the labels as they stand, pass integer codes.")
    position = {label: code for code, label in enumerate(distinct)}
    codes = np.fromiter(map(position.__getitem__, items), np.intp, len(items))
    return np.fromiter(distinct, object, len(distinct)), codes.reshape(array.shape)


def _is_missing(label: Any) -> bool:
    return label is None or type(label).__name__ == "NAType" or label != label


def _missing(name: str, where: np.ndarray) -> ValueError:
    return ValueError(
        f"{name} has a missing label, first at position {np.flatnonzero(where)[0]}. "
        "Drop those rows, or give them a label."
    )


def missing_labels(labels: ArrayLike) -> np.ndarray:
    """Where `encode` would find no label."""
    masked = np.ma.getmaskarray(labels) if isinstance(labels, np.ma.MaskedArray) else False
    array = np.asarray(labels, object if isinstance(labels, list | tuple) else None)
    if array.dtype.kind == "O":
        return np.vectorize(_is_missing, [bool])(array) | masked
    return np.asarray(array != array) | masked
