"""Every kind of observation, against SciPy's densities and against quadrature."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import integrate, special, stats

import nlme_pymc as nl
from tests import studies
from tests.studies import table
from tests.test_engine import assert_gradient, likelihood_at_start


def check(model, rows, expected, rel=1e-9, **options):
    x, evaluate = likelihood_at_start(model, nl.Data(table(rows), **options), tolerance=1e-10)
    assert evaluate(x)[0].sum() == pytest.approx(expected, rel=rel)
    assert_gradient(x, evaluate)


def at_level(observation, level=1.5):
    """A model whose one output is ``level`` at time 1."""
    return nl.Model(
        studies.line, {"a": nl.normal(level - 1), "b": nl.normal(1)}, {"y": observation}
    )


ORDERED = special.expit(1.5 + np.array([-np.inf, 0, 0.5, 2.5, np.inf]))


@pytest.mark.parametrize(
    ("observation", "values", "expected"),
    [
        (nl.log_error(0.3), [2], stats.lognorm(0.3, scale=1.5).logpdf),
        (nl.error(prop=0.2, df=4), [2], stats.t(4, 1.5, 0.3).logpdf),
        (nl.counts(), [0, 3], stats.poisson(1.5).logpmf),
        (nl.counts(dispersion=0.5), [0, 3], stats.nbinom(2, 2 / 3.5).logpmf),
        (nl.binary(), [0, 1], stats.bernoulli(special.expit(1.5)).logpmf),
        (
            nl.ordinal(levels=[1, 2, 3, 4], steps=[0.5, 2]),
            [1, 2, 3, 4, 4],
            lambda y: np.log(np.diff(ORDERED))[y - 1],
        ),
        (lambda y, b: pm.Gamma.dist(y, b), [2], stats.gamma(1.5).logpdf),
        (
            lambda y: pm.Categorical.dist(p=[y / 3, 0.2, 0.8 - y / 3]),
            [0, 1, 2],
            lambda y: np.log([0.5, 0.2, 0.3])[y],
        ),
    ],
)
def test_densities(observation, values, expected):
    rows = "ID TIME DV;" + ";".join(f"1 1 {value}" for value in values)
    check(at_level(observation), rows, expected(np.array(values)).sum())


def test_the_ordinal_likelihood_is_that_of_its_distribution():
    observation = nl.ordinal(levels=[1, 2, 3, 4], steps=[0.5, 2])
    distribution = observation.distribution([np.float64(1.5)], observation.sigmas)
    probabilities = np.exp(pm.logp(distribution, np.arange(4)).eval(mode="FAST_COMPILE"))
    np.testing.assert_allclose(probabilities, np.diff(ORDERED))


def test_pred_is_the_distributions_mean():
    data = nl.Data(table("ID TIME DV;1 1 2;1 2 2"))
    assert nl.predict(at_level(lambda y: pm.Gamma.dist(y, 2)), data).PRED.tolist() == [0.75, 1.25]


NORMAL = stats.norm(1.5, 0.5)


@pytest.mark.parametrize(
    ("rows", "expected", "options"),
    [
        ("DV CENS;1 1 1 1", NORMAL.logcdf(1), {}),
        ("DV BLQ;1 1 <1 1", -1.8410216450092636, {"lloq": 1}),
        ("DV BLQ LLOQ;1 1 . 1 1", NORMAL.logcdf(1), {}),
        ("DV CENS;1 1 2.2 -1", NORMAL.logsf(2.2), {}),
        ("DV CENS LIMIT;1 1 1 1 0.2", np.log(NORMAL.cdf(1) - NORMAL.cdf(0.2)), {}),
        ("DV CENS;1 1 -18.5 1", NORMAL.logcdf(-18.5), {}),
        ("DV CENS LIMIT;1 1 21.5 -1 30", NORMAL.logsf(21.5), {}),
        ("DV CENS;1 1 21.5 1;1 1 2 0", NORMAL.logpdf(2), {}),
    ],
)
def test_censoring_is_finite_far_into_the_tails(rows, expected, options):
    check(at_level(nl.error(add=0.5)), f"ID TIME {rows}", expected, **options)


def test_a_censored_fit_reaches_the_quadrature_optimum():
    frame = studies.bolus_frame(3, n=60)
    limit = frame.DV.quantile(0.3)
    frame = frame.assign(CENS=1 * (limit > frame.DV), DV=frame.DV.clip(lower=limit))
    fit = studies.fit(studies.bolus_model(5, 2), nl.Data(frame))

    def minus2ll(values):
        def density(rows, f):
            z = (rows.DV.to_numpy()[:, None] - f) / (sd := values["sigma_prop_cp"] * f)
            exact = -0.5 * z**2 - np.log(np.sqrt(2 * np.pi) * sd)
            return np.where(rows.CENS.to_numpy()[:, None] == 1, special.log_ndtr(z), exact)

        return studies.bolus_minus2ll(frame, values, density, nodes=51)

    best, lowest = studies.optimum(minus2ll, fit.estimates)
    assert abs(fit.likelihood().minus2ll - lowest) < 4 * fit.likelihood().mc_error + 0.01
    assert (abs(fit.estimates - best) < 0.1 * fit.standard_errors).all()
    with pytest.raises(ValueError, match="censored"):
        fit.likelihood("linearization")


def weibull(**options):
    parameters = {"Te": nl.lognormal(10), "shape": nl.lognormal(0.8, omega=0)}
    return nl.Model(nl.survival.weibull, parameters, {"event": nl.time_to_event(**options)})


SURVIVAL = stats.weibull_min(0.8, scale=10)
LOG_HAZARD = lambda t: SURVIVAL.logpdf(t) - SURVIVAL.logsf(t)  # noqa: E731


@pytest.mark.parametrize(
    ("options", "rows", "expected"),
    [
        ({}, "1 7 1;2 5 0;3 0 0;3 4 1", SURVIVAL.logpdf([7, 4]).sum() + SURVIVAL.logsf(5)),
        ({}, "1 2 0;1 7 1", SURVIVAL.logpdf(7) - SURVIVAL.logsf(2)),
        ({"interval": True}, "1 0 0;1 3 0;1 7 1", np.log(SURVIVAL.sf(3) - SURVIVAL.sf(7))),
        ({"repeated": True}, "1 2 1;1 3 1;1 9 0", LOG_HAZARD([2, 3]).sum() + SURVIVAL.logsf(9)),
        (
            {"repeated": True, "interval": True},
            "1 0 0;1 3 2;1 7 0",
            stats.poisson(-np.diff(SURVIVAL.logsf([0, 3, 7]))).logpmf([2, 0]).sum(),
        ),
    ],
)
def test_event_likelihoods(options, rows, expected):
    check(weibull(**options), f"ID TIME DV;{rows}", expected)


@pytest.mark.parametrize(
    ("structure", "values", "expected"),
    [
        (nl.survival.exponential, {"Te": 10}, stats.expon(scale=10)),
        (nl.survival.gompertz, {"Te": 10, "k": 0.3}, stats.gompertz(0.3, scale=10)),
    ],
)
def test_other_hazards(structure, values, expected):
    parameters = {name: nl.lognormal(value) for name, value in values.items()}
    check(
        nl.Model(structure, parameters, {"event": nl.time_to_event()}),
        "ID TIME DV;1 7 1",
        expected.logpdf(7),
    )


def test_a_time_varying_covariate_changes_the_hazard_only_while_it_holds():
    model = weibull().with_effects(Te=nl.linear("X", ref=0)).with_values(beta_Te_X=np.log(2))
    later = stats.weibull_min(0.8, scale=20)
    expected = SURVIVAL.logsf(3) + later.logpdf(7) - later.logsf(3)
    check(model, "ID TIME DV EVID X;1 3 . 2 0;1 7 1 0 1", expected, rel=1e-7)


def test_a_hazard_driven_by_the_concentration_beside_that_concentration():
    def structure(t, doses, V, CL, h0):
        cp = nl.pk.iv_1cpt(t, doses, V, CL)["cp"]
        return {"cp": cp, "hazard": h0 * np.exp(0.1 * cp)}

    parameters = {"V": nl.lognormal(10), "CL": nl.lognormal(1), "h0": nl.lognormal(0.02)}
    model = nl.Model(structure, parameters, {"cp": nl.error(add=1), "event": nl.time_to_event()})
    peak = 10 / (1 - np.exp(-1.2))
    exposure = integrate.quad(lambda t: 0.02 * np.exp(0.1 * peak * np.exp(-0.1 * t)), 0, 8)[0]
    expected = np.log(0.02) + 0.1 * peak * np.exp(-0.8) - exposure
    expected += stats.norm.logpdf(9, peak * np.exp(-0.4))
    rows = "ID TIME AMT SS II DV DVID;1 0 100 1 12 . .;1 4 0 0 0 9 1;1 8 0 0 0 1 2"
    check(model, rows, expected, rel=1e-7, endpoints={1: "cp", 2: "event"})


def test_a_fit_with_no_random_effect_is_plain_maximum_likelihood():
    times = stats.weibull_min(1.5, scale=30).rvs(200, random_state=1)
    frame = pd.DataFrame({"ID": range(200), "TIME": np.minimum(times, 40), "DV": 1 * (times < 40)})
    fit = studies.fit(weibull().with_values(omega_Te=0), nl.Data(frame))
    sample = stats.CensoredData.right_censored(frame.TIME, frame.DV == 0)
    shape, _, scale = stats.weibull_min.fit(sample, floc=0)
    assert (abs(fit.estimates - [scale, shape]) < 0.05 * fit.standard_errors).all()
    assert fit.likelihood().mc_error == 0


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (at_level(nl.counts()), "1 1 2.5", "Row 0: DV is not a whole number"),
        (at_level(nl.binary()), "1 1 2", "no finite likelihood at row 0"),
        (at_level(nl.log_error(1)), "1 1 0", "Row 0: DV is not positive"),
        (at_level(nl.ordinal(levels=[1, 2, 3])), "1 1 0", "not among the levels 1, 2, 3"),
        (weibull(), "1 1 1;1 2 1", "Row 0: this subject has rows after its event"),
        (weibull(), "1 1 2", "DV must be 1 for an event"),
    ],
)
def test_impossible_observations_are_named(model, rows, message):
    with pytest.raises(ValueError, match=message):
        studies.fit(model, nl.Data(table(f"ID TIME DV;{rows}")))
