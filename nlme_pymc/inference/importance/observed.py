"""The observed information of the exact likelihood, with its Monte Carlo error.

The means of random entries have theirs in W, and the variances in differences of the score on a
reweighted cloud. A number that moves an entry with no variance needs the model solved again.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nlme_pymc.inference.derivatives import Derivatives
from nlme_pymc.inference.gaussian import Conditioned, among, symmetric
from nlme_pymc.inference.importance.cloud import Weighted
from nlme_pymc.inference.importance.scores import (
    INFORMED,
    expand,
    find_jumps,
    informed_directions,
)
from nlme_pymc.inference.surrogate import POOR, Newton
from nlme_pymc.inference.trust_region import Estimate
from nlme_pymc.model.distribution import PopulationDistribution

type Sampling = Callable[[PopulationDistribution], Weighted]

# In standard errors: long enough to smooth over a solver's error, and short enough to be a tangent.
_STEP = 0.02
# The subjects' errors are pooled into this many independent parts, to save memory.
_PARTS = 32


def _pooled(by_subject: np.ndarray) -> np.ndarray:
    firsts = np.unique(np.arange(_PARTS) * len(by_subject) // _PARTS)
    return np.add.reduceat(by_subject, firsts)


class Information(NamedTuple):
    """A matrix, and independent ``errors`` whose sum is a draw of its Monte Carlo error."""

    matrix: np.ndarray
    errors: np.ndarray

    @property
    def stacked(self) -> np.ndarray:
        return np.concatenate([self.matrix[None], self.errors])


def _differences(
    near: Estimate, conditioned: Conditioned, directions: np.ndarray, sample: Sampling
) -> Iterator[np.ndarray]:
    """The information times each of ``directions``, with the parts of its error beneath."""
    population, jumps = near.population, None

    def score(theta: np.ndarray) -> np.ndarray:
        nonlocal jumps
        weighted, derivatives = (
            sample(population.distribution(theta)),
            Derivatives(population, theta),
        )
        jumps = find_jumps(weighted) if jumps is None else jumps
        moved = Conditioned(conditioned.data_information, weighted.distribution)
        expansion, errors = expand(weighted, moved, jumps)
        return np.vstack(
            [derivatives.score(expansion), _pooled(derivatives.score_errors(expansion, errors))]
        )

    first = score(near.theta) if len(directions) else None
    for direction in directions:
        step, length = np.zeros(len(near.theta)), _STEP
        step[population.free] = direction
        while population.valid_distribution(near.theta + length * step) is None:
            length = -length / 2
        yield (first - score(near.theta + length * step)) / length


def _by_weights(
    near: Estimate, weighted: Weighted, conditioned: Conditioned, places: np.ndarray
) -> np.ndarray:
    """`Information.stacked`, with differences of the reweighted cloud for these places in theta."""
    (expansion, errors), derivatives = expand(weighted, conditioned), near.derivatives
    of_means = _pooled(derivatives.mean_informations(expansion, errors.information))
    stacked = Information(derivatives.observed_information(expansion), of_means).stacked
    positions = np.searchsorted(derivatives.places, places)
    if len(positions):
        sizes = np.sqrt(abs(np.diagonal(near.information)) + near.scales.units**-2)[positions, None]
        directions = np.eye(len(derivatives.places))[positions] / sizes
        rows = (
            np.stack([*_differences(near, conditioned, directions, weighted.cloud.weigh)], 1)
            * sizes
        )
        stacked[:, positions], stacked[:, :, positions] = rows, rows.mT
    return symmetric(stacked)


class Measurement:
    """Each call measures the information anew, in part, and gives it in a basis where the parts cannot
    spoil each other: the numbers with no random effect move along their profiles, by Fisher's
    information. A ridge is then measured as such, and not as a difference of large numbers."""

    def __init__(self, near: Estimate) -> None:
        self._near, population = near, near.population
        self.is_solved = np.isin(near.derivatives.places, population.shared_places(near.theta))
        order, units = np.argsort(self.is_solved, kind="stable"), near.scales.units
        sizes, axes = np.linalg.eigh(near.information * np.outer(units, units))
        fisher = axes * (abs(sizes) + 1 + 1e-12 * sizes.max(initial=0)) @ axes.T
        profiles = np.empty_like(fisher)
        profiles[np.ix_(order, order)] = np.linalg.inv(np.linalg.cholesky(among(fisher, order))).T
        self._basis = np.where(self.is_solved, profiles * units[:, None], np.eye(len(units)))

    def by_weights(self, weighted: Weighted, conditioned: Conditioned) -> np.ndarray:
        """The block of the random entries' means and variances."""
        stacked = _by_weights(
            self._near, weighted, conditioned, self._near.population.spread_places
        )
        return np.asarray(stacked * np.outer(~self.is_solved, ~self.is_solved))

    def by_solving(self, conditioned: Conditioned, solve: Sampling) -> np.ndarray:
        """The other rows and columns. ``solve`` carries the same points to any distribution."""
        parts = len(_pooled(self._near.score_errors))
        stacked, solved = np.zeros((1 + parts, *self._basis.shape)), self.is_solved
        for k, row in zip(
            np.flatnonzero(solved),
            _differences(self._near, conditioned, self._basis.T[solved], solve),
        ):
            stacked[:, k] = row @ self._basis * np.where(solved, 1.0, 2.0)
        return symmetric(stacked)

    def information(self, stacked: np.ndarray) -> Information:
        """In the free entries of theta."""
        inverse = np.linalg.inv(self._basis)
        matrix, *errors = inverse.T @ stacked @ inverse
        return Information(matrix, np.array(errors))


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
    exact = _by_weights(near, weighted, conditioned, spreads)[0]
    measured = np.isin(places, np.append(spreads, np.setdiff1d(places, covariance.places)))
    kept, lacking = np.ix_(measured, measured), np.zeros_like(exact)
    fisher = Newton(near.information[kept], near.scales.units[measured])
    normal = near.derivatives.observed_information(near.expansion)[kept]
    # The measurement is noisy, so it is believed only up to calling the surrogate poor.
    lacking[kept] = fisher.limited(exact[kept], POOR, 1 / POOR) - normal
    return lacking
