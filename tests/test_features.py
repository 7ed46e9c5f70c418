"""Every kind of model through every call: each cell gives sound numbers, or refuses with its reason."""

from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import nlme_pymc as nl
from tests import studies

QUIET = {"random_seed": 1, "progressbar": False}
TIMES, N = [0.5, 2, 4, 8, 12, 16], 40
SUBJECTS = pd.DataFrame({"WT": np.linspace(40, 110, N), "AGE": 20 + 7.0 * (np.arange(N) % 9)})
DESIGN = nl.design(nl.Dose(100), times=TIMES, subjects=SUBJECTS)
V, CL = nl.lognormal(10, omega=0.3), nl.lognormal(1, omega=0.3)


def bolus(error=None, regressors=(), **changes):
    parameters = {"V": V, "CL": CL} | changes
    return nl.Model(
        nl.pk.iv_1cpt, parameters, {"cp": error or nl.error(prop=0.15)}, regressors=regressors
    )


def clearance(most, WT):
    return most * WT / (WT + 70)


def spread(cp, noise):
    return noise * cp


def sticky(cp, previous):
    return pm.Bernoulli.dist(logit_p=cp / 2 - 3 + previous)


def with_outliers(cp):
    return pm.NormalMixture.dist([0.9, 0.1], mu=cp, sigma=[0.1 * cp, 0.4 * cp])


def twice(t, doses, V, CL):
    cp = nl.pk.iv_1cpt(t, doses, V, CL)["cp"]
    return {"cp": cp, "saliva": cp / 2}


def own_model(data, student):
    with pm.Model(coords={"subject": data.subjects}) as model:
        centre = pm.Normal("mu") + pm.Normal("power") * pt.log(pm.Data("WT", data.baseline.WT) / 70)
        family = {"nu": 4} if student else {}
        log_CL = (pm.StudentT if student else pm.Normal)(
            "log_CL", mu=centre, sigma=pm.HalfNormal("tau", 0.3), dims="subject", **family
        )
        V = pm.LogNormal("V0", 2) * pt.exp(pm.HalfNormal("s") * pm.Normal("z", dims="subject"))
        cp = nl.outputs(nl.pk.iv_1cpt, data, V=V, CL=pt.exp(log_CL))["cp"]
        pm.LogNormal("cp", pt.log(cp), pm.HalfNormal("sigma", 0.3), observed=data.observations.dv)
    return model


FEATURES = {
    "formula": lambda: bolus(
        CL=nl.lognormal(clearance, omega=0.3), most=nl.lognormal(2, omega=0), regressors=["WT"]
    ),
    "spread": lambda: bolus(nl.error(sd=spread), noise=nl.lognormal(0.15, omega=0.4)),
    "bound": lambda: bolus(V=nl.lognormal(10, omega=0.4, lower=3)),
    "spline": lambda: bolus().with_effects(CL=[nl.linear("WT"), nl.transformed("WT", np.square)]),
    "mixture": lambda: (
        bolus().with_effects(CL=nl.latent("group")).with_values(beta_CL_group_2=-1.5)
    ),
    "prior": lambda: bolus().with_priors(
        V_pop=pm.LogNormal.dist(2.3, 0.1), omega_CL=pm.Normal.dist(0.3, 0.2)
    ),
    "markov": lambda: bolus(sticky, V=nl.lognormal(10, omega=0), CL=nl.lognormal(1, omega=1)),
    "autocorrelation": lambda: bolus(nl.log_error(0.15, correlation_time=2)),
    "partners": lambda: nl.Model(
        twice,
        {"V": V, "CL": CL},
        {
            "cp": nl.error(prop=0.15),
            "saliva": nl.log_error(0.2, correlated_with="cp", correlation=0.5),
        },
    ),
    "occasions": lambda: bolus(
        V=nl.lognormal(10, omega=0.3, iov=0.2), CL=nl.lognormal(1, omega=0.3, iov=0.2)
    ).with_correlation("V", "CL", occasions=True),
    "outliers": lambda: bolus(with_outliers),
    "pymc": bolus,
    "student": bolus,
}
REFUSALS = {
    ("mixture", "frem"): "one joint normal",
    ("markov", "linearised"): "normal residual error",
}
REFUSALS |= {
    ("mixture", "linearised"): "is a mixture",
    ("spread", "linearised"): "differ between subjects",
    ("autocorrelation", "linearised"): "are correlated",
    ("partners", "linearised"): "are correlated",
    ("outliers", "linearised"): "normal residual error",
}


def design_for(feature):
    if feature == "partners":
        return nl.design(nl.Dose(100), times={"cp": TIMES, "saliva": TIMES}, subjects=SUBJECTS)
    if feature != "occasions":
        return DESIGN
    period = pd.DataFrame(
        {"TIME": [0, 1, 4, 12], "AMT": [100, 0, 0, 0], "EVID": [4, 0, 0, 0], "DV": 1.0}
    )
    frame = SUBJECTS.assign(ID=range(N)).merge(pd.DataFrame({"OCC": [1, 2, 3]}), "cross")
    return nl.Data(
        frame.merge(period, "cross").assign(DV=lambda rows: rows.DV.where(rows.AMT == 0))
    )


@cache
def fit_of(feature):
    model, design = FEATURES[feature](), design_for(feature)
    data = design.with_observations(nl.simulate(model, design, random_seed=2).DV.to_numpy())
    return studies.fit(
        own_model(data, feature == "student") if feature in ("pymc", "student") else model, data
    )


def errors(fit, tmp_path):
    assert fit.converged and "converged" in repr(fit) and str(fit.model)
    assert (fit.summary(method="importance").se.dropna() > 0).sum() >= len(fit.standard_errors) - 2


def linearised(fit, tmp_path):
    ratios = (
        fit.uncertainty("linearization").standard_errors
        / fit.uncertainty("importance").standard_errors
    )
    assert ratios.between(0.6, 1.6).all()


def search(fit, tmp_path):
    found = nl.cossac(fit, [nl.power("AGE")], forward_p=1, **QUIET)
    tried = found.steps.iloc[1:]
    assert (
        len(tried) and (tried.note == "").all() and (tried.delta < 0.5 + 3 * tried.mc_error).all()
    )


def frem(fit, tmp_path):
    joint = nl.frem(fit, [nl.power("AGE")], draws=50, **QUIET)
    assert np.isfinite(joint.full.summary().to_numpy()).all()
    assert np.isfinite(
        nl.simulate(joint.given(), uncertainty=True, draws=2, random_seed=1).DV
    ).all()


def resampling(fit, tmp_path):
    assert len(nl.bootstrap(fit, draws=2, **QUIET).estimates) == 2


def checks(fit, tmp_path):
    """Data that were simulated from the model pass its predictive checks."""
    table, rows = nl.vpc(fit, draws=200, random_seed=1), fit.predictions()
    assert table.observed.between(table.lower, table.upper).mean() > 0.8
    assert stats.kstest(rows.NPDE, "norm").pvalue > 1e-3 and rows.IPRED.notna().all()
    assert len(nl.exposure(fit, conditional=True)) >= N


def in_pymc(fit, tmp_path):
    """At the sampler's start, PyMC's density of the observations is the engine's."""
    built = nl.to_pymc(fit, quiet=True)
    point = built.initial_point()
    outputs = [built.observedlogp, *built.replace_rvs_by_values([built["phi"], *built.free_RVs])]
    total, phi, *values = built.compile_fn(outputs, inputs=built.value_vars, mode="FAST_COMPILE")(
        point
    )
    values = {variable.name: value for variable, value in zip(built.free_RVs, values)}
    individuals = fit.individuals
    theta = individuals.population.unconstrained(
        fit.model.values | {k: v for k, v in values.items() if k in fit.estimates}
    )
    distribution = individuals.population.distribution(theta)
    own = individuals.compiled.evaluate(
        distribution.complete(phi), np.arange(N), distribution.segments
    )[0]
    assert total == pytest.approx(own.sum(), rel=1e-6)


def predictive(fit, tmp_path):
    """The subjects' draws predict their own observations."""
    idata = fit.idata
    assert np.isfinite(idata.log_likelihood.cp).all()
    drawn = idata.posterior_predictive.cp.mean(["chain", "draw"])
    assert np.corrcoef(drawn, idata.observed_data.cp)[0, 1] > 0.5


def saved(fit, tmp_path):
    functions = [clearance, spread, sticky, with_outliers, twice, np.square]
    loaded = nl.load(fit.save(tmp_path / "fit.nc"), *functions)
    assert str(loaded.model) == str(fit.model) and loaded.likelihood() == fit.likelihood()
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    pd.testing.assert_frame_equal(loaded.table(), fit.table())


def report(fit, tmp_path):
    text = nl.report(fit, tmp_path / "report.html").read_text("utf-8")
    assert text.count("<img") >= 5 and all(name in text for name in fit.estimates.index)


CALLS = [errors, linearised, search, frem, resampling, checks, in_pymc, predictive, saved, report]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("feature", FEATURES)
def test_cell(feature, call, tmp_path):
    fit = fit_of(feature)
    if reason := REFUSALS.get((feature, call.__name__)):
        with pytest.raises(ValueError, match=reason):
            call(fit, tmp_path)
    else:
        call(fit, tmp_path)
