import numpy as np
import pymc as pm
import pytest
from scipy import stats

import nlme_pymc as nl
from nlme_pymc.engine.study import Study
from nlme_pymc.model.population import Population
from tests import studies
from tests.studies import AGE, SEX, WT


def conditional_logp(model, names, point):
    """The log densities of the named variables, at a point on the natural scales."""
    symbols = {rv: rv.type(name=rv.name) for rv in model.free_RVs}
    values = symbols | {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    terms = pm.logprob.conditional_logp(values)
    inputs = {symbol: point[symbol.name] for symbol in symbols.values()}
    options = {"mode": "FAST_COMPILE", "on_unused_input": "ignore"}
    return [terms[values[model[name]]].sum().eval(inputs, **options) for name in names]


def test_the_log_density_is_the_engines_with_covariates():
    data = nl.datasets.warfarin().select("cp")
    model = studies.warfarin_model().with_effects(V=WT, CL=[AGE, SEX]).with_correlation("V", "CL")
    model = model.with_values(beta_V_WT=0.9, beta_CL_AGE=0.3, beta_CL_SEX_0=-0.2, corr_V_CL=0.4)
    population = Population(model, data)
    prior = population.prior(population.start)
    x = prior.means.copy()
    x[:, :4] += np.random.default_rng(0).normal(0, 0.2, (32, 4))
    point = population.model.values | {"phi": x[:, :4]}
    point["corr_V_CL_chol"] = np.linalg.cholesky([[1, 0.4], [0.4, 1]])
    of_effects, of_data = conditional_logp(nl.to_pymc(model, data), ["phi", "cp"], point)
    engine = Study(population).evaluate(x, np.arange(32), prior.segments)[0].sum()
    assert of_data == pytest.approx(engine, rel=1e-10)
    eta = (x - prior.means)[:, :4]
    assert of_effects == pytest.approx(
        stats.multivariate_normal(cov=prior.covariance).logpdf(eta).sum()
    )
