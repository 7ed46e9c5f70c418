"""Stochastic approximation EM (Kuhn and Lavielle 2005), with NUTS for its simulation step.

Its task is to find the right hill from a poor start. Where EM would maximise the complete
likelihood, this takes a step of Fisher scoring on the marginal one. So it does not crawl along ridges
or near a variance of 0, and a parameter with no random effect is like any other.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nlme_pymc.engine.chains import Chains
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.engine.information import data_information
from nlme_pymc.engine.kernels.nuts import STATISTICS
from nlme_pymc.inference.derivatives import Derivatives
from nlme_pymc.inference.gaussian import (
    Conditioned,
    Expansion,
    Site,
    Transport,
    among,
    outer,
)
from nlme_pymc.inference.guessing import rescued
from nlme_pymc.inference.importance.proposal import Proposal
from nlme_pymc.inference.start import starting_positions
from nlme_pymc.inference.surrogate import Newton, scales_at
from nlme_pymc.model.distribution import PopulationDistribution
from nlme_pymc.model.population import Population

# Small studies get several chains a subject, as in saemix, so that an iteration has this many draws.
_DRAWS_PER_ITERATION = 50
# Iterations that show whether anything drifts, and over which the result is averaged.
WINDOW = 10
# The weight of the newest draws in each running average, and the share of a step that is taken.
_GAIN = 0.5
# The longest step, in units. A chain can follow that far in one transition.
_RADIUS = 0.6
# Annealing: a standard deviation keeps this much of itself from one iteration to the next.
_ANNEALING = 0.9
# Omegas start at least this wide, in units, so that subjects can find their own values at once.
_LEAST_STARTING_OMEGA = 0.5
# The drop in log density up to which a transported draw still counts as typical.
_TYPICAL_DROP = 2.0
# NUTS needs only to move here, so it adapts quickly, aims low and keeps its trees short.
_NUTS: dict[str, Any] = {"adaptation": 0.6, "acceptance": 0.75, "max_depth": 4}


class Exploration(NamedTuple):
    """``history`` has theta for each iteration, and at its end the last window's average."""

    history: np.ndarray
    proposal: Proposal
    failed_solves: int


class Simulator:
    """The simulation step: each subject's chains, and a running site that guides them."""

    def __init__(
        self, compiled: CompiledModel, distribution: PopulationDistribution, rng: np.random.Generator
    ) -> None:  # fmt: skip
        start = starting_positions(compiled, distribution, rng)
        n_chains = math.ceil(_DRAWS_PER_ITERATION / len(start)) if start.size else 1
        self.compiled, self.failed_solves = compiled, 0
        self.chains = Chains(compiled, np.repeat(start[:, None], n_chains, axis=1), rng)
        self._subjects, self._kept = np.arange(len(start))[:, None], list[np.ndarray]()
        information = data_information(
            compiled, distribution.complete(start), distribution.segments
        )
        self.conditioned = Conditioned(information, distribution)
        self.scores = np.zeros(distribution.means.shape)
        self.scores[:, distribution.random] = np.matvec(
            distribution.precision, start - distribution.centres
        )

    def draw(self) -> Expansion:
        """One more draw from each chain, and the scores that it gives. The site serves as a control
        variate, as in `importance.scores`; it comes from earlier draws, so it adds no bias."""
        conditioned, distribution = self.conditioned, self.conditioned.distribution
        random, information = distribution.random, conditioned.data_information
        if len(random):
            metrics = among(information, random) + distribution.precision
            statistics = self.chains.sample(distribution, metrics, 1, **_NUTS).statistics
            self.failed_solves += int(statistics[..., STATISTICS.index("failed_solves")].sum())
        positions = self.chains.positions
        self._kept = [*self._kept[-2 * WINDOW :], positions]
        x, z = distribution.complete(positions), distribution.standardised(positions)
        self._values, g = self.compiled.evaluate(x, self._subjects, distribution.segments)
        u = g - (g[..., random] @ distribution.root - z) @ conditioned.loadings.mT
        own, earlier = u[..., random], self.scores[:, random]
        products = own.mT @ z / z.shape[1] + outer(
            earlier, (own @ distribution.root - z).mean(axis=1)
        )
        spread_scores = conditioned.without_root(products) - among(conditioned.information, random)
        scores = u.mean(axis=1)

        latest = data_information(
            self.compiled, x[:, len(self._kept) % x.shape[1]], distribution.segments
        )
        self.scores = self.scores + _GAIN * (scores - self.scores)
        self._information = information + _GAIN**2 * (latest - information)
        return Expansion(
            distribution, np.zeros(len(x)), scores, conditioned.information, spread_scores
        )

    def follow(self, new: PopulationDistribution) -> bool:
        """Carry the chains to another distribution, unless that would leave one with no likelihood."""
        old = Conditioned(self._information, self.conditioned.distribution)
        conditioned = Conditioned(self._information, new)
        site = Site.matching(old.distribution, self.scores, self._information)
        positions, transport = self.chains.positions, Transport.between(site, old, conditioned)
        both = np.concatenate([transport(positions), positions], axis=1)
        values = self.compiled.evaluate(
            new.complete(both), self._subjects, new.segments, structural=False
        )[0]
        moved, stayed = np.split(
            values - 0.5 * (new.standardised(both) ** 2).sum(axis=2), 2, axis=1
        )
        if np.isinf(np.maximum(moved, stayed)).any():
            return False
        taken = (moved > stayed - _TYPICAL_DROP)[..., None]
        self.chains.positions = np.where(taken, both[:, : taken.shape[1]], positions)
        self.conditioned, self.scores = conditioned, site.posterior(conditioned)[1]
        return True

    def doubt(self, derivatives: Derivatives) -> np.ndarray:
        """Where H comes from a few scores, W is too rough to be trusted along a ridge. Adding the
        complete information makes the steps there about EM's."""
        compiled, random = self.compiled, self.conditioned.distribution.random
        rough = 1 - sum(len(endpoint.rows) for endpoint in compiled.normal_endpoints) / len(
            compiled.subject
        )
        if not rough:
            return np.zeros(())
        complete = self.conditioned.data_information.copy()
        complete[:, random] = complete[:, :, random] = 0.0
        return np.asarray(rough * derivatives.expected_information(complete))

    def proposal(self) -> Proposal:
        """The latest draws' moments, steadied by the site's."""
        draws = np.concatenate(self._kept[-WINDOW:], axis=1)
        centre, weight = draws.mean(axis=1), draws.shape[2] ** 2 / 2
        gaps = draws - centre[:, None]
        scatter = gaps.mT @ gaps + weight * self.conditioned.covariance
        return Proposal.single(centre, scatter / (draws.shape[1] + weight))


def widened(population: Population) -> np.ndarray:
    theta, pivots = population.start, population.covariance.pivots
    sizes = abs(population.distribution(theta).means).mean(axis=0)
    units = np.where(np.isfinite(population.entry_units), population.entry_units, sizes)
    least = _LEAST_STARTING_OMEGA * units[population.random] * population.free[pivots]
    return population.covariance.with_least_pivots(
        theta, least * (population.random < population.n_parameters)
    )


def _iterate(
    population: Population, simulator: Simulator, theta: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The next theta, and the information that the step was taken with."""
    expansion, derivatives = simulator.draw(), Derivatives(population, theta)
    information, scales = (
        derivatives.scoring_information(expansion),
        scales_at(derivatives, expansion.distribution, expansion.information),
    )
    step, pivots = np.zeros(len(theta)), population.covariance.pivots
    score, newton = (
        derivatives.score(expansion),
        Newton(information + simulator.doubt(derivatives), scales.units),
    )
    step[population.free] = _GAIN * newton.target(score, np.zeros(len(score)), _RADIUS)[0]
    step[population.error_sizes] = np.maximum(
        step[population.error_sizes],
        np.maximum(np.log(_ANNEALING), scales.least_sigmas - theta[population.error_sizes]),
    )
    least = np.maximum(_ANNEALING * theta[pivots], scales.visible)
    step[pivots] = np.maximum(step[pivots], least - theta[pivots]) * population.free[pivots]
    while True:
        distribution = population.valid_distribution(theta + step)
        if distribution is not None and simulator.follow(distribution):
            return theta + step, information
        step /= 2


def explore(
    population: Population, compiled: CompiledModel, theta: np.ndarray | None,
    rng: np.random.Generator, max_iterations: int, goes_on: Callable[[str], bool],
) -> Exploration:  # fmt: skip
    """Iterate from ``theta``, by default the model's values, until the steps no longer add up."""
    theta = rescued(population, compiled, widened(population)) if theta is None else theta
    history = [population.within_priors(theta)]
    simulator = Simulator(compiled, population.distribution(history[0]), rng)
    # At their modes, chains would make every scatter look too small.
    for _ in range(WINDOW // 3):
        simulator.draw()
    for iteration in range(1, max_iterations + 1):
        theta, information = _iterate(population, simulator, history[-1])
        history.append(theta)
        if not goes_on(f"SAEM iteration {iteration}"):
            break
        if iteration >= 2 * WINDOW:
            # Drift makes the steps' sum longer than a random walk's. Lengths are in units of -2LL.
            steps = np.diff(history[-WINDOW - 1 :], axis=0)[:, population.free]
            products = steps @ information @ steps.T
            if products.sum() < np.trace(products) + 1:
                break
    history.append(np.mean(history[-WINDOW // 2 :], axis=0))
    return Exploration(np.array(history), simulator.proposal(), simulator.failed_solves)


def locate(
    compiled: CompiledModel, distribution: PopulationDistribution, rng: np.random.Generator
) -> Proposal:
    """Find every subject's conditional distribution under a population that does not move."""
    simulator = Simulator(compiled, distribution, rng)
    for _ in range(2 * WINDOW):
        simulator.draw()
        simulator.follow(distribution)
    return simulator.proposal()
