"""Estimates at the edge of what a model allows: a variance or a rate of 0, or a singular block."""

import numpy as np

from nlme_pymc.inference.surrogate import VISIBLE
from nlme_pymc.inference.trust_region import Estimate

# The information, on a log or logit scale, below which a number has run off towards an end of it:
# a standard error of 2 even if all the others were known.
_RUN_OFF = 0.25


def at_boundary(near: Estimate, theta: np.ndarray) -> tuple[str, ...]:
    """The names of the free numbers that are at a boundary at ``theta``."""
    population, covariance = near.population, near.population.covariance
    values, visible = population.natural(theta), near.scales.visible
    flagged = np.zeros(len(theta), bool)
    information = np.full(len(theta), np.inf)
    information[population.free] = np.diagonal(near.information)
    flagged[population.free] = information[population.free] * near.scales.units**2 < _RUN_OFF
    flagged &= np.isfinite(population.ranges).any(axis=1)
    flagged[covariance.pivots] = values[covariance.pivots] < visible
    flagged[population.error_sizes] |= (
        theta[population.error_sizes] <= near.scales.least_sigmas + VISIBLE
    )
    for block in covariance.blocks:
        # A block is singular if some member adds nothing of its own to those before it.
        rows, columns = block.entries
        own = np.linalg.cholesky(covariance.matrix(theta)).diagonal()
        least = np.where(visible > 0, visible, VISIBLE * values[covariance.pivots])
        open_ends = ~flagged[covariance.pivots[rows]] & ~flagged[covariance.pivots[columns]]
        flagged[block.places] = (own < least)[rows] & open_ends
    flagged[population.penalty.at_ends(near.theta, information)] = True
    return tuple(name for name, is_at in zip(population.names, flagged & population.free) if is_at)
