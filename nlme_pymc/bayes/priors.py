"""Priors on a model's numbers: wide ones around the declared starting values, or the user's own."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import _support_point
from pymc.distributions.transforms import Transform, _default_transform
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Apply
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.estimation.result import Fit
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
    """By flat name. They depend on the observations only through starts that were left to auto."""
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
    for block in population.covariance.blocks:
        priors |= {
            population.names[k]: pm.Uniform.dist(-1, 1) for k in block.places if not block.partial
        }
    free = [name for name in population.names if name in priors and name not in model.fixed]
    return {name: priors[name] for name in free} | {
        block_name(population, block): pm.LKJCorr.dist(len(block.dimensions), eta=2)
        for block in population.covariance.blocks
        if block.partial
    }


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


class Standardized(Transform):
    """A variable's usual transform, measured in standard errors from its estimate.

    Samplers jitter their start by 1 in these units. On a log scale that would be a factor of 2.7,
    enough to drop a chain into the flip-flop mode.
    """

    name, ndim_supp = "standardized", 0

    def __init__(self, usual: Transform | None, estimate: float, error: float) -> None:
        self.usual, self.estimate, self.error = usual, pt.as_tensor(estimate), error

    def _frame(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        if self.usual is None:
            return self.estimate, np.float64(self.error if self.error > 0 else 1.0)
        centre = self.usual.forward(self.estimate, *inputs)
        slope = pt.exp(-self.usual.log_jac_det(centre, *inputs))
        return centre, pt.minimum(slope * (self.error if self.error > 0 else np.inf), 0.5)

    def forward(self, value: Any, *inputs: Any) -> Tensor:
        centre, scale = self._frame(inputs)
        return ((self.usual.forward(value, *inputs) if self.usual else value) - centre) / scale

    def backward(self, value: Any, *inputs: Any) -> Tensor:
        centre, scale = self._frame(inputs)
        moved = centre + scale * value
        return self.usual.backward(moved, *inputs) if self.usual else moved

    def log_jac_det(self, value: Any, *inputs: Any) -> Tensor:
        centre, scale = self._frame(inputs)
        usual = self.usual.log_jac_det(centre + scale * value, *inputs) if self.usual else 0 * value
        return usual + pt.log(scale)


class _Started:
    start: np.ndarray


_support_point.register(_Started, lambda op, *_: pt.as_tensor(op.start))


def starting_at(prior: Tensor, start: Any) -> Tensor:
    """The same distribution, with ``start`` as its support point.

    An ``initval`` would do this too, but ``pm.do`` and ``pm.compute_log_likelihood`` refuse those.
    """
    kind = type(prior.owner.op)
    op: Any = object.__new__(type(kind.__name__, (_Started, kind), {"start": np.asarray(start)}))
    vars(op).update(vars(prior.owner.op))
    return Apply(op, prior.owner.inputs, [out.type() for out in prior.owner.outputs]).outputs[
        prior.owner.outputs.index(prior)
    ]


def declare(priors: Mapping[str, Tensor], guide: Fit | None) -> dict[str, Tensor]:
    """Add the priors to the model in context, each starting at its estimate if it allows that."""
    model, variables = pm.modelcontext(None), {}
    estimates, errors = (guide.model.values, guide.standard_errors) if guide else ({}, {})
    for name, prior in priors.items():
        options = {}
        if name in errors and np.isfinite(
            _log_density(prior, start := np.float64(estimates[name]))
        ):
            usual = _default_transform(prior.owner.op, prior)
            options = {"default_transform": Standardized(usual, start, errors[name])}
            prior = starting_at(prior, start)
        variables[name] = model.register_rv(prior, name, **options)
    return variables


def _log_density(prior: Tensor, value: float) -> float:
    """NaN for a prior that depends on other variables, which is then left to start by itself."""
    density = pm.logp(prior, value, warn_rvs=False)
    if any(isinstance(getattr(v.owner, "op", None), RandomVariable) for v in ancestors([density])):
        return np.nan
    return float(density.eval(mode=Mode("py", "None")))


def assemble(population: Population, variables: Mapping[str, Tensor]) -> tuple[Theta, Tensor]:
    """theta, and the Cholesky factor of the random effects' correlations."""
    values: dict[str, Any] = {k: np.float64(v) for k, v in population.model.values.items()} | dict(
        variables
    )
    covariance = population.covariance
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
