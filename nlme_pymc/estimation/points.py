"""Quasi-random points from a standard multivariate Student t."""

from functools import cache

import numpy as np
from scipy import special
from scipy.stats import qmc

DEGREES = 5.0
# Consecutive parts of a set that are each balanced, so that their spread estimates the error.
N_BLOCKS = 8


@cache
def _radii(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The radius in the middle of each of ``count`` equally likely shells, and the log density."""
    share = special.betaincinv(size / 2, DEGREES / 2, (np.arange(count) + 0.5) / count)
    constant = special.gammaln((DEGREES + size) / 2) - special.gammaln(DEGREES / 2)
    constant -= size / 2 * np.log(DEGREES * np.pi)
    return np.sqrt(DEGREES * share / (1 - share)), constant + (DEGREES + size) / 2 * np.log1p(
        -share
    )


def standard_points(size: int, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A set for each of ``counts``, which are powers of 2. A row ends with its log density.

    Points come in opposite pairs, with one pair in each shell, so that the error is in the
    directions alone. Each subject turns the set at random, which makes their errors independent.
    """
    if size == 0:
        return np.zeros((counts.sum(), 1))
    sobol = qmc.Sobol(size + 1, rng=rng).random(counts.max() // 2)
    directions = special.ndtri(np.clip(sobol[:, 1:], 1e-12, None))
    directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-300)
    sets = []
    for half in counts // 2:
        radius, density = (a[(sobol[:half, 0] * half).astype(int)] for a in _radii(size, int(half)))
        z = directions[:half] * radius[:, None]
        sets.append(np.column_stack([z, density, -z, density]).reshape(-1, size + 1))
    return np.concatenate(sets)


def rotations(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Orthogonal matrices, uniform up to a sign that the opposite pairs make irrelevant."""
    vectors, triangle = np.linalg.qr(rng.standard_normal((count, size, size)))
    return np.asarray(vectors * np.sign(np.diagonal(triangle, axis1=1, axis2=2))[:, None])
