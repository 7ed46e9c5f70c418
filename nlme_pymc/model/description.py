"""A model's equations as text."""

from typing import TYPE_CHECKING

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import explicit_graph_inputs

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.dynamics.composition import name_of
from nlme_pymc.dynamics.equations import Route
from nlme_pymc.model import numbers
from nlme_pymc.model.parameters import Auto, Fixed

if TYPE_CHECKING:
    from nlme_pymc.model.model import Model

_OPERATORS = {
    ps.LT: ("<", 0), ps.LE: ("<=", 0), ps.GT: (">", 0), ps.GE: (">=", 0),
    ps.Add: ("+", 1), ps.Sub: ("-", 1), ps.Mul: ("*", 2), ps.TrueDiv: ("/", 2), ps.Pow: ("^", 4),
}  # fmt: skip
_DEEPEST = 14


def formula(value: Tensor, binding: int = 0, depth: int = 0) -> str:
    """A graph in infix notation, bracketed if it binds less tightly than its context."""
    if isinstance(value, Constant):
        return f"{value.data:g}" if np.ndim(value.data) == 0 else str(value.data.tolist())
    if value.owner is None:
        return str(value.name)
    if depth > _DEEPEST:
        return "..."
    op, inputs = getattr(value.owner.op, "scalar_op", value.owner.op), value.owner.inputs
    if isinstance(op, ps.Cast):
        return formula(inputs[0], binding, depth)
    if type(op) in (ps.Add, ps.Sub) and formula(inputs[0], depth=_DEEPEST) == "0":
        op, inputs = (ps.neg if type(op) is ps.Sub else None), inputs[1:]
    if op is None:
        return formula(inputs[0], binding, depth)
    if isinstance(op, ps.Neg):
        text, strength = f"-{formula(inputs[0], 2, depth + 1)}", 1
    elif type(op) in _OPERATORS and len(inputs) > 1:
        symbol, strength = _OPERATORS[type(op)]
        later = strength + (symbol in "-/^")
        parts = [formula(inputs[0], strength + (symbol == "^"), depth + 1)]
        text = f" {symbol} ".join(parts + [formula(x, later, depth + 1) for x in inputs[1:]])
    else:
        return f"{str(op).lower()}({', '.join(formula(x, 0, depth + 1) for x in inputs)})"
    return f"({text})" if strength < binding else text


def _whole_or_named(value: Tensor) -> str:
    text, inputs = formula(value), explicit_graph_inputs([value])
    return f"f({', '.join(sorted(str(x.name) for x in inputs))})" if "..." in text else text


def _route(route: Route) -> str:
    defaults = {"lag": "0", "bioavailability": "1", "duration": "", "rate": "", "zero_order": ""}
    options = "".join(
        f", {name} {formula(value)}"
        for name, default in defaults.items()
        if (value := getattr(route, name)) is not None and formula(value) != default
    )
    if own := route.profile:
        options += f", out as {own.name}_flow({formula(own.scale)}, {formula(own.shape)})"
    rows = " or ".join(f"{cmt:g}" for cmt in route.compartments or ())
    return f"doses{f' with CMT {rows}' * bool(rows)} -> {route.state}{options}"


def _structure(model: "Model") -> list[str]:
    graph, lines = model.trace.structure, []
    for state in graph.system.states:
        equation = state.tag.equation
        start = formula(equation.initial)
        lines.append(
            f"d {state.name}/dt = {formula(equation.slope)}{f', from {start}' * (start != '0')}"
        )
    lines += [_route(route) for _, route in graph.system.routes]
    outputs = model.trace.outputs
    return lines + [f"{k} = {formula(outputs[k])}" for k in model.trace.channels if k in outputs]


def _parameters(model: "Model") -> list[str]:
    lines = []
    for name, parameter in model.parameters.items():
        parts = []
        if parameter.typical is not None:
            parts.append(parameter.scale_of_typical.describe(model.flat_name(name)))
        if name in model.trace.formulas:
            parts.append(parameter.scale.describe(_whole_or_named(model.trace.formulas[name])))
        for term in model.effects.get(name, ()):
            parts.append(term.describe(term.coefficient_names(name) or [term.stem(name)]))
        parts += [f"eta_{name}"] * (parameter.omega > 0) + [f"kappa_{name}"] * (parameter.iov > 0)
        if parts != [parameter.scale.describe(name)]:
            lines.append(f"{parameter.scale.describe(name)} = {' + '.join(parts)}")
    for effect, pairs in (("eta", model.correlations), ("kappa", model.occasion_correlations)):
        for block in numbers.blocks(model, pairs):
            lines.append(f"correlated: {', '.join(f'{effect}_{name}' for name in block)}")
    spreads = {model.flat_name(name, "omega"): name for name in model.parameters}
    renamed = [flat for flat in model.aliases.values() if flat in spreads]
    return lines + [f"eta_{spreads[flat]} ~ Normal(0, {flat})" for flat in renamed]


def _observations(model: "Model") -> list[str]:
    lines = []
    for endpoint, observation in model.observations.items():
        text = observation.describe(endpoint)
        for usual in observation.flat_names(endpoint).values():
            text = text.replace(usual, model.aliases.get(usual, usual))
        lines.append(f"{endpoint} ~ {text}")
    return lines


def describe(model: "Model") -> str:
    sections = {
        f"Structure: {name_of(model.structure)}": _structure(model),
        "Parameters": _parameters(model),
        "Observations": _observations(model),
        "Values": [
            f"{k} = {'auto' if isinstance(v, Auto) else f'{v:.4g}'}{' (fixed)' * isinstance(v, Fixed)}"
            for k, v in model.values.items()
        ],
    }
    if model.priors:
        sections["Priors"] = [f"{name} ~ {prior}" for name, prior in model.priors.items()]
    return "\n".join(
        line for title, lines in sections.items() for line in [title, *(f"  {x}" for x in lines)]
    )
