"""Draws the README's chart from the tables in docs/benchmarks.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
SHOWN = [
    ("100,003 × 30 × 3, NumPy", "NumPy by hand"),
    ("20,011 × 100 × 5, NumPy", "NumPy by hand"),
    ("20,011 × 100 × 5, jit", "Cholesky by hand"),
    ("10,007 × 200 × 10, NumPy", "NumPy by hand"),
    ("2,503 × 500 × 20, NumPy", "NumPy by hand"),
    ("503 × 1000 × 50, NumPy", "NumPy by hand"),
    ("shared 200 × 10, 100,003 responses, NumPy", "NumPy pinv"),
    ("gradient of coef, 10,007 × 100 × 5", "Cholesky by hand"),
    ("HC3, 10,000 × 100 × 5", "NumPy by hand"),
    ("20,000 × 200 × 10, 5% missing", "NumPy by hand"),
    ("50,000 groups in 2 million rows", "polars-ds"),
    ("stream, 5 million × 20", "np.linalg.lstsq"),
    ("rolling, 50,000 × 5, window 250", "RollingOLS"),
    ("Type II ANOVA, 10,000 layouts of 3 × 4", "statsmodels loop"),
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
    figure, axes = plt.subplots(figsize=(9, 4.8), layout="constrained")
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
