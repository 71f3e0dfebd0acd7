"""The solution under V, from the plain solution and the factor of its columns under V.

The plain fit has y = Xβ₀ + √RSS·e and Q = XT. Let K be lower triangular with K·AᵀV⁻¹A·Kᵀ = I, for
A = [Q e]. Its first p rows are Sᵀ, and QS is orthonormal under V⁻¹. Its last row is (−δ, 1)/r,
where δ are the coefficients of e on Q and r is the length of what they leave. So

    T → TS,    β → β₀ + √RSS·Tδ,    RSS → r²·RSS,    effects → S⁻¹(effects + √RSS·δ).
"""

from hatrix._errors.columns import join
from hatrix._errors.factor import product
from hatrix._execution import Array, ops, xp
from hatrix._kernel import Solution, fail, length, over_triangle, row_products


def compose(
    plain: Solution, inverse: Array, constant: Array, log_det: Array, failures: Array
) -> tuple[Solution, Array]:
    """The solution, and the constant in its basis.

    `inverse (b, m, m)` is K, `constant (b, p)` is QᵀW1, and `failures (b,)` are further flags.
    """
    S, last, T = inverse[:, :-1, :-1].mT, inverse[:, -1, -1], plain.live_inverse
    fitted = plain.rss > 0
    size = xp.where(fitted, xp.sqrt(xp.where(fitted, plain.rss, 1)), 0) / last
    step = -inverse[:, -1, :-1] * size[:, None]

    def solved(rows: Array) -> Array:
        """S⁻¹ times each of `rows (b, k, p)`. Read backwards, Sᵀ is upper triangular too."""
        return over_triangle(rows[..., ::-1], S.mT[:, ::-1, ::-1])[..., ::-1]

    # The mean is kept apart from the effects, and V changes what the mean is.
    moved, effects = xp.unstack(
        solved(join([constant[:, None], (plain.effects + step)[:, None]], 1)), axis=1
    )
    before, after = (xp.where(plain.centered, length(a), 1) for a in (constant, moved))
    direction = xp.where(plain.centered[:, None], moved / xp.where(after > 0, after, 1)[:, None], 0)
    mean = xp.sum(direction * effects, -1)
    effects = effects - mean[:, None] * direction
    effects = xp.where((plain.rank > plain.centered)[:, None], effects, 0)

    # Null vectors are relative to the lengths of the columns, which grow by at most this.
    def bound() -> Array:
        R = xp.where(plain.aliased[..., None], 0, solved(xp.eye(S.shape[-1])[None]))
        return ops.stop_gradient(length(R.reshape(len(R), -1)))

    growth = ops.cond(plain.aliased.any(), bound, lambda: xp.ones(max(len(S), len(plain.aliased))))
    null = plain.null_vectors / xp.where(growth > 0, growth, 1)[:, None, None]
    solution = plain._replace(
        inverse=xp.where(plain.aliased[:, None], null, product(T, S)),
        coef=plain.finite_coef + row_products(T, step) * plain.scale[:, None],
        effects=effects,
        baseline=plain.baseline * after / xp.where(before > 0, before, 1) + mean,
        rss=size * size,
        mss=xp.sum(effects * effects, -1),
        log_weight=plain.log_weight - log_det,
    )
    failures = xp.where(plain.failed, plain.status, failures)
    return fail(solution, failures), xp.where((failures == 0)[:, None], moved, 0)
