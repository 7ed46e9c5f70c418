"""FREM in PyMC: one LKJ prior and one multivariate normal over covariates and parameters.

The normal is written as the covariates' margin times the parameters' regression on them, so that
the observed covariates can be observed.
"""

import warnings
from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.exceptions import ImputationWarning

from nlme_pymc.bayes.declaration import starting_at
from nlme_pymc.bayes.theta import Theta
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.covariates.frem.result import Frem
from nlme_pymc.model import graph
from nlme_pymc.model.population import Population
from nlme_pymc.results.fit import Fit
from nlme_pymc.results.fitting import evaluate


def marginal_fit(frem: Frem) -> Fit:
    """The model without the FREM's effects and correlations, at its marginal estimates."""
    start, inside = frem.start, set(frem.parameters)
    model = start.with_only_effects(frem.own_effects)._edited(correlations={})
    for block in start.blocks:
        if inside.isdisjoint(block):
            model = model.with_correlation(*block)
        elif outside := set(block) - inside:
            raise ValueError(
                f"{min(outside)} is correlated with the FREM's parameters. Add it to them."
            )
    model = model.with_values(**{k: v for k, v in start.values.items() if k in model.values})
    values = {k: v for k, v in frem.given().model.values.items() if k in model.values}
    fit = evaluate(
        model.with_values(**values), frem.data, random_seed=frem.estimate.seed, progressbar=False
    )
    return replace(fit, start=model, solution=replace(fit.solution, estimated=True))


def _declare_covariates(
    values: np.ndarray, noise: np.ndarray, mean: Tensor, root: Tensor
) -> Tensor:
    dims = ("subject", "covariate")
    if noise.any():
        if not noise.all():
            raise ValueError(
                "In PyMC, every covariate of a FREM has a measurement error, however small, or none "
                "does. A categorical one can have none, so with those leave out errors=."
            )
        prior = pm.MvNormal.dist(mean, chol=root, shape=values.shape)
        prior = starting_at(prior, np.nan_to_num(values))
        true = pm.modelcontext(None).register_rv(prior, "covariates", dims=dims)
        seen = np.nonzero(~np.isnan(values))
        pm.Normal("measured_covariates", true[seen], noise[seen[1]], observed=values[seen])
        return true
    with warnings.catch_warnings(category=ImputationWarning, action="ignore"):
        return pm.MvNormal(
            "covariates", mean, chol=root, dims=dims, observed=np.ma.masked_invalid(values)
        )


def declare_joint(
    frem: Frem,
    population: Population,
    theta: Theta,
    columns: list[Tensor],
    omega: Tensor,
    factor: Tensor,
) -> tuple[list[Tensor], Tensor]:
    """The means of each entry of ``x`` and the random entries' covariance, given the covariates.

    ``columns`` and ``omega`` are those without them, and ``factor`` is the Cholesky factor of the
    joint correlation matrix, covariates first. Covariates are standardised by their sample moments.
    """
    table, count = frem.covariates, len(frem.covariates.kept)
    values = table.values[:, table.kept]
    centre, spread = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
    names = [table.names[k] for k in table.kept]
    pm.modelcontext(None).add_coords(
        {"covariate": names} | dict.fromkeys(["joint", "joint_"], frem.parameters + names)
    )
    mean = pm.Normal("covariate_mean", 0.0, 1.0, dims="covariate")
    sd = pm.LogNormal("covariate_sd", 0.0, 0.5, dims="covariate")
    entries = [list(population.model.parameters).index(name) for name in frem.parameters]
    rows, intercepts = np.searchsorted(population.random, entries), population.intercepts(theta)
    typical = pt.stack([intercepts[k] for k in entries])
    joint = pt.concatenate([sd, pt.sqrt(omega[rows, rows])])[:, None] * factor
    own, noise = joint[:count, :count], np.sqrt(table.noise[table.kept]) / spread
    covariates = _declare_covariates((values - centre) / spread, noise, mean, own)
    natural = pt.concatenate([joint[count:], spread[:, None] * joint[:count]])
    pm.Deterministic("joint_mean", pt.concatenate([typical, centre + spread * mean]), dims="joint")
    pm.Deterministic("joint_covariance", natural @ natural.T, dims=("joint", "joint_"))
    slopes, left = graph.regression(joint @ joint.T, count + np.arange(len(rows)), np.arange(count))
    means = pt.stack([columns[k] for k in entries], axis=1)
    given, columns = graph.regression_mean(means, slopes, covariates - mean), [*columns]
    for j, k in enumerate(entries):
        columns[k] = given[:, j]
    return columns, omega[np.ix_(rows, rows)].set(left)
