"""Gather the equations behind some outputs, and find the part of them that is linear."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, toposort
from scipy.sparse.csgraph import breadth_first_order, connected_components

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.dynamics.equations import Equation, Route, equation_of
from nlme_pymc.dynamics.solver.layout import NO_STATE

# Coefficients by state, with the constant part under None.
type Affine = dict[Tensor | None, Tensor]


@dataclass(frozen=True)
class System:
    """States in the solver's order: the linear ones by direction of flow, then the integrated.

    ``flows`` are the symbols of the routes that have a profile, and ``last_doses`` those of the
    last dose's time or amount.
    """

    exact: dict[Tensor, Affine]
    integrated: list[Tensor]
    unobserved_routes: list[Route]
    flows: list[Tensor]
    last_doses: list[Tensor]

    @property
    def states(self) -> list[Tensor]:
        return [*self.exact, *self.integrated]

    @property
    def routes(self) -> list[tuple[int, Route]]:
        """Each route, after the position of its state. Those with a profile come last."""
        direct = [(k, route) for k, state in enumerate(self.states) for route in _of(state).routes]
        return direct + [(NO_STATE, flow.tag.route) for flow in self.flows]

    @property
    def takes_doses(self) -> bool:
        return bool(self.routes or self.last_doses)

    @property
    def variables(self) -> list[Tensor]:
        """The symbols whose values the solver provides."""
        return [*self.states, *self.flows, *self.last_doses]

    @property
    def expressions(self) -> list[Tensor]:
        parts = [part for state in self.states for part in _parts(state)]
        return parts + [part for flow in self.flows for part in _flow_parts(flow)]


def _of(state: Tensor) -> Equation:
    equation = equation_of(state)
    assert equation is not None
    return equation


def route_values(route: Route) -> list[Tensor]:
    """A route's numbers in the solver's order, with 0 for those that it does not model."""
    values = (route.lag, route.bioavailability, route.duration, route.rate, route.zero_order)
    return [pt.constant(np.float64(0)) if value is None else value for value in values]


def profile_values(flow: Tensor) -> list[Tensor]:
    """A profile's numbers in the solver's order."""
    profile = flow.tag.route.profile
    return [profile.height, profile.scale, profile.shape, profile.spread, profile.end]


def _flow_parts(flow: Tensor) -> list[Tensor]:
    return [*route_values(flow.tag.route), *profile_values(flow)]


def _tagged(graphs: Iterable[Tensor], *tags: str) -> list[Tensor]:
    return [x for x in ancestors(graphs) if any(hasattr(x.tag, tag) for tag in tags)]


def _parts(state: Tensor) -> list[Tensor]:
    equation = _of(state)
    numbers = [value for route in equation.routes for value in route_values(route)]
    return [equation.slope, equation.initial, *numbers]


def states_in(graphs: Iterable[Tensor]) -> list[Tensor]:
    return [variable for variable in ancestors(graphs) if equation_of(variable)]


def _affine_node(node: Tensor, inputs: list[Affine | None]) -> Affine | None:
    """Push affine forms through one operation, if it keeps them affine."""
    kind = type(getattr(node.op, "scalar_op", None))
    if kind is ps.Second:
        return inputs[1]
    forms = [form for form in inputs if form is not None]
    if len(forms) < len(inputs) or node.outputs[0].ndim:
        return None
    moving = [k for k, form in enumerate(forms) if set(form) != {None}]
    keys = list({key: None for form in forms for key in form})
    if kind in (ps.Add, ps.Sub, ps.Neg, ps.Identity):
        return {key: node.op(*(form.get(key, 0.0) for form in forms)) for key in keys}
    if kind is ps.Switch and 0 not in moving:
        return {k: pt.switch(node.inputs[0], *(f.get(k, 0.0) for f in forms[1:])) for k in keys}
    if (kind is ps.Mul and len(moving) == 1) or (kind is ps.TrueDiv and moving == [0]):
        before, after = node.inputs[: moving[0]], node.inputs[moving[0] + 1 :]
        return {key: node.op(*before, part, *after) for key, part in forms[moving[0]].items()}
    return None


def _affine(slope: Tensor, time: Tensor) -> Affine | None:
    """``slope`` as constant coefficients times states plus a constant, if it is written so."""
    one = pt.constant(np.float64(1))
    forms: dict[Tensor, Affine | None] = {state: {state: one} for state in states_in([slope])}
    forms |= dict.fromkeys([time, *_tagged([slope], "route", "reading")])
    for node in toposort([slope]):
        if any(variable in forms for variable in node.inputs):
            form = _affine_node(node, [forms.get(v, {None: v}) for v in node.inputs])
            forms |= dict.fromkeys(node.outputs, form)
    return forms.get(slope, {None: slope})


def _flow_order(linear: dict[Tensor, Affine]) -> list[Tensor]:
    """Sources first; inside a two-way block, each state after one that it exchanges with."""
    states = list(linear)
    if not states:
        return []
    feeds = np.array([[source in linear[state] for source in states] for state in states])
    blocks = connected_components(feeds, connection="strong")[1]
    upstream = {
        block: sorted(set(blocks[feeds[blocks == block].any(axis=0)]) - {block}) for block in blocks
    }
    order = []
    for block in TopologicalSorter(upstream).static_order():
        inside = feeds & np.outer(blocks == block, blocks == block)
        first = int(np.argmax(blocks == block))
        order += list(breadth_first_order(inside, first, directed=False)[0])
    return [states[k] for k in order]


def _require_fixed(parts: list[Tensor], subject: str) -> None:
    if read := _tagged(parts, "reading"):
        raise ValueError(
            f"{subject} cannot depend on {read[0].name}, which only a right-hand side or an output "
            "can read. Put the dose's amount or time in a column of the data, and use that as a "
            "regressor."
        )
    if _tagged(parts, "equation", "route"):
        raise ValueError(f"{subject} may depend on parameters and regressors, but not on states.")


def gather(outputs: Sequence[Tensor], time: Tensor, integrating: Sequence[Tensor] = ()) -> System:
    """The states that ``outputs`` depend on, directly or through other states.

    Those in ``integrating`` are integrated even if they are linear.
    """
    found = states_in(outputs)
    for state in found:
        if _of(state).time is not time:
            raise ValueError(
                "nl.solve needs the structural function's own t. For a delay, use lag= on the doses."
            )
        _require_fixed(_parts(state)[1:], f"The initial value of {state.name}, and its routes,")
        found += [other for other in states_in([_of(state).slope]) if other not in found]
    moving = [*outputs, *(_of(state).slope for state in found)]
    flows = _tagged(moving, "route")
    for flow in flows:
        _require_fixed(_flow_parts(flow), f"A {flow.tag.route.profile.name} absorption")
    candidates = [s for s in found if not _of(s).is_clock and s not in integrating]
    forms = {state: _affine(_of(state).slope, time) for state in candidates}
    linear = {state: form for state, form in forms.items() if form is not None}
    while driven := [s for s, form in linear.items() if set(form) - {None, *linear}]:
        linear = {state: form for state, form in linear.items() if state not in driven}
    integrated = sorted((s for s in found if s not in linear), key=lambda s: _of(s).is_clock)
    unobserved = {s: None for state in found for s in _of(state).siblings if s not in found}
    return System(
        {state: linear[state] for state in _flow_order(linear)},
        integrated,
        [route for state in unobserved for route in _of(state).routes],
        flows,
        _tagged(moving, "reading"),
    )
