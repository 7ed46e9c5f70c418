"""The numbers of the population in a user's model, with their starts, ranges and priors."""

import math
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.distributions import transforms

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.model.expressions import ONE, ZERO, Expression, apply, cholesky, name, names_in, walk
from nlme_pymc.model.families import Family
from nlme_pymc.model.graph_values import Unsplittable
from nlme_pymc.model.lowering import evaluate
from nlme_pymc.model.priors import middle_of, support_of
from nlme_pymc.splitting.reading import Reader

_BOUNDS = (transforms.IntervalTransform, transforms.LogTransform, transforms.LogOddsTransform)
# These have no likelihood for entries out of order, or the same as in order.
_ORDERING = ("CategoricalRV", "MixtureRV")
OTHER_GROUPS = (
    "it is a random effect of groups other than subjects, such as studies or rows. Give each group a "
    "number of its own, with no estimated spread. For occasions, give it the shape (subject, occasion)."
)


class Number(NamedTuple):
    """``title`` is the user's name for it. ``prior`` is None unless it has one of its own."""

    variable: str
    title: str
    start: float
    lower: float = -math.inf
    upper: float = math.inf
    prior: Family | None = None

    @property
    def range(self) -> tuple[float, float]:
        return self.lower, self.upper


class Numbers(dict[str, Number]):
    """By their names in expressions, which differ from the user's where a column has that."""

    def __init__(self, read: Reader) -> None:
        self._read, self._model = read, read.model

    def entry(self, variable: Tensor, place: dict[int, int]) -> Expression:
        kind, index = type(variable.owner.op).__name__, tuple(place.values())
        if kind in ("_LKJCholeskyCovRV", "LKJCorrRV"):
            return self._factor_entry(variable, index)
        if kind == "DirichletRV":
            return self._share(variable, place)
        title = self._read.entry_name(variable, place)
        if index and index[-1] and self._needs_order(variable):
            return self._stepped(variable, place)
        known = self.get(self._read.own_name(title))
        return self._add(known or self._described(variable, title, variable, index))

    def _add(self, number: Number) -> Expression:
        self[key := self._read.own_name(number.title)] = number
        return name(key)

    def _transforms(self, variable: Tensor) -> list[Any]:
        transform = self._model.rvs_to_transforms.get(variable)
        return list(getattr(transform, "transform_list", [transform] * bool(transform)))

    def _needs_order(self, variable: Tensor) -> bool:
        is_kept = all(type(x.owner.op).__name__ in _ORDERING for x in self._model.observed_RVs)
        return not is_kept and any(
            isinstance(x, transforms.Ordered) for x in self._transforms(variable)
        )

    def _stepped(self, variable: Tensor, place: dict[int, int]) -> Expression:
        """An ordered entry is the one before it and a positive step."""
        before = place | {variable.ndim - 1: place[variable.ndim - 1] - 1}
        title = f"{self._read.entry_name(variable, place)}_step"
        earlier, own = (
            self._described(variable, title, variable, (*p.values(),)) for p in (before, place)
        )
        if own.upper < math.inf or own.start <= earlier.start:
            raise self._read.refuse(
                "ordered entries need rising values to start from, and no upper bound."
            )
        step = self._add(Number(variable.name, title, own.start - earlier.start, 0.0))
        return self.entry(variable, before) + step

    def _described(
        self, variable: Tensor, title: str, prior: Tensor, index: tuple[int, ...]
    ) -> Number:
        """An entry of ``variable``, whose start and range follow from ``prior``."""
        family, sizes = Family.of(prior), self._read.values.shape(prior)
        if any(map(self._read.values.is_random, family.leaves if family else prior.owner.inputs)):
            raise self._read.refuse(
                "its prior has estimated parameters, so it is a random effect, but not of the "
                "subjects. Give that prior numbers."
            )
        own = self._transforms(prior)
        if not all(isinstance(each, (*_BOUNDS, transforms.Ordered)) for each in own):
            raise self._read.refuse(
                "its entries are tied to each other. Use contrasts with a first level."
            )

        def entry(values: Any) -> float:
            return float(np.broadcast_to(values, sizes)[index[len(index) - len(sizes) :]])

        given, is_joint = self._model.rvs_to_initial_values.get(prior), prior.owner.op.ndim_supp
        start = middle_of(prior) if isinstance(given, str | None) else evaluate(pt.as_tensor(given))
        number = Number(variable.name, title, entry(start))
        if is_joint:
            return number
        lower, upper = support_of(
            prior, next((each for each in own if isinstance(each, _BOUNDS)), None)
        )
        if family and not any(family.ranks):
            number = number._replace(
                prior=family.mapped(lambda x: pt.as_tensor(np.float64(entry(evaluate(x)))))
            )
        return number._replace(lower=entry(lower), upper=entry(upper))

    def _factor_entry(self, variable: Tensor, index: tuple[int, ...]) -> Expression:
        """An LKJ variable's numbers are its correlations and standard deviations, under PyMC's names."""
        is_packed, size = variable.ndim == 1, self._read.values.shape(variable)[-1]
        row, column = np.transpose(np.tril_indices(size))[index[0]] if is_packed else index
        if column > row:
            return ZERO

        def correlation(i: int, j: int) -> Expression:
            return self._add(
                Number(variable.name, f"{variable.name}_corr[{j}, {i}]", 0.0, -1.0, 1.0)
            )

        entry = cholesky([[*(correlation(i, j) for j in range(i)), ONE] for i in range(row + 1)])[
            row
        ][column]
        if not is_packed:
            return entry
        title, spreads = f"{variable.name}_stds[{row}]", variable.owner.inputs[-1]
        return self._add(self._described(variable, title, spreads, (row,))) * entry

    def _share(self, variable: Tensor, place: dict[int, int]) -> Expression:
        """Of two shares, the second is the number. Of more, each has its odds against the first."""
        middle, last = middle_of(variable)[(*place.values(),)[:-1]], variable.ndim - 1
        titles = [self._read.entry_name(variable, place | {last: k}) for k in range(1, len(middle))]
        if len(titles) == 1:
            second = self._add(Number(variable.name, titles[0], float(middle[1]), 0.0, 1.0))
            return second if place[last] else ONE - second
        starts = zip(titles, (middle[1:] / middle[0]).tolist(), strict=True)
        odds = [
            ONE,
            *(self._add(Number(variable.name, f"{k}_odds", start, 0.0)) for k, start in starts),
        ]
        return odds[place[last]] / apply("add", *odds)

    def refuse_scaled_groups(self, parts: list[Expression], effects: set[str]) -> None:
        """An array of numbers around 0, all times an estimated spread, is a random effect of something
        other than subjects. As numbers, the two could not be told apart."""
        scaled: dict[tuple[str, frozenset[str]], set[str]] = {}
        for part in (part for part in parts if part.op == "mul"):
            for entries, spread in permutations(part.operands, 2):
                own = {key for key in names_in(entries) if key in self}
                variables = {self[key].variable for key in own}
                others = frozenset(
                    self[key].variable if key in self else "" for key in names_in(spread)
                )
                is_centred = all(self[key].start == 0 and self[key].lower < 0 for key in own)
                is_plain = all(
                    x.op in ("name", "add", "mul") for x in walk([entries]) if own & {*names_in(x)}
                )
                is_plain &= not any(key in effects for key in names_in(entries))
                if (
                    len(variables) == 1
                    and is_centred
                    and is_plain
                    and others
                    and others.isdisjoint({"", *variables})
                ):
                    scaled.setdefault((variables.pop(), others), set()).update(own)
        for (variable, _), own in scaled.items():
            if len(own) > 1 and len(own) == sum(
                number.variable == variable for number in self.values()
            ):
                raise Unsplittable(f"{variable!r} cannot be split by subject: {OTHER_GROUPS}")
