"""A fit with its design and labels, and the tidy frames that every result is written as."""

import dataclasses
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from hatrix._execution import require_memory
from hatrix._fitting.fit import Fit
from hatrix._frames.design import Design
from hatrix._frames.extras import nw
from hatrix._frames.sample import Sample
from hatrix._frames.table import Frame, Repeated, Writer


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    formula: str
    design: Design
    sample: Sample
    responses: Sequence[Any]
    writer: Writer
    sources: dict[str, str | None]
    """For weights and an offset that were given: their column, or None if they were values."""
    X: np.ndarray
    fit: Fit

    def require_every_effect(self, what: str) -> None:
        if self.sample.absorbed:
            raise ValueError(
                f"{what} needs the absorbed effects, which a model does not keep. Fit them as "
                f"factors before the bar of {self.formula!r}."
            )

    def require_independent(self, what: str, remedy: str) -> None:
        if self.sample.errors:
            raise ValueError(
                f"{what} holds for least squares, and this model has random effects or an error "
                f"structure. {remedy}"
            )

    def frame(self, labels: Mapping[str, Sequence[Any]], values: Mapping[str, Any]) -> Frame:
        """A row for each model and each of m `labels`. `values` broadcast to `(..., m)`."""
        shape = (*self.fit.shape, len(next(iter(labels.values()), [None])))
        inner = {name: Repeated(column, np.arange(shape[-1])) for name, column in labels.items()}
        return tidy(self.writer, shape, self.group_labels(), self.response_labels(), inner, values)

    def group_labels(self) -> dict[str, Repeated]:
        groups = self.sample.groups
        if not groups:
            return {}
        index = np.arange(groups.size)[:, None]
        return {name: Repeated(column, index) for name, column in groups.labels.items()}

    def response_labels(self, ndim: int | None = None) -> dict[str, Repeated]:
        """For results with `ndim` axes, of which the responses are the first."""
        if self.sample.y.ndim == 1:
            return {}
        after = len(self.fit.shape) if ndim is None else ndim - 1
        index = np.arange(len(self.responses)).reshape(-1, *[1] * after)
        return {"response": Repeated(self.responses, index)}

    def describe(self, model: int) -> str:
        """The labels of the model at a flat position."""
        response, group = divmod(model, self.sample.groups.size if self.sample.groups else 1)
        parts = [key.iloc[group] for key in self.sample.groups.keys] if self.sample.groups else []
        if self.sample.y.ndim > 1 or not parts:
            parts.append(self.responses[response])
        return ", ".join(map(str, parts))


def tidy(writer: Writer, shape: tuple[int, ...], *parts: Mapping, aligned: bool = False) -> Frame:
    """Flatten columns that broadcast to `shape`.

    If `aligned`, its last axis is the input rows, and a column may be one of the input's. Arrays
    may then be handed to the frame without a copy.
    """
    columns: dict[str, Any] = {}
    size, width = math.prod(shape), sum(map(len, parts))
    require_memory(16 * size * width, f"A frame of {size:,} rows", "Work on fewer models.")

    rows = slice(None) if len(shape) == 1 or not aligned else np.arange(size) % shape[-1]

    def flat(column: Any) -> Any:
        if isinstance(column, Repeated):
            return Repeated(column.values, flat(column.positions))
        if isinstance(column, nw.Series):
            return Repeated(column, rows)
        whole = np.broadcast_to(column, shape)
        return np.ravel(column) if aligned and np.shape(column) == shape else whole.flatten()

    for part in reversed(parts):  # so that a caller's name gives way to one of ours
        columns = {free_name(name, columns): flat(a) for name, a in part.items()} | columns
    return writer.write(columns, rows if aligned else None)


def free_name(name: str, taken: Container[str]) -> str:
    return free_name(name + "_", taken) if name in taken else name
