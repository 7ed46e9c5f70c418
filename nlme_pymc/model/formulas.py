"""Typical values that are functions of other parameters and of regressors."""

import inspect
from collections.abc import Callable, Container, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import explicit_graph_inputs

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.dynamics.composition import name_of
from nlme_pymc.dynamics.equations import scalar
from nlme_pymc.model.parameters import Parameter


def bound_arguments(function: Callable[..., Any], available: Container[str]) -> tuple[str, ...]:
    """The names that a function takes: those that it needs, and the optional ones that exist."""
    if hasattr(function, "arguments"):
        return tuple(function.arguments)
    arguments = inspect.signature(function).parameters.values()
    return tuple(a.name for a in arguments if a.name in available or a.default is a.empty)


def trace_formulas(
    parameters: Mapping[str, Parameter], symbols: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Each formula's value, after those of the parameters that it reads."""
    values, reads = {}, {}
    for name, parameter in parameters.items():
        if parameter.formula is None:
            continue
        reads[name], title = bound_arguments(parameter.formula, symbols), f"The formula of {name}"
        if "t" in reads[name]:
            raise ValueError(f"{title} takes t. Write what changes with time in the structure.")
        if absent := [argument for argument in reads[name] if argument not in symbols]:
            raise ValueError(
                f"{title}, {name_of(parameter.formula)}, needs {absent[0]!r}. Declare it in "
                "parameters=, or list it in regressors= if it is a column of the data."
            )
        arguments = {argument: symbols[argument] for argument in reads[name]}
        values[name] = scalar(parameter.formula(**arguments), title)
        if foreign := set(explicit_graph_inputs([values[name]])) - set(arguments.values()):
            raise ValueError(f"{title} uses {foreign.pop()}, which is not one of its arguments.")
    try:
        order = list(TopologicalSorter(reads).static_order())
    except CycleError as error:
        raise ValueError(
            f"The formulas go round in a circle: {' needs '.join(reversed(error.args[1]))}. Give a "
            "formula's own number a name of its own, such as CL0 for CL."
        ) from None
    return {name: values[name] for name in order if name in values}


def parameter_values(
    parameters: Mapping[str, Parameter], formulas: Mapping[str, Tensor],
    symbols: Mapping[str, Tensor], phi: Mapping[str, Tensor],
) -> dict[Tensor, Tensor]:  # fmt: skip
    """For each parameter's symbol, its value in terms of ``phi`` and the regressors."""
    values = {symbols[name]: p.scale.natural(phi[name]) for name, p in parameters.items()}
    for name, formula in formulas.items():
        scale = parameters[name].scale
        centre = scale.transformed(clone_replace(formula, values))
        values[symbols[name]] = scale.natural(centre + phi[name])
    return values
