"""Ridge: leave-one-out for many responses, and the gradient of a few-shot head."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from harness import check, heading, realistic, report, seconds
from sklearn.linear_model import RidgeCV

import hatrix as hx


def cross_validation(responses=15_000):
    rng, X = np.random.default_rng(0), realistic(1, 400, 40)[0][0]
    X[:, 1:] /= X[:, 1:].std(0)
    signal = rng.standard_normal((responses, 40)) * np.geomspace(1e-3, 1, responses)[:, None]
    Y, grid = signal @ X.T + rng.standard_normal((responses, 400)), np.geomspace(1e-2, 1e6, 17)

    def ours():
        found = hx.ridge_cv(X, Y, grid)
        return found.error, found.coef[:, 1:]

    def theirs():
        found = RidgeCV(grid, alpha_per_target=True).fit(X[:, 1:], Y.T)
        return -found.best_score_, found.coef_

    check(ours(), theirs())
    report("ridge_cv, 15,000 × 400 × 40 × 17", seconds(ours), {"scikit-learn": seconds(theirs)})


def head():
    rng = np.random.default_rng(0)
    support, query = (jnp.asarray(a, "float32") for a in rng.standard_normal((2, 64, 25, 96)))
    labels = jnp.asarray(np.eye(5).repeat(5, 1), "float32")

    def gradient(solve):
        def loss(X, new, penalty):
            return jnp.sum((solve(X, penalty) @ new.T - labels) ** 2)

        def whole(X, penalty):
            return jax.vmap(loss, (0, 0, None))(X, query, penalty).mean()

        return jax.jit(jax.grad(lambda X: whole(X, 1.0))), jax.jit(jax.grad(whole, (0, 1)))

    def primal(X, penalty):
        return jnp.linalg.solve(X.T @ X + penalty * jnp.eye(96), X.T @ labels.T).T

    def dual(X, penalty):
        return jnp.linalg.solve(X @ X.T + penalty * jnp.eye(25), labels.T).T @ X

    solvers = lambda X, penalty: hx.ridge(X, labels, penalty).coef, primal, dual
    cases = {"features": (support,), "features and penalty": (support, 1.0)}
    for (name, given), *functions in zip(cases.items(), *map(gradient, solvers), strict=True):
        first = []
        for function in functions:
            start = time.perf_counter()
            jax.block_until_ready(function(*given))
            first.append(time.perf_counter() - start)
        check(functions[0](*given), functions[2](*given), 1e-3)
        warm = [seconds(function, *given) for function in functions]
        for work, times in ((f"gradient of a head in its {name}", warm), ("its first call", first)):
            report(work, times[0], {"solve, 96 × 96": times[1], "solve, 25 × 25": times[2]})


def main():
    heading("Ridge")
    with jax.enable_x64(False):
        head()
    cross_validation()


if __name__ == "__main__":
    main()
