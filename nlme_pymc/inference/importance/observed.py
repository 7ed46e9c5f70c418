"""The observed information of the exact likelihood.

The means of random entries have theirs in W. The other rows are differences of the score on fixed
points, which need solving again only for a number that moves an entry with no variance.
"""

from collections.abc import Callable

import numpy as np

from nlme_pymc.inference.derivatives import Derivatives
from nlme_pymc.inference.gaussian import Conditioned, symmetric
from nlme_pymc.inference.importance.cloud import Weighted
from nlme_pymc.inference.importance.scores import INFORMED, expand, find_jumps, informed_directions
from nlme_pymc.inference.surrogate import POOR, Newton
from nlme_pymc.inference.trust_region import Estimate
from nlme_pymc.model.distribution import PopulationDistribution

type Sampling = Callable[[PopulationDistribution], Weighted]

# In standard errors: long enough to smooth over a solver's error, and short enough to be a tangent.
_STEP = 0.02


def _differenced(
    near: Estimate, conditioned: Conditioned, information: np.ndarray, places: np.ndarray,
    sample: Sampling,
) -> np.ndarray:  # fmt: skip
    """``information``, with new rows and columns for these places in theta."""
    population, positions = near.population, np.searchsorted(near.derivatives.places, places)
    if not len(places):
        return information
    first = sample(conditioned.distribution)
    jumps, rows = find_jumps(first), []
    score = near.derivatives.score(expand(first, conditioned, jumps)[0])
    lengths = _STEP / np.sqrt(np.diagonal(near.information) + near.scales.units**-2)
    for place, length in zip(places, lengths[positions], strict=True):
        direction = np.arange(len(near.theta)) == place
        if population.valid_distribution(near.theta + length * direction) is None:
            length = -length
        distribution = population.distribution(theta := near.theta + length * direction)
        moved = expand(
            sample(distribution), Conditioned(conditioned.data_information, distribution), jumps
        )[0]
        rows.append((score - Derivatives(population, theta).score(moved)) / length)
    information = information.copy()
    information[positions], information[:, positions] = rows, np.transpose(rows)
    return symmetric(information)


def observed_information(
    near: Estimate, weighted: Weighted, conditioned: Conditioned, solve: Sampling
) -> np.ndarray:
    """``solve`` evaluates the same points under any distribution."""
    population = near.population
    information = near.derivatives.observed_information(expand(weighted, conditioned)[0])
    information = _differenced(
        near, conditioned, information, population.spread_places, weighted.cloud.weigh
    )
    return _differenced(near, conditioned, information, population.shared_places(near.theta), solve)


def lacking_curvature(near: Estimate, weighted: Weighted, conditioned: Conditioned) -> np.ndarray:
    """What the weights show beyond the surrogate's own Hessian. They can show it for the means, and
    for the variances that stand alone and that the data inform."""
    covariance, places = near.population.covariance, near.derivatives.places
    faint = np.diagonal(informed_directions(conditioned)) < 1 - INFORMED
    correlated = [covariance.pivots[block.dimensions] for block in covariance.blocks]
    spreads = np.intersect1d(
        np.setdiff1d(covariance.pivots, np.concatenate([covariance.pivots[faint], *correlated])),
        places,
    )
    exact = near.derivatives.observed_information(expand(weighted, conditioned)[0])
    exact = _differenced(near, conditioned, exact, spreads, weighted.cloud.weigh)
    measured = np.isin(places, np.append(spreads, np.setdiff1d(places, covariance.places)))
    kept, lacking = np.ix_(measured, measured), np.zeros_like(exact)
    fisher = Newton(near.information[kept], near.scales.units[measured])
    normal = near.derivatives.observed_information(near.expansion)[kept]
    # The measurement is noisy, so it is believed only up to calling the surrogate poor.
    lacking[kept] = fisher.limited(exact[kept], POOR, 1 / POOR) - normal
    return lacking
