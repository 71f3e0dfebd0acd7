"""Every example in the README, the manual and the docstrings."""

import doctest
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import hatrix as hx

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in p.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page, tmp_path, monkeypatch, capsys):
    """Blocks run in order, and print what the text block that follows them shows."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code, shown in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(code, str(page), "exec"), names)
        printed = capsys.readouterr().out
        assert not shown or printed.split() == shown.split()
    plt.close("all")


def test_docstrings():
    modules = {sys.modules[getattr(hx, name).__module__] for name in hx.__all__ if name != "plot"}
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 20
    assert not any(result.failed for result in results)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: hatrix\.(\w+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(hx.__all__)
