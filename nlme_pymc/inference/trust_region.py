"""Maximise a likelihood that is known only with Monte Carlo error, and say whether that worked.

Each round estimates the subjects' expansions, maximises the surrogate that they define within a
radius, and tests that step on a new estimate. The verdict rests on one statistic: the *decrement*,
the fall in -2LL that the surrogate still promises, against what the score's error alone would give.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from nlme_pymc.inference.derivatives import Derivatives
from nlme_pymc.inference.gaussian import Expansion
from nlme_pymc.inference.ridges import flattened
from nlme_pymc.inference.surrogate import (
    GOOD,
    POOR,
    SURE,
    Newton,
    Scales,
    maximise_surrogate,
    moved_to,
    scales_at,
)
from nlme_pymc.model.population import Population

# In units: a factor of 2.7 on a log-normal parameter.
WIDEST_RADIUS = 1.0
# Steps that fail even within this radius have met a wall, or a likelihood that is not smooth.
_LEAST_RADIUS = 1e-3
# The optimum of the last estimate is off by its noise, and so is this one: twice the noise on
# average, and seldom more than twice that.
NOISE_FACTOR = 4.0
# Above this expected loss of -2LL, the estimates are not at the maximum in any useful sense.
MOST_NOISE = 1.0


@dataclass(frozen=True, eq=False)
class Estimate:
    """The likelihood at ``theta``, as an objective estimated it.

    ``errors`` is an expansion whose values, subject by subject, are a draw of the Monte Carlo error in
    those of ``expansion``. ``mc_error`` is that of -2LL. ``tolerance`` is a decrement too
    small to matter; the step that it stands for is still taken. ``state`` is the objective's own.
    """

    population: Population
    theta: np.ndarray
    expansion: Expansion
    errors: Expansion
    mc_error: float
    tolerance: float
    state: Any = None

    @cached_property
    def derivatives(self) -> Derivatives:
        return Derivatives(self.population, self.theta)

    @cached_property
    def scales(self) -> Scales:
        return scales_at(self.derivatives, self.expansion.distribution, self.expansion.information)

    @cached_property
    def score_errors(self) -> np.ndarray:
        return self.derivatives.score_errors(self.expansion, self.errors)

    @cached_property
    def information(self) -> np.ndarray:
        return self.derivatives.scoring_information(self.expansion)

    @cached_property
    def ridge_information(self) -> np.ndarray | None:
        """``information`` without the part that the subjects' scores refute, if there is one."""
        return flattened(self.derivatives, self.expansion, self.information, self.scales.units)

    @cached_property
    def newton(self) -> Newton:
        flat = self.ridge_information
        return Newton(self.information if flat is None else flat, self.scales.units)

    @cached_property
    def noise(self) -> float:
        """The decrement that is to be expected at the true optimum."""
        return self.newton.decrement(self.score_errors)

    def distance(self, theta: np.ndarray) -> float:
        """In units, for the number that differs most."""
        return float(
            abs((theta - self.theta)[self.population.free] / self.scales.units).max(initial=0)
        )


class Objective(Protocol):
    def at(self, theta: np.ndarray, near: Estimate) -> Estimate | None:
        """None where the likelihood is 0."""

    def refined(self, theta: np.ndarray, near: Estimate) -> Estimate | None:
        """As `at`, with less error; or None if ``near`` is good enough, or no better can be had."""

    def curvature(self, estimate: Estimate, *, doubted: bool) -> np.ndarray | None:
        """The information that the surrogate lacks there. ``doubted`` is whether the last step
        missed its promise. None if there is no cause to measure it."""


class Step(NamedTuple):
    """The surrogate's ``optimum``; where to estimate next, which keeps the variances visible; the
    surrogate there; and the fall in -2LL that is promised."""

    optimum: np.ndarray
    theta: np.ndarray
    expansion: Expansion
    promise: float


class Outcome(NamedTuple):
    """``optimum`` is the surrogate's, from the last ``estimate``. ``path`` has each theta taken."""

    estimate: Estimate
    optimum: np.ndarray
    path: list[np.ndarray]
    problem: str


def propose(estimate: Estimate, radius: float, curvature: np.ndarray | None = None) -> Step:
    population, origin, scales = estimate.population, estimate.expansion, estimate.scales
    if estimate.ridge_information is not None and (step := _along_ridge(estimate, radius)):
        return step
    optimum = maximise_surrogate(
        population, estimate.theta, origin, scales.units, radius, curvature=curvature
    )
    theta = scales.bounded(population, optimum.theta)
    expansion = moved_to(population, origin, theta) or optimum.expansion
    offset = (optimum.theta - estimate.theta)[population.free]
    penalty = 0.0 if curvature is None else offset @ curvature @ offset
    return Step(optimum.theta, theta, expansion, origin.minus2ll - expansion.minus2ll - penalty)


def _along_ridge(estimate: Estimate, radius: float) -> Step | None:
    """A plain Newton step, where the surrogate is known to be wrong."""
    population, score = estimate.population, estimate.derivatives.score(estimate.expansion)
    optimum = estimate.theta.copy()
    optimum[population.free] += estimate.newton.target(score, 0 * score, radius)[0]
    theta = estimate.scales.bounded(population, optimum)
    offset = (theta - estimate.theta)[population.free]
    promise = offset @ (2 * score - estimate.ridge_information @ offset)
    expansion = moved_to(population, estimate.expansion, theta)
    return None if expansion is None else Step(optimum, theta, expansion, float(promise))


@dataclass
class Region:
    """How far the surrogate is trusted, in units, and how far off the maximum may lie.

    A step that went too far, and fell only a little, has passed the maximum in its direction. That
    bounds the ``reach``. A step that met a wall or a cliff says nothing of the kind.
    """

    radius: float = WIDEST_RADIUS
    reach: float = WIDEST_RADIUS
    doubted: bool = False
    last_fall: float = 0.0

    def judge(self, length: float, promise: float, fall: float, noise: float) -> None:
        # Noise in the scores makes steps look poor, however good the surrogate is.
        slack = NOISE_FACTOR * noise
        if not fall + slack > POOR * promise:
            self.radius = min(self.radius, length) / 2
            self.reach = 2 * self.radius if fall > -MOST_NOISE else WIDEST_RADIUS
        elif fall + slack > GOOD * promise:
            self.radius, self.reach = (
                min(2 * self.radius, WIDEST_RADIUS),
                min(4 * self.reach, WIDEST_RADIUS),
            )
        self.last_fall = max(fall - slack, 0.0)
        self.doubted = not abs(fall - promise) < (1 - GOOD) * promise + slack


def _plan(objective: Objective, current: Estimate, region: Region) -> tuple[Step, float]:
    """The next step, and the decrement. A likelihood is concave near its maximum, so that is no more
    than the slope within the radius would give over the reach."""
    step, curvature = propose(current, WIDEST_RADIUS), None
    # A measured curvature is worth having only within the estimates' confidence region.
    if step.promise <= len(current.information):
        curvature, region.doubted = objective.curvature(current, doubted=region.doubted), False
    if curvature is not None:
        step = propose(current, WIDEST_RADIUS, curvature)
    if current.distance(step.theta) <= region.radius:
        # Along a ridge promises come and go, so a step that still gained is followed by another.
        return step, max(step.promise, region.last_fall * (curvature is not None))
    shorter = propose(current, region.radius, curvature)
    return shorter, min(step.promise, shorter.promise * region.reach / region.radius)


def _within_noise(decrement: float, current: Estimate) -> bool:
    return decrement <= current.tolerance + NOISE_FACTOR * current.noise


def actual_fall(current: Estimate, step: Step, trial: Estimate) -> float:
    """Scores have far less error than values. So the promise is corrected by the trapezoid rule, from
    what the surrogate's score missed at the step's end, unless the values plainly say otherwise."""
    change = trial.expansion.distribution
    start = current.expansion.distribution
    found, expected, growth = trial.expansion, step.expansion, change.covariance - start.covariance
    by_row = np.vecdot(found.scores - expected.scores, change.means - start.means)
    by_row += ((found.spread_scores - expected.spread_scores) * growth).sum(axis=(1, 2)) / 2
    # In a mixture, the classes' weights may have been missed as well.
    gains = expected.log_likelihoods - current.expansion.log_likelihoods
    gains = gains.reshape(-1, change.n_classes) + change.log_shares - start.log_shares
    missed = found.responsibilities @ by_row
    missed += (found.responsibilities - expected.responsibilities) @ gains.ravel()
    surrogate = current.expansion.minus2ll - step.expansion.minus2ll
    direct, error = (
        current.expansion.minus2ll - trial.expansion.minus2ll,
        np.hypot(current.mc_error, trial.mc_error),
    )
    return float(np.clip(surrogate + missed, direct - SURE * error, direct + SURE * error))


def verdict(decrement: float, current: Estimate) -> str:
    """Why the estimates are not known to be at a maximum; empty if they are."""
    if not _within_noise(decrement, current):
        return f"-2LL could still fall by {decrement:.2g}"
    if current.noise > MOST_NOISE:
        return f"Monte Carlo error leaves -2LL about {current.noise:.2g} above its minimum"
    return ""


def maximise(
    objective: Objective, current: Estimate, max_rounds: int, goes_on: Callable[[str], bool]
) -> Outcome:
    """``goes_on`` is told of each round, and may end the search there."""
    region, path = Region(), [current.theta]
    step, decrement = _plan(objective, current, region)
    for number in range(1, max_rounds + 1):
        if region.radius < _LEAST_RADIUS or not goes_on(f"importance sampling, round {number}"):
            break
        if _within_noise(decrement, current):
            trial, region.last_fall = objective.refined(step.theta, current), 0.0
            if trial is None:
                problem = verdict(decrement, current)
                return Outcome(current, current.theta if problem else step.optimum, path, problem)
        else:
            trial = objective.at(step.theta, current)
            fall = -np.inf if trial is None else actual_fall(current, step, trial)
            region.judge(current.distance(step.theta), step.promise, fall, current.noise)
            # A slightly worse point with fresh draws is as good a place to go on from.
            trial = trial if fall > -MOST_NOISE else None
        if trial is not None:
            current = trial
            path.append(current.theta)
        step, decrement = _plan(objective, current, region)
    problem = verdict(decrement, current) or "the maximum was not confirmed with enough points"
    return Outcome(current, current.theta, path, problem)
