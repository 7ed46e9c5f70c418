"""NPDE and CWRES for long records, against dense algebra."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import nlme_pymc as nl
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.model.population import Population
from nlme_pymc.results.npde import npde
from nlme_pymc.results.residuals import inverse_root
from tests import studies
from tests.studies import evaluate

LINES = studies.line_model().with_values(
    a_pop=10, b_pop=2, omega_a=2.0, omega_b=0.5, sigma_add_y=0.8
)


def lines(n, count):
    times = np.linspace(0, 4, count)
    return studies.line_frame(n=n, corr=0, effect=0, times=times), times


@pytest.mark.parametrize("count", [1, 4, 150, 700])
def test_a_linear_models_residuals_are_those_of_its_exact_covariance(count):
    frame, times = lines(1400 // max(count, 4), count)
    table = evaluate(LINES, nl.Data(frame)).predictions()
    covariance = 4 + 0.25 * np.outer(times, times) + 0.64 * np.eye(count)
    gaps = frame.DV.to_numpy().reshape(-1, count) - 10 - 2 * times
    values, axes = linalg.eigh(covariance)
    np.testing.assert_allclose(table.CWRES, (gaps @ axes / values**0.5 @ axes.T).ravel(), atol=1e-6)
    exact = linalg.solve_triangular(linalg.cholesky(covariance, lower=True), gaps.T, lower=True)
    # A rank among 500 has an error of 0.06 to 0.1, and the pilot's factor adds as much at most.
    assert np.std(table.NPDE - exact.T.ravel()) < np.hypot(0.1, 0.1)


@pytest.mark.parametrize("rank", [0, 3, 40])
def test_the_inverse_root_holds_for_very_unequal_variances(rank):
    rng = np.random.default_rng(0)
    variances, values = np.exp(rng.normal(0, 3, (2, 30))), rng.normal(size=(2, 30))
    loadings = rng.normal(size=(2, 30, rank))
    for found, d, u, y in zip(
        inverse_root(variances, loadings, values), variances, loadings, values
    ):
        exact = linalg.solve(linalg.sqrtm(np.diag(d) + u @ u.T), y)
        np.testing.assert_allclose(found, exact, atol=1e-6 * abs(exact).max())


def test_5000_samples_give_independent_normal_residuals_in_little_memory():
    model = studies.bolus_model(10, 1, nl.error(add=0.3)).with_values(omega_V=0.3, omega_CL=0.3)
    design = nl.design(nl.Dose(100), times=np.linspace(0.1, 24, 5000), subjects=2)
    fit = evaluate(model, design.with_observations(nl.simulate(model, design, random_seed=1).DV))
    tracemalloc.start()
    table = fit.predictions()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000**2 * 8
    for own in (table.NPDE, table.CWRES):
        assert stats.kstest(own, "norm").pvalue > 0.001
        assert abs(own.autocorr()) < 3.5 / np.sqrt(len(own))


def test_npde_is_standard_normal_with_a_random_effect_for_each_sample():
    rng, i = np.random.default_rng(0), np.repeat(np.arange(40), 60)
    values = 10 + rng.normal(0, 2, 40)[i] + rng.normal(0, np.hypot(3, 0.8), len(i))
    frame = pd.DataFrame({"ID": i, "TIME": 0.0, "OCC": np.tile(np.arange(60), 40), "DV": values})
    population = Population(LINES.with_values(iov_a=3), nl.Data(frame))
    found = npde(CompiledModel(population), population.distribution(population.start), rng)
    assert abs(found.std() - 1) < 3.5 / np.sqrt(2 * len(found))


def test_undefined_replicates_are_left_out_of_the_ranks():
    def root(t, a):
        return {"y": a**0.5}

    rng = np.random.default_rng(0)
    levels = stats.truncnorm(-1, np.inf, loc=1).rvs(500, random_state=rng) ** 0.5
    frame = pd.DataFrame({"ID": range(500), "TIME": 0, "DV": rng.normal(levels, 0.1)})
    model = nl.Model(root, {"a": nl.normal(1, omega=1)}, {"y": nl.error(add=0.1)})
    population = Population(model, nl.Data(frame))
    found = npde(CompiledModel(population), population.distribution(population.start), rng)
    assert stats.kstest(found, "norm").pvalue > 0.001


def test_replicates_respect_a_limit_that_truncates():
    rng, limits = np.random.default_rng(0), np.tile([10.0, 14.0], 400)
    means = np.repeat(rng.normal(10, 2, 400), 2)
    values = stats.truncnorm((limits - means) / 0.8, np.inf, means, 0.8).rvs(random_state=rng)
    frame = pd.DataFrame({"ID": np.arange(800) // 2, "TIME": 0, "DV": values, "LIMIT": limits})
    fit = evaluate(LINES, nl.Data(frame, limit_means="truncation"))
    table = fit.predictions()
    assert stats.kstest(table.NPDE, "norm").pvalue > 0.001
    assert table.CWRES.isna().all()
    assert stats.ks_2samp(nl.simulate(fit, random_seed=1).DV[::2], values[::2]).pvalue > 0.001


def test_a_shifted_model_shows_in_long_records():
    frame, times = lines(3, 600)
    frame["DV"] += np.tile(0.8 * np.sin(6 * times), 3)
    found = evaluate(LINES, nl.Data(frame)).predictions().NPDE
    assert np.corrcoef(found, np.tile(np.sin(6 * times), 3))[0, 1] > 0.4
