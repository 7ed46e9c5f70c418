"""Draw observations, given the subjects' curves."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.mode import Mode

from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.data.measurements import truncation
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.engine.endpoints import Endpoint
from nlme_pymc.model.events import TimeToEvent
from nlme_pymc.model.observations import Observation
from nlme_pymc.results.replicates import Replicates


class _EndpointSampler:
    """Draws one observation model's values: uncensored, but within any LIMIT that truncates them."""

    def __init__(self, observation: Observation, rng: np.random.Generator) -> None:
        self._observation, self._rng = observation, rng

    @cached_property
    @double_precision()
    def _draw(self) -> Callable[..., np.ndarray]:
        inputs = [pt.dvector() for _ in range(self._observation.n_inputs)]
        sigmas = {key: pt.dvector() for key in self._observation.sigmas}
        return pm.compile(
            [*inputs, *sigmas.values()],
            self._observation.over_rows(inputs, sigmas),
            random_seed=int(self._rng.integers(2**30)),
            mode=Mode("py", "None"),
            on_unused_input="ignore",
        )

    def __call__(
        self, inputs: list[np.ndarray], sigmas: dict[str, np.ndarray], rows: pd.DataFrame | None
    ) -> np.ndarray:
        """The inputs run over rows and then replicates. ``rows`` are needed only for their limits."""
        values = self._draw(*inputs, *sigmas.values())
        if rows is not None:
            owner = np.arange(len(values)) // (len(values) // len(rows))
            sides = truncation(rows)[owner]
            limits = self._observation.encode_limit(rows.limit.to_numpy())[owner]
            if (out := sides * (values - limits) < 0).any():
                sigmas = {key: column[out] for key, column in sigmas.items()}
                again = self._truncated([x[out] for x in inputs], sigmas, rows.iloc[owner[out]])
                # So far into a tail that PyMC's quantiles lose their digits, the mass is at the limit.
                inside = np.isfinite(again) & (sides[out] * (again - limits[out]) >= 0)
                values[out] = np.where(inside, again, limits[out])
        return np.asarray(self._observation.decode(values), float)

    @double_precision()
    def _truncated(
        self, inputs: list[np.ndarray], sigmas: dict[str, np.ndarray], rows: pd.DataFrame
    ) -> np.ndarray:
        whole = self._observation.over_rows([*map(pt.as_tensor, inputs)], sigmas)
        distribution = self._observation.within_limits(whole, rows)
        return np.asarray(pm.draw(distribution, random_seed=self._rng, mode="FAST_COMPILE"))


class Sampler:
    """Draws all observations but times to events, each after any on whose value it depends."""

    def __init__(self, compiled: CompiledModel, rng: np.random.Generator) -> None:
        self._rows = compiled.data.observations
        self._is_truncated = truncation(self._rows) != 0
        self.endpoints = [
            e
            for e in compiled.endpoints
            if len(e.rows) and not isinstance(e.observation, TimeToEvent)
        ]
        if silent := [e.name for e in self.endpoints if not e.observation.can_be_drawn]:
            raise ValueError(
                f"The distribution of {silent[0]!r} is a density alone, so it cannot be simulated. "
                "Use one of PyMC's own, or in an nl.Model a pm.CustomDist with random= or dist=."
            )
        self._samplers = {e.name: _EndpointSampler(e.observation, rng) for e in self.endpoints}
        self._depths = self._chain_lengths()

    def __call__(self, replicates: Replicates, first: int = 0) -> np.ndarray:
        """Rows by replicates, for the run of subjects whose rows begin with number ``first``."""
        values = np.full(replicates.channels.shape[::2], np.nan)
        for part in self._in_order(first, first + len(values)):
            rows = part.rows + first
            limited = self._rows.iloc[rows] if self._is_truncated[rows].any() else None
            drawn = self._samplers[part.name](*replicates.flat(part, values), limited)
            values[part.rows] = drawn.reshape(len(rows), -1)
        return values

    def _in_order(self, first: int, last: int) -> Iterator[Endpoint]:
        for depth in range(self._depths[first:last].max() + 1):
            for endpoint in self.endpoints:
                begin, end = np.searchsorted(endpoint.rows, [first, last])
                chosen = begin + np.flatnonzero(self._depths[endpoint.rows[begin:end]] == depth)
                if len(chosen):
                    yield endpoint.take(chosen, first)

    def _chain_lengths(self) -> np.ndarray:
        """For each row, how many values must be drawn in turn before its own."""
        source, depths = np.arange(len(self._rows)), np.zeros(len(self._rows), int)
        for endpoint in self.endpoints:
            if endpoint.link and endpoint.observation.feeds_back:
                source[endpoint.rows], depths[endpoint.rows] = (
                    endpoint.link.rows,
                    endpoint.link.exists,
                )
        # Each pass doubles how far a row looks along its chain.
        while depths[source].any():
            depths, source = depths + depths[source], source[source]
        return depths
