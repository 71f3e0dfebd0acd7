"""The covariance of the effects after generalized least squares."""

from hatrix._errors import (
    Whitener,
    compose,
    empty_columns,
    known_factor,
    read_columns,
    whiten_known,
)
from hatrix._execution import Array, xp
from hatrix._inference.estimate import Covariance, Estimate
from hatrix._kernel import Block, Solution, Status, flag


class Known(Covariance):
    """Classical, for rows whose variance over σ² is `typical (...)` on average."""

    typical: Array

    def new_row(self, solution: Solution) -> Array:
        return self.typical[:, None]


def with_known(plain: Solution, block: Block, V: Array | Whitener) -> Estimate:
    """The estimate for a known covariance, which may have been factored already."""
    factor = V if isinstance(V, Whitener) else known_factor(V, block.weights)
    columns, constant = read_columns(plain, block)
    inverse, resolved = whiten_known(factor, columns, empty_columns(plain))
    failures = flag(~factor.valid, Status.INVALID_WEIGHTS) | flag(~resolved, Status.ACCURACY_LOST)
    solution, _ = compose(plain, inverse, constant, factor.log_det, failures)
    return Estimate(solution, Known(xp.where(factor.valid, factor.mean_variance, 1)))
