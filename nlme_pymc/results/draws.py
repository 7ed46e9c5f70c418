"""Draws from each subject's conditional distribution, as ArviZ groups."""

from typing import Any

import numpy as np
import xarray as xr

from nlme_pymc.engine.chains import Chains, Draws
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.engine.kernels.nuts import STATISTICS
from nlme_pymc.inference.importance.cloud import Weighted
from nlme_pymc.model.individual import at_first_record, differing
from nlme_pymc.model.names import variable_name
from nlme_pymc.model.population import Population

# Draws and rates of adaptation. A subject's chains share one step size, and so these draws.
_TUNING = ((32, 0.3), (64, 0.05))
_NUTS: dict[str, Any] = {"acceptance": 0.9, "max_depth": 8}
_TYPES = {"diverging": bool, "failed_solves": bool, "n_steps": int}


def individual_values(
    population: Population, theta: np.ndarray, positions: np.ndarray
) -> dict[str, np.ndarray]:
    """Parameters and random effects by name, from random entries with the subject first.

    A parameter is at its subject's first record, and leaves out the occasions' effects, which
    ``kappa_<name>`` has on its last axis.
    """
    distribution = population.distribution(theta)
    x = distribution.complete(positions)
    eta = x - np.expand_dims(distribution.means, tuple(range(1, x.ndim - 1)))
    values = {name: v.T for name, v in at_first_record(population, theta, list(x.T)).items()}
    effects = {}
    for k, (name, parameter) in enumerate(population.model.parameters.items()):
        if parameter.omega > 0:
            effects[f"eta_{name}"] = eta[..., k]
        if parameter.iov > 0:
            own = [s.parameter == k and s.occasion is not None for s in population.slots]
            effects[f"kappa_{name}"] = eta[..., population.n_parameters + np.flatnonzero(own)]
    return values | effects


def _rows_by_draw(
    weighted: Weighted, shape: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """By subject, chain and draw: the row of a class that is drawn by its probability."""
    count = weighted.distribution.n_classes
    cumulative = weighted.responsibilities.reshape(-1, 1, 1, count).cumsum(axis=-1)[..., :-1]
    rows = np.broadcast_to(
        count * np.arange(len(cumulative))[:, None, None], (len(cumulative), *shape)
    )
    return rows if count == 1 else rows + (rng.random((*rows.shape, 1)) > cumulative).sum(axis=-1)


def conditional_draws(
    population: Population,
    compiled: CompiledModel,
    theta: np.ndarray,
    weighted: Weighted,
    draws: int,
    chains: int,
    rng: np.random.Generator,
) -> tuple[dict[str, xr.Dataset], np.ndarray]:
    """The ``posterior`` and ``sample_stats`` groups, and every subject's ``x`` by chain and draw.

    A chain cannot cross from one mode to another. So each transition starts from a fresh pick from
    the cloud, which visits the modes by their weights, and NUTS moves it off the cloud's points.
    """
    distribution, proposal = weighted.distribution, weighted.cloud.proposal
    random, subjects = population.random, np.arange(len(distribution.means))
    if not len(random):
        return {}, distribution.means[None, None, :: distribution.n_classes]
    rows = _rows_by_draw(weighted, (chains, draws), rng)

    def picked(values: np.ndarray) -> np.ndarray:
        return np.asarray(values[rows, np.arange(chains)[:, None], np.arange(draws)])

    metrics = np.linalg.inv(proposal.main[1])
    sampler = Chains(compiled, weighted.resample(subjects, chains, rng), rng)
    for count, adaptation in _TUNING:
        sampler.sample(
            distribution, metrics, max(count // chains, 8), adaptation=adaptation, **_NUTS
        )
    sampler.restart(weighted.resample(subjects, chains * draws, rng), rng)
    result = sampler.sample(distribution, metrics, 1, adaptation=0.0, **_NUTS)
    result = Draws(*(part.reshape(len(subjects), chains, draws, -1) for part in result))

    dims = ("subject", "chain", "draw", "occasion")
    coords = {
        "chain": range(chains),
        "draw": range(draws),
        "subject": population.study.subjects.to_numpy(),
    }
    constant = population.model.parameters.keys() - differing(population.model)
    posterior = {
        variable_name(name, dims): (dims[: value.ndim], picked(value))
        for name, value in individual_values(population, theta, result.positions).items()
        if name not in constant
    }
    if latent := population.model.latent:
        posterior.setdefault(
            variable_name(latent.column, dims), (dims[:3], rows % latent.levels + 1)
        )
    statistics: dict[str, Any] = {
        name: (dims[:3], picked(result.statistics[..., k]).astype(_TYPES.get(name, float)))
        for k, name in enumerate(STATISTICS)
    }
    statistics["step_size"] = (dims[:3], sampler.steps[rows])
    # The subjects are independent, so together they are one Hamiltonian system.
    statistics["energy"] = (dims[1:3], statistics["energy"][1].sum(axis=0))
    x = np.moveaxis(picked(distribution.complete(result.positions)), 0, 2)
    groups = {
        "posterior": xr.Dataset(posterior, coords),
        "sample_stats": xr.Dataset(statistics, coords),
    }
    return {name: group.transpose("chain", "draw", ...) for name, group in groups.items()}, x
