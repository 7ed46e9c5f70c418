"""Assemble a model's graphs into a ``pm.Model``."""

from collections.abc import Mapping
from typing import Any

import pymc as pm
import pytensor.tensor as pt

from nlme_pymc.bayes.declaration import starting_at
from nlme_pymc.bayes.geometry import Conditioned
from nlme_pymc.bayes.hierarchy import Hierarchy, declare_hierarchy
from nlme_pymc.bayes.likelihoods import observe
from nlme_pymc.bayes.op import Structure
from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.covariates.frem.result import Frem
from nlme_pymc.covariates.search.space import Candidates
from nlme_pymc.data.records import Data
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.model.individual import at_first_record
from nlme_pymc.model.model import Model
from nlme_pymc.results.fit import Fit


def _classes(hierarchy: Hierarchy) -> Tensor:
    """Declare each subject's class, counted from 0."""
    guide, count = hierarchy.guide, hierarchy.population.n_subjects
    prior = pm.Categorical.dist(hierarchy.shares, shape=count)
    if guide:
        prior = starting_at(prior, guide.individuals.rows % guide.population.n_classes)
    return hierarchy.model.register_rv(prior, hierarchy.names.classes, dims=("subject",))


def _random_effects(hierarchy: Hierarchy, means: Tensor) -> Tensor:
    population, guide, names = hierarchy.population, hierarchy.guide, hierarchy.names
    omega = hierarchy.omega
    if not population.covariance.blocks and hierarchy.frem is None:
        omega = hierarchy.theta[population.covariance.pivots]
    prior = population.random_effects(means, omega)
    # From the population's mean, a subject can fall into a minor mode and stay there.
    return hierarchy.model.register_rv(
        starting_at(prior, guide.solution.centre[guide.individuals.rows]) if guide else prior,
        names.phi,
        dims=("subject", names.effect),
        default_transform=Conditioned(guide, (population.n_subjects, len(population.random))),
    ).astype("float64")


def _subjects(hierarchy: Hierarchy) -> list[Tensor]:
    """Declare the subjects' variables, and give each entry of ``x`` for every subject."""
    population, columns = hierarchy.population, [*hierarchy.columns]
    if population.shares:
        classes = _classes(hierarchy)
        for k, shifts in hierarchy.class_shifts.items():
            columns[k] += shifts[classes]
    if len(random := population.random):
        phi = _random_effects(hierarchy, pt.stack([columns[k] for k in random], axis=1))
        for j, k in enumerate(random):
            columns[k] = phi[:, j]
    parameters, formulas = population.model.parameters, population.model.trace.formulas
    for name in [*(name for name in parameters if name not in formulas), *formulas]:
        if name in hierarchy.names.parameters:
            value = at_first_record(population, hierarchy.theta, columns)[name]
            named = pm.Deterministic(hierarchy.names.parameters[name], value, dims="subject")
            # Only an intervention makes the two differ. Without one, PyTensor drops all this.
            change = parameters[name].scale.transformed(named) - parameters[name].scale.transformed(
                value
            )
            columns[[*parameters].index(name)] += pt.switch(pt.eq(named, value), 0.0, change)
    return columns


@double_precision()
def _observations(hierarchy: Hierarchy, entries: list[Tensor]) -> None:
    population, names = hierarchy.population, hierarchy.names
    x = pt.stack(entries[: population.n_structural], axis=1)
    results: Any = Structure(population)(x, hierarchy.solver_table(population))
    compiled = CompiledModel(population)
    compiled.endpoints = [e._replace(name=names.endpoints[e.name]) for e in compiled.endpoints]
    observe(compiled, results[0], population.mean_columns(hierarchy.theta))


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
    hierarchy = declare_hierarchy(source, data, priors, select, expected_relations, quiet=quiet)
    with hierarchy.model:
        _observations(hierarchy, _subjects(hierarchy))
    return hierarchy.model
