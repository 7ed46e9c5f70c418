"""Assemble a model's graphs into a ``pm.Model``."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.replace import vectorize_graph

from nlme_pymc.bayes.op import Structure
from nlme_pymc.bayes.priors import Theta, declare
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.data.records import Data
from nlme_pymc.engine.study import Study, observed_by
from nlme_pymc.estimation.guessing import with_guesses
from nlme_pymc.estimation.result import Fit
from nlme_pymc.model.model import Model
from nlme_pymc.model.observations import EXACT, Row
from nlme_pymc.model.population import Population


def effect_names(population: Population) -> list[str]:
    """The random entries of ``x``: parameters, and then ``<parameter>_<occasion>``."""
    names = list(population.model.parameters)
    names += [f"{names[s.parameter]}_{(s.occasion or 0) + 1}" for s in population.slots]
    return [names[k] for k in population.random]


def _subjects(population: Population, theta: Theta, root: Tensor) -> list[Tensor]:
    """Declare the random effects, and give each entry of ``x`` for every subject."""
    shape = (population.n_subjects,)
    columns = [pt.broadcast_to(column, shape) for column in population.mean_columns(theta)]
    if not len(population.random):
        return columns
    means = pt.stack([columns[k] for k in population.random], axis=1)
    sd, options = pt.exp(theta[population.covariance.log_sd]), {"dims": ("subject", "effect")}
    if population.covariance.blocks:
        phi = pm.MvNormal("phi", means, chol=sd[:, None] * root, **options)
    else:
        phi = pm.Normal("phi", means, sd, **options)
    for j, k in enumerate(population.random):
        columns[k] = phi[:, j]
    for k, (name, parameter) in enumerate(population.model.parameters.items()):
        if parameter.omega > 0:
            pm.Deterministic(name, parameter.scale.natural(columns[k]), dims="subject")
    return columns


def _segment_table(population: Population, theta: Theta) -> Tensor:
    """The engine's table, with the tangents of nonlinear time-varying terms following theta."""
    table = pt.as_tensor(population.prior(population.start).segments)
    offsets = len(population.model.regressors)
    column, start = offsets + len(population.typical), population.start
    for effect in population.varying_effects:
        if not effect.term.is_linear:
            rows = pt.broadcast_to(theta[effect.places], effect.basis.shape).copy()
            row, own = pt.vector(), pt.vector()
            value = vectorize_graph(
                effect.term.effect(row, own), {row: pt.as_tensor(effect.basis), own: rows}
            )
            slopes: Any = pt.grad(value.sum(), rows)
            before = effect.value(start) - effect.slopes(start) @ start[effect.places]
            offset = value - slopes @ theta[effect.places] - before
            table = table[:, offsets + effect.parameter].inc(offset)
            table = table[:, column : column + len(effect.places)].set(slopes)
        column += len(effect.places)
    return disconnected_grad(table) if table.owner else table


def _observe(population: Population, channels: Tensor, theta: Theta) -> None:
    """Rows with a plain distribution become an observed variable, and the others a potential."""
    context, study = pm.modelcontext(None), Study(population)
    for endpoint in study.endpoints:
        rows, observation = population.data.observations.iloc[endpoint.rows], endpoint.observation
        inputs, sigmas = endpoint.inputs(channels), endpoint.sigmas(population.mean_columns(theta))
        kinds, values = observation.kinds(rows), observation.encode(rows)
        if len(exact := np.flatnonzero(kinds == EXACT)):
            dim = f"{endpoint.name}_observation"
            context.add_coord(
                dim, rows.index[exact] if rows.index.is_unique else endpoint.rows[exact]
            )
            own = inputs if len(exact) == len(rows) else [column[exact] for column in inputs]
            distribution = observation.over_rows(own, sigmas)
            context.register_rv(distribution, endpoint.name, observed=values[exact], dims=(dim,))
        follows = np.diff(rows.subject, prepend=-1) == 0
        terms = []
        for kind in np.unique(kinds[kinds != EXACT]):
            k = np.flatnonzero(kinds == kind)
            previous = [pt.switch(follows[k], column[k - 1], 0.0) for column in inputs]
            ends = pt.as_tensor(values[k]), pt.as_tensor(rows.limit.to_numpy()[k])
            row = Row(*ends, [column[k] for column in inputs], previous)
            terms.append(observation.log_likelihood(kind, row, sigmas))
        if terms:
            pm.Potential(endpoint.name + "_censored" * bool(len(exact)), pt.concatenate(terms))


def to_pymc(
    fit: Fit | Model, data: Data | None = None, *, priors: Mapping[str, Any] | None = None
) -> pm.Model:
    """The model as a plain ``pm.Model``, with priors on its free numbers.

    Parameters
    ----------
    fit
        A fit, or a model together with ``data``.
    priors
        Unnamed PyMC distributions by flat name, or by pattern such as ``"omega_*"``. The defaults
        are wide, and centred on the declared starting values.
    """
    if isinstance(fit, Fit):
        population, start = fit.population, fit.population.natural(fit.solution.theta)
    else:
        data = observed_by(fit, data)  # type: ignore[arg-type]
        population, start = Population(with_guesses(fit, data), data), None
    coords = {"subject": population.data.subjects.to_numpy(), "effect": effect_names(population)}
    with pm.Model(coords=coords, model=None) as model:
        theta, root = declare(population, priors or {}, start)
        x = pt.stack(_subjects(population, theta, root)[: population.n_structural], axis=1)
        channels, _ = Structure(population)(x, _segment_table(population, theta))  # type: ignore[misc]
        _observe(population, channels, theta)
    return model
