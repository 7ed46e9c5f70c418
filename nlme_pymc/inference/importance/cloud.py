"""A cloud: points for each subject with their likelihoods, to be weighed under a population."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.engine.kernels import importance
from nlme_pymc.engine.kernels.importance import N_BLOCKS
from nlme_pymc.engine.threads import Threads
from nlme_pymc.inference.gaussian import cholesky
from nlme_pymc.inference.importance.points import log_peak, rotations, standard_points
from nlme_pymc.inference.importance.proposal import Proposal
from nlme_pymc.model.distribution import PopulationDistribution


@dataclass(frozen=True, eq=False)
class Cloud:
    """``points`` has a column for each point, and subject i's begin at ``starts[i]``. Its rows are
    the random entries and then, if they were asked for, the derivatives of ``log p(y | x)`` in all
    of x. ``values`` are log-likelihoods less the proposal's log density."""

    proposal: Proposal
    starts: np.ndarray
    points: np.ndarray
    values: np.ndarray
    failed_solves: int
    threads: Threads
    n_structural: int

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def has_gradients(self) -> bool:
        return len(self.points) > self.proposal.centres.shape[2]

    def weigh(self, distribution: PopulationDistribution) -> "Weighted":
        """Only the random entries' distribution may differ from that under which it was drawn."""
        weights, totals = np.empty(len(self.values)), np.empty((len(self.counts), 2 + N_BLOCKS))
        self.threads.run(
            importance.weigh, len(totals), self.starts, self.points, self.values,
            distribution.centres, np.ascontiguousarray(distribution.inverse_root), weights, totals,
        )  # fmt: skip
        constant = np.log(np.sqrt(2 * np.pi) * np.diagonal(distribution.root, 0, 1, 2)).sum(axis=1)
        return Weighted(
            self, distribution, weights, totals[:, 0] - constant, totals[:, 1], totals[:, 2:]
        )


@dataclass(frozen=True, eq=False)
class Weighted:
    """A cloud under one distribution. ``shares`` are the weights of each subject's blocks."""

    cloud: Cloud
    distribution: PopulationDistribution
    weights: np.ndarray
    log_likelihoods: np.ndarray
    effective_sizes: np.ndarray
    shares: np.ndarray

    @cached_property
    def minus2ll(self) -> float:
        return self.distribution.objective(self.log_likelihoods)

    @cached_property
    def responsibilities(self) -> np.ndarray:
        return self.distribution.responsibilities(self.log_likelihoods)

    @cached_property
    def block_errors(self) -> np.ndarray:
        """Subjects by blocks: the squares add up to the variance of -2LL.

        Differences between two results on the same points give the variance of their difference.
        """
        errors = 2 * (self.shares - 1 / N_BLOCKS) * np.sqrt(N_BLOCKS / (N_BLOCKS - 1))
        weights = self.responsibilities[:, None] * bool(len(self.distribution.random))
        return self.distribution.by_subject(weights * errors)

    @property
    def mc_error(self) -> float:
        return float(np.linalg.norm(self.block_errors))

    @cached_property
    def sums(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean of the cloud's rows; and, for each half of a subject's points, the weighted sum of
        the products of their gaps from it, with a 1 after the last."""
        size, cloud = len(self.cloud.points), self.cloud
        means, products = (
            np.empty((len(self.shares), size)),
            np.empty((len(self.shares), 2, size + 1, size + 1)),
        )
        arguments = (cloud.starts, cloud.points, self.weights, means, products)
        cloud.threads.run(importance.moments, len(means), *arguments)
        return means, products

    @cached_property
    def standard_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """`sums` for the rows z, d and g of `importance.scores`."""
        distribution, (means, products) = self.distribution, self.sums
        r, size = len(distribution.random), distribution.means.shape[1]
        change = np.zeros((len(distribution.root), 2 * r + size + 1, r + size + 1))
        change[:, :r, :r], change[:, r : 2 * r, :r] = (
            distribution.inverse_root,
            -distribution.inverse_root,
        )
        change[:, r : 2 * r, r + distribution.random] = distribution.root.mT
        change[:, 2 * r :, r:] = np.eye(size + 1)
        gaps = np.hstack([means[:, :r] - distribution.centres, means[:, r:]])
        return np.matvec(change[:, :-1, :-1], gaps), change[:, None] @ products @ change.mT[:, None]

    @property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The conditional means and covariances of the random entries."""
        (means, products), size = self.sums, len(self.distribution.random)
        return means[:, :size], products[..., :size, :size].sum(axis=1)

    def resample(self, subjects: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Equally weighted draws: subjects by draws by random entries."""
        # Evenly spaced picks would fall in step with the quasi-random sequence.
        picks = (np.arange(count) + rng.uniform(1e-4, 1 - 1e-4, (len(subjects), count))) / count
        picks = rng.permuted(picks, axis=1)
        chosen = np.searchsorted(np.cumsum(self.weights), subjects[:, None] + picks)
        return np.moveaxis(self.cloud.points[: len(self.distribution.random), chosen], 0, -1)


def draw_cloud(
    compiled: CompiledModel, distribution: PopulationDistribution, proposal: Proposal,
    average: float, rng: np.random.Generator, *, gradients: bool = False,
) -> Weighted:  # fmt: skip
    """Draw about ``average`` points a subject from the proposals, evaluate them and weigh them."""
    n_subjects, _, size = proposal.centres.shape
    turned = rotations(n_subjects, size, rng)[:, None]
    counts = proposal.allocation(average) if size else np.ones((n_subjects, 1), int)
    totals = counts.sum(axis=1)
    standard, sources = standard_points(size, counts, rng)
    starts = np.append(0, np.cumsum(totals))
    roots = cholesky(proposal.covariances)
    log_scales = np.log(np.diagonal(roots, axis1=2, axis2=3)).sum(axis=2)
    heights = counts / totals[:, None] * np.exp(log_scales[:, :1] - log_scales)
    points, values = np.empty((size + compiled.size * gradients, starts[-1])), np.empty(starts[-1])
    parts = (
        proposal.centres,
        roots @ turned,
        np.linalg.inv(roots),
        heights,
        counts,
        standard,
        sources,
    )
    compiled.threads.run(
        importance.scatter, n_subjects, compiled.plan, distribution.segments, distribution.random,
        distribution.means, *map(np.ascontiguousarray, parts), starts, points, values,
    )  # fmt: skip
    values += np.repeat(log_scales[:, 0] - log_peak(size), totals)
    failed = np.isnan(values)
    values[failed] = -np.inf
    cloud = Cloud(
        proposal, starts, points, values, int(failed.sum()), compiled.threads, compiled.n_structural
    )
    return cloud.weigh(distribution)
