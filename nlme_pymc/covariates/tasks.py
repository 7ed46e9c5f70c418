"""The two ways to score a model. Each is a pure function, so that any worker can run it."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

import numpy as np

from nlme_pymc.engine.study import Study
from nlme_pymc.estimation.likelihood import Method
from nlme_pymc.estimation.linearization import Linearization
from nlme_pymc.estimation.maximisation import Estimator
from nlme_pymc.estimation.modes import conditional_modes
from nlme_pymc.estimation.newton import Optimum, maximise
from nlme_pymc.estimation.proposal import Proposal
from nlme_pymc.estimation.result import Fit
from nlme_pymc.estimation.solution import Solution, Stream, generator
from nlme_pymc.estimation.uncertainty import invert
from nlme_pymc.model.population import Population

type How = Literal["reweighted", "fitted", "refined", "failed"]

_NUMERICAL = (ArithmeticError, ValueError)
_THINNING = 4
_JITTERS = 4


@dataclass(frozen=True, eq=False)
class Score:
    """A model's -2LL. Its Monte Carlo error has a part, ``noise``, that is paired term by term with
    other models', and a part of its own. ``doubt`` says why it cannot be relied on, if it cannot."""

    how: How
    minus2ll: float = np.nan
    noise: np.ndarray = field(default_factory=lambda: np.zeros(1))
    own_error: float = 0.0
    doubt: str = ""
    theta: np.ndarray | None = None
    centre: np.ndarray | None = None
    covariance: np.ndarray | None = None
    solution: Solution | None = None

    def error_against(self, other: "Score") -> float:
        paired = np.linalg.norm(self.noise - other.noise)
        return float(np.linalg.norm([paired, self.own_error, other.own_error]))


def _failure(error: Exception) -> Score:
    return Score("failed", doubt=f"{type(error).__name__}: {error}")


def _linearised(population: Population, study: Study, theta: np.ndarray, near: Proposal) -> float:
    modes = conditional_modes(study, population.random, population.prior(theta), near)
    return float(Linearization(population, study, theta, modes).minus2ll_by_subject.sum())


def score_of(fit: Fit, method: Method) -> Score:
    """A linearised -2LL is exact at the estimates, but inherits their Monte Carlo error."""
    solution, free = fit.solution, fit.population.free
    score = Score(
        "fitted", fit.likelihood(method).minus2ll, solution.block_errors.ravel(), 0.0,
        solution.problem, solution.theta, solution.centre, solution.covariance, solution,
    )  # fmt: skip
    if method == "importance":
        return score
    inverse = invert(solution.information, solution.complete_information, "importance")[0]
    rng, thetas = generator(solution.seed, Stream.JITTER), np.tile(solution.theta, (_JITTERS, 1))
    variances, axes = np.linalg.eigh(solution.score_noise)
    thetas[:, free] += (
        rng.normal(0, np.sqrt(abs(variances)), (_JITTERS, len(axes))) @ axes.T @ inverse
    )
    values = [_linearised(fit.population, fit.study, theta, solution.proposal) for theta in thetas]
    error = np.sqrt(np.mean((np.array(values) - score.minus2ll) ** 2))
    return replace(score, noise=np.zeros(1), own_error=float(error))


def fit_model(
    population: Population,
    theta: np.ndarray,
    source: Solution | None,
    *,
    near: bool,
    seeds: tuple[int, ...],
    precision: int,
    method: Method,
    cores: int | None,
) -> list[Score]:
    """A full fit from ``theta``: SAEM and the finish or, on a relative's points, the finish alone.

    The first of ``seeds`` is that of the importance points, and the rest steer the climb.
    """
    try:
        rng, study = generator(seeds[0], Stream.SEARCH, *seeds[1:]), Study(population, cores)
        estimator = Estimator(population, study, seeds[0], precision)
        if source is None:
            solution = estimator.estimate(rng, theta=theta)
        else:
            estimator.point_set = source.point_set
            solution = estimator.finish(theta, source.proposal, rng, near=near)
        return [score_of(Fit(population.model, population.data, solution, cores=cores), method)]
    except _NUMERICAL as error:
        return [_failure(error)]


def climb(population: Population, parent: Population, start: Optimum) -> Optimum:
    """The optimum of a relative of ``parent``, on the cloud that gave ``start``."""
    theta = population.borrow(parent, start.theta)
    weighted = start.weighted.cloud.weigh(population.prior(theta), population.covariance.pairs)
    return maximise(population, theta, weighted, negligible=0.01)


def _value(fit: Fit, population: Population, optimum: Optimum, method: Method) -> float:
    if method == "importance":
        return optimum.weighted.minus2ll
    return _linearised(population, fit.study, optimum.theta, fit.solution.proposal)


@lru_cache(maxsize=1)
def _reference(fit: Fit, method: Method) -> tuple[Optimum, float]:
    optimum = maximise(fit.population, fit.solution.theta, fit.cloud(_THINNING))
    return optimum, _value(fit, fit.population, optimum, method)


def reweight_models(
    fit: Fit, populations: list[Population], parent: Score, method: Method
) -> list[Score]:
    """Score relatives of a fit on its own points, as its score plus the difference there."""
    reference, baseline = _reference(fit, method)
    scores = []
    for population in populations:
        try:
            optimum = climb(population, fit.population, reference)
            value = parent.minus2ll + _value(fit, population, optimum, method) - baseline
        except _NUMERICAL as cause:
            scores.append(Score("reweighted", doubt=_failure(cause).doubt))
            continue
        weighted, before = optimum.weighted, reference.weighted
        noise = parent.noise + (weighted.block_errors - before.block_errors).ravel()
        starved = weighted.effective_sizes < np.minimum(10, before.effective_sizes / 3)
        doubt = "too few effective points" * bool(
            starved.any() or optimum.left > 1 + 2 * reference.left
        )
        # What the climb left undone, mostly along variances on their way to 0, widens the error.
        error = float(np.hypot(parent.own_error, optimum.left / 2))
        scores.append(
            Score(
                "reweighted",
                value,
                noise,
                error,
                doubt,
                optimum.theta,
                *weighted.moments,
            )
        )
    return scores
