"""Read a user's observed variables as the observation models of the data's endpoints."""

from collections.abc import Iterator
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.model import discrete, errors
from nlme_pymc.model.expressions import Expression, apply, compute, name, names_in, substitute, walk
from nlme_pymc.model.families import Family
from nlme_pymc.model.graph_values import Unsplittable
from nlme_pymc.model.priors import unchecked
from nlme_pymc.model.programs import VALUE, Density, Program
from nlme_pymc.model.unrolling import Entries
from nlme_pymc.splitting.algebra import is_smooth
from nlme_pymc.splitting.numbers import Number
from nlme_pymc.splitting.reading import Reader

# The residual errors that have a form of their own, by their sigmas and how those combine.
_FORMS = (
    (("add",), "squares"),
    (("prop",), "squares"),
    (("add", "prop"), "squares"),
    (("add", "prop"), "sum"),
)


class Observed(NamedTuple):
    """An endpoint's ``model``, the ``outputs`` that it reads, and the user's names for its sigmas."""

    model: Any
    outputs: dict[str, Expression]
    sigmas: dict[str, str]


def _orders(values: np.ndarray, wanted: np.ndarray) -> Iterator[np.ndarray]:
    """Ways in which a variable may hold the observations: as they are, transposed, or shuffled."""
    positions = np.arange(values.size).reshape(values.shape)
    yield from (positions.ravel(), positions.T.ravel())
    if len(np.unique(wanted)) == len(wanted):
        yield np.argsort(values.ravel())[np.argsort(np.argsort(wanted))]


def endpoints_of(read: Reader, variable: Tensor) -> dict[str, Entries]:
    """Where an observed variable has the observations of each endpoint that it covers."""
    data, values = read.data, read.values(read.model.rvs_to_values[variable])
    endpoint, observed = data.observations.endpoint.to_numpy(), data.observations.dv.to_numpy()
    for names in [data.endpoints, *((each,) for each in data.endpoints)]:
        rows = np.flatnonzero(np.isin(endpoint, names))
        for at in _orders(values, observed[rows]) if len(rows) == values.size else ():
            if np.allclose(values.ravel()[at], observed[rows], rtol=1e-6, atol=0):
                return {key: Entries(rows, at).where(endpoint[rows] == key) for key in names}
    raise Unsplittable(
        f"The {values.size} observed values of {variable.name!r} are not the data's {len(observed)}, "
        "nor one endpoint's, in their order. Use observed=data.observations.dv. To fit a "
        "logarithm, put it in the data's DV column, or use pm.LogNormal."
    )


def _read_family(read: Reader, family: Family, entries: Entries, index: list[Any]) -> Family:
    if family.name == "Mixture" and len(family.parameters) == 2:
        # One distribution holds all the components, along its last axis.
        weights, components = family.parameters
        count = read.values.shape(weights)[-1]
        parts = [_read_family(read, components, entries, [*index, k]) for k in range(count)]
        shares = [read.operand(weights, entries, [*index, k]) for k in range(count)]
        return Family(family.name, (shares, *parts))
    parameters: list[Any] = []
    for part, rank in zip(family.parameters, family.ranks, strict=True):
        if isinstance(part, Family):
            parameters.append(_read_family(read, part, entries, index))
        elif rank:
            count = read.values.shape(part)[-1]
            parameters.append([read.operand(part, entries, [*index, k]) for k in range(count)])
        else:
            parameters.append(read.operand(part, entries, index))
    return Family(family.name, (*parameters,))


def read_distribution(read: Reader, variable: Tensor, entries: Entries) -> Family | Density:
    if variable.owner.op.ndim_supp:
        raise Unsplittable(
            f"{variable.name!r} cannot be split by subject: its values are not independent given its "
            "parameters, as under a Gaussian process. For correlated errors, see nl.error."
        )
    sizes = read.values(read.model.rvs_to_values[variable]).shape
    if family := Family.of(variable):
        return _read_family(read, family, entries, entries.position(sizes))
    value = pt.tensor(dtype=variable.dtype, shape=sizes)
    read.bound[value] = name(VALUE)
    read.values.declare_random(value, sizes)
    # The graph is rewritten in a copy, which must not reach the model's own variables.
    stand_ins = {x: x.type() for x in variable.owner.inputs if read.values.is_random(x)}
    density = unchecked(pm.logp(graph_replace(variable, stand_ins), value))
    density = graph_replace(density, {new: old for old, new in stand_ins.items()}, strict=False)
    return Density(read(density, entries), not variable.dtype.startswith("float"))


def _error_sigmas(
    centre: Expression, spread: Expression, free: dict[str, Number], signed: bool
) -> tuple[dict[str, str], str] | None:
    """The numbers that are the sigmas of one of the usual forms, and that form. Those take the size of
    the prediction, which matters if that is ``signed``."""
    spread = substitute(spread, {centre: name(VALUE)})
    numbers = [key for key in names_in(spread) if key != VALUE]
    if not free.keys() >= set(numbers) or not is_smooth(spread):
        return None
    points = np.random.default_rng(0).uniform(0.5, 2, (len(numbers) + 1, 3))
    points[0, 0] *= -0.1 if signed else 1
    values = dict(zip([VALUE, *numbers], points, strict=True))
    for keys, form in _FORMS:
        for order in permutations(numbers) if len(keys) == len(numbers) else ():
            sigmas = dict(zip(keys, order, strict=True))
            usual = errors.usual_spread(
                form, values[VALUE], {k: values[n] for k, n in sigmas.items()}
            )
            own = np.broadcast_to(compute(spread, values), 3)
            if np.isclose(own, usual)[own > 0].all() and (own[1:] > 0).all():
                return sigmas, form
    return None


def _as_error(
    endpoint: str,
    family: Family,
    numbers: dict[str, Number],
    others: list[Expression],
    *,
    signed: bool,
) -> Observed:
    centre, spread = family.parameters
    used = set(names_in(centre, *others))
    free = {k: own for k, own in numbers.items() if k not in used and own.range == (0, np.inf)}
    if family.name == "LogNormal":
        is_plain = spread.op == "name" and spread.value in free
        centre = centre.operands[0] if centre.op == "log" else apply("exp", centre)
        make: Any = errors.log_error
        found = ({"log": spread.value}, "") if is_plain else None
    else:
        make, found = errors.error, _error_sigmas(centre, spread, free, signed)
    if found is None:
        outputs = {endpoint: centre} | ({} if spread.op == "name" else {f"sd_{endpoint}": spread})
        argument = spread if spread.op == "name" else name(f"sd_{endpoint}")
        return Observed(make(sd=Program(argument, "")), outputs, {})
    sigmas, form = found
    starts = {"sigma" if key == "log" else key: numbers[own].start for key, own in sigmas.items()}
    return Observed(make(**starts, **{"form": form} if form else {}), {endpoint: centre}, sigmas)


def as_observed(
    endpoint: str,
    distribution: Family | Density,
    numbers: dict[str, Number],
    others: list[Expression],
    *,
    signed: bool,
) -> Observed:
    """One of the library's own models if it is one, since those have residuals. ``others`` are the
    expressions that the rest of the likelihood reads."""
    if isinstance(distribution, Density):
        return _as_density(endpoint, distribution)
    first = distribution.parameters[0]
    if distribution.name in ("Normal", "LogNormal"):
        return _as_error(endpoint, distribution, numbers, others, signed=signed)
    if distribution.name == "Poisson":
        return Observed(discrete.counts(), {endpoint: first}, {})
    if distribution.name == "Bernoulli" and first.op == "sigmoid":
        return Observed(discrete.binary(), {endpoint: first.operands[0]}, {})
    outputs: dict[Expression, Expression] = {}

    def channel(leaf: Any) -> Any:
        if isinstance(leaf, list):
            return [*map(channel, leaf)]
        return _channel(endpoint, leaf, outputs)

    program = Program(distribution.mapped(channel), distribution.name)
    return Observed(program, {own.value: value for value, own in outputs.items()}, {})


def _channel(endpoint: str, value: Expression, outputs: dict[Expression, Expression]) -> Expression:
    """``value`` as an output of the structure, unless it is a constant."""
    if value.op == "number":
        return value
    return outputs.setdefault(value, name(f"{endpoint}_{len(outputs) + 1}"))


def _as_density(endpoint: str, density: Density) -> Observed:
    """The largest parts that do not read the observed value become outputs."""
    reading, outputs = {name(VALUE)}, dict[Expression, Expression]()
    for part in walk([density.log_density]):
        if reading.intersection(part.operands):
            reading.add(part)
            for operand in part.operands:
                if operand not in reading:
                    _channel(endpoint, operand, outputs)
    own = Density(substitute(density.log_density, outputs), density.is_discrete)
    return Observed(
        Program(own, "CustomDist"), {k.value: value for value, k in outputs.items()}, {}
    )
