"""Priors in a fit, against closed forms on straight lines."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import nlme_pymc as nl
from tests import studies

FRAME = studies.line_frame(n=20)
DATA, MODEL = nl.Data(FRAME), studies.line_model()


@pytest.mark.parametrize("method", ["linearization", "importance"])
def test_a_conjugate_prior_gives_the_closed_form(method):
    known = {"omega_a": 2, "omega_b": 0.5, "sigma_add_y": 0.8}
    fit = studies.fit(MODEL.fix(**known).with_priors(a_pop=pm.Normal.dist(8, 0.5)), DATA)
    _, omega, design = studies.line_moments(FRAME, fit.estimates)
    weights = design.T @ np.linalg.inv(design @ omega @ design.T + 0.64 * np.eye(4))
    covariance = np.linalg.inv(20 * weights @ design + np.diag([4, 0]))
    mean = covariance @ (weights @ FRAME.DV.to_numpy().reshape(20, 4).sum(axis=0) + [32, 0])
    table = fit.summary(method=method).loc[["a_pop", "b_pop"]]
    np.testing.assert_allclose(table.estimate, mean, rtol=1e-4)
    np.testing.assert_allclose(table.se, np.sqrt(covariance.diagonal()), rtol=1e-3)
    assert fit.likelihood().minus2ll == pytest.approx(
        studies.line_minus2ll(FRAME, fit.estimates), abs=0.02
    )
    assert fit.likelihood().penalty == pytest.approx(
        -2 * stats.norm.logpdf(mean[0], 8, 0.5), abs=0.01
    )
    assert table.note.tolist() == ["prior", ""] and "penalty" in repr(fit)


@pytest.mark.parametrize(
    ("name", "prior", "density"),
    [
        ("omega_a", pm.Normal.dist(0.5, 0.5), stats.truncnorm(-1, np.inf, 0.5, 0.5)),
        ("omega_b", pm.InverseGamma.dist(10, 10), stats.invgamma(10, scale=10)),
        ("corr_a_b", pm.Normal.dist(-0.5, 0.3), stats.truncnorm(-5 / 3, 5, -0.5, 0.3)),
        ("sigma_add_y", pm.LogNormal.dist(0, 0.05), stats.lognorm(0.05)),
        ("beta_a_X", pm.StudentT.dist(4, mu=0, sigma=0.3), stats.t(4, 0, 0.3)),
        ("beta_a_X", pm.Gamma.dist(20, 40), stats.gamma(20, scale=1 / 40)),
    ],
)
def test_any_number_takes_a_prior_cut_to_its_range(name, prior, density):
    model = MODEL.with_correlation("a", "b").with_effects(a=nl.linear("X", ref=0))
    fit = studies.fit(model.with_priors(**{name: prior}), DATA)

    def objective(values):
        return studies.line_minus2ll(FRAME, values) - 2 * density.logpdf(values[name])

    assert fit.converged
    assert fit.likelihood().penalty == pytest.approx(-2 * density.logpdf(fit.estimates[name]))
    assert objective(fit.estimates) < studies.optimum(objective, fit.estimates)[1] + 0.02


def test_an_estimate_at_a_priors_end_is_a_boundary():
    fit = studies.fit(MODEL.with_priors(b_pop=pm.Uniform.dist(0, 1.5)), DATA)
    rest = fit.estimates.drop("b_pop")
    best = studies.optimum(
        lambda values: studies.line_minus2ll(FRAME, values | {"b_pop": 1.5}), rest
    )[1]
    assert fit.converged and fit.boundary == ["b_pop"] and fit.estimates["b_pop"] < 1.5
    assert studies.line_minus2ll(FRAME, fit.estimates) < best + 0.05


def test_a_search_compares_penalised_likelihoods_and_says_so():
    fit = studies.fit(MODEL.with_priors(omega_a=pm.LogNormal.dist(0, 0.2)), DATA)
    search = nl.scm(fit, {"a": nl.linear("X", ref=0)}, random_seed=1, progressbar=False)
    base, added = search.steps.iloc[0], search.steps.iloc[1]
    assert added.minus2ll == pytest.approx(
        studies.line_minus2ll(FRAME, search.model(1).values), abs=0.05
    )
    assert added.delta == pytest.approx(
        added.minus2ll + added.penalty - base.minus2ll - base.penalty
    )
    assert "plus the priors' penalty" in repr(search)
    assert nl.compare([fit, search.best]).penalty[0] == fit.likelihood().penalty


def test_pymc_gets_the_priors_cut_to_their_ranges():
    fit = studies.fit(MODEL.with_priors(omega_a=pm.Normal.dist(0.5, 1)), DATA)
    built = nl.to_pymc(fit, priors={"omega_b": pm.Laplace.dist(0, 1)}, quiet=True)
    found = [pm.logp(built[name], 0.7).eval(mode="FAST_COMPILE") for name in ("omega_a", "omega_b")]
    np.testing.assert_allclose(found, [stats.truncnorm.logpdf(0.7, -0.5, np.inf, 0.5), -0.7])


def test_a_prior_goes_with_its_number():
    model = MODEL.with_effects(a=nl.linear("X")).with_priors(
        beta_a_X=pm.Normal.dist(), a_pop=pm.Normal.dist()
    )
    assert list(model.without_effects().priors) == ["a_pop"]
    assert (
        list(model.fix("a_pop").priors)
        == list(model.with_priors(a_pop=None).priors)
        == ["beta_a_X"]
    )


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"c_pop": pm.Normal.dist()}, "no 'c_pop'"),
        ({"a_pop": 3.0}, "unnamed PyMC distribution"),
        ({"iov_a": pm.HalfNormal.dist()}, "not estimated"),
        ({"a_pop": pm.Poisson.dist(3)}, "one continuous number"),
        ({"a_pop": pm.Normal.dist(pm.Normal.dist())}, "random parameter"),
        ({"a_pop": pm.Normal.dist(0, -1)}, "no density"),
        ({"omega_a": pm.Uniform.dist(-2, -1)}, "lies between 0 and inf"),
    ],
)
def test_mistakes_are_named(priors, message):
    with pytest.raises((ValueError, TypeError), match=message):
        studies.fit(MODEL.with_priors(**priors), DATA)
