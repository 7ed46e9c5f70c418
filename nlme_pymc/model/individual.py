"""A subject's own parameters, from its vector ``x`` and what changes over its records."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from pytensor.graph.traversal import explicit_graph_inputs

from nlme_pymc.model.lowering import Graph, graph_of
from nlme_pymc.model.model import Model
from nlme_pymc.model.population import Population
from nlme_pymc.model.tracing import Trace

_FORMULAS: WeakKeyDictionary[Trace, dict[str, Graph]] = WeakKeyDictionary()


def _natural(model: Model, phi: list[Any], regressors: np.ndarray) -> dict[str, Any]:
    """The parameters, from their entries of ``x`` and a table of the regressors."""
    trace, graph = model.trace, model.trace.structure
    if trace not in _FORMULAS:
        inputs = [*graph.phi, *graph.regressors]
        expressions = {name: graph.parameters[trace.symbols[name]] for name in trace.formulas}
        _FORMULAS[trace] = {name: graph_of(each, inputs) for name, each in expressions.items()}
    values = {name: p.scale.natural(own) for (name, p), own in zip(model.parameters.items(), phi)}
    inputs = [*phi[: len(values)], *regressors.T]
    return values | {name: formula(*inputs) for name, formula in _FORMULAS[trace].items()}


def depending_on(model: Model, names: set[str]) -> list[str]:
    """The parameters among ``names``, and those whose formulas lead to any of them."""
    found = set(names)
    for name, formula in model.trace.formulas.items():
        if found & {variable.name for variable in explicit_graph_inputs([formula])}:
            found.add(name)
    return [name for name in model.parameters if name in found]


def differing(model: Model) -> list[str]:
    """The parameters that have a random effect or a class, themselves or through their formulas."""
    own = {name for name, parameter in model.parameters.items() if parameter.omega > 0}
    own |= {name for name, terms in model.effects.items() if "latent" in (t.form for t in terms)}
    return depending_on(model, own)


def at_first_record(population: Population, theta: Any, columns: list[Any]) -> dict[str, Any]:
    """Each parameter under its subject's first covariates, without any occasion's effect.

    ``columns`` are the entries of ``x``, each with the subjects on its last axis. They and
    ``theta`` may be tensors or arrays.
    """
    phi, first = list(columns), population.segments.of_record[population.data.first_records]
    for effect in population.varying_effects:
        shift = effect._replace(basis=effect.basis[first]).value(theta)
        phi[effect.parameter] = phi[effect.parameter] + shift
    return _natural(population.model, phi, population.segments.regressors[first])


def by_record(population: Population, theta: np.ndarray, x: np.ndarray) -> dict[str, np.ndarray]:
    """Each parameter as the structure gets it at each record, with one ``x`` for each subject."""
    segments, parameters = population.segments, population.model.parameters
    x = x[population.data.records.subject.to_numpy()[segments.first_records]]
    phi = x[:, : len(parameters)].copy()
    for effect in population.varying_effects:
        phi[:, effect.parameter] += effect.value(theta)
    for entry, slot in enumerate(population.slots, len(parameters)):
        if slot.occasion is not None:
            phi[:, slot.parameter] += x[:, entry] * (segments.occasion == slot.occasion)
    values = _natural(population.model, list(phi.T), segments.regressors)
    return {name: column[segments.of_record] for name, column in values.items()}
