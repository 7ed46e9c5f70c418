"""Weighted residuals: individual, and conditional."""

import numpy as np

from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.model.errors import Error
from nlme_pymc.results.linearization import Linearization, by_size
from nlme_pymc.results.replicates import chunks

# The trapezoid rule's error is about exp(-pi**2 / step), and that of its ends exp(-margin).
_STEP, _MARGIN = 0.5, 18


def individual_residuals(
    compiled: CompiledModel, x: np.ndarray, segments: np.ndarray
) -> np.ndarray:
    """IWRES, for the uncensored observations of endpoints with a residual error."""
    rows, result = compiled.data.observations, np.full(len(compiled.subject), np.nan)
    table = compiled.tabulate(x, segments, slopes=False).channels[..., 0]
    for endpoint in compiled.endpoints:
        if isinstance(error := endpoint.observation, Error):
            inputs, observed = endpoint.inputs(table), rows.dv.to_numpy()[endpoint.rows]
            with np.errstate(divide="ignore", invalid="ignore"):
                result[endpoint.rows] = error.standardised(inputs, endpoint.sigmas(x[0]), observed)
    return np.where(rows.cens == 0, result, np.nan)


def inverse_root(variances: np.ndarray, loadings: np.ndarray, values: np.ndarray) -> np.ndarray:
    """``V ** -0.5 @ values`` for each subject's ``V = diag(variances) + loadings @ loadings.T``.

    The symmetric root is ``2 / pi`` times the integral of ``inv(V + t**2)`` over positive ``t``.
    Woodbury's identity gives each of those inverses in time linear in the rows.
    """
    largest = variances.max(axis=1) + (loadings**2).sum(axis=(1, 2))
    low, high = np.log(variances.min(axis=1)) / 2 - _MARGIN, np.log(largest) / 2 + _MARGIN
    steps = _STEP * np.arange(np.ceil((high - low).max() / _STEP) + 1)
    rank, total = loadings.shape[2], np.zeros(values.shape)
    for nodes in chunks(len(steps), values.size + loadings.size + len(values) * rank**2):
        t = np.exp(low + steps[nodes, None])[..., None]
        weights = 1 / (variances + t**2)
        weighted = loadings.mT * weights[..., None, :]
        effects = np.linalg.solve(weighted @ loadings + np.eye(rank), weighted @ values[..., None])
        total += (t * weights * (values - (loadings @ effects)[..., 0])).sum(axis=0)
    return total * _STEP * 2 / np.pi


def conditional_residuals(
    linear: Linearization, subject: np.ndarray, random: np.ndarray, omega: np.ndarray
) -> np.ndarray:
    """CWRES: the linear model's residuals, times the symmetric root of their precision."""
    result, loadings = (
        np.empty(len(subject)),
        linear.jacobian[:, random] @ np.linalg.cholesky(omega),
    )
    for rows in by_size(subject):
        result[rows] = inverse_root(
            linear.variances[rows], loadings[rows], linear.population_residuals[rows]
        )
    return result
