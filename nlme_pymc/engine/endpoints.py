"""Where each endpoint's observations, channels and sigmas lie in the engine's tables."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nlme_pymc.data.cells import refuse
from nlme_pymc.data.records import Data
from nlme_pymc.model.model import Model
from nlme_pymc.model.observations import Linked, Observation


class Link(NamedTuple):
    """For each of an endpoint's observations: the one of ``source`` that it depends on, or itself
    where none ``exists``; that one's time; and the time since."""

    source: "Endpoint"
    rows: np.ndarray
    exists: np.ndarray
    time: np.ndarray
    elapsed: np.ndarray


class Endpoint(NamedTuple):
    """An observation model, with the positions of its observations, its channels and its sigmas."""

    name: str
    observation: Observation
    rows: np.ndarray
    channels: list[int]
    entries: np.ndarray
    link: Link | None = None

    def inputs(self, table: Any) -> list[Any]:
        """Its arguments, from a table with observations and channels on its first two axes."""
        own = table if len(self.rows) == _length(table) else table[self.rows]
        return [own[:, k] for k in self.channels]

    def sigmas(self, x: Any) -> dict[str, Any]:
        return {key: np.exp(x[k]) for key, k in zip(self.observation.sigmas, self.entries)}

    def take(self, chosen: Any, offset: int = 0) -> "Endpoint":
        """Some of its observations, in a table that begins with the one at ``offset``."""
        link = self.link
        if link:
            source, rows, *rest = link
            link = Link(source, rows[chosen] - offset, *(column[chosen] for column in rest))
        return self._replace(rows=self.rows[chosen] - offset, link=link)

    def linked_values(self, values: np.ndarray) -> np.ndarray:
        """From the values of all observations, which may have further axes."""
        assert self.link is not None
        return np.where(self.link.exists, values[self.link.rows].T, self.observation.first_value).T

    def conditional_inputs(self, table: Any, x: Any, values: np.ndarray) -> list[Any]:
        """What its distribution takes, given the ``values`` of all observations."""
        if self.link is None:
            return self.inputs(table)
        source, rows, *columns = self.link
        exists, time, elapsed = (c.reshape(-1, *[1] * (values.ndim - 1)) for c in columns)
        theirs = [table[rows, k] for k in source.channels]
        value = self.linked_values(values)
        linked = Linked(source.observation, theirs, source.sigmas(x), exists, value, time, elapsed)
        return self.observation.given(self.inputs(table), self.sigmas(x), linked)

    def require_known_history(self, observations: pd.DataFrame) -> None:
        """A likelihood conditions on the linked value, so that must have been measured."""
        if self.link and self.observation.feeds_back:
            sources = observations.iloc[self.link.rows[self.link.exists]]
            refuse(
                sources,
                (sources.cens != 0) | sources.limit.notna(),
                f"this value is censored or truncated, but a value of {self.name!r} depends on it. "
                "Leave it out with MDV=1, or make the observations independent.",
            )


def _length(table: Any) -> int:
    return int(table.type.shape[0] if hasattr(table, "type") else len(table))


def _link(endpoint: Endpoint, source: Endpoint, observations: pd.DataFrame) -> Link:
    own, theirs = (observations.iloc[each.rows] for each in (endpoint, source))
    found, time = endpoint.observation.links(own, theirs), observations.time.to_numpy()
    rows = endpoint.rows.copy()
    rows[found >= 0] = source.rows[found[found >= 0]]
    return Link(source, rows, found >= 0, time[rows], time[endpoint.rows] - time[rows])


def lay_out(model: Model, data: Data, numbers: np.ndarray, first_entry: int) -> list[Endpoint]:
    """``numbers`` has each observation's endpoint, and the sigmas are in x from ``first_entry`` on."""
    found = {}
    for k, (name, observation) in enumerate(model.observations.items()):
        channels = [model.trace.channels.index(a) for a in observation.arguments(name)]
        entries = first_entry + np.arange(len(observation.sigmas))
        found[name] = Endpoint(name, observation, np.flatnonzero(numbers == k), channels, entries)
        first_entry += len(entries)
    endpoints = []
    for name, endpoint in found.items():
        if source := endpoint.observation.source(name):
            observations = data.observations.assign(stretch=data.stretches[data.records.observed])
            endpoint = endpoint._replace(link=_link(endpoint, found[source], observations))
        endpoints.append(endpoint)
    return endpoints
