"""Least squares for data that is larger than memory."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._execution import Operand, is_traced, namespace, prepare, progress_bar
from hatrix._fitting.fit import Fit, Ginv, is_min_norm
from hatrix._fitting.ols import ols
from hatrix._inference.batch import operand_of, with_twins
from hatrix._inference.estimate import Estimate
from hatrix._kernel import Digest, solve_digest
from hatrix._layouts import DigestTree, NanPolicy, Problem, RowBuffer, read_problem

_FORM = "Each chunk must be (X, y), (X, y, weights) or (X, y, weights, offset)"


@dataclasses.dataclass(frozen=True, eq=False)
class PartialFit:
    """Rows that have been read, in O(p²) memory. It pickles, and merges in any order."""

    _digest: Digest = dataclasses.field(repr=False)
    _dtype: np.dtype

    def merge(self, other: "PartialFit") -> "PartialFit":
        """The rows of both."""
        return partial_fit([self, other])

    def fit(self, *, ginv: Ginv = "drop") -> Fit:
        """The fit of the rows so far."""
        is_min_norm(ginv)
        digest = Operand(self._digest, self._digest.nobs.ndim, self._dtype)
        return with_twins(Fit(Estimate(prepare(solve_digest, digest).value), self._dtype, ginv))


def ols_stream(
    chunks: Iterable[Any],
    *,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    ginv: Ginv = "drop",
) -> Fit:
    """The `Fit` of all rows of an iterable, read once and in constant memory.

    Each chunk is `(X, y)`, `(X, y, weights)` or `(X, y, weights, offset)` as for `ols`, with any
    number of rows, or a `PartialFit`. Under a JAX transformation, the chunks are joined and fitted
    by `ols`.
    """
    is_min_norm(ginv)
    first, chunks = _peek(_with_same_columns(chunks))
    arrays = [] if isinstance(first, PartialFit) else list(first)
    if is_traced(arrays):
        return _joined([_read(chunk, i, nan_policy, axis) for i, chunk in enumerate(chunks)], ginv)
    fit = partial_fit(chunks, nan_policy=nan_policy, axis=axis).fit(ginv=ginv)
    if namespace(arrays) is np:
        return fit
    return dataclasses.replace(fit, _estimate=operand_of(fit).on_device().value)


def partial_fit(
    chunks: Iterable[Any], *, nan_policy: NanPolicy = "propagate", axis: int = -1
) -> PartialFit:
    """Read part of a stream, to merge with other parts later. The arguments are `ols_stream`'s."""
    first, chunks = _peek(_with_same_columns(chunks))
    form = _form(first if isinstance(first, PartialFit) else _read(first, 0, nan_policy, axis))
    batch, p, dtype = form
    tree = DigestTree(batch)
    buffer = RowBuffer(tree, p, nan_policy == "omit")
    with progress_bar(None, "rows") as advance:
        for i, chunk in enumerate(chunks):
            part = chunk if isinstance(chunk, PartialFit) else _read(chunk, i, nan_policy, axis)
            for name, got, wanted in zip(
                ("batch shape", "width", "dtype"), _form(part), form, strict=True
            ):
                if got != wanted:
                    raise ValueError(f"Chunk {i} has {name} {got}, but the first has {wanted}.")
            if isinstance(part, PartialFit):
                tree.add(jax.tree.map(lambda a: np.expand_dims(a, len(batch)), part._digest))
            else:
                buffer.add(*(a.map(np.asarray).value for a in part.rows))
                advance(part.shape[0])
    if buffer.filled or not tree.levels:
        buffer.flush()
    return PartialFit(tree.result(), dtype)


def _joined(problems: list[Problem], ginv: Ginv) -> Fit:
    def column(name: str, default: Any) -> Any:
        parts = [getattr(problem, name).value for problem in problems]
        if all(part is None for part in parts):
            return None
        batch = np.broadcast_shapes(*(getattr(problem, name).batch for problem in problems))
        return jnp.concatenate(
            [
                jnp.broadcast_to(default if part is None else part, (*batch, problem.shape[0]))
                for part, problem in zip(parts, problems, strict=True)
            ],
            -1,
        )

    X = jnp.concatenate([problem.X.value for problem in problems], -2)
    options = {"weights": column("weights", True), "offset": column("offset", 0)}
    policy: NanPolicy = "omit" if problems[0].omit else "propagate"
    return ols(X, column("y", 0), nan_policy=policy, ginv=ginv, **options)


def _peek(chunks: Iterable[Any]) -> tuple[Any, Iterator[Any]]:
    rest = iter(chunks)
    first = next(rest, None)
    if first is None:
        raise ValueError("chunks is empty. A generator can be read only once.")
    if not isinstance(first, PartialFit | tuple | list):
        raise TypeError(
            f"{_FORM}, but chunk 0 is a {type(first).__name__}. For one, pass [(X, y)]."
        )
    return first, itertools.chain([first], rest)


def _with_same_columns(chunks: Iterable[Any]) -> Iterator[Any]:
    """The chunks, whose designs must have the same names if they are frames."""
    first = None
    for i, chunk in enumerate(chunks):
        if isinstance(chunk, tuple | list) and chunk and hasattr(chunk[0], "columns"):
            names = list(getattr(chunk[0], "column_names", chunk[0].columns))
            first = first or names
            if names != first:
                raise ValueError(
                    f"Chunk {i} has the columns {names}, but an earlier one has {first}. Select "
                    "them in one order, or pass arrays to match them by position."
                )
        yield chunk


def _read(chunk: Any, i: int, nan_policy: NanPolicy, axis: int) -> Problem:
    if not isinstance(chunk, tuple | list) or len(chunk) not in (2, 3, 4):
        raise TypeError(f"{_FORM}, but chunk {i} is not.")
    try:
        return read_problem(*chunk, nan_policy=nan_policy, axis=axis)  # type: ignore[misc]
    except (TypeError, ValueError) as error:
        raise type(error)(f"Chunk {i}: {error}") from error


def _form(part: PartialFit | Problem) -> tuple[tuple[int, ...], int, np.dtype]:
    """What all the chunks of a stream have in common."""
    if isinstance(part, Problem):
        return part.batch, part.shape[1], part.X.dtype
    *batch, q = part._digest.origin.shape
    return tuple(batch), q - 1, part._dtype
