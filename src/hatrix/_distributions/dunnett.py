"""The largest of k correlated |t| statistics, for Dunnett's test and its like. NumPy only.

Let Z be standard normals with correlations ρ, and write Zᵢ = ρᵢⱼZⱼ + rᵢ, where r is independent of
Zⱼ. A positive Zⱼ is the largest |Z| exactly when it exceeds

    mⱼ = max over i ≠ j of rᵢ/(1 − ρᵢⱼ) and −rᵢ/(1 + ρᵢⱼ).

So with Q the normal upper tail,

    G(w) = P(max |Z| > w) = 2 Σⱼ E[Q(max(w, mⱼ))].

The mⱼ do not depend on w, so one pass over a fixed lattice gives G everywhere. Each term lies
between 0 and Q(w), so the error is relative however small G is, and ρ may be singular.

With S² = χ²(df)/df, P(max |T| > t) is the mean of G(tS). As for the studentized range, the factor
exp(−w²/2) in G only rescales the χ² law: with a = df/2, u = log(1 + t²/df) and S² = e^(s−u),

    P(max |T| > t) = e⁻ᵃᵘ ∫ g(s)·G(w)·exp(w²/2) ds,        w = tS,

where g is the density of log(χ²/df).
"""

import functools
import math
from statistics import NormalDist

import numpy as np

_STEP = 1 / 256
_W = np.arange(0, 16, _STEP)
_NODES = np.linspace(0, 1, 192)
# As (the most statistics, a prime number of points, a primitive root of it). The work is
# points × k², so larger families get fewer points.
_LATTICES = ((50, 65537, 3), (150, 12289, 11), (math.inf, 3457, 7))


@functools.cache
def _quantiles(n: int) -> np.ndarray:
    return np.array(list(map(NormalDist().inv_cdf, ((np.arange(n) + 0.5) / n).tolist())))


@functools.cache
def _two_tails() -> np.ndarray:
    return np.array([math.erfc(w / math.sqrt(2)) for w in _W.tolist()])


@functools.lru_cache(maxsize=16)
def _multipliers(n: int, root: int, k: int) -> list[int]:
    """The lattice i·z/n mod 1, with each z in turn chosen to make its worst-case error least.

    That error is Σᵢ Πⱼ (1 + γ·ω(i·zⱼ/n)), for the Bernoulli polynomial ω. With i and z written as
    powers of the root it is a circular correlation, so one FFT tries every z (Nuyens and Cools).
    """
    powers = np.ones(1, np.int64)
    while len(powers) < n - 1:
        powers = np.r_[powers, powers * pow(root, len(powers), n) % n][: n - 1]
    x = powers[: n // 2] / n  # ω is symmetric, so the other half repeats this one
    omega = 2 * np.pi**2 * (x * x - x + 1 / 6)
    spectrum, product, chosen = np.fft.rfft(omega), np.ones(len(x)), []
    for _ in range(k):
        errors = np.fft.irfft(spectrum * np.fft.rfft(product).conj())
        # Of those that tie the first is taken, so that rounding does not choose.
        best = np.argmax(errors <= errors.min() + 1e-9 * len(x))
        product = product * (1 + np.roll(omega, -best) * 0.5 / k)
        chosen.append(int(powers[best]))
    return chosen


@functools.lru_cache(maxsize=4)
def _lattice(k: int) -> np.ndarray:
    """`(k, points)`: evenly spread independent normals. Float32 is finer than the `_STEP`."""
    n, generator = next((n, root) for most, n, root in _LATTICES if k <= most)
    # Folding each coordinate back on itself makes the integrand periodic, as a lattice needs.
    folded = np.r_[_quantiles(n)[::2], _quantiles(n)[-2::-2]]
    shifts = (np.arange(1, k + 1) ** 2 * (math.sqrt(5) - 1) / 2 % 1 * n).astype(int)
    steps = np.arange(n) * np.array(_multipliers(n, generator, k))[:, None] + shifts[:, None]
    return folded[steps % n].astype(np.float32)


def _normals(correlation: np.ndarray) -> np.ndarray:
    """The lattice, with these correlations."""
    # A triangular root is unique, and uses only as many dimensions as ρ has rank.
    values, vectors = np.linalg.eigh(correlation)
    root = np.linalg.cholesky((vectors * np.maximum(values, 1e-10)) @ vectors.T)
    # BLAS would wake its threads, which costs more than so thin a product.
    return np.einsum("ij,jn->in", root.astype(np.float32), _lattice(len(root)))


class LargestT:
    """The law of max |T| for one `correlation (k, k)`. Other arguments are vectors."""

    def __init__(self, correlation: np.ndarray) -> None:
        # A statistic that repeats an earlier one, or its negative, adds nothing to the largest.
        distinct = ~np.triu(abs(correlation) > 1 - 1e-9, 1).any(0)
        correlation = correlation[np.ix_(distinct, distinct)]
        Z, shares = _normals(correlation), np.zeros(len(_W))
        for j, row in enumerate(correlation):
            rho = np.delete(row, j)[:, None]
            r = np.delete(Z, j, 0)
            r -= rho.astype(r.dtype) * Z[j]
            u, v = (r * (1 / (_STEP * (1 + side))).astype(r.dtype) for side in (-rho, rho))
            # r and −r are equally likely, and the pair of them has less variance than one.
            for above, below in ((u, v), (v, u)):
                steps = np.maximum(above.max(0, initial=0), -below.min(0, initial=0))
                nearest = np.minimum(steps + 0.5, len(_W) - 1).astype(np.intp)
                shares += np.bincount(nearest, minlength=len(_W)) / (2 * len(steps))
        tails = _two_tails()
        beyond = np.append(np.cumsum((shares * tails)[::-1])[-2::-1], 0)
        G = tails * np.cumsum(shares) + beyond
        # G(0) is 1, and the error there fades with G.
        G = np.clip(G / (1 + (G[0] - 1) * G / G[0]), tails, 1)
        self._log_scaled = np.log(G) + _W**2 / 2

    def pvalue(self, t: np.ndarray, df: np.ndarray) -> np.ndarray:
        """P(max |T| > |t|)."""
        starts = range(0, len(t), 2048)
        parts = [self._log_tail(abs(t[i : i + 2048]), df[i : i + 2048]) for i in starts]
        return np.exp(np.minimum(np.concatenate(parts), 0))

    def critical(self, alpha: float, df: np.ndarray) -> np.ndarray:
        """The t whose `pvalue` is `alpha`: by bisection on its logarithm, and then along chords."""
        df, index = np.unique(df, return_inverse=True)

        def excess(log_t: np.ndarray) -> np.ndarray:
            return np.log(np.maximum(self.pvalue(np.exp(log_t), df), 1e-300) / alpha)

        log_t = np.zeros(len(df))
        for step in 16 / 2 ** np.arange(12):
            log_t += np.where(excess(log_t) > 0, step, -step)
        before, earlier = log_t + step, excess(log_t + step)
        for _ in range(4):
            now = excess(log_t)
            change = now * (log_t - before) / np.where(now == earlier, np.inf, now - earlier)
            before, earlier, log_t = log_t, now, log_t - np.clip(change, -step, step)
        return np.exp(log_t)[index]

    def _log_tail(self, t: np.ndarray, df: np.ndarray) -> np.ndarray:
        t, a = np.minimum(t, 1e150)[:, None], np.minimum(df, 1e12)[:, None] / 2
        u = np.log1p(t * t / (2 * a))
        # The trapezoid rule, between the points where g has fallen by a factor of e²⁵ or more.
        reach = 25 / a + np.sqrt(50 / a)
        s = -reach + (reach + np.log1p(reach)) * _NODES
        g, w = np.exp(-a * (np.expm1(s) - s)), t * np.exp((s - u) / 2)
        # Beyond the table, G·exp(w²/2) falls as 1/w.
        scaled = np.exp(np.interp(w, _W, self._log_scaled)) / np.maximum(w / _W[-1], 1)
        return np.log((g * scaled).sum(1) / g.sum(1)) - (a * u)[:, 0]
