"""A PyMC model's graphs on many draws at once, in NumPy, so that nothing has to be compiled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.shape import Shape, Shape_i

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.model.lowering import evaluate, lower_for_shapes


def _inlined(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The graph with every inner graph written out, since PyTensor would compile those."""
    written: dict[Tensor, Tensor] = {}
    for node in toposort(outputs):
        operands = [written.get(operand, operand) for operand in node.inputs]
        if isinstance(
            op := node.op.core_op if isinstance(node.op, Blockwise) else node.op, OpFromGraph
        ):
            symbols = [each.type() for each in op.inner_inputs]
            inner = _inlined(op.fgraph.bind(dict(zip(op.fgraph.inputs, symbols))))
            written.update(zip(node.outputs, vectorize_graph(inner, dict(zip(symbols, operands)))))
        elif operands != node.inputs:
            written.update(zip(node.outputs, node.clone_with_new_inputs(operands).outputs))
    return [written.get(output, output) for output in outputs]


def _with_known_shapes(outputs: Sequence[Tensor], known: dict[Tensor, Any]) -> list[Tensor]:
    """What is read only for its shape becomes a constant, so that indices stay the same for a batch."""
    written: dict[Tensor, Tensor] = {}
    for node in toposort(outputs):
        operands = [written.get(operand, operand) for operand in node.inputs]
        if isinstance(node.op, Shape | Shape_i) or node.op == pt.second:
            operands[0] = pt.constant(np.zeros_like(evaluate(node.inputs[0], known)))
        if operands != node.inputs:
            written.update(zip(node.outputs, node.op.make_node(*operands).outputs))
    return [written.get(output, output) for output in outputs]


def batched(
    examples: Mapping[Tensor, np.ndarray], outputs: Sequence[Tensor]
) -> Callable[..., list[np.ndarray]]:
    """The outputs as a function of arrays like the ``examples``, which have a further first axis."""
    plain = _with_known_shapes(
        _inlined(outputs), {own: value[0] for own, value in examples.items()}
    )
    batches = {
        own: pt.tensor(dtype=own.dtype, shape=np.shape(value)) for own, value in examples.items()
    }
    function = lower_for_shapes(
        dict(zip(batches.values(), examples.values())), vectorize_graph(plain, batches)
    )
    count = len(next(iter(examples.values())))

    def call(*arrays: np.ndarray) -> list[np.ndarray]:
        return [
            value
            if np.ndim(value) > output.ndim
            else np.broadcast_to(value, (count, *np.shape(value)))
            for value, output in zip(function(*arrays), outputs, strict=True)
        ]

    return call
