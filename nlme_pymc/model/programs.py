"""Functions that are expressions, and so can be saved: what a model is made of when it was not
written as Python functions."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from nlme_pymc.model.description import formula
from nlme_pymc.model.expressions import Expression, as_tensors, compute, names_in
from nlme_pymc.model.families import Family
from nlme_pymc.model.terms import Continuous
from nlme_pymc.model.tracing import call_structure

# The name under which a density reads the observed value.
VALUE = "observed value"


@dataclass(frozen=True)
class Density:
    """A distribution that is known only by its log density, at `VALUE`."""

    log_density: Expression
    is_discrete: bool


type Result = Expression | dict[str, Expression] | Family | Density


def _stacked(leaf: Expression | list[Expression], tensors: dict[Expression, Any]) -> Any:
    if isinstance(leaf, Expression):
        return tensors[leaf]
    return pt.stack(pt.broadcast_arrays(*(tensors[part] for part in leaf)), axis=-1)


@dataclass(frozen=True, eq=False)
class Program:
    """It gives a formula's value, a structure's outputs, or an observation's distribution. ``note``
    is for a fit's printout."""

    result: Result
    title: str = "formula"
    note: str = ""

    # Names such as beta[0] cannot stand in a signature, so ``arguments`` has them.
    __signature__ = inspect.signature(lambda doses=None, **arguments: None)

    def __repr__(self) -> str:
        return self.title

    @property
    def roots(self) -> list[Expression]:
        match self.result:
            case Family():
                return [part for leaf in self.result.leaves for part in np.ravel(leaf)]
            case Density():
                return [self.result.log_density]
            case dict():
                return [*self.result.values()]
        return [self.result]

    @property
    def arguments(self) -> tuple[str, ...]:
        return tuple(name for name in names_in(*self.roots) if name != VALUE)

    def __call__(self, doses: Any = None, **arguments: Any) -> Any:
        if isinstance(self.result, Density):
            return self._custom_distribution(self.result, arguments)
        tensors = as_tensors(
            self.roots,
            arguments,
            lambda function, own: call_structure(function, own | {"doses": doses}),
        )
        if isinstance(self.result, Family):
            return self.result.mapped(lambda leaf: _stacked(leaf, tensors)).built()
        if isinstance(self.result, dict):
            return {name: tensors[root] for name, root in self.result.items()}
        return tensors[self.result]

    def _custom_distribution(self, density: Density, arguments: dict[str, Any]) -> Any:
        def logp(value: Any, *inputs: Any) -> Any:
            known = dict(zip(arguments, inputs, strict=True)) | {VALUE: value.astype("float64")}
            return as_tensors(self.roots, known)[density.log_density]

        dtype = "int64" if density.is_discrete else "float64"
        return pm.CustomDist.dist(*arguments.values(), logp=logp, dtype=dtype)


@dataclass(frozen=True)
class Written(Continuous):
    """A coefficient times an expression in one column. ``ref`` serves only the forest plot."""

    program: Program = field(kw_only=True)

    form = "written"

    def _columns(self, values: np.ndarray) -> list[np.ndarray]:
        basis = compute(self.program.roots[0], {self.column: values})
        return [np.where(np.isnan(values), np.nan, basis)]

    def describe(self, coefficients: list[str]) -> str:
        basis = self.program(**{self.column: pt.dscalar(self.column)})
        return f"{coefficients[0]} * {formula(basis, 3)}"
