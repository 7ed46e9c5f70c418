"""Priors on a model's numbers: wide ones around the declared starting values, or the user's own."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pymc as pm

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.model.covariance import Block
from nlme_pymc.model.names import variable_name
from nlme_pymc.model.parameters import Parameter, Scale
from nlme_pymc.model.population import Population
from nlme_pymc.model.priors import support_of

# A typical value may be 12 times its start, or a twelfth of it, within one standard deviation.
_WIDTH = 2.5


def unit(parameter: Parameter) -> float:
    """The size of an ordinary change on the parameter's transformed scale."""
    if parameter.scale.family != "normal":
        return 1.0
    return max(abs(parameter.typical or 0.0), parameter.omega) or 1.0


def _around(value: float, scale: Scale, size: float) -> Tensor:
    if scale.family == "lognormal":
        return pm.LogNormal.dist(np.log(value), _WIDTH)
    if scale.family == "logarithm":
        return pm.Normal.dist(value, _WIDTH)
    if scale.family == "normal":
        return pm.Normal.dist(value, 2 * _WIDTH * size)
    if scale.family == "shifted":
        width = 2 * _WIDTH * min(value - scale.lower, scale.upper - value)
        return truncated(pm.Normal.dist(value, width), scale.lower, scale.upper)
    return pm.Uniform.dist(scale.lower, scale.upper)


def truncated(prior: Tensor, lower: float, upper: float) -> Tensor:
    """The prior, cut to its number's range if it reaches outside."""
    ends = np.array([lower, upper], dtype=object)
    ends[np.isinf([lower, upper])] = None
    if isinstance(prior.owner.op, pm.Flat.rv_type | pm.HalfFlat.rv_type):
        lower = max(lower, 0.0) if isinstance(prior.owner.op, pm.HalfFlat.rv_type) else lower
        if np.isfinite(upper):
            return pm.Uniform.dist(lower, upper)
        return pm.HalfFlat.dist() if lower == 0 else prior
    least, most = support_of(prior)
    return pm.Truncated.dist(prior, *ends) if least < lower or most > upper else prior


def coefficient_units(population: Population) -> dict[str, float]:
    """For each coefficient, the size at which a standard deviation of its covariate makes an
    ordinary change."""
    parameters = list(population.model.parameters.values())
    return {
        population.names[place]: unit(parameters[effect.parameter]) / (spread or 1.0)
        for effect in population.effects + population.varying_effects
        for place, spread in zip(effect.places, effect.basis.std(axis=0))
    }


def default_priors(population: Population) -> dict[str, Tensor]:
    """By flat name. They depend on the observations only through starts that were left to auto."""
    model, values, priors = population.model, population.model.values, {}
    for name, parameter in model.parameters.items():
        size = unit(parameter)
        if parameter.typical is not None:
            priors[model.flat_name(name)] = _around(
                parameter.typical, parameter.scale_of_typical, size
            )
        for field in ("omega", "iov"):
            spread = max(size, getattr(parameter, field))
            priors[model.flat_name(name, field)] = pm.HalfNormal.dist(spread)
    for name, width in coefficient_units(population).items():
        priors[name] = pm.Normal.dist(values[name], width)
    for place in population.sigmas:
        name = population.names[place]
        priors[name] = _around(values[name], population.scales[place], 1.0)
    for block in population.covariance.blocks:
        names = [
            population.names[k] for k in block.places if not has_joint_prior(population, block)
        ]
        priors |= {name: pm.Uniform.dist(-1, 1) for name in names}
    if population.shares:
        # With the first level's share, and kept to a sum of 1, these are a flat Dirichlet.
        priors |= {population.names[k]: pm.Uniform.dist(0, 1) for k in population.shares.places}
    free = [name for name in population.names if name in priors and name not in model.fixed]
    return {name: priors[name] for name in free} | {
        block_name(population, block): pm.LKJCorr.dist(len(block.dimensions), eta=2)
        for block in population.covariance.blocks
        if has_joint_prior(population, block)
    }


def has_joint_prior(population: Population, block: Block) -> bool:
    """Whether a block's correlations are all free, with no priors of their own."""
    names = {population.names[k] for k in block.places}
    return block.free_correlations and names.isdisjoint(population.model.priors)


def block_name(population: Population, block: Block) -> str:
    return "corr_" + "_".join(population.random_labels[k] for k in block.dimensions) + "_chol"


def choose_priors(
    population: Population, defaults: Mapping[str, Tensor], given: Mapping[str, Any]
) -> dict[str, Tensor]:
    """``defaults`` with the model's own in their place, and those ``given`` in place of both.
    A name beats a pattern; a later pattern wins."""
    chosen = {name: prior.distribution for name, prior in population.model.priors.items()}
    known = {variable_name(name): name for name in defaults} | {name: name for name in defaults}
    for key in sorted(given, key=lambda key: key in known):
        names = [known[key]] if key in known else [n for n in defaults if fnmatchcase(n, key)]
        if not names:
            raise ValueError(f"The prior for {key!r} matches nothing. Free: {', '.join(defaults)}.")
        prior = given[key]
        if getattr(prior, "owner", None) is None or prior.name is not None:
            raise TypeError(
                f"The prior for {key!r} must be an unnamed PyMC distribution, as in "
                "pm.Normal.dist(0, 1). To hold a number still, use model.fix(...)."
            )
        chosen |= dict.fromkeys(names, prior)
    ranges = dict(zip(population.names, population.ranges, strict=True))
    for name, prior in chosen.items():
        prior = _independent_copy(prior)
        chosen[name] = truncated(prior, *ranges[name]) if name in ranges else prior
    return {**defaults, **chosen}


def _independent_copy(prior: Tensor) -> Tensor:
    return pm.distributions.shape_utils.change_dist_size(prior, (), expand=True)
