"""The top of a Bayesian model: the priors, and the distribution that they give the subjects."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.printing import str_for_dist
from pytensor.gradient import disconnected_grad

from nlme_pymc.bayes.declaration import declare
from nlme_pymc.bayes.frem import declare_joint, marginal_fit
from nlme_pymc.bayes.geometry import away_from_boundaries
from nlme_pymc.bayes.horseshoe import declare_horseshoe, with_candidates
from nlme_pymc.bayes.naming import OF_FREM, OF_HORSESHOE, Names, choose_names
from nlme_pymc.bayes.priors import (
    choose_priors,
    default_priors,
)
from nlme_pymc.bayes.theta import Theta, assemble
from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.covariates.frem.result import Frem
from nlme_pymc.covariates.search.space import Candidates
from nlme_pymc.data.records import Data
from nlme_pymc.inference.checks import ConvergenceWarning
from nlme_pymc.model.endpoints import observed_by
from nlme_pymc.model.latent import Latent
from nlme_pymc.model.mixture import for_estimation
from nlme_pymc.model.model import Model
from nlme_pymc.model.population import Population
from nlme_pymc.results.fit import Fit
from nlme_pymc.results.fitting import fit


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """``model`` has the population's variables. ``columns`` are the means of each entry of ``x``, in a
    mixture's first class, and ``omega`` is the random entries' covariance. ``guide`` is a fit nearby."""

    model: pm.Model
    population: Population
    guide: Fit | None
    frem: Frem | None
    names: Names
    theta: Theta
    columns: list[Tensor]
    omega: Tensor

    @cached_property
    def shares(self) -> Tensor:
        """Of every class; one, unless the model is a mixture."""
        if self.population.shares is None:
            return pt.ones(1, dtype="float64")
        later = self.theta[self.population.shares.places]
        return pt.join(0, [1 - later.sum()], later)

    @cached_property
    def class_shifts(self) -> dict[int, Tensor]:
        """What each class adds, for the entries of ``x`` that the classes move."""
        return {
            effect.parameter: pt.join(0, [0.0], self.theta[effect.places])
            for effect in self.population.effects
            if isinstance(effect.term, Latent)
        }

    @cached_property
    def by_class(self) -> Population:
        """The population with a row for each subject in each class."""
        return for_estimation(self.population.model, self.population.data)

    @double_precision()
    def solver_table(self, population: Population) -> Tensor:
        """For either population. The tangents of nonlinear time-varying terms follow theta."""
        if all(effect.term.is_linear for effect in population.varying_effects):
            return pt.as_tensor(population.distribution(population.start).segments)
        # The coefficients' gradients come through their entries of x.
        return disconnected_grad(pt.concatenate(population.segment_columns(self.theta), axis=1))


def _guide(model: Model, data: Data) -> Fit | None:
    """A fit for the geometry alone, so one that fell short will do."""
    if data.observations.dv.isna().any():
        return None
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        return fit(model, data, random_seed=0, progressbar=False)


def declare_hierarchy(
    source: Fit | Frem | Model, data: Data | None, priors: Mapping[str, Any] | None,
    select: Candidates | None, expected_relations: float | None, *, quiet: bool,
) -> Hierarchy:  # fmt: skip
    """The arguments are those of `to_pymc`."""
    if expected_relations is not None and select is None:
        raise ValueError("expected_relations= is about the candidates of select=. Give those too.")
    frem = source if isinstance(source, Frem) else None
    guide: Fit | None
    if isinstance(source, Frem | Fit):
        if data is not None and data is not source.data:
            raise ValueError("A result brings its own data. For others, pass a model: fit.start.")
        guide = marginal_fit(source) if isinstance(source, Frem) else source
        model, data = guide.start, guide.data
    else:
        model, data = source, observed_by(source, data)  # type: ignore[arg-type]
        guide = _guide(model, data)
        model = guide.start if guide else model
    shrunk: list[str] = []
    if select is not None:
        if guide is None or frem is not None:
            raise ValueError("select= needs observed data, and does not combine with a FREM.")
        model, shrunk = with_candidates(guide, select)
    population, guide = Population(model, data), guide and away_from_boundaries(guide)
    names = choose_names(population.model, OF_FREM if frem else OF_HORSESHOE if shrunk else set())
    coords = {"subject": data.subjects.to_numpy(), names.effect: population.random_labels}
    defaults = {k: v for k, v in default_priors(population).items() if k not in shrunk}
    if frem is not None:
        defaults["joint_chol"] = pm.LKJCorr.dist(
            len(frem.parameters) + len(frem.covariates.kept), eta=1
        )
    with pm.Model(coords=coords, model=None) as built:
        values = declare(choose_priors(population, defaults, priors or {}), guide)
        values |= declare_horseshoe(population, shrunk, expected_relations) if shrunk else {}
        if not quiet:
            print("Priors", *(str_for_dist(rv) for rv in built.free_RVs), sep="\n  ")
        theta, omega = assemble(population, values)
        columns = [
            pt.broadcast_to(column, (population.n_subjects,))
            for column in population.mean_columns(theta)
        ]
        if frem is not None:
            columns, omega = declare_joint(
                frem, population, theta, columns, omega, values["joint_chol"]
            )
    return Hierarchy(built, population, guide, frem, names, theta, columns, omega)
