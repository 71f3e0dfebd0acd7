"""The steps in which a design can grow, if its arms and its clusters are to stay whole."""

from hatrix._execution import Array, ops, xp
from hatrix._kernel import finite

_LEVELS = 8  # a column with more values than this is a covariate, and makes no arms


def growth_step(X: Array, weights: Array | None, covariance: Array | None) -> Array:
    """`(b,)`: the fewest rows that have the arms of X in the same ratio.

    An arm is a set of rows that are equal but for covariates. Without a `covariance`, the step is
    1 if the ratio is no simple one, as in a pilot study of 64 and 63.
    """
    n = X.shape[1]
    weights = xp.ones((1, n)) if weights is None else 1.0 * weights
    columns, used = [*xp.unstack(X, axis=-1), weights], weights > 0
    if covariance is not None:  # then the first rows of clusters are arms of their own
        linked = (covariance != 0) & used[:, None]
        columns.append(1.0 * (xp.argmax(linked, -1) == xp.arange(n)))
    keys = xp.stack(xp.broadcast_arrays(*(xp.where(used, finite(a), xp.inf) for a in columns)))
    ordered = xp.sort(keys, -1)
    levels = 1 + xp.sum((ordered[..., 1:] > ordered[..., :-1]) & (ordered[..., 1:] < xp.inf), -1)
    keys = xp.where((levels[..., None] > _LEVELS) & used, 0, keys)
    keys = xp.take_along_axis(keys, xp.lexsort(keys)[None], -1)  # unused rows come last
    changes = xp.pad(
        xp.any(keys[..., 1:] != keys[..., :-1], 0), ((0, 0), (0, 1)), constant_values=1
    )
    ends = xp.where(changes & (keys[0] < xp.inf), xp.arange(1, n + 1), 0)

    def smaller(divisor: Array) -> Array:
        return xp.where(ends % divisor > 0, ends % divisor, divisor).min(-1, keepdims=True)

    # Euclid's algorithm gives the greatest common divisor of the arms' sizes.
    rows = xp.maximum(ends.max(-1, keepdims=True), 1)
    step = (rows // ops.while_loop(lambda d: xp.any(ends % d > 0), smaller, rows))[:, 0]
    simple = step <= xp.maximum(10, 4 * xp.sum(ends > 0, -1))
    return step if covariance is not None else xp.where(simple, step, 1)
