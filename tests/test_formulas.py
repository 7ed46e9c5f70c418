"""Formulas for typical values and for the residual error, bounds, and several terms on a column."""

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import stats

import nlme_pymc as nl
from tests import studies
from tests.own_models import by_quadrature, normal_minus2ll

FRAME = studies.line_frame(corr=0).assign(LAB=lambda frame: 1 + frame.ID % 2)
DATA, TIME = nl.Data(FRAME), FRAME.TIME.to_numpy()
DESIGN = np.column_stack([np.ones(len(TIME)), TIME])


def constant(value):
    return nl.normal(value, omega=0)


def intercept(base, reach, X):
    return base + reach * pt.tanh(X)


def by_laboratory(first, second, LAB):
    return pt.switch(pt.eq(LAB, 1), first, second)


MODEL = nl.Model(
    studies.line,
    {"a": nl.normal(intercept), "b": nl.normal(1), "base": constant(8), "reach": constant(1)}
    | {name: nl.lognormal(1, omega=0) for name in ("first", "second")},
    {"y": nl.error(sd=by_laboratory)},
    regressors=["X", "LAB"],
)


def parts(v):
    mean = v["base_pop"] + v["reach_pop"] * np.tanh(FRAME.X) + v["b_pop"] * TIME
    spread = np.where(FRAME.LAB == 1, v["first_pop"], v["second_pop"])
    return mean, DESIGN * [v["omega_a"], v["omega_b"]], spread


@pytest.fixture(scope="module")
def fit():
    return studies.fit(MODEL, DATA)


def test_formulas_reach_the_closed_form(fit):
    def minus2ll(values):
        return normal_minus2ll(FRAME, *parts(values))

    assert "a_pop" not in fit.estimates and fit.converged
    for method in ("importance", "linearization"):
        assert fit.likelihood(method).minus2ll == pytest.approx(minus2ll(fit.estimates), abs=0.03)
    assert minus2ll(fit.estimates) < studies.optimum(minus2ll, fit.estimates)[1] + 0.02


def test_linearised_errors_are_fishers(fit):
    def moments(values):
        mean, loadings, spread = parts(values)
        same = FRAME.ID.to_numpy()[:, None] == FRAME.ID.to_numpy()
        return mean.to_numpy(), loadings @ loadings.T * same + np.diag(spread**2)

    mean, covariance = moments(fit.estimates)
    moved = [moments(fit.estimates + step) for step in 1e-6 * np.eye(len(fit.estimates))]
    means = np.array([m - mean for m, _ in moved]) / 1e-6
    changes = np.linalg.solve(covariance, np.array([c - covariance for _, c in moved]) / 1e-6)
    information = (
        means @ np.linalg.solve(covariance, means.T) + np.einsum("aij,bji", changes, changes) / 2
    )
    found = fit.uncertainty("linearization").standard_errors
    np.testing.assert_allclose(found, np.linalg.inv(information).diagonal() ** 0.5, rtol=1e-3)


def test_individual_values_and_residuals_follow_the_formulas(fit):
    v, rows, table = fit.estimates, fit.predictions(), fit.table("a", "b", "eta_a")
    np.testing.assert_allclose(
        table.a, v["base_pop"] + v["reach_pop"] * np.tanh(FRAME.X) + table.eta_a
    )
    np.testing.assert_allclose(rows.IWRES, (FRAME.DV - table.a - table.b * TIME) / parts(v)[2])
    np.testing.assert_allclose(fit.modes.a, table.a[::4])
    assert rows.CWRES.notna().all()


def test_the_forest_plot_shows_a_formulas_covariates(fit):
    table, v = nl.covariate_effects(fit, random_seed=1), fit.estimates
    values = np.sort(DATA.baseline.X)
    centre, ends = (
        v["base_pop"] + v["reach_pop"] * np.tanh(x) for x in (np.median(values), values[[2, 57]])
    )
    np.testing.assert_allclose(table.loc["a", "X"].ratio, ends / centre)


def test_censored_rows_use_the_formulas_spread():
    frame = FRAME.assign(CENS=1 * (FRAME.DV < 9), DV=np.maximum(FRAME.DV, 9))
    model = MODEL.with_values(omega_b=0, b_pop=2, base_pop=10, omega_a=2, second_pop=2)
    mean, _, spread = parts(model.values | {"omega_b": 0})

    def log_density(z):
        normal = stats.norm(mean.to_numpy()[:, None] + 2 * z, spread[:, None])
        observed = frame.DV.to_numpy()[:, None]
        return np.where(frame[["CENS"]], normal.logcdf(observed), normal.logpdf(observed))

    found = studies.evaluate(model, nl.Data(frame)).likelihood()
    assert found.minus2ll == pytest.approx(by_quadrature(frame, log_density), abs=0.03)


def test_parameters_share_and_reshape_one_random_effect():
    def box_cox(eta, shape):
        return 10 + pt.expm1(shape * eta) / shape

    parameters = {
        "a": nl.normal(box_cox, omega=0),
        "b": nl.normal(lambda eta, slope: 2 + slope * eta, omega=0),
        "eta": nl.normal(nl.fixed(0), omega=1),
        "shape": constant(0.1),
        "slope": constant(0.0),
    }
    fit = studies.fit(studies.line_model(**parameters), DATA)

    def minus2ll(v):
        def log_density(z):
            eta = v["omega_eta"] * z
            a, b = 10 + np.expm1(v["shape_pop"] * eta) / v["shape_pop"], 2 + v["slope_pop"] * eta
            return stats.norm.logpdf(FRAME[["DV"]], a + b * TIME[:, None], v["sigma_add_y"])

        return by_quadrature(FRAME, log_density)

    estimates = fit.estimates.drop("eta_pop")
    assert fit.converged and minus2ll(estimates) < studies.optimum(minus2ll, estimates)[1] + 0.1
    assert {"a", "b"} <= set(fit.idata.posterior)


def test_several_terms_on_one_column_make_a_spline():
    knots = [
        nl.transformed("X", lambda x, knot=knot: np.maximum(x - knot, 0), ref=-9)
        for knot in (-0.5, 0.5)
    ]
    fit = studies.fit(studies.line_model().with_effects(a=[nl.linear("X", ref=0), *knots]), DATA)
    names = ["beta_a_X", "beta_a_X_2", "beta_a_X_3"]
    basis = np.column_stack([FRAME.X, np.maximum(FRAME[["X"]].to_numpy() - [-0.5, 0.5], 0)])

    def minus2ll(v):
        mean = v["a_pop"] + basis @ [v[name] for name in names] + v["b_pop"] * TIME
        return normal_minus2ll(FRAME, mean, DESIGN * [v["omega_a"], v["omega_b"]], v["sigma_add_y"])

    assert minus2ll(fit.estimates) < studies.optimum(minus2ll, fit.estimates)[1] + 0.02
    assert ("a", "X") in nl.scm(fit, nl.linear("X"), random_seed=1, progressbar=False).skipped


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        (nl.lognormal(9, omega=0.4, lower=3), lambda z: 3 + 6 * np.exp(0.4 * z)),
        (nl.logitnormal(9, omega=0.4, lower=3, upper=np.inf), lambda z: 3 + 6 * np.exp(0.4 * z)),
        (
            nl.logitnormal(9, omega=0.4, lower=-np.inf, upper=20),
            lambda z: 20 - 11 * np.exp(-0.4 * z),
        ),
    ],
)
def test_a_bound_on_one_side(parameter, value):
    fit = studies.evaluate(studies.line_model(a=parameter, b=nl.fixed(2)), DATA)
    exact = by_quadrature(
        FRAME, lambda z: stats.norm.logpdf(FRAME[["DV"]], value(z) + 2 * TIME[:, None])
    )
    assert fit.likelihood().minus2ll == pytest.approx(exact, abs=0.03)


def test_the_baseline_has_each_subjects_first_covariates():
    data = nl.Data(studies.table("ID TIME DV WT;b 0 1 70;b 1 1 75;a 0 1 50"))
    assert data.baseline.WT.to_dict() == {"b": 70, "a": 50}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: studies.line_model(a=nl.normal(lambda WT: WT)), "needs 'WT'.*regressors="),
        (lambda: studies.line_model(a=nl.normal(lambda a: a)), "circle: a needs a"),
        (lambda: studies.line_model(a=nl.normal(lambda t: t)), "takes t"),
        (lambda: MODEL.with_values(a_pop=1), "no 'a_pop'"),
        (lambda: nl.error(add=1, sd=by_laboratory), "or else sd="),
        (lambda: nl.error(sd=0.2), "takes a function"),
        (lambda: nl.lognormal(1, lower=2), "cannot be 1"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
