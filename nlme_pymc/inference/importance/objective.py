"""The marginal likelihood as the trust region asks for it: cheaply at first, and well at the end."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.engine.information import data_information
from nlme_pymc.inference.checks import EstimationError
from nlme_pymc.inference.derivatives import Derivatives
from nlme_pymc.inference.gaussian import Conditioned, Site, Transport
from nlme_pymc.inference.importance.adaptation import adapted
from nlme_pymc.inference.importance.cloud import Weighted, draw_cloud
from nlme_pymc.inference.importance.observed import Information, Measurement, lacking_curvature
from nlme_pymc.inference.importance.proposal import Proposal
from nlme_pymc.inference.importance.scores import expand
from nlme_pymc.inference.modes import with_missed_modes
from nlme_pymc.inference.surrogate import scales_at
from nlme_pymc.inference.symmetry import Symmetry, find_symmetries
from nlme_pymc.inference.trust_region import WIDEST_RADIUS, Estimate
from nlme_pymc.model.distribution import PopulationDistribution
from nlme_pymc.model.population import Population

# Points for -2LL, in all and for each subject, which keep a textbook model's error near 0.03.
_TOTAL_POINTS, _PER_SUBJECT = 2**17, (256, 4096)
# A factor on the number of points that halves an error. Pilots have two such factors fewer than
# usual, and an integrated model, whose points cost far more, one. The roughest get up to three more.
_STEP = 4
# The error of -2LL that is accepted. It may grow as the root of the number of subjects beyond these.
_ERROR, _MANY_SUBJECTS = 0.45, 300
# A pilot is worth repeating if its error was below this share of the last one's.
_IMPROVING = 0.8
# A decrement counts if it is above half of -2LL's final error, and above this, which grows as the
# scores' noise does where points are fewer.
_LEAST_TOLERANCE = 0.05


@dataclass(frozen=True, eq=False)
class Sampled:
    """What an estimate came from, and what the next one starts from. ``size`` is in points a subject."""

    compiled: CompiledModel
    weighted: Weighted
    conditioned: Conditioned
    site: Site
    size: float
    earlier_error: float

    @cached_property
    def proposal(self) -> Proposal:
        return adapted(self.compiled, self.weighted)

    def transport(self, distribution: PopulationDistribution) -> Transport:
        new = Conditioned(self.site.information, distribution)
        return Transport.between(self.site, self.conditioned, new)


def _is_far(near: Estimate, theta: np.ndarray) -> bool:
    return near.distance(theta) > WIDEST_RADIUS / _STEP


class ImportanceSampler:
    """Full clouds take their standard points from ``points``, and all else comes from ``rng``.
    ``precision`` is a factor on the number of points."""

    def __init__(
        self, population: Population, compiled: CompiledModel, rng: np.random.Generator,
        points: np.random.Generator, precision: float = 1,
    ) -> None:  # fmt: skip
        self.population, self.compiled, self.rng, self._points = population, compiled, rng, points
        thrift = _STEP if compiled.graph.system.integrated else 1
        total, self._least_tolerance = _TOTAL_POINTS / thrift, _LEAST_TOLERANCE * thrift
        wanted = np.clip(2 ** np.round(np.log2(total / population.n_subjects)), *_PER_SUBJECT)
        self.usual_size, self.failed_solves = float(wanted * precision), 0
        self._most, self._thrift = self.usual_size * _STEP**3 / 2, thrift
        self._error = _ERROR * np.sqrt(
            max(population.study.n_subjects / _MANY_SUBJECTS, 1) / precision
        )
        self.symmetries: list[Symmetry] | None = None
        self._curvature: tuple[float, np.ndarray] | None = None
        self._scouted_at: np.ndarray | None = None

    def thinned(self, thinning: float, proposal: Proposal) -> float:
        return max(self.usual_size / thinning, proposal.least_points)

    def begin(
        self, theta: np.ndarray, proposal: Proposal, centres: np.ndarray | None = None,
        size: float | None = None,
    ) -> Estimate:  # fmt: skip
        """The first estimate, at ``theta`` with its closed variances made visible. The proposal is for
        a population with these ``centres``, by default theta's."""
        population, distribution = self.population, self.population.distribution(theta)
        x = distribution.complete(proposal.main[0])
        old = Conditioned(data_information(self.compiled, x, distribution.segments), distribution)
        visible = scales_at(Derivatives(population, theta), distribution, old.information).visible
        theta = population.covariance.with_least_pivots(theta, visible)
        new = Conditioned(old.data_information, population.distribution(theta))
        shift = 0 * distribution.centres if centres is None else distribution.centres - centres
        target = proposal.centre + np.matvec(old.covariance @ distribution.precision, shift)
        transport = Transport(proposal.centre, new.root @ np.linalg.inv(old.root), target)
        size = size or self.thinned(2 * _STEP, proposal)
        estimate = self._estimate(theta, proposal.moved(transport), size, old.data_information)
        if estimate is None:
            raise EstimationError("Some subject has no likelihood near its last values.")
        return estimate

    def at(self, theta: np.ndarray, near: Estimate) -> Estimate | None:
        state: Sampled = near.state
        proposal = state.proposal.moved(state.transport(self.population.distribution(theta)))
        # A long step shows that the end is not near after all, so it goes back towards a pilot's size.
        if _is_far(near, theta):
            size = max(state.size / _STEP, self.thinned(2 * _STEP, proposal))
            return self._estimate(theta, proposal, size, state.site.information)
        return self._estimate(theta, proposal, state.size, state.site.information, near.mc_error)

    def refined(self, theta: np.ndarray, near: Estimate) -> Estimate | None:
        """Uneven weights bias the scores, and -2LL's error shows how uneven they are. A pilot is
        repeated for as long as that improves the proposals, and then enlarged."""
        state: Sampled = near.state
        doubt = max(near.mc_error / (2 * self._error), near.noise / near.tolerance)
        # A long step that is within the noise is not worth the proposals that have been tuned here.
        theta = near.theta if _is_far(near, theta) else theta
        if self._is_improving(near):
            return self.at(theta, near)
        distribution = self.population.distribution(theta)
        is_enough = state.size >= self._most or doubt <= min(state.size / self.usual_size, 1)
        # Subjects' modes come and go as the population moves, so they are sought again.
        has_moved = (
            self._scouted_at is None or near.distance(self._scouted_at) > WIDEST_RADIUS / _STEP**2
        )
        scouts = has_moved and state.weighted.cloud.proposal.is_mixture
        if is_enough and not scouts:
            return None
        known = proposal = state.proposal.moved(state.transport(distribution))
        if scouts:
            proposal, self._scouted_at = self.surveyed(distribution, known), theta
        if is_enough:
            return (
                None
                if proposal is known
                else self._estimate(theta, proposal, state.size, state.site.information)
            )
        size = (
            self.usual_size
            if doubt <= 1
            else min(state.size * np.clip(doubt**2, 2, _STEP), self._most)
        )
        return self._estimate(theta, proposal, size, state.site.information, near.mc_error)

    def likelihood(
        self, theta: np.ndarray, near: Estimate, goes_on: Callable[[str], bool]
    ) -> Weighted:
        """A cloud that is good enough for -2LL: the last one if it is, else one without gradients."""
        state: Sampled = near.state
        distribution, size, error = self.population.distribution(theta), state.size, near.mc_error
        if size >= self.usual_size and error <= self._error:
            return state.weighted
        proposal = state.proposal.moved(state.transport(distribution))
        while True:
            if hurried := not goes_on("computing -2LL"):
                size = self.thinned(2 * _STEP, proposal)
            else:
                size = np.clip(
                    size * np.clip((error / self._error) ** 2, 1 + (error > self._error), _STEP),
                    self.usual_size,
                    self._most,
                )
            if (weighted := self._cloud(distribution, proposal, size, gradients=False)) is None:
                raise EstimationError(
                    "Some subject has no likelihood at the values that were reached."
                )
            if (error := weighted.mc_error) <= self._error or size >= self._most or hurried:
                return weighted
            proposal = adapted(self.compiled, weighted)

    def tuned(self, estimate: Estimate) -> Estimate:
        """With the best proposals that pilots and a second search for modes can give."""
        while (
            self._is_improving(estimate)
            and (again := self.at(estimate.theta, estimate)) is not None
        ):
            estimate = again
        state: Sampled = estimate.state
        if not state.proposal.is_mixture:
            return estimate
        wider = self.surveyed(estimate.expansion.distribution, state.proposal)
        return self._estimate(estimate.theta, wider, state.size, state.site.information) or estimate

    def _is_improving(self, near: Estimate) -> bool:
        state: Sampled = near.state
        is_rough = near.mc_error > self._error or near.noise > near.tolerance
        is_better = near.mc_error < _IMPROVING * state.earlier_error
        return bool(state.size < self.usual_size and is_rough and is_better)

    def curvature(self, estimate: Estimate, *, doubted: bool) -> np.ndarray | None:
        """It is measured once for each size of pilot, and again whenever it is doubted."""
        state: Sampled = estimate.state
        size = self._curvature[0] if self._curvature else 0.0
        is_due = (
            state.weighted.cloud.proposal.is_mixture
            and size < state.size
            and (not size or state.size < self.usual_size)
        )
        if doubted or is_due:
            self._curvature = (
                state.size,
                lacking_curvature(estimate, state.weighted, state.conditioned),
            )
        return self._curvature[1] if self._curvature else None

    def surveyed(self, distribution: PopulationDistribution, proposal: Proposal) -> Proposal:
        if self.symmetries is None:
            self.symmetries = find_symmetries(self.compiled, distribution, proposal.main[0])
        return with_missed_modes(self.compiled, distribution, proposal, self.symmetries, self.rng)

    def survey(self, theta: np.ndarray, proposal: Proposal) -> Estimate:
        """An estimate at an optimum, fine enough for standard errors and for screening."""
        return self.begin(theta, proposal, size=max(self.thinned(_STEP, proposal), _PER_SUBJECT[0]))

    def observed_information(
        self, near: Estimate, doubt: Callable[[Information], float]
    ) -> Information:
        """Each of its two parts is measured again, with more points, for as long as it adds the more to
        a ``doubt`` that is above 1."""
        state, measurement = near.state, Measurement(near)
        sizes = np.array([state.size, self.thinned(2 * _STEP, state.proposal) / 2])

        # Neither part may take more solving than one cloud for -2LL, which has no gradients, does.
        most = self.usual_size / self._thrift / np.array([1, 1 + measurement.is_solved.sum()])

        def solved(size: float) -> np.ndarray:
            seed = self.rng.integers(2**63)

            def solve(distribution: PopulationDistribution) -> Weighted:
                proposal, rng = (
                    state.proposal.moved(state.transport(distribution)),
                    np.random.default_rng(seed),
                )
                return draw_cloud(self.compiled, distribution, proposal, size, rng, gradients=True)

            return measurement.by_solving(state.conditioned, solve)

        parts = [measurement.by_weights(state.weighted, state.conditioned), solved(sizes[1])]
        while True:
            whole = measurement.information(parts[0] + parts[1])
            doubts = [
                doubt(whole._replace(errors=measurement.information(x).errors)) for x in parts
            ]
            k = int(np.argmax(doubts))
            if doubt(whole) <= 1 or 2 * sizes[k] > most[k]:
                return whole
            sizes[k] = min(sizes[k] * np.clip(doubt(whole) ** 2, 2, _STEP), most[k])
            if k:
                parts[k] = solved(sizes[k])
            elif again := self._estimate(
                near.theta, state.proposal, sizes[k], state.site.information
            ):
                state = again.state
                parts[k] = measurement.by_weights(state.weighted, state.conditioned)

    def _cloud(
        self,
        distribution: PopulationDistribution,
        proposal: Proposal,
        size: float,
        *,
        gradients: bool,
    ) -> Weighted | None:
        rng = self._points if size >= self.usual_size else self.rng
        weighted = draw_cloud(self.compiled, distribution, proposal, size, rng, gradients=gradients)
        self.failed_solves += weighted.cloud.failed_solves
        return weighted if weighted.minus2ll < np.inf else None

    def _estimate(
        self,
        theta: np.ndarray,
        proposal: Proposal,
        size: float,
        information: np.ndarray,
        earlier_error: float = np.inf,
    ) -> Estimate | None:
        """``information`` is the subjects' H nearby, which that at a new draw is averaged with."""
        distribution = self.population.distribution(theta)
        if (weighted := self._cloud(distribution, proposal, size, gradients=True)) is None:
            return None
        x = distribution.complete(
            weighted.resample(np.arange(len(proposal.shares)), 1, self.rng)[:, 0]
        )
        latest = data_information(self.compiled, x, distribution.segments)
        information = (information + latest) / 2 if len(distribution.random) else latest
        conditioned = Conditioned(information, distribution)
        expansion, errors = expand(weighted, conditioned)
        site = Site.matching(distribution, expansion.scores, information)
        state = Sampled(self.compiled, weighted, conditioned, site, size, earlier_error)
        final_error = min(weighted.mc_error * min(size / self.usual_size, 1) ** 0.5, self._error)
        tolerance = max(final_error / 2, self._least_tolerance)
        return Estimate(
            self.population,
            theta,
            expansion.log_concave(),
            errors,
            weighted.mc_error,
            tolerance,
            state,
        )
