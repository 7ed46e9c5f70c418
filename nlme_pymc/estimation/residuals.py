"""Residuals that allow for the correlation among a subject's observations."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import special

from nlme_pymc.engine.study import Study
from nlme_pymc.estimation.linearization import Linearization
from nlme_pymc.estimation.replicates import Replicates
from nlme_pymc.model.events import TimeToEvent
from nlme_pymc.model.observations import Error


def _by_size(subject: np.ndarray) -> Iterator[np.ndarray]:
    """Positions, as subjects by observations, for the subjects with each number of them."""
    _, starts, counts = np.unique(subject, return_index=True, return_counts=True)
    for count in np.unique(counts):
        yield starts[counts == count, None] + np.arange(count)


def individual_residuals(study: Study, x: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """IWRES, for the uncensored observations of endpoints with a residual error."""
    rows, result = study.data.observations, np.full(len(predictions), np.nan)
    for endpoint in study.endpoints:
        if isinstance(error := endpoint.observation, Error):
            own, observed = predictions[endpoint.rows], rows.dv.to_numpy()[endpoint.rows]
            with np.errstate(divide="ignore", invalid="ignore"):
                gaps = error.normal_scale(observed)[0] - error.normal_scale(own)[0]
                result[endpoint.rows] = gaps / error.spread(own, endpoint.sigmas(x[0]))
    return np.where(rows.cens == 0, result, np.nan)


def conditional_residuals(
    linear: Linearization, subject: np.ndarray, random: np.ndarray, omega: np.ndarray
) -> np.ndarray:
    """CWRES: the linear model's residuals, times the symmetric root of their precision."""
    result = np.empty(len(subject))
    for rows in _by_size(subject):
        slopes = linear.jacobian[rows][..., random]
        covariance = slopes @ omega @ slopes.mT + linear.variances[rows][..., None] * np.eye(
            rows.shape[1]
        )
        values, axes = np.linalg.eigh(covariance)
        result[rows] = np.matvec(
            axes, np.vecmat(linear.population_residuals[rows], axes) / np.sqrt(values)
        )
    return result


def quantification_limits(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper limit in force on each of one endpoint's rows.

    An uncensored row has its LLOQ if the data give one, or else its subject's limit, or else the
    study's nearest limit that its value respects.
    """
    limits = []
    for side in (1, -1):
        value = side * rows.dv.to_numpy()
        own = pd.Series(np.where(rows.cens == side, value, rows.lloq if side == 1 else np.nan))
        known = np.append(-np.inf, np.unique(own.dropna()))
        nearest = known[np.searchsorted(known, value, side="right") - 1]
        by_subject = own.groupby(rows.subject.to_numpy()).transform("max").to_numpy()
        limits.append(side * np.where(own.notna(), own, np.fmin(by_subject, nearest)))
    return limits[0], limits[1]


def _imputed(rows: pd.DataFrame, simulated: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The observed values and then the simulated, each censored one redrawn from beyond its limit."""
    values = np.column_stack([rows.dv, simulated])
    for side, limits in zip((1, -1), quantification_limits(rows)):
        bounded = np.flatnonzero(np.isfinite(limits))
        own, limit = side * values[bounded], side * limits[bounded, None]
        beyond = own < limit
        beyond[:, 0] = rows.cens.to_numpy()[bounded] == side
        picks = (rng.random(own.shape) * beyond[:, 1:].sum(axis=1, keepdims=True)).astype(int)
        redrawn = np.minimum(np.take_along_axis(np.sort(own[:, 1:]), picks, axis=1), limit)
        values[bounded] = side * np.where(beyond, redrawn, own)
    return values


def npde(study: Study, replicates: Replicates, rng: np.random.Generator) -> np.ndarray:
    """Normalised prediction distribution errors. Discrete outcomes are not decorrelated, and their
    ties are broken at random; events have none."""
    rows, count = study.data.observations, replicates.channels.shape[2]
    values, smooth = np.full((len(rows), 1 + count), np.nan), np.zeros(len(rows), bool)
    for endpoint in study.endpoints:
        if len(endpoint.rows) and not isinstance(endpoint.observation, TimeToEvent):
            values[endpoint.rows] = _imputed(
                rows.iloc[endpoint.rows], replicates.observed(endpoint, rng), rng
            )
            smooth[endpoint.rows] = not endpoint.observation.is_discrete
    for positions in _by_size(study.subject[smooth]):
        own = np.flatnonzero(smooth)[positions]
        gaps = values[own] - values[own][..., 1:].mean(axis=2, keepdims=True)
        covariance = gaps[..., 1:] @ gaps[..., 1:].mT * (1 + 1e-9 * np.eye(own.shape[1]))
        values[own] = np.linalg.solve(
            np.linalg.cholesky(covariance + 1e-300 * np.eye(own.shape[1])), gaps
        )
    below, ties = (
        (compare(values[:, 1:], values[:, :1])).mean(axis=1) for compare in (np.less, np.equal)
    )
    shares = np.clip(below + rng.random(len(rows)) * ties, 0.5 / count, 1 - 0.5 / count)
    return np.where(np.isnan(values[:, 0]), np.nan, special.ndtri(shares))
