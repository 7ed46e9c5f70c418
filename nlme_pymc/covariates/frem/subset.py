"""What a FREM says when some of its covariates are known."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nlme_pymc.covariates.frem.covariates import with_terms
from nlme_pymc.covariates.frem.normal import Normal
from nlme_pymc.covariates.frem.population import coefficient_names
from nlme_pymc.model.model import Model
from nlme_pymc.model.numbers import correlation_name
from nlme_pymc.model.parameters import Fixed
from nlme_pymc.results.uncertainty import with_uncertainty

if TYPE_CHECKING:
    from nlme_pymc.covariates.frem.result import Frem


def _with_intercepts(model: Model, names: list[str]) -> Model:
    """Covariates that are left out move a parameter's centre, so a formula needs a number for that."""
    parameters = dict(model.parameters)
    for name in names:
        if (own := parameters[name]).typical is None:
            parameters[name] = replace(own, typical=Fixed(own.scale.natural(0.0)))
    return model._edited(parameters=parameters)


@dataclass(frozen=True, eq=False, repr=False)
class Subset:
    """The result of ``frem.given(...)``. A coefficient that collinearity hides is NaN."""

    frem: "Frem"
    terms: tuple[int, ...]

    @cached_property
    def columns(self) -> np.ndarray:
        return self.frem.covariates.columns(self.terms)

    @cached_property
    def _independence(self) -> tuple[np.ndarray, np.ndarray]:
        return self.frem.covariates.independent(self.columns)

    def regression(self, joint: Normal) -> tuple[np.ndarray, np.ndarray]:
        """Coefficients, which are 0 for a column that adds nothing, and the covariance left."""
        size, used = len(self.frem.parameters), self._independence[0]
        found, left = joint.regression(size, size + self.columns[used])
        slopes = np.zeros((*found.shape[:-1], len(used)))
        slopes[..., used] = found
        return slopes, left

    @cached_property
    def point(self) -> tuple[np.ndarray, np.ndarray]:
        return self.regression(self.frem.estimate.joint)

    @cached_property
    def draws(self) -> tuple[np.ndarray, np.ndarray]:
        slopes, left = self.regression(self.frem.estimate.draws)
        slopes[:, self.frem.undetermined] = np.nan
        return slopes, left

    @property
    def names(self) -> list[str]:
        return [self.frem.covariates.names[k] for k in self.columns]

    @property
    def coefficients(self) -> pd.DataFrame:
        """A row for each parameter and a column for each covariate, on the transformed scales."""
        return pd.DataFrame(self._shown(self.point[0]), self.frem.parameters, self.names)

    @property
    def omega(self) -> pd.DataFrame:
        """The covariance that these covariates leave unexplained."""
        return pd.DataFrame(self.point[1], self.frem.parameters, self.frem.parameters)

    def summary(self, *, ci_prob: float = 0.9) -> pd.DataFrame:
        """The coefficients, with standard errors and intervals."""
        index = pd.MultiIndex.from_product(
            [self.frem.parameters, self.names], names=["parameter", "covariate"]
        )
        return with_uncertainty(
            self._shown(self.point[0]), self._shown(self.draws[0]), index, ci_prob
        )

    def variability(self, *, ci_prob: float = 0.9) -> pd.DataFrame:
        """Each parameter's total, explained and unexplained variance, and the explained share."""
        size, estimate = len(self.frem.parameters), self.frem.estimate

        def parts(joint: Normal, left: np.ndarray) -> np.ndarray:
            total, left = (
                np.diagonal(joint.covariance, 0, -2, -1)[..., :size],
                np.diagonal(left, 0, -2, -1),
            )
            return np.stack([total, total - left, left, 1 - left / total], axis=-1)

        levels = [self.frem.parameters, ["total", "explained", "unexplained", "share"]]
        index = pd.MultiIndex.from_product(levels, names=["parameter", "part"])
        values = parts(estimate.joint, self.point[1]), parts(estimate.draws, self.draws[1])
        return with_uncertainty(*values, index, ci_prob)

    @cached_property
    def model(self) -> Model:
        """An ordinary model with these covariates as fixed effects, for prediction and simulation."""
        frem, table = self.frem, self.frem.covariates
        base = _with_intercepts(frem.start.with_only_effects(frem.own_effects), frem.parameters)
        model = with_terms(base, frem.parameters, [table.terms[k] for k in self.terms])
        values = self.values(model, frem.estimate.joint, frem.estimate.values)
        fixed = {name: frem.start.values[name] for name in frem.start.fixed if name in base.values}
        return model.with_values(**fixed).with_values(**{k: float(v) for k, v in values.items()})

    def values(self, model: Model, joint: Normal, full: np.ndarray) -> dict[str, Any]:
        """The numbers of ``model``, from a joint normal and the full model's, over any leading axes."""
        frem, size = self.frem, len(self.frem.parameters)
        slopes, left = self.regression(joint)
        centres = joint.mean[..., :size] - np.matvec(slopes, joint.mean[..., size + self.columns])
        known = dict(zip(frem.start.values, np.moveaxis(full, -1, 0), strict=True))
        values = {name: known[name] for name in model.values if name in known}
        sd = np.sqrt(np.diagonal(left, 0, -2, -1))
        names = coefficient_names(model, len(self.terms), frem.parameters)
        for i, name in enumerate(frem.parameters):
            values[model.flat_name(name)] = model.parameters[name].scale_of_typical.natural(
                centres[..., i]
            )
            values[model.flat_name(name, "omega")] = sd[..., i]
            values |= {flat: slopes[..., i, k] for k, flat in enumerate(names[i])}
        for pair in model.correlations:
            inside = [frem.parameters.index(name) for name in pair if name in frem.parameters]
            flat = correlation_name(model, pair)
            if len(inside) == 2:
                values[flat] = left[..., inside[0], inside[1]] / sd[..., inside].prod(axis=-1)
            elif inside:
                # The covariance with a parameter outside the FREM is the same under any subset.
                values[flat] = (
                    known[flat]
                    * known[model.flat_name(frem.parameters[inside[0]], "omega")]
                    / sd[..., inside[0]]
                )
        return values

    def _shown(self, slopes: np.ndarray) -> np.ndarray:
        return np.where(self._independence[1], np.nan, slopes)

    def __repr__(self) -> str:
        return f"Coefficients\n{self.coefficients}\n\nUnexplained covariance\n{self.omega}"
