"""Small PyTensor graphs that serve tensors and arrays alike.

On tensors, a graph becomes part of the caller's. On arrays, it runs as one NumPy call for each
operation. It knows no sizes, so one serves every model in the process, and nothing is compiled.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i

from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.model.operations import on_arrays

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
            self._lowered[ranks] = _lower(inputs, [self._applied(inputs)], {})
        return self._lowered[ranks](*arrays)[0]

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


def lower_for_shapes(
    examples: Mapping[Tensor, np.ndarray], outputs: Sequence[Tensor]
) -> Callable[..., Any]:
    """The graph as a function of arrays that always have the shapes of the ``examples``."""
    known = dict(examples)
    shapes = [node.out for node in toposort(outputs) if isinstance(node.op, Shape | Shape_i)]
    return _lower([*examples], outputs, {shape: evaluate(shape, known) for shape in shapes})


def _lower(
    inputs: list[Tensor], outputs: Sequence[Tensor], known: dict[Tensor, Any]
) -> Callable[..., Any]:
    """Write the graph as a Python function of arrays. What the inputs do not reach, or is ``known``,
    is computed now; and no operation is done twice."""
    names = {variable: f"x{k}" for k, variable in enumerate(inputs)}
    lines, scope = [f"def lowered({', '.join(names.values())}):"], dict[str, Any]()
    made: dict[Any, Any] = {}

    def operand(variable: Tensor, as_float: bool) -> str:
        if variable in names:
            return names[variable]
        value = evaluate(variable, known)
        # To NumPy, the reciprocal of a whole number is 0.
        value = value.astype(float) if as_float else value
        name: str = made.setdefault((value.dtype, value.shape, value.tobytes()), f"c{len(scope)}")
        scope[name] = value
        return name

    for k, node in enumerate(toposort(outputs, blockers=[*inputs, *known])):
        if names.keys() & node.inputs:
            as_float = isinstance(node.op, Elemwise) and node.out.dtype.startswith("float")
            operands = ", ".join(operand(x, as_float) for x in node.inputs)
            if (node.op, operands) not in made:
                made[node.op, operands] = results = [f"v{k}_{j}" for j in range(len(node.outputs))]
                scope[f"f{k}"] = on_arrays(node)
                lines.append(f"    {', '.join(results)} = f{k}({operands})")
            names.update(zip(node.outputs, made[node.op, operands]))
    lines.append(f"    return [{', '.join(operand(output, False) for output in outputs)}]")
    exec("\n".join(lines), scope)
    function: Callable[..., Any] = scope["lowered"]
    return function
