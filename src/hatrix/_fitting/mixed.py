"""The result of fitting a structure V(θ)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hatrix._errors import RandomEffects, join, read_numbers
from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    data,
    is_traced,
    lazy,
    namespace,
    rounded,
    static,
    xp,
)
from hatrix._fitting.fit import Fit
from hatrix._inference import linear, summaries
from hatrix._inference.batch import apply, beside, linear_rows
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import only, positive
from hatrix._layouts import encode, pick


class MixedFit(Fit):
    """A `Fit` whose covariance V(θ) was estimated. `cov_type` is the method, `"reml"` or `"ml"`.

    `rss` and `r2` are those of the whitened rows. `loglik` and `loglik_reml` are both taken at the
    fitted θ, which maximises the one that the method names.
    """

    _parameters: dict[str, Any] = dataclasses.field(default_factory=dict)
    _effects: tuple[Array, ...] = ()
    _keys: tuple[Array, ...] = ()
    _names: tuple[tuple | None, ...] = static(default=())
    _one_variance: bool = static(default=True)

    @property
    def error_parameters(self) -> dict[str, Any]:
        """The estimates by name: `"sigma2"`, and those that the structure lists."""
        return jax.tree.map(lambda a: rounded(a, self._dtype)[()], self._parameters)

    @property
    def random_effects(self) -> tuple[Array, ...]:
        """`(..., levels, q)` for each term: the best linear unbiased predictions."""
        return tuple(rounded(a, self._dtype) for a in self._effects)

    @property
    def levels(self) -> tuple[np.ndarray, ...]:
        """The sorted labels of each grouping: `(levels,)`, or `(..., levels)` if models differ.

        A model with fewer levels than another has None in the places that are left.
        """
        found = []
        for keys, names in zip(map(np.asarray, self._keys), self._names, strict=True):
            keys = keys.ravel() if keys.size == keys.shape[-1] else keys
            if names is None:
                found.append(np.where(keys == np.iinfo(np.int32).max, None, keys))  # type: ignore[call-overload]
            else:
                found.append(np.fromiter((*names, None), object)[np.minimum(keys, len(names))])
        return tuple(found)

    @lazy
    def sigma2(self) -> Array:
        """`(...)`: σ̂², which is `rss` over `df_resid` for REML and over `nobs` for ML."""
        return apply(self, _sigma2)

    @lazy
    def aic(self) -> Array:
        """`(...)`: from the method's likelihood, counting the coefficients, θ and σ²."""
        return apply(self, _criterion, restricted=self.cov_type == "reml", schwarz=False)

    @lazy
    def bic(self) -> Array:
        """`(...)`: likewise."""
        return apply(self, _criterion, restricted=self.cov_type == "reml", schwarz=True)

    def predict(
        self,
        X_new: ArrayLike,
        *,
        offset: ArrayLike | None = None,
        random_effects: RandomEffects | Sequence[RandomEffects | None] | None = None,
    ) -> Array:
        """`(..., m)`: the means at `X_new (..., m, p)`, for the population or for given groups.

        `random_effects` has the new rows' groups and slopes for each term, or None to leave a term
        out. A level that the model has not seen adds 0, its expected effect.
        """
        rows = linear_rows(self, X_new, "X_new")
        if random_effects is None:
            return super().predict(X_new, offset=offset)
        terms = [random_effects] if isinstance(random_effects, RandomEffects) else random_effects
        fitted = len(self._keys) if self._effects else 0
        if len(terms) != fitted:
            raise ValueError(
                f"The fit has {fitted} terms of RandomEffects, but random_effects has {len(terms)}."
            )
        given = [a for t, term in enumerate(terms) if term for a in self._term(t, term, rows)]
        intercepts = tuple(term.intercept for term in terms if term)
        operands = rows, beside(rows, offset, "offset"), *given
        return apply(self, _predict, *operands, intercepts=intercepts)

    def _new_weights(self, rows: Operand, weights: ArrayLike | None) -> Operand:
        if not self._one_variance:
            raise ValueError(
                "In this model each observation has its own variance, and there is no interval for "
                'a new one. Use kind="mean", and the estimated variances.'
            )
        return super()._new_weights(rows, weights)

    def _term(self, t: int, term: RandomEffects, rows: Operand) -> tuple[Operand, ...]:
        m, names, keys = rows.value.shape[-2], self._names[t], term.groups
        if names is not None and is_traced(keys):
            matches = jax.numpy.asarray(keys)[..., None] == np.array(names)[(None,) * np.ndim(keys)]
            keys = jax.numpy.where(matches.any(-1), matches.argmax(-1), -1)
        elif names is not None:
            (labels, codes), place = encode(keys, "groups"), {a: i for i, a in enumerate(names)}
            if len({isinstance(label, str) for label in (*labels[:1], *names[:1])}) > 1:
                which = "are" if isinstance(names[0], str) else "are not"
                raise TypeError(
                    f"No label can match: unlike these, the fitted groups {which} text."
                )
            keys = np.array([place.get(label, -1) for label in labels], np.int32)[codes]
        wanted = namespace(keys).asarray(keys)
        if wanted.shape[-1:] != (m,):
            raise ValueError(f"groups must have shape (..., {m}), but got {wanted.shape}.")
        slopes = None if term.slopes is None else read_numbers(term.slopes, m, "slopes", "matrix")
        width, q = (
            term.intercept + (0 if slopes is None else slopes.shape[-1]),
            self._effects[t].shape[-1],
        )
        if width != q:
            raise ValueError(f"Term {t} was fitted with {q} random effects, but got {width}.")
        own = Operand((self._effects[t], self._keys[t]), len(self.shape), self._dtype)
        return own, data(wanted, 1), data(slopes, 2, self._dtype)


def _sigma2(estimate: Estimate) -> Array:
    return only(estimate.solution.df_resid > 0, estimate.sigma**2)


def _criterion(estimate: Any, *, restricted: bool, schwarz: bool) -> Array:
    count = estimate.solution.rank + 1 + estimate.covariance.evidence.parameters
    loglik = summaries.loglik_reml(estimate) if restricted else summaries.loglik(estimate)
    return -2 * loglik + count * (xp.log(positive(estimate.solution.nobs)) if schwarz else 2)


def _predict(
    estimate: Estimate, X: Array, offset: Array | None, *terms: Any, intercepts: tuple[bool, ...]
) -> Array:
    means = linear.predict(estimate, X, offset)
    for t, intercept in enumerate(intercepts):
        (effects, keys), wanted, slopes = terms[3 * t : 3 * t + 3]
        levels, place = keys.shape[1], xp.zeros_like(wanted + keys[:, :1])
        for bit in reversed(range(levels.bit_length())):  # a binary search in each model's keys
            later = xp.minimum(place + (1 << bit), levels - 1)
            place = xp.where(pick(keys, later) <= wanted, later, place)
        Z = join(
            [xp.ones((1, X.shape[1], 1))] * intercept + ([] if slopes is None else [slopes]), -1
        )
        seen = pick(keys, place) == wanted
        means = means + xp.sum(xp.where(seen[..., None], pick(effects, place), 0) * Z, -1)
    return means
