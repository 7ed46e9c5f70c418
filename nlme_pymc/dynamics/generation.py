"""Compile a structural graph into the small functions that the solver calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors

from nlme_pymc.compiler.keys import graph_key
from nlme_pymc.compiler.pointers import FLOAT, FLOATS, INTEGER
from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.compiler.source import Source, Tensor, derivatives, steady_parts
from nlme_pymc.compiler.tangents import Place
from nlme_pymc.dynamics.profiles import compile_profile
from nlme_pymc.dynamics.settling import held_states
from nlme_pymc.dynamics.solver.subject import Shape
from nlme_pymc.dynamics.switches import switch_levels
from nlme_pymc.dynamics.system import System, profile_values, route_values


@dataclass(frozen=True)
class StructureGraph:
    """Outputs at one time, as functions of the parameters, the regressors and the states.

    ``parameters`` maps each parameter's variable to its value in ``phi`` and the regressors.
    If a value is ``followed``, its highest since the previous observation, and the time of that,
    come after the outputs.
    """

    time: Tensor
    phi: Sequence[Tensor]
    parameters: Mapping[Tensor, Tensor]
    regressors: Sequence[Tensor]
    outputs: Sequence[Tensor]
    system: System
    followed: Tensor | None = None

    @property
    def n_channels(self) -> int:
        return len(self.outputs) + 2 * (self.followed is not None)


class CompiledStructure:
    """``functions`` has their addresses. Whatever does not change between two records is taken out
    of them, and computed once for each segment among the *coefficients*. The solver writes the last
    of those itself: each flow with its rate of change, and then the last doses."""

    @double_precision()
    def __init__(self, graph: StructureGraph) -> None:
        system, self._time, self._n_phi = graph.system, graph.time, len(graph.phi)
        self._states, self._n_exact = system.states, len(system.exact)
        self._settling, self._rates = pt.dscalar(), [pt.dscalar() for _ in system.states]
        self._flows = {flow: pt.dscalar() for flow in system.flows}
        written = [*chain.from_iterable(self._flows.items()), *system.last_doses]
        held = held_states(system)
        self.held = [state in held for state in system.states]
        slopes = [self._unless_held(k, s.tag.equation.slope) for k, s in enumerate(system.states)]
        followed = [] if graph.followed is None else [graph.followed]
        integrated = slopes[self._n_exact :]
        levels = switch_levels(integrated, self._time, [*self._states, *self._flows])
        levels += [self._drift(value, slopes) for value in followed]

        coefficients = self._solver_coefficients(system)
        self.first_profile = len(coefficients) - sum(len(profile_values(x)) for x in self._flows)
        moving = [*slopes, *graph.outputs, *levels, *followed]
        steady = steady_parts(moving, [self._time, *self._states, *self._rates, *written])
        symbols = [*(pt.dscalar() for _ in steady), *written]
        self._coefficients = dict(enumerate(symbols, len(coefficients)))
        replaced = iter(clone_replace(moving, dict(zip(steady, symbols))))
        self._slopes, outputs, levels, followed = (
            [next(replaced) for _ in part] for part in (slopes, graph.outputs, levels, followed)
        )
        integrated, drifts = (
            self._slopes[self._n_exact :],
            [self._drift(x, self._slopes) for x in levels],
        )
        self.n_coefficients, self.n_switches = len(coefficients) + len(symbols), len(levels)
        self.functions = {"coefficients": self._coefficient_function(graph, coefficients + steady)}
        self.functions |= self._state_functions(outputs, levels, drifts + followed)
        self.profiles = [compile_profile(density, self._n_phi) for density in _densities(system)]

        read = set(ancestors([*integrated, *outputs, *levels, *drifts]))
        bits = sum(1 << k for k, state in enumerate(system.exact) if state in read)
        needed = bits if bits <= np.iinfo(np.int64).max else -1
        self.shape = Shape(
            len(graph.phi), self._n_exact, len(integrated), needed, int(bool(written))
        )
        settled = [slope for slope, own in zip(slopes, self.held) if not own]
        times = {self._time, *(x for x in system.last_doses if not x.tag.reading.is_amount)}
        self.timed = not times.isdisjoint(ancestors(settled))

    def _state_functions(
        self, outputs: list[Tensor], levels: list[Tensor], watched: list[Tensor]
    ) -> dict[str, int]:
        functions = {"channels": self._state_function(outputs)}
        if integrated := list(zip(self._slopes, self._rates))[self._n_exact :]:
            functions["slopes"] = self._state_function([slope + rate for slope, rate in integrated])
        if levels:
            functions["switches"] = self._state_function(levels, watched)
        return functions

    @cached_property
    @double_precision()
    def linearization(self) -> int:
        """The integrated slopes' Jacobian, and then their drift with time and the linear states."""
        slopes, states = self._slopes[self._n_exact :], self._states[self._n_exact :]
        zero = pt.constant(np.float64(0))
        rows = [derivatives(slope, states) for slope in slopes]
        jacobian = [row.get(k, zero) for row in rows for k in range(len(states))]
        drifts = [self._drift(slope, self._slopes[: self._n_exact]) for slope in slopes]
        return self._state_function(jacobian + drifts, derived_from=slopes)

    def _unless_held(self, state: int, value: Tensor | None) -> Tensor:
        if value is None or not self.held[state]:
            return value
        return pt.switch(self._settling > 0, 0.0, value)

    def _drift(self, value: Tensor, slopes: Sequence[Tensor]) -> Tensor:
        """The rate of change of ``value``, as time passes and the first states have these slopes."""
        speeds = [1.0, *(slope + rate for slope, rate in zip(slopes, self._rates))]
        speeds += self._flows.values()
        partials = derivatives(value, [self._time, *self._states[: len(slopes)], *self._flows])
        return sum((part * speeds[k] for k, part in partials.items()), pt.constant(np.float64(0)))

    def _solver_coefficients(self, system: System) -> list[Tensor | None]:
        forms = list(enumerate(system.exact.values()))
        coefficients = [
            *(
                self._unless_held(k, form.get(source))
                for k, form in forms
                for source in system.exact
            ),
            *(self._unless_held(k, form.get(None)) for k, form in forms),
            *(state.tag.equation.initial for state in system.states),
        ]
        for k, route in system.routes:
            lag, fraction, *rest = route_values(route)
            coefficients += [
                lag,
                fraction if route.profile else self._unless_held(k, fraction),
                *rest,
            ]
        coefficients += [value for flow in system.flows for value in profile_values(flow)]
        if self._time in ancestors([value for value in coefficients if value is not None]):
            raise ValueError(
                "Initial values and dose routes cannot depend on t. Use a regressor column instead."
            )
        return coefficients

    def _coefficient_function(self, graph: StructureGraph, coefficients: Sequence[Any]) -> int:
        zero = pt.constant(np.float64(0))
        filled = [zero if value is None else value for value in coefficients]
        values: Any = clone_replace(filled, dict(graph.parameters))
        source = Source("phi, row, settling, out, width")
        source.bind({variable: f"phi[{k}]" for k, variable in enumerate(graph.phi)})
        source.bind({variable: f"row[{k}]" for k, variable in enumerate(graph.regressors)})
        source.bind({self._settling: "settling"})
        for k, name in enumerate(source.values(values)):
            source.line(f"out[{k} * width] = {name}")
        with source.block("if width > 1"):
            seeds = {variable: k for k, variable in enumerate(graph.phi)}
            outputs = {Place("out", k): value for k, value in enumerate(values)}
            source.tangents(seeds, outputs, self._n_phi)
        source.line("return 0.0")
        return source.compile((FLOATS, FLOATS, FLOAT, FLOATS, INTEGER))

    def _state_function(
        self,
        duals: Sequence[Tensor],
        plain: Sequence[Tensor] = (),
        derived_from: Sequence[Tensor] = (),
    ) -> int:
        """Write ``duals``, by the chain rule over the states and coefficients, and then the values
        of ``plain``. Those, and whatever is ``derived_from`` something, are derivatives themselves."""
        places = {state: Place("states", k) for k, state in enumerate(self._states)}
        places |= {rate: Place("rates", k) for k, rate in enumerate(self._rates)}
        places |= {value: Place("coefficients", k) for k, value in self._coefficients.items()}
        used = set(ancestors([*duals, *plain, *derived_from]))
        places = {variable: place for variable, place in places.items() if variable in used}
        source = Source("time, states, coefficients, rates, out, width")
        source.bind({self._time: "time"})
        source.bind({variable: f"{array}[{k} * width]" for variable, (array, k) in places.items()})
        source.values(derived_from)
        for k, name in enumerate(source.values(duals, chain_rule=bool(derived_from))):
            # A root of 0 has an infinite slope. Without that entry, the error test shortens the step.
            name = f"select(abs({name}) < math.inf, {name}, 0.0)" if derived_from else name
            source.line(f"out[{k} * width] = {name}")
        for k, name in enumerate(source.values(plain, chain_rule=True)):
            source.line(f"out[{len(duals)} * width + {k}] = {name}")
        with source.block("if width > 1"):
            inputs = places | {self._time: Place("rates", len(self._rates))}
            outputs = {Place("out", k): dual for k, dual in enumerate(duals)}
            source.tangents(inputs, outputs, self._n_phi, finite=bool(derived_from))
        source.line("return 0.0")
        return source.compile((FLOAT, FLOATS, FLOATS, FLOATS, FLOATS, INTEGER))


def _densities(system: System) -> tuple[Any, ...]:
    return tuple(flow.tag.route.profile.density for flow in system.flows)


_COMPILED: dict[Any, CompiledStructure] = {}


def compile_structure(graph: StructureGraph) -> CompiledStructure:
    """Compile, or find the code of an equal graph."""
    system, followed = graph.system, [] if graph.followed is None else [graph.followed]
    inputs = [graph.time, *graph.phi, *graph.parameters, *graph.regressors, *system.variables]
    outputs = [*graph.parameters.values(), *graph.outputs, *followed, *system.expressions]
    sizes = (len(graph.phi), len(graph.regressors), len(graph.outputs), len(system.exact))
    stated = tuple(state.tag.equation.steady for state in system.states)
    targets = tuple(k for k, _ in system.routes)
    dosing = (targets, _densities(system), *(x.tag.reading.is_amount for x in system.last_doses))
    key = (graph_key(inputs, outputs), sizes, len(followed), stated, dosing)
    if key not in _COMPILED:
        _COMPILED[key] = CompiledStructure(graph)
    return _COMPILED[key]
