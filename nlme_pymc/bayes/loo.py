"""Each subject's likelihood with its random effects integrated out, for leave-one-subject-out."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors

from nlme_pymc.bayes.geometry import Conditioned
from nlme_pymc.bayes.naming import choose_names
from nlme_pymc.bayes.op import Structure
from nlme_pymc.data.records import Data
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.inference.checks import check_counts
from nlme_pymc.inference.importance.cloud import draw_cloud
from nlme_pymc.inference.progress import progress
from nlme_pymc.inference.solution import Seed
from nlme_pymc.model.mixture import for_estimation
from nlme_pymc.model.names import variable_name
from nlme_pymc.model.population import Population
from nlme_pymc.results.fitting import evaluate


def _present_data(model: pm.Model, population: Population) -> Data:
    """The study, with any values that ``pm.set_data`` has changed."""
    data, names = population.data, choose_names(population.model, set())
    held = [
        *names.parameters.values(),
        *map(variable_name, np.array(population.names)[population.free]),
    ]
    if held := [name for name in held if name in model and model[name] in model.data_vars]:
        raise ValueError(
            f"pm.do has set {held[0]}, which this would not see. Fix the number in the model instead."
        )
    observed = data.observations.dv.to_numpy()
    values, endpoints = observed.copy(), CompiledModel(population).endpoints
    for endpoint, variable in zip((e for e in endpoints if len(e.rows)), model.observed_RVs):
        present = endpoint.observation.decode(model.rvs_to_values[variable].get_value())
        is_same = np.allclose(present, observed[endpoint.rows], rtol=1e-6, atol=0)
        values[endpoint.rows] = observed[endpoint.rows] if is_same else present
    return data if (values == observed).all() else data.with_observations(values, censored=True)


def compute_subject_log_likelihood(
    idata: xr.DataTree,
    *,
    model: pm.Model | None = None,
    points: int = 128,
    cores: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """A copy of ``idata`` whose ``log_likelihood`` has one value for each draw and subject.

    ``az.loo`` and ``az.compare`` then leave out whole subjects, and predict them as new ones.

    Parameters
    ----------
    model
        The model from `to_pymc` that was sampled; by default the one in context.
    points
        Importance points for each subject and draw.
    """
    check_counts(points=points)
    model = pm.modelcontext(model)
    ops = [
        v.owner.op
        for v in ancestors(model.observed_RVs)
        if v.owner and isinstance(v.owner.op, Structure)
    ]
    fit = next(
        (t.fit for t in model.rvs_to_transforms.values() if isinstance(t, Conditioned)), None
    )
    if not ops or fit is None or "joint_mean" in model.named_vars:
        raise ValueError(
            "This needs a model with random effects from nl.to_pymc, and not of a FREM."
        )
    declared_population, rng = ops[0].population, np.random.default_rng(random_seed)
    data = _present_data(model, declared_population)
    population = for_estimation(declared_population.model, data)
    if data is not declared_population.data:
        fit = evaluate(fit.model, data, cores=cores, random_seed=rng, progressbar=False)
    state = fit.approximation.state
    posterior: Any = idata["posterior"]
    compiled, declared = CompiledModel(population, cores), population.model.values
    draws = {
        name: posterior[variable_name(name)].values
        for name, free in zip(population.names, population.free)
        if free
    }
    values = np.empty(
        (posterior.sizes["chain"], posterior.sizes["draw"], population.study.n_subjects)
    )
    with progress("Integrating", progressbar) as report:
        for index in np.ndindex(values.shape[:2]):
            report(f"chain {index[0]}, draw {index[1]}")
            distribution = population.distribution(
                population.unconstrained(declared | {k: v[index] for k, v in draws.items()})
            )
            proposal = state.proposal.moved(state.transport(distribution))
            weighted = draw_cloud(compiled, distribution, proposal, points, rng)
            values[index] = distribution.marginal(weighted.log_likelihoods)
    coords = {
        "chain": posterior.chain.values,
        "draw": posterior.draw.values,
        "subject": posterior.subject.values,
    }
    result = idata.copy()
    result["log_likelihood"] = xr.DataTree(
        xr.Dataset({"observations": (tuple(coords), values)}, coords)
    )
    return result
