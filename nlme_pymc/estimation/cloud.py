"""A cloud: points for each subject with their likelihoods, to be weighed under any population.

A change to the random entries' means or covariance changes only the weights, exactly. A change
``d`` to a *moving* entry of ``x``, one with little or no variability, changes the likelihood
itself. Each point then slides along with it, by the amount that the subject's conditional mean
would, and its log-likelihood is continued to second order.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nlme_pymc.engine.chains import complete, data_information, precisions
from nlme_pymc.engine.kernels import importance
from nlme_pymc.engine.study import Study
from nlme_pymc.engine.threads import Threads
from nlme_pymc.estimation.curvature import curvature, step_sizes
from nlme_pymc.estimation.points import N_BLOCKS, rotations, standard_points
from nlme_pymc.model.population import Prior

NO_PAIRS = np.zeros((0, 2), dtype=int)
_FEWEST_POINTS = 64


class Proposal(NamedTuple):
    """Each subject's conditional mean and covariance, and how uneven its weights have been."""

    centre: np.ndarray
    covariance: np.ndarray
    roughness: np.ndarray


@dataclass(frozen=True, eq=False)
class Cloud:
    """``points`` and ``slopes`` have a column for each point; subject i's begin at ``starts[i]``.

    ``values`` are log-likelihoods less the proposal's log density. ``origin`` holds the moving
    entries' means when the cloud was drawn, ``slide`` the points' move for each unit of ``d``, and
    ``bends`` the negative Hessian in ``d``.
    """

    random: np.ndarray
    proposal: Proposal
    starts: np.ndarray
    points: np.ndarray
    values: np.ndarray
    moving: np.ndarray
    origin: np.ndarray
    slide: np.ndarray
    slopes: np.ndarray
    bends: np.ndarray
    failed_solves: int
    threads: Threads

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def block_starts(self) -> np.ndarray:
        offsets = np.outer(self.counts // N_BLOCKS, range(N_BLOCKS))
        return np.ravel(self.starts[:-1, None] + offsets)

    def weigh(self, prior: Prior, pairs: np.ndarray = NO_PAIRS) -> "Weighted":
        n_subjects, size = len(prior.means), len(self.random)
        moves = np.ascontiguousarray(prior.means[:, self.moving] - self.origin)
        means = prior.means[:, self.random] - np.einsum("nrm,nm->nr", self.slide, moves)
        n_features = size + len(pairs) + len(self.slopes)
        weights, totals = np.empty(len(self.values)), np.empty((n_subjects, 2))
        first, second = (
            np.empty((n_subjects, n_features)),
            np.empty((n_subjects, *[n_features] * 2)),
        )
        self.threads.run(
            importance.weigh, self.starts, self.points, self.values, self.slopes,
            np.ascontiguousarray(means), precisions(prior), moves, pairs,
            weights, totals, first, second,
        )  # fmt: skip
        pull = np.einsum("nij,nj->ni", self.bends, moves)
        first[:, n_features - len(self.slopes) :] -= pull
        extents = (pull * moves).sum(axis=1)
        constant = np.linalg.slogdet(2 * np.pi * prior.covariance)[1]
        log_likelihoods = totals[:, 0] - 0.5 * (extents + constant)
        return Weighted(self, prior, weights, log_likelihoods, totals[:, 1], first, second, extents)


@dataclass(frozen=True, eq=False)
class Weighted:
    """A cloud under one prior. ``first`` and ``second`` are the moments of the kernel's features."""

    cloud: Cloud
    prior: Prior
    weights: np.ndarray
    log_likelihoods: np.ndarray
    effective_sizes: np.ndarray
    first: np.ndarray
    second: np.ndarray
    extents: np.ndarray

    @cached_property
    def minus2ll(self) -> float:
        total = -2 * float(self.log_likelihoods.sum())
        return total if np.isfinite(total) else np.inf

    @cached_property
    def block_errors(self) -> np.ndarray:
        """Subjects by blocks: the squares add up to the variance of -2LL.

        Differences between two priors on one cloud give the variance of their difference.
        """
        if not len(self.cloud.random):
            return np.zeros((len(self.first), N_BLOCKS))
        return np.asarray(2 * (self._shares - 1 / N_BLOCKS) * np.sqrt(N_BLOCKS / (N_BLOCKS - 1)))

    @property
    def mc_error(self) -> float:
        return float(np.linalg.norm(self.block_errors))

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The conditional means and covariances of the random entries."""
        size, covariance = len(self.cloud.random), self.prior.covariance
        shift = (covariance @ self.first[:, :size, None])[..., 0]
        spread = covariance @ self.second[:, :size, :size] @ covariance
        return self.prior.means[:, self.cloud.random] + shift, 0.5 * (
            spread + spread.swapaxes(1, 2)
        )

    @cached_property
    def proposal(self) -> Proposal:
        """The conditional moments, leaning on the last proposal where few points carry them."""
        (centre, covariance), last = self.moments, self.cloud.proposal
        doubt = np.exp(-self.effective_sizes / (2 * centre.shape[1] + 2))[:, None]
        gap = last.centre - centre
        widening = last.covariance - covariance + ((1 - doubt) * gap)[:, :, None] * gap[:, None]
        roughness = np.maximum(self.cloud.counts / self.effective_sizes - 1, 0.05)
        return Proposal(centre + doubt * gap, covariance + doubt[..., None] * widening, roughness)

    def feature_errors(self, pairs: np.ndarray) -> np.ndarray:
        """Like ``block_errors``, for ``first``: subjects by blocks by features."""
        cloud, shape = self.cloud, (len(self.first), N_BLOCKS, self.first.shape[1])
        if not len(cloud.random):
            return np.zeros(shape)
        by_block: dict[str, Any] = {
            name: np.repeat(getattr(cloud, name), N_BLOCKS, axis=0)
            for name in ("origin", "slide", "bends")
        }
        blocks = replace(cloud, starts=np.append(cloud.block_starts, cloud.starts[-1]), **by_block)
        prior = self.prior._replace(means=np.repeat(self.prior.means, N_BLOCKS, axis=0))
        gaps = blocks.weigh(prior, pairs).first.reshape(shape) - self.first[:, None]
        return np.nan_to_num(gaps * self._shares[..., None] * np.sqrt(N_BLOCKS / (N_BLOCKS - 1)))

    @cached_property
    def _shares(self) -> np.ndarray:
        return np.add.reduceat(self.weights, self.cloud.block_starts).reshape(-1, N_BLOCKS)


def _allocate(roughness: np.ndarray, average: int) -> np.ndarray:
    """Powers of 2, with more points for the subjects whose weights vary most."""
    shares = np.clip(roughness / np.mean(roughness), 1 / 4, 16)
    return np.asarray(2 ** np.round(np.log2(np.maximum(average * shares, _FEWEST_POINTS))), int)


def draw_cloud(
    study: Study,
    random: np.ndarray,
    prior: Prior,
    proposal: Proposal,
    average: int,
    moving: np.ndarray,
    rng: np.random.Generator,
) -> Cloud:
    """Draw about ``average`` points a subject from Student t proposals, and evaluate them."""
    n_subjects, size = proposal.centre.shape
    turned = rotations(n_subjects, size, rng)
    counts = _allocate(proposal.roughness, average) if size else np.ones(n_subjects, int)
    distinct, which = np.unique(counts, return_inverse=True)
    starts = np.concatenate([[0], np.cumsum(counts)])
    roots = np.linalg.cholesky(proposal.covariance * (1 + 1e-10 * np.eye(size)))
    structural = bool((moving < study.n_structural).any())
    kept = np.arange(study.size) if structural else moving
    points, values = np.empty((size, starts[-1])), np.empty(starts[-1])
    slopes = np.empty((len(kept), starts[-1]))
    study.threads.run(
        importance.scatter, study.plan, prior.segments, random,
        complete(prior.means, random, proposal.centre), roots @ turned,
        standard_points(size, distinct, rng), (np.cumsum(distinct) - distinct)[which], starts,
        structural, kept, points, values, slopes,
    )  # fmt: skip
    values += np.repeat(np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(axis=1), counts)
    failed = np.isnan(values)
    values[failed] = -np.inf
    cloud = Cloud(
        random, proposal, starts, points, values, kept, prior.means[:, kept],
        np.zeros((n_subjects, size, len(kept))), slopes, np.zeros((n_subjects, *[len(kept)] * 2)),
        int(failed.sum()), study.threads,
    )  # fmt: skip
    return _continued(cloud, study, prior, moving, rng) if len(moving) else cloud


def _slides(weighted: Weighted, moving: np.ndarray) -> np.ndarray:
    """The move of the points that makes their scores for ``moving`` vary least.

    The gradient of a conditional density has mean 0, so this is a control variate.
    """
    random, size = weighted.cloud.random, len(weighted.cloud.random)
    features = np.eye(weighted.first.shape[1])
    gradient = features[size + random] - features[:size]
    scores = features[size:].copy()
    scores[random] = features[:size]
    left = gradient @ weighted.second
    spread = left @ gradient.T * (1 + 1e-8 * np.eye(size)) + 1e-8 * precisions(weighted.prior)
    return np.asarray(-np.linalg.solve(spread, left @ scores[moving].T))


def _continued(
    cloud: Cloud, study: Study, prior: Prior, moving: np.ndarray, rng: np.random.Generator
) -> Cloud:
    """Add what continues the likelihood in the moving entries, from a resample of the points."""
    weighted, random, n_subjects = cloud.weigh(prior), cloud.random, len(prior.means)
    if weighted.minus2ll == np.inf:
        return cloud
    directions = np.tile(np.eye(study.size)[:, moving], (n_subjects, 1, 1))
    slopes, slides = cloud.slopes, bool((moving < study.n_structural).any())
    if slides:
        directions[:, random] = _slides(weighted, moving)
        parts = zip(directions, np.split(slopes, cloud.starts[1:-1], axis=1), strict=True)
        slopes = np.concatenate([direction.T @ part for direction, part in parts], axis=1)
    count = int(np.clip(cloud.counts.mean() / 32, 4, 64)) if len(random) else 1
    # Evenly spaced picks would fall in step with the quasi-random sequence.
    picks = (np.arange(count) + rng.uniform(1e-6, 1 - 1e-6, (n_subjects, count))) / count
    quantiles = np.arange(n_subjects)[:, None] + picks
    chosen = np.searchsorted(np.cumsum(weighted.weights), quantiles)
    x = complete(prior.means, random, np.moveaxis(cloud.points[:, chosen], 0, -1))
    sizes = np.full(len(moving), 1e-4)
    if slides:
        sizes = step_sizes(data_information(study, x[:, 0], prior.segments), prior.means)[moving]
    steps = (directions * sizes).swapaxes(1, 2)
    bends = curvature(study, x, prior.segments, steps, structural=slides)[2] / np.outer(
        sizes, sizes
    )
    return replace(
        cloud,
        moving=moving,
        origin=prior.means[:, moving],
        slide=directions[:, random],
        slopes=np.ascontiguousarray(slopes),
        bends=bends,
    )
