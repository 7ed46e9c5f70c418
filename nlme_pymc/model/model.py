"""The model: an immutable value, with no data and no compiled code in it."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any, Self

from pytensor.misc.frozendict import frozendict

from nlme_pymc.data.records import Data
from nlme_pymc.dynamics.composition import name_of
from nlme_pymc.model import numbers
from nlme_pymc.model.columns import Column
from nlme_pymc.model.description import describe
from nlme_pymc.model.errors import error
from nlme_pymc.model.latent import Latent
from nlme_pymc.model.numbers import Pair
from nlme_pymc.model.observations import Observation
from nlme_pymc.model.parameters import (
    Auto,
    Fixed,
    Parameter,
    as_parameter,
    fixed,
    lognormal,
    number,
)
from nlme_pymc.model.priors import Prior
from nlme_pymc.model.terms import Term, listed
from nlme_pymc.model.tracing import Trace, require_taken, required, trace

_EDITABLE = (
    "effects", "coefficients", "correlations", "occasion_correlations", "priors", "aliases", "columns",
)  # fmt: skip


def _endpoints(observations: Any) -> Mapping[str, Any]:
    if not isinstance(observations, Mapping) or not observations:
        raise ValueError("observations= names each endpoint, as in {'cp': nl.error(prop=0.2)}.")
    return observations


class Model:
    """A nonlinear mixed-effects model. Every edit returns a new one.

    Parameters
    ----------
    structure
        A function of one subject on PyTensor scalars that returns named outputs. Its arguments
        bind by name: ``t``, ``doses``, the parameters and the regressors.
    parameters
        Each parameter's distribution and starting values, such as ``nl.lognormal(8.0)``. By
        default, each argument that the structure requires is log-normal and starts from the data.
    observations
        For each endpoint, ``nl.error(...)`` or a function that returns a PyMC distribution. The
        default is a combined error on ``cp``.
    regressors
        Columns of the data that the functions take as arguments.

    Examples
    --------
    >>> import nlme_pymc as nl
    >>> model = nl.Model(
    ...     nl.pk.iv_1cpt,
    ...     parameters={"V": nl.lognormal(1.0), "CL": nl.lognormal(0.01)},
    ...     observations={"cp": nl.error(prop=0.2)},
    ... )
    >>> list(model.with_effects(V=nl.power("WT")).values)
    ['V_pop', 'beta_V_WT', 'CL_pop', 'omega_V', 'omega_CL', 'sigma_prop_cp']
    """

    structure: Callable[..., Any]
    parameters: Mapping[str, Parameter]
    observations: Mapping[str, Observation]
    regressors: tuple[str, ...]
    effects: Mapping[str, tuple[Term, ...]]
    coefficients: Mapping[str, float]
    correlations: Mapping[Pair, float]
    occasion_correlations: Mapping[Pair, float]
    priors: Mapping[str, Prior]
    aliases: Mapping[str, str]
    columns: Mapping[str, Column]
    trace: Trace

    def __init__(
        self,
        structure: Callable[..., Any],
        parameters: Mapping[str, Any] | None = None,
        observations: Mapping[str, Any] | None = None,
        *,
        regressors: Sequence[str] = (),
    ) -> None:
        columns = (regressors,) if isinstance(regressors, str) else tuple(regressors)
        if parameters is None:
            parameters = {name: lognormal() for name in required(structure) if name not in columns}
        observations = _endpoints({"cp": error()} if observations is None else observations)
        self._build(structure, parameters, observations, columns)
        numbers.check(self)
        require_taken(columns, structure, self.trace)

    def _build(
        self,
        structure: Callable[..., Any],
        parameters: Mapping[str, Any],
        observations: Mapping[str, Any],
        regressors: tuple[str, ...],
    ) -> None:
        declared = {name: as_parameter(name, value) for name, value in parameters.items()}
        traced, observed = trace(structure, declared, regressors, observations)
        self._set(structure=structure, parameters=declared, observations=observed, trace=traced)
        self._set(regressors=regressors, **{name: {} for name in _EDITABLE})

    @classmethod
    def assembled(cls, **attributes: Any) -> Self:
        """A model from its attributes, but for the trace."""
        model, edits = object.__new__(cls), {k: attributes.pop(k, {}) for k in _EDITABLE}
        model._build(**attributes)
        return model._edited(**edits)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A model does not change. Its with_... methods return an edited one.")

    @property
    def values(self) -> dict[str, float]:
        """Every number of the model, by flat name."""
        return dict(numbers.named_values(self))

    @property
    def fixed(self) -> set[str]:
        return {name for name, value in self.values.items() if isinstance(value, Fixed)}

    @property
    def guessed(self) -> list[str]:
        """The numbers that have no starting value yet."""
        return [name for name, value in self.values.items() if isinstance(value, Auto)]

    @property
    def relations(self) -> set[tuple[str, str]]:
        """The ``(parameter, column)`` pairs that have an effect."""
        return {(name, term.column) for name, terms in self.effects.items() for term in terms}

    @property
    def blocks(self) -> list[list[str]]:
        """The groups of parameters whose random effects are correlated."""
        return numbers.blocks(self, self.correlations)

    @property
    def latent(self) -> Latent | None:
        """The class of a mixture."""
        terms = (term for own in self.effects.values() for term in own)
        return next((term for term in terms if isinstance(term, Latent)), None)

    def flat_name(self, parameter: str, field: str = "typical") -> str:
        """The name of a parameter's ``typical``, ``omega`` or ``iov``."""
        return numbers.parameter_name(self, parameter, field)

    def is_number(self, parameter: str) -> bool:
        """Whether a parameter is just one of the numbers of a user's PyMC model."""
        return self.flat_name(parameter).rstrip("_") == parameter.rstrip("_")

    def with_effects(self, **effects: Term | Iterable[Term]) -> Self:
        """Add covariate terms to parameters, as in ``with_effects(V=wt, CL=[wt, sex])``."""
        merged = dict(self.effects)
        for name, terms in effects.items():
            self._require_parameter(name)
            for term in listed(terms):
                if not isinstance(term, Term):
                    raise TypeError(f"{term!r} is not a covariate term, such as nl.power('WT').")
                if not term.is_linear and not self.parameters[name].scale.is_logarithmic:
                    raise ValueError(
                        f"A proportional term needs {name} to be log-normal. Use nl.linear."
                    )
                others = merged.get(name, ())
                merged[name] = (*others, numbers.named_apart(name, term, others).frozen())
        return self._edited(effects=merged)

    def without_effects(self, **effects: Term | str | Iterable[Term | str]) -> Self:
        """Remove terms, given as terms or as columns. With no argument, remove them all."""
        kept = dict(self.effects) if effects else {}
        for name, terms in effects.items():
            self._require_parameter(name)
            for term in listed(terms):
                column = term if isinstance(term, str) else term.column
                if (name, column) not in self.relations:
                    raise ValueError(f"{name} has no effect of {column} to remove.")
                named = [t for t in self.effects[name] if t.column == column]
                if isinstance(term, Term) and not (
                    named := [t for t in named if t.is_named_by(term)]
                ):
                    raise ValueError(
                        f"{name}'s effect of {column} is not {term}. To remove it whatever its "
                        f"form, name the column: without_effects({name}={column!r})."
                    )
                kept[name] = tuple(other for other in kept[name] if other not in named)
        return self.with_only_effects(kept)

    def with_only_effects(self, effects: Mapping[str, Iterable[Term]]) -> Self:
        """These terms in place of the model's. The coefficients that remain keep what they have."""
        edited = copy.copy(self)
        edited._set(effects={name: tuple(terms) for name, terms in effects.items()})
        remaining = {k: v for k, v in self.coefficients.items() if numbers.is_of_term(edited, k)}
        return edited._edited(coefficients=remaining)

    def with_correlation(self, *names: str, occasions: bool = False) -> Self:
        """Put these parameters' random effects in one block, with any blocks that they are in.

        With ``occasions``, it is their effects on each occasion that are correlated.
        """
        for name in names:
            self._require_parameter(name)
        if len(set(names)) < 2:
            raise ValueError("Name two or more parameters, as in with_correlation('CL', 'V').")
        level = "occasion_correlations" if occasions else "correlations"
        known = getattr(self, level)
        joined = [n for block in numbers.blocks(self, known) if {*block} & {*names} for n in block]
        pairs = combinations(dict.fromkeys([*names, *joined]), 2)
        added = {pair: 0.0 for pair in pairs if pair not in known and pair[::-1] not in known}
        return self._edited(**{level: {**known, **added}})

    def with_values(self, **values: float) -> Self:
        """Set numbers by flat name. A fixed one stays fixed."""
        frozen, new = self.fixed, {}
        for name, value in zip(numbers.settable(self, values), values.values(), strict=True):
            new[name] = number(fixed(number(value, name)) if name in frozen else value, name)
            if isinstance(new[name], Auto) and numbers.is_of_term(self, name):
                raise ValueError(f"{name} cannot be nl.auto. Give it a number, such as 0.")
        return self._edited(**numbers.with_numbers(self, new))

    def with_priors(self, **priors: Any) -> Self:
        """Put priors on numbers by flat name, as in ``with_priors(CL_pop=pm.LogNormal.dist(0, 1))``.

        A fit then finds the posterior's mode. None takes a prior away, and so does fixing its number.
        """
        merged, known, frozen = dict[str, Any](self.priors), self.values, self.fixed
        for name, prior in zip(numbers.settable(self, priors), priors.values(), strict=True):
            if name in frozen or not (name in known or numbers.is_of_term(self, name)):
                raise ValueError(f"{name} is not estimated, so it cannot have a prior.")
            merged[name] = prior if isinstance(prior, Prior | None) else Prior(name, prior)
        return self._edited(priors={name: prior for name, prior in merged.items() if prior})

    def fix(self, *names: str, **values: float) -> Self:
        """Freeze numbers by flat name, at the given values or at their present ones."""
        known = self.values
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"The model has no {unknown[0]!r}. Its values: {', '.join(known)}.")
        values = {name: known[name] for name in names} | values
        return self.with_values(**{k: fixed(number(v, k)) for k, v in values.items()})

    def resolve(self, data: Data) -> Self:
        """The model with its terms' reference values and levels taken from ``data``."""
        effects = {
            name: tuple(t.resolve(data) for t in terms) for name, terms in self.effects.items()
        }
        resolved = self._edited(effects=effects)
        known = resolved.values
        if unknown := [k for k in (*self.coefficients, *self.priors) if k not in known]:
            raise ValueError(
                f"{unknown[0]} matches no level of its covariate, or only the reference level. "
                f"The coefficients: {', '.join(k for k in known if k.startswith('beta_'))}."
            )
        return resolved

    def observing(self, observations: Mapping[str, Any]) -> Self:
        """The same structure, parameters and covariate model, with other observation models."""
        traced, observed = trace(
            self.structure, self.parameters, self.regressors, _endpoints(observations), self.trace
        )
        return self._edited(observations=observed, trace=traced)

    def without_correlations(self) -> Self:
        """The model with independent random effects."""
        return self._edited(correlations={}, occasion_correlations={})

    def integrating(self) -> Self:
        """The model with its hazards integrated, as they must be if parameters change over time."""
        return self._edited(trace=self.trace.integrating or self.trace)

    def __str__(self) -> str:
        return describe(self)

    def __repr__(self) -> str:
        return f"<Model: {name_of(self.structure)}({', '.join(self.parameters)})>"

    def _require_parameter(self, name: str) -> None:
        if not isinstance(name, str) or name not in self.parameters:
            raise ValueError(f"{name!r} is not a parameter. They are {', '.join(self.parameters)}.")

    def _set(self, **fields: Any) -> None:
        vars(self).update({k: frozendict(v) if type(v) is dict else v for k, v in fields.items()})

    def _edited(self, **changes: Any) -> Self:
        edited = copy.copy(self)
        edited._set(**changes)
        if edited.priors:
            values = edited.values
            free = [k for k in edited.priors if not isinstance(values.get(k), Fixed)]
            kept = [k for k in free if k in values or numbers.is_of_term(edited, k)]
            edited._set(priors={name: edited.priors[name] for name in kept})
        numbers.check(edited)
        return edited
