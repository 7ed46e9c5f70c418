"""What all plots share."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

INK, BLUE, ORANGE, GREEN, GREY = "#222222", "#2166ac", "#d6600f", "#1b7837", "#999999"


def plain(text: Any) -> str:
    """A user's text, safe from Matplotlib's reading of dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def grid(
    rows: int, columns: int, size: tuple[float, float] = (3.6, 2.9), **options: Any
) -> tuple[Figure, np.ndarray]:
    figsize = (max(size[0] * columns, 4.5), size[1] * rows)
    figure, axes = plt.subplots(
        rows, columns, figsize=figsize, squeeze=False, layout="constrained", **options
    )
    for each in axes.flat:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def panels(
    count: int, columns: int = 4, size: tuple[float, float] = (3.6, 2.9), **options: Any
) -> tuple[Figure, list[Any]]:
    """``count`` panels, in rows of at most ``columns``."""
    figure, axes = grid(math.ceil(count / columns), min(count, columns), size, **options)
    for unused in axes.flat[count:]:
        unused.remove()
    return figure, list(axes.flat[:count])


def forest(table: pd.DataFrame, label: str, *, line: float, band: Any = None) -> Figure:
    """A panel for each value of the index's first level, and a row for each of the rest."""
    groups = table.groupby(level=0, sort=False)
    figure, axes = panels(len(groups), 4, (3.3, 1.1 + 0.25 * groups.size().max()), sharey=True)
    for axis, (name, rows) in zip(axes, groups):
        rows, y = rows.droplevel(0), np.arange(len(rows))
        if band is not None:
            axis.axvspan(*band, color="#e8e8e8")
        axis.axvline(line, color=GREY, lw=1)
        axis.hlines(y, rows.lower, rows.upper, color=BLUE)
        axis.plot(rows.estimate, y, "o", color=BLUE, ms=4)
        axis.set_yticks(y, [plain(" ".join(map(str, np.ravel(key)))) for key in rows.index])
        axis.set(title=plain(name), ylim=(len(rows) - 0.5, -0.5))
    figure.supxlabel(label, fontsize=10)
    return figure
