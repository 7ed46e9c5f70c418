"""A user's own PyMC model: split by subject, fitted, and refused where it cannot be split."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import nlme_pymc as nl
from nlme_pymc.model import expressions
from nlme_pymc.splitting.algebra import Expander, student_t, total
from tests import own_models, studies

FRAME = studies.line_frame(n=30)
DATA, INDEX, TIME = nl.Data(FRAME), FRAME.ID.to_numpy() - 1, FRAME.TIME.to_numpy()


@pytest.mark.parametrize("style", own_models.STYLES)
def test_each_style_reaches_the_optimum_under_the_users_names(style):
    model, data, minus2ll = style()
    fit = studies.fit(model, data)
    estimates, likelihood = fit.estimates.drop(list(fit.model.fixed)), fit.likelihood()
    assert fit.converged and likelihood.mc_error < 0.1
    assert likelihood.minus2ll == pytest.approx(minus2ll(estimates), abs=0.3)
    assert minus2ll(estimates) < studies.optimum(minus2ll, estimates)[1] + 0.3


def test_a_pharmacokinetic_model_takes_the_fast_form_and_a_search():
    model, data, _ = own_models.pharmacokinetic()
    split = nl.from_pymc(model, data)
    assert set(split.values) == {"mu", "tau", "V0", "s", "sigma"}
    assert {name: p.omega for name, p in split.parameters.items()} == {"V": 1.0, "log_CL": 1.0}
    fit = studies.fit(model, data)
    assert "only starting values and bounds" in repr(fit)
    assert fit.predictions().IWRES.notna().all()
    search = nl.cossac(fit, [nl.power("WT")], random_seed=1, progressbar=False)
    assert {relation.parameter for relation in search.space.relations} == {"V", "log_CL"}


def test_other_data_bind_by_the_columns_names():
    model, data, _ = own_models.pharmacokinetic()
    weights = np.array([10.0, 200.0])
    design = nl.design(nl.Dose(100), times=[5.0], subjects=pd.DataFrame({"WT": weights}))
    split = nl.from_pymc(model, data).with_values(mu=-3.0, V0=10.0)
    expected = 10 * np.exp(-np.exp(-3) * weights**0.75 / 10 * 5)
    np.testing.assert_allclose(nl.predict(split, design).PRED, expected)


def lines(mean=lambda a: a[INDEX], **options):
    with pm.Model(coords={"subject": DATA.subjects}) as model:
        a = pm.Normal("a", pm.Normal("mu", 8, 3), pm.HalfNormal("tau", 3), dims="subject")
        pm.Normal("y", mean(a) + 2 * TIME, pm.HalfNormal("sigma", 2), observed=FRAME.DV, **options)
    return model


@pytest.mark.parametrize(
    "column",
    [
        lambda f: (f.X - 0.3) / 7,
        lambda f: f.TIME**2,
        lambda f: 1.0 * (f.G == "q"),
        lambda f: f.G.map({"p": 0.0, "q": 2.5, "r": -1.0}),
    ],
)
def test_an_array_made_from_a_column_follows_that_column_in_other_data(column):
    split = nl.from_pymc(lines(lambda a: a[INDEX] + column(FRAME).to_numpy()), DATA)
    other = studies.line_frame(seed=5, n=12)
    np.testing.assert_allclose(
        nl.predict(split, nl.Data(other)).PRED, 8 + 2 * other.TIME + column(other)
    )


def test_an_array_that_follows_no_column_stays_with_its_study():
    extra = np.random.default_rng(0).normal(size=len(FRAME))
    split = nl.from_pymc(lines(lambda a: a[INDEX] + pm.Data("extra", extra)), DATA)
    np.testing.assert_allclose(nl.predict(split, DATA).PRED, 8 + 2 * TIME + extra)
    other = FRAME.assign(X=2 * FRAME.X)
    with pytest.raises(ValueError, match="Add a column 'extra'"):
        nl.predict(split, nl.Data(other))
    np.testing.assert_allclose(
        nl.predict(split, nl.Data(other.assign(extra=1))).PRED, 9 + 2 * other.TIME
    )


def test_kept_priors_give_the_mode_of_the_closed_form():
    fit = studies.fit(nl.from_pymc(lines(), DATA, priors=True), DATA)

    def penalty(v):
        spreads = stats.halfnorm.logpdf([v["tau"], v["sigma"]], scale=[3, 2]).sum()
        return -2 * (stats.norm.logpdf(v["mu"], 8, 3) + spreads)

    def objective(v):
        return own_models.normal_minus2ll(
            FRAME, v["mu"] + 2 * TIME, [v["tau"]], v["sigma"]
        ) + penalty(v)

    assert "priors were kept" in repr(fit)
    assert fit.likelihood().penalty == pytest.approx(penalty(fit.estimates))
    assert objective(fit.estimates) < studies.optimum(objective, fit.estimates)[1] + 0.02


def test_a_bounded_prior_bounds_the_estimate():
    fit = studies.fit(lines(lambda a: a[INDEX] + pm.Uniform("b", 1, 2) * TIME), DATA)
    assert 1 < fit.estimates["b"] < 1.05


def of_studies(a):
    return a[INDEX] + pm.Normal("study", 0, pm.HalfNormal("between"), shape=3)[INDEX % 3]


def of_studies_non_centred(a):
    return a[INDEX] + (pm.HalfNormal("between") * pm.Normal("study", shape=3))[INDEX % 3]


def of_studies_by_a_matrix(a):
    return a[INDEX] + np.eye(3)[INDEX % 3] @ (
        pm.Normal("study", shape=3) * pt.exp(pm.Normal("log_sd"))
    )


def with_potential(a):
    pm.Potential("smooth", -(a**2).sum())
    return a[INDEX]


def with_process(a):
    kernel = pm.gp.cov.ExpQuad(1, pm.HalfNormal("length"))
    return (
        a[INDEX]
        + pm.gp.Latent(cov_func=kernel).prior("process", X=FRAME.X.to_numpy()[::4, None])[INDEX]
    )


def with_spare(a):
    pm.Normal("spare")
    return a[INDEX]


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (of_studies, "'study' cannot be split"),
        (of_studies_non_centred, "'study' cannot be split"),
        (of_studies_by_a_matrix, "'study' cannot be split"),
        (lambda a: a[INDEX] + pm.ZeroSumNormal("tied", dims="subject")[INDEX], "'tied' are tied"),
        (with_potential, "Potential 'smooth'"),
        (with_process, "'process"),
        (with_spare, "'spare' has no effect"),
        (lambda a: (a - a.mean())[INDEX], "'a' cannot be split"),
        (lambda a: a[INDEX] + a[INDEX - 1], "'a' cannot be split"),
        (
            lambda a: a[INDEX] + pm.Bernoulli("poor", 0.3, dims="subject")[INDEX],
            "'poor'.*nl.latent",
        ),
        (
            lambda a: a[INDEX] + pm.Normal("row", 0, pm.HalfNormal("w"), shape=120),
            "'row' cannot be",
        ),
        (
            lambda a: a[INDEX] + pm.Normal("walk", dims="subject").cumsum()[INDEX],
            "'walk' cannot be",
        ),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(mean, message):
    with pytest.raises(ValueError, match=message):
        nl.from_pymc(lines(mean), DATA)


def test_other_observed_values_than_the_datas_are_refused():
    with pytest.raises(ValueError, match=r"observed values of 'y'.*data\.observations\.dv"):
        nl.from_pymc(lines(), nl.Data(FRAME.assign(DV=FRAME.DV + 1)))


@pytest.mark.parametrize("degrees", [1, 2.5, 4, 30, 1e4])
def test_the_student_t_has_scipys_tails(degrees):
    z = np.linspace(-4, 4, 41)
    found = expressions.compute(
        student_t(expressions.name("z"), expressions.number(degrees)), {"z": z}
    )
    np.testing.assert_allclose(stats.t.cdf(-abs(found), degrees), special.ndtr(-abs(z)), rtol=1e-3)
    assert (np.sign(found) == np.sign(z)).all()


LEAVES = st.sampled_from([*map(expressions.name, "abx"), *map(expressions.number, [0.5, 2])])
TREES = st.recursive(
    LEAVES,
    lambda parts: (
        st.builds(
            expressions.apply, st.sampled_from(["add", "mul", "true_div", "pow"]), parts, parts
        )
        | st.builds(expressions.apply, st.sampled_from(["exp", "sqrt"]), parts)
    ),
    max_leaves=6,
)


@given(TREES)
def test_expanding_an_expression_or_its_logarithm_keeps_its_value(tree):
    expander, values = Expander({"a", "b"}, lambda _: True), {"a": 0.7, "b": 1.1, "x": 0.9}
    value = expressions.compute(tree, values)
    assert expressions.compute(total(expander.terms(tree)), values) == pytest.approx(value)
    assert np.exp(expressions.compute(total(expander.log_terms(tree)), values)) == pytest.approx(
        value
    )


def test_each_endpoint_takes_its_own_rows_of_one_observed_variable():
    frame = FRAME.assign(DVID=np.tile([1, 1, 2, 2], 30))
    data, which = nl.Data(frame, endpoints={1: "early", 2: "late"}), frame.DVID.to_numpy() - 1
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu", 8), pm.HalfNormal("tau"), shape=30)
        spread = pm.HalfNormal("sigma", shape=2)
        pm.Normal("y", a[INDEX] + 2 * TIME, spread[which], observed=frame.DV)
    fit = studies.evaluate(
        nl.from_pymc(model, data).with_values(**{"sigma[1]": 2.0, "mu": 10}), data
    )
    exact = own_models.normal_minus2ll(frame, 10 + 2 * TIME, [1.0], 1.0 + which)
    assert list(fit.model.observations) == ["early", "late"]
    assert fit.likelihood().minus2ll == pytest.approx(exact, abs=0.05)


def density_at_start(model, **values):
    split = nl.from_pymc(model, DATA).with_values(**values)
    return studies.evaluate(split, DATA).likelihood().minus2ll


@pytest.mark.parametrize("title", ["X", "t", "G"])
def test_a_variable_may_have_a_columns_name(title):
    model = lines(lambda a: a[INDEX] + pm.Normal(title) * FRAME.X.to_numpy() * TIME)
    exact = own_models.normal_minus2ll(FRAME, 8 + (2 + 0.5 * FRAME.X) * TIME, [3.0], 2.0)
    assert density_at_start(model, **{title: 0.5}) == pytest.approx(exact, abs=0.03)


def test_caps_on_spreads_are_kept():
    with pm.Model() as model:
        tau = pt.minimum(pm.HalfNormal("tau", 3), 1.5)
        mean = pm.Normal("a", pm.Normal("mu", 10), tau, shape=30)[INDEX] + 2 * TIME
        pm.Normal("y", mean, pm.HalfNormal("sigma", 0.2) * pt.minimum(mean, 3), observed=FRAME.DV)
    exact = own_models.normal_minus2ll(FRAME, 10 + 2 * TIME, [1.5], 0.6)
    assert density_at_start(model) == pytest.approx(exact, abs=0.05)


def test_an_effect_may_have_any_distribution_with_a_quantile():
    with pm.Model() as model:
        a = pm.Logistic("a", pm.Normal("mu", 10), pm.HalfNormal("s", 1.5), shape=30)
        pm.Normal("y", a[INDEX] + 2 * TIME, 1.0, observed=FRAME.DV)

    def log_density(z):
        return stats.norm.logpdf(FRAME[["DV"]], 10 + 1.5 * z + 2 * TIME[:, None])

    exact = own_models.by_quadrature(FRAME, log_density, stats.logistic.logpdf, 15)
    assert density_at_start(model) == pytest.approx(exact, abs=0.05)
    assert "a" in nl.from_pymc(model, DATA).parameters


@pytest.mark.parametrize("degrees", [np.inf, 4.0])
def test_multivariate_effects_by_a_precision_or_with_heavy_tails(degrees):
    scale = np.array([[4.0, 0.3], [0.3, 0.25]])
    with pm.Model() as model:
        stretched = pm.HalfNormal("stretch") * np.linalg.inv(scale)
        if degrees == np.inf:
            b = pm.MvNormal("b", [10, 2], tau=stretched, shape=(30, 2))
        else:
            b = pm.MvStudentT("b", nu=degrees, mu=[10, 2], tau=stretched, shape=(30, 2))
        pm.Normal("y", b[INDEX, 0] + b[INDEX, 1] * TIME, 1.0, observed=FRAME.DV)
    a, slope = (x.ravel() for x in np.meshgrid(np.linspace(-2, 22, 121), np.linspace(-1, 5, 121)))
    prior = stats.multivariate_t([10, 2], scale, degrees).logpdf(np.column_stack([a, slope]))
    terms = (
        stats.norm.logpdf(FRAME[["DV"]], a + slope * TIME[:, None]).reshape(30, 4, -1).sum(axis=1)
    )
    exact = -2 * special.logsumexp(terms + prior + np.log(0.2 * 0.05), axis=1).sum()
    assert density_at_start(model) == pytest.approx(exact, abs=0.1)


def test_an_ordered_array_stays_in_order():
    def mean(a):
        order = pm.distributions.transforms.ordered
        return a[INDEX] - pm.Normal("c", [0.0, 1.0], transform=order)[1 * (TIME > 1)] * TIME

    fit = studies.fit(lines(mean), nl.Data(FRAME))
    assert fit.estimates["c[1]_step"] > 0 and "c[1]" not in fit.estimates


def test_frem_refuses_a_covariate_that_the_equations_have():
    fit = studies.fit(lines(lambda a: a[INDEX] + pm.Normal("b") * FRAME.X.to_numpy()), DATA)
    with pytest.raises(ValueError, match="already estimate an effect of X"):
        nl.frem(fit, nl.linear("X"), random_seed=1, progressbar=False)
