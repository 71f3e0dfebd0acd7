"""The directions in which θ can change V, which depend on the structure and not on the response.

Random effects and unequal variances give covariances, or their logarithms, that are combinations
of I and of fixed matrices B. The quadratic forms EᵀBE, for a few columns E without a pattern, have
the same linear relations as those matrices. So they show whether one structure contains another
and, with E taken among the residuals, whether the data could tell the parameters apart.
"""

import numpy as np

from hatrix._errors.columns import join, root_of
from hatrix._errors.factor import product
from hatrix._errors.structure import Errors
from hatrix._execution import Array, ops, xp
from hatrix._kernel import (
    Block,
    Solution,
    length,
    orthonormal_basis,
    orthonormalize,
    rank_tolerance,
)
from hatrix._layouts import scattered

PROBES = 6
"""Their 21 forms can show that a structure is not within one of up to 19 parameters."""


def _forms(errors: Errors, E: Array, roots: Array) -> Array:
    """`(b, 1 + k, forms)`: those of I, and then of each B."""
    found = join([product(E.mT, E)[:, None], errors.directions(E, roots)], 1)
    return found[..., *np.triu_indices(E.shape[-1])]


def _probes(roots: Array, count: int) -> Array:
    columns = [scattered(roots.shape[-1], seed) for seed in range(count)]
    return xp.stack(columns, -1) * (roots > 0)[..., None]


def _independent(forms: Array) -> Array:
    """`(b, rows)`: whether each differs by more than rounding from all that those before span."""
    noise = max(1e-9, 4 * rank_tolerance()) * (length(forms) + 1e-3)
    return orthonormalize(forms, noise)[1] > 0


def fingerprint(_: Solution, block: Block, errors: Errors) -> Array:
    roots, errors = ops.stop_gradient((root_of(block.row_weights), errors))
    return _forms(errors, _probes(roots, PROBES), roots)


def contains(outer: Array, inner: Array) -> Array:
    """`(b,)`: whether the structure with one `fingerprint` has every direction of another."""
    return ~xp.any(_independent(join([outer, inner], 1))[:, outer.shape[1] :], -1)


def is_identified(design: Solution, block: Block, errors: Errors) -> Array:
    """`(b,)`. A probe for each matrix keeps them apart, even those of rank 1."""
    design, block, errors = ops.stop_gradient((design, block, errors))
    roots = root_of(block.row_weights)
    Q, E = orthonormal_basis(block, design) * roots[..., None], _probes(roots, 1 + errors.count)
    return xp.all(_independent(_forms(errors, E - product(Q, product(Q.mT, E)), roots)), -1)
