"""Expressions, priors and added columns in a document. Operations and distributions are looked up by
name among PyTensor's and PyMC's, and nothing else is run."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt

from nlme_pymc.io.document import Document
from nlme_pymc.model.columns import Baseline, Coded, Column, Listed
from nlme_pymc.model.expressions import OPERATIONS, Call, Expression, name, node, number, walk
from nlme_pymc.model.families import Family
from nlme_pymc.model.lowering import evaluate
from nlme_pymc.model.priors import Prior
from nlme_pymc.model.programs import Density, Program


def _write_family(family: Family, leaf: Callable[[Any], Any]) -> Document:
    parts = (
        _write_family(p, leaf) if isinstance(p, Family) else leaf(p) for p in family.parameters
    )
    return {"family": family.name, "parameters": [*parts]}


def _read_family(written: Document, leaf: Callable[[Any], Any]) -> Family:
    parts = (
        _read_family(p, leaf) if isinstance(p, dict) else leaf(p) for p in written["parameters"]
    )
    return Family(written["family"], (*parts,))


def _write_value(part: Expression, function: Callable[[Any], Document] | None) -> Any:
    if part.op == "call" and function:
        return [function(part.value.function), part.value.arguments, part.value.output]
    # JSON has no infinity.
    return repr(part.value) if isinstance(part.value, float) else part.value


def write_program(program: Program, function: Callable[[Any], Document] | None = None) -> Document:
    """``function`` writes a structural function that the program calls."""
    positions = {part: k for k, part in enumerate(walk(program.roots))}
    steps = [
        [p.op, [*map(positions.get, p.operands)], _write_value(p, function)] for p in positions
    ]

    def position(leaf: Any) -> Any:
        return positions[leaf] if isinstance(leaf, Expression) else [*map(position, leaf)]

    result: Document
    match program.result:
        case Family() as family:
            result = _write_family(family, position)
        case Density(log_density, is_discrete):
            result = {"density": position(log_density), "discrete": is_discrete}
        case dict(outputs):
            result = {"outputs": [[key, position(root)] for key, root in outputs.items()]}
        case root:
            result = {"value": position(root)}
    return {"steps": steps, "result": result, "title": program.title, "note": program.note}


def read_program(written: Document, function: Callable[[Document], Any] | None = None) -> Program:
    parts: list[Expression] = []
    for op, positions, value in written["steps"]:
        operands = [parts[k] for k in positions]
        if op == "name":
            parts.append(name(str(value)))
        elif op == "number":
            parts.append(number(value))
        elif op == "call" and function:
            parts.append(node(op, operands, Call(function(value[0]), (*value[1],), value[2])))
        elif op in OPERATIONS:
            parts.append(node(op, operands))
        else:
            raise ValueError(f"{op} is no operation")

    def part(leaf: Any) -> Any:
        return [*map(part, leaf)] if isinstance(leaf, list) else parts[leaf]

    match written["result"]:
        case {"family": _} as family:
            result: Any = _read_family(family, part)
        case {"density": position, "discrete": is_discrete}:
            result = Density(part(position), bool(is_discrete))
        case {"outputs": outputs}:
            result = {str(key): part(position) for key, position in outputs}
        case other:
            result = part(other["value"])
    return Program(result, str(written["title"]), str(written["note"]))


def write_prior(number: str, prior: Prior) -> Document:
    if (family := Family.of(prior.distribution)) is None:
        raise TypeError(
            f"The prior of {number} is a pm.CustomDist, whose code cannot be saved. Use one of "
            "PyMC's own distributions."
        )
    return {"name": number} | _write_family(family, lambda x: evaluate(x).astype(float))


def read_prior(written: Document) -> tuple[str, Prior]:
    family = _read_family(written, lambda value: pt.as_tensor(np.asarray(value, float)))
    return written["name"], Prior(written["name"], family.built())


def write_column(title: str, column: Column) -> Document:
    if isinstance(column, Listed):
        return {
            "name": title,
            "sources": column.sources,
            "layout": column.layout,
            "values": column.values,
        }
    codes = {"codes": [*column.codes.items()]} if isinstance(column, Coded) else {}
    return {"name": title, "source": column.source} | codes


def read_column(written: Document) -> tuple[str, Column]:
    if "layout" in written:
        return written["name"], Listed((*written["sources"],), written["layout"], written["values"])
    source = written["source"]
    return written["name"], Coded(
        source, dict(written["codes"])
    ) if "codes" in written else Baseline(source)
