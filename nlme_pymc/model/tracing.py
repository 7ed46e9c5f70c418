"""Run a model's functions once, on symbols, and check that everything in them is bound and used."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, explicit_graph_inputs

from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.dynamics.composition import name_of
from nlme_pymc.dynamics.equations import Doses, scalar, solve
from nlme_pymc.dynamics.generation import StructureGraph
from nlme_pymc.dynamics.system import gather
from nlme_pymc.model.custom import as_observation
from nlme_pymc.model.errors import check_sources
from nlme_pymc.model.formulas import parameter_values, trace_formulas
from nlme_pymc.model.observations import Observation
from nlme_pymc.model.parameters import Parameter


@dataclass(frozen=True, eq=False)
class Trace:
    """A model's graphs. They hold none of its numbers, so all its edits share them.

    ``symbols`` stand for the time, the parameters and the regressors. ``channels`` are the values,
    by name, that the observation models read. ``formulas`` are the typical values that are
    functions, each after those that it reads. ``integrating`` is the same with cumulative hazards
    integrated, if this one has them in closed form.
    """

    structure: StructureGraph
    symbols: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    formulas: Mapping[str, Tensor]
    channels: tuple[str, ...]
    integrating: "Trace | None"


def call_structure(structure: Callable[..., Any], symbols: Mapping[str, Any]) -> dict[str, Tensor]:
    if not callable(structure):
        raise TypeError(f"The structure must be a function, such as nl.pk.iv_1cpt: {structure!r}.")
    name = name_of(structure)
    bound: dict[str, Any] = {}
    for argument in inspect.signature(structure).parameters.values():
        if argument.kind is argument.VAR_KEYWORD:
            bound |= {key: value for key, value in symbols.items() if key != "doses"}
        elif argument.name in symbols:
            bound[argument.name] = symbols[argument.name]
        elif argument.default is argument.empty:
            declared = ", ".join(key for key in symbols if key not in ("t", "doses")) or "none"
            raise ValueError(
                f"{name} needs {argument.name!r}. Declare it in parameters=, or list it in "
                f"regressors= if it is a column of the data. Declared: {declared}."
            )
    outputs = structure(**bound)
    if not isinstance(outputs, Mapping):
        raise TypeError(f"{name} must return its outputs in a dict, as in {{'cp': ...}}.")
    return {key: scalar(value, f"Output {key!r} of {name}") for key, value in outputs.items()}


@double_precision()
def trace(
    structure: Callable[..., Any],
    parameters: Mapping[str, Parameter],
    regressors: Sequence[str],
    declared: Mapping[str, Any],
    earlier: Trace | None = None,
) -> tuple[Trace, dict[str, Observation]]:
    """With an ``earlier`` trace of the structure, that is not run again: it may have changed."""
    names = ["t", *parameters, *regressors]
    if len({"doses", *names}) <= len(names):
        raise ValueError("t, doses, the parameters and the regressors must all differ in name.")
    if earlier is None:
        symbols = {name: pt.dscalar(name) for name in names}
        outputs = call_structure(structure, symbols | {"doses": Doses()})
        formulas = trace_formulas(parameters, symbols)
    else:
        symbols, outputs, formulas = map(dict, (earlier.symbols, earlier.outputs, earlier.formulas))
    available = symbols | outputs
    observations = {key: as_observation(key, value, available) for key, value in declared.items()}
    check_sources(observations)
    integrals = {k: v for e, o in observations.items() for k, v in o.integrals(e).items()}
    clocks = {
        k: _clock(k, available[v], symbols["t"]) for k, v in integrals.items() if v in available
    }

    def assemble(values: Mapping[str, Tensor], integrating: Trace | None = None) -> Trace:
        channels = _channels(structure, observations, values, list(outputs))
        graph = _graph(structure, channels, parameters, regressors, symbols, formulas)
        return Trace(graph, symbols, outputs, formulas, tuple(channels), integrating)

    alternative = assemble(available | clocks) if set(clocks) & set(available) else None
    return assemble(clocks | available, alternative), observations


def required(structure: Callable[..., Any]) -> list[str]:
    # What is not a function is refused when it is traced.
    arguments = inspect.signature(structure).parameters.values() if callable(structure) else ()
    return [a.name for a in arguments if a.default is a.empty and a.name not in ("t", "doses")]


def _clock(name: str, hazard: Tensor, time: Tensor) -> Tensor:
    (state,) = solve(lambda t, total: {"total": hazard}, time).values()
    state.name, state.tag.equation.is_clock = name, True
    return state


def _channels(
    structure: Callable[..., Any],
    observations: Mapping[str, Observation],
    available: Mapping[str, Tensor],
    outputs: list[str],
) -> dict[str, Tensor]:
    channels = {}
    for endpoint, observation in observations.items():
        for name in observation.arguments(endpoint):
            if name not in available:
                raise ValueError(
                    f"The observation model of {endpoint!r} reads {name!r}, which is not an output "
                    f"of {name_of(structure)} ({', '.join(outputs)}), a parameter or a regressor. "
                    "Rename it, or choose an output with output='...'."
                )
            channels[name] = available[name]
    return channels


def _remedy(structure: Callable[..., Any], unused: str) -> str:
    if unused in required(structure):
        return f"Observe an output that depends on it, or take it out of {name_of(structure)} too."
    arguments = ", ".join(inspect.signature(structure).parameters)
    return f"Remove it, or check its spelling: {name_of(structure)} takes {arguments}."


def require_taken(regressors: Sequence[str], structure: Callable[..., Any], traced: Trace) -> None:
    arguments = inspect.signature(structure).parameters
    if any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values()):
        return
    read = (variable.name for variable in explicit_graph_inputs(traced.formulas.values()))
    taken = {*arguments, *traced.channels, *read}
    if left := [name for name in regressors if name not in taken]:
        raise ValueError(
            f"No function takes the regressor {left[0]!r}. Make it an argument of "
            f"{name_of(structure)}, or remove it from regressors=. For a covariate effect, use "
            f"with_effects and a term such as nl.linear({left[0]!r})."
        )


def _graph(
    structure: Callable[..., Any],
    channels: Mapping[str, Tensor],
    parameters: Mapping[str, Parameter],
    regressors: Sequence[str],
    symbols: Mapping[str, Tensor],
    formulas: Mapping[str, Tensor],
) -> StructureGraph:
    system = gather(list(channels.values()), symbols["t"])
    graphs = [*channels.values(), *system.expressions]
    if foreign := set(explicit_graph_inputs(graphs)) - {*symbols.values(), *system.variables}:
        raise ValueError(
            f"{name_of(structure)} uses {foreign.pop()}, which is not one of its arguments. "
            "Pass it as a parameter or a regressor."
        )
    used = set(ancestors([*graphs, *formulas.values()]))
    for name in parameters:
        if symbols[name] not in used:
            raise ValueError(
                f"Parameter {name!r} has no effect on any observation. {_remedy(structure, name)}"
            )
    phi = {name: pt.dscalar(f"phi_{name}") for name in parameters}
    return StructureGraph(
        symbols["t"],
        list(phi.values()),
        parameter_values(parameters, formulas, symbols, phi),
        [symbols[name] for name in regressors],
        list(channels.values()),
        system,
    )
