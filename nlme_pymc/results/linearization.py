"""The normal model that results from expanding the predictions around the conditional modes.

A subject's observations then have the covariance ``V = J Omega J' + G``. By Woodbury's identity
everything needed of it comes from matrices of the size of Omega, however long the record is.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from nlme_pymc.data.measurements import truncation
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.inference.gaussian import summed_form
from nlme_pymc.model.errors import Error
from nlme_pymc.model.individual import differing
from nlme_pymc.model.population import Population


def obstacle(population: Population) -> str:
    """Why this model cannot be linearised; empty if it can."""
    for endpoint, observation in population.model.observations.items():
        if not (isinstance(observation, Error) and observation.is_normal):
            return f"{endpoint!r} does not have a normal residual error"
        if observation.feeds_back:
            return f"the errors of {endpoint!r} are correlated"
    if population.n_classes > 1:
        return "the model is a mixture"
    if truncation(population.data.observations).any():
        return "some observations are truncated"
    return "some observations are censored" if population.data.observations.cens.any() else ""


def require_linear(population: Population) -> None:
    if reason := obstacle(population):
        raise ValueError(f"Linearisation does not apply: {reason}. Use 'importance'.")


def has_random_spread(population: Population) -> bool:
    """Whether a residual error may differ between subjects other than through the prediction. The
    linear model holds that still, and so knows nothing of its random effects."""
    model = population.model
    steady = {"t", *model.regressors, *model.parameters} - set(differing(model))
    steady -= {name for name, parameter in model.parameters.items() if parameter.iov > 0}
    others = (o.arguments(name)[1:] for name, o in model.observations.items())
    return not all(map(steady.issuperset, others))


def by_size(subject: np.ndarray) -> Iterator[np.ndarray]:
    """Positions, as subjects by observations, for the subjects with each number of them."""
    _, starts, counts = np.unique(subject, return_index=True, return_counts=True)
    for count in np.unique(counts):
        yield starts[counts == count, None] + np.arange(count)


class Linearization:
    """Per observation, on the scale on which its error is normal: ``residuals`` at the mode, their
    ``variances``, and the ``jacobian`` in the structural entries of ``x``."""

    def __init__(
        self, population: Population, compiled: CompiledModel, theta: np.ndarray, modes: np.ndarray
    ):
        require_linear(population)
        self._population, self._compiled, self._theta = population, compiled, theta
        self._distribution = distribution = population.distribution(theta)
        random, observed = population.random, compiled.data.observations.dv.to_numpy()
        table = compiled.tabulate(distribution.complete(modes), distribution.segments).channels
        self.residuals, self.variances, self._log_stretch = np.empty((3, len(observed)))
        self.jacobian = np.empty((len(observed), population.n_structural))
        self._variance_slopes = np.zeros((len(observed), population.size))
        for endpoint in compiled.endpoints:
            error, rows, duals = endpoint.observation, endpoint.rows, endpoint.inputs(table)
            channel, sigmas = duals[0], endpoint.sigmas(distribution.means[0])
            assert isinstance(error, Error)
            centre, stretch = error.normal_scale(channel[:, 0])
            value, value_stretch = error.normal_scale(observed[rows])
            self.residuals[rows], self._log_stretch[rows] = value - centre, np.log(value_stretch)
            self.jacobian[rows] = (channel[:, 1:].T * stretch).T
            with np.errstate(divide="ignore", invalid="ignore"):
                spread, by_input, by_sigma = error.log_spread_slopes(
                    [d[:, 0] for d in duals], sigmas
                )
            slopes = np.zeros((len(rows), population.size))
            for k, dual in enumerate(duals[1:], start=1):
                slopes[:, : population.n_structural] += by_input[:, k, None] * dual[:, 1:]
            slopes[:, endpoint.entries], self.variances[rows] = by_sigma, spread**2
            self._variance_slopes[rows] = 2 * slopes * spread[:, None] ** 2
        self._eta = modes - distribution.means[:, random]
        self._groups = [(compiled.subject[rows[:, 0]], rows) for rows in by_size(compiled.subject)]
        self._weighted = self.jacobian / self.variances[:, None]
        self._informed = self._summed_products(self._weighted, self.jacobian)
        self._precision = np.linalg.inv(distribution.covariance)
        self._conditional = np.linalg.inv(self._informed[:, random][:, :, random] + self._precision)

    def _summed_products(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Each subject's sum of outer products, without a matrix for each observation."""
        sums = np.empty((self._population.n_subjects, left.shape[1], right.shape[1]))
        for subjects, rows in self._groups:
            sums[subjects] = left[rows].mT @ right[rows]
        return sums

    @cached_property
    def population_residuals(self) -> np.ndarray:
        """The observations less their mean under the linear model."""
        slopes = self.jacobian[:, self._population.random]
        return np.asarray(self.residuals + np.vecdot(slopes, self._eta[self._compiled.subject]))

    @cached_property
    def minus2ll_by_subject(self) -> np.ndarray:
        residuals, compiled = self.population_residuals, self._compiled
        pull = compiled.by_subject(self._weighted[:, self._population.random] * residuals[:, None])
        terms = np.log(2 * np.pi * self.variances) + residuals**2 / self.variances
        return np.asarray(
            compiled.by_subject(terms - 2 * self._log_stretch)
            - np.vecdot(pull, np.matvec(self._conditional, pull))
            + np.linalg.slogdet(self._distribution.covariance)[1]
            - np.linalg.slogdet(self._conditional)[1]
        )

    @cached_property
    def information(self) -> np.ndarray:
        """The Fisher information in all of theta, with J and the error's argument held fixed."""
        population = self._population
        if has_random_spread(population):
            raise ValueError(
                "Linearised standard errors do not apply: a residual error's formula reads values that "
                "differ between subjects. Use 'importance'."
            )
        random, spread = population.random, population.spread_places
        slopes, sigmas = self._variance_design()
        informed, conditional = self._informed, self._conditional
        marginal = informed - informed[:, :, random] @ conditional @ informed[:, random]
        design = population.design(self._theta)[:, : population.n_structural]
        information = np.zeros((len(self._theta),) * 2)
        means = np.ix_(population.mean_places, population.mean_places)
        information[means] = summed_form(design, marginal, design)

        changes = population.covariance.slopes(self._theta, spread)
        scaled = marginal[:, random][:, None, :, random] @ changes
        information[np.ix_(spread, spread)] = 0.5 * np.tensordot(
            scaled, scaled, ([0, 2, 3], [0, 3, 2])
        )

        weighted = self._weighted[:, random]
        projected = np.empty_like(weighted)
        for subjects, rows in self._groups:
            projected[rows] = weighted[rows] @ conditional[subjects]
        solved = projected @ self._precision
        cross = 0.5 * np.tensordot(changes, np.einsum("js,ja,jb->abs", slopes, solved, solved))
        information[np.ix_(spread, sigmas)], information[np.ix_(sigmas, spread)] = cross, cross.T

        diagonal = (1 / self.variances - 2 * np.vecdot(weighted, projected)) / self.variances
        loops = np.empty((population.n_subjects, len(sigmas), len(random), len(random)))
        for k, slope in enumerate(slopes.T):
            loops[:, k] = self._summed_products(slope[:, None] * projected, weighted)
        information[np.ix_(sigmas, sigmas)] += 0.5 * (
            (slopes.T * diagonal) @ slopes + np.tensordot(loops, loops, ([0, 2, 3], [0, 3, 2]))
        )
        return information + population.penalty.derivatives(self._theta)[1]

    def _variance_design(self) -> tuple[np.ndarray, np.ndarray]:
        """The variances' derivatives in the places of theta that move them, and those places."""
        entries = np.flatnonzero(self._variance_slopes.any(axis=0))
        design = self._population.design(self._theta)[:, entries]
        moves = design.any(axis=(0, 1))
        slopes = np.vecmat(
            self._variance_slopes[:, entries], design[..., moves][self._compiled.subject]
        )
        return slopes, self._population.mean_places[moves]
