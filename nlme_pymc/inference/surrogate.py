"""The best theta according to subjects' expansions, which takes no solving of the model."""

from typing import NamedTuple

import numpy as np

from nlme_pymc.inference.checks import require_finite
from nlme_pymc.inference.derivatives import Derivatives
from nlme_pymc.inference.gaussian import Expansion
from nlme_pymc.model.distribution import PopulationDistribution
from nlme_pymc.model.population import Population

# The damping that is always on, as the information of a prior with an SD of five units. It keeps
# a step finite along a direction that the data do not determine.
LEAST_DAMPING = 0.04
# Importance points can tell whether a variance wants to grow only while it is this share of the SD
# with which a typical subject's data measure the parameter. Below that it is at its boundary.
VISIBLE = 0.03
# Noiseless data have an unbounded likelihood, so errors stop at this share of their least value.
_NO_NOISE = 1e-6
# The shares of what the surrogate predicts below which it is poor, and above which it is good.
POOR, GOOD = 0.25, 0.75
# A difference of this many Monte Carlo errors is not taken for chance.
SURE = 3.0
# A fall in -2LL that is not worth another step of Fisher scoring; nor is this share of the fall so far.
NEGLIGIBLE = 1e-3
# A relative whose optimum lies further off than this many units needs a fit of its own.
RELATIVES_RADIUS = 2.0
# Budgets. The trust region's next round goes on from wherever they run out.
_MAX_STEPS, _MAX_HALVINGS = 25, 8
_DAMPINGS = LEAST_DAMPING * 2.0 ** np.arange(100)


class Scales(NamedTuple):
    """``units`` holds an ordinary change in each free number: 1 on a log or logit scale. ``visible``
    holds the least value at which each pivot of Omega shows, and ``least_sigmas`` the logarithms
    of the least residual errors."""

    units: np.ndarray
    visible: np.ndarray
    least_sigmas: np.ndarray

    def bounded(self, population: Population, theta: np.ndarray, share: float = 1.0) -> np.ndarray:
        theta = population.covariance.with_least_pivots(theta, share * self.visible)
        theta[population.error_sizes] = np.maximum(theta[population.error_sizes], self.least_sigmas)
        return theta

    def closed(self, population: Population, theta: np.ndarray) -> np.ndarray:
        """theta as it is reported: a variance of 0 is held just above it, for Omega's inverse."""
        return self.bounded(population, theta, VISIBLE**2)


def scales_at(
    derivatives: Derivatives, distribution: PopulationDistribution, information: np.ndarray
) -> Scales:
    """``information`` is the subjects' W."""
    population = derivatives.population
    resolution = np.maximum(np.diagonal(information.mean(axis=0)), 1e-200) ** -0.5
    sizes = np.maximum(abs(distribution.means).mean(axis=0), resolution)
    units = np.where(np.isfinite(population.entry_units), population.entry_units, sizes)
    pivots = population.covariance.pivots
    visible = VISIBLE * np.minimum(resolution, units)[population.random] * population.free[pivots]
    shared = np.where(pivots[:, None] == pivots, visible, np.inf).min(axis=1, initial=np.inf)
    observed = abs(population.data.observations.dv.to_numpy())
    least = np.log(_NO_NOISE * observed.min(initial=1.0, where=observed > 0))
    return Scales(
        derivatives.units(units),
        shared,
        np.where(population.free[population.error_sizes], least, -np.inf),
    )


class Newton:
    """Levenberg and Marquardt's steps. Flat and negative curvatures count as their size."""

    def __init__(self, information: np.ndarray, units: np.ndarray) -> None:
        require_finite(information)
        sizes, self._axes = np.linalg.eigh(information * np.outer(units, units))
        self._sizes, self._units = abs(sizes), units

    def target(
        self, score: np.ndarray, offset: np.ndarray, radius: float, least: float = LEAST_DAMPING
    ) -> tuple[np.ndarray, float]:
        """From a point at ``offset`` from the region's centre: the offset to go to, and the least
        damping that keeps each of its entries within ``radius`` units."""
        pull = (score * self._units) @ self._axes + self._sizes * (
            offset / self._units @ self._axes
        )
        dampings = _DAMPINGS[least <= _DAMPINGS, None]
        targets = pull / (self._sizes + dampings) @ self._axes.T
        first = np.argmax(np.append(abs(targets).max(axis=1, initial=0)[:-1] <= radius, True))
        return targets[first] * self._units, float(dampings[first, 0])

    def limited(self, change: np.ndarray, least: float, most: float) -> np.ndarray:
        """A ``change`` to the information, held between these shares of it in every direction."""
        root = self._axes * np.sqrt(self._sizes + LEAST_DAMPING) / self._units[:, None]
        inverse = np.linalg.inv(root)
        shares, axes = np.linalg.eigh(inverse @ change @ inverse.T)
        return np.asarray(root @ axes * np.clip(shares, least, most) @ axes.T @ root.T)

    def decrement(self, scores: np.ndarray) -> float:
        """The falls in -2LL that Newton steps promise for some scores, added up."""
        return float(
            (((scores * self._units) @ self._axes) ** 2 / (self._sizes + LEAST_DAMPING)).sum()
        )


class Optimum(NamedTuple):
    """``damped`` is whether the radius held it back."""

    theta: np.ndarray
    expansion: Expansion
    damped: bool


def moved_to(population: Population, origin: Expansion, theta: np.ndarray) -> Expansion | None:
    """None where theta gives no distribution, or one that the expansion cannot reach."""
    distribution = population.valid_distribution(theta)
    moved = None if distribution is None else origin.moved(distribution)
    return moved if moved is not None and moved.minus2ll < np.inf else None


def maximise_surrogate(
    population: Population, theta: np.ndarray, origin: Expansion, units: np.ndarray, radius: float,
    bias: np.ndarray | float = 0.0, curvature: np.ndarray | None = None,
) -> Optimum:  # fmt: skip
    """Fisher scoring on ``origin.moved``, within ``radius`` units of ``theta``.

    ``bias`` is the expansion's own error in the score, if that is known, to be taken off.
    ``curvature`` is information that it is known to lack.
    """
    free, damping = population.free, LEAST_DAMPING
    offset, best = np.zeros(len(units)), moved_to(population, origin, theta)
    curvature = np.zeros((len(units),) * 2) if curvature is None else curvature
    if best is None or not len(units):
        return Optimum(theta, best or origin, False)

    def at(offset: np.ndarray) -> np.ndarray:
        moved = theta.copy()
        moved[free] += offset
        return moved

    def cost(offset: np.ndarray, expansion: Expansion, damping: float) -> float:
        return float(
            expansion.minus2ll
            + offset @ (2 * bias + curvature @ offset + damping * offset / units**2)
        )

    for _ in range(_MAX_STEPS):
        derivatives = Derivatives(population, at(offset))
        newton = Newton(
            derivatives.scoring_information(best)
            + derivatives.excess_information(best)
            + curvature,
            units,
        )
        target, damping = newton.target(
            derivatives.score(best) - bias - curvature @ offset, offset, radius, damping
        )
        for _ in range(_MAX_HALVINGS):
            trial = moved_to(population, origin, at(target))
            if (
                trial is not None
                and (fall := cost(offset, best, damping) - cost(target, trial, damping))
                > -NEGLIGIBLE
            ):
                break
            target = (target + offset) / 2
        else:
            break
        if damping > LEAST_DAMPING and cost(target, trial, 0) > cost(offset, best, 0):
            break
        offset, best = target, trial
        if fall < NEGLIGIBLE * (1 + origin.minus2ll - best.minus2ll):
            break
    return Optimum(at(offset), best, damping > LEAST_DAMPING)


class Surrogate(NamedTuple):
    """A fit's likelihood, for related models and for resamples of its subjects.

    The score at the fit's optimum is known to be 0, so what the expansion shows there is its own
    error. That ``bias``, by name, is taken off; it is measured from the fit's ``values``.
    """

    origin: Expansion
    bias: dict[str, float]
    values: dict[str, float]
    minus2ll: float

    @classmethod
    def at_optimum(
        cls, population: Population, theta: np.ndarray, origin: Expansion
    ) -> "Surrogate":
        there, names = (
            moved_to(population, origin, theta) or origin,
            np.array(population.names)[population.free],
        )
        score = Derivatives(population, theta).score(there)
        return cls(
            origin,
            dict(zip(names, score)),
            dict(zip(names, theta[population.free])),
            there.minus2ll,
        )

    def take(self, subjects: np.ndarray) -> "Surrogate":
        return self._replace(origin=self.origin.take(subjects))

    def optimum(self, population: Population, theta: np.ndarray) -> Optimum:
        """From ``theta``, with its closed variances free to open."""
        distribution = population.distribution(theta)
        scales = scales_at(Derivatives(population, theta), distribution, self.origin.information)
        start, bias = (
            population.covariance.with_least_pivots(theta, scales.visible),
            self._for(population, self.bias),
        )
        optimum = maximise_surrogate(
            population, start, self.origin, scales.units, RELATIVES_RADIUS, bias
        )
        return optimum._replace(theta=scales.closed(population, optimum.theta))

    def change(self, population: Population, optimum: Optimum) -> float:
        """In -2LL, from the fit's."""
        offset = optimum.theta[population.free] - self._for(population, self.values)
        return float(
            optimum.expansion.minus2ll
            + 2 * self._for(population, self.bias) @ offset
            - self.minus2ll
        )

    @staticmethod
    def _for(population: Population, numbers: dict[str, float]) -> np.ndarray:
        return np.array([numbers.get(name, 0.0) for name in population.names])[population.free]
