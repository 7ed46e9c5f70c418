"""Observation models: from a structure's outputs to the distribution of what is measured."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.moments.means import mean
from pymc.exceptions import UndefinedMomentException
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.random.op import RandomVariable

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.data.cells import refuse
from nlme_pymc.data.measurements import truncation
from nlme_pymc.model.families import Family
from nlme_pymc.model.parameters import LOG, Scale, number

type Values = Mapping[str, Any]

# A row's kind is how it is censored, plus the side on which its distribution is truncated.
EXACT, BELOW, ABOVE, BETWEEN = range(4)
NONE_BELOW, NONE_ABOVE, N_KINDS = 4, 8, 12


class Row(NamedTuple):
    """An observation: DV, LIMIT, and what its distribution takes."""

    value: Tensor
    limit: Tensor
    inputs: list[Tensor]


class Linked(NamedTuple):
    """The observation on which another depends, where that ``exists``: its model, arguments, sigmas,
    DV and time, and the time from then to the other. These may be tensors or arrays."""

    observation: "Observation"
    inputs: list[Any]
    sigmas: Values
    exists: Any
    value: Any
    time: Any
    elapsed: Any


@dataclass(frozen=True)
class Observation(ABC):
    """``sigmas`` are the model's own numbers, such as ``sigma_add_<endpoint>``."""

    sigmas: Mapping[str, float] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        checked = {key: number(value, key) for key, value in self.sigmas.items()}
        object.__setattr__(self, "sigmas", checked)
        for key, value in checked.items():
            if value <= 0 and self.scale_of(key) == LOG:
                raise ValueError(f"{key} must be positive, not {value:g}. For none, leave it out.")

    @abstractmethod
    def arguments(self, endpoint: str) -> tuple[str, ...]:
        """The outputs, parameters and regressors that it reads."""

    @abstractmethod
    def distribution(self, inputs: list[Tensor], sigmas: Values) -> Tensor:
        """An unnamed PyMC distribution. It gives both the likelihood and the simulator."""

    @abstractmethod
    def describe(self, endpoint: str) -> str: ...

    def scale_of(self, key: str) -> Scale:
        """That of one of ``sigmas``."""
        return LOG

    def bound(self, endpoint: str, available: Values) -> Self:
        """With any function of the user's bound to the ``available`` names."""
        return self

    def source(self, endpoint: str) -> str | None:
        """The endpoint on whose observations this one's depend, if any."""
        return None

    @property
    def feeds_back(self) -> bool:
        """Whether it reads the linked observation's value, which a simulation must then draw first."""
        return False

    @property
    def first_value(self) -> float:
        """What stands for the linked value where there is none."""
        return 1.0

    def links(self, rows: pd.DataFrame, sources: pd.DataFrame) -> np.ndarray:
        """For each row, the position among ``sources`` of the one that it depends on, or -1."""
        follows = np.diff(rows.subject, prepend=-1) == 0
        return np.where(follows, np.arange(len(rows)) - 1, -1)

    def given(self, inputs: list[Any], sigmas: Values, linked: Linked) -> list[Any]:
        """What the distribution takes, from the arguments and the linked observation."""
        return inputs

    @property
    def n_inputs(self) -> int:
        """How many values the distribution takes."""
        return len(self.arguments(""))

    def over_rows(self, inputs: list[Tensor], sigmas: Values) -> Tensor:
        """The distribution for many observations at once, from vectors of inputs."""
        single, own = [pt.dscalar() for _ in inputs], {key: pt.dscalar() for key in sigmas}
        values = [*map(pt.as_tensor, [*inputs, *sigmas.values()])]
        distribution = self.distribution(single, own)
        spread = partial(vectorize_graph, replace=dict(zip([*single, *own.values()], values)))
        if isinstance(distribution.owner.op, RandomVariable):
            return spread(distribution)
        if family := Family.of(distribution):
            return family.mapped(spread).built()
        return self.distribution(inputs, sigmas)

    def prediction(self, inputs: list[np.ndarray], sigmas: Values) -> np.ndarray:
        """The distribution's mean, or NaN where PyMC has no formula for it."""
        try:
            expected = mean(self.over_rows([pt.as_tensor(x) for x in inputs], sigmas))
        except (NotImplementedError, UndefinedMomentException):
            return np.full(len(inputs[0]), np.nan)
        return np.asarray(expected.eval(mode="FAST_COMPILE"))

    def integrals(self, endpoint: str) -> dict[str, str]:
        """The arguments that are integrals over time, each with the output that it integrates."""
        return {}

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        """The observed values as the distribution takes them."""
        if self.is_discrete:
            refuse(rows, rows.dv % 1 > 0, "DV is not a whole number, as this distribution needs.")
        return np.asarray(rows.dv)

    def decode(self, values: np.ndarray) -> np.ndarray:
        return values

    @cached_property
    def is_discrete(self) -> bool:
        inputs = [pt.dscalar() for _ in range(self.n_inputs)]
        return not self.distribution(inputs, dict.fromkeys(self.sigmas, 0.5)).dtype.startswith(
            "float"
        )

    @property
    def can_be_drawn(self) -> bool:
        return True

    @property
    def lowest(self) -> float:
        """No value lies below this, so a LIMIT there says nothing."""
        return -np.inf

    def kinds(self, rows: pd.DataFrame) -> np.ndarray:
        """Which of the log-likelihood's formulas each observed record needs."""
        side, truncated = rows.cens.to_numpy(), truncation(rows)
        idle = (rows.limit <= self.lowest).to_numpy() & (side >= 0) & (truncated >= 0)
        bounded = rows.limit.notna().to_numpy() & ~idle
        refuse(
            rows,
            bounded & (side == 0) & (truncated == 0),
            "LIMIT is given on a row that is not censored. Monolix does not read it there: for "
            "that, read the data with limit_means='interval'. nlmixr2 takes it that no value can "
            "lie beyond LIMIT (M2 and M4): for that, use limit_means='truncation'.",
        )
        if (empty := (rows.dv == rows.limit) & (side != 0)).any() and not self.is_discrete:
            refuse(rows, empty, "LIMIT equals DV, so the interval is empty. Correct one of them.")
        kinds = np.select([side == 0, bounded, side == 1], [EXACT, BETWEEN, BELOW], ABOVE)
        return kinds + bounded * np.select(
            [truncated == 1, truncated == -1], [NONE_BELOW, NONE_ABOVE]
        )

    def log_density(self, row: Row, sigmas: Values) -> Tensor:
        distribution = self.distribution(row.inputs, sigmas)
        return pm.logp(distribution, row.value.astype(distribution.dtype))

    def log_tails(
        self, inputs: list[Tensor], sigmas: Values, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The log probabilities of at most ``value``, and of more."""
        distribution = self.distribution(inputs, sigmas)
        value = (pt.floor(value) if self.is_discrete else value).astype(distribution.dtype)
        return pm.logcdf(distribution, value), pm.logccdf(distribution, value)

    def log_likelihood(self, kind: int, row: Row, sigmas: Values) -> Tensor:
        """Limits belong to their intervals, which matters for a discrete distribution."""

        def ending_at(high: Tensor) -> tuple[Tensor, Tensor]:
            return self.log_tails(row.inputs, sigmas, high)

        def starting_at(low: Tensor) -> tuple[Tensor, Tensor]:
            return ending_at(pt.ceil(low) - 1 if self.is_discrete else low)

        censoring = kind % NONE_BELOW
        if censoring == EXACT:
            total = self.log_density(row, sigmas)
        elif censoring == BETWEEN:
            up_to_high, past_high = ending_at(pt.maximum(row.value, row.limit))
            before_low, from_low = starting_at(pt.minimum(row.value, row.limit))
            # Subtract in whichever tail the interval lies, where the probabilities have their digits.
            larger = pt.switch(up_to_high < from_low, up_to_high, from_low)
            smaller = pt.switch(up_to_high < from_low, before_low, past_high)
            total = larger + pt.log1mexp(smaller - larger)
        else:
            total = ending_at(row.value)[0] if censoring == BELOW else starting_at(row.value)[1]
        if kind - censoring == NONE_BELOW:
            return total - starting_at(row.limit)[1]
        return total - ending_at(row.limit)[0] if kind - censoring == NONE_ABOVE else total

    def within_limits(self, distribution: Tensor, rows: pd.DataFrame) -> Tensor:
        """``distribution``, which has an entry for each row, without what their LIMIT rules out."""
        side, limit = truncation(rows), self.encode_limit(rows.limit.to_numpy())
        if not side.any():
            return distribution
        lower, upper = np.where(side == 1, limit, -np.inf), np.where(side == -1, limit, np.inf)
        if self.is_discrete:
            most = np.iinfo(np.int32).max
            lower, upper = (
                np.clip(x, -most, most).astype(int) for x in (np.ceil(lower), np.floor(upper))
            )
        return pm.Truncated.dist(
            distribution,
            lower if (side == 1).any() else None,
            upper if (side == -1).any() else None,
        )

    def encode_limit(self, limit: Any) -> Any:
        """LIMIT on the scale of the encoded values, on tensors or on arrays."""
        return limit

    def flat_names(self, endpoint: str) -> dict[str, str]:
        spreads = ("add", "prop", "log")
        return {key: f"{'sigma_' * (key in spreads)}{key}_{endpoint}" for key in self.sigmas}


@dataclass(frozen=True)
class OfOutput(Observation):
    """A model that reads one output, by default the one named like its endpoint."""

    output: str | None = None

    def arguments(self, endpoint: str) -> tuple[str, ...]:
        return (self.output or endpoint,)


def given_sigmas(**sigmas: float | None) -> dict[str, float]:
    return {key: value for key, value in sigmas.items() if value is not None and value != 0}
