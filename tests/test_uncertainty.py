"""Sandwich errors, profiles and SIR against closed forms, and their use in simulations and files."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import nlme_pymc as nl
from tests import studies

FRAME = studies.line_frame(n=40, corr=0, effect=0)
QUIET = {"random_seed": 1, "progressbar": False}


@pytest.fixture(scope="module")
def fit():
    return studies.fit(studies.line_model(), nl.Data(FRAME))


def by_subject(frame, values):
    """Log-likelihoods of straight lines with four samples each."""
    a, b, omega_a, omega_b, sigma = values
    design = np.column_stack([np.ones(4), frame.TIME[:4]])
    covariance = design * [omega_a**2, omega_b**2] @ design.T + sigma**2 * np.eye(4)
    normal = stats.multivariate_normal(design @ [a, b], covariance)
    return normal.logpdf(frame.DV.to_numpy().reshape(-1, 4))


def slopes(function, values):
    return np.array([function(values + h) - function(values - h) for h in 1e-4 * np.eye(5)]) / 2e-4


def test_sandwich_errors_are_hubers():
    shifts = np.random.default_rng(1).exponential(size=200) ** 2
    frame = studies.line_frame(n=200, corr=0, effect=0)
    frame["DV"] += shifts[frame.ID - 1]
    fit = studies.fit(studies.line_model(), nl.Data(frame))

    def scores(values):
        return slopes(lambda v: by_subject(frame, v), values)

    values = fit.estimates.to_numpy()
    outer = np.linalg.inv(slopes(lambda v: scores(v).sum(axis=1), values))
    huber = np.sqrt(np.diagonal(outer @ scores(values) @ scores(values).T @ outer) * 200 / 195)
    found = fit.summary(method="sandwich").se
    np.testing.assert_allclose(found, huber, rtol=0.03)
    assert found.omega_a > 1.5 * fit.standard_errors.omega_a


def test_a_profiles_ends_are_where_the_likelihood_ratio_test_rejects(fit):
    values, ends = fit.estimates.to_numpy(), fit.uncertainty("profile").intervals()
    best = by_subject(FRAME, values).sum()
    for k, pair in enumerate(ends.to_numpy()):
        for end in pair:
            held = optimize.minimize(
                lambda rest, k=k, end=end: -by_subject(FRAME, np.insert(rest, k, end)).sum(),
                np.delete(values, k),
            )
            assert np.sqrt(2 * (held.fun + best)) == pytest.approx(1.96, abs=0.05)


def test_a_profile_of_a_variance_that_may_be_zero_ends_there():
    frame = studies.line_frame(n=30, omega=(2.0, 0.05), corr=0, effect=0)
    ends = studies.fit(studies.line_model(), nl.Data(frame)).summary(method="profile")
    assert ends.lower.omega_b == 0 and 0.05 < ends.upper.omega_b < 0.5


def test_sir_gives_the_normalised_likelihood():
    frame = studies.line_frame(n=12, corr=0, effect=0)
    model = studies.line_model().fix(b_pop=2, omega_b=0.5, sigma_add_y=0.8)
    found = studies.fit(model, nl.Data(frame)).uncertainty("sir")
    a, omega = np.linspace(6, 14, 41), np.linspace(0.3, 8, 78)
    logs = np.array([[by_subject(frame, [x, 2, s, 0.5, 0.8]).sum() for s in omega] for x in a])
    weights = np.exp(logs - logs.max())
    drawn = found.population.natural(found.draw(2000, np.random.default_rng(0)))
    drawn = pd.DataFrame(drawn, columns=found.population.names)
    for name, grid, axis in (("a_pop", a, 1), ("omega_a", omega, 0)):
        shares = weights.sum(axis) / weights.sum()
        spread = np.sqrt(shares @ (grid - shares @ grid) ** 2)
        # The draws are worth at least 500 independent ones.
        assert drawn[name].mean() == pytest.approx(shares @ grid, abs=4 * spread / np.sqrt(500))
        assert found.standard_errors[name] == pytest.approx(spread, rel=4 / np.sqrt(500))


def test_errors_under_censoring_vary_with_the_seed_as_little_as_they_say():
    frame = studies.bolus_frame(0, n=60)
    frame = frame.assign(CENS=(frame.DV < 3).astype(int), DV=frame.DV.clip(lower=3))
    tables = [
        studies.fit(studies.bolus_model(10, 1), nl.Data(frame), s).summary() for s in range(5)
    ]
    errors, noise = (pd.concat([t[k] for t in tables], axis=1) for k in ("se", "se_mc_error"))
    assert (noise.to_numpy() < 0.03 * errors.to_numpy()).all()
    assert (errors.max(axis=1) < 1.1 * errors.min(axis=1)).all()


def product(t, a, b, slope):
    return {"rate": a * b * (1 + slope * t)}


def test_a_product_is_named_as_unidentified_in_a_model_of_counts():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"ID": np.repeat(np.arange(80), 4), "TIME": np.tile(np.arange(4.0), 80)})
    frame["DV"] = rng.poisson(3 * np.exp(rng.normal(0, 0.4, 80))[frame.ID] * (1 + frame.TIME / 2))
    parameters = {
        "a": nl.lognormal(2, omega=0.4),
        "b": nl.lognormal(1, omega=0),
        "slope": nl.lognormal(0.4, omega=0),
    }
    model = nl.Model(product, parameters, {"rate": nl.counts()})
    for seed in range(3):
        assert studies.fit(model, nl.Data(frame), seed).unidentified == ["a_pop", "b_pop"]


@pytest.mark.parametrize("method", ["importance", "sandwich", "profile", "sir", "bootstrap"])
def test_a_simulation_spreads_as_the_method_says(fit, method):
    source = nl.bootstrap(fit, draws=30, **QUIET) if method == "bootstrap" else method
    expected = source.summary() if method == "bootstrap" else fit.summary(method=method)
    rows = nl.simulate(
        fit, draws=800, uncertainty=source, variability=False, residual=False, random_seed=1
    )
    intercepts = rows.query("ID == 1 and TIME == 0").DV
    assert intercepts.std() == pytest.approx(expected.se.a_pop, rel=4 / np.sqrt(2 * 800))


def test_a_bootstrap_opens_as_it_was_saved(fit, tmp_path):
    resampled = nl.bootstrap(fit, draws=5, **QUIET)
    again = nl.load(resampled.save(tmp_path / "bootstrap.nc"), studies.line)
    pd.testing.assert_frame_equal(again.summary(), resampled.summary())
    options = {"draws": 3, "random_seed": 1}
    pd.testing.assert_frame_equal(
        nl.simulate(again.fit, uncertainty=again, **options),
        nl.simulate(fit, uncertainty=resampled, **options),
    )


def test_another_models_bootstrap_and_an_unknown_method_are_refused(fit):
    other = studies.fit(fit.model.with_effects(a=nl.linear("X")), fit.data)
    with pytest.raises(ValueError, match="of another model"):
        nl.simulate(other, uncertainty=nl.bootstrap(fit, draws=3, **QUIET))
    with pytest.raises(ValueError, match="must be one of"):
        nl.simulate(fit, uncertainty="robust")


@pytest.mark.parametrize("method", ["sandwich", "profile", "sir"])
def test_every_method_agrees_on_a_frem_of_a_true_model(method):
    fit = studies.fit(studies.line_model(), nl.Data(studies.line_frame(n=150)))
    usual, other = (
        nl.frem(fit, [nl.linear("X")], method=each, **QUIET).full.summary().se
        for each in ("importance", method)
    )
    # Sandwich errors of variances scatter by about the root of 3.5 / n.
    np.testing.assert_allclose(other, usual, rtol=2 * np.sqrt(3.5 / 150))
    assert not np.allclose(other, usual, rtol=1e-3)
