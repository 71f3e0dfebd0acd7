"""Correct digits on NIST's regression sets, and on random designs against 100-digit arithmetic."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import oracles
import reference

import hatrix as hx


def nist():
    print("\n| Set | Limit | hatrix | R `lm` |\n|---|--:|--:|--:|")
    lines = (reference.ROOT / "README.md").read_text().splitlines()
    for name in reference.nist_names("regression"):
        case, X, y = reference.nist_regression(name)
        limit, r = next(row.split(" | ")[1:3] for row in lines if row.startswith(f"| {name} |"))
        fit = hx.ols(X, y)
        found = reference.digits(fit.coef, case["coef"]), reference.digits(fit.stderr, case["se"])
        print(f"| {name} | {limit} | {max(found[0], 0):.1f} / {max(found[1], 0):.1f} | {r} |")


def random_designs(models=40):
    print(
        "\n| Condition number | hatrix | `np.linalg.lstsq` | Normal equations |\n|--:|--:|--:|--:|"
    )
    rng = np.random.default_rng(0)
    for power in (1, 3, 5, 7, 9):
        X = np.stack([oracles.conditioned(rng, 40, 6, 10.0**power) for _ in range(models)])
        noise = np.geomspace(1e-8, 10, models)[:, None]
        y = np.einsum("bnp,bp->bn", X, rng.normal(size=(models, 6)))
        y += noise * rng.normal(size=y.shape)
        exact = np.stack([oracles.exact_fit(*model)[0] for model in zip(X, y, strict=True)])
        found = [
            hx.ols(X, y).coef,
            [np.linalg.lstsq(*model)[0] for model in zip(X, y, strict=True)],
            (np.linalg.pinv(X.mT @ X, 0) @ X.mT @ y[..., None])[..., 0],
        ]
        digits = (f"{max(reference.digits(coef, exact), 0):.1f}" for coef in found)
        print(f"| 1e{power} | {' | '.join(digits)} |")


def main():
    if reference.ROOT.is_dir():
        nist()
    random_designs()


if __name__ == "__main__":
    main()
