"""Simulation studies and permutation tests, beside NumPy by hand, MCPower and nilearn."""

from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
from harness import BLAS, POOL, check, heading, report, seconds
from scipy import stats

import hatrix as hx
from hatrix._execution import cores

REPS, N = 100_000, 100
COEF = np.array([0.0, 0.25, 0.1, 0.0, 0.3])
CRITICAL = stats.t.isf(0.025, N - len(COEF))


def simulated(normal, dtype):
    def replicate(key):
        z = normal(key, (5 * N,), dtype).astype(float).reshape(5, N)
        X = jnp.stack([jnp.ones(N), *z[1:]], -1)
        y = z[0] + sum(b * x for b, x in zip(COEF[1:], z[1:], strict=True))
        return jnp.abs(hx.ols(X, y).tvalue[1:]) > CRITICAL

    return lambda: hx.simulate(replicate, REPS, reduce="mean").value


def sampled():
    fit = hx.sample_fits(hx.GaussianDesign(N, np.eye(4)), COEF, 1.0, REPS)
    return rejection_rates(fit.tvalue)


def rejection_rates(t):
    return np.array([np.count_nonzero(np.abs(column) > CRITICAL) for column in t.T[1:]]) / len(t)


def by_hand(dtype, tile=250):
    """Normal equations in float64, in tiles that stay in cache, with a thread for each core."""

    def fit(start):
        A, rng = np.ones((tile, 6, N)), np.random.Generator(np.random.SFC64(start))
        A[:, 1:] = rng.standard_normal((tile, 5, N), dtype)
        A[:, 5] += COEF @ A[:, :5]
        gram = A @ A.mT
        inverse = np.linalg.inv(gram[:, :5, :5])
        coef = np.einsum("bij,bj->bi", inverse, gram[:, :5, 5])
        sigma2 = (gram[:, 5, 5] - np.einsum("bi,bi->b", coef, gram[:, :5, 5])) / (N - 5)
        return coef / np.sqrt(np.einsum("bii,b->bi", inverse, sigma2))

    with BLAS.limit(limits=1):
        return rejection_rates(np.concatenate(list(POOL.map(fit, range(0, REPS, tile)))))


def mcpower():
    from mcpower import MCPower

    model = MCPower("y = x1 + x2 + x3 + x4")
    model.set_effects({f"x{j}": COEF[j] for j in range(1, 5)})
    found = model.find_power(N, n_sims=REPS, verbose=False, progress_callback=False)
    return np.array(found["power_uncorrected"][0])


def studies():
    peers = {
        "NumPy by hand, float32 draws": lambda: by_hand(np.float32),
        "NumPy by hand, float64 draws": lambda: by_hand(np.float64),
    }
    if find_spec("mcpower"):
        peers["MCPower"] = mcpower
    ours = {
        "simulate, hx.normal (float32 draws)": simulated(hx.normal, jnp.float32),
        "simulate, jax.random.normal, float32": simulated(jax.random.normal, jnp.float32),
        "simulate, jax.random.normal, float64": simulated(jax.random.normal, jnp.float64),
        "sample_fits": sampled,
    }
    expected = by_hand(np.float64)
    error = np.sqrt(2 * expected * (1 - expected) / REPS)
    for name, study in (peers | ours).items():
        assert np.all(np.abs(study() - expected) < 4.5 * error), name
    times = {name: seconds(study) for name, study in peers.items()}
    for name, study in ours.items():
        report(f"{name}: {REPS:,} × {N} × 5", seconds(study), times)


def permutations(responses=20_000, reps=1000):
    from nilearn.mass_univariate import permuted_ols

    rng = np.random.default_rng(0)
    for nuisance in (0, 2):
        X = hx.add_intercept(rng.standard_normal((N, 1 + nuisance)))
        Y = rng.standard_normal((N, responses))
        Y[:, :200] += X[:, 1:2] * np.linspace(0, 1, 200)

        def ours(X=X, Y=Y):
            return hx.permutation_test(X, Y, np.eye(X.shape[1])[1], reps, axis=0)

        def theirs(jobs, X=X, Y=Y):
            confounds = X[:, 2:] if X.shape[1] > 2 else None
            return permuted_ols(X[:, 1:2], Y, confounds, n_perm=reps, random_state=0, n_jobs=jobs)

        test, peer = ours(), theirs(1)
        # nilearn leaves the intercept out of its degrees of freedom in some versions.
        check(test.statistic / test.statistic[199], peer["t"][0] / peer["t"][0, 199])
        check(test.statistic, peer["t"][0], rtol=0.02)
        assert np.abs(test.fwer_pvalue - 10 ** -peer["logp_max_t"][0]).max() < 0.1
        best = min(seconds(theirs, jobs) for jobs in {1, cores()})
        work = f"{reps:,} permutations of {responses:,} × {N}, {nuisance} covariates"
        report(work, seconds(ours), {"nilearn permuted_ols": best})


def levels(models=4000):
    """How often the bootstrap rejects a true null, at least and at most over five designs."""
    print("\n| Cluster sizes | `bootstrap_test` | `conf_int` |\n|---|--:|--:|")
    rng = np.random.default_rng(0)
    for sizes in (
        [8] * 5,
        [8] * 6,
        [2, 3, 5, 8, 12, 30],
        [8] * 8,
        [2, 2, 3, 3, 4, 5, 6, 8, 12, 30],
    ):
        g, rates = np.repeat(np.arange(len(sizes)), sizes), []
        between = rng.normal(size=(2, models, len(sizes)))[..., g]
        mixed, errors = between + rng.normal(size=between.shape)
        # A treatment of whole clusters or a covariate, whose size may raise the errors'.
        for x, rise in ((g % 2, 0), (g % 2, 1), (mixed, 0), (mixed, 1), (between[0], 0)):
            X, y = hx.add_intercept(x[..., None]), errors * (1 + rise * np.abs(x))
            lower, upper = hx.bootstrap(X, y, 199, method="wild", clusters=g).conf_int()
            rejected = hx.bootstrap_test(X, y, [0, 1], 199, g).pvalue <= 0.05
            rates.append((rejected.mean(), np.mean((lower[:, 1] > 0) | (upper[:, 1] < 0))))
        ranges = " | ".join(f"{min(r):.1%} to {max(r):.1%}" for r in zip(*rates, strict=True))
        print(f"| {', '.join(map(str, sizes))} | {ranges} |")


def main():
    heading("Simulation and resampling")
    studies()
    if find_spec("nilearn"):
        permutations()
    levels()


if __name__ == "__main__":
    main()
