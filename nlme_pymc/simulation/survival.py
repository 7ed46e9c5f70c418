"""Kaplan-Meier curves of the first event, in a study and in its replicates."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy

from nlme_pymc.engine.endpoints import Endpoint
from nlme_pymc.model.population import Population
from nlme_pymc.results.replicates import check_size, draw_batches
from nlme_pymc.simulation.event_times import Hazard

# What a statistic is, and its value in the study and then in each replicate.
type Statistics = Iterator[tuple[dict[str, Any], np.ndarray]]

_TIMES_SHOWN = 41


def _visits(rows: pd.DataFrame) -> np.ndarray:
    """When each subject's event could have been noticed: at its own visits, and after those, at
    the visits of the subject that was followed longest."""
    own = rows.assign(visit=rows.groupby("subject").cumcount())
    times = own.pivot(index="subject", columns="visit", values="time").to_numpy()
    last = np.nanmax(times, axis=1, keepdims=True)
    longest = times[last.argmax()]
    return np.hstack([times, np.where(longest > last, longest, np.nan)])


def survival_curves(
    population: Population,
    endpoint: Endpoint,
    strata: np.ndarray,
    thetas: np.ndarray,
    rng: np.random.Generator,
) -> Statistics:
    """Kaplan-Meier's estimate for the first event, and the same for replicates."""
    rows = population.data.observations.iloc[endpoint.rows]
    hazard = Hazard(population, endpoint, rows.time.max())
    grid, entry = np.linspace(0, rows.time.max(), _TIMES_SHOWN), hazard.entry
    groups = strata[population.data.first_records][hazard.subjects]
    members = {stratum: groups == stratum for stratum in sorted(set(groups))}
    check_size(len(thetas), len(members) * len(grid))

    def estimates(ends: np.ndarray, events: np.ndarray) -> list[np.ndarray]:
        return [_kaplan_meier(entry[own], ends[own], events[own], grid) for own in members.values()]

    happened = rows.time.where(rows.dv > 0).groupby(rows.subject.to_numpy()).min().to_numpy()
    followed = np.fmin(happened, rows.groupby("subject").time.max().to_numpy())
    # Replicates are censored like the study, by its own distribution of censoring times.
    leaving = scipy.stats.ecdf(
        scipy.stats.CensoredData.right_censored(followed, ~np.isnan(happened))
    ).cdf
    left_before, curves = leaving.evaluate(entry), [estimates(followed, ~np.isnan(happened))]
    visits = _visits(rows) if hazard.model.interval else None
    for batch in draw_batches(population, thetas, rng, hazard.values_each):
        first = np.full((len(batch.x), len(entry)), np.inf)
        owners, when = hazard.draw_events(batch, rng, repeated=False)
        first.flat[owners] = when
        for times in first:
            if visits is not None:
                times = np.where(visits >= times[:, None], visits, np.inf).min(axis=1)
            picks = np.searchsorted(leaving.probabilities, rng.uniform(left_before, 1))
            limits = np.append(leaving.quantiles, grid[-1])[picks]
            curves.append(estimates(np.minimum(times, limits), times <= limits))
    for (stratum, own), columns in zip(members.items(), np.stack(curves, axis=-1)):
        names = {"n": own.sum(), "against": "TIME", "statistic": "survival", "panel": "survival"}
        names |= {"correction": "none"}
        for time, column in zip(grid, columns):
            yield {"stratum": stratum, "x": time} | names, column


def _kaplan_meier(
    entry: np.ndarray, ends: np.ndarray, events: np.ndarray, grid: np.ndarray
) -> np.ndarray:
    times, counts = np.unique(ends[events], return_counts=True)
    at_risk = np.searchsorted(np.sort(entry), times, side="right") - np.searchsorted(
        np.sort(ends), times
    )
    return np.asarray(
        np.cumprod(np.append(1, 1 - counts / at_risk))[np.searchsorted(times, grid, side="right")]
    )
