"""The two ways to score a model. Each is a pure function, so that any worker can run it."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

import numpy as np

from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.inference.checks import NUMERICAL_FAILURES
from nlme_pymc.inference.estimator import Estimator
from nlme_pymc.inference.importance.proposal import Proposal
from nlme_pymc.inference.importance.reweighting import correction
from nlme_pymc.inference.modes import conditional_modes
from nlme_pymc.inference.solution import Solution, Stream, generator
from nlme_pymc.inference.surrogate import Newton, Surrogate
from nlme_pymc.model.population import Population
from nlme_pymc.results.fit import Fit
from nlme_pymc.results.likelihood import Method
from nlme_pymc.results.linearization import Linearization

type How = Literal["reweighted", "fitted", "refined", "failed"]

# What an optimiser may leave of -2LL.
_SHORTFALL = 0.005
_JITTERS = 4


@dataclass(frozen=True, eq=False)
class Score:
    """A model's -2LL, with the priors' penalty. Its Monte Carlo error has a part, ``noise``, that is
    paired term by term with other models', and a part of its own. ``doubt`` says why it cannot be
    relied on, if it cannot."""

    how: How
    minus2ll: float = np.nan
    noise: np.ndarray = field(default_factory=lambda: np.zeros(1))
    own_error: float = 0.0
    doubt: str = ""
    theta: np.ndarray | None = None
    centre: np.ndarray | None = None
    covariance: np.ndarray | None = None
    solution: Solution | None = None
    responsibilities: np.ndarray | None = None

    def error_against(self, other: "Score") -> float:
        paired = np.linalg.norm(self.noise - other.noise)
        return float(np.linalg.norm([paired, self.own_error, other.own_error]))


def _failure(error: Exception) -> Score:
    return Score("failed", doubt=f"{type(error).__name__}: {error}")


def _linearised(population: Population, theta: np.ndarray, near: Fit) -> float:
    compiled, distribution, proposal = (
        near.compiled,
        population.distribution(theta),
        near.solution.proposal,
    )
    modes = conditional_modes(compiled, distribution, proposal, near.individuals.positions)
    return float(
        Linearization(population, compiled, theta, modes).minus2ll_by_subject.sum()
    ) + population.penalty(theta)


def score_of(fit: Fit, method: Method) -> Score:
    """A linearised -2LL is exact at the estimates, but inherits their Monte Carlo error."""
    solution, free = fit.solution, fit.population.free
    score = Score(
        "fitted", fit.likelihood(method).minus2ll + solution.penalty, solution.block_errors.ravel(),
        _SHORTFALL, solution.problem, solution.theta, solution.centre, solution.covariance, solution,
        solution.class_probabilities,
    )  # fmt: skip
    if method == "importance" or not free.any():
        return score
    rng, thetas = generator(solution.seed, Stream.JITTER), np.tile(solution.theta, (_JITTERS, 1))
    variances, axes = np.linalg.eigh(solution.score_noise)
    newton = Newton(fit.linearization.information[np.ix_(free, free)], np.ones(free.sum()))
    for theta, score_error in zip(
        thetas, rng.normal(0, np.sqrt(abs(variances)), (_JITTERS, len(axes))) @ axes.T
    ):
        theta[free] += newton.target(score_error, 0 * score_error, np.inf)[0]
    values = [_linearised(fit.population, theta, fit) for theta in thetas]
    error = np.sqrt(np.mean((np.array(values) - score.minus2ll) ** 2))
    return replace(score, noise=np.zeros(1), own_error=float(np.hypot(error, score.own_error)))


def fit_model(
    population: Population,
    theta: np.ndarray,
    source: tuple[Proposal, np.ndarray] | None,
    *,
    seeds: tuple[int, ...],
    precision: float,
    method: Method,
    cores: int | None,
) -> list[Score]:
    """A full fit from ``theta``: SAEM and the finish or, from a relative's proposal and
    centres, the finish alone.

    The first of ``seeds`` is that of the importance points, and the rest steer the climb.
    """
    try:
        rng, compiled = (
            generator(seeds[0], Stream.SEARCH, *seeds[1:]),
            CompiledModel(population, cores),
        )
        estimator = Estimator(population, compiled, seeds[0], precision)
        if source is None:
            solution = estimator.estimate(rng, theta=theta)
        else:
            solution = estimator.finish(theta, source[0], rng, source[1])
        return [score_of(Fit.of(estimator, solution, cores=cores), method)]
    except NUMERICAL_FAILURES as error:
        return [_failure(error)]


@lru_cache(maxsize=1)
def _surrogate(fit: Fit) -> Surrogate:
    return Surrogate.at_optimum(fit.population, fit.solution.theta, fit.approximation.expansion)


forget_points = _surrogate.cache_clear


def _screened(fit: Fit, population: Population, parent: Score, method: Method) -> Score:
    surrogate = _surrogate(fit)
    optimum = surrogate.optimum(population, population.borrow(fit.population, fit.solution.theta))
    missed, before, after = correction(fit.approximation, optimum.expansion.distribution)
    value = parent.minus2ll + surrogate.change(population, optimum) + missed
    theta = optimum.theta
    if method == "linearization":
        value = _linearised(population, theta, fit)
    noise = parent.noise + (after.block_errors - before.block_errors).ravel()
    needed = np.minimum(10, before.effective_sizes / 3) * after.responsibilities
    starved = after.effective_sizes < needed
    doubt = "too few effective points" * bool(starved.any() or optimum.damped)
    error = float(np.hypot(parent.own_error, missed / 4))
    return Score(
        "reweighted",
        float(value),
        noise,
        error,
        doubt,
        theta,
        *optimum.expansion.moments,
        None,
        optimum.expansion.responsibilities,
    )


def reweight_models(
    fit: Fit, populations: list[Population], parent: Score, method: Method
) -> list[Score]:
    """Score relatives of a fit on its own points, as its score plus the difference there."""
    scores = []
    for population in populations:
        try:
            scores.append(_screened(fit, population, parent, method))
        except NUMERICAL_FAILURES as error:
            scores.append(replace(_failure(error), how="reweighted"))
    return scores
