"""Find a model's individual parameters: the values that are normal, on some scale, around a centre.

However a random effect is written, centred or not, the estimator is quickest if the subject's whole
value is what it samples, and Omega is its own. Failing that, the effects are standard normals, and the
user's numbers act on them in formulas.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from nlme_pymc.model.expressions import (
    ONE,
    ZERO,
    Expression,
    apply,
    cholesky,
    compute,
    name,
    names_in,
    substitute,
    walk,
)
from nlme_pymc.splitting.algebra import Expander, is_smooth, total
from nlme_pymc.splitting.variables import Normals, Variables

type Spread = str | float


class Individual(NamedTuple):
    """``link(value) = centre + loadings @ effects``, where the effects are those behind it."""

    value: Expression
    link: str
    centre: Expression
    loadings: dict[str, Expression]


class Found(NamedTuple):
    """Individual parameters, with their omegas and correlations: each a number's name, or a constant.
    ``standard`` are the standard normal effects that their centres read, if they have no omegas."""

    individuals: Sequence[Individual]
    omegas: Sequence[Spread]
    correlations: dict[tuple[int, int], Spread]
    standard: Sequence[str] = ()


def _within(lower: float, upper: float, rng: np.random.Generator) -> np.ndarray:
    """Three values in a range, of both signs if it has both. As correlations they are all small."""
    steps = rng.uniform(0.05, 0.25, 3)
    if lower < 0 < upper:
        return np.asarray(steps * [min(upper, 1), max(lower, -1), min(upper, 1)])
    return np.asarray(
        (lower if lower >= 0 else upper) + np.sign(lower + upper) * steps * min(upper - lower, 1)
    )


class Finder:
    """``roots`` are all that the likelihood reads."""

    def __init__(self, variables: Variables, roots: list[Expression]) -> None:
        self._numbers, self._read, self._roots = variables.numbers, variables.read, roots
        self._groups = list(variables.effects.values())
        self._effects = {effect for group in self._groups for effect in group.means}
        self.expander = Expander({*self._numbers, *self._effects}, self._is_positive)
        rng = np.random.default_rng(0)
        # Identities between smooth expressions are tested at these points.
        self._points = {key: _within(*own.range, rng) for key, own in self._numbers.items()}

    def _is_positive(self, value: Expression) -> bool:
        if (
            value.op == "name"
            and value.value not in self._read.columns.values.keys() - self._numbers
        ):
            return value.value in self._numbers and self._numbers[value.value].lower >= 0
        is_data = all(part.op != "call" for part in walk([value]))
        return is_data and bool(np.all(compute(value, self._read.columns.values) > 0))

    def found(self) -> list[Found]:
        """All effects are tried together, since users also correlate them by hand."""
        whole = Normals(
            {k: v for group in self._groups for k, v in group.means.items()},
            {k: v for group in self._groups for k, v in group.covariances.items()},
        )
        if len(self._groups) > 1 and (together := self._with_omegas(whole, [])):
            return [together]
        return [
            self._with_omegas(group, others) or self._standardised(group, others)
            for group in self._groups
            for others in [[other for other in self._groups if other is not group]]
        ]

    def followers(self, found: list[Found]) -> list[Expression]:
        """The user's values for each subject that follow from effects with no spread of their own, as a
        Student t does. They take covariates in those effects' place."""
        own = {individual.value for each in found for individual in each.individuals}
        pairs = (pair for each in found for pair in zip(each.individuals, each.omegas))
        bare = {one.value.value for one, omega in pairs if one.value.op == "name" and omega == 1.0}
        named = [*self._read.titles, *self._read.arguments]
        return [
            value
            for value in walk(self._roots)
            if value in named
            and value not in own
            and self._is_steady(value)
            and bare & {*names_in(value)}
        ]

    def _is_steady(self, value: Expression) -> bool:
        columns = set(names_in(value)) - self._effects - self._numbers.keys()
        return "t" not in columns and all(map(self._read.columns.is_steady, columns))

    def _individual(self, value: Expression, group: Normals) -> Individual | None:
        """``value``, if it or its logarithm or logit is linear in the group's effects alone."""
        expander, names = self.expander, set(names_in(value))
        if not self._is_steady(value) or not set() < names & self._effects <= group.means.keys():
            return None
        forms = [("identity", expander.terms(value))]
        forms += [("exp", expander.log_terms(value))] if expander.is_positive(value) else []
        forms += [("sigmoid", expander.terms(value.operands[0]))] if value.op == "sigmoid" else []
        for link, terms in forms:
            loadings, rest = dict.fromkeys(group.means, ZERO), []
            for term in terms:
                effect = next(
                    (x for x in term.factors if x.op == "name" and x.value in loadings), None
                )
                if effect is None:
                    rest.append(term)
                else:
                    loadings[effect.value] += term.without(effect).expression
            if self._effects.isdisjoint(names_in(total(rest))) and self._is_of_numbers(
                *loadings.values()
            ):
                centre = apply(
                    "add", total(rest), *(x * group.means[k] for k, x in loadings.items())
                )
                return Individual(value, link, centre, loadings)
        return None

    def _is_of_numbers(self, *values: Expression) -> bool:
        return self._numbers.keys() >= set(names_in(*values))

    def _choices(
        self, group: Normals, others: list[Normals]
    ) -> Iterator[tuple[list[Individual], list[Expression]]]:
        """Sets of values through which alone the effects act, the best first; and for each, all else
        that the likelihood then reads."""
        roots = [
            *self._roots,
            *(x for o in others for x in (*o.means.values(), *o.covariances.values())),
        ]
        parts = list(walk([*roots, *group.means.values()]))
        candidates = [own for part in parts if (own := self._individual(part, group))]
        titles, arguments = self._read.titles, self._read.arguments

        def size(own: Individual) -> int:
            return len(names_in(own.centre, *own.loadings.values()))

        def rank(own: Individual) -> tuple[Any, ...]:
            has_spread = bool(names_in(*own.loadings.values(), *group.covariances.values()))
            is_named = own.value in titles.keys() | arguments
            return has_spread, is_named, size(own), own.value in titles, own.value.op == "name"

        # Of equals the outermost is best, and that comes last.
        best = sorted(candidates, key=rank)[::-1]
        plain = [
            own
            for own in best
            if own.value in titles
            and size(own)
            == len(names_in(*(group.means[k] for k, x in own.loadings.items() if x is not ZERO)))
            and {*own.loadings.values()} <= {ZERO, ONE}
        ]
        bare = [own for effect in group.means if (own := self._individual(name(effect), group))]
        for ordered in (best, plain + bare, bare):
            chosen = sorted(self._independent(ordered), key=lambda own: self._order(own))
            hidden = {own.value: ZERO for own in chosen}
            rest = [substitute(root, hidden) for root in (*roots, *(own.centre for own in chosen))]
            if len(chosen) == len(group.means) and group.means.keys().isdisjoint(names_in(*rest)):
                yield chosen, rest

    @staticmethod
    def _order(own: Individual) -> int:
        return max(k for k, loading in enumerate(own.loadings.values()) if loading is not ZERO)

    def _independent(self, candidates: list[Individual]) -> list[Individual]:
        chosen, rows = [], list[list[float]]()
        for own in candidates:
            row = [self._at_points(loading)[0] for loading in own.loadings.values()]
            if np.isfinite(row).all() and np.linalg.matrix_rank([*rows, row]) > len(rows):
                chosen.append(own)
                rows.append(row)
        return chosen

    def _at_points(self, value: Expression) -> np.ndarray:
        return np.broadcast_to(compute(value, self._points), 3)

    def _with_omegas(self, group: Normals, others: list[Normals]) -> Found | None:
        """If each omega and correlation is a constant, or a number of the user's with no other use."""
        if not self._is_of_numbers(*group.covariances.values()):
            return None
        inner = np.array(
            [[self._at_points(group.covariance(a, b)) for b in group.means] for a in group.means]
        )
        for chosen, rest in self._choices(group, others):
            loadings = np.array([[*map(self._at_points, own.loadings.values())] for own in chosen])
            covariance = np.einsum("iap,abp,jbp->ijp", loadings, inner, loadings)
            read = [x for own in chosen for x in own.loadings.values()]
            numbers = set(names_in(*read, *group.covariances.values()))
            found = is_smooth(*read, *group.covariances.values()) and self._named_spreads(
                covariance, numbers
            )
            if found and numbers.isdisjoint(names_in(*rest)):
                return Found(chosen, *found)
        return None

    def _named_spreads(
        self, covariance: np.ndarray, numbers: set[str]
    ) -> tuple[list[Spread], dict[tuple[int, int], Spread]] | None:
        spreads, left = np.sqrt(np.diagonal(covariance).T), set(numbers)
        blocks = connected_components(abs(covariance).max(axis=2) > 1e-12)[1]
        found: dict[tuple[int, int], Spread] = {}
        for i, j in combinations_with_replacement(range(len(spreads)), 2):
            if blocks[i] != blocks[j]:
                continue
            values = spreads[i] if i == j else covariance[i, j] / spreads[i] / spreads[j]
            ends = (0, np.inf) if i == j else (-1, 1)
            fitting = (k for k in left if self._numbers[k].range == ends)
            if same := next((k for k in fitting if np.allclose(self._points[k], values)), None):
                found[i, j] = same
                left.remove(same)
            elif np.allclose(values, values[0]):
                found[i, j] = float(values[0])
            else:
                return None
        omegas = [found.pop((k, k)) for k in range(len(spreads))]
        return None if left else (omegas, found)

    def _standardised(self, group: Normals, others: list[Normals]) -> Found:
        chosen, effects = next(self._choices(group, others))[0], list(group.means)
        root = cholesky(
            [[group.covariance(a, b) for b in effects[: k + 1]] for k, a in enumerate(effects)]
        )
        standard = [f"z_{effect}" for effect in effects]
        deviations = [apply("add", *(x * name(z) for x, z in zip(row, standard))) for row in root]
        individuals = [
            own._replace(
                centre=apply(
                    "add", own.centre, *map(Expression.__mul__, own.loadings.values(), deviations)
                )
            )
            for own in chosen
        ]
        return Found(individuals, [0.0] * len(chosen), {}, standard)
