"""ArviZ's groups, from a sampler's draws."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import arviz as az
import numpy as np
import pytensor.tensor as pt
import xarray as xr

from nlme_pymc.bayes.batching import batched
from nlme_pymc.bayes.hierarchy import Hierarchy
from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.model.individual import at_first_record
from nlme_pymc.model.names import variable_name
from nlme_pymc.model.priors import unchecked
from nlme_pymc.results.predictive import observation_groups


class Draws(NamedTuple):
    """All chains' draws in a row: the variables' ``values`` in the sampler's coordinates, each subject's
    ``x``, and in a mixture its class."""

    chains: int
    values: list[np.ndarray]
    x: np.ndarray
    classes: np.ndarray


def _by_subject(hierarchy: Hierarchy, x: Tensor, classes: Tensor) -> dict[str, Tensor]:
    population, names = hierarchy.population, hierarchy.names
    values = at_first_record(population, hierarchy.theta, [x[:, k] for k in range(population.size)])
    found = {own: values[name] for name, own in names.parameters.items()}
    for k, name in enumerate(population.model.parameters):
        if k in population.random:
            shift = hierarchy.class_shifts[k][classes] if k in hierarchy.class_shifts else 0.0
            own = variable_name(f"eta_{name}", {*hierarchy.model.named_vars, *found})
            found[own] = x[:, k] - hierarchy.columns[k] - shift
    if population.shares:
        found[names.classes] = classes
    if len(population.random):
        found[names.phi] = x[:, population.random]
    return found


@double_precision()
def posterior_groups(
    hierarchy: Hierarchy, draws: Draws, cores: int | None, rng: np.random.Generator
) -> dict[str, xr.Dataset]:
    model, names, x, classes = hierarchy.model, hierarchy.names, pt.dmatrix(), pt.lvector()
    individual = _by_subject(hierarchy, x, classes)
    graphs = {variable.name: variable for variable in model.unobserved_RVs} | individual
    dims = {name: [*own] for name, own in model.named_vars_to_dims.items()}
    dims |= {name: ["subject", names.effect][: graph.ndim] for name, graph in individual.items()}
    priors = map(unchecked, model.logp(model.free_RVs, jacobian=False, sum=False))
    outputs = [
        *model.replace_rvs_by_values(
            [hierarchy.solver_table(hierarchy.population), *graphs.values()]
        ),
        *priors,
    ]
    arrays = dict(zip(model.value_vars, draws.values)) | {x: draws.x, classes: draws.classes}
    by_chain, segments, *found = (
        each.reshape(draws.chains, len(each) // draws.chains, *each.shape[1:])
        for each in (draws.x, *batched(arrays, outputs)(*arrays.values()))
    )

    def dataset(keys: Iterable[str], parts: list[np.ndarray]) -> Any:
        values = {key: np.array(part) for key, part in zip(keys, parts)}
        coords: Any = {dim: np.array(labels) for dim, labels in model.coords.items()}
        return az.dict_to_dataset(values, coords=coords, dims=dims, skip_event_dims=True)

    compiled = CompiledModel(hierarchy.population, cores)
    return {
        "posterior": dataset(graphs, found),
        "log_prior": dataset((variable.name for variable in model.free_RVs), found[len(graphs) :]),
    } | observation_groups(compiled, by_chain, segments, names.endpoints, rng)
