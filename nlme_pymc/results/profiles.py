"""Likelihood profiles: how far -2LL rises as one number is held away and the others are fitted again."""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from nlme_pymc.inference.checks import (
    NUMERICAL_FAILURES,
    ConvergenceWarning,
    EstimationError,
    interval_ends,
)
from nlme_pymc.inference.estimator import Estimator
from nlme_pymc.inference.solution import Solution, Stream, generator
from nlme_pymc.inference.surrogate import SURE
from nlme_pymc.model.parameters import IDENTITY, Scale, scale_between
from nlme_pymc.model.population import Population
from nlme_pymc.results.uncertainty import Uncertainty

# An end is found when the root of the rise is this close to its goal; and the most fits for one.
_CLOSE, _MOST_FITS = 0.1, 8
# A profile that stays flat is followed for this many units of a log or logit scale, or this many
# standard errors of another. An omega is followed down to this share of its standard error.
_FARTHEST, _NEAR_ZERO = 10.0, 0.01


def _feasible(population: Population, values: np.ndarray, held: int = -1) -> np.ndarray:
    """theta, with the free correlations and shares but ``held`` shrunk until they can hold together."""
    values, blocks = values.copy(), population.covariance.blocks
    shares = population.shares.places if population.shares else np.zeros(0, int)
    joint = np.concatenate([shares, *(block.places for block in blocks)])
    joint = joint[population.free[joint] & (joint != held)]
    for _ in range(100):
        matrices = (population.covariance.correlation(block, values) for block in blocks)
        if values[shares].sum() < 1 and all(np.linalg.eigvalsh(each)[0] > 0 for each in matrices):
            return population.unconstrained(dict(zip(population.names, values)))
        values[joint] *= 0.95
    raise EstimationError("The fixed correlations or shares rule this value out.")


class Side:
    """One number's profile on one side of its estimate: the roots of the rise in -2LL at some distances
    on ``scale``, which are nearly in proportion."""

    def __init__(
        self, wald: Uncertainty, estimator: Estimator, solution: Solution, place: int, sign: int
    ) -> None:
        population = estimator.population
        self._estimator, self._solution, self._place, self._sign = estimator, solution, place, sign
        is_spread = place in population.covariance.pivots
        self._scale: Scale = IDENTITY if is_spread else scale_between(*population.ranges[place])
        self._values = population.natural(solution.theta)
        self._centre = float(self._scale.transformed(self._values[place]))
        self._error = self._first_error(wald, int(population.free[:place].sum()))
        self._limit = _FARTHEST * (self._error if self._scale == IDENTITY else 1.0)
        if is_spread:
            self._limit = self._centre - _NEAR_ZERO * self._error if sign < 0 else np.inf
        elif self._scale != IDENTITY:
            self._limit -= min(sign * self._centre, _FARTHEST) * (
                self._scale.family == "logitnormal"
            )
        self.points, self._starts = {0.0: 0.0}, {0.0: solution}

    def _first_error(self, wald: Uncertainty, position: int) -> float:
        value, error = self._values[self._place], wald.standard_errors.iloc[position]
        if self._scale != IDENTITY:
            lower, upper = self._scale.lower, self._scale.upper
            return float(np.fmin(error * (1 / (value - lower) + 1 / (upper - value)), 1.0))
        return (
            float(np.sqrt(wald.unconstrained[position, position]) if np.isnan(error) else error)
            or 1.0
        )

    def value(self, distance: float) -> float:
        """An infinite distance gives the end of the number's range."""
        if distance == np.inf:
            return float(self._estimator.population.ranges[self._place, (self._sign + 1) // 2])
        return float(self._scale.natural(self._centre + self._sign * distance))

    def _root(self, distance: float) -> float:
        """From the nearest fit so far. It is infinite where the model cannot be fitted."""
        whole = self._estimator.population
        name = whole.names[self._place]
        nearest = min(self._starts, key=lambda known: abs(known - distance))
        start = self._starts[nearest]
        values = whole.natural(start.theta)
        values[self._place] = self.value(distance)
        try:
            inside = whole.model_at(_feasible(whole, values, self._place))
            held = whole.under(inside.fix(name))
            rng = generator(start.seed, Stream.SEARCH, self._place, len(self.points))
            centres = whole.distribution(start.theta).centres
            found = replace(self._estimator, population=held).finish(
                held.start, start.proposal, rng, centres
            )
        except NUMERICAL_FAILURES:
            return np.inf
        theta = whole.nearest(dict(zip(held.names, held.natural(found.theta))))
        rise = found.minus2ll - found.penalty + whole.penalty(theta) - self._solution.minus2ll
        if rise < -1 - SURE * np.linalg.norm(found.block_errors):
            message = (
                f"With {name} at {self.value(distance):.4g}, -2LL is {-rise:.1f} below the fit's."
            )
            warnings.warn(
                f"{message} Fit again from there, or with starts=.",
                ConvergenceWarning,
                stacklevel=2,
            )
        if np.isfinite(rise):
            self._starts[distance] = replace(found, theta=theta)
        return float(np.sqrt(max(rise, 0.0)))

    def _guess(self, goal: float) -> float:
        below = max((d for d, root in self.points.items() if root < goal), default=0.0)
        above = min(
            (d for d, root in self.points.items() if root >= goal and d > below), default=None
        )
        if above is None:
            return (
                goal * self._error
                if not below
                else below * goal / max(self.points[below], goal / 3)
            )
        low, high = self.points[below], self.points[above]
        return below + (above - below) * (0.5 if high == np.inf else (goal - low) / (high - low))

    def distance(self, goal: float) -> float:
        """Where the root of the rise reaches ``goal``; infinite if it does not."""
        for _ in range(_MOST_FITS):
            if any(d and abs(root - goal) < _CLOSE for d, root in self.points.items()):
                break
            if self._limit <= 0 or self.points.get(self._limit, np.inf) < goal:
                return np.inf
            distance = min(self._guess(goal), self._limit)
            self.points[distance] = self._root(distance)
        distance = self._guess(goal)
        return distance if distance < self._limit else np.inf

    def at_roots(self, roots: np.ndarray) -> np.ndarray:
        """The values at these roots, with the profile taken as straight through its end at 95%."""
        goal = special.ndtri(0.975)
        distances = np.minimum(roots / goal * min(self.distance(goal), self._limit), self._limit)
        return np.asarray(self._scale.natural(self._centre + self._sign * np.maximum(distances, 0)))


@dataclass(frozen=True, eq=False)
class Profiled(Uncertainty):
    """An interval holds the values that a likelihood ratio test accepts. A standard error is that which
    would give a 95% interval so wide. The correlations are those of the observed information."""

    sides: list[tuple[Side, Side]] = field(kw_only=True)
    wald: Uncertainty = field(kw_only=True)

    @classmethod
    def of(cls, wald: Uncertainty, estimator: Estimator, solution: Solution) -> Self:
        sides = [
            (Side(wald, estimator, solution, place, -1), Side(wald, estimator, solution, place, 1))
            for place in np.flatnonzero(wald.population.free).tolist()
        ]
        fields = (wald.population, wald.theta, wald.unconstrained, wald.lost, wald.boundary)
        return cls("profile", *fields, sides=sides, wald=wald)

    def intervals(self, prob: float = 0.95) -> pd.DataFrame:
        """An end that the data do not give is that of the number's range."""
        goal = special.ndtri(interval_ends(prob)[1])
        ends = [[side.value(side.distance(goal)) for side in pair] for pair in self.sides]
        return pd.DataFrame(ends, self.names, ["lower", "upper"], dtype=float)

    @cached_property
    def covariance(self) -> pd.DataFrame:
        ends = self.intervals()
        errors = (ends.upper - ends.lower) / (2 * special.ndtri(0.975))
        return self.wald.correlation * np.outer(*[errors.where(np.isfinite(errors))] * 2)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Each number follows its profile, and a normal copula joins them."""
        population, size = self.population, len(self.sides)
        correlation = np.where(np.eye(size), 1.0, self.wald.correlation.fillna(0))
        roots = rng.multivariate_normal(
            np.zeros(size), correlation, count, method="eigh", check_valid="ignore"
        )
        roots[:, self.lost] = 0.0
        thetas = np.empty((count, len(self.theta)))
        values = np.tile(population.natural(self.theta), (count, 1))
        for place, own, (lower, upper) in zip(np.flatnonzero(population.free), roots.T, self.sides):
            values[:, place] = np.where(own < 0, lower.at_roots(-own), upper.at_roots(own))
        for k, row in enumerate(values):
            thetas[k] = _feasible(population, row)
        return thetas
