"""The observations, as observed variables of the model in context."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.model.observations import EXACT, Observation, Row, Values
from nlme_pymc.results.predictive import row_labels


def _by_kind(
    observation: Observation, rows: pd.DataFrame, inputs: list[Tensor], sigmas: Values
) -> Tensor:
    """A distribution that scores each row by its kind, and draws what could have been seen there:
    a value before any censoring, or the events since the previous row."""
    kinds, limits, count = observation.kinds(rows), rows.limit.to_numpy(), len(inputs)

    def unpack(parameters: Any, k: np.ndarray) -> tuple[list[Tensor], Values]:
        own = {key: sigma.squeeze() for key, sigma in zip(sigmas, parameters[count:])}
        return [column[k] for column in parameters[:count]], own

    def logp(value: Tensor, *parameters: Tensor) -> Tensor:
        terms = pt.zeros(len(rows))
        for kind in np.unique(kinds):
            k = np.flatnonzero(kinds == kind)
            columns, own = unpack(parameters, k)
            row = Row(value[k].astype("float64"), pt.as_tensor(limits[k]), columns)
            terms = terms[k].set(observation.log_likelihood(kind, row, own))
        return terms

    def dist(*parameters: Tensor) -> Tensor:
        distribution = observation.over_rows(*unpack(parameters[:-1], np.arange(len(rows))))
        return observation.within_limits(distribution, rows)

    return pm.CustomDist.dist(*inputs, *sigmas.values(), dist=dist, logp=logp, class_name="ByKind")


def observe(compiled: CompiledModel, channels: Tensor, entries: list[Tensor]) -> None:
    """``entries`` are the means of ``x``, which end with the log residual errors."""
    context, everything = pm.modelcontext(None), compiled.data.observations
    for endpoint in compiled.endpoints:
        rows, observation = everything.iloc[endpoint.rows], endpoint.observation
        if not len(rows):
            continue
        inputs, sigmas, dim = (
            [
                *map(
                    pt.as_tensor,
                    endpoint.conditional_inputs(channels, entries, everything.dv.to_numpy()),
                )
            ],
            endpoint.sigmas(entries),
            f"{endpoint.name}_row",
        )
        endpoint.require_known_history(everything)
        if observation.feeds_back and everything.dv.isna().any():
            raise ValueError(
                f"Each value of {endpoint.name!r} depends on another, which a design lacks. "
                "Draw from it with nl.simulate."
            )
        context.add_coord(dim, row_labels(everything, endpoint))
        if (observation.kinds(rows) == EXACT).all():
            distribution = observation.over_rows(inputs, sigmas)
        else:
            distribution = _by_kind(observation, rows, inputs, sigmas)
        values = None
        if rows.dv.notna().all():
            values = pm.Data(
                f"{endpoint.name}_observed",
                observation.encode(rows).astype(distribution.dtype),
                dims=dim,
            )
        context.register_rv(distribution, endpoint.name, observed=values, dims=(dim,))
