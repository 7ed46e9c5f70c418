"""Unroll a graph of arrays: one entry of it for every observation, as one scalar expression.

It goes from a result back to the leaves. At each step it knows which entry every
observation needs, so indexing, broadcasting and products with design matrices all become plain.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, SpecifyShape

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.model.expressions import (
    ZERO,
    Expression,
    apply,
    as_tensors,
    cholesky,
    name,
    number,
    operation_name,
)
from nlme_pymc.model.graph_values import Unsplittable, Values

# A longer sum would make the compiled code too long, and most likely runs over subjects.
MAX_TERMS = 200

UNCHANGING = (
    TypeCastingOp,
    CheckAndRaise,
    SpecifyShape,
    basic.TensorFromScalar,
    basic.ScalarFromTensor,
)
REARRANGING = (
    DimShuffle, Reshape, basic.Alloc, basic.Join, basic.Split, basic.MakeVector,
    basic.ExtractDiag, Repeat, subtensor.Subtensor, subtensor.AdvancedSubtensor,
)  # fmt: skip
_WRITING = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)


class Entries(NamedTuple):
    """For each of the observations ``rows``, the position ``at`` which a flattened array is read.
    What is ``steady`` must hold for the subject at all times."""

    rows: np.ndarray
    at: np.ndarray
    steady: bool = False

    def position(self, sizes: tuple[int, ...]) -> list[np.ndarray]:
        return [*np.unravel_index(self.at, sizes)] if sizes else []

    def moved(self, index: list[Any], sizes: tuple[int, ...]) -> "Entries":
        """To ``index`` in an array of these sizes, which broadcasts as in NumPy."""
        own = [
            k * (size > 1) for k, size in zip(index[len(index) - len(sizes) :], sizes, strict=True)
        ]
        at = np.ravel_multi_index(own, sizes) if sizes else 0
        return self._replace(at=np.broadcast_to(at, self.rows.shape))

    def where(self, kept: np.ndarray) -> "Entries":
        return self._replace(rows=self.rows[kept], at=self.at[kept])


class Unroller:
    """Reads graphs of the ``bound`` inputs and constants. `splitting.reading.Reader` adds data."""

    def __init__(self) -> None:
        self.values, self.bound = Values(), dict[Tensor, Expression]()
        self._read: dict[Any, Expression] = {}

    def __call__(self, variable: Tensor, entries: Entries) -> Expression:
        key = (variable, entries.rows.tobytes(), entries.at.tobytes(), entries.steady)
        if key not in self._read:
            self._read[key] = self._dispatch(variable, entries)
        return self._read[key]

    def bind(self, inputs: Mapping[Tensor, Expression]) -> None:
        self.bound |= inputs
        for variable in inputs:
            self.values.declare_random(variable)

    def refuse(self, problem: str) -> Unsplittable:
        return Unsplittable(problem)

    def data_column(
        self, values: np.ndarray, entries: Entries, title: str | None = None
    ) -> Expression:
        return number(values[0])

    def _is_data(self, variable: Tensor) -> bool:
        """Whether to take its values as they are, and look no further."""
        return not self.values.is_random(variable)

    def choice(
        self, keys: np.ndarray, entries: Entries, read: Callable[[Any, Entries], Expression]
    ) -> Expression:
        """What ``read`` gives for each row's key, on the rows that have that key."""
        levels = np.unique(keys)
        if len(levels) > MAX_TERMS:
            raise self.refuse(f"the observations take {len(levels)} different parts of it.")
        options = [read(level, entries.where(keys == level)) for level in levels]
        if len(set(options)) == 1:
            return options[0]
        marks = [self.data_column(keys == level, entries) for level in levels]
        if all(not option.operands for option in options):
            return apply("add", *(mark * option for mark, option in zip(marks, options)))
        # One option may be undefined on another's rows.
        return apply("add", *(apply("switch", m, option, 0.0) for m, option in zip(marks, options)))

    def _dispatch(self, variable: Tensor, entries: Entries) -> Expression:
        if variable in self.bound:
            return self.bound[variable]
        op = variable.owner and variable.owner.op
        if self._is_data(variable):
            values = self.values(variable).ravel()[entries.at]
            found = self.data_column(values, entries, variable.name)
            return apply("neq", found, 0.0) if values.dtype == bool else found
        if isinstance(op, UNCHANGING):
            return self(variable.owner.inputs[0], entries)
        if isinstance(op, OpFromGraph):
            return self(self.values.inlined(variable), entries)
        core = op.core_op if isinstance(op, Blockwise) else op
        readers = (
            (Elemwise, self._elementwise), ((*REARRANGING, *_WRITING), self._rearranged),
            (CAReduce, self._reduced), (CumOp, self._accumulated), (Dot, self._product),
            (pt.linalg.Cholesky, self._factor), (pt.linalg.MatrixInverse, self._inverse),
        )  # fmt: skip
        for kinds, read in readers:
            if isinstance(core, kinds):
                return read(variable, entries, entries.position(self.values.shape(variable)))
        raise self.refuse(
            f"it uses the operation {op}. Write it with elementwise functions and indexing."
        )

    def operand(self, variable: Tensor, entries: Entries, index: list[Any]) -> Expression:
        return self(variable, entries.moved(index, self.values.shape(variable)))

    def _elementwise(self, variable: Tensor, entries: Entries, index: list[Any]) -> Expression:
        op, inputs = variable.owner.op.scalar_op, variable.owner.inputs
        if isinstance(op, ps.Second):
            return self.operand(inputs[1], entries, index)
        if (title := operation_name(op)) is None:
            raise self.refuse(f"it uses the operation {op}.")
        if title == "mul":
            # A mask, as in a triangular matrix, may hide entries that cannot be read.
            inputs = sorted(inputs, key=self.values.is_random)
            if (
                not self.values.is_random(inputs[0])
                and self.operand(inputs[0], entries, index) is ZERO
            ):
                return ZERO
            inputs = variable.owner.inputs
        operands = [self.operand(each, entries, index) for each in inputs]
        is_whole = title == "trunc" and "float" not in inputs[0].dtype
        return apply("convert_to_float64" if is_whole else title, *operands)

    def _rearranged(self, variable: Tensor, entries: Entries, index: list[Any]) -> Expression:
        """The operation itself is run on numbered entries, to show where each one goes."""
        owner, op = variable.owner, variable.owner.op
        count = len(owner.inputs) if isinstance(op, basic.Join | basic.MakeVector) else 1
        count += isinstance(op, _WRITING)
        sources, others = owner.inputs[:count], owner.inputs[count:]
        if any(map(self.values.is_random, others)):
            return self._looked_up(variable, entries)
        sizes = [self.values.shape(source) for source in sources]
        starts = np.cumsum([1, *map(math.prod, sizes)])
        numbered = [
            np.arange(a, b, dtype=float).reshape(s) for a, b, s in zip(starts, starts[1:], sizes)
        ]

        def origins(arrays: list[np.ndarray]) -> np.ndarray:
            storage: Any = [[None] for _ in owner.outputs]
            op.perform(owner, [*arrays, *map(self.values.exactly, others)], storage)
            return np.asarray(storage[variable.index][0]).ravel()[entries.at].astype(int)

        def picked(numbers: np.ndarray) -> Expression:
            def read(k: int, own: Entries) -> Expression:
                return self(sources[k], own._replace(at=own.at - starts[k])) if k >= 0 else ZERO

            which = np.searchsorted(starts, numbers, side="right") - 1
            return self.choice(which, entries._replace(at=numbers), read)

        if not isinstance(op, _WRITING) or op.set_instead_of_inc:
            return picked(origins(numbered))
        if origins([0 * numbered[0], 0 * numbered[1] + 1]).max() > 1:
            raise self.refuse("it adds several entries into one.")
        return self(sources[0], entries) + picked(origins([0 * numbered[0], numbered[1]]))

    def _looked_up(self, variable: Tensor, entries: Entries) -> Expression:
        """An array at one index that is not known yet, such as an observed category."""
        array, *indices = variable.owner.inputs
        (index, *more), sizes = filter(self.values.is_random, indices), self.values.shape(array)
        if (
            more
            or math.prod(self.values.shape(index)) > 1
            or math.prod(sizes) != max(sizes, default=0)
        ):
            raise self.refuse("it is indexed by a random variable. For a mixture, use nl.latent.")
        position, options = self(index, entries.moved([], ())), []
        for k in self._terms(max(sizes)):
            known = pt.constant(np.full(self.values.shape(index), k, index.dtype))
            entry = self(graph_replace(variable, {index: known}, strict=False), entries)
            options.append(apply("switch", apply("eq", position, k), entry, 0.0))
        return apply("add", *options)

    def _terms(self, count: int) -> range:
        if count > MAX_TERMS:
            raise self.refuse(f"it sums {count} terms, which ties subjects or rows together.")
        return range(count)

    def _reduced(self, variable: Tensor, entries: Entries, index: list[Any]) -> Expression:
        op, (operand,) = variable.owner.op, variable.owner.inputs
        sizes = self.values.shape(operand)
        axes = sorted(range(len(sizes)) if op.axis is None else op.axis)
        parts, lengths = [], [sizes[axis] for axis in axes]
        for k in self._terms(math.prod(lengths)):
            whole = list(index)
            for axis, position in zip(
                axes, np.unravel_index(k, lengths) if axes else (), strict=True
            ):
                whole.insert(axis, position)
            parts.append(self.operand(operand, entries, whole))
        return reduce(partial(apply, operation_name(op.scalar_op) or ""), parts)

    def _accumulated(self, variable: Tensor, entries: Entries, index: list[Any]) -> Expression:
        op, (operand,) = variable.owner.op, variable.owner.inputs

        def up_to(last: int, own: Entries) -> Expression:
            whole, parts = own.position(self.values.shape(operand)), []
            for k in self._terms(last + 1):
                whole[int(op.axis)] = np.asarray(k)
                parts.append(self.operand(operand, own, whole))
            return apply(op.mode, *parts)

        return self.choice(index[op.axis], entries, up_to)

    def _is_sparse(self, length: int) -> bool:
        """Whether each row of a constant matrix so wide should take only its own entries."""
        return False

    def _product(self, variable: Tensor, entries: Entries, index: list[Any]) -> Expression:
        (left, right), (*batch, row, column) = variable.owner.inputs, index
        length = self.values.shape(left)[-1]
        inner: Any = None
        for factor, at in (
            (left, lambda k: [*batch, row, k]),
            (right, lambda k: [*batch, k, column]),
        ):
            if not self.values.is_random(factor) and self._is_sparse(length):
                # A design matrix for random effects: each row takes just its own subject's.
                sizes, flat = self.values.shape(factor), self.values(factor).ravel()
                used = np.array([flat[entries.moved(at(k), sizes).at] != 0 for k in range(length)])
                inner = np.argsort(~used, axis=0, kind="stable")[
                    : self._terms(used.sum(0).max()).stop
                ]
        terms = (
            self.operand(left, entries, [*batch, row, k])
            * self.operand(right, entries, [*batch, k, column])
            for k in (self._terms(length) if inner is None else inner)
        )
        return apply("add", *terms)

    def _factor(self, variable: Tensor, entries: Entries, index: list[Any]) -> Expression:
        (matrix,), (*batch, row, column) = variable.owner.inputs, index
        op, size = variable.owner.op, self.values.shape(matrix)[-1]
        if np.ptp(row) or np.ptp(column):
            raise self.refuse(
                "it correlates subjects or rows with each other, as a Gaussian process does."
            )
        row, column = (row, column) if getattr(op, "core_op", op).lower else (column, row)
        rows = self._terms(min(row[0] + 1, size))
        whole = [
            [self.operand(matrix, entries, [*batch, i, j]) for j in range(i + 1)] for i in rows
        ]
        return cholesky(whole)[row[0]][column[0]] if column[0] <= row[0] else ZERO

    def _inverse(self, variable: Tensor, entries: Entries, index: list[Any]) -> Expression:
        """By Gauss and Jordan with no pivoting, which suits a precision matrix."""
        (matrix,), (*batch, row, column) = variable.owner.inputs, index
        if (
            np.ptp(row)
            or np.ptp(column)
            or (size := self.values.shape(matrix)[-1]) ** 2 > MAX_TERMS
        ):
            raise self.refuse(
                "it correlates subjects or rows with each other, as a Gaussian process does."
            )
        rows = [
            [
                *(self.operand(matrix, entries, [*batch, i, j]) for j in range(size)),
                number(float(i == column[0])),
            ]
            for i in range(size)
        ]
        for k in range(size):
            pivot = [entry / rows[k][k] for entry in rows[k]]
            rows = [[a - own[k] * b for a, b in zip(own, pivot)] for own in rows]
            rows[k] = pivot
        return rows[row[0]][-1]


def without_arrays(graph: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """A scalar function of scalars, with any small arrays inside it written out. That compiles in a
    fraction of the time, and allocates nothing. What cannot be unrolled stays as it is."""
    if all(getattr(variable, "ndim", 0) == 0 for variable in ancestors([graph])):
        return graph
    unroller, names = Unroller(), {str(k): variable for k, variable in enumerate(inputs)}
    unroller.bind({variable: name(key) for key, variable in names.items()})
    try:
        root = unroller(graph, Entries(np.zeros(1, int), np.zeros(1, int)))
    except Unsplittable:
        return graph
    return as_tensors([root], names)[root].astype("float64")
