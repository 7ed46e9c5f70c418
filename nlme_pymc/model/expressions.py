"""Scalar expressions as plain values: quick to rearrange, and safe to write to a file.

Equal expressions are one object, so ``is`` compares them. Each operation is one of PyTensor's scalar
ones, by name, or a ``call`` of a structural function for one of its outputs.
"""

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.tensor.elemwise import Elemwise

from nlme_pymc.compiler.source import Tensor

OPERATIONS = {name: op for name, op in vars(ps).items() if isinstance(op, ps.ScalarOp)}
_NAMES = {op: name for name, op in reversed(OPERATIONS.items())}


class Call(NamedTuple):
    """``arguments`` are the names of the operands."""

    function: Callable[..., Any]
    arguments: tuple[str, ...]
    output: str


@dataclass(frozen=True, eq=False)
class Expression:
    """``value`` is a ``name``'s text, a ``number``, or what a ``call`` calls."""

    op: str
    operands: tuple["Expression", ...] = ()
    value: Any = None

    def __add__(self, other: Any) -> "Expression":
        return apply("add", self, other)

    def __sub__(self, other: Any) -> "Expression":
        return apply("sub", self, other)

    def __mul__(self, other: Any) -> "Expression":
        return apply("mul", self, other)

    def __truediv__(self, other: Any) -> "Expression":
        return apply("true_div", self, other)


_KNOWN: WeakValueDictionary[Any, Expression] = WeakValueDictionary()


def node(op: str, operands: Iterable[Expression] = (), value: Any = None) -> Expression:
    """The one expression with these parts, just as they are."""
    made = Expression(op, tuple(operands), value)
    return _KNOWN.setdefault((op, made.operands, type(value), value), made)


def name(text: str) -> Expression:
    return node("name", value=text)


def number(value: Any) -> Expression:
    return node("number", value=bool(value) if isinstance(value, bool | np.bool_) else float(value))


ZERO, ONE = number(0), number(1)


def operation_name(op: ps.ScalarOp) -> str | None:
    if isinstance(op, ps.Cast):
        dtype = op.o_type.dtype
        return (
            "convert_to_bool"
            if dtype == "bool"
            else "trunc"
            if "int" in dtype
            else "convert_to_float64"
        )
    return _NAMES.get(op) or next((k for o, k in _NAMES.items() if type(o) is type(op)), None)


def apply(op: str, *arguments: Any) -> Expression:
    """An operation on expressions or numbers, without what obviously changes nothing."""
    operands = [x if isinstance(x, Expression) else number(x) for x in arguments]
    first = operands[0] if operands else ZERO
    if op in ("add", "mul"):
        if op == "mul" and ZERO in operands:
            return ZERO
        neutral = ZERO if op == "add" else ONE
        if len(operands := [x for x in operands if x is not neutral]) < 2:
            return operands[0] if operands else neutral
    if all(x.op == "number" for x in operands):
        return number(_numeric(op, [x.value for x in operands]))
    if op == "switch" and first.op == "number":
        return operands[1 if first.value else 2]
    if op == "identity" or (op, *operands[1:]) in (("sub", ZERO), ("true_div", ONE), ("pow", ONE)):
        return first
    if op == "convert_to_float64" and not _is_truth(first):
        return first
    if (op, first.op) == ("log", "exp"):
        return first.operands[0]
    return node(op, operands)


def _is_truth(expression: Expression) -> bool:
    logical = ps.LogicalComparison | ps.FixedLogicalComparison | ps.BinaryBitOp | ps.UnaryBitOp
    return isinstance(OPERATIONS.get(expression.op), logical) or expression.op == "convert_to_bool"


def _numeric(op: str, operands: list[Any]) -> Any:
    with np.errstate(all="ignore"):
        if op in ("add", "mul"):
            return reduce(np.add if op == "add" else np.multiply, operands, float(op == "mul"))
        spec = getattr(OPERATIONS[op], "nfunc_spec", None)
        if spec is None or spec[1] != len(operands):
            return np.vectorize(OPERATIONS[op].impl)(*operands)[()]
        return pkgutil.resolve_name(spec[0] if "." in spec[0] else f"numpy.{spec[0]}")(*operands)[
            ()
        ]


def cholesky(matrix: Sequence[Sequence[Expression]]) -> list[list[Expression]]:
    """The rows of the factor up to the diagonal, from those of the matrix."""
    factor: list[list[Expression]] = []
    for i, row in enumerate(matrix):
        factor.append([])
        for j in range(i + 1):
            rest = row[j] - apply("add", *(factor[i][k] * factor[j][k] for k in range(j)))
            is_square = rest.op == "sqr"
            root = apply("abs", rest.operands[0]) if is_square else apply("sqrt", rest)
            factor[i].append(root if i == j else ZERO if rest is ZERO else rest / factor[j][j])
    return factor


def walk(roots: Iterable[Expression]) -> Iterator[Expression]:
    """Every part once, after its operands."""
    seen, stack = set[Expression](), [(root, False) for root in reversed([*roots])]
    while stack:
        part, is_ready = stack.pop()
        if is_ready:
            yield part
        elif part not in seen:
            seen.add(part)
            stack += [(part, True), *((operand, False) for operand in reversed(part.operands))]


def names_in(*roots: Expression) -> list[str]:
    return [part.value for part in walk(roots) if part.op == "name"]


def substitute(root: Expression, replacements: Mapping[Expression, Expression]) -> Expression:
    """The replacements themselves are taken as they are."""
    done = dict(replacements)
    for part in walk([root]):
        if part not in done:
            done[part] = node(part.op, (done[operand] for operand in part.operands), part.value)
    return done[root]


def compute(root: Expression, values: Mapping[str, Any]) -> Any:
    """On numbers or arrays, for an expression with no call in it."""
    done: dict[Expression, Any] = {}
    for part in walk([root]):
        if part.operands:
            done[part] = _numeric(part.op, [done[operand] for operand in part.operands])
        else:
            done[part] = values[part.value] if part.op == "name" else part.value
    return done[root]


def as_tensors(
    roots: Iterable[Expression], values: Mapping[str, Any],
    call: Callable[[Callable[..., Any], dict[str, Any]], Mapping[str, Tensor]] | None = None,
) -> dict[Expression, Tensor]:  # fmt: skip
    """The graph of every part. ``call`` runs a structural function on its arguments."""
    done: dict[Expression, Tensor] = {}
    outputs: dict[Any, Mapping[str, Tensor]] = {}
    for part in walk(roots):
        operands = [done[operand] for operand in part.operands]
        if part.op == "name":
            done[part] = values[part.value]
        elif part.op == "number":
            done[part] = pt.constant(np.array(part.value))
        elif part.op == "call":
            assert call is not None
            function, arguments, output = part.value
            if (key := (function, arguments, part.operands)) not in outputs:
                outputs[key] = call(function, dict(zip(arguments, operands, strict=True)))
            done[part] = outputs[key][output]
        else:
            done[part] = Elemwise(OPERATIONS[part.op])(*operands)
    return done
