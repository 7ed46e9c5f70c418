"""The shapes and the data in a graph of PyMC variables, found with nothing compiled."""

from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.tensor.shape import Shape, Shape_i

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.model.families import is_distribution
from nlme_pymc.model.lowering import evaluate, evaluate_leaf
from nlme_pymc.model.population import Population


class Unsplittable(ValueError):
    """The model is not a product over subjects, or not in a way that can be seen."""


class SolvesStructure(Op):
    """An operation that solves the structure of ``population``, as that of ``nl.outputs`` does."""

    population: Population


def _is_named_data(variable: Tensor) -> bool:
    return isinstance(variable, SharedVariable) and bool(variable.name)


class Values:
    """Random variables count as arrays of ones here, so only data have their true values."""

    def __init__(self) -> None:
        self._known: dict[Tensor, Any] = {}
        self._inlined: dict[Tensor, Tensor] = {}
        self._random, self._named, self._seen = set[Tensor](), set[Tensor](), set[Tensor]()

    def is_random(self, variable: Tensor) -> bool:
        self._survey(variable)
        return variable in self._random

    def has_named_data(self, variable: Tensor) -> bool:
        self._survey(variable)
        return variable in self._named or _is_named_data(variable)

    def declare_random(self, variable: Tensor, sizes: tuple[int, ...] = ()) -> None:
        self._random.add(variable)
        self._known[variable] = np.ones(sizes, variable.dtype)

    def _survey(self, variable: Tensor) -> None:
        for node in toposort([variable], blockers=self._seen) if variable not in self._seen else ():
            self._seen.update(node.outputs)
            if isinstance(node.op, Shape | Shape_i):
                continue
            is_source = is_distribution(node.outputs[0]) or isinstance(node.op, SolvesStructure)
            if is_source or self._random.intersection(node.inputs):
                self._random.update(node.outputs)
            if any(x in self._named or _is_named_data(x) for x in node.inputs):
                self._named.update(node.outputs)

    def inlined(self, variable: Tensor) -> Tensor:
        """The same value, from the inner graph of an operation such as softmax."""
        if variable not in self._inlined:
            op, inputs = variable.owner.op, variable.owner.inputs
            self._inlined[variable] = op.fgraph.bind(inputs)[variable.index]
        return self._inlined[variable]

    def shape(self, variable: Tensor) -> tuple[int, ...]:
        static = getattr(variable.type, "shape", ())
        if None not in static:
            return tuple(static)
        return self._drawn_shape(variable) if is_distribution(variable) else self(variable).shape

    def __call__(self, variable: Tensor) -> np.ndarray:
        if variable not in self._known:
            op = variable.owner and variable.owner.op
            if is_distribution(variable) or isinstance(op, SolvesStructure):
                self._known[variable] = np.ones(self.shape(variable), variable.dtype)
            elif isinstance(op, OpFromGraph):
                self._known[variable] = self(self.inlined(variable))
            elif op:
                for operand in variable.owner.inputs:
                    self(operand)
        return evaluate(variable, self._known)

    def exactly(self, variable: Tensor) -> Any:
        """As an operation takes it, which for an index may be no array."""
        self(variable)
        return self._known[variable] if variable.owner else evaluate_leaf(variable)

    def _drawn_shape(self, variable: Tensor) -> tuple[int, ...]:
        node, op = variable.owner, variable.owner.op
        if not op.ndim_supp and getattr(op, "ndims_params", None) is None:
            # A truncated distribution's parameters and bounds broadcast to its size.
            return tuple(self(node.inputs[1]))
        shapes = [*zip(map(self.shape, op.dist_params(node)), op.ndims_params, strict=True)]
        core = max(shapes, key=lambda pair: pair[1])[0][-1:] * op.ndim_supp if shapes else ()
        size = op.size_param(node)
        if getattr(size, "ndim", 0) == 1:
            return (*self(size), *core)
        batch = np.broadcast_shapes(*(shape[: len(shape) - rank] for shape, rank in shapes))
        return (*batch[len(batch) + len(core) - variable.ndim :], *core)
