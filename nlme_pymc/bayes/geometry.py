"""Coordinates in which the posterior is easy to sample. They leave the posterior unchanged."""

from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.transforms import Transform

from nlme_pymc.bayes.priors import unit
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.results.fit import Fit
from nlme_pymc.results.fitting import evaluate

_WIDEST_CORRELATION = 0.9


def away_from_boundaries(fit: Fit) -> Fit:
    """A posterior lies further inside than a maximum can, so take the geometry from there."""
    errors, model, values = fit.standard_errors, fit.model, {}
    floors = {
        flat: 0.3 * unit(p)
        for k, p in fit.start.parameters.items()
        for flat in (model.flat_name(k, "omega"), model.flat_name(k, "iov"))
    }
    floors |= {
        fit.population.names[k]: 0.3 * fit.start.values[fit.population.names[k]]
        for k in fit.population.error_sizes
    }
    for name, error in errors.items():
        value = model.values[name]
        if name in floors and value < (floor := np.fmin(error, floors[name])):
            values[name] = floor
    for block in fit.population.covariance.blocks:
        if (
            block.free_correlations
            and np.linalg.eigvalsh(
                fit.population.covariance.correlation(block, fit.estimates.to_numpy())
            )[0]
            < 1 - _WIDEST_CORRELATION
        ):
            names = [fit.population.names[k] for k in block.places]
            values |= {name: _WIDEST_CORRELATION * model.values[name] for name in names}
    if not values:
        return fit
    moved = evaluate(
        model.with_values(**values), fit.data, random_seed=fit.random_seed, progressbar=False
    )
    return replace(fit, solution=replace(moved.solution, estimated=True), posterior=None)


def _apply(matrices: np.ndarray, vectors: Tensor) -> Tensor:
    return (matrices * vectors[..., None, :]).sum(axis=-1)


class Conditioned(Transform):
    """Measure each subject's random effects from their conditional distribution.

    A subject's data act like one normal measurement of each effect, whose precision the fit shows.
    Together with the population's present mean and variance, that gives a centre and a scale. Rich
    data make this the centred form, no data the non-centred, and most subjects lie between.
    """

    name, ndim_supp = "conditioned", 1

    def __init__(self, fit: Fit | None, shape: tuple[int, int]) -> None:
        self.fit = fit
        self.data_precision, self.pull, self.origin = np.zeros((3, *shape))
        self.root, self.coupling = np.eye(shape[1]), np.zeros((shape[1], shape[1]))
        if fit is None:
            return
        rows, distribution = fit.individuals.rows, fit.individuals.distribution
        covariance, wide = fit.solution.covariance[rows], np.diagonal(distribution.covariance)
        variances = np.minimum(np.diagonal(covariance, 0, 1, 2), wide)
        self.origin, sd = distribution.centres, np.sqrt(variances)
        self.data_precision = 1 / variances - 1 / wide
        self.pull = fit.solution.centre[rows] / variances - self.origin / wide
        self.root = np.linalg.cholesky(covariance) / sd[..., None]
        # How one effect's centre follows the other effects' means.
        following = covariance @ distribution.precision - (variances / wide)[..., None] * np.eye(
            shape[1]
        )
        self.coupling = following / sd[..., None]

    def _frame(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        mean, spread = inputs[-2:]
        variance = pt.diagonal(spread, axis1=-2, axis2=-1) if spread.ndim > mean.ndim else spread**2
        scale = (self.data_precision + 1 / variance) ** -0.5
        centre = (self.pull + mean / variance) * scale**2
        return centre + scale * _apply(self.coupling, mean - self.origin), scale

    def backward(self, value: Any, *inputs: Any) -> Tensor:
        centre, scale = self._frame(inputs)
        return (centre + scale * _apply(self.root, value)).astype(value.dtype)

    def forward(self, value: Any, *inputs: Any) -> Tensor:
        centre, scale = self._frame(inputs)
        return _apply(np.linalg.inv(self.root), (value - centre) / scale).astype(value.dtype)

    def log_jac_det(self, value: Any, *inputs: Any) -> Tensor:
        return (pt.log(self._frame(inputs)[1]) + np.log(np.diagonal(self.root, 0, -2, -1))).sum(
            axis=-1
        )
