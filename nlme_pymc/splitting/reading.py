"""Read a user's graph for every observation: its data as columns, and its names as they are met."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.math import Dot

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.data.records import Data
from nlme_pymc.model.expressions import Call, Expression, name, node
from nlme_pymc.model.families import is_distribution
from nlme_pymc.model.graph_values import SolvesStructure, Unsplittable
from nlme_pymc.model.unrolling import REARRANGING, UNCHANGING, Entries, Unroller
from nlme_pymc.splitting.columns import Columns


class Reader(Unroller):
    """``leaf`` reads a free variable. ``titles`` gathers the user's names for what has been read, and
    ``arguments`` the names under which it went into ``nl.outputs``."""

    def __init__(
        self, model: pm.Model, data: Data, leaf: Callable[[Tensor, Entries], Expression]
    ) -> None:
        super().__init__()
        self.model, self.data, self._leaf = model, data, leaf
        self._named, self._context = {*model.free_RVs, *model.deterministics}, list[str]()
        self.columns = Columns(data, {variable.name for variable in self._named})
        self.subject = data.observations.subject.to_numpy()
        self.titles: dict[Expression, str] = {}
        self.arguments: dict[Expression, str] = {}

    def refuse(self, problem: str) -> Unsplittable:
        where = f"{self._context[-1]!r}" if self._context else "The observed variable"
        return Unsplittable(f"{where} cannot be split by subject: {problem}")

    def entry_name(self, variable: Tensor, index: dict[int, int]) -> str:
        """As ArviZ labels it, from the positions along some of its axes."""
        dims = self.model.named_vars_to_dims.get(variable.name) or [None] * variable.ndim
        coords = [self.model.coords.get(dims[axis]) for axis in index]
        labels = [str(k if own is None else own[k]) for own, k in zip(coords, index.values())]
        return f"{variable.name}[{', '.join(labels)}]" if labels else str(variable.name)

    def own_name(self, title: str) -> str:
        """A variable's name in expressions, where it must differ from the time's and every column's."""
        while title in ("t", "doses") or title in self.data.covariates:
            title += "_"
        return title

    def data_column(
        self, values: np.ndarray, entries: Entries, title: str | None = None
    ) -> Expression:
        return self.columns.standing_for(values, entries.rows, title, steady=entries.steady)

    def _is_sparse(self, length: int) -> bool:
        return length >= self.data.n_subjects

    def _is_data(self, variable: Tensor) -> bool:
        """A function of a ``pm.Data`` is followed row by row, so that it holds for other data too."""
        op = variable.owner and variable.owner.op
        op = getattr(op, "core_op", op)
        if isinstance(op, Dot | CAReduce):
            # A sum over a few columns is followed. One over the subjects, as in a mean, is a constant.
            sizes = self.values.shape(variable.owner.inputs[0])
            terms = (
                sizes[-1]
                if isinstance(op, Dot)
                else math.prod(sizes) // math.prod(self.values.shape(variable))
            )
            op = op if terms < self.data.n_subjects else None
        if isinstance(op, (Elemwise, Dot, CAReduce, *UNCHANGING, *REARRANGING)):
            sources = variable.owner.inputs[: None if isinstance(op, Elemwise | Join | Dot) else 1]
            if any(map(self.values.has_named_data, sources)):
                return False
        return super()._is_data(variable)

    def _dispatch(self, variable: Tensor, entries: Entries) -> Expression:
        self._context += [variable.name] * (variable in self._named)
        if is_distribution(variable):
            found = self._leaf(variable, entries)
        elif variable.owner and isinstance(variable.owner.op, SolvesStructure):
            found = self._solved(variable, entries, entries.position(self.values.shape(variable)))
        else:
            found = super()._dispatch(variable, entries)
        if variable in self._named:
            index = enumerate(entries.position(self.values.shape(variable)))
            same = {axis: k[0] for axis, k in index if (k == k[0]).all()}
            self.titles.setdefault(found, self.own_name(self.entry_name(variable, same)))
            self._context.pop()
        return found

    def _solved(self, variable: Tensor, entries: Entries, index: list[Any]) -> Expression:
        population, x = variable.owner.op.population, variable.owner.inputs[0]
        model = population.model
        if list(model.observations) != ["all"] or not population.data.records.equals(
            self.data.records
        ):
            raise self.refuse(
                "it does not come from nl.outputs on these very data. Pass it the same."
            )
        if not np.array_equal(index[0], entries.rows):
            raise self.refuse("an observation takes the prediction for another row.")
        own, subject = entries._replace(steady=True), self.subject[entries.rows]
        arguments = {
            key: self.operand(x, own, [subject, k]) for k, key in enumerate(model.parameters)
        }
        for key, argument in arguments.items():
            self.arguments.setdefault(argument, self.own_name(key))
        arguments |= {key: name(key) for key in ("t", *model.regressors)}

        def output(k: int, _: Entries) -> Expression:
            call = Call(model.structure, (*arguments,), model.trace.channels[k])
            return node("call", arguments.values(), call)

        return self.choice(index[1], entries, output)
