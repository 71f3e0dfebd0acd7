"""The options `cov`, `clusters` and `lags`, and the estimate that they ask for."""

from typing import Literal, NamedTuple, TypeAlias, get_args

import jax
import numpy as np

from hatrix._execution import (
    ABSENT,
    ArrayLike,
    Operand,
    broadcast_batches,
    choice,
    count,
    data,
    is_traced,
    namespace,
)
from hatrix._inference.estimate import Estimate
from hatrix._inference.rows import prepare_on_rows
from hatrix._inference.sandwich import clustered, heteroskedastic, newey_west
from hatrix._layouts import Problem, encode, per_row

Cov: TypeAlias = Literal["classical", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"]


class Robust(NamedTuple):
    kind: Cov
    lags: int | None


def read_covariance(cov: Cov | None, clusters: object, lags: int | None) -> Robust:
    """The kind of covariance, if these options go together."""
    cov = "classical" if cov is None else cov
    choice("cov", cov, get_args(Cov))
    for kind, name, value in (("cluster", "clusters", clusters), ("HAC", "lags", lags)):
        if cov == kind and value is None:
            raise ValueError(f'cov="{kind}" needs {name}.')
        if cov != kind and value is not None:
            raise ValueError(f'{name} is only used with cov="{kind}", but got cov="{cov}".')
    return Robust(cov, None if lags is None else count("lags", lags, minimum=0))


def read_clusters(clusters: ArrayLike | None, problem: Problem) -> Operand:
    if clusters is None:
        return ABSENT
    if is_traced(clusters):
        codes = jax.lax.stop_gradient(jax.numpy.asarray(clusters))
    else:
        codes = namespace(clusters).asarray(encode(clusters, "clusters")[1].astype(np.int32))
    if codes.ndim == 0:
        raise ValueError(f"clusters must hold a label for each row, but got {clusters!r}.")
    labels = data(per_row(codes, problem.shape[0], "clusters"), 1)
    batch = problem.batch
    if broadcast_batches(models=batch, clusters=labels.batch) != batch:
        raise ValueError(f"clusters has batch axes {labels.batch}, but the models have {batch}.")
    return labels


def estimate_with(robust: Robust, solved: Operand, problem: Problem, clusters: Operand) -> Estimate:
    """The estimates of a solved problem."""
    if robust.kind == "classical":
        return Estimate(solved.value)
    if robust.kind == "cluster":
        found = prepare_on_rows(clustered, solved, problem, clusters)
    elif robust.kind == "HAC":
        found = prepare_on_rows(newey_west, solved, problem, lags=robust.lags)
    else:
        found = prepare_on_rows(heteroskedastic, solved, problem, kind=robust.kind)
    covariance, status = found.value
    return Estimate(solved.value._replace(status=status), covariance)
