"""Draws the README's chart from the tables in docs/benchmarks.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
SHOWN = [
    ("100,003 × 30 × 3, NumPy", "tiled NumPy"),
    ("20,011 × 100 × 5, NumPy", "tiled NumPy"),
    ("20,011 × 100 × 5, jit", "Cholesky by hand"),
    ("10,007 × 200 × 10, NumPy", "tiled NumPy"),
    ("2,503 × 500 × 20, NumPy", "tiled NumPy"),
    ("101 × 1000 × 200, NumPy", "tiled NumPy"),
    ("shared 200 × 10, 100,003 responses, NumPy", "tiled QR"),
    ("first call, 4,000 × 70 × 5, with p-values and intervals", "NumPy and SciPy"),
    ("first call, 3,001 × 61 × 6, jit", "Cholesky by hand"),
    ("gradient of coef, 10,007 × 100 × 5", "Cholesky by hand"),
    ("HC3, 10,000 × 100 × 5", "tiled NumPy"),
    ("CR2 p-values, 10,000 × 200 × 4, 10 clusters", "tiled NumPy"),
    ("20,000 × 200 × 10, 5% missing", "tiled NumPy"),
    ("50,000 groups in 2 million rows", "np.bincount, cross-products alone"),
    ("rolling, 50,000 × 5, window 250", "RollingOLS"),
    ("Two absorbed factors, 1 × 1,000,000 × 3", "pyfixest"),
    ("Random intercept, 10,000 responses", "a loop over glmm"),
    ("one model, 50 × 4", "statsmodels"),
]


def published():
    """The ratio for each pair of work and peer."""
    ratios, work = {}, None
    for line in (DOCS / "benchmarks.md").read_text("utf-8").splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) >= 5:
            work = cells[0] or work
            ratios[work, cells[2]] = cells[4]
    return ratios


def main():
    texts = list(map(published().__getitem__, SHOWN))
    ratios = [float(text.replace(",", "")) for text in texts]
    figure, axes = plt.subplots(figsize=(10.5, 5.6), layout="constrained")
    bars = axes.barh(
        [f"{work}  vs  {peer}" for work, peer in SHOWN],
        [ratio - 1 for ratio in ratios],
        left=1,
        color=["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios],
    )
    axes.bar_label(bars, [f"{text}×" for text in texts], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(ratios) / 3, max(ratios) * 3))
    axes.set_xlabel("The peer's time over hatrix's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
