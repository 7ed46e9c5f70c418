"""The flat names of a model's numbers. Every one is made here, or by its term."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Any

from nlme_pymc.model.latent import Latent
from nlme_pymc.model.terms import Term

if TYPE_CHECKING:
    from nlme_pymc.model.model import Model

type Pair = tuple[str, str]

_OF_PARAMETER = {"typical": "{}_pop", "omega": "omega_{}", "iov": "iov_{}"}
# For each attribute of a model that holds correlations: their prefix, and the spread that they join.
CORRELATIONS = {"correlations": ("corr", "omega"), "occasion_correlations": ("corr_iov", "iov")}


def _aliased(model: "Model", usual: str) -> str:
    return model.aliases.get(usual, usual)


def parameter_name(model: "Model", parameter: str, field: str) -> str:
    return _aliased(model, _OF_PARAMETER[field].format(parameter))


def correlation_name(model: "Model", pair: Pair, level: str = "correlations") -> str:
    """``pair`` may come in either order."""
    first, second = pair if pair in getattr(model, level) else pair[::-1]
    return _aliased(model, f"{CORRELATIONS[level][0]}_{first}_{second}")


def sigma_names(model: "Model", endpoint: str) -> dict[str, str]:
    usual = model.observations[endpoint].flat_names(endpoint)
    return {key: _aliased(model, name) for key, name in usual.items()}


def blocks(model: "Model", pairs: Container[Pair]) -> list[list[str]]:
    partners = {
        a: [b for b in model.parameters if a == b or (a, b) in pairs or (b, a) in pairs]
        for a in model.parameters
    }
    return [block for name, block in partners.items() if block[1:] and block[0] == name]


def _coefficients(model: "Model", parameter: str, seen: set[str]) -> Iterator[tuple[str, float]]:
    for term in model.effects.get(parameter, ()):
        names = [name for name in term.coefficient_names(parameter) if name not in seen]
        seen.update(names if term.shared else ())
        yield from ((name, model.coefficients.get(name, 0.0)) for name in names)


def named_values(model: "Model") -> list[tuple[str, float]]:
    """In the order of tables: means, shares, spreads, correlations, and residual errors."""
    means, spreads, shared = [], [], set[str]()
    for name, parameter in model.parameters.items():
        if parameter.typical is not None:
            means.append((parameter_name(model, name, "typical"), parameter.typical))
        means += _coefficients(model, name, shared)
        for field in ("omega", "iov"):
            if (value := getattr(parameter, field)) != 0:
                spreads.append((parameter_name(model, name, field), value))
    return [
        *means,
        *(latent.shares(model.coefficients).items() if (latent := model.latent) else ()),
        *spreads,
        *(
            (correlation_name(model, pair, level), value)
            for level in CORRELATIONS
            for pair, value in getattr(model, level).items()
        ),
        *(
            (name, observation.sigmas[key])
            for endpoint, observation in model.observations.items()
            for key, name in sigma_names(model, endpoint).items()
        ),
    ]


def is_of_term(model: "Model", name: str) -> bool:
    """Whether ``name`` is a coefficient or a share, or may be one once a term knows its levels."""
    return any(
        name in term.coefficient_names(parameter)
        or (not term.suffixes and name.startswith(f"{term.stem(parameter)}_"))
        or (isinstance(term, Latent) and name in term.share_names)
        for parameter, terms in model.effects.items()
        for term in terms
    )


def settable(model: "Model", given: Iterable[str]) -> list[str]:
    """The model's own names for these. A spread of 0 counts, and a correlation in either order."""
    known = model.values
    spelled = {name: name for name in known}
    for name, parameter in model.parameters.items():
        spelled |= {flat: flat for flat in (model.flat_name(name, f) for f in parameter.fields)}
    for level, (prefix, _) in CORRELATIONS.items():
        for a, b in getattr(model, level):
            spelled.setdefault(f"{prefix}_{b}_{a}", correlation_name(model, (a, b), level))
    for name in given:
        if name not in spelled and not is_of_term(model, name):
            raise ValueError(f"The model has no {name!r}. Its values: {', '.join(known)}.")
    return [spelled.get(name, name) for name in given]


def with_numbers(model: "Model", new: Mapping[str, float]) -> dict[str, Any]:
    """The model's attributes that hold numbers, with ``new`` ones by flat name."""

    def picked(names: Mapping[str, str]) -> dict[str, Any]:
        return {key: new[name] for key, name in names.items() if name in new}

    parameters = {
        name: replace(own, **picked({f: model.flat_name(name, f) for f in own.fields}))
        for name, own in model.parameters.items()
    }
    observations = {
        name: replace(own, sigmas={**own.sigmas, **picked(sigma_names(model, name))})
        for name, own in model.observations.items()
    }
    coefficients = {**model.coefficients} | {k: v for k, v in new.items() if is_of_term(model, k)}
    return {
        "parameters": parameters,
        "observations": observations,
        "coefficients": coefficients,
    } | {
        level: {p: new.get(correlation_name(model, p, level), v) for p, v in pairs.items()}
        for level, pairs in ((level, getattr(model, level)) for level in CORRELATIONS)
    }


def named_apart(parameter: str, term: Term, others: Sequence[Term]) -> Term:
    """``term``, with a number after its coefficient's name if the parameter's ``others`` have that."""
    if any(replace(other, name=None).is_repeated_by(replace(term, name=None)) for other in others):
        raise ValueError(
            f"{parameter} already has an effect of {term.column} in this form. "
            f"Remove it first, with without_effects({parameter}={term.column!r})."
        )
    taken, stem = {other.stem(parameter) for other in others}, term.stem(parameter)
    if stem not in taken or term.name or term.shared:
        return term
    return replace(term, name=next(f"{stem}_{k}" for k in count(2) if f"{stem}_{k}" not in taken))


def check(model: "Model") -> None:
    # A number of a user's PyMC model is a parameter and its typical value under one name.
    names = [name for name in model.parameters if model.flat_name(name) != name]
    counts = Counter([*names, *(name for name, _ in named_values(model))])
    if repeated := [name for name, times in counts.items() if times > 1]:
        raise ValueError(
            f"Two things would be named {repeated[0]}. Rename a parameter or a column."
        )
    for level, (_, field) in CORRELATIONS.items():
        for pair, value in getattr(model, level).items():
            if not -1 < value < 1:
                name = correlation_name(model, pair, level)
                raise ValueError(f"{name} must lie between -1 and 1, not {value:g}.")
            for name in pair:
                if getattr(model.parameters[name], field) == 0:
                    raise ValueError(
                        f"{name} has no random effect to correlate. Give it an {field}."
                    )
    terms = [t for own in model.effects.values() for t in own if isinstance(t, Latent)]
    if len({(term.column, term.levels) for term in terms}) > 1:
        raise ValueError(
            "A model has one latent class, with the same name and levels in every term. For two "
            "that cross, give it a level for each combination."
        )
