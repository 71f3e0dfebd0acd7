"""The options `cov`, `clusters` and `lags`, and the estimate that they ask for."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from hatrix._execution import ABSENT, ArrayLike, Operand, batch_shape, choice, count, namespace
from hatrix._inference.batch import for_two_uses
from hatrix._inference.clusters import clustered, cr2, cr2_sampling
from hatrix._inference.estimate import Estimate
from hatrix._inference.rows import prepare_on_rows
from hatrix._inference.sandwich import heteroskedastic, newey_west
from hatrix._layouts import (
    Factor,
    Problem,
    by_level,
    crossed,
    design_of,
    each_of,
    is_several,
    read_factor,
)

Cov: TypeAlias = Literal["classical", "HC0", "HC1", "HC2", "HC3", "CR2", "cluster", "HAC"]
Clusters: TypeAlias = ArrayLike | tuple[ArrayLike, ArrayLike]


class Robust(NamedTuple):
    kind: Cov
    lags: int | None


def read_covariance(cov: Cov | None, clusters: object, lags: int | None) -> Robust:
    """The kind of covariance, if these options go together."""
    cov = ("classical" if clusters is None else "CR2") if cov is None else cov
    choice("cov", cov, get_args(Cov))
    for kinds, name, value in (
        (("CR2", "cluster"), "clusters", clusters),
        (("HAC",), "lags", lags),
    ):
        if cov in kinds and value is None:
            raise ValueError(f'cov="{cov}" needs {name}.')
        if cov not in kinds and value is not None:
            listed = " or ".join(f'cov="{kind}"' for kind in kinds)
            raise ValueError(f'{name} is only used with {listed}, but got cov="{cov}".')
    return Robust(cov, None if lags is None else count("lags", lags, minimum=0))


def read_clusters(clusters: Any, problem: Problem, robust: Robust) -> list[Factor]:
    """No way of clustering, one, or two and their cells."""
    if clusters is None:
        return []
    several = is_several(clusters)
    if several and isinstance(clusters, list) and problem.batch[-1:] == (len(clusters),):
        if len(clusters) == 2:
            raise ValueError(
                "clusters is a list of two arrays, and there are two models. Pass a tuple to "
                "cluster in two ways, or np.stack(clusters) to give each model its own labels."
            )
        several = False
    if not several or (isinstance(clusters, list) and np.ndim(clusters[0]) > 1):
        return [read_factor(clusters, problem, "clusters")]
    if len(clusters) > 2:
        raise ValueError(
            f"clusters can hold one or two label arrays, but has {len(clusters)}. To give each "
            "model its own labels, pass one array of shape (..., n)."
        )
    ways = [read_factor(a, problem, name) for name, a in each_of(clusters, "clusters").items()]
    if len(ways) == 2 and robust.kind != "cluster":
        raise ValueError('Clusters in two ways need cov="cluster": CR2 is defined for one.')
    return ways if len(ways) == 1 else [*ways, crossed(*ways)]


def estimate_with(
    robust: Robust,
    solved: Operand,
    problem: Problem,
    clusters: Sequence[Factor] = (),
    absorbed: Operand = ABSENT,
    *,
    alike: bool = True,
) -> Estimate:
    """The estimates of a solved problem.

    `absorbed` is what this kind of covariance needs to know about absorbed effects. Unless `alike`,
    the form of the result does not depend on whether the models share their clusters.
    """
    if robust.kind == "classical":
        return Estimate(solved.value)
    solved, kept = for_two_uses(solved)
    if robust.kind == "CR2":
        covariance, status = _small_sample(solved, problem, clusters[0], absorbed, alike)
        return Estimate(kept.value._replace(status=status), covariance)
    if robust.kind == "cluster":
        codes, sizes = [f.codes for f in clusters], tuple(f[1:] for f in clusters)
        found = prepare_on_rows(clustered, solved, problem, absorbed, *codes, sizes=sizes)
    elif robust.kind == "HAC":
        found = prepare_on_rows(newey_west, solved, problem, lags=robust.lags)
    else:
        # Few batches need the second sum, and a program without it compiles and runs faster.
        operands, once = (solved, problem, absorbed), namespace(solved, absorbed) is np
        found = prepare_on_rows(heteroskedastic, *operands, kind=robust.kind, once=once)
        if once and np.any(found.value[1] < 0):
            found = prepare_on_rows(heteroskedastic, *operands, kind=robust.kind)
    covariance, status = found.value
    return Estimate(kept.value._replace(status=status), covariance)


def _small_sample(
    solved: Operand, problem: Problem, clusters: Factor, others: Operand, alike: bool
) -> tuple[Any, Any]:
    """CR2. What its df need is kept once for responses that share a design."""
    codes, sizes = clusters.fixed if alike else None, (clusters[1:],)
    tables = ABSENT if codes is None else Operand(by_level(codes, clusters.size))
    in_order = codes is not None and np.array_equal(tables.value[0].ravel(), np.arange(len(codes)))
    options = {"sizes": sizes, "in_order": in_order}
    layout = clusters.codes, tables, others
    design, rows = design_of(solved), Problem(problem.X, weights=problem.weights)
    shared = not problem.omit and batch_shape([design, *rows.rows, *layout]) != solved.batch
    found = prepare_on_rows(cr2, solved, problem, *layout, sampling=not shared, **options)
    covariance, status = found.value
    if shared:
        sampling = prepare_on_rows(cr2_sampling, design, rows, *layout, **options)
        covariance = dataclasses.replace(covariance, sampling=sampling.value)
    return covariance, status
