"""Sampling importance resampling of the population's numbers (Dosne and others 2016, 2017).

Draws from a Student t around the estimates are weighted by the likelihood, and the t is fitted to
them, until the weights are even enough.
"""

import warnings
from typing import Any

import numpy as np
import scipy

from nlme_pymc.inference.checks import ConvergenceWarning
from nlme_pymc.inference.importance.cloud import draw_cloud
from nlme_pymc.inference.trust_region import Estimate
from nlme_pymc.results.uncertainty import Sampled, Uncertainty

# Draws in a round, and the most rounds. They stop once all together are worth _ENOUGH independent ones.
_DRAWS, _MOST_ROUNDS, _ENOUGH = 500, 10, 500
_DEGREES = 6
# Each likelihood may have this Monte Carlo error in -2LL. It only makes the weights less even.
_ERROR = 0.7


def _log_likelihood(
    near: Estimate, theta: np.ndarray, size: float, rng: np.random.Generator
) -> float:
    """With the priors. The sign of a column of Omega's factor is free, so only one is counted."""
    population, state = near.population, near.state
    is_positive = (theta[population.covariance.pivots] > 0).all()
    if not is_positive or (distribution := population.valid_distribution(theta)) is None:
        return -np.inf
    proposal = state.proposal.moved(state.transport(distribution))
    return -draw_cloud(state.compiled, distribution, proposal, size, rng).minus2ll / 2


def resampled(wald: Uncertainty, near: Estimate, rng: np.random.Generator) -> Uncertainty:
    """The target is the likelihood, taken as a density in the estimator's own coordinates. Numbers
    that are unidentified stay at their estimates."""
    moving = np.flatnonzero(near.population.free)[~wald.lost]
    if not len(moving):
        return Sampled.of("sir", wald, np.tile(wald.theta, (2, 1)), np.inf)
    centre, shape = near.theta[moving], wald.unconstrained[np.ix_(~wald.lost, ~wald.lost)]
    least = near.state.proposal.least_points
    size = np.clip(near.state.size * (near.mc_error / _ERROR) ** 2, least, near.state.size)
    thetas, heights = np.empty((0, len(near.theta))), []
    proposals: list[tuple[Any, np.ndarray]] = []
    while len(proposals) < _MOST_ROUNDS:
        spreads = np.sqrt(shape.diagonal())
        standard = scipy.stats.multivariate_t(
            centre / spreads, shape / np.outer(spreads, spreads), _DEGREES
        )
        proposals.append((standard, spreads))
        new = np.tile(near.theta, (_DRAWS, 1))
        new[:, moving] = standard.rvs(_DRAWS, rng).reshape(_DRAWS, -1) * spreads
        heights += [_log_likelihood(near, theta, size, rng) for theta in new]
        thetas = np.vstack([thetas, new])
        # Every round's draws count, against the mixture of all the proposals.
        densities = [t.logpdf(thetas[:, moving] / s) - np.log(s).sum() for t, s in proposals]
        weights = scipy.special.softmax(heights - scipy.special.logsumexp(densities, axis=0))
        if (effective := 1 / (weights @ weights)) >= _ENOUGH:
            break
        trust = effective / (effective + 2 * len(moving))
        gaps = thetas[:, moving] - centre
        shape = shape + trust * (gaps.T * weights @ gaps - shape)
        centre = centre + trust * weights @ gaps
    if effective < _ENOUGH / 5:
        message = (
            f"SIR's draws are worth only {effective:.0f} independent ones. Use a profile instead."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    picks = np.searchsorted(
        np.cumsum(weights), (np.arange(4 * _ENOUGH) + rng.random()) / (4 * _ENOUGH)
    )
    return Sampled.of("sir", wald, thetas[np.minimum(picks, len(thetas) - 1)], effective)
