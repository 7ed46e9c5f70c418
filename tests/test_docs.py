"""Run each page's ``python`` blocks, in order. Blocks marked ``py`` are fragments, and are not run."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page_runs(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    try:
        for block in BLOCK.finditer(text):
            # The padding gives a traceback the page's own line numbers.
            padding = "\n" * text.count("\n", 0, block.start(1))
            exec(compile(padding + block[1], str(page), "exec"), namespace)
    finally:
        plt.close("all")
