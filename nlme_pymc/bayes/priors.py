"""Priors on a model's numbers: wide ones around the declared starting values, or the user's own."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.model.covariance import Block
from nlme_pymc.model.parameters import Parameter
from nlme_pymc.model.population import Population

# A typical value may be 12 times its start, or a twelfth of it, within one standard deviation.
_WIDTH = 2.5


class Theta:
    """theta as separate tensors, so that each variable depends only on the entries that it reads."""

    def __init__(self, entries: list[Tensor]) -> None:
        self._entries = entries

    def __getitem__(self, places: Any) -> Tensor:
        if np.ndim(places) == 0:
            return pt.as_tensor(self._entries[places])
        return pt.stack([self._entries[k] for k in places])


def unit(parameter: Parameter) -> float:
    """The size of an ordinary change on the parameter's transformed scale."""
    if parameter.scale.family != "normal":
        return 1.0
    return max(abs(parameter.typical), parameter.omega) or 1.0


def default_priors(population: Population) -> dict[str, Tensor]:
    """By flat name. Nothing here depends on the observations."""
    model, values, priors = population.model, population.model.values, {}
    for name, parameter in model.parameters.items():
        flat, size = parameter.flat_names(name), unit(parameter)
        if parameter.scale.family == "lognormal":
            priors[flat["typical"]] = pm.LogNormal.dist(np.log(parameter.typical), _WIDTH)
        elif parameter.scale.family == "normal":
            priors[flat["typical"]] = pm.Normal.dist(parameter.typical, 2 * _WIDTH * size)
        else:
            priors[flat["typical"]] = pm.Uniform.dist(parameter.scale.lower, parameter.scale.upper)
        for field in ("omega", "iov"):
            priors[flat[field]] = pm.HalfNormal.dist(max(size, getattr(parameter, field)))
    parameters = list(model.parameters.values())
    for effect in population.effects + population.varying_effects:
        for place, spread in zip(effect.places, effect.basis.std(axis=0)):
            name = population.names[place]
            width = unit(parameters[effect.parameter]) / (spread or 1.0)
            priors[name] = pm.Normal.dist(values[name], width)
    for place in population.sigmas:
        name = population.names[place]
        priors[name] = pm.LogNormal.dist(np.log(values[name]), _WIDTH)
    return {name: priors[name] for name in population.names if name in priors}


def block_name(population: Population, block: Block) -> str:
    names = list(population.model.parameters)
    return "corr_" + "_".join(names[k] for k in population.random[block.dimensions]) + "_chol"


def choose_priors(defaults: Mapping[str, Tensor], given: Mapping[str, Any]) -> dict[str, Tensor]:
    """``defaults`` with the user's in their place. A name beats a pattern; a later pattern wins."""
    chosen = dict(defaults)
    for key in sorted(given, key=lambda key: key in defaults):
        names = [key] if key in defaults else [name for name in defaults if fnmatchcase(name, key)]
        if not names:
            raise ValueError(f"The prior for {key!r} matches nothing. Free: {', '.join(defaults)}.")
        prior = given[key]
        if getattr(prior, "owner", None) is None or prior.name is not None:
            raise TypeError(
                f"The prior for {key!r} must be an unnamed PyMC distribution, as in "
                "pm.Normal.dist(0, 1). To hold a number still, use model.fix(...)."
            )
        chosen |= {name: _independent_copy(prior) for name in names}
    return chosen


def _independent_copy(prior: Tensor) -> Tensor:
    return pm.distributions.shape_utils.change_dist_size(prior, (), expand=True)


def declare(
    population: Population, given: Mapping[str, Any], start: np.ndarray | None
) -> tuple[Theta, Tensor]:
    """Add the priors to the model in context; give theta, and the random effects' correlation root.

    ``start`` holds the natural values at which sampling begins.
    """
    model, covariance = pm.modelcontext(None), population.covariance
    values: dict[str, Any] = {k: np.float64(v) for k, v in population.model.values.items()}
    defaults = {
        k: v for k, v in default_priors(population).items() if k not in population.model.fixed
    }
    for block in covariance.blocks:
        if block.partial:
            defaults[block_name(population, block)] = pm.LKJCorr.dist(len(block.dimensions), eta=2)
        else:
            free = block.places[population.free[block.places]]
            defaults |= {population.names[k]: pm.Uniform.dist(-1, 1) for k in free}
    first = {} if start is None else dict(zip(population.names, start, strict=True))
    for name, prior in choose_priors(defaults, given).items():
        inside = name in first and np.isfinite(
            pm.logp(prior, first[name]).eval(mode="FAST_COMPILE")
        )
        values[name] = model.register_rv(prior, name, initval=first[name] if inside else None)
    root = pt.eye(len(population.random))
    for block in covariance.blocks:
        rows, columns = np.tril_indices(len(block.dimensions), -1)
        names = [population.names[k] for k in block.places]
        if block.partial:
            factor = values[block_name(population, block)]
            for name, row, column in zip(names, rows, columns, strict=True):
                pm.Deterministic(name, (factor[row] * factor[column]).sum())
        else:
            lower = pt.zeros((len(block.dimensions),) * 2)[rows, columns].set(
                [values[k] for k in names]
            )
            factor = pt.linalg.cholesky(lower + lower.T + np.eye(len(block.dimensions)))
        root = root[np.ix_(block.dimensions, block.dimensions)].set(factor)
    theta = [scale.transformed(values[k]) for k, scale in zip(population.names, population.scales)]
    return Theta(theta), root
