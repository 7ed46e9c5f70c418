"""What a user's free variables are: numbers of the population, or each subject's random effects."""

import math
from dataclasses import dataclass, field

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.data.records import Data
from nlme_pymc.model.expressions import ONE, ZERO, Expression, apply, cholesky, name
from nlme_pymc.model.families import Family
from nlme_pymc.model.priors import unchecked
from nlme_pymc.model.unrolling import Entries
from nlme_pymc.splitting.algebra import student_t
from nlme_pymc.splitting.numbers import OTHER_GROUPS, Numbers
from nlme_pymc.splitting.reading import Reader

_THROUGH_NORMAL = {"Normal": "identity", "LogNormal": "exp", "LogitNormal": "sigmoid"}


@dataclass
class Normals:
    """The normal effects behind one variable, by name: their means, and their covariances."""

    means: dict[str, Expression] = field(default_factory=dict)
    covariances: dict[tuple[str, str], Expression] = field(default_factory=dict)

    def standard(self, title: str) -> Expression:
        self.means[title], self.covariances[title, title] = ZERO, ONE
        return name(title)

    def covariance(self, first: str, second: str) -> Expression:
        return self.covariances.get((first, second)) or self.covariances.get((second, first), ZERO)


class Variables:
    """``read`` reads the graph. It leaves the ``numbers`` and the ``effects`` that it meets here."""

    def __init__(self, model: pm.Model, data: Data) -> None:
        self.read, self._model, self._data = Reader(model, data, self._leaf), model, data
        self.numbers = Numbers(self.read)
        self.effects: dict[Tensor, Normals] = {}
        self._positions: dict[Tensor, np.ndarray | None] = {}

    @property
    def unused(self) -> list[str]:
        return [
            variable.name for variable in self._model.free_RVs if variable not in self._positions
        ]

    def _leaf(self, variable: Tensor, entries: Entries) -> Expression:
        if variable not in self._model.free_RVs:
            raise self.read.refuse("it depends on another observed variable, or on an unnamed one.")
        if not variable.dtype.startswith("float"):
            raise self.read.refuse("it is discrete. For a mixture, fit the rest and add nl.latent.")
        sizes = self.read.values.shape(variable)
        index = entries.position(sizes)
        axis = self._subject_axis(variable, entries, index)
        others = [k for k in range(len(sizes)) if k != axis]
        keys = entries.moved([index[k] for k in others], tuple(sizes[k] for k in others)).at

        def entry(_: int, own: Entries) -> Expression:
            place = {k: int(own.position(sizes)[k][0]) for k in others}
            if axis is None:
                return self.numbers.entry(variable, place)
            found = self._effect(variable, place, own._replace(steady=True))
            self.read.titles.setdefault(found, self._name(variable, place))
            return found

        if (
            axis is None
            and np.ptp(keys)
            and any(map(self.read.values.is_random, variable.owner.inputs))
        ):
            raise self.read.refuse(OTHER_GROUPS)
        return self.read.choice(keys, entries, entry)

    def _name(self, variable: Tensor, place: dict[int, int]) -> str:
        return self.read.own_name(self.read.entry_name(variable, place))

    def _subject_axis(
        self, variable: Tensor, entries: Entries, index: list[np.ndarray]
    ) -> int | None:
        """The axis on which each subject takes an entry of its own, always the same."""
        subject, sizes = self.read.subject[entries.rows], self.read.values.shape(variable)
        dims = self._model.named_vars_to_dims.get(variable.name) or ()
        is_known = self._positions.get(variable) is not None
        for axis, size in enumerate(sizes):
            positions = self._positions.get(variable)
            positions = (
                np.full(self._data.n_subjects, -1) if positions is None else positions.copy()
            )
            positions[subject] = np.where(positions[subject] < 0, index[axis], positions[subject])
            taken = positions[positions >= 0]
            is_own = (positions[subject] == index[axis]).all() and len({*taken}) == len(taken)
            is_wanted = dims[axis] == "subject" if "subject" in dims else len(taken) > 1
            if (
                is_own
                and is_wanted
                and size >= len(positions)
                and (is_known or variable not in self._positions)
            ):
                self._positions[variable] = positions
                return axis
        if is_known or "subject" in dims:
            raise self.read.refuse("one subject's observations depend on another's entry of it.")
        self._positions[variable] = None
        return None

    def _parameters(self, variable: Tensor, entries: Entries) -> tuple[Family, list[np.ndarray]]:
        if (family := Family.of(variable)) is None:
            raise self.read.refuse("a random effect cannot have a custom distribution.")
        return family, entries.position(self.read.values.shape(variable))

    def _effect(self, variable: Tensor, place: dict[int, int], entries: Entries) -> Expression:
        """One subject's entry, as a function of normal effects."""
        (family, index), normals = (
            self._parameters(variable, entries),
            self.effects.setdefault(variable, Normals()),
        )
        title = self._name(variable, place)
        if family.name in ("MvNormal", "MvStudentT") and variable.ndim - 1 not in place:
            raise self.read.refuse(
                "it correlates subjects with each other, as a Gaussian process does."
            )
        if family.name == "MvNormal":
            return self._multivariate(variable, family, place, entries)
        if family.name == "MvStudentT":
            return self._multivariate_t(variable, family, place, entries)
        if variable.owner.op.ndim_supp:
            raise self.read.refuse(f"a {family.name} is no distribution for a random effect here.")
        family = family.mapped(lambda parameter: self.read.operand(parameter, entries, index))
        if link := _THROUGH_NORMAL.get(family.name):
            title = title if link == "identity" else f"normal_{title}"
            mean, spread = family.parameters
            normals.means[title], normals.covariances[title, title] = mean, apply("sqr", spread)
            return apply(link, name(title))
        z = normals.standard(self.read.own_name(f"z_{title}"))
        if family.name == "StudentT":
            degrees, mean, spread = family.parameters
            return mean + spread * student_t(z, self._at_least_one(degrees))
        return self._quantile(family, z, entries)

    def _multivariate(
        self, variable: Tensor, family: Family, place: dict[int, int], entries: Entries
    ) -> Expression:
        sizes, normals = self.read.values.shape(variable), self.effects[variable]
        (mean, covariance), (*batch, last) = family.parameters, entries.position(sizes)
        titles = [self._name(variable, place | {variable.ndim - 1: k}) for k in range(sizes[-1])]
        normals.means[title := titles[last[0]]] = self.read.operand(mean, entries, [*batch, last])
        for k, other in enumerate(titles):
            if other in normals.means:
                normals.covariances[title, other] = self.read.operand(
                    covariance, entries, [*batch, last, k]
                )
        return name(title)

    def _multivariate_t(
        self, variable: Tensor, family: Family, place: dict[int, int], entries: Entries
    ) -> Expression:
        """Given those before it, each standardised entry is a wider Student t with one more degree."""
        (degrees, mean, scale), operand = family.parameters, self.read.operand
        *batch, (last, *_) = entries.position(self.read.values.shape(variable))
        degrees, standardised = (
            self._at_least_one(operand(degrees, entries, batch)),
            list[Expression](),
        )
        for k in range(last + 1):
            z = self.effects[variable].standard(
                f"z_{self._name(variable, place | {variable.ndim - 1: k})}"
            )
            width = apply("add", degrees, *(apply("sqr", x) for x in standardised)) / (degrees + k)
            standardised.append(apply("sqrt", width) * student_t(z, degrees + k))
        rows = [
            [operand(scale, entries, [*batch, i, j]) for j in range(i + 1)] for i in range(last + 1)
        ]
        terms = (x * y for x, y in zip(cholesky(rows)[last], standardised, strict=True))
        return apply("add", operand(mean, entries, [*batch, last]), *terms)

    def _at_least_one(self, degrees: Expression) -> Expression:
        if degrees.op == "number" and degrees.value < 1:
            raise self.read.refuse("a Student t effect needs at least 1 degree of freedom.")
        if (
            own := self.numbers.get(degrees.value) if degrees.op == "name" else None
        ) and own.lower < 1:
            self.numbers[degrees.value] = own._replace(
                lower=1.0, start=max(own.start, min(2, (1 + own.upper) / 2))
            )
        return degrees

    def _quantile(self, family: Family, z: Expression, entries: Entries) -> Expression:
        inputs = {pt.dscalar(): leaf for leaf in family.leaves}
        stand_ins, share = iter(inputs), pt.dscalar()
        try:
            quantile = unchecked(pm.icdf(family.mapped(lambda _: next(stand_ins)).built(), share))
            moving = [share, *(k for k, leaf in inputs.items() if leaf.op != "number")]
            pytensor.grad(quantile, moving, disconnected_inputs="ignore")
        except (NotImplementedError, TypeError) as error:
            raise self.read.refuse(
                f"PyMC has no differentiable quantile for a {family.name}. Use a normal, log-normal "
                "or Student t effect."
            ) from error
        inputs[share] = apply("erfc", z * -math.sqrt(0.5)) * 0.5
        self.read.bind(inputs)
        return self.read(quantile, entries.moved([], ()))
