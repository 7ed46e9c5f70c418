"""PyTensor's operations as plain NumPy calls."""

import pkgutil
from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate, pairwise
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.tensor.basic import Split
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor, unflatten_index_variables


def on_arrays(node: Any) -> Callable[..., Any]:
    """NumPy's own function for an operation. PyTensor's ``perform`` takes several times as long."""
    op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
    if isinstance(op, Dot):
        return np.matmul
    if isinstance(op, DimShuffle):
        return _shuffle(op)
    if isinstance(op, pt.linalg.Solve) and op.b_ndim == 2:
        return np.linalg.solve
    if isinstance(op, Sum) and op is node.op:
        return partial(np.add.reduce, axis=op.axis)
    if isinstance(op, SpecifyShape) or isinstance(getattr(op, "scalar_op", None), ps.Identity):
        return lambda array, *shape: array
    if isinstance(node.op, Blockwise):
        depth = node.op.batch_ndim(node)
        if isinstance(op, Split):
            return partial(_split, op, depth)
        if isinstance(op, Reshape):
            return lambda array, shape: array.reshape(*array.shape[:depth], *shape[(0,) * depth])
        shares_indices = all(all(index.type.broadcastable[:depth]) for index in node.inputs[2:])
        if isinstance(op, IncSubtensor | AdvancedIncSubtensor) and shares_indices:
            return partial(_placed, op, depth)
    if isinstance(op, SolveTriangular) and not op.unit_diagonal:
        part, product = np.tril if op.lower else np.triu, np.matvec if op.b_ndim == 1 else np.matmul
        return lambda matrix, right: product(np.linalg.inv(part(matrix)), right)
    if op == pt.switch:
        return np.where
    if op == pt.second:
        return lambda like, value: np.zeros(np.shape(like), node.out.dtype) + value
    if isinstance(op, Elemwise) and (spec := getattr(op.scalar_op, "nfunc_spec", None)):
        ufunc: Callable[..., Any] = pkgutil.resolve_name(
            spec[0] if "." in spec[0] else f"numpy.{spec[0]}"
        )
        return ufunc if len(node.inputs) == spec[1] else lambda *terms: reduce(ufunc, terms)
    node.op.prepare_node(node, None, None, "py")
    return partial(_perform, node)


def _shuffle(op: DimShuffle) -> Callable[..., Any]:
    order = [*op.shuffle, *op.drop]
    index = (*(None if axis == "x" else slice(None) for axis in op.new_order), *[0] * len(op.drop))
    if not op.augment and not op.drop:
        return methodcaller("transpose", order)
    if order == sorted(order):
        return itemgetter(index)
    return lambda array: array.transpose(order)[index]


def _split(op: Split, depth: int, array: np.ndarray, sizes: np.ndarray) -> Any:
    ends, before = [0, *accumulate(sizes[(0,) * depth])], [slice(None)] * (depth + op.axis)
    parts = [array[(*before, slice(*pair))] for pair in pairwise(ends)]
    return parts if len(parts) > 1 else parts[0]


def _placed(
    op: Any, depth: int, array: np.ndarray, values: np.ndarray, *indices: Any
) -> np.ndarray:
    """A batch that shares its indices. With the batch's axes last, one assignment serves it all."""
    batch = np.broadcast_shapes(array.shape[:depth], values.shape[:depth])
    array, values = (x.transpose(*range(depth, x.ndim), *range(depth)) for x in (array, values))
    result = np.empty((*array.shape[:-depth], *batch), array.dtype)
    result[...] = array
    index: Any = unflatten_index_variables([each[(0,) * depth] for each in indices], op.idx_list)
    if op.set_instead_of_inc:
        result[index] = values
    else:
        np.add.at(result, index, values)
    return result.transpose(*range(-depth, 0), *range(result.ndim - depth))


def _perform(node: Any, *operands: Any) -> Any:
    storage = [[None] for _ in node.outputs]
    node.op.perform(node, [np.asarray(operand) for operand in operands], storage)
    return storage[0][0] if len(storage) == 1 else [cell[0] for cell in storage]
