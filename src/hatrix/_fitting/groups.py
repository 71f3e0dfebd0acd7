"""A model for each group of a long table."""

import numpy as np

from hatrix._execution import ArrayLike, Operand, namespace, same_rows
from hatrix._fitting.fit import Fit, Ginv, is_min_norm
from hatrix._inference.batch import with_twins
from hatrix._inference.estimate import Estimate
from hatrix._inference.robust import Clusters, Cov, estimate_with, read_clusters, read_covariance
from hatrix._layouts import (
    NanPolicy,
    Problem,
    by_size,
    each_of,
    read_groups,
    read_problem,
    solve_groups,
)


def ols_groups(
    X: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike,
    num_groups: int | None = None,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    ginv: Ginv = "drop",
    cov: Cov | None = None,
    clusters: Clusters | None = None,
    lags: int | None = None,
) -> Fit:
    """One model for each group of rows: a `Fit` of batch shape `(..., groups)`.

    Args:
        X: `(..., n, p)`, with the rows in any order.
        y: `(..., n)`.
        groups: `(n,)` labels of any type. The models come in the order of `np.unique(groups)`.
        num_groups: With it, `groups` are integer codes from 0, and may be traced. A group without
            rows is flagged. A traced code out of range is in no group.

    The other arguments are those of `ols`. A robust `cov` needs groups that are not traced.

    Examples:
        >>> import hatrix as hx
        >>> hx.ols_groups([[1]] * 4, [5, 1, 7, 3], ["b", "a", "b", "a"]).coef
        array([[2.],
               [6.]])
    """
    min_norm, robust = is_min_norm(ginv), read_covariance(cov, clusters, lags)
    same_rows(axis, X=X, y=y, groups=groups, **each_of(clusters, "clusters"))
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    grouping = read_groups(groups, num_groups, problem)
    factors = [f.within(grouping.codes) for f in read_clusters(clusters, problem, robust)]
    if namespace(groups, clusters) is not np:
        problem = problem._replace(X=problem.X.on_device())
    solved = solve_groups(problem, grouping, min_norm)

    def within(solved: Operand, problem: Problem, *codes: Operand) -> Estimate:
        own = [f._replace(codes=cut) for f, cut in zip(factors, codes, strict=True)]
        return estimate_with(robust, solved, problem, own, alike=False)

    estimate = Estimate(solved.value)
    if robust.kind != "classical" and len(grouping.sizes):
        estimate = by_size(within, solved, problem, grouping, *(f.codes for f in factors))
    return with_twins(Fit(estimate, problem.dtype, ginv, robust.kind))
