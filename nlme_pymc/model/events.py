"""The observation model for times to events."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.data.cells import refuse
from nlme_pymc.model.lowering import where
from nlme_pymc.model.observations import N_KINDS, Linked, Observation, OfOutput, Row, Values

# Kinds of row, numbered after those of censoring.
ENTRY, FOLLOW_UP = N_KINDS, N_KINDS + 1


@dataclass(frozen=True)
class TimeToEvent(OfOutput):
    repeated: bool = False
    interval: bool = False

    def arguments(self, endpoint: str) -> tuple[str, ...]:
        hazard = self.output or endpoint
        return hazard, f"cumulative_{hazard}"

    def integrals(self, endpoint: str) -> dict[str, str]:
        hazard, cumulative = self.arguments(endpoint)
        return {cumulative: hazard}

    def distribution(self, inputs: list[Tensor], sigmas: Values) -> Tensor:
        """That of the number of events while the cumulative hazard rises by the last input."""
        if self.repeated:
            return pm.Poisson.dist(inputs[-1])
        return pm.Bernoulli.dist(-pt.expm1(-inputs[-1]))

    def source(self, endpoint: str) -> str:
        return endpoint

    def links(self, rows: pd.DataFrame, sources: pd.DataFrame) -> np.ndarray:
        """No hazard accrues before an entry, so that is its own previous row."""
        return np.where(
            self.kinds(rows) == ENTRY, np.arange(len(rows)), super().links(rows, sources)
        )

    def given(self, inputs: list[Any], sigmas: Values, linked: Linked) -> list[Any]:
        return [*inputs, inputs[1] - where(linked.exists, linked.inputs[1], 0.0)]

    @property
    def n_inputs(self) -> int:
        return 3

    def log_likelihood(self, kind: int, row: Row, sigmas: Values) -> Tensor:
        hazard, _, exposure = row.inputs
        if kind == ENTRY:
            return pt.zeros_like(row.value)
        if not self.interval:
            at_event = pt.log(hazard) - exposure
        elif self.repeated:
            at_event = pm.logp(self.distribution(row.inputs, sigmas), row.value)
        else:
            at_event = pt.log1mexp(-exposure)
        return pt.switch(hazard < 0, -np.inf, pt.switch(row.value > 0, at_event, -exposure))

    def kinds(self, rows: pd.DataFrame) -> np.ndarray:
        subject, events = rows.subject.to_numpy(), rows.dv.fillna(0).to_numpy()
        first, last = (np.diff(subject, **{end: -1}) != 0 for end in ("prepend", "append"))
        most = np.inf if self.repeated and self.interval else 1
        refuse(
            rows,
            (rows.cens != 0) | rows.limit.notna(),
            "a time to an event takes no CENS or LIMIT. Write DV = 0 where follow-up ends without "
            "an event and DV = 1 at an event, and then clear them on these rows.",
        )
        refuse(
            rows,
            (events < 0) | (events > most) | (events % 1 != 0),
            "DV must be 1 for an event and 0 for none; it counts only with repeated and interval.",
        )
        refuse(
            rows,
            (events > 0) & ~last & (not self.repeated),
            "this subject has rows after its event. Remove them, or pass repeated=True.",
        )
        return np.where(first & ~last & (events == 0) & rows.at_first_time, ENTRY, FOLLOW_UP)

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        return np.asarray(rows.dv)

    def prediction(self, inputs: list[np.ndarray], sigmas: Values) -> np.ndarray:
        """The probability of no event so far."""
        return np.asarray(np.exp(-inputs[1]))

    def describe(self, endpoint: str) -> str:
        options = ", repeated" * self.repeated + ", in intervals" * self.interval
        return f"TimeToEvent({self.arguments(endpoint)[0]}{options})"


def time_to_event(
    output: str | None = "hazard", *, repeated: bool = False, interval: bool = False
) -> Observation:
    """Events under the hazard ``output``: DV is 1 at an event, and 0 at a time without one.

    Follow-up starts at time 0 or, if a subject's records open with a row of DV = 0 that others
    follow, there. The hazard is integrated, unless the structure also returns
    ``cumulative_<output>``, as those of ``nl.survival`` do.

    Parameters
    ----------
    repeated
        A subject may have several events.
    interval
        An event happened at some time since the subject's previous row. With ``repeated``, DV
        counts them.
    """
    return TimeToEvent(output, repeated, interval)
