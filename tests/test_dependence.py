"""Observations and occasions that depend on each other, and mixtures as observation models."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import nlme_pymc as nl
from tests import studies
from tests.own_models import by_quadrature

TIMES = np.array([0, 0.5, 2, 3, 3.5, 6])


def visits(n, **columns):
    frame = pd.DataFrame({"ID": np.repeat(np.arange(n), 6), "TIME": np.tile(TIMES, n), "DV": 0.0})
    return frame.assign(**{name: np.tile(values, n) for name, values in columns.items()})


def level(a):
    return {"y": a, "w": 2 * a}


def check_against_a_normal(model, frame, moments, **options):
    """Simulations have these moments, and a fit to one of them reaches the closed form's optimum."""
    design, (mean, covariance) = nl.Data(frame, **options), moments(model.values)
    draws = nl.simulate(model, design, draws=200, random_seed=1).DV.to_numpy().reshape(-1, 6)
    error = np.sqrt((covariance**2 + np.outer(*[covariance.diagonal()] * 2)) / len(draws))
    assert (abs(np.cov(draws.T) - covariance) < 4 * error).all()
    assert (abs(draws.mean(axis=0) - mean) < 4 * np.sqrt(covariance.diagonal() / len(draws))).all()
    observed = draws[: design.n_subjects]
    fit = studies.fit(model, design.with_observations(observed.ravel()))

    def minus2ll(values):
        return (
            -2
            * stats.multivariate_normal(*moments(values), allow_singular=True)
            .logpdf(observed)
            .sum()
        )

    assert fit.converged and fit.likelihood().mc_error < 0.05
    assert fit.likelihood().minus2ll == pytest.approx(minus2ll(fit.estimates), abs=0.15)
    assert minus2ll(fit.estimates) < studies.optimum(minus2ll, fit.estimates)[1] + 0.1


def test_autocorrelated_errors():
    def moments(v):
        errors = v["sigma_add_y"] ** 2 * np.exp(-abs(TIMES[:, None] - TIMES) / v["tau_y"])
        return np.full(6, v["a_pop"]), v["omega_a"] ** 2 + errors

    model = nl.Model(
        level, {"a": nl.normal(5, omega=1)}, {"y": nl.error(add=1, correlation_time=1.5)}
    )
    check_against_a_normal(model, visits(80), moments)


def test_errors_correlated_between_endpoints_in_either_order_and_unpaired():
    kinds, times = np.array([1, 2, 2, 1, 2, 1]), np.array([0, 0, 1, 1, 2, 3])

    def moments(v):
        spread = np.where(kinds == 1, v["sigma_add_y"], v["sigma_add_w"])
        correlation = np.where(np.eye(6), 1, v["corr_y_w"] * (times[:, None] == times))
        between = v["omega_a"] ** 2 * np.outer(kinds, kinds)
        return kinds * v["a_pop"], between + correlation * np.outer(spread, spread)

    errors = {"w": nl.error(add=2, correlated_with="y", correlation=-0.6), "y": nl.error(add=1)}
    model = nl.Model(level, {"a": nl.normal(5, omega=1)}, errors)
    check_against_a_normal(
        model, visits(80, DVID=kinds, TIME=times), moments, endpoints={1: "y", 2: "w"}
    )


def test_correlated_occasion_effects():
    occasions, times = np.repeat([1, 2], 3), np.arange(6.0)
    design = np.column_stack([np.ones(6), times])

    def moments(v):
        spread, rho = np.array([v["iov_a"], v["iov_b"]]), v["corr_iov_a_b"]
        within = design @ (np.outer(spread, spread) * [[1, rho], [rho, 1]]) @ design.T
        rest = v["omega_a"] ** 2 + v["sigma_add_y"] ** 2 * np.eye(6)
        return design @ [v["a_pop"], v["b_pop"]], within * (occasions[:, None] == occasions) + rest

    model = studies.line_model(a=nl.normal(8, omega=1, iov=2), b=nl.normal(1, omega=0, iov=1))
    model = model.with_correlation("a", "b", occasions=True).with_values(corr_iov_b_a=-0.6)
    check_against_a_normal(model, visits(80, OCC=occasions, TIME=times), moments)


def nothing():
    return {}


def chain(odds, persistence, previous):
    return pm.Bernoulli.dist(logit_p=odds + persistence * previous)


MARKOV = nl.Model(
    nothing,
    {"odds": nl.normal(-1.5, omega=0.5), "persistence": nl.normal(3, omega=0)},
    {"y": chain},
)


def test_a_markov_chain_is_fitted_and_simulated_from_its_own_draws():
    rng, states = np.random.default_rng(0), np.zeros((150, 7))
    odds = rng.normal(-1.5, 0.7, 150)
    for k in range(6):
        states[:, k + 1] = rng.random(150) < special.expit(odds + 2.5 * states[:, k])
    frame = visits(150).assign(DV=states[:, 1:].ravel())
    fit = studies.fit(MARKOV, nl.Data(frame))
    before, signs = states[:, :-1].reshape(-1, 1), 2 * frame[["DV"]].to_numpy() - 1

    def minus2ll(v):
        centre = v["odds_pop"] + v["persistence_pop"] * before
        return by_quadrature(
            frame, lambda z: special.log_expit(signs * (centre + v["omega_odds"] * z))
        )

    assert (
        fit.converged
        and minus2ll(fit.estimates) < studies.optimum(minus2ll, fit.estimates)[1] + 0.1
    )

    v, (z, weights) = fit.estimates, special.roots_hermitenorm(40)
    up, stay = special.expit(v["odds_pop"] + v["omega_odds"] * z + [[0], [v["persistence_pop"]]])
    share, expected = up, 0.0
    for _ in range(5):
        expected += ((1 - share) * up + share * (1 - stay)) @ weights / weights.sum()
        share = (1 - share) * up + share * stay
    design = nl.design((), times=TIMES, subjects=150)
    drawn = nl.simulate(fit, design, draws=100, random_seed=1).DV.to_numpy().reshape(-1, 6)
    changes = abs(np.diff(drawn)).sum(axis=1)
    assert changes.mean() == pytest.approx(expected, abs=4 * changes.std() / np.sqrt(len(changes)))


def test_the_first_previous_value_is_the_arguments_default():
    def walk(drift, t, previous_time, previous=10.0):
        return pm.Normal.dist(previous + drift * (t - previous_time), 1)

    model = nl.Model(nothing, {"drift": nl.fixed(2)}, {"y": walk})
    data = nl.Data(studies.table("ID TIME DV;1 1 11;1 3 14;2 0 9;2 1 12"))
    np.testing.assert_allclose(nl.predict(model, data).PRED, [10, 15, 10, 11])


def with_outliers(y, share, narrow):
    return pm.NormalMixture.dist([1 - share, share], mu=y, sigma=[narrow, 5 * narrow])


def two_families(y, share, narrow):
    return pm.Mixture.dist(
        [1 - share, share], [pm.Normal.dist(y, narrow), pm.Normal.dist(y, 5 * narrow)]
    )


@pytest.mark.parametrize("observation", [with_outliers, two_families])
def test_a_mixture_distribution_is_an_observation_model(observation):
    parameters = {
        "a": nl.normal(5, omega=1),
        "share": nl.logitnormal(0.2, omega=0),
        "narrow": nl.lognormal(0.5, omega=0),
    }
    model, design = nl.Model(level, parameters, {"y": observation}), nl.Data(visits(80))
    rows = nl.simulate(model, design, draws=100, random_seed=1)
    far = 0.8 * 2 * stats.norm.sf(3) + 0.2 * 2 * stats.norm.sf(0.6)
    assert (abs(rows.DV - rows.IPRED) > 1.5).mean() == pytest.approx(
        far, abs=4 * np.sqrt(far / len(rows))
    )
    frame = visits(80).assign(DV=rows.DV.to_numpy()[:480])
    fit = studies.fit(model, nl.Data(frame))

    def minus2ll(v):
        def log_density(z):
            gap, share = frame[["DV"]].to_numpy() - v["a_pop"] - v["omega_a"] * z, v["share_pop"]
            narrow, wide = (stats.norm.pdf(gap, 0, k * v["narrow_pop"]) for k in (1, 5))
            return np.log((1 - share) * narrow + share * wide)

        return by_quadrature(frame, log_density)

    assert (
        fit.converged
        and minus2ll(fit.estimates) < studies.optimum(minus2ll, fit.estimates)[1] + 0.1
    )


def fitted(errors, text):
    return studies.fit(nl.Model(level, {"a": nl.normal(1)}, errors), nl.Data(studies.table(text)))


@pytest.mark.parametrize(
    ("errors", "text", "message"),
    [
        (
            {"y": nl.error(add=1, correlation_time=1)},
            "ID TIME DV;1 0 1;1 0 2",
            "Row 1: .*same time",
        ),
        (
            {"y": nl.error(add=1, correlation_time=1)},
            "ID TIME DV CENS;1 0 1 1;1 1 2 0",
            "Row 0: .*censored",
        ),
        ({"y": nl.error(add=1, correlated_with="x")}, "", "'x', which is not an endpoint"),
        (
            {"y": nl.error(add=1, correlated_with="w"), "w": nl.error(add=1, correlated_with="y")},
            "",
            "circle",
        ),
    ],
)
def test_mistakes_are_named(errors, text, message):
    with pytest.raises(ValueError, match=message):
        fitted(errors, text)
