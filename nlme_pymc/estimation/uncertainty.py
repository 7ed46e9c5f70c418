"""Standard errors and intervals, from an information matrix that may be singular."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import special

from nlme_pymc.estimation.likelihood import Method
from nlme_pymc.model.population import Population

# Eigenvalues of the scaled information below these are rounding, or Monte Carlo noise.
_NIL = {"linearization": 1e-9, "importance": 2e-3}


def invert(
    information: np.ndarray, reference: np.ndarray, method: Method
) -> tuple[np.ndarray, np.ndarray]:
    """The inverse over the directions that the data determine, and which entries lie off them.

    ``reference`` is the information that each entry would have at best.
    """
    scale = np.sqrt(np.where(abs(reference) > 0, abs(reference), np.inf))
    values, vectors = np.linalg.eigh(information / np.outer(scale, scale))
    known = values > _NIL[method]
    inverse = (vectors[:, known] / values[known]) @ vectors[:, known].T / np.outer(scale, scale)
    return inverse, (vectors[:, ~known] ** 2).sum(axis=1) > 10 * _NIL[method]


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The sampling distribution of the estimates, normal on their unconstrained scales.

    Every table has NaN for the parameters that are ``unidentified``.
    """

    method: Method
    population: Population
    theta: np.ndarray
    unconstrained: np.ndarray
    lost: np.ndarray

    @property
    def names(self) -> pd.Index:
        return pd.Index(self.population.names, name="parameter")[self.population.free]

    @property
    def unidentified(self) -> list[str]:
        """The parameters that the data cannot determine."""
        return list(self.names[self.lost])

    @cached_property
    def covariance(self) -> pd.DataFrame:
        """On the natural scales, by the delta method."""
        free = self.population.free
        steps = 1e-6 * np.eye(len(free))[free]
        higher, lower = (self.population.natural(self.theta + s)[:, free] for s in (steps, -steps))
        slopes = (higher - lower) / 2e-6
        matrix = slopes.T @ self.unconstrained @ slopes
        matrix[self.lost], matrix[:, self.lost] = np.nan, np.nan
        return pd.DataFrame(matrix, self.names, self.names)

    @property
    def standard_errors(self) -> pd.Series:
        return pd.Series(np.sqrt(np.diagonal(self.covariance)), self.names, name="se")

    @property
    def correlation(self) -> pd.DataFrame:
        return self.covariance / np.outer(self.standard_errors, self.standard_errors)

    @property
    def condition_number(self) -> float:
        """The largest eigenvalue of the correlation matrix over the smallest."""
        if self.lost.any():
            return np.inf
        return float(np.linalg.cond(self.correlation)) if len(self.lost) else 1.0

    def intervals(self, prob: float = 0.95) -> pd.DataFrame:
        """Wald intervals on the unconstrained scales, so that each respects its bounds."""
        if not 0 < prob < 1:
            raise ValueError(f"The interval's probability must lie between 0 and 1, not {prob}.")
        population, places = self.population, np.flatnonzero(self.population.free)
        sides = special.ndtri(0.5 + prob / 2) * np.array([-1.0, 1.0])
        ends = self.theta[places, None] + np.outer(np.sqrt(np.diagonal(self.unconstrained)), sides)
        values, errors = population.natural(self.theta)[places], self.standard_errors.to_numpy()
        correlations = [k for block in population.covariance.blocks for k in block.places]
        with np.errstate(over="ignore"):
            for row, k in enumerate(places):
                if k in correlations:
                    half = sides * errors[row] / (1 - values[row] ** 2)
                    ends[row] = np.tanh(np.arctanh(values[row]) + half)
                else:
                    ends[row] = population.scales[k].natural(ends[row])
        ends[self.lost] = np.nan
        return pd.DataFrame(ends, self.names, ["lower", "upper"])
