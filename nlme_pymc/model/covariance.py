"""The covariance of the random effects: ``Omega = F C F'``, with F and C linear in theta.

A free block is its Cholesky factor in F, as in lme4, so a variance of 0 and a singular block lie at
ordinary values of theta. A block with a fixed number has its standard deviations on the diagonal of
F, and its correlations in C.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.model import graph

# Correlations are shrunk by this much, so that even a singular block can be inverted.
_JITTER = 1e-8
# Rounding can take a nearly singular block past singular. This much less correlation undoes that.
INSIDE = 1 - 1e-12


@dataclass(frozen=True)
class Block:
    """Correlated dimensions, and for each pair below the diagonal its place in ``theta``.

    ``free_correlations`` is whether all of those are estimated, and ``is_factor`` whether the
    standard deviations are too. ``repeats`` are the dimensions of the block on later occasions.
    """

    dimensions: np.ndarray
    places: np.ndarray
    free_correlations: bool
    is_factor: bool
    repeats: Iterable[np.ndarray] = ()

    @property
    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column in Omega of each of ``places``."""
        rows, columns = np.tril_indices(len(self.dimensions), -1)
        return self.dimensions[rows], self.dimensions[columns]


@dataclass(frozen=True)
class Covariance:
    """``pivots`` gives the place in ``theta`` of each diagonal entry of F. A parameter's occasions
    share one."""

    pivots: np.ndarray
    blocks: Sequence[Block]

    @cached_property
    def places(self) -> np.ndarray:
        return np.unique(np.concatenate([self.pivots, *(block.places for block in self.blocks)]))

    @cached_property
    def _units(self) -> tuple[np.ndarray, np.ndarray]:
        """What one unit of each of ``places`` adds to F, and to C."""
        size = len(self.pivots)
        of_factor, of_correlation = np.zeros((2, len(self.places), size, size))
        of_factor[np.searchsorted(self.places, self.pivots), range(size), range(size)] = 1.0
        for block in self.blocks:
            target = of_factor if block.is_factor else of_correlation
            for dimensions in (block.dimensions, *block.repeats):
                entries = replace(block, dimensions=dimensions).entries
                target[(np.searchsorted(self.places, block.places), *entries)] = 1.0
        return of_factor, of_correlation + of_correlation.mT

    @cached_property
    def rows(self) -> np.ndarray:
        """For each of ``places``, a row of F that it is in; -1 for a correlation in C."""
        used = self._units[0].any(axis=2)
        return np.where(used.any(axis=1), used.argmax(axis=1) if used.size else 0, -1)

    @cached_property
    def pairs(self) -> np.ndarray:
        """The entries on and below the diagonal that can be other than 0."""
        return np.argwhere(np.tril(np.add(*self._units).any(axis=0)))

    @cached_property
    def of_natural(self) -> "Covariance":
        """The same matrix, from standard deviations and correlations: the numbers that have priors."""
        return Covariance(self.pivots, [replace(block, is_factor=False) for block in self.blocks])

    @cached_property
    def _sources(self) -> tuple[np.ndarray, np.ndarray]:
        """For each entry of F and of C, its place in theta, and 1 if it has one at all."""
        units = np.stack(self._units, axis=-1)
        return (units.T @ self.places).T.astype(int), units.sum(axis=0)

    @cached_property
    def _identity(self) -> np.ndarray:
        return np.eye(len(self.pivots))

    def _parts(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        places, used = self._sources
        both = theta[..., places] * used
        return both[..., 0], both[..., 1] + self._identity

    def matrix(self, theta: Tensor) -> Tensor:
        """The matrix, from a tensor or an array, over any leading axes."""
        return graph.covariance(*self._parts(theta)) * (1 - _JITTER * (1 - self._identity))

    def slopes(self, theta: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The derivatives in ``places``, on the first axis."""
        which = np.searchsorted(self.places, places)
        changes = [unit[which] for unit in self._units]
        return np.asarray(graph.covariance_change(*self._parts(theta), *changes))

    def curvature(self, theta: np.ndarray, weights: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The second derivatives of ``trace(weights @ Omega) / 2`` that come from F."""
        of_factor = self._units[0][np.searchsorted(self.places, places)]
        changes = graph.factor_gradient_change(*self._parts(theta), weights / 2, of_factor)
        flat = len(places), weights.size
        return np.asarray(of_factor.reshape(flat) @ changes.reshape(flat).T)

    def is_valid(self, theta: np.ndarray) -> bool:
        """Only a block with a fixed number has values that give no covariance matrix."""
        limited = [self.pivots[block.dimensions] for block in self.blocks if not block.is_factor]
        if not limited:
            return True
        positive = (theta[np.concatenate(limited)] > 0).all()
        return bool(positive and np.linalg.eigvalsh(self._parts(theta)[1])[0] > 0)

    def with_least_pivots(self, theta: np.ndarray, least: np.ndarray) -> np.ndarray:
        """theta with F's diagonal at ``least`` or more. A column's sign does not show in Omega."""
        theta, signs = theta.copy(), np.where(theta[self.pivots] < 0, -1.0, 1.0)
        for block in self.blocks:
            theta[block.places] *= signs[block.entries[1]] if block.is_factor else 1.0
        theta[self.pivots] = np.maximum(abs(theta[self.pivots]), least)
        return theta

    def natural(self, theta: np.ndarray) -> np.ndarray:
        """theta with standard deviations and correlations in place of F's entries."""
        values, matrix = theta.copy(), graph.covariance(*self._parts(theta))
        sd = values[..., self.pivots] = np.sqrt(np.diagonal(matrix, 0, -2, -1))
        for block in self.blocks:
            if block.is_factor:
                rows, columns = block.entries
                values[..., block.places] = matrix[..., rows, columns] / np.maximum(
                    sd[..., rows] * sd[..., columns], 1e-300
                )
        return values

    def correlation(self, block: Block, values: np.ndarray) -> np.ndarray:
        """A block's correlation matrix, from natural ``values``."""
        lower = np.zeros((len(block.dimensions),) * 2)
        lower[np.tril_indices(len(lower), -1)] = values[block.places]
        return lower + lower.T + np.eye(len(lower))

    def from_natural(self, values: np.ndarray) -> np.ndarray:
        theta = values.copy()
        for block in self.blocks:
            if block.is_factor:
                pivots = self.pivots[block.dimensions]
                factor = values[pivots, None] * np.linalg.cholesky(self.correlation(block, values))
                theta[pivots] = np.diagonal(factor)
                theta[block.places] = factor[np.tril_indices(len(factor), -1)]
        return theta
