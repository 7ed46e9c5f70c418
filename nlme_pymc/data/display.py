"""Tables for notebooks and pages, in which users' text stays text."""

import html
from collections.abc import Iterable

import pandas as pd


def _number(value: float) -> str:
    return f"{value:.2f}" if 100 <= abs(value) < 1e9 else f"{value:.4g}"


def html_table(table: pd.DataFrame) -> str:
    return str(
        table.to_html(
            float_format=_number, na_rep="", border=0, index_names=table.index.nlevels > 1
        )
    )


def html_view(lines: Iterable[str], table: pd.DataFrame) -> str:
    """The class names keep a notebook from typesetting dollar signs."""
    paragraphs = "".join(f"<p>{html.escape(line)}</p>" for line in lines)
    return f'<div class="tex2jax_ignore mathjax_ignore">{paragraphs}{html_table(table)}</div>'
