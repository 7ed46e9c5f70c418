"""Residual errors: measurements that scatter around one of a structure's outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.data.cells import refuse
from nlme_pymc.dynamics.composition import name_of
from nlme_pymc.dynamics.equations import scalar
from nlme_pymc.model.formulas import bound_arguments
from nlme_pymc.model.lowering import SCALAR, Graph, where
from nlme_pymc.model.observations import Linked, Observation, OfOutput, Values, given_sigmas
from nlme_pymc.model.parameters import LOG, Scale, auto
from nlme_pymc.model.snapshot import Snapshot

_SPREADS = ("add", "prop", "log")
_CORRELATION = Scale("logitnormal", -1.0, 1.0)


@dataclass(frozen=True)
class SpreadFormula:
    """A user's function for the standard deviation. ``names`` are its arguments besides the output,
    whose name is ``output`` if it takes that."""

    function: Callable[..., Any]
    output: str | None = None
    names: tuple[str, ...] = ()
    snapshot: Any = field(default=None, repr=False)

    def __call__(self, *inputs: Tensor) -> Tensor:
        arguments = dict(zip(self.names, inputs[1:], strict=True))
        arguments |= {self.output: inputs[0]} if self.output else {}
        return scalar(self.snapshot(**arguments), f"The result of {name_of(self.function)}")


def usual_spread(form: str, prediction: Any, sigmas: Values) -> Any:
    if "prop" not in sigmas:
        return sigmas["log" if "log" in sigmas else "add"]
    proportional = sigmas["prop"] * abs(prediction)
    if "add" not in sigmas:
        return proportional
    if form == "sum":
        return sigmas["add"] + proportional
    return np.sqrt(sigmas["add"] ** 2 + proportional**2)


@lru_cache(maxsize=64)
def _spread_graphs(form: str | SpreadFormula, keys: tuple[str, ...]) -> tuple[Graph, list[Graph]]:
    """The spread as a function of the inputs and then the sigmas, and its derivative in each."""
    if isinstance(form, SpreadFormula):
        count = 1 + len(form.names)
        graph = Graph(lambda *values: form(*values[:count]), *[SCALAR] * (count + len(keys)))
    else:
        ranks = [SCALAR] * (1 + len(keys))
        graph = Graph(lambda f, *sigmas: usual_spread(form, f, dict(zip(keys, sigmas))), *ranks)
    return graph, [graph.partial(k) for k in range(len(graph.ranks))]


@dataclass(frozen=True)
class Error(OfOutput):
    """``form`` is how the parts of the spread combine, or the formula that gives it.

    An error may be correlated with the endpoint's previous one, over the time ``sigmas["tau"]``, or
    with that of the endpoint ``partner`` at the same time. Its distribution is then the conditional
    one, whose last two inputs are the mean and the spread of the standardised error.
    """

    form: Literal["squares", "sum"] | SpreadFormula = "squares"
    partner: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.has_formula == bool(self.sigmas.keys() & _SPREADS):
            raise ValueError("A residual error cannot be 0. Give add=, prop= or both; or else sd=.")
        if not self.has_formula and self.form not in ("squares", "sum"):
            raise ValueError(f"form must be 'squares' or 'sum', not {self.form!r}.")
        if len(self.sigmas.keys() & {"df", "tau", "corr"}) > 1:
            raise ValueError("Give just one of df=, correlation_time= and correlated_with=.")
        if not -1 < self.sigmas.get("corr", 0) < 1:
            raise ValueError(
                f"A correlation lies between -1 and 1, not at {self.sigmas['corr']:g}."
            )

    @property
    def has_formula(self) -> bool:
        return isinstance(self.form, SpreadFormula)

    @property
    def is_normal(self) -> bool:
        return "df" not in self.sigmas

    def scale_of(self, key: str) -> Scale:
        return _CORRELATION if key == "corr" else LOG

    def flat_names(self, endpoint: str) -> dict[str, str]:
        names = super().flat_names(endpoint)
        return names | {"corr": f"corr_{self.partner}_{endpoint}"} if self.partner else names

    def bound(self, endpoint: str, available: Values) -> Self:
        if not isinstance(self.form, SpreadFormula) or self.form.snapshot:
            return self
        function, output = self.form.function, self.output or endpoint
        names = bound_arguments(function, available)
        others = tuple(name for name in names if name != output)
        form = SpreadFormula(
            function, output * (output in names) or None, others, Snapshot(function)
        )
        return replace(self, form=form)

    def arguments(self, endpoint: str) -> tuple[str, ...]:
        return super().arguments(endpoint) + getattr(self.form, "names", ())

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        return np.asarray(rows.dv)

    def prediction(self, inputs: list[np.ndarray], sigmas: Values) -> np.ndarray:
        return inputs[0]

    def normal_scale(self, values: Any) -> tuple[Any, Any]:
        """``values`` on the scale on which the error adds to them, and that scale's slope."""
        return values, 1.0

    def spread(self, inputs: list[Any], sigmas: Values) -> Any:
        """The standard deviation, on tensors or on arrays."""
        if isinstance(self.form, str):
            return usual_spread(self.form, inputs[0], sigmas)
        return _spread_graphs(self.form, ())[0](*inputs[: len(self.arguments(""))])

    def log_spread_slopes(
        self, inputs: list[np.ndarray], sigmas: Values
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By row: the spread; and its logarithm's derivatives in the inputs and in the log sigmas."""
        (graph, partials), values = (
            _spread_graphs(self.form, (*sigmas,)),
            [*inputs, *sigmas.values()],
        )
        spread, slopes = graph(*values) + 0 * inputs[0], np.empty((len(inputs[0]), len(values)))
        for k, partial in enumerate(partials):
            slopes[:, k] = partial(*values) / spread
        return spread, slopes[:, : len(inputs)], slopes[:, len(inputs) :] * values[len(inputs) :]

    def standardised(self, inputs: list[Any], sigmas: Values, value: Any) -> Any:
        gap = self.normal_scale(value)[0] - self.normal_scale(inputs[0])[0]
        return gap / self.spread(inputs, sigmas)

    def source(self, endpoint: str) -> str | None:
        return endpoint if "tau" in self.sigmas else self.partner

    @cached_property
    def feeds_back(self) -> bool:
        return bool(self.sigmas.keys() & {"tau", "corr"})

    @property
    def n_inputs(self) -> int:
        return super().n_inputs + 2 * self.feeds_back

    def links(self, rows: pd.DataFrame, sources: pd.DataFrame) -> np.ndarray:
        """A series of errors ends where the clock restarts. Replicates at one time pair in order."""
        if not self.partner:
            return np.where(np.diff(rows.stretch, prepend=-1) == 0, np.arange(len(rows)) - 1, -1)
        keys = ["stretch", "time"]
        own, theirs = (
            pd.MultiIndex.from_frame(
                each[keys].assign(order=each.groupby(keys).cumcount().to_numpy())
            )
            for each in (rows, sources)
        )
        return np.asarray(theirs.get_indexer(own))

    def kinds(self, rows: pd.DataFrame) -> np.ndarray:
        if "tau" in self.sigmas:
            refuse(
                rows,
                (np.diff(rows.subject, prepend=-1) == 0)
                & (np.diff(rows.time, prepend=np.nan) == 0),
                "the previous observation has the same time, so an autocorrelated error would be the "
                "same too. Average the two, or give each its true time.",
            )
        return super().kinds(rows)

    def given(self, inputs: list[Any], sigmas: Values, linked: Linked) -> list[Any]:
        assert isinstance(linked.observation, Error)
        if self.partner:
            # The engine has every sigma as an exponential, which for a logit is the odds.
            correlation = (sigmas["corr"] - 1) / (sigmas["corr"] + 1)
        else:
            correlation = np.exp(-linked.elapsed / sigmas["tau"])
        correlation = correlation * linked.exists
        theirs = [where(linked.exists, each, 1.0) for each in linked.inputs]
        error = linked.observation.standardised(theirs, linked.sigmas, linked.value)
        return [*inputs, correlation * error, np.sqrt(1 - correlation**2)]

    def _moments(
        self, centre: Tensor, inputs: list[Tensor], sigmas: Values
    ) -> tuple[Tensor, Tensor]:
        spread = self.spread(inputs, sigmas)
        if self.feeds_back:
            return centre + spread * inputs[-2], spread * inputs[-1]
        return centre, spread

    def distribution(self, inputs: list[Tensor], sigmas: Values) -> Tensor:
        centre, spread = self._moments(inputs[0], inputs, sigmas)
        if self.is_normal:
            return pm.Normal.dist(centre, spread)
        return pm.StudentT.dist(sigmas["df"], mu=centre, sigma=spread)

    def _describe_spread(self, endpoint: str) -> str:
        names, output = self.flat_names(endpoint), self.arguments(endpoint)[0]
        if isinstance(form := self.form, SpreadFormula):
            return (
                f"{name_of(form.function)}({', '.join(filter(None, [form.output, *form.names]))})"
            )
        parts = [names[k] + f" * {output}" * (k == "prop") for k in _SPREADS if k in names]
        if len(parts) == 2 and self.form == "squares":
            return f"sqrt({parts[0]}^2 + ({parts[1]})^2)"
        return " + ".join(parts)

    def _describe_family(self, endpoint: str, output: str) -> str:
        return f"Normal({output}" if self.is_normal else f"StudentT(df_{endpoint}, {output}"

    def describe(self, endpoint: str) -> str:
        family = self._describe_family(endpoint, self.arguments(endpoint)[0])
        text = f"{family}, {self._describe_spread(endpoint)})"
        if self.partner:
            return f"{text}, correlated with {self.partner} by {self.flat_names(endpoint)['corr']}"
        return text + f", correlated over time by exp(-gap / tau_{endpoint})" * self.feeds_back


@dataclass(frozen=True)
class LogError(Error):
    """A measurement whose logarithm scatters around that of one output."""

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        remedy = "Treat it as censored (BLQ), leave it out with MDV=1, or use nl.error."
        refuse(rows, rows.dv <= 0, f"DV is not positive, so it has no logarithm. {remedy}")
        return np.asarray(rows.dv)

    @property
    def lowest(self) -> float:
        return 0.0

    def normal_scale(self, values: Any) -> tuple[Any, Any]:
        return np.log(values), 1 / values

    def distribution(self, inputs: list[Tensor], sigmas: Values) -> Tensor:
        # A prediction of 0 stays a number, so that a censored row can be certain of it.
        centre = pt.log(pt.maximum(inputs[0], 1e-300))
        return pm.LogNormal.dist(*self._moments(centre, inputs, sigmas))

    def _describe_family(self, endpoint: str, output: str) -> str:
        return f"LogNormal(log({output})"


def check_sources(observations: Mapping[str, Observation]) -> None:
    partners = {k: o.partner for k, o in observations.items() if isinstance(o, Error) and o.partner}
    for endpoint, name in partners.items():
        if not (isinstance(partner := observations.get(name), Error) and partner.is_normal):
            raise ValueError(
                f"The error of {endpoint!r} is correlated with {name!r}, which is not an endpoint "
                f"with a normal or log-normal error. The endpoints: {', '.join(observations)}."
            )
    try:
        TopologicalSorter({endpoint: [name] for endpoint, name in partners.items()}).prepare()
    except CycleError:
        raise ValueError(
            "correlated_with= goes round in a circle. Name each pair once, on one of its endpoints."
        ) from None


def _dependence(
    correlation_time: float | None, correlated_with: str | None, correlation: float | None
) -> dict[str, float]:
    if correlated_with is None and correlation is not None:
        raise ValueError("correlation= is with another endpoint. Name that in correlated_with=.")
    between = {"corr": 0.0 if correlation is None else correlation} if correlated_with else {}
    return given_sigmas(tau=correlation_time) | between


def _formula(sd: Any) -> SpreadFormula:
    if not callable(sd):
        raise TypeError(f"sd= takes a function, not {sd!r}. For a constant error, use add=.")
    return SpreadFormula(sd)


def error(
    *,
    add: float | None = None,
    prop: float | None = None,
    form: Literal["squares", "sum"] = "squares",
    sd: Callable[..., Any] | None = None,
    df: float | None = None,
    correlation_time: float | None = None,
    correlated_with: str | None = None,
    correlation: float | None = None,
    output: str | None = None,
) -> Observation:
    """Normal or Student t residual error: additive, proportional, both, or by a formula.

    Parameters
    ----------
    add, prop
        Starting values of the standard deviations, or ``nl.auto``. With neither, both are found.
    form
        How both combine: ``sqrt(add**2 + (prop * f)**2)``, or with ``"sum"``, ``add + prop * f``.
    sd
        In their place, a function that gives the standard deviation. Its arguments bind by name to
        outputs, parameters and regressors.
    df
        Degrees of freedom, to start from or fixed, which make the error Student t.
    correlation_time
        A start for ``tau_<endpoint>``. Errors that lie ``gap`` apart then have the correlation
        ``exp(-gap / tau)``.
    correlated_with, correlation
        Another endpoint, whose error at the same time is correlated with this one; and a start for
        that correlation.
    output
        The structure's output ``f``, if it does not have the endpoint's name.
    """
    if add is None and prop is None and sd is None:
        add = prop = auto
    sigmas = given_sigmas(add=add, prop=prop, df=df)
    sigmas |= _dependence(correlation_time, correlated_with, correlation)
    return Error(output, form if sd is None else _formula(sd), correlated_with, sigmas=sigmas)


def log_error(
    sigma: float = auto,
    *,
    sd: Callable[..., Any] | None = None,
    correlation_time: float | None = None,
    correlated_with: str | None = None,
    correlation: float | None = None,
    output: str | None = None,
) -> Observation:
    """Log-normal residual error, with standard deviation ``sigma`` on the log scale. See `error`."""
    sigmas = {} if sigma is auto and sd is not None else {"log": sigma}
    sigmas |= _dependence(correlation_time, correlated_with, correlation)
    form: Any = "squares" if sd is None else _formula(sd)
    return LogError(output, form, correlated_with, sigmas=sigmas)
