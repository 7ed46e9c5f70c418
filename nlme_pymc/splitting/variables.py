"""What a user's free variables are: numbers of the population, or each subject's random effects."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.transforms import IntervalTransform, LogOddsTransform, LogTransform

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.data.records import Data
from nlme_pymc.model.expressions import ONE, ZERO, Expression, apply, cholesky, name
from nlme_pymc.model.families import Family
from nlme_pymc.model.graph_values import Unsplittable
from nlme_pymc.model.lowering import evaluate
from nlme_pymc.model.priors import middle_of, support_of, unchecked
from nlme_pymc.model.unrolling import Entries
from nlme_pymc.splitting.algebra import student_t
from nlme_pymc.splitting.reading import Reader

_THROUGH_NORMAL = {"Normal": "identity", "LogNormal": "exp", "LogitNormal": "sigmoid"}
_CORRELATIONS = ("_LKJCholeskyCovRV", "LKJCorrRV")


class Number(NamedTuple):
    """``prior`` is None where the variable's is not a product over its entries."""

    variable: str
    start: float
    lower: float = -math.inf
    upper: float = math.inf
    prior: Family | None = None


@dataclass
class Normals:
    """The normal effects behind one variable, by name: their means, and their covariances."""

    means: dict[str, Expression] = field(default_factory=dict)
    covariances: dict[tuple[str, str], Expression] = field(default_factory=dict)

    def covariance(self, first: str, second: str) -> Expression:
        return self.covariances.get((first, second)) or self.covariances.get((second, first), ZERO)


class Variables:
    """``read`` reads the graph. It leaves the ``numbers`` and the ``effects`` that it meets here."""

    def __init__(self, model: pm.Model, data: Data) -> None:
        self.read, self._model, self._data = Reader(model, data, self._leaf), model, data
        self.numbers: dict[str, Number] = {}
        self.effects: dict[Tensor, Normals] = {}
        self.by_group: dict[Expression, str] = {}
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
                return self._number(variable, place)
            found = self._effect(variable, place, own._replace(steady=True))
            self.read.titles.setdefault(found, self.read.entry_name(variable, place))
            return found

        if axis is None and np.ptp(keys):
            self._refuse_other_levels(variable)
        found = self.read.choice(keys, entries, entry)
        if axis is None and np.ptp(keys):
            self.by_group[found] = variable.name
        return found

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

    def _refuse_other_levels(self, variable: Tensor) -> None:
        if (
            any(map(self.read.values.is_random, variable.owner.inputs))
            or variable.owner.op.ndim_supp
        ):
            raise self.read.refuse(
                "it is a random effect of groups other than subjects, such as studies or rows. Give "
                "each group a number of its own, with a prior that is not estimated."
            )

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
        title = self.read.entry_name(variable, place)
        if family.name == "MvNormal":
            return self._multivariate(variable, family, place, entries)
        if variable.owner.op.ndim_supp:
            raise self.read.refuse(f"a {family.name} is no distribution for a random effect here.")
        family = family.mapped(lambda parameter: self.read.operand(parameter, entries, index))
        if link := _THROUGH_NORMAL.get(family.name):
            title = title if link == "identity" else f"normal_{title}"
            mean, spread = family.parameters
            normals.means[title], normals.covariances[title, title] = mean, apply("sqr", spread)
            return apply(link, name(title))
        z = name(title := f"z_{title}")
        normals.means[title], normals.covariances[title, title] = ZERO, ONE
        if family.name == "StudentT":
            degrees, mean, spread = family.parameters
            return mean + spread * student_t(z, self._at_least_one(degrees))
        return self._quantile(family, z, entries)

    def _multivariate(
        self, variable: Tensor, family: Family, place: dict[int, int], entries: Entries
    ) -> Expression:
        if variable.ndim - 1 not in place:
            raise self.read.refuse(
                "it correlates subjects with each other, as a Gaussian process does."
            )
        sizes, normals = self.read.values.shape(variable), self.effects[variable]
        (mean, covariance), (*batch, last) = family.parameters, entries.position(sizes)
        titles = [
            self.read.entry_name(variable, place | {variable.ndim - 1: k}) for k in range(sizes[-1])
        ]
        normals.means[title := titles[last[0]]] = self.read.operand(mean, entries, [*batch, last])
        for k, other in enumerate(titles):
            if other in normals.means:
                normals.covariances[title, other] = self.read.operand(
                    covariance, entries, [*batch, last, k]
                )
        return name(title)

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

    def _number(self, variable: Tensor, place: dict[int, int]) -> Expression:
        kind, index = type(variable.owner.op).__name__, tuple(place.values())
        if kind in _CORRELATIONS:
            return self._factor_entry(variable, index)
        if kind == "DirichletRV":
            return self._share(variable, place)
        title = self.read.entry_name(variable, place)
        if title not in self.numbers:
            self.numbers[title] = self._described(variable, variable, index)
        return name(title)

    def _described(self, variable: Tensor, prior: Tensor, index: tuple[int, ...]) -> Number:
        """An entry of ``variable``, whose start and range follow from ``prior``."""
        family, sizes = Family.of(prior), self.read.values.shape(prior)
        if any(map(self.read.values.is_random, family.leaves if family else prior.owner.inputs)):
            raise self.read.refuse(
                "its prior has estimated parameters, so it is a random effect, but not of the "
                "subjects. Give that prior numbers."
            )
        if "ZeroSum" in type(prior.owner.op).__name__:
            raise self.read.refuse(
                "its entries are tied to each other. Use contrasts with a first level."
            )

        def entry(values: Any) -> float:
            return float(np.broadcast_to(values, sizes)[index[len(index) - len(sizes) :]])

        transform, given = (
            own.get(prior)
            for own in (self._model.rvs_to_transforms, self._model.rvs_to_initial_values)
        )
        is_bound = isinstance(transform, IntervalTransform | LogTransform | LogOddsTransform)
        ends = (
            () if prior.owner.op.ndim_supp else support_of(prior, transform if is_bound else None)
        )
        start = middle_of(prior) if isinstance(given, str | None) else evaluate(pt.as_tensor(given))
        is_product = family and not prior.owner.op.ndim_supp and not any(family.ranks)
        own = (
            family.mapped(lambda x: pt.as_tensor(np.float64(entry(evaluate(x)))))
            if family and is_product
            else None
        )
        lower, upper = map(entry, ends or (-math.inf, math.inf))
        return Number(variable.name, entry(start), lower, upper, own)

    def _factor_entry(self, variable: Tensor, index: tuple[int, ...]) -> Expression:
        """An LKJ variable's numbers are its correlations and standard deviations, under PyMC's names."""
        is_packed = variable.ndim == 1
        size = self.read.values.shape(variable)[-1]
        row, column = np.transpose(np.tril_indices(size))[index[0]] if is_packed else index
        if column > row:
            return ZERO
        pairs = [[f"{variable.name}_corr[{j}, {i}]" for j in range(i)] for i in range(row + 1)]
        self.numbers |= {
            title: Number(variable.name, 0.0, -1.0, 1.0) for own in pairs for title in own
        }
        entry = cholesky([[*map(name, own), ONE] for own in pairs])[row][column]
        if is_packed:
            title = f"{variable.name}_stds[{row}]"
            self.numbers[title] = self._described(variable, variable.owner.inputs[-1], (row,))
            entry = name(title) * entry
        return entry

    def _share(self, variable: Tensor, place: dict[int, int]) -> Expression:
        """Of two shares, the second is the number. Of more, each has its odds against the first."""
        middle, last = middle_of(variable)[(*place.values(),)[:-1]], variable.ndim - 1
        titles = [self.read.entry_name(variable, place | {last: k}) for k in range(1, len(middle))]
        if len(titles) == 1:
            self.numbers[titles[0]] = Number(variable.name, float(middle[1]), 0.0, 1.0)
            return name(titles[0]) if place[last] else ONE - name(titles[0])
        odds = [ONE, *(name(f"{title}_odds") for title in titles)]
        for own, start in zip(odds[1:], middle[1:] / middle[0], strict=True):
            self.numbers[own.value] = Number(variable.name, float(start), 0.0)
        return odds[place[last]] / apply("add", *odds)

    def refuse_scaled_groups(self, parts: list[Expression]) -> None:
        """A spread times a standard normal for each group is a random effect of those groups."""
        for part in parts:
            groups = [self.by_group[x] for x in part.operands if x in self.by_group]
            scales = [self.numbers.get(x.value) for x in part.operands if x.op == "name"]
            if part.op == "mul" and groups and any(scale and scale.lower >= 0 for scale in scales):
                own = [number for number in self.numbers.values() if number.variable == groups[0]]
                if all(number.start == 0 and number.lower < 0 for number in own):
                    raise Unsplittable(
                        f"{groups[0]!r} cannot be split by subject: it is a random effect of other "
                        "groups, such as studies. Give each group a number of its own, with no scale."
                    )
