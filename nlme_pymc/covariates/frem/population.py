"""The parameters' distribution given each subject's observed covariates.

Written as a regression, ``phi = m + B c + eta``, the joint normal is the full fixed-effects model.
Where ``c`` is known only to a mean and a covariance ``V``, that mean takes its place and
``B V B'`` joins the variance of ``eta``. No covariate is ever treated as an observation.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from nlme_pymc.covariates.frem.covariates import Covariates, with_terms
from nlme_pymc.covariates.frem.normal import Completion
from nlme_pymc.inference.gaussian import Expansion, among
from nlme_pymc.model import graph
from nlme_pymc.model.distribution import PopulationDistribution
from nlme_pymc.model.model import Model
from nlme_pymc.model.population import Population
from nlme_pymc.model.terms import Term


def _alike(first: Term, second: Term, covariates: Covariates) -> bool:
    return first.form == second.form or first.spans(second, covariates.data)


def full_model(
    model: Model, covariates: Covariates, parameters: Sequence[str] | None
) -> tuple[Model, list[str]]:
    """The full fixed-effects model with one block over its parameters, and those parameters."""
    random = [name for name, parameter in model.parameters.items() if parameter.omega > 0]
    chosen = (
        random
        if parameters is None
        else [parameters]
        if isinstance(parameters, str)
        else [*parameters]
    )
    if not chosen or not set(chosen) <= set(random):
        raise ValueError(
            f"FREM's parameters need random effects. Choose among {random}, not {chosen}."
        )
    chosen = [name for name in random if name in chosen]
    for name in chosen:
        for own in model.effects.get(name, ()):
            repeated = any(
                own.column == t.column and _alike(own, t, covariates) for t in covariates.terms
            )
            if repeated and not model.fixed >= set(own.coefficient_names(name)):
                raise ValueError(
                    f"The model already estimates this effect of {own.column} on {name}, so FREM "
                    "could not tell the two apart. Fix its coefficient, or remove it."
                )
    model = model.with_correlation(*chosen) if len(chosen) > 1 else model
    model = with_terms(model, chosen, covariates.terms)
    dependent = np.setdiff1d(np.arange(len(covariates.owners)), covariates.kept)
    frozen = [
        names[k]
        for names in coefficient_names(model, len(covariates.terms), chosen)
        for k in dependent
    ]
    return model.fix(**dict.fromkeys(frozen, 0.0)), chosen


def coefficient_names(model: Model, count: int, parameters: Sequence[str]) -> list[list[str]]:
    """For each parameter, those of its last ``count`` terms."""
    last = {name: model.effects[name][-count:] if count else () for name in parameters}
    return [
        [flat for term in terms for flat in term.coefficient_names(name)]
        for name, terms in last.items()
    ]


class JointPopulation(Population):
    """``slope_places`` is where B lies in theta, and ``rows`` are its parameters' random entries."""

    def __init__(self, model: Model, covariates: Covariates, parameters: Sequence[str]) -> None:
        count = len(covariates.terms)
        effects = {name: [*terms] for name, terms in model.effects.items()}
        for name in parameters:
            effects[name][-count:] = [replace(term, fill="ref") for term in effects[name][-count:]]
        filled = model.with_only_effects(effects)
        super().__init__(filled, covariates.data)
        self.covariates, self.parameters = covariates, list(parameters)
        names = coefficient_names(model, count, parameters)
        self._all_places = np.array([self.places(row) for row in names])
        self.slope_places = self._all_places[:, covariates.kept]
        self.entries = np.array([list(model.parameters).index(name) for name in parameters])
        self.rows = np.searchsorted(self.random, self.entries)
        self.completion: Completion | None = None
        self._given: Completion | None = None

    def under(self, model: Model) -> "JointPopulation":
        assert self._given is not None
        return JointPopulation(model, self.covariates, self.parameters).given(self._given)

    def given(self, completion: Completion) -> Self:
        population, table = copy.copy(self), np.zeros(self.covariates.values.shape)
        table[:, self.covariates.kept] = completion.means
        column_of = {place: k for row in self._all_places for k, place in enumerate(row)}
        population.effects = [
            e._replace(basis=table[:, [column_of[k] for k in e.places]])
            if e.places[0] in column_of
            else e
            for e in self.effects
        ]
        population._given = completion
        population.completion = completion if completion.covariances.any() else None
        vars(population).pop("_first_design", None)
        return population

    def slopes(self, theta: np.ndarray) -> np.ndarray:
        """B, with a row for every random entry."""
        slopes = np.zeros((len(self.random), self.slope_places.shape[1]))
        slopes[self.rows] = theta[self.slope_places]
        return slopes

    def distribution(self, theta: np.ndarray) -> PopulationDistribution:
        distribution, slopes = super().distribution(theta), self.slopes(theta)
        if self.completion is None:
            return distribution
        unseen = graph.covariance(slopes, self.completion.covariances)
        return replace(distribution, covariance=distribution.covariance + unseen)

    def covariance_design(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if self.completion is None:
            return None
        covariances, size = self.completion.covariances, len(self.random)
        subjects, uncertain = covariances.any(axis=(1, 2)), covariances.any(axis=(0, 1))
        rows, columns = np.tril_indices(size)
        entries = np.eye(size)[rows, :, None] * np.eye(size)[columns, None]
        # By subject and entry of B V B', the gradient in B.
        gradients = graph.factor_gradient(self.slopes(theta), covariances[subjects, None], entries)
        gradients = gradients[:, :, self.rows][..., uncertain].reshape(*gradients.shape[:2], -1)
        places = np.searchsorted(self.mean_places, self.slope_places[:, uncertain].ravel())
        changes, own = np.zeros((self.n_subjects, len(places), size, size)), subjects.nonzero()[0]
        changes[own[:, None], :, rows, columns] = gradients
        changes[own[:, None], :, columns, rows] = gradients
        return places, changes

    def informed(self, theta: np.ndarray, expansion: Expansion) -> Completion:
        """The covariates, given each subject's observations as well."""
        assert self.completion is not None
        means, covariances, minus2ll = self.completion
        loadings = covariances @ self.slopes(theta).T
        learnt = among(expansion.information, self.random)
        shifts = np.matvec(loadings, expansion.scores[:, self.random])
        return Completion(means + shifts, covariances - loadings @ learnt @ loadings.mT, minus2ll)
