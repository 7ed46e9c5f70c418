"""A population's likelihood, estimated without bias on a few points for each subject.

The points are held in standard coordinates, from which they follow each subject's conditional
distribution as the population moves. Renewing all but one, which is picked by its weight, keeps the
posterior exact for any number of points (Andrieu, Doucet and Holenstein 2010).
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from nlme_pymc.engine.kernels.importance import DEGREES
from nlme_pymc.inference.gaussian import among, cholesky, outer, symmetric
from nlme_pymc.inference.importance.objective import Sampled
from nlme_pymc.inference.importance.proposal import Proposal

# The share of points for the posterior's far tails, where subjects stray and have other modes.
_DEFENSIVE = 0.3
# The Metropolis steps of a subject's kept point, as shares of the difference of two draws.
_STRIDES = (1.0, 0.5, 0.25, 0.5, 0.25, 0.125)
# A correlation matrix with an eigenvalue below this cannot be inverted.
_SINGULAR = 1e-10


class Moments(NamedTuple):
    """A `PopulationDistribution` for each chain; or a gradient in those."""

    means: np.ndarray
    covariance: np.ndarray
    log_shares: np.ndarray


class Points(NamedTuple):
    """By chain, row and point: the standard coordinates, and their log density."""

    standard: np.ndarray
    log_densities: np.ndarray


class Frame(NamedTuple):
    """A population for each chain. In it, a point's random effects are ``shift + root @ standard``."""

    is_valid: np.ndarray
    means: np.ndarray
    omega: np.ndarray
    precision: np.ndarray
    log_shares: np.ndarray
    segments: np.ndarray
    root: np.ndarray
    shift: np.ndarray


class _Joint(NamedTuple):
    """Of data and random ``effects`` together. ``slopes`` are the likelihood's gradients in x, and
    ``pulls`` are those that the population takes off."""

    log_density: np.ndarray
    x: np.ndarray
    effects: np.ndarray
    slopes: np.ndarray
    pulls: np.ndarray


class Weighing(NamedTuple):
    """By chain. The log-likelihood is up to a constant, and each subject's ``weights`` add up to 1 over
    its rows and points."""

    log_likelihood: np.ndarray
    gradient: Moments
    x: np.ndarray
    weights: np.ndarray


class Particles:
    """``fitted`` is the importance sampler's state, whose sites and proposals serve here too.
    ``wide`` has the proposals under far larger variances."""

    def __init__(self, fitted: Sampled, wide: Proposal) -> None:
        distribution, proposal = fitted.conditioned.distribution, fitted.proposal
        self._compiled, self._site, self._random = fitted.compiled, fitted.site, distribution.random
        self.n_classes = distribution.n_classes
        self._columns = self._site.information.take(self._random, axis=2)
        self._information = among(self._site.information, self._random)
        # Where a conditional is far from normal, points that followed its site would leave its ridges.
        # So the entries that such a subject's data inform stay nearly where they are.
        held = np.diagonal(self._information, 0, 1, 2) * (proposal.n_components > 1)[:, None]
        stiffening = held[..., None] * np.eye(len(self._random))
        self._information, self._columns[:, self._random] = (self._information + stiffening,) * 2
        root, shift = self._conditioned(distribution.means, distribution.precision)
        inverse = np.linalg.inv(root)[:, None]
        centres = np.hstack([proposal.centres, wide.centres])
        self._centres = np.matvec(inverse, centres - (distribution.centres + shift)[:, None])
        self._roots = inverse @ cholesky(np.hstack([proposal.covariances, wide.covariances]))
        shares = np.hstack([proposal.shares * (1 - _DEFENSIVE), wide.shares * _DEFENSIVE])
        self._thresholds, self._whiteners = (
            shares.cumsum(axis=1)[:, :-1],
            np.linalg.inv(self._roots),
        )
        self._heights = shares * abs(np.linalg.det(self._whiteners))

    def _conditioned(
        self, means: np.ndarray, precision: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """By the sites: a root of the conditional covariance, and the shift of the conditional mean."""
        root = np.linalg.inv(cholesky(precision + self._information)).mT
        pull = self._site.slope[:, self._random] - np.vecmat(
            means - self._site.anchor, self._columns
        )
        return root, np.matvec(root, np.vecmat(pull, root))

    def _drawn(self, chains: int, count: int, rng: np.random.Generator) -> np.ndarray:
        rows, _, size = self._centres.shape
        shape = (chains, rows, count)
        parts = (rng.random((*shape, 1)) > self._thresholds[:, None]).sum(axis=-1)
        z = rng.standard_normal((*shape, size))
        z /= np.sqrt(rng.chisquare(DEGREES, (*shape, 1)) / DEGREES)
        chosen = np.arange(rows)[:, None], parts
        return np.asarray(self._centres[chosen] + np.matvec(self._roots[chosen], z))

    def _with_densities(self, standard: np.ndarray) -> Points:
        chains, rows, count, size = standard.shape
        by_row = standard.transpose(1, 3, 0, 2).reshape(rows, 1, size, chains * count)
        gaps = self._whiteners @ (by_row - self._centres[..., None])
        kernels = (1 + (gaps**2).sum(axis=2) / DEGREES) ** (-(DEGREES + size) / 2)
        logs = np.log(np.vecmat(self._heights, kernels)).reshape(rows, chains, count)
        return Points(standard, np.ascontiguousarray(logs.swapaxes(0, 1)))

    def draw(self, chains: int, count: int, rng: np.random.Generator) -> Points:
        return self._with_densities(self._drawn(chains, count, rng))

    def pick(self, weights: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """The index of one point for each chain and subject."""
        chains, rows, count = weights.shape
        totals = weights.reshape(chains, rows // self.n_classes, -1).cumsum(axis=-1)
        picks = (totals[..., :-1] < totals[..., -1:] * rng.random((*totals.shape[:2], 1))).sum(-1)
        firsts = np.arange(0, rows, self.n_classes)
        return np.arange(chains)[:, None], firsts + picks // count, picks % count

    def renewed(
        self, old: Points, weights: np.ndarray, frame: Frame, rng: np.random.Generator
    ) -> Points:
        """New points, but for one a subject, which takes Metropolis steps. Those free it from where
        the proposal seldom goes. As differences of draws, they also lead between modes."""
        kept, (chains, _, count) = self.pick(weights, rng), weights.shape
        current, rows = old.standard[kept][:, :, None], kept[1]
        frame = frame._replace(
            **{k: getattr(frame, k)[kept[:2]] for k in ("means", "root", "shift")}
        )
        ends = self._drawn(chains, len(_STRIDES) + 1, rng)[kept[:2]]
        steps = np.diff(ends, axis=2) * rng.choice([-1, 1], (*rows.shape, len(_STRIDES), 1))
        height = self._joint(frame, current, rows, gradients=False).log_density
        for k, stride in enumerate(_STRIDES):
            trial = current + stride * steps[:, :, k, None]
            found = self._joint(frame, trial, rows, gradients=False).log_density
            moves = found - height > -rng.standard_exponential(found.shape)
            current, height = (
                np.where(moves[..., None], trial, current),
                np.where(moves, found, height),
            )
        standard = self._drawn(chains, count, rng)
        standard[kept] = current[:, :, 0]
        return self._with_densities(standard)

    def frame(self, moments: Moments, segments: np.ndarray) -> Frame:
        is_valid = _is_valid(moments)
        omega = np.where(is_valid[:, None, None], moments.covariance, np.eye(len(self._random)))
        means = np.where(is_valid[:, None, None], moments.means, self._site.anchor)
        precision = np.linalg.inv(omega)
        root, shift = self._conditioned(means, precision[:, None])
        return Frame(is_valid, means, omega, precision, moments.log_shares, segments, root, shift)

    def _joint(
        self, frame: Frame, standard: np.ndarray, rows: np.ndarray, *, gradients: bool
    ) -> _Joint:
        """``rows`` are by chain."""
        effects = frame.shift[:, :, None] + standard @ frame.root.mT
        x, rows = np.repeat(frame.means[:, :, None], effects.shape[2], axis=2), rows[..., None]
        x[..., self._random] += effects
        evaluate = partial(self._compiled.evaluate, structural=gradients)
        if frame.segments.ndim == 2:
            logs, slopes = evaluate(x, rows, frame.segments)
        else:
            tables = map(np.array, frame.segments)
            logs, slopes = map(np.array, zip(*map(evaluate, x, rows, tables)))
        pulls = (_by_chain(effects) @ frame.precision).reshape(effects.shape)
        return _Joint(logs - np.vecdot(effects, pulls) / 2, x, effects, slopes, pulls)

    def weigh(self, frame: Frame, points: Points) -> Weighing:
        """A chain whose moments are those of no distribution gets a likelihood of 0."""
        random, identity = self._random, np.eye(len(self._random))
        is_valid, means, omega, precision, log_shares, _, root, shift = frame
        everyone = np.broadcast_to(np.arange(means.shape[1]), means.shape[:2])
        logs, x, effects, slopes, pulls = self._joint(
            frame, points.standard, everyone, gradients=True
        )
        chains, rows, count = logs.shape

        volumes = np.log(np.diagonal(root, 0, -2, -1)).sum(axis=-1)
        volumes += np.tile(log_shares, rows // self.n_classes)
        volumes -= np.linalg.slogdet(omega)[1][:, None] / 2
        logs += volumes[..., None] - points.log_densities
        logs = logs.reshape(chains, -1, self.n_classes * count)
        peaks = logs.max(axis=-1, keepdims=True)
        weights = np.exp(logs - peaks)
        totals = weights.sum(axis=-1, keepdims=True)
        weights = np.nan_to_num(weights / totals).reshape(chains, rows, count)
        likelihood = (peaks + np.log(totals)).sum(axis=(1, 2))

        # The chain rule, through the population's density and then through the frame.
        forces, shares = (slopes[..., random] - pulls) * weights[..., None], weights.sum(axis=-1)
        drift = np.matvec(root, np.vecmat(np.vecmat(np.ones(count), forces), root))
        of_means = np.vecmat(weights, slopes) - np.matvec(self._columns, drift)
        strain = root.mT @ (forces.mT @ points.standard) + shares[..., None, None] * identity
        strain *= np.triu(np.ones_like(identity)) - identity / 2
        through_frame = symmetric((root @ strain @ root.mT + outer(drift, shift)).sum(axis=1))
        flat = _by_chain(effects)
        spread = flat.mT @ (flat * weights.reshape(chains, -1, 1))
        of_precision = (rows // self.n_classes * omega - spread) / 2 - through_frame
        gradient = Moments(
            of_means,
            -precision @ of_precision @ precision,
            shares.reshape(chains, -1, self.n_classes).sum(axis=1),
        )
        likelihood[~(is_valid & np.isfinite(likelihood))] = -np.inf
        return Weighing(likelihood, gradient, x, weights)


def _by_chain(vectors: np.ndarray) -> np.ndarray:
    chains, rows, count, size = vectors.shape
    return vectors.reshape(chains, rows * count, size)


def _is_valid(moments: Moments) -> np.ndarray:
    spreads = np.sqrt(np.diagonal(moments.covariance, 0, 1, 2))
    correlations = moments.covariance / outer(spreads, spreads)
    is_finite = np.isfinite(
        moments.means.sum((1, 2)) + (correlations / spreads[:, None] ** 4).sum((1, 2))
    )
    least = np.linalg.eigvalsh(np.where(is_finite[:, None, None], correlations, 0.0))
    return np.asarray(is_finite & (least > _SINGULAR).all(axis=1))
