"""What a user's type checker makes of hatrix."""

import re
from pathlib import Path

from mypy import api

ROOT = Path(__file__).parents[1]
START = "import numpy as np\nimport hatrix as hx\nX, y = np.ones((3, 1)), np.ones(3)\n"
MISTAKES = [
    'hx.ols(X, y, cov="HC9")',
    'hx.ols(X, y, nan_policy="drop")',
    'hx.lm("y ~ x", {}, cov="HC9")',
    "hx.ols(X, y).coeff",
    "hx.ols(X, y).coef.shap",
    "hx.ols(X, y)[0].contrast([1]).p_value",
    'hx.anova(hx.ols(X, y), {"a": [0]}, 4)',
    'hx.bootstrap(X, y, method="wlid")',
    "hx.ols(None, y)",
]


def test_mistakes_are_caught_and_the_manual_is_accepted(tmp_path):
    (tmp_path / "mistakes.py").write_text(START + "\n".join(MISTAKES))
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        blocks = re.findall(
            r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
        )
        (tmp_path / f"page_{page.stem.replace('-', '_')}.py").write_text("".join(blocks), "utf-8")
    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    report = api.run([*options, f"--cache-dir={ROOT / '.mypy_cache' / 'users'}", str(tmp_path)])[0]
    errors = set(re.findall(r"(\w+)\.py:(\d+): error", report))
    assert errors == {("mistakes", str(4 + i)) for i in range(len(MISTAKES))}, report
