"""The models that a search may visit. Each is a set of indices into the candidate relations."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.traversal import explicit_graph_inputs

from nlme_pymc.data.records import Data
from nlme_pymc.model.latent import Latent
from nlme_pymc.model.mixture import for_estimation
from nlme_pymc.model.model import Model
from nlme_pymc.model.parameters import Fixed
from nlme_pymc.model.population import Population
from nlme_pymc.model.terms import Term, listed
from nlme_pymc.results.fit import Fit

_CACHED_RECORDS = 5_000_000
_COLLAPSED = 0.9

type Key = frozenset[int]
type Candidates = Term | Iterable[Term] | Mapping[str, Term | Iterable[Term]]
type Pairs = Iterable[tuple[str, str]]


@dataclass(frozen=True, eq=False)
class Relation:
    """``basis`` has a row for each subject. A relation is ``individual`` if it changes only the
    distribution of a random effect: conditional draws can then test it, and weights can score it."""

    parameter: str
    term: Term
    basis: np.ndarray
    individual: bool

    @property
    def pair(self) -> tuple[str, str]:
        return self.parameter, self.term.column


class Move(NamedTuple):
    """A step from one model to another. One that changes a term's form both adds and removes."""

    source: Key
    key: Key

    @property
    def added(self) -> list[int]:
        return sorted(self.key - self.source)

    @property
    def removed(self) -> list[int]:
        return sorted(self.source - self.key)


class Space:
    """The base model's own effects are kept, except that a candidate among them can be removed."""

    def __init__(self, fit: Fit, candidates: Candidates, include: Pairs, exclude: Pairs) -> None:
        self.data = fit.data
        self.relations: list[Relation] = []
        self.skipped: dict[tuple[str, str], str] = {}
        wanted = list(dict.fromkeys(_spread(fit.model, candidates, fit.data)))
        known = {(parameter, term.column) for parameter, term in wanted} | fit.model.relations
        locked, barred = _pairs(include, known, "include"), _pairs(exclude, known, "exclude")
        if both := locked & barred:
            raise ValueError(f"{min(both)} is in both include= and exclude=. Choose one.")
        present = {(p, t.column): t for p, terms in fit.model.effects.items() for t in terms}
        self.root, start = fit.start, set()
        for parameter, column in barred & set(present):
            self.root = self.root.without_effects(**{parameter: column})
        for parameter, term in wanted:
            pair, own = (parameter, term.column), present.get((parameter, term.column))
            if pair in barred:
                continue
            if pair in locked:
                self._lock(parameter, term)
            elif own is None:
                self._admit(parameter, term)
            elif why := _held(fit.model, parameter, own):
                self.skipped[pair] = why
            else:
                if pair in self.root.relations:
                    self.root = self.root.without_effects(**{parameter: own.column})
                    self._admit(parameter, own)
                    start |= {k for k, r in enumerate(self.relations) if r.pair == pair}
                self._admit_rival(parameter, term, own)
        self.start: Key = frozenset(start)

    @classmethod
    def assembled(
        cls,
        *,
        data: Data,
        root: Model,
        relations: Iterable[tuple[str, Term]],
        start: Key,
        skipped: dict[tuple[str, str], str],
    ) -> "Space":
        """The space of an earlier search, from the relations that it admitted."""
        space = object.__new__(cls)
        space.data, space.root, space.start = data, root, start
        space.relations, space.skipped = [], skipped
        for parameter, term in relations:
            space._admit(parameter, term)
        return space

    @cached_property
    def _populations(self) -> dict[Key, Population]:
        return {}

    def _lock(self, parameter: str, term: Term) -> None:
        held = [t for t in self.root.effects.get(parameter, ()) if t.column == term.column]
        if not held:
            self.root = self.root.with_effects(**{parameter: term})
        elif not any(_same(term, other, self.data) for other in held):
            self.skipped[parameter, term.column] = "include= holds it in another form"

    def _admit_rival(self, parameter: str, term: Term, own: Term) -> None:
        if _same(term, own, self.data):
            return
        if (
            _has_free_intercept(self.root, parameter)
            and term.shared == own.shared
            and term.spans(own, self.data)
        ):
            # Monte Carlo error alone would choose between the two.
            why = "the base model's term is the same model, and stands in for the candidate"
            self.skipped[parameter, term.column] = why
        else:
            self._admit(parameter, term)

    def _admit(self, parameter: str, term: Term) -> None:
        varies = term.varies(self.data)
        basis = term.complete_basis(self.data)
        if not basis.size or (basis == basis[:1]).all(axis=0).any():
            self.skipped[parameter, term.column] = f"{term.column} does not vary"
            return
        individual = not varies and self.root.parameters[parameter].omega > 0
        self.relations.append(Relation(parameter, term, basis[self.data.first_records], individual))

    def collapsed(
        self,
        population: Population,
        theta: np.ndarray,
        conditional: np.ndarray,
    ) -> set[int]:
        """The relations on parameters whose ``conditional`` variance is nearly their whole variance.
        Weights can move a mean by only a few omegas, so they would miss a large effect there.
        """
        whole = population.covariance.matrix(theta).diagonal()
        remaining = conditional.mean(axis=0).diagonal() / whole
        names = {population.labels[k] for k in population.random[remaining > _COLLAPSED]}
        return {k for k, relation in enumerate(self.relations) if relation.parameter in names}

    def model(self, key: Key) -> Model:
        """The base model as it was declared, with the relations of ``key``."""
        effects: dict[str, list[Term]] = {}
        for k in sorted(key):
            effects.setdefault(self.relations[k].parameter, []).append(self.relations[k].term)
        return self.root.with_effects(**effects)

    def population(self, key: Key) -> Population:
        if key not in self._populations:
            if len(self._populations) * len(self.data.records) > _CACHED_RECORDS:
                self._populations.clear()
            self._populations[key] = for_estimation(self.model(key), self.data)
        return self._populations[key]

    def over(self, data: Data, subjects: np.ndarray) -> "Space":
        """The same models, over a resample of the subjects."""
        space = copy.copy(self)
        space.data, space._populations = data, {}
        space.relations = [replace(r, basis=r.basis[subjects]) for r in self.relations]
        return space

    def additions(self, key: Key) -> list[Move]:
        """Each absent relation, in place of its rival form if that is present."""
        present = {self.relations[k].pair: k for k in key}
        rivals = {k: present.get(r.pair) for k, r in enumerate(self.relations) if k not in key}
        return [Move(key, frozenset(j for j in {*key, k} if j != r)) for k, r in rivals.items()]

    def removals(self, key: Key) -> list[Move]:
        return [Move(key, key - {k}) for k in sorted(key)]

    def label(self, index: int) -> str:
        relation = self.relations[index]
        rivals = [k for k, other in enumerate(self.relations) if other.pair == relation.pair]
        alike = [k for k in rivals if self.relations[k].term.form == relation.term.form]
        number = f" {alike.index(index) + 1}" * (len(alike) > 1)
        form = f" ({relation.term.form}{number})" * (len(rivals) > 1)
        return f"{relation.term.column} on {relation.parameter}{form}"

    def describe(self, key: Key) -> str:
        return "; ".join(map(self.label, sorted(key))) or "none"


def _held(model: Model, parameter: str, term: Term) -> str:
    """Why a search must leave the model's own ``term`` as it is; empty if it need not."""
    names = {*term.coefficient_names(parameter)}
    if term.shared or model.fixed & names:
        return "the base model fixes or shares its coefficient"
    if names & model.priors.keys():
        return "its coefficient has a prior"
    if sum(other.column == term.column for other in model.effects[parameter]) > 1:
        return f"the base model has several terms in {term.column} there"
    return ""


def _has_free_intercept(model: Model, parameter: str) -> bool:
    name = model.flat_name(parameter)
    return name in model.values and name not in {*model.fixed, *model.priors}


def _usual_parameters(model: Model) -> list[str]:
    """Those that take candidates by default: not constants, nor the numbers inside a formula, whose
    own parameter stands for them, nor those of a user's PyMC model."""
    inner = {v.name for v in explicit_graph_inputs(model.trace.formulas.values())}
    return [
        name
        for name, parameter in model.parameters.items()
        if (parameter.omega > 0 and not (name in inner and isinstance(parameter.omega, Fixed)))
        or not (name in inner or model.flat_name(name) in model.fixed or model.is_number(name))
    ]


def _same(first: Term, second: Term, data: Data) -> bool:
    """Terms are told apart by what they make of the data, which covers every option."""
    alike = (first.form, first.shared) == (second.form, second.shared)
    return alike and np.array_equal(first.basis(data), second.basis(data), equal_nan=True)


def _spread(model: Model, candidates: Any, data: Data) -> Iterator[tuple[str, Term]]:
    if not isinstance(candidates, Mapping):
        candidates = dict.fromkeys(_usual_parameters(model), listed(candidates))
    resolved: dict[Term, Term] = {}
    for parameter, given in candidates.items():
        for term in listed(given):
            model.without_effects().with_effects(**{parameter: term})
            if isinstance(term, Latent):
                raise ValueError(
                    "A search cannot try a latent class, for which its tests do not hold. Fit the "
                    "model with and without it, and compare their BICc."
                )
            if term not in resolved:
                resolved[term] = term.resolve(data)
            yield parameter, resolved[term]


def _pairs(given: Pairs, known: set[tuple[str, str]], option: str) -> set[tuple[str, str]]:
    pairs = set()
    for pair in given:
        if isinstance(pair, str) or tuple(pair) not in known:
            raise ValueError(
                f"{option}= lists (parameter, column) pairs among the candidates, as in "
                f"{option}=[{min(known)!r}], but {pair!r} is not one."
            )
        pairs.add((pair[0], pair[1]))
    return pairs
