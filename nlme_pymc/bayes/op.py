"""The compiled structure as a PyTensor Op, for all subjects at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from nlme_pymc.compiler.native import cache_key
from nlme_pymc.compiler.pointers import symbol, times
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.engine.kernels.likelihood import tabulate
from nlme_pymc.engine.threads import Threads
from nlme_pymc.model.graph_values import SolvesStructure
from nlme_pymc.model.population import Population

_FIRST_ONLY = (
    "The solver has first derivatives only. For a Hessian, take differences of the gradient."
)
# Compiled graphs hold these studies' addresses for the life of the process.
_STUDIES: dict[Any, tuple[CompiledModel, str]] = {}


def _linked(population: Population) -> tuple[CompiledModel, str]:
    """A study, and the name by which compiled code finds it."""
    layout = (
        tuple(slot.parameter for slot in population.slots),
        population.segments.of_record.tobytes(),
    )
    key = (population.model.trace, population.data, layout)
    if key not in _STUDIES:
        _STUDIES[key] = CompiledModel(population), f"nlme_pymc_study_{len(_STUDIES)}"
    return _STUDIES[key]


class Structure(SolvesStructure):
    """From ``x`` (subjects by entries) and the segment table: every observation's channels, and
    their derivatives in ``x``. A subject that cannot be solved gets NaN."""

    __props__ = ("population",)

    def __init__(self, population: Population) -> None:
        self.population = population

    def __str__(self) -> str:
        return "Structure"

    @property
    def shape(self) -> tuple[int, int, int]:
        population = self.population
        n_channels = len(population.model.trace.channels)
        return population.data.n_observations, n_channels, population.n_structural

    def make_node(self, *inputs: Any) -> Apply:
        outputs = [pt.tensor(dtype="float64", shape=s) for s in (self.shape[:2], self.shape)]
        return Apply(self, [pt.as_tensor(value).astype("float64") for value in inputs], outputs)

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Any) -> None:
        table = np.full((*self.shape[:2], 1 + self.shape[2]), np.nan)
        x, segments = (np.array(value, order="C") for value in inputs)
        plan = _linked(self.population)[0].values_plan
        arguments = (plan, segments, x, table, np.empty((0, 0)), np.empty(len(x)))
        Threads(1).run(tabulate, len(x), *arguments)
        storage[0][0], storage[1][0] = table[..., 0], table[..., 1:]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True, True], [False, False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Tensor]:
        starts = _linked(self.population)[0].starts
        if not isinstance(cotangents[1].type, DisconnectedType):
            raise NotImplementedError(_FIRST_ONLY)
        return [Contract()(cotangents[0], outputs[1], starts), DisconnectedType()()]


def _contract(cotangent: np.ndarray, slopes: np.ndarray, starts: np.ndarray) -> np.ndarray:
    out = np.zeros((len(starts) - 1, slopes.shape[2]))
    for subject in range(len(out)):
        for j in range(starts[subject], starts[subject + 1]):
            for channel in range(slopes.shape[1]):
                for k in range(slopes.shape[2]):
                    out[subject, k] += times(cotangent[j, channel], slopes[j, channel, k])
    return out


class Contract(Op):
    """The chain rule over each subject's observations. A channel that a row ignores may be NaN."""

    __props__ = ()

    def make_node(self, *inputs: Any) -> Apply:
        cotangent, slopes, starts = map(pt.as_tensor, inputs)
        shape = (starts.type.shape[0] - 1, slopes.type.shape[2])
        return Apply(self, [cotangent, slopes, starts], [pt.tensor(dtype="float64", shape=shape)])

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Any) -> None:
        cotangent, slopes = inputs[0][..., None], inputs[1]
        terms = (cotangent * np.where(cotangent == 0, 0.0, slopes)).sum(axis=1)
        storage[0][0] = np.add.reduceat(terms, inputs[2][:-1])

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Tensor]:
        raise NotImplementedError(_FIRST_ONLY)


@register_funcify_and_cache_key(Contract)
def _funcify_contract(op: Contract, **options: Any) -> tuple[Any, str]:
    return numba_njit(_contract, fastmath=False), cache_key(_contract)


@register_funcify_and_cache_key(Structure)
def _funcify_structure(op: Structure, **options: Any) -> tuple[Any, str]:
    compiled, name = _linked(op.population)
    plan, (rows, channels, size) = symbol(name, compiled.values_plan), op.shape

    def structure(x: np.ndarray, segments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        table, no_scores = np.full((rows, channels, 1 + size), np.nan), np.empty((0, 0))
        cursor, failures = np.array([0, 1024]), np.empty(len(x))
        tabulate(cursor, plan(), segments.copy(), x.copy(), table, no_scores, failures)
        return table[:, :, 0].copy(), table[:, :, 1:]

    variant = f"{cache_key(tabulate.py_func)} {name} {op.shape}"
    return numba_njit(structure), cache_key(_funcify_structure, variant)
