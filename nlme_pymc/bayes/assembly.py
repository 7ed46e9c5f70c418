"""Assemble a model's graphs into a ``pm.Model``."""

import warnings
from collections.abc import Mapping
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.printing import str_for_dist
from pytensor.gradient import disconnected_grad

from nlme_pymc.bayes.declaration import declare, starting_at
from nlme_pymc.bayes.frem import declare_joint, marginal_fit
from nlme_pymc.bayes.geometry import Conditioned, away_from_boundaries
from nlme_pymc.bayes.horseshoe import declare_horseshoe, with_candidates
from nlme_pymc.bayes.likelihoods import observe
from nlme_pymc.bayes.naming import OF_FREM, OF_HORSESHOE, Names, choose_names
from nlme_pymc.bayes.op import Structure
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
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.inference.checks import ConvergenceWarning
from nlme_pymc.model.endpoints import observed_by
from nlme_pymc.model.individual import at_first_record
from nlme_pymc.model.latent import Latent
from nlme_pymc.model.model import Model
from nlme_pymc.model.population import Population
from nlme_pymc.results.fit import Fit
from nlme_pymc.results.fitting import fit


def _classes(population: Population, theta: Theta, guide: Fit | None, names: Names) -> Tensor:
    """Declare each subject's class, counted from 0."""
    assert population.shares is not None
    shares = theta[population.shares.places]
    prior = pm.Categorical.dist(pt.join(0, [1 - shares.sum()], shares), shape=population.n_subjects)
    if guide:
        prior = starting_at(prior, guide.individuals.rows % guide.population.n_classes)
    return pm.modelcontext(None).register_rv(prior, names.classes, dims=("subject",))


def _subjects(
    population: Population,
    theta: Theta,
    omega: Tensor,
    guide: Fit | None,
    frem: Frem | None,
    factor: Tensor,
    names: Names,
) -> list[Tensor]:
    """Declare the random effects, and give each entry of ``x`` for every subject."""
    shape, random = (population.n_subjects,), population.random
    columns = [pt.broadcast_to(column, shape) for column in population.mean_columns(theta)]
    if population.shares:
        classes = _classes(population, theta, guide, names)
        for effect in population.effects:
            if isinstance(effect.term, Latent):
                columns[effect.parameter] += pt.join(0, [0.0], theta[effect.places])[classes]
    if not len(random):
        return columns
    means = pt.stack([columns[k] for k in random], axis=1)
    if frem is not None:
        intercepts = dict(zip(population.model.parameters, population.intercepts(theta)))
        typical = pt.stack([intercepts[name] for name in frem.parameters])
        means, omega = declare_joint(frem, population, means, omega, typical, factor)
    elif not population.covariance.blocks:
        omega = theta[population.covariance.pivots]
    prior = population.random_effects(means, omega)
    # From the population's mean, a subject can fall into a minor mode and stay there.
    phi = pm.modelcontext(None).register_rv(
        starting_at(prior, guide.solution.centre[guide.individuals.rows]) if guide else prior,
        names.phi,
        dims=("subject", names.effect),
        default_transform=Conditioned(guide, (*shape, len(random))),
    )
    for j, k in enumerate(random):
        columns[k] = phi[:, j].astype("float64")
    for name, value in at_first_record(population, theta, columns).items():
        if name in names.parameters:
            pm.Deterministic(names.parameters[name], value, dims="subject")
    return columns


def _segment_table(population: Population, theta: Theta) -> Tensor:
    """The engine's table, with the tangents of nonlinear time-varying terms following theta."""
    if all(effect.term.is_linear for effect in population.varying_effects):
        return pt.as_tensor(population.distribution(population.start).segments)
    # The coefficients' gradients come through their entries of x.
    return disconnected_grad(pt.concatenate(population.segment_columns(theta), axis=1))


@double_precision()
def _observations(
    population: Population, theta: Theta, entries: list[Tensor], names: Names
) -> None:
    x = pt.stack(entries[: population.n_structural], axis=1)
    results: Any = Structure(population)(x, _segment_table(population, theta))
    compiled = CompiledModel(population)
    compiled.endpoints = [e._replace(name=names.endpoints[e.name]) for e in compiled.endpoints]
    observe(compiled, results[0], population.mean_columns(theta))


def _guide(model: Model, data: Data) -> Fit | None:
    """A fit for the geometry alone, so one that fell short will do."""
    if data.observations.dv.isna().any():
        return None
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        return fit(model, data, random_seed=0, progressbar=False)


def to_pymc(
    source: Fit | Frem | Model,
    data: Data | None = None,
    *,
    priors: Mapping[str, Any] | None = None,
    select: Candidates | None = None,
    expected_relations: float | None = None,
    quiet: bool = False,
) -> pm.Model:
    """A plain ``pm.Model``, with a prior on each free number under its flat name.

    Parameters
    ----------
    source
        A fit; a FREM; or a model together with ``data``, which is then fitted first. The fit gives
        the sampler its start and its coordinates, and has no part in the priors.
    priors
        Unnamed PyMC distributions by flat name, or by pattern such as ``"omega_*"``. They go
        before the model's own. The defaults are wide, and centred on the declared starting values.
    select, expected_relations
        Candidates, as for a search, to put under a regularised horseshoe; and how many of them are
        thought to matter, by default a tenth. `selection` makes the table.
    quiet
        Do not print the priors.
    """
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
        entries = _subjects(population, theta, omega, guide, frem, values.get("joint_chol"), names)
        _observations(population, theta, entries, names)
    return built
