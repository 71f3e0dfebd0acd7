"""A simulation study that writes a new checkpoint, beside the same study without one."""

import os
import tempfile
import time
from pathlib import Path

from harness import heading, report

import hatrix as hx


def replicate(key, effect):
    z = hx.normal(key, (5, 100))
    fit = hx.ols(hx.add_intercept(z[1:].T), effect * z[1] + z[0])
    return {"estimate": fit.coef[1], "truth": effect, "pvalue": fit.pvalue[1]}


def timed(reps, **options):
    start = time.perf_counter()
    hx.simulate(replicate, reps, conditions={"effect": [0.0, 0.3]}, **options)
    return time.perf_counter() - start


def main():
    heading("Checkpoints")
    os.environ["HATRIX_ENGINE"] = "jax"  # or the engine could change between two turns
    for reps in (50_000, 400_000):
        for reduce in (None, "performance"):
            with tempfile.TemporaryDirectory() as folder:
                # In turns, so that both meet the same load.
                pairs = [
                    (
                        timed(reps, reduce=reduce, checkpoint=Path(folder, str(turn))),
                        timed(reps, reduce=reduce),
                    )
                    for turn in range(5)
                ]
            saving, plain = map(min, zip(*pairs, strict=True))
            report(f"2 × {reps:,} fits of 100 × 5, reduce={reduce}", saving, {"no file": plain})


if __name__ == "__main__":
    main()
