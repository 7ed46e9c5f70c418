import pickle

import arviz as az
import numpy as np
import pymc as pm
import pytest

import nlme_pymc as nl
from tests import studies
from tests.studies import table

FRAME = studies.line_frame()
LINES = studies.line_model().with_effects(a=nl.linear("X", ref=0)).with_correlation("a", "b")


@pytest.fixture(scope="module")
def lines():
    return studies.fit(LINES, nl.Data(FRAME))


def test_a_linear_model_reaches_its_closed_form_optimum(lines):
    best, minus2ll = studies.optimum(lambda v: studies.line_minus2ll(FRAME, v), lines.estimates)
    likelihood = lines.likelihood()
    assert lines.converged
    assert (abs(lines.estimates - best) < 0.05 * lines.standard_errors).all()
    assert abs(likelihood.minus2ll - minus2ll) < 4 * likelihood.mc_error < 0.5
    exact = studies.line_minus2ll(FRAME, lines.estimates)
    assert lines.likelihood("linearization").minus2ll == pytest.approx(exact, abs=1e-6)


def test_standard_errors_match_the_closed_form_curvature(lines):
    steps = np.diag(0.01 * lines.standard_errors)

    def at(move):
        return studies.line_minus2ll(FRAME, lines.estimates + move) / 2

    hessian = [[at(a + b) - at(a - b) - at(b - a) + at(-a - b) for a in steps] for b in steps]
    exact = np.sqrt(np.diag(np.linalg.inv(hessian))) * 2 * np.diag(steps)
    np.testing.assert_allclose(lines.uncertainty("importance").standard_errors, exact, rtol=0.03)
    # The expected information differs from the observed by terms of order 1 / sqrt(N).
    np.testing.assert_allclose(lines.standard_errors, exact, rtol=1 / np.sqrt(60))


def test_conditional_draws_and_modes_are_the_exact_gaussian_ones(lines):
    means, omega, design = studies.line_moments(FRAME, lines.estimates)
    variance = lines.estimates["sigma_add_y"] ** 2
    covariance = np.linalg.inv(design.T @ design / variance + np.linalg.inv(omega))
    residuals = FRAME.DV.to_numpy().reshape(60, -1) - means @ design.T
    centres = means + residuals @ design @ covariance / variance
    np.testing.assert_allclose(lines.modes[["a", "b"]], centres, atol=1e-4)
    posterior = lines.idata.posterior.to_dataset()
    for k, name in enumerate("ab"):
        draws = posterior[name]
        z = (draws.mean(["chain", "draw"]) - centres[:, k]) / az.mcse(posterior)[name]
        assert float((z**2).mean()) < 1 + 4 * np.sqrt(2 / 60)
        ratios = ((draws - centres[:, k]) ** 2).mean(["chain", "draw"]) / covariance[k, k]
        assert abs(ratios.mean() - 1) < 4 * ratios.std() / np.sqrt(60)
    shrinkage = 1 - (centres - means).std(axis=0, ddof=1) / np.sqrt(np.diag(omega))
    np.testing.assert_allclose(lines.shrinkage, shrinkage, atol=1e-4)


def test_criteria_count_the_free_numbers(lines):
    likelihood = lines.likelihood()
    assert likelihood.aic - likelihood.minus2ll == pytest.approx(14)
    assert likelihood.bic - likelihood.minus2ll == pytest.approx(7 * np.log(60))
    assert likelihood.bicc - likelihood.minus2ll == pytest.approx(4 * np.log(60) + 3 * np.log(240))


@pytest.mark.parametrize(
    "frozen",
    [{"omega_a": 1.0}, {"corr_a_b": -0.3}, {"b_pop": 2.3, "beta_a_X": 1, "sigma_add_y": 1}],
)
def test_fixed_values_stay_and_the_rest_reach_the_constrained_optimum(frozen):
    fit = studies.fit(LINES.fix(**frozen), nl.Data(FRAME))
    free = fit.estimates.drop(list(frozen))
    _, minus2ll = studies.optimum(lambda v: studies.line_minus2ll(FRAME, v | frozen), free)
    assert fit.estimates[list(frozen)].to_dict() == frozen
    assert studies.line_minus2ll(FRAME, fit.estimates) - minus2ll < 0.02
    assert fit.summary().note[list(frozen)].eq("fixed").all()


def test_the_monte_carlo_error_covers_the_distance_to_quadrature():
    frame = studies.bolus_frame(1, n=40)
    model = studies.bolus_model(10, 1).with_values(omega_V=0.3, omega_CL=0.3)
    exact = studies.bolus_minus2ll(frame, model.values, nodes=161)
    results = [studies.evaluate(model, nl.Data(frame), seed).likelihood() for seed in range(8)]
    z = np.array([(result.minus2ll - exact) / result.mc_error for result in results])
    assert np.mean(z**2) < 1 + 4 * np.sqrt(2 / 8)
    assert max(result.mc_error for result in results) < 0.2


def test_conditional_draws_agree_with_pm_sample(warfarin_fit):
    v, rows = warfarin_fit.estimates, warfarin_fit.data.observations
    rows, names = rows[rows.subject.isin([2, 20])], ["Tlag", "ka", "V", "CL"]
    owner = (rows.subject == 20).to_numpy(int)
    dose = warfarin_fit.data.records.groupby("subject").amt.sum()[rows.subject].to_numpy()
    with pm.Model():
        eta = [pm.Normal(f"eta_{n}", 0, v[f"omega_{n}"], shape=2) for n in names]
        lag, ka, V, CL = (v[f"{n}_pop"] * pm.math.exp(e)[owner] for n, e in zip(names, eta))
        since, k = pm.math.maximum(rows.time.to_numpy() - lag, 0), CL / V
        f = dose * ka / V / (ka - k) * (pm.math.exp(-k * since) - pm.math.exp(-ka * since))
        pm.Normal("y", f, v.sigma_add_cp + v.sigma_prop_cp * f, observed=rows.dv.to_numpy())
        options = {"chains": 2, "cores": 1, "target_accept": 0.9, "random_seed": 1, "quiet": True}
        theirs = pm.sample(1500, nuts_sampler="pymc", **options).posterior.to_dataset()
    ours = warfarin_fit.idata.posterior.to_dataset().isel(subject=[2, 20])[list(theirs)]
    for statistic, method in (("mean", "mean"), ("std", "sd")):
        errors = [az.mcse(draws, method=method) for draws in (ours, theirs)]
        values = [getattr(draws, statistic)(["chain", "draw"]) for draws in (ours, theirs)]
        for name in theirs:
            error = np.hypot(*(e[name].values for e in errors))
            assert (abs(values[0][name].values - values[1][name].values) < 4 * error).all()


def test_arviz_works_on_idata(phenobarbital_fit):
    idata = phenobarbital_fit.idata
    assert idata.posterior["V"].dims == ("chain", "draw", "subject")
    assert "V_pop" not in idata.posterior
    assert len(az.summary(idata, var_names=["V"])) == 59
    assert float(az.rhat(idata)["CL"].max()) < 1.05
    assert az.plot_forest(idata, var_names=["eta_V"], combined=True).viz["figure"].item().axes


def test_a_fit_survives_pickling_and_prints(phenobarbital_fit):
    text = repr(phenobarbital_fit)
    assert "59 subjects and 155 observations: converged" in text
    assert repr(pickle.loads(pickle.dumps(phenobarbital_fit))) == text


def test_evaluate_estimates_nothing():
    result = studies.evaluate(LINES, nl.Data(FRAME))
    assert result.estimates.to_dict() == LINES.values
    assert result.converged is None


def test_a_fit_that_runs_out_of_budget_says_so():
    model = studies.bolus_model(1e4, 1e-5).fix(omega_V=0.01, omega_CL=0.01)
    with pytest.warns(nl.ConvergenceWarning, match="did not converge"):
        fit = studies.fit(model, nl.datasets.phenobarbital(), max_iterations=1)
    assert fit.converged is False
    assert "NOT CONVERGED" in repr(fit)


def test_a_zero_prediction_with_proportional_error_is_named_before_fitting():
    model = nl.Model(
        nl.pk.oral_1cpt, studies.warfarin_model().parameters, {"cp": nl.error(prop=0.1)}
    )
    data = nl.Data(table("ID TIME AMT DV;7 0 4 .;7 0 . 0.74;7 2 . 3"))
    with pytest.raises(ValueError, match=r"row 1 \(subject 7, time 0.*DV is 0.74.*additive part"):
        studies.fit(model, data)


def test_the_progress_bar_goes_to_stderr(capsys):
    nl.fit(LINES, nl.Data(FRAME), random_seed=1)
    captured = capsys.readouterr()
    assert (captured.out, "Fitting" in captured.err) == ("", True)
