"""Standard errors and intervals, from an information matrix that may be singular."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from nlme_pymc.inference.checks import interval_ends
from nlme_pymc.model.population import Population
from nlme_pymc.results.likelihood import Method

# Eigenvalues below these are rounding, or the noise of differences and of Monte Carlo.
_SINGULAR = {"linearization": 1e-9, "importance": 1e-5}
_LEAST_OBSERVED = 2e-3


def _faint(directions: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The entries that take a real part in any of these directions."""
    parts = (directions * scale[:, None]) ** 2
    return np.asarray((parts / parts.sum(axis=0)).sum(axis=1) > 0.02)


def invert(
    information: np.ndarray, expected: np.ndarray, method: Method, scatter: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The inverse over the directions that the data determine, and which entries lie off them.

    ``expected`` is Fisher's information, or an approximation to it. A direction is lost if that is
    singular there, or if ``information`` or the ``scatter`` of the subjects' scores has a negligible
    share of it. Along an exact ridge no subject's likelihood changes, whatever the outcome.
    """
    diagonal = abs(np.diagonal(expected))
    scale = np.sqrt(np.where(diagonal > 0, diagonal, np.inf))
    sizes, axes = np.linalg.eigh(expected / np.outer(scale, scale))
    regular = abs(sizes) > _SINGULAR[method]
    directions = axes[:, regular] / np.sqrt(abs(sizes[regular])) / scale[:, None]
    lost = (axes[:, ~regular] ** 2).sum(axis=1) > 100 * _SINGULAR[method]
    for matrix in (information,) if scatter is None else (scatter, information):
        shares, turns = np.linalg.eigh(directions.T @ matrix @ directions)
        known = shares > _LEAST_OBSERVED
        lost |= _faint(directions @ turns[:, ~known], np.sqrt(diagonal))
        directions = directions @ turns[:, known]
    return directions / shares[known] @ directions.T, lost


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The sampling distribution of the estimates, normal on their unconstrained scales.

    Every table has NaN for the parameters that are ``unidentified``, or at a ``boundary``.
    ``relative_errors`` are the Monte Carlo errors of the standard errors, as shares of them.
    """

    method: str
    population: Population
    theta: np.ndarray
    unconstrained: np.ndarray
    lost: np.ndarray
    boundary: tuple[str, ...] = ()
    relative_errors: np.ndarray | None = None

    @property
    def names(self) -> pd.Index:
        return pd.Index(self.population.names, name="parameter")[self.population.free]

    @property
    def unidentified(self) -> list[str]:
        """The parameters that the data cannot determine."""
        return [name for name in self.names[self.lost] if name not in self.boundary]

    @property
    def _blank(self) -> np.ndarray:
        return np.asarray(self.lost | self.names.isin(self.boundary))

    @property
    def _sizes(self) -> np.ndarray:
        sizes, pivots = np.ones(len(self.theta)), self.population.covariance.pivots
        sizes[pivots] = self.theta[pivots]
        return sizes

    @cached_property
    def covariance(self) -> pd.DataFrame:
        """On the natural scales, by the delta method."""
        free = self.population.free
        steps = 1e-6 * np.diag(self._sizes)[free]
        higher, lower = (self.population.natural(self.theta + s)[:, free] for s in (steps, -steps))
        slopes = (higher - lower) / (2e-6 * self._sizes[free, None])
        matrix = slopes.T @ self.unconstrained @ slopes
        matrix[self._blank], matrix[:, self._blank] = np.nan, np.nan
        return pd.DataFrame(matrix, self.names, self.names)

    @property
    def standard_errors(self) -> pd.Series:
        return pd.Series(np.sqrt(np.diagonal(self.covariance)), self.names, name="se")

    @property
    def mc_errors(self) -> pd.Series:
        """The Monte Carlo errors of the standard errors."""
        shares = 0.0 if self.relative_errors is None else self.relative_errors
        return (self.standard_errors * shares).rename("se_mc_error")

    @property
    def correlation(self) -> pd.DataFrame:
        return self.covariance / np.outer(self.standard_errors, self.standard_errors)

    @property
    def condition_number(self) -> float:
        """The largest eigenvalue of the correlation matrix over the smallest."""
        if self.unidentified:
            return np.inf
        inner = self.correlation.loc[~self._blank, ~self._blank]
        return float(np.linalg.cond(inner)) if len(inner) else 1.0

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Rows of theta. What is unidentified stays at its estimate."""
        variances, axes = np.linalg.eigh(self.unconstrained)
        steps = np.zeros((count, len(self.theta)))
        steps[:, self.population.free] = (
            rng.normal(0, np.sqrt(abs(variances)), (count, len(axes))) @ axes.T
        )
        # Spreads are drawn on log scales. Near 0 those have no curvature, and a draw would run away.
        covariance, sigmas = self.population.covariance, self.population.error_sizes
        pivots = np.unique(covariance.pivots)
        steps[:, sigmas] = np.clip(steps[:, sigmas], -2.0, 2.0)
        steps[:, pivots] = self.theta[pivots] * np.expm1(
            np.clip(steps[:, pivots] / self.theta[pivots], -2.0, 2.0)
        )
        for step in steps:
            while self.population.penalty(self.theta + step) == np.inf:
                step /= 2
            while not covariance.is_valid(self.theta + step):
                step[covariance.places] /= 2
        return np.asarray(self.theta + steps)

    def intervals(self, prob: float = 0.95) -> pd.DataFrame:
        """Wald intervals on the unconstrained scales, so that each respects its bounds."""
        population, places = self.population, np.flatnonzero(self.population.free)
        sides = special.ndtri(interval_ends(prob))
        ends = self.theta[places, None] + np.outer(np.sqrt(np.diagonal(self.unconstrained)), sides)
        values, errors = population.natural(self.theta)[places], self.standard_errors.to_numpy()
        correlations = [k for block in population.covariance.blocks for k in block.places]
        with np.errstate(over="ignore"):
            for row, k in enumerate(places):
                if k in correlations:
                    half = sides * errors[row] / (1 - values[row] ** 2)
                    ends[row] = np.tanh(np.arctanh(values[row]) + half)
                elif population.shares and k in population.shares.places:
                    half = sides * errors[row] / (values[row] * (1 - values[row]))
                    ends[row] = special.expit(special.logit(values[row]) + half)
                elif k in population.covariance.pivots:
                    ends[row] = values[row] * np.exp(sides * errors[row] / values[row])
                else:
                    ends[row] = population.scales[k].natural(ends[row])
        ends[self._blank] = np.nan
        return pd.DataFrame(ends, self.names, ["lower", "upper"])


@dataclass(frozen=True, eq=False)
class Sampled(Uncertainty):
    """An uncertainty that is known by draws of theta, as from SIR or a bootstrap."""

    thetas: np.ndarray = field(kw_only=True)

    @classmethod
    def of(cls, method: str, like: Uncertainty, thetas: np.ndarray, effective: float) -> Self:
        """``effective`` is how many independent draws they are worth."""
        free = like.population.free
        covariance = np.cov(thetas[:, free].T).reshape(free.sum(), -1)
        errors = np.full(free.sum(), (2 * effective) ** -0.5)
        return cls(
            method, like.population, like.theta, covariance, like.lost, (), errors, thetas=thetas
        )

    @cached_property
    def _values(self) -> pd.DataFrame:
        values = self.population.natural(self.thetas)[:, self.population.free]
        return pd.DataFrame(np.where(self.lost, np.nan, values), columns=self.names)

    @cached_property
    def covariance(self) -> pd.DataFrame:
        return self._values.cov()

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.asarray(rng.choice(self.thetas, count, replace=count > len(self.thetas)))

    def intervals(self, prob: float = 0.95) -> pd.DataFrame:
        """The draws' percentiles."""
        return self._values.quantile(interval_ends(prob)).T.set_axis(["lower", "upper"], axis=1)


def with_uncertainty(
    estimates: np.ndarray, draws: np.ndarray, index: pd.Index, prob: float, name: str = "estimate"
) -> pd.DataFrame:
    flat = draws.reshape(len(draws), -1)
    lower, upper = np.quantile(flat, interval_ends(prob), axis=0)
    columns = {name: np.ravel(estimates), "se": flat.std(axis=0), "lower": lower, "upper": upper}
    return pd.DataFrame(columns, index)
