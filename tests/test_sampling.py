"""nl.sample against posteriors on a grid, and what ArviZ and a fit make of its draws."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import nlme_pymc as nl
from nlme_pymc.bayes import sampling
from nlme_pymc.bayes.hierarchy import declare_hierarchy
from nlme_pymc.bayes.target import Posterior
from tests import studies
from tests.test_features import FEATURES, fit_of

QUIET = {"random_seed": 1, "progressbar": False}
FRAME = studies.bolus_frame(3, n=10, times=(2, 14), omega=(0, 0.4))
PRIORS = {"V_pop": pm.LogNormal.dist(2.2, 0.1), "omega_CL": pm.HalfNormal.dist(0.3)}


@pytest.fixture(scope="module")
def fit():
    model = studies.bolus_model(10, 1).with_values(omega_V=0).fix(CL_pop=1, sigma_prop_cp=0.15)
    return studies.fit(model, nl.Data(FRAME))


@pytest.fixture(scope="module")
def idata(fit):
    return nl.sample(fit, priors=PRIORS, **QUIET)


def assert_moments(draws, grid, weights):
    mean = weights @ grid / weights.sum()
    spread = np.sqrt(weights @ (grid - mean) ** 2 / weights.sum())
    errors = [az.mcse(draws.values, method=method) for method in ("mean", "sd")]
    assert max(errors) < 0.04 * spread
    assert float(draws.mean()) == pytest.approx(mean, abs=4 * errors[0])
    assert float(draws.std()) == pytest.approx(spread, abs=4 * errors[1])


def test_the_posterior_is_that_by_quadrature(idata):
    V, omega, eta = np.linspace(7, 13, 61), np.linspace(0.05, 1.2, 116), np.linspace(-3, 3, 601)
    rows = FRAME.dropna()
    cp = (
        100 / V[:, None, None] * np.exp(-np.exp(eta)[:, None] / V[:, None, None] * rows.TIME.values)
    )
    given = stats.norm.pdf(rows.DV.values, cp, 0.15 * cp).reshape(61, 601, 10, 2).prod(axis=-1)
    normal = stats.norm.pdf(eta, 0, omega[:, None])
    marginal = normal @ given
    weights = marginal.prod(axis=-1) * stats.halfnorm.pdf(omega, scale=0.3)
    weights *= stats.lognorm.pdf(V, 0.1, scale=np.exp(2.2))[:, None]
    assert_moments(idata.posterior.V_pop, V, weights.sum(axis=1))
    assert_moments(idata.posterior.omega_CL, omega, weights.sum(axis=0))
    first = (weights / marginal[..., 0] @ normal * given[..., 0]).sum(axis=0)
    assert_moments(idata.posterior.CL.sel(subject=1), np.exp(eta), first)
    assert_moments(idata.posterior.eta_CL.sel(subject=1), eta, first)
    assert not idata.sample_stats.diverging.any()


def test_a_mixtures_posterior_is_the_closed_form():
    rng = np.random.default_rng(0)
    centres = 3.0 * (rng.random(30) < 0.3) + rng.normal(size=30)
    frame = pd.DataFrame({"ID": range(30), "TIME": 0.0, "DV": centres + rng.normal(0, 0.5, 30)})
    model = studies.line_model(b=nl.fixed(0)).with_effects(a=nl.latent("group"))
    model = model.with_values(beta_a_group_2=3).fix(a_pop=0, omega_a=1, sigma_add_y=0.5)
    prior = {"beta_a_group_2": pm.Normal.dist(3, 1)}
    posterior = nl.sample(studies.fit(model, nl.Data(frame)), priors=prior, **QUIET).posterior
    shift, share = np.linspace(0, 7, 141), np.linspace(0.005, 0.995, 100)
    second = share[:, None] * stats.norm.pdf(frame.DV.values, shift[:, None, None], 1.25**0.5)
    both = second + (1 - share[:, None]) * stats.norm.pdf(frame.DV.values, 0, 1.25**0.5)
    weights = both.prod(axis=-1) * stats.norm.pdf(shift, 3, 1)[:, None]
    assert_moments(posterior.beta_a_group_2, shift, weights.sum(axis=1))
    assert_moments(posterior.share_group_2, share, weights.sum(axis=0))
    exact = np.tensordot(weights, second / both) / weights.sum()
    found = posterior.group_index.mean(["chain", "draw"])
    np.testing.assert_allclose(found, exact, atol=4 * 0.5 / np.sqrt(1000))


def test_a_model_with_no_random_effects_has_the_conjugate_posterior():
    frame, flat = studies.line_frame(n=10), {k: nl.normal(1.0, omega=0) for k in "ab"}
    fit = studies.fit(studies.line_model(**flat).fix(b_pop=2, sigma_add_y=2), nl.Data(frame))
    draws = nl.sample(fit, priors={"a_pop": pm.Normal.dist(9, 0.5)}, **QUIET).posterior.a_pop
    grid, residuals = np.linspace(7, 13, 601), (frame.DV - 2 * frame.TIME).values
    logs = stats.norm.logpdf(residuals, grid[:, None], 2).sum(axis=1) + stats.norm.logpdf(
        grid, 9, 0.5
    )
    assert_moments(draws, grid, special.softmax(logs))


def kinds():
    return {
        "horseshoe": lambda: (fit_of("bound"), [nl.power("WT"), nl.linear("AGE")]),
        "changing": lambda: (with_changing_weight(), None),
        "block": lambda: (
            studies.fit(FEATURES["pymc"]().with_correlation("V", "CL"), fit_of("pymc").data),
            None,
        ),
        "frem": lambda: (nl.frem(with_gaps(), [nl.linear("X"), nl.linear("Z")], **QUIET), None),
    } | {name: lambda name=name: (fit_of(name), None) for name in FEATURES}


def with_changing_weight():
    frame = studies.bolus_frame(0, n=30, effect=0.75)
    frame["WT"] *= 1 + frame.TIME / 40
    model = studies.bolus_model(10, 1).with_effects(CL=[nl.proportional("WT"), nl.latent("group")])
    model = model.with_values(beta_CL_group_2=-0.3).fix(share_group_2=0.3)
    return studies.fit(model, nl.Data(frame))


def with_gaps():
    frame = studies.line_frame(n=30)
    return studies.fit(studies.line_model(), nl.Data(frame.assign(X=frame.X.where(frame.ID > 3))))


@pytest.mark.parametrize("kind", kinds())
def test_every_kind_of_model_has_its_gradient_and_to_pymcs_names(kind):
    (source, select), rng = kinds()[kind](), np.random.default_rng(0)
    hierarchy = declare_hierarchy(source, None, None, select, None, quiet=True)
    target = Posterior(hierarchy, sampling._particles(hierarchy, 1, rng), 3, 4, rng)
    position, direction = target.scales * rng.normal(size=(2, *target.start.shape)) / 2
    here, up, down = (target.at(target.start + position + h * direction) for h in (0, 1e-5, -1e-5))
    slopes = (up.log_density - down.log_density) / 2e-5
    np.testing.assert_allclose(np.vecdot(here.gradient, direction), slopes, rtol=1e-3, atol=1e-3)

    with pytest.warns(nl.ConvergenceWarning, match="effective sample size"):
        idata = nl.sample(source, select=select, draws=5, tune=5, chains=2, **QUIET)
    built = nl.to_pymc(source, select=select, quiet=True)
    for variable in built.unobserved_RVs:
        found = idata.posterior[variable.name]
        assert np.isfinite(found).all()
        assert set(built.named_vars_to_dims.get(variable.name, ())) <= set(found.dims)


def test_the_groups_agree_with_each_other(idata):
    posterior, times = idata.posterior, idata.observed_data.cp_time
    CL = posterior.CL.sel(subject=idata.observed_data.cp_subject)
    cp = (100 / posterior.V_pop * np.exp(-CL / posterior.V_pop * times)).values
    np.testing.assert_allclose(idata["individual_predictions"].cp, cp, rtol=1e-9)
    density = stats.norm.logpdf(FRAME.DV.dropna(), cp, 0.15 * cp)
    np.testing.assert_allclose(idata.log_likelihood.cp, density, rtol=1e-7, atol=1e-7)
    errors = (idata.posterior_predictive.cp.values / cp - 1) / 0.15
    assert stats.kstest(errors.ravel(), "norm").pvalue > 1e-3
    prior = stats.halfnorm.logpdf(posterior.omega_CL, scale=0.3)
    np.testing.assert_allclose(idata.log_prior.omega_CL, prior, rtol=1e-6, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Estimated shape", "ignore::FutureWarning")
def test_arviz_reads_the_draws(idata, tmp_path):
    names = ["V_pop", "omega_CL"]
    assert az.loo(idata).elpd < float(idata.log_likelihood.cp.mean(["chain", "draw"]).sum()) + 5
    assert (az.psense_summary(idata, var_names=names).prior > 0.02).all()
    assert not az.diagnose(idata, var_names=names, show_diagnostics=False)
    for plot in (az.plot_trace, az.plot_rank, az.plot_pair):
        assert plot(idata, var_names=names).viz["figure"].item().axes
    for plot in (az.plot_energy, az.plot_ppc_dist):
        assert plot(idata).viz["figure"].item().axes
    idata.to_netcdf(tmp_path / "draws.nc")
    assert az.from_netcdf(tmp_path / "draws.nc").posterior.V_pop.equals(idata.posterior.V_pop)


def test_a_fit_with_its_posterior_answers_from_the_draws(fit, idata, tmp_path):
    result, draws = fit.with_posterior(idata), idata.posterior.omega_CL
    row = result.summary(ci_prob=0.9).loc["omega_CL", ["lower", "estimate", "upper"]]
    np.testing.assert_allclose(row.astype(float), draws.quantile([0.05, 0.5, 0.95]))
    assert "posterior's medians" in repr(result) and result.idata is idata
    typical = {"variability": False, "residual": False, "draws": 1000, "random_seed": 1}
    spread = nl.simulate(result, **typical).query("ID == 1 and TIME == 2").DV.std()
    exact = (100 / idata.posterior.V_pop * np.exp(-2 / idata.posterior.V_pop)).std()
    assert spread == pytest.approx(float(exact), rel=4 / np.sqrt(2000))
    assert nl.simulate(result, uncertainty=False, **typical).query("TIME == 2").DV.std() < 1e-9
    wide, narrow = nl.vpc(result, random_seed=1), nl.vpc(result.model, fit.data, random_seed=1)
    assert (wide.upper - wide.lower).sum() > 1.05 * (narrow.upper - narrow.lower).sum()
    again = nl.load(result.save(tmp_path / "posterior.nc"))
    pd.testing.assert_frame_equal(again.summary(), result.summary())
    assert again.idata.posterior.CL.equals(idata.posterior.CL)
    assert "by the posterior" in nl.report(again, tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(ValueError, match="needs a maximum"):
        result.summary(method="sandwich")


def test_draws_of_another_study_and_a_bare_model_are_refused(fit, idata):
    other = studies.fit(fit.start, nl.Data(FRAME.query("ID > 1")))
    with pytest.raises(ValueError, match="other subjects"):
        other.with_posterior(idata)
    with pytest.raises(TypeError, match="starts from a fit"):
        nl.sample(fit.model)


def test_an_intervention_reaches_the_solver_through_a_formula():
    fit = fit_of("formula")
    built = pm.do(nl.to_pymc(fit, quiet=True), {"CL": np.full(40, 2.0), "V": np.full(40, 5.0)})
    mean = built.replace_rvs_by_values([built["cp"].owner.inputs[-2]])
    found = built.compile_fn(
        mean, inputs=built.value_vars, mode="FAST_COMPILE", on_unused_input="ignore"
    )
    exact = 20 * np.exp(-0.4 * fit.data.observations.time)
    np.testing.assert_allclose(found(built.initial_point())[0], exact, rtol=1e-9)
    with pytest.warns(nl.ConvergenceWarning):
        draws = nl.sample(fit, draws=5, tune=5, **QUIET)
    with pytest.raises(ValueError, match="has set"):
        nl.compute_subject_log_likelihood(draws, model=built, **QUIET)


def test_second_derivatives_are_refused():
    CL = pt.dscalar()
    total = nl.outputs(nl.pk.iv_1cpt, nl.Data(FRAME), V=10.0, CL=CL)["cp"].sum()
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        pt.grad(pt.grad(total, CL), CL)


def test_a_fits_own_draws_come_with_their_predictions(fit):
    idata = fit.idata
    CL, V = idata.posterior.CL.sel(subject=idata.observed_data.cp_subject), fit.estimates.V_pop
    cp = (100 / V * np.exp(-CL / V * idata.observed_data.cp_time)).values
    np.testing.assert_allclose(idata["individual_predictions"].cp, cp, rtol=1e-9)
    np.testing.assert_array_equal(idata.observed_data.cp, idata.observed_data.dv)
    assert idata.sample_stats.energy.dims == ("chain", "draw")
