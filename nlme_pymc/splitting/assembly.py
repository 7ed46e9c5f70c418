"""Put the parts of a user's PyMC model together as a `Model`."""

from collections import Counter
from dataclasses import replace
from typing import Any

import pymc as pm
from pytensor.tensor import TensorVariable

from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.data.records import Data
from nlme_pymc.model.expressions import (
    ZERO,
    Expression,
    apply,
    name,
    names_in,
    node,
    substitute,
    walk,
)
from nlme_pymc.model.graph_values import Unsplittable
from nlme_pymc.model.model import Model
from nlme_pymc.model.parameters import IDENTITY, LOG, Fixed, Parameter, Scale, scale_between
from nlme_pymc.model.priors import Prior
from nlme_pymc.model.programs import Program, Written
from nlme_pymc.splitting.algebra import Monomial, total
from nlme_pymc.splitting.effects import Finder, Found, Spread
from nlme_pymc.splitting.observations import Observed, as_observed, endpoints_of, read_distribution
from nlme_pymc.splitting.variables import Variables

_LOGARITHM = Scale("logarithm")
_SCALES = {"identity": IDENTITY, "exp": LOG, "sigmoid": scale_between(0, 1)}
_NOTES = {
    False: "From a PyMC model, whose priors gave only starting values and bounds",
    True: "From a PyMC model, whose priors were kept",
}


def _refuse_at_sight(model: pm.Model) -> None:
    if model.potentials:
        raise Unsplittable(
            f"The Potential {model.potentials[0].name!r} cannot be split by subject. Write it as an "
            "observed distribution, or as a prior."
        )
    if named := [x.name for x in model.basic_RVs if not isinstance(x, TensorVariable)]:
        raise Unsplittable(
            f"{named[0]!r} is from pymc.dims, which cannot be read. Use pm's own distributions."
        )
    if not model.observed_RVs:
        raise Unsplittable("The model observes nothing. Give it observed=data.observations.dv.")
    if tied := [x.name for x in model.free_RVs if "ZeroSum" in type(x.owner.op).__name__]:
        raise Unsplittable(
            f"The entries of {tied[0]!r} are tied together by their sum. Use pm.Normal."
        )


def _read_endpoints(model: pm.Model, data: Data, variables: Variables) -> dict[str, Observed]:
    distributions: dict[str, Any] = {}
    for variable in model.observed_RVs:
        for endpoint, entries in endpoints_of(variables.read, variable).items():
            is_nameless = len(data.endpoints) == 1 and not data.endpoints_are_named
            if (key := variable.name if is_nameless else endpoint) in distributions or (
                is_nameless and distributions
            ):
                raise Unsplittable(
                    f"{variable.name!r} observes values that another variable does too."
                )
            distributions[key] = read_distribution(variables.read, variable, entries)
    # PyMC gives missing observations a variable, on which nothing depends.
    if unused := [key for key in variables.unused if not key.endswith("_unobserved")]:
        raise Unsplittable(f"{unused[0]!r} has no effect on any observation. Remove it.")
    roots = {key: Program(own).roots for key, own in distributions.items()}
    shared = [
        x for g in variables.effects.values() for x in (*g.means.values(), *g.covariances.values())
    ]
    parts = walk([*shared, *(x for own in roots.values() for x in own)])
    effects = {effect for group in variables.effects.values() for effect in group.means}
    variables.numbers.refuse_scaled_groups([*parts], effects)
    return {
        key: as_observed(
            key,
            own,
            variables.numbers,
            shared + [x for k in roots if k != key for x in roots[k]],
            signed=bool((data.observations.dv < 0).any()),
        )
        for key, own in distributions.items()
    }


class _Assembly:
    """The attributes of the model, as they are gathered."""

    def __init__(self, variables: Variables, observed: dict[str, Observed]) -> None:
        self._variables, self._numbers, self._read = variables, variables.numbers, variables.read
        self.parameters: dict[str, Parameter] = {}
        self.effects: dict[str, list[Written]] = {}
        self.coefficients: dict[str, float] = {}
        self.correlations: dict[tuple[str, str], float] = {}
        self.aliases: dict[str, str] = {}
        outputs = {key: value for own in observed.values() for key, value in own.outputs.items()}
        sigmas = [
            own.model.form.function.result
            for own in observed.values()
            if getattr(own.model, "has_formula", False)
        ]
        self._roots = [*outputs.values(), *(x for x in sigmas if x.value not in outputs)]
        finder = Finder(variables, self._roots)
        self._expander, found = finder.expander, finder.found()
        individuals = [own for each in found for own in each.individuals]
        self._taken = {"t", "doses", *self._read.columns.values, *outputs, *self._numbers}
        self._taken |= {z for each in found for z in each.standard}
        followers = finder.followers(found)
        self._names = {own.value: name(self._title(own.value, own.centre)) for own in individuals}
        self._names |= {value: name(self._title(value, ZERO)) for value in followers}
        self._centres = {
            own.value: self._expander.terms(substitute(own.centre, self._names))
            for own in individuals
        }
        self.outputs = {key: substitute(value, self._names) for key, value in outputs.items()}
        self._roots = [substitute(root, self._names) for root in self._roots]
        formulas = {
            x: node(x.op, (substitute(each, self._names) for each in x.operands)) for x in followers
        }
        self._uses = Counter(names_in(*self._roots, *formulas.values()))
        self._uses.update(
            x for terms in self._centres.values() for term in terms for x in names_in(*term.factors)
        )
        for value, formula in formulas.items():
            scale = LOG if self._expander.is_positive(value) else IDENTITY
            self.parameters[self._names[value].value] = Parameter(
                scale, None, 0.0, 0.0, Program(formula)
            )
        for each in found:
            self._add_individuals(each)
        for endpoint, own in observed.items():
            usual = own.model.flat_names(endpoint) if own.sigmas else {}
            self.aliases |= {usual[key]: title for key, title in own.sigmas.items()}
        self._add_numbers()
        self._add_named_values()
        self.aliases = {usual: self._numbers[key].title for usual, key in self.aliases.items()}

    @property
    def _programs(self) -> list[Expression]:
        formulas = (parameter.formula for parameter in self.parameters.values())
        return [*self._roots, *(f.roots[0] for f in formulas if isinstance(f, Program))]

    @property
    def regressors(self) -> tuple[str, ...]:
        read = names_in(*self._programs, *self.outputs.values())
        return tuple(key for key in read if key not in {*self.parameters, "t"})

    def _title(self, value: Expression, centre: Expression) -> str:
        """The user's name for it, or else one after its first number or its effect."""
        given = self._read.titles.get(value) or self._read.arguments.get(value) or value.value
        effects = [key for key in names_in(value) if key not in self._numbers]
        title = (
            given
            or f"{[*(key for key in names_in(centre) if key in self._numbers), *effects][0]}_subject"
        )
        while title in self._taken:
            title += "_subject"
        self._taken.add(title)
        return title

    def _is_logarithm(self, value: Expression) -> bool:
        """Whether the equations use just its exponential."""
        users = [part for part in walk(self._programs) if value in part.operands]
        return bool(users) and value not in self._roots and all(part.op == "exp" for part in users)

    def _spread(self, usual: str, spread: Spread) -> float:
        if isinstance(spread, float):
            return Fixed(spread) if spread or usual.startswith("corr") else 0.0
        self.aliases[usual] = spread
        return self._numbers[spread].start

    def _add_individuals(self, found: Found) -> None:
        for z in found.standard:
            self.parameters[z] = Parameter(IDENTITY, None, Fixed(1.0))
        titles = [self._names[own.value].value for own in found.individuals]
        for title, own, omega in zip(titles, found.individuals, found.omegas, strict=True):
            scale = _SCALES[own.link]
            scale = _LOGARITHM if scale == IDENTITY and self._is_logarithm(name(title)) else scale
            spread = self._spread(f"omega_{title}", omega)
            if scale != IDENTITY and isinstance(omega, str):
                # A vague prior's middle would spread the subjects over many orders of magnitude.
                spread = min(spread, 1.0)
            parameter, rest = Parameter(scale, None, spread), []
            for term in self._centres[own.value]:
                if parameter.typical is None and (
                    typical := self._with_typical(title, parameter, term)
                ):
                    parameter = typical
                elif not self._add_term(title, term):
                    rest.append(term)
            formula = Program(apply(own.link, total(rest))) if rest else None
            self.parameters[title] = replace(parameter, formula=formula)
        for (i, j), value in found.correlations.items():
            self.correlations[titles[i], titles[j]] = self._spread(
                f"corr_{titles[i]}_{titles[j]}", value
            )

    def _is_own(self, value: Expression, scale: Scale) -> bool:
        """Whether it is a number that has this range, and no other use."""
        own = self._numbers.get(value.value) if value.op == "name" else None
        return (
            own is not None
            and self._uses[value.value] == 1
            and own.range == (scale.lower, scale.upper)
        )

    def _with_typical(self, title: str, parameter: Parameter, term: Monomial) -> Parameter | None:
        if term.weight != 1 or len(term.factors) != 1:
            return None
        (value,) = term.factors
        value, scale = (value.operands[0], LOG) if value.op == "log" else (value, IDENTITY)
        if not self._is_own(value, scale):
            return None
        self.aliases[f"{title}_pop"] = value.value
        is_usual = scale == parameter.scale or (scale == IDENTITY and parameter.scale.is_unbounded)
        return replace(
            parameter,
            typical=self._numbers[value.value].start,
            typical_scale=None if is_usual else scale,
        )

    def _add_term(self, title: str, term: Monomial) -> bool:
        """A coefficient times a function of one column becomes a covariate term."""
        for coefficient in (x for x in term.factors if self._is_own(x, IDENTITY)):
            basis = term.without(coefficient).expression
            match names_in(basis):
                case [column] if (
                    column in self._read.columns.values and column not in self._numbers
                ):
                    written = Written(
                        column,
                        program=Program(basis),
                        name=(number := self._numbers[coefficient.value]).title,
                    )
                    self.effects.setdefault(title, []).append(written)
                    self.coefficients[number.title] = number.start
                    return True
        return False

    def _add_numbers(self) -> None:
        """Those that the equations read themselves are parameters with no random effect."""
        read = set(names_in(*self._programs))
        for title, number in self._numbers.items():
            if title in read:
                scale = scale_between(number.lower, number.upper)
                scale = (
                    _LOGARITHM if scale == IDENTITY and self._is_logarithm(name(title)) else scale
                )
                self.parameters[title] = Parameter(scale, number.start, 0.0)
                self.aliases[f"{title}_pop"] = title

    def _add_named_values(self) -> None:
        """The user's other deterministics become outputs, for ``fit.table``."""
        known = {*self.parameters, *self.regressors, "t"}
        for value, title in self._read.titles.items():
            value = substitute(value, self._names)
            if title not in self._taken | self.outputs.keys() and known.issuperset(names_in(value)):
                self.outputs[title] = value


def _priors(variables: Variables, estimated: list[str]) -> dict[str, Prior]:
    priors = {}
    for number in variables.numbers.values():
        if number.prior is None:
            raise Unsplittable(
                f"The prior of {number.variable!r} is not one of PyMC's for single numbers, so it "
                "cannot be kept. Leave out priors=True, and give the others with model.with_priors."
            )
        if number.title in estimated:
            priors[number.title] = Prior(number.title, number.prior.built())
    return priors


@double_precision()
def from_pymc(model: pm.Model, data: Data, *, priors: bool = False) -> Model:
    """A user's own PyMC model as an ordinary one, whose numbers keep their names.

    Variables with an entry for each subject are integrated out, and the others are estimated. What
    ties subjects together, such as an effect of the study or a ``pm.Potential``, is refused.

    Parameters
    ----------
    data
        The study whose observations the model observes. Arrays in the graph are matched to its columns,
        so that other data can take its place.
    priors
        Keep the priors of the estimated variables. By default they give only starts and bounds.
    """
    if not isinstance(model, pm.Model) or not isinstance(data, Data):
        raise TypeError("Pass a pm.Model, then the nl.Data whose observations it observes.")
    _refuse_at_sight(model)
    variables = Variables(model, data)
    observed = _read_endpoints(model, data, variables)
    parts = _Assembly(variables, observed)
    used = {*parts.regressors, *(term.column for terms in parts.effects.values() for term in terms)}
    split = Model.assembled(
        structure=Program(parts.outputs, model.name or "pm.Model", _NOTES[bool(priors)]),
        parameters=parts.parameters,
        observations={endpoint: own.model for endpoint, own in observed.items()},
        regressors=parts.regressors,
        effects={title: tuple(terms) for title, terms in parts.effects.items()},
        coefficients=parts.coefficients,
        correlations=parts.correlations,
        aliases=parts.aliases,
        columns={k: own for k, own in variables.read.columns.added.items() if k in used},
    )
    return split.with_priors(**_priors(variables, list(split.values))) if priors else split


def as_model(model: Any, data: Any) -> Any:
    """A ``pm.Model`` split by subject; anything else as it is."""
    return from_pymc(model, data) if isinstance(model, pm.Model) else model
