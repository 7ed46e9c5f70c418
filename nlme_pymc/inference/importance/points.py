"""Quasi-random points from a standard multivariate Student t."""

from functools import cache

import numpy as np
import scipy
from scipy import special

from nlme_pymc.compiler.cache import keep, recall
from nlme_pymc.engine.kernels.importance import DEGREES

_SHELLS, _BITS = 2048, 30
# Multiples of the golden section spread the most evenly over the unit interval.
_GOLDEN = (3 - np.sqrt(5)) / 2


def log_peak(size: int) -> float:
    """The log density at the centre."""
    ratio = special.gammaln((DEGREES + size) / 2) - special.gammaln(DEGREES / 2)
    return float(ratio - size / 2 * np.log(DEGREES * np.pi))


@cache
def _radii(size: int, count: int) -> np.ndarray:
    """The radius in the middle of each of ``count`` equally likely shells."""
    share = special.betaincinv(size / 2, DEGREES / 2, (np.arange(count) + 0.5) / count)
    return np.asarray(np.sqrt(DEGREES * share / (1 - share)))


@cache
def _net(size: int, count: int) -> np.ndarray:
    """A scrambled Sobol net, as integers. It is kept on disk beside the compiled code, because
    importing ``scipy.stats`` takes longer than a small fit."""
    name = f"sobol_{size}_{count}.bin"
    if (content := recall(name)) is None:
        points = scipy.stats.qmc.Sobol(size, bits=_BITS, rng=0).random(count)
        keep(name, content := (points * 2**_BITS).astype("<i4").tobytes())
    return np.frombuffer(content, "<i4").reshape(count, size)


def standard_points(
    size: int, counts: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A table of points, and for each of ``counts``, which are powers of 2, where its set begins.

    Points come in opposite pairs, with one pair in each shell of equal probability. Small sets
    come in several versions with different radii, because a few fixed shells would be biased.
    """
    if size == 0:
        return np.zeros((1, 0)), np.zeros_like(counts)
    picks = rng.random((len(counts), 1)) + _GOLDEN * np.arange(counts.shape[1])
    # A random digital shift makes each point uniform, and keeps the net's balance.
    net = _net(size + 1, max(int(counts.max()) // 2, _SHELLS))
    sobol = ((net ^ rng.integers(2**_BITS, size=size + 1)) + 0.5) / 2**_BITS
    directions = special.ndtri(sobol[:, 1:])
    directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-300)
    sets, sources = list[np.ndarray](), np.zeros_like(counts)
    for count in np.unique(counts[counts > 0]):
        half, shells = count // 2, max(int(count) // 2, _SHELLS)
        versions = shells // half
        stratum, shift = (sobol[:shells, 0] * half).astype(int), np.arange(shells) // half
        # Neighbouring shells shift in opposite senses, so the shift's own error cancels.
        shell = stratum * versions + np.where(stratum % 2, shift, versions - 1 - shift)
        z = directions[:shells] * _radii(size, shells)[shell, None]
        chosen = (picks[counts == count] % 1 * versions).astype(int)
        sources[counts == count] = sum(map(len, sets)) + chosen * count
        sets.append(np.hstack([z, -z]).reshape(-1, size))
    return np.concatenate(sets), sources


def rotations(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Orthogonal matrices, uniform up to a sign that the opposite pairs make irrelevant."""
    vectors, triangle = np.linalg.qr(rng.standard_normal((count, size, size)))
    return np.asarray(vectors * np.sign(np.diagonal(triangle, axis1=1, axis2=2))[:, None])
