"""What all plots share."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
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
