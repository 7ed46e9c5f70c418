"""Small PyTensor graphs that serve tensors and arrays alike.

On tensors, a graph becomes part of the caller's. On arrays, it runs as one NumPy call for each
operation. It knows no sizes, so one serves every model in the process, and nothing is compiled.
"""

import pkgutil
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot

from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.compiler.source import Tensor

SCALAR, VECTOR, MATRIX = 0, 1, 2


class Graph:
    """``definition`` takes tensors of these ``ranks``. A call may add leading axes to any of them."""

    def __init__(self, definition: Callable[..., Tensor], *ranks: int) -> None:
        self.definition, self.ranks = definition, ranks
        self._lowered: dict[tuple[int, ...], Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Variable):
                return self._applied(arguments)
        arrays = [np.asarray(argument, float) for argument in arguments]
        ranks = tuple([array.ndim for array in arrays])
        if ranks not in self._lowered:
            inputs = _symbols(ranks)
            self._lowered[ranks] = _lower(inputs, self._applied(inputs))
        return self._lowered[ranks](*arrays)

    def pushforward(self, *moving: int) -> "Graph":
        """The derivative along a change in each of the arguments ``moving``, given after the rest."""
        count = len(self.ranks)

        def derivative(*inputs: Tensor) -> Tensor:
            output, wrt = self.definition(*inputs[:count]), [inputs[k] for k in moving]
            return pytensor.pushforward(output, wrt, inputs[count:], use_op_pushforward=True)

        return Graph(derivative, *self.ranks, *(self.ranks[k] for k in moving))

    def partial(self, position: int) -> "Graph":
        """The derivative of a scalar in one of its scalar arguments."""

        def derivative(*inputs: Tensor) -> Tensor:
            return pytensor.grad(
                self.definition(*inputs), inputs[position], disconnected_inputs="ignore"
            )

        return Graph(derivative, *self.ranks)

    @cached_property
    @double_precision()
    def _core(self) -> tuple[list[Tensor], Tensor]:
        inputs = _symbols(self.ranks)
        return inputs, _simplified(self.definition(*inputs))

    @double_precision()
    def _applied(self, arguments: Sequence[Any]) -> Tensor:
        inputs, output = self._core
        tensors = [pt.as_tensor(argument).astype("float64") for argument in arguments]
        return vectorize_graph(output, dict(zip(inputs, tensors, strict=True)))


where = Graph(pt.switch, SCALAR, SCALAR, SCALAR)


def graph_of(output: Tensor, inputs: Sequence[Tensor]) -> Graph:
    """An expression in some scalars, as a function of them."""
    return Graph(
        lambda *new: clone_replace(output, dict(zip(inputs, new))), *[SCALAR] * len(inputs)
    )


def graph(*ranks: int) -> Callable[[Callable[..., Tensor]], Graph]:
    """Decorate a definition, given the rank of each of its arguments."""
    return lambda definition: Graph(definition, *ranks)


def evaluate_leaf(variable: Tensor) -> Any:
    return variable.data if isinstance(variable, Constant) else variable.get_value()


def evaluate(output: Tensor, known: dict[Tensor, Any] | None = None) -> np.ndarray:
    """A graph's value, with nothing compiled. ``known`` has some values, and keeps those found."""
    known = {} if known is None else known

    def value(variable: Tensor) -> Any:
        return known[variable] if variable in known else evaluate_leaf(variable)

    with np.errstate(all="ignore"):
        for node in toposort([output], blockers=known):
            storage: Any = [[None] for _ in node.outputs]
            # Without this, NumPy may take whole numbers for a result that is not one.
            node.op.prepare_node(node, None, None, "py")
            node.op.perform(node, [*map(value, node.inputs)], storage)
            known.update(zip(node.outputs, (cell[0] for cell in storage)))
    return np.asarray(value(output))


def _symbols(ranks: Sequence[int]) -> list[Tensor]:
    return [pt.tensor(dtype="float64", shape=(None,) * rank) for rank in ranks]


def _simplified(output: Tensor) -> Tensor:
    """The graph without the zeros that differentiation adds, and the ones that it multiplies by.

    PyTensor's own rewrites would take longer than a fit.
    """
    simple: dict[Tensor, Tensor] = {}
    for node in toposort([output]):
        operands = [simple.get(operand, operand) for operand in node.inputs]
        simple[node.out] = node.clone_with_new_inputs(operands).out
        if isinstance(scalar_op := getattr(node.op, "scalar_op", None), ps.Add | ps.Mul):
            kept = [operand for operand in operands if _filling(operand) != scalar_op.identity]
            if [operand.type for operand in kept] == [node.out.type]:
                simple[node.out] = kept[0]
    return simple.get(output, output)


def _filling(variable: Tensor) -> float | None:
    """The number that is known to fill a tensor, if any."""
    if isinstance(variable, Constant):
        return float(variable.data.item()) if variable.data.size == 1 else None
    op = variable.owner and variable.owner.op
    if isinstance(op, DimShuffle) or op == pt.second:
        return _filling(variable.owner.inputs[-1])
    return 0.0 if isinstance(op, Dot) and 0.0 in map(_filling, variable.owner.inputs) else None


def _lower(inputs: list[Tensor], output: Tensor) -> Callable[..., Any]:
    """Write the graph as a Python function of arrays."""
    names = {variable: f"x{k}" for k, variable in enumerate(inputs)}
    lines, scope = [f"def lowered({', '.join(names.values())}):"], dict[str, Any]()

    def operand(variable: Tensor, as_float: bool) -> str:
        if variable in names:
            return names[variable]
        value = evaluate(variable)
        # To NumPy, the reciprocal of a whole number is 0.
        scope[name := f"c{len(scope)}"] = value.astype(float) if as_float else value
        return name

    for k, node in enumerate(toposort([output])):
        if names.keys() & node.inputs:
            as_float = isinstance(node.op, Elemwise) and node.out.dtype.startswith("float")
            scope[f"f{k}"], names[node.out] = _on_arrays(node), f"v{k}"
            lines.append(f"    v{k} = f{k}({', '.join(operand(x, as_float) for x in node.inputs)})")
    exec("\n".join([*lines, f"    return {operand(output, False)}"]), scope)
    function: Callable[..., Any] = scope["lowered"]
    return function


def _on_arrays(node: Any) -> Callable[..., Any]:
    """NumPy's own function for an operation. PyTensor's ``perform`` takes several times as long."""
    op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
    if isinstance(op, Dot):
        return np.matmul
    if isinstance(op, DimShuffle):
        return _shuffle(op)
    if isinstance(op, pt.linalg.Solve) and op.b_ndim == MATRIX:
        return np.linalg.solve
    if op == pt.second:
        return lambda like, value: np.zeros(np.shape(like)) + value
    if isinstance(op, Elemwise) and (spec := getattr(op.scalar_op, "nfunc_spec", None)):
        ufunc: Callable[..., Any] = pkgutil.resolve_name(
            spec[0] if "." in spec[0] else f"numpy.{spec[0]}"
        )
        return ufunc if len(node.inputs) == spec[1] else lambda *terms: reduce(ufunc, terms)
    return partial(_perform, node)


def _shuffle(op: DimShuffle) -> Callable[..., Any]:
    order = [*op.shuffle, *op.drop]
    index = (*(None if axis == "x" else slice(None) for axis in op.new_order), *[0] * len(op.drop))
    if not op.augment and not op.drop:
        return methodcaller("transpose", order)
    if order == sorted(order):
        return itemgetter(index)
    return lambda array: array.transpose(order)[index]


def _perform(node: Any, *operands: Any) -> Any:
    storage = [[None]]
    node.op.perform(node, [np.asarray(operand) for operand in operands], storage)
    return storage[0][0]
