"""A fit's uncertainty by each method, and the choice of the default."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
import pandas as pd

from nlme_pymc.inference.estimator import Estimator
from nlme_pymc.inference.gaussian import among
from nlme_pymc.inference.importance.observed import Information
from nlme_pymc.inference.solution import Stream, generator
from nlme_pymc.inference.surrogate import LEAST_DAMPING, SURE
from nlme_pymc.results.linearization import Linearization, has_random_spread, obstacle
from nlme_pymc.results.posterior import sampled_values
from nlme_pymc.results.profiles import Profiled
from nlme_pymc.results.sir import resampled
from nlme_pymc.results.uncertainty import Sampled, Uncertainty, invert

if TYPE_CHECKING:
    from nlme_pymc.results.fit import Fit

type UncertaintyMethod = Literal["importance", "linearization", "sandwich", "profile", "sir"]

# The Monte Carlo error of a standard error that is accepted, as a share of it.
_ACCEPTED = 0.025
# Exact standard errors over linearised ones, at which a 95% interval covers 98% and 92%. The rough
# exact ones of variances differ more by chance alone, so they get the squares.
_AGREEING = (0.84, 1.12)
# Two linearisations of a well-designed study give standard errors within this factor.
_OVERSTATED = 3.0


def _ratios(information: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The standard errors by ``other`` over those by ``information``; 1 where that has none."""
    first, lost = invert(information, information, "linearization")
    second, also_lost = invert(other, information, "linearization")
    variances = np.where(also_lost, np.inf, np.diagonal(second))
    return np.sqrt(np.divide(variances, np.diagonal(first), where=~lost, out=np.ones(len(first))))


class Assessment:
    """Each method is worked out when it is first asked for."""

    def __init__(self, fit: "Fit") -> None:
        self._fit, self._free = fit, np.ix_(*[fit.population.free] * 2)
        names = np.array(fit.population.names)[fit.population.free]
        self._is_inside = ~np.isin(names, fit.solution.boundary)

    def __call__(self, method: UncertaintyMethod | None) -> Uncertainty:
        if method not in (None, *(methods := get_args(UncertaintyMethod.__value__))):
            raise ValueError(
                f"The method must be one of {', '.join(map(repr, methods))}, not {method!r}."
            )
        if self._fit.posterior is not None:
            if method is not None:
                raise ValueError(f"{method!r} needs a maximum. Use the fit without its posterior.")
            return self.sampled
        if method is None:
            return self.linearization if self._linearization_agrees else self.exact
        found: Uncertainty = getattr(self, "exact" if method == "importance" else method)
        return found

    def _normal(self, method: str, covariance: np.ndarray, lost: np.ndarray) -> Uncertainty:
        fit = self._fit
        return Uncertainty(
            method, fit.population, fit.solution.theta, covariance, lost, fit.solution.boundary
        )

    @cached_property
    def linearization(self) -> Uncertainty:
        information = self._fit.linearization.information[self._free]
        return self._normal("linearization", *invert(information, information, "linearization"))

    @property
    def _has_linear_errors(self) -> bool:
        population, has_one_omega = (
            self._fit.population,
            self._fit.distribution.covariance.ndim == 2,
        )
        return has_one_omega and not (obstacle(population) or has_random_spread(population))

    @cached_property
    def _linearization_agrees(self) -> bool:
        """With the exact likelihood as the fit last saw it; and with an expansion around the typical
        values, since one around each subject's own mode lets its data pose as its design."""
        fit, population = self._fit, self._fit.population
        if not self._has_linear_errors:
            return False
        information, rough = fit.linearization.information[self._free], fit.solution.curvature
        if rough is not None and fit.solution.estimated:
            inside = np.ix_(self._is_inside, self._is_inside)
            places = np.flatnonzero(population.free)[self._is_inside]
            powers = 1 + np.isin(places, [*population.covariance.places, *population.sigmas])
            ratios = _ratios(information[inside], rough[inside]) ** (1 / powers)
            if ((ratios < _AGREEING[0]) | (ratios > _AGREEING[1])).any():
                return False
        with np.errstate(all="ignore"):
            typical = Linearization(
                population, fit.compiled, fit.solution.theta, fit.distribution.centres
            )
            other = typical.information[self._free]
        return not np.isfinite(other).all() or bool(
            (_ratios(information, other) <= _OVERSTATED).all()
        )

    @cached_property
    def _scores(self) -> np.ndarray:
        near = self._fit.approximation
        return near.derivatives.subject_scores(near.expansion)

    @cached_property
    def _not_from_data(self) -> np.ndarray:
        """The priors' information, and the curvature that holds a variance at 0."""
        near = self._fit.approximation
        return np.asarray(near.information - near.derivatives.data_information(near.expansion))

    @cached_property
    def _scatter(self) -> np.ndarray | None:
        """Beyond what Monte Carlo error explains. A few subjects cannot show every direction."""
        scores, errors = self._scores, self._fit.approximation.score_errors
        if len(scores) <= 2 * scores.shape[1]:
            return None
        return np.asarray(scores.T @ scores - SURE * errors.T @ errors + self._not_from_data)

    @cached_property
    def _is_measured(self) -> np.ndarray:
        """The curvature means nothing at a boundary, or in a number that hardly acts at all."""
        near = self._fit.approximation
        acts = abs(np.diagonal(near.information)) * near.scales.units**2 > LEAST_DAMPING
        return np.asarray(self._is_inside & acts)

    def _denoised(self, information: Information) -> np.ndarray:
        """Among those numbers. Where the measured curvature drowns in its own error,
        that of the subjects' normal sites stands in, since noise is no sign of a ridge."""
        near, inside = self._fit.approximation, np.flatnonzero(self._is_measured)
        measured, errors = (among(each, inside) for each in information)
        normal = among(near.derivatives.observed_information(near.expansion), inside)
        scale = np.outer(*[near.scales.units[inside]] * 2)
        sizes, axes = np.linalg.eigh(among(near.information, inside) * scale)
        root = (
            axes
            / np.sqrt(abs(sizes) + 1e-12 * (1 + sizes.max(initial=0)))
            * scale.diagonal()[:, None] ** 0.5
        )
        shares, turns = np.linalg.eigh(root.T @ measured @ root)
        basis = root @ turns
        noise = np.linalg.norm(np.vecdot(basis.T @ errors, basis.T), axis=0)
        change = np.where(
            abs(shares) < SURE * noise, np.vecdot(basis.T @ normal, basis.T) - shares, 0
        )
        back = np.linalg.inv(basis)
        return np.asarray(measured + back.T * change @ back)

    def _inverted(self, information: Information) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The covariance, what is lost, and the standard errors' relative Monte Carlo errors."""
        expected, is_measured = self._fit.approximation.information, self._is_measured
        inside = np.ix_(is_measured, is_measured)
        scatter = None if self._scatter is None else self._scatter[inside]
        covariance, lost = np.zeros_like(expected), ~is_measured
        covariance[inside], lost[is_measured] = invert(
            self._denoised(information), expected[inside], "importance", scatter
        )
        changes = np.vecdot(covariance @ information.errors, covariance)
        errors = np.linalg.norm(changes, axis=0) / np.maximum(2 * covariance.diagonal(), 1e-300)
        if not is_measured.all():
            # Fisher's information says what the rest add to the doubt.
            covariance += invert(expected, expected, "importance")[0]
            covariance[inside] -= invert(expected[inside], expected[inside], "importance")[0]
        return covariance, lost & self._is_inside, errors * ~lost

    @cached_property
    def exact(self) -> Uncertainty:
        fit, errors = self._fit, None
        if fit.solution.uncertainty:
            covariance, lost = fit.solution.uncertainty
        else:
            information = fit.sampler().observed_information(
                fit.approximation, lambda found: self._inverted(found)[2].max(initial=0) / _ACCEPTED
            )
            covariance, lost, errors = self._inverted(information)
        if self._has_linear_errors:
            # Monte Carlo noise gives an exact ridge a little curvature; the linear model has none.
            lost = lost | (self.linearization.lost & self._is_inside)
        return replace(self._normal("importance", covariance, lost), relative_errors=errors)

    @cached_property
    def sandwich(self) -> Uncertainty:
        """Huber's, enlarged for the degrees of freedom that the estimates took, as HC1 is."""
        count, size = self._scores.shape
        if count <= size:
            raise ValueError(
                f"Sandwich errors need more subjects than the {size} estimated numbers."
            )
        middle = np.cov(self._scores.T).reshape(size, size) * count * (count - 1) / (count - size)
        outer = self.exact.unconstrained
        covariance = outer @ (middle + self._not_from_data) @ outer
        return replace(self.exact, method="sandwich", unconstrained=covariance)

    @cached_property
    def sampled(self) -> Uncertainty:
        assert self._fit.posterior is not None
        population, size = self._fit.population, len(self._is_inside)
        values = pd.DataFrame(sampled_values(self._fit.posterior, population))
        thetas = np.array([population.nearest(row) for row in values.to_dict("records")])
        like = self._normal("", np.eye(size), np.zeros(size, bool))
        return replace(Sampled.of("the posterior", like, thetas, np.inf), relative_errors=None)

    def _require_maximum(self, method: str) -> None:
        if not self._fit.converged:
            raise ValueError(
                f"{method} needs a fit that has converged. This one: {self._fit.verdict}."
            )

    @cached_property
    def profile(self) -> Uncertainty:
        self._require_maximum("A profile")
        fit = self._fit
        estimator = Estimator(fit.population, fit.compiled, fit.random_seed, fit.solution.precision)
        return Profiled.of(self.exact, estimator, fit.solution)

    @cached_property
    def sir(self) -> Uncertainty:
        self._require_maximum("SIR")
        rng = generator(self._fit.random_seed, Stream.RESAMPLING, 1)
        return resampled(self.exact, self._fit.approximation, rng)
