"""A model in a document: the calls that make it, by their names in the manual, with their options.

Reading calls only what is listed here, and the user's own functions that were passed again.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, get_args, get_type_hints

import numpy as np

from nlme_pymc.data.records import Data
from nlme_pymc.dynamics import pd, pk, survival
from nlme_pymc.dynamics.composition import Composed, name_of
from nlme_pymc.io.document import Document
from nlme_pymc.io.programs import (
    read_column,
    read_prior,
    read_program,
    write_column,
    write_prior,
    write_program,
)
from nlme_pymc.model import discrete, errors, events, observations, parameters, terms
from nlme_pymc.model.custom import Custom
from nlme_pymc.model.latent import Latent
from nlme_pymc.model.model import Model
from nlme_pymc.model.numbers import CORRELATIONS
from nlme_pymc.model.programs import Program, Written

type Function = Callable[..., Any]

LIBRARY = {
    f"{module.__name__.rpartition('.')[2]}.{name}": part
    for module in (pk, pd, survival)
    for name, part in vars(module).items()
    if getattr(part, "__module__", "") == module.__name__
    and name[0].islower()
    and name != "transit"
}
_OBSERVATIONS: dict[str, Function] = {
    "error": errors.error,
    "log_error": errors.log_error,
    "counts": discrete.counts,
    "binary": discrete.binary,
    "ordinal": discrete.ordinal,
    "time_to_event": events.time_to_event,
}
_ERROR_OPTIONS = {"log": "sigma", "tau": "correlation_time", "corr": "correlation"}
_FORMS: dict[str, Function] = {
    "linear": terms.Linear,
    "power": terms.Power,
    "proportional": terms.Proportional,
    "hockey_stick": terms.HockeyStick,
    "proportional_hockey_stick": terms.ProportionalHockeyStick,
    "transformed": terms.Transformed,
    "categorical": terms.Categorical,
    "latent": Latent,
    "written": Written,
}


def _marked(value: Any) -> Any:
    """A number, or a list or dict of options, with each fixed number marked as such."""
    if isinstance(value, list):
        return [*map(_marked, value)]
    if isinstance(value, dict):
        return {key: _marked(part) for key, part in value.items()}
    return {"fixed": float(value)} if isinstance(value, parameters.Fixed) else value


def _unmarked(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_unmarked, value)]
    if not isinstance(value, dict):
        return value
    if "fixed" in value:
        return parameters.Fixed(value["fixed"])
    return {key: _unmarked(part) for key, part in value.items()}


def _basis(term: terms.Term, data: Data) -> np.ndarray:
    return np.asarray(np.nan_to_num(term.basis(data)))


def _write_scale(scale: parameters.Scale) -> Document:
    return {"family": scale.family, "lower": scale.lower, "upper": scale.upper}


def _read_scale(
    family: Any, lower: float | None = None, upper: float | None = None
) -> parameters.Scale:
    if family not in get_args(get_type_hints(parameters.Scale)["family"]):
        raise ValueError(f"{family} is no distribution")
    lower = 0.0 if family == "lognormal" else -math.inf if lower is None else lower
    return parameters.Scale(family, lower, math.inf if upper is None else upper)


def _observation_call(model: observations.Observation) -> tuple[str, Document]:
    values = dict(model.sigmas)
    if isinstance(model, errors.Error):
        options: Document = {"output": model.output, "correlated_with": model.partner}
        options |= {_ERROR_OPTIONS.get(key, key): value for key, value in values.items()}
        if type(model) is errors.LogError:
            return "log_error", options
        return "error", options | ({} if model.has_formula else {"form": model.form})
    if type(model) is discrete.Count:
        return "counts", {"output": model.output, **values}
    if type(model) is discrete.Binary:
        return "binary", {"output": model.output, "link": model.link}
    if type(model) is discrete.Ordinal:
        steps = [*values.values()]
        return "ordinal", {"output": model.output, "levels": [*model.levels], "steps": steps}
    if type(model) is events.TimeToEvent:
        options = {"output": model.output, "repeated": model.repeated, "interval": model.interval}
        return "time_to_event", options
    raise TypeError(f"A {type(model).__name__} cannot be saved. Write it as a function.")


class RecipeWriter:
    """``functions`` gathers the user's own, in the order in which they are met."""

    def __init__(self, data: Data) -> None:
        self.data = data
        self.functions: list[Function] = []

    def model(self, model: Model) -> Document:
        return {
            "structure": self._function(model.structure),
            "parameters": [self._parameter(*item) for item in model.parameters.items()],
            "observations": [self._observation(*item) for item in model.observations.items()],
            "regressors": [*model.regressors],
            "effects": [
                {"parameter": name, "terms": [*map(self.term, own)]}
                for name, own in model.effects.items()
            ],
            "coefficients": _marked(dict(model.coefficients)),
            **{
                level: [
                    {"between": [*k], "value": _marked(v)} for k, v in getattr(model, level).items()
                ]
                for level in CORRELATIONS
            },
            "priors": [write_prior(name, prior) for name, prior in model.priors.items()],
            "aliases": [*model.aliases.items()],
            "columns": [write_column(name, column) for name, column in model.columns.items()],
        }

    def _parameter(self, name: str, parameter: parameters.Parameter) -> Document:
        scale, formula, stated = parameter.scale, parameter.formula, parameter.typical_scale
        options = {"typical": parameter.typical, "omega": parameter.omega, "iov": parameter.iov}
        return {
            "name": name,
            "distribution": scale.family,
            "options": _marked(options) | {"lower": scale.lower, "upper": scale.upper},
            "formula": formula and self._function(formula),
            "typical_scale": stated and _write_scale(stated),
        }

    def term(self, term: terms.Term) -> Document:
        if _FORMS.get(term.form) is not type(term):
            raise TypeError(f"A {type(term).__name__} cannot be saved. Use nl.transformed.")
        written = {"form": term.form, "column": term.column, "ref": term.ref, "fill": term.fill}
        written |= {"shared": term.shared, "at": term.at, "name": term.name}
        if isinstance(term, Latent):
            written["levels"] = term.levels
        if isinstance(term, Written):
            written["expression"] = write_program(term.program)
        if isinstance(term, terms.Categorical):
            written |= {"levels": term.levels, "groups": term.groups, "ordered": term.ordered}
        if isinstance(term, terms.Transformed):
            written |= {"function": self._function(term.function), "basis": _basis(term, self.data)}
        return written

    def _observation(self, endpoint: str, model: observations.Observation) -> Document:
        if isinstance(model, Custom):
            own = {"function": self._function(model.function), "arguments": [*model.names]}
            own["history"] = [*model.history]
            return {"endpoint": endpoint, "kind": "function", "options": own}
        kind, options = _observation_call(model)
        written = {"endpoint": endpoint, "kind": kind, "options": _marked(options)}
        if isinstance(model, errors.Error) and isinstance(model.form, errors.SpreadFormula):
            written["sd"] = self._function(model.form.function)
        return written

    def _function(self, function: Function) -> Document:
        if isinstance(function, Composed):
            return {"compose": [*map(self._function, function.parts)]}
        if isinstance(function, Program):
            return {"program": write_program(function, self._function)}
        if isinstance(function, pk.transit):
            return {"transit": function.n}
        for name, part in LIBRARY.items():
            if part is function:
                return {"library": name}
        if function not in self.functions:
            self.functions.append(function)
        return {"own": self.functions.index(function)}


def matched(names: list[str], given: Iterable[Function]) -> list[Function]:
    """The user's functions that a file names. Those of one name go by their order."""
    by_name = defaultdict(list)
    for function in given:
        by_name[name_of(function)].append(function)
    found = [by_name[name].pop(0) if by_name[name] else None for name in names]
    if absent := ", ".join(name for name, function in zip(names, found) if function is None):
        raise ValueError(
            f"This result uses your own {absent}. Pass it again, as in nl.load(path, {absent}), "
            "or read the tables alone with nl.load_tables(path)."
        )
    return [function for function in found if function is not None]


class RecipeReader:
    """``bases`` gathers what each ``nl.transformed`` gives now, beside what it gave."""

    def __init__(self, data: Data, functions: list[Function]) -> None:
        self.data, self._functions = data, functions
        self.bases: list[tuple[np.ndarray, np.ndarray]] = []

    def model(self, model: Document) -> Model:
        return Model.assembled(
            structure=self._function(model["structure"]),
            parameters={each["name"]: self._parameter(each) for each in model["parameters"]},
            observations={x["endpoint"]: self._observation(x) for x in model["observations"]},
            regressors=tuple(model["regressors"]),
            effects={x["parameter"]: tuple(map(self.term, x["terms"])) for x in model["effects"]},
            coefficients=_unmarked(model["coefficients"]),
            **{
                level: {tuple(x["between"]): _unmarked(x["value"]) for x in model.get(level, ())}
                for level in CORRELATIONS
            },
            priors=dict(map(read_prior, model.get("priors", ()))),
            aliases=dict(model.get("aliases", ())),
            columns=dict(map(read_column, model.get("columns", ()))),
        )

    def _parameter(self, written: Document) -> parameters.Parameter:
        options, formula, stated = (written.get(k) for k in ("options", "formula", "typical_scale"))
        options = _unmarked(options)
        return parameters.Parameter(
            _read_scale(
                written["distribution"], options.pop("lower", None), options.pop("upper", None)
            ),
            **options,
            formula=formula and self._function(formula),
            typical_scale=stated and _read_scale(**stated),
        )

    def term(self, written: Document) -> terms.Term:
        form = written["form"]
        options = {key: written[key] for key in ("column", "ref", "fill", "shared", "at")}
        options["name"] = written.get("name")
        if form == "latent":
            options["levels"] = written["levels"]
        if form == "written":
            options["program"] = read_program(written["expression"])
        if form == "categorical":
            options["levels"], options["ordered"] = tuple(written["levels"]), written["ordered"]
            options["groups"] = tuple((level, group) for level, group in written["groups"])
        if form == "transformed":
            options["function"] = self._function(written["function"])
        term: terms.Term = _FORMS[form](**options).frozen()
        if form == "transformed":
            self.bases.append((_basis(term, self.data), written["basis"]))
        return term

    def _observation(self, written: Document) -> Any:
        kind, options = written["kind"], written["options"]
        if kind == "function":
            names, history = tuple(options["arguments"]), tuple(options.get("history", ()))
            return Custom(self._function(options["function"]), names, history)
        formula = {"sd": self._function(written["sd"])} if "sd" in written else {}
        return _OBSERVATIONS[kind](**_unmarked(options), **formula)

    def _function(self, written: Document) -> Function:
        match written:
            case {"compose": [*parts]}:
                return Composed(tuple(map(self._function, parts)))
            case {"program": dict(program)}:
                return read_program(program, self._function)
            case {"transit": int(count)}:
                return pk.transit(count)
            case {"library": str(name)}:
                return LIBRARY[name]
            case {"own": int(position)}:
                return self._functions[position]
        raise ValueError(f"{written} names no function")
