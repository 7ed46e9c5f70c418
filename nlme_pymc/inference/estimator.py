"""The stages of estimation: SAEM finds the hill, and a trust region finds its top."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.inference import saem
from nlme_pymc.inference.boundary import at_boundary
from nlme_pymc.inference.classes import explore_classes
from nlme_pymc.inference.importance.objective import ImportanceSampler
from nlme_pymc.inference.importance.proposal import Proposal
from nlme_pymc.inference.solution import Solution, Stream, generator
from nlme_pymc.inference.symmetry import Symmetry
from nlme_pymc.inference.trust_region import Estimate, Outcome, maximise
from nlme_pymc.model.mixture import Mixture
from nlme_pymc.model.population import Population

# Budgets, which a fit that is going well never reaches.
MAX_ITERATIONS, MAX_ROUNDS = 500, 100


class Run(NamedTuple):
    """A solution, with the last estimate before it and the model's symmetries."""

    solution: Solution
    estimate: Estimate
    symmetries: list[Symmetry]


def _always(message: str) -> bool:
    return True


@dataclass
class Estimator:
    """The ``seed`` fixes the standard points for -2LL. Related models that are estimated with the
    same one share much of their Monte Carlo error, which cancels between them.

    ``goes_on`` is told what is happening, and ends the work early by returning False.
    """

    population: Population
    compiled: CompiledModel
    seed: int
    precision: float = 1
    goes_on: Callable[[str], bool] = _always

    def sampler(self, rng: np.random.Generator) -> ImportanceSampler:
        points = generator(self.seed, Stream.POINTS)
        return ImportanceSampler(self.population, self.compiled, rng, points, self.precision)

    def estimate(self, rng: np.random.Generator, theta: np.ndarray | None = None) -> Solution:
        return self.run(rng, MAX_ITERATIONS, theta).solution

    def run(
        self, rng: np.random.Generator, max_iterations: int, theta: np.ndarray | None = None
    ) -> Run:
        """SAEM from ``theta``, by default the model's values, and then the finish."""
        if isinstance(self.population, Mixture):
            found = explore_classes(
                self.population, self.compiled, theta, rng, max_iterations, self.goes_on
            )
        else:
            found = saem.explore(
                self.population, self.compiled, theta, rng, max_iterations, self.goes_on
            )
        rounds = max(MAX_ROUNDS * max_iterations // MAX_ITERATIONS, 1)
        run = self.run_from(found.history[-1], found.proposal, rng, rounds)
        solution = replace(
            run.solution,
            history=np.concatenate([found.history[:-1], run.solution.history]),
            failed_solves=found.failed_solves + run.solution.failed_solves,
        )
        return run._replace(solution=solution)

    def run_from(
        self, theta: np.ndarray, proposal: Proposal, rng: np.random.Generator, rounds: int = MAX_ROUNDS
    ) -> Run:  # fmt: skip
        """Search for subjects' other modes, and finish."""
        sampler = self.sampler(rng)
        proposal = sampler.surveyed(self.population.distribution(theta), proposal)
        outcome = maximise(sampler, sampler.begin(theta, proposal), rounds, self.goes_on)
        return Run(self._conclude(sampler, outcome), outcome.estimate, sampler.symmetries or [])

    def finish(
        self, theta: np.ndarray, proposal: Proposal, rng: np.random.Generator,
        centres: np.ndarray | None = None,
    ) -> Solution:  # fmt: skip
        """From a relative's ``proposal``, which was for a population with these ``centres``."""
        sampler = self.sampler(rng)
        start = sampler.begin(theta, proposal, centres)
        return self._conclude(sampler, maximise(sampler, start, MAX_ROUNDS, self.goes_on))

    def evaluate(self, rng: np.random.Generator) -> Solution:
        """The same results at the model's own values."""
        theta, sampler = self.population.start, self.sampler(rng)
        distribution = self.population.distribution(theta)
        proposal = sampler.surveyed(distribution, saem.locate(self.compiled, distribution, rng))
        estimate = sampler.tuned(sampler.begin(theta, proposal))
        return replace(self._solution(sampler, estimate, [theta], ""), estimated=False, boundary=())

    def _conclude(self, sampler: ImportanceSampler, outcome: Outcome) -> Solution:
        theta = outcome.estimate.scales.closed(self.population, outcome.optimum)
        return self._solution(sampler, outcome.estimate, [*outcome.path, theta], outcome.problem)

    def _solution(
        self, sampler: ImportanceSampler, near: Estimate, path: list[np.ndarray], problem: str
    ) -> Solution:
        weighted = sampler.likelihood(path[-1], near, self.goes_on)
        proposal, moments = weighted.cloud.proposal, Proposal.single(*weighted.moments)
        log_likelihoods, distribution = (
            weighted.log_likelihoods,
            self.population.distribution(path[-1]),
        )
        if weighted is near.state.weighted:
            transport = near.state.transport(distribution)
            proposal, moments = proposal.moved(transport), moments.moved(transport)
            log_likelihoods = near.expansion.moved(distribution).log_likelihoods
        probabilities = distribution.responsibilities(log_likelihoods).reshape(
            -1, distribution.n_classes
        )
        return Solution(
            path[-1],
            *moments.main,
            proposal,
            distribution.marginal(log_likelihoods),
            weighted.block_errors,
            near.score_errors.T @ near.score_errors,
            np.array(path),
            rounds=len(path) - 1,
            estimated=True,
            problem=problem,
            boundary=at_boundary(near, path[-1]),
            failed_solves=sampler.failed_solves,
            seed=self.seed,
            precision=self.precision,
            curvature=near.derivatives.observed_information(near.expansion),
            penalty=self.population.penalty(path[-1]),
            class_probabilities=probabilities if distribution.n_classes > 1 else None,
        )
