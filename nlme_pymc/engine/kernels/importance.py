"""Importance sampling: evaluate each subject's points, and weigh them under any prior."""

import math

import numpy as np

from nlme_pymc.compiler.native import helper, kernel, reduction
from nlme_pymc.compiler.pointers import Pointer, at, floats, keep, record
from nlme_pymc.engine.kernels.likelihood import PLAN, log_likelihood


@kernel
def scatter(
    first: int, stride: int, plan_address: int, segments: np.ndarray, random: np.ndarray,
    centres: np.ndarray, roots: np.ndarray, standard: np.ndarray, sources: np.ndarray,
    starts: np.ndarray, structural: bool, kept: np.ndarray,
    points: np.ndarray, values: np.ndarray, slopes: np.ndarray,
) -> None:  # fmt: skip
    """Evaluate subject i at ``centres[i] + roots[i] @ z``, for rows of ``standard`` from
    ``sources[i]`` on. A row ends with its log density, which is taken off the log-likelihood.
    ``slopes`` gets the entries ``kept`` of the gradient."""
    plan, n, size = record(plan_address, PLAN), len(random), centres.shape[1]
    memory = np.empty(2 * size + plan.work_size)
    x, gradient, work = floats(memory), at(floats(memory), size), at(floats(memory), 2 * size)
    for subject in range(first, len(centres), stride):
        for k in range(size):
            x[k] = centres[subject, k]
        for m in range(starts[subject], starts[subject + 1]):
            z = at(floats(standard), (sources[subject] + m - starts[subject]) * (n + 1))
            for i in range(n):
                value = centres[subject, random[i]]
                for j in range(n):
                    value += roots[subject, i, j] * z[j]
                x[random[i]] = points[i, m] = value
            value = log_likelihood(plan, subject, x, floats(segments), structural, gradient, work)
            values[m] = value - z[n]
            for k in range(len(kept)):
                slopes[k, m] = gradient[kept[k]] if value > -math.inf else 0.0
    keep(memory)


@reduction
def dot(left: Pointer, right: Pointer, count: int) -> float:
    total = 0.0
    for m in range(count):
        total += left[m] * right[m]
    return total


@helper
def _shifted(out: Pointer, factor: float, source: Pointer, shift: float, count: int) -> None:
    for m in range(count):
        out[m] += factor * (source[m] - shift)


@helper
def _normalise(weights: Pointer, count: int) -> float:
    """Turn log weights into weights that sum to 1, and give the log of their mean."""
    largest, total = -math.inf, 0.0
    for m in range(count):
        if weights[m] > largest:
            largest = weights[m]
    for m in range(count):
        weights[m] = math.exp(weights[m] - largest) if weights[m] > largest - 40.0 else 0.0
        total += weights[m]
    for m in range(count):
        weights[m] /= total
    return largest + math.log(total / count)


@kernel
def weigh(
    first: int, stride: int, starts: np.ndarray, points: np.ndarray, values: np.ndarray,
    slopes: np.ndarray, means: np.ndarray, precisions: np.ndarray, moves: np.ndarray,
    pairs: np.ndarray, weights: np.ndarray, totals: np.ndarray, first_moments: np.ndarray,
    second_moments: np.ndarray,
) -> None:  # fmt: skip
    """Weigh each subject's points by a normal prior, and by ``slopes`` times ``moves``.

    ``totals`` gets the log mean weight and the effective sample size. The moments (a mean and a
    covariance) are those of the features: ``u = precision @ (point - mean)``, the products of
    ``pairs`` of u, and the slopes.
    """
    n, total_count, n_features = points.shape[0], points.shape[1], first_moments.shape[1]
    most = 0
    for subject in range(len(means)):
        most = max(most, starts[subject + 1] - starts[subject])
    memory = np.empty((n_features + 1) * most)
    for subject in range(first, len(means), stride):
        start, count = starts[subject], starts[subject + 1] - starts[subject]
        weight, features = at(floats(weights), start), floats(memory)
        own, product = at(floats(points), start), at(features, n_features * count)
        for m in range(count):
            weight[m] = at(floats(values), start)[m]
        for m in range(n_features * count):
            features[m] = 0.0
        for i in range(n):
            u, row, centre = at(features, i * count), at(own, i * total_count), means[subject, i]
            for j in range(n):
                factor = precisions[subject % len(precisions), i, j]
                if factor != 0.0:
                    _shifted(u, factor, at(own, j * total_count), means[subject, j], count)
            for m in range(count):
                weight[m] -= 0.5 * u[m] * (row[m] - centre)
        for k in range(len(pairs)):
            out = at(features, (n + k) * count)
            left, right = at(features, pairs[k, 0] * count), at(features, pairs[k, 1] * count)
            for m in range(count):
                out[m] = left[m] * right[m]
        for k in range(len(slopes)):
            row = at(floats(slopes), k * total_count + start)
            _shifted(at(features, (n + len(pairs) + k) * count), 1.0, row, 0.0, count)
            _shifted(weight, moves[subject, k], row, 0.0, count)
        totals[subject, 0] = _normalise(weight, count)
        totals[subject, 1] = 1.0 / dot(weight, weight, count)
        for i in range(n_features):
            row = at(features, i * count)
            centre = first_moments[subject, i] = dot(weight, row, count)
            for m in range(count):
                row[m] -= centre
                product[m] = weight[m] * row[m]
            for j in range(i + 1):
                covariance = dot(product, at(features, j * count), count)
                second_moments[subject, i, j] = second_moments[subject, j, i] = covariance
    keep(memory)
