"""The last dose in equations, the absorptions with a profile, and the concentration's unit."""

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import integrate, special, stats

import nlme_pymc as nl
from nlme_pymc import pk
from nlme_pymc.cli import inputs
from nlme_pymc.cli.options import parser
from tests import studies
from tests.studies import table
from tests.test_engine import assert_gradient, likelihood_at_start

V, K = 10.0, 0.1
TIMES = np.array([0.01, 0.7, 2.1, 5, 11.9, 12.8, 15, 30.5, 60])


def model_of(structure, output="cp", **values):
    parameters = {name: nl.normal(value, omega=0) for name, value in values.items()}
    return nl.Model(structure, parameters, {output: nl.error(add=1)})


def at(model, **values):
    return model.with_values(**{f"{name}_pop": value for name, value in values.items()})


def study(doses, times=TIMES, **columns):
    """Each of ``columns`` is a function of the time."""
    given = table(doses).apply(pd.to_numeric).assign(DV=np.nan)
    samples = pd.DataFrame(0.0, range(len(times)), given.columns).assign(TIME=times, DV=1.0)
    frame = pd.concat([given, samples]).sort_values("TIME", kind="stable", ignore_index=True)
    return nl.Data(frame.assign(ID=1, **{k: f(frame.TIME) for k, f in columns.items()}))


def predict(model, data):
    return nl.predict(model, data).PRED.to_numpy()


def check(model, data, expected, rtol=3e-6):
    np.testing.assert_allclose(predict(model, data), expected, rtol=rtol, atol=1e-8)
    assert_gradient(*likelihood_at_start(model, data, tolerance=1e-10), step=1e-5, rtol=2e-4)


def absorbed(distribution, since):
    """The concentration at the times ``since`` a dose of 100.

    It is integrated by parts, since a density may be infinite.
    """

    def one(t):
        points = distribution.ppf([1e-9, 0.5, 1 - 1e-9])
        rest = integrate.quad(
            lambda s: distribution.cdf(s) * np.exp(K * (s - t)),
            0, t, points=points[points < t], epsabs=1e-12, limit=200,
        )[0]  # fmt: skip
        return distribution.cdf(t) - K * rest

    return 100 / V * np.array([one(t) if t > 0 else 0.0 for t in since])


def through_chain(n, mean, since):
    """The closed form of `absorbed` for a gamma density."""
    rate, since = (n + 1) / mean, np.maximum(since, 0)
    share = special.gammainc(n + 1, (rate - K) * since)
    return 100 / V * (rate / (rate - K)) ** (n + 1) * np.exp(-K * since) * share


def readings(t, doses, a):
    oral = doses.only(cmt=1)
    return {
        "time": a * doses.last_time,
        "amount": doses.last_amount,
        "oral_time": oral.last_time,
        "oral_amount": oral.last_amount,
    }


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("TIME AMT;2 0;3 50;3 0;9 0;9 70;10 0", [[2, 0] * 2, *[[3, 50] * 2] * 2, [9, 70] * 2]),
        ("TIME AMT CMT;1 20 2;2 0 0;3 50 1;4 30 2;5 0 0", [[1, 20, 1, 0], [4, 30, 3, 50]]),
        ("TIME AMT ADDL II;0 50 40 12;24 0 0 0;470 0 0 0", [[24, 50] * 2, [468, 50] * 2]),
        ("TIME AMT EVID;0 50 1;5 0 3;6 0 0;7 20 4;8 0 0", [[5, 0] * 2, [7, 20] * 2]),
        ("TIME AMT CMT SS II;0 50 1 0 0;5 20 2 1 12;40 0 0 0 0", [[5, 20, 5, 0]]),
        ("TIME AMT CMT SS II;0 50 1 1 12;5 20 2 2 12;6 0 0 0 0", [[5, 20, 0, 50]]),
    ],
)
def test_outputs_read_the_last_dose(rows, expected):
    outputs = nl.outputs(readings, nl.Data(table(rows).assign(ID=1), dv=False), a=1.0)
    found = pytensor.function([], list(outputs.values()), mode="FAST_COMPILE")()
    np.testing.assert_array_equal(np.transpose(found), expected)


def own_savic(t, doses, V, CL, MTT, n, lag):
    oral, ktr = doses.only(cmt=1), (n + 1) / MTT
    x = ktr * pt.maximum(t - oral.last_time - lag, 0)
    flow = oral.last_amount * ktr * pt.exp(n * pt.log(x) - x - pt.gammaln(n + 1))
    routes = doses.into("central", cmt=2)
    x = nl.solve(lambda t, central: {"central": flow - CL / V * central}, t, routes)
    return {"cp": x["central"] / V}


OWN = model_of(own_savic, V=V, CL=V * K, MTT=1.0, n=4.5, lag=0.3)
SAVIC = model_of(
    nl.compose(pk.savic, pk.linear, pk.one_compartment), V=V, CL=V * K, MTTa=1.0, Ntr=4.5, Tlag=0.3
)
WEIBULL = model_of(
    nl.compose(pk.weibull, pk.linear, pk.one_compartment),
    V=V, CL=V * K, Td=9.0, sigmoidicity=1.5, Tlag=0.3,
)  # fmt: skip
# The records, and the times and sizes of the doses that they stand for.
REGIMENS = {
    "single": ("TIME AMT;0 100", [(0, 1)]),
    "addl": ("TIME AMT ADDL II;0 100 3 12", [(12 * k, 1) for k in range(4)]),
    "steady": ("TIME AMT SS II;0 100 1 12", [(-12 * k, 1) for k in range(40)]),
    "added": (
        "TIME AMT SS II;-12 100 1 24;0 50 2 24",
        [(-12 * k, 1 if k % 2 else 0.5) for k in range(40)],
    ),
}


@pytest.mark.parametrize("model", [OWN, SAVIC], ids=["own", "library"])
@pytest.mark.parametrize("regimen", REGIMENS)
def test_savic_absorption_follows_its_closed_form(model, regimen):
    rows, doses = REGIMENS[regimen]
    expected = sum(size * through_chain(4.5, 1.0, TIMES - time - 0.3) for time, size in doses)
    check(model, study(rows), expected)


@pytest.mark.parametrize("model", [OWN, SAVIC], ids=["own", "library"])
def test_an_intravenous_dose_is_not_absorbed_and_a_reset_ends_absorption(model):
    data = study("TIME AMT CMT EVID;0 100 1 1;0.5 40 2 1;12 100 1 1;13 0 1 3")
    oral = sum(through_chain(4.5, 1.0, TIMES - time - 0.3) for time in (0, 12))
    check(model, data, (oral + 4 * np.exp(K * (0.5 - TIMES)) * (TIMES > 0.5)) * (TIMES < 13))


@pytest.mark.parametrize(("model", "name"), [(OWN, "MTT"), (SAVIC, "MTTa"), (WEIBULL, "Td")])
@pytest.mark.parametrize("regimen", ["addl", "steady", "added"])
def test_gradients_with_occasions_and_changing_covariates(model, name, regimen):
    data = study(REGIMENS[regimen][0], OCC=lambda t: 1 + (t > 1) + (t > 13), WT=lambda t: 70 + t)
    model = model.with_values(**{f"iov_{name}": 0.2}).with_effects(CL=nl.power("WT"))
    x, evaluate = likelihood_at_start(model.with_values(beta_CL_WT=0.7), data, tolerance=1e-10)
    assert_gradient(x + 0.05 * np.sin(np.arange(x.shape[1])), evaluate, step=1e-5, rtol=2e-4)


@pytest.mark.parametrize(
    ("model", "n"), [(at(OWN, lag=0, n=60), 60), (at(SAVIC, Tlag=0, Ntr=20000), 20000)]
)
def test_a_narrow_pulse_is_not_stepped_over(model, n):
    times = np.array([99.0, 190.0])
    expected = sum(through_chain(n, 1.0, times - time) for time in (0, 100))
    data = study("TIME AMT;0 100;100 100", times)
    np.testing.assert_allclose(predict(model, data), expected, rtol=1e-5)
    assert nl.exposure(model, data, start=0, end=1e5).AUC.item() == pytest.approx(200, rel=1e-6)


def depot_weibull(t, doses, V, CL, Td, shape, F):
    hazard = shape / Td * ((t - doses.last_time) / Td) ** (shape - 1)

    def rhs(t, depot, central):
        return {"depot": -hazard * depot, "central": hazard * depot - CL / V * central}

    return {"cp": nl.solve(rhs, t, doses.into("depot", bioavailability=F))["central"] / V}


@pytest.mark.parametrize("shape", [0.6, 2.5])
def test_a_rate_that_depends_on_the_time_since_the_dose(shape):
    model = model_of(depot_weibull, V=V, CL=V * K, Td=0.1, shape=shape, F=1)
    curve = stats.weibull_min(shape, scale=0.1)
    expected = absorbed(curve, TIMES) + absorbed(curve, TIMES - 12)
    check(model, study("TIME AMT;0 100;12 100"), expected)


def test_a_dose_with_no_bioavailability_is_still_the_last_dose():
    def structure(t, doses, k):
        def rhs(t, depot):
            return {"depot": doses.last_amount - k * depot}

        return {"cp": nl.solve(rhs, t, doses.into("depot", bioavailability=0))["depot"]}

    model = model_of(structure, k=K)
    check(model, study("TIME AMT;0 3"), -3 / K * np.expm1(-K * TIMES))
    check(model, study("TIME AMT SS II;0 3 1 12"), np.full(len(TIMES), 3 / K))


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        (lambda doses: {"initial": {"x": doses.last_amount}}, "last_amount.*as a regressor"),
        (lambda doses: {"doses": doses.into("x", lag=doses.last_time)}, "last_time.*regressor"),
        (lambda doses: doses.only(cmt=[]), "takes CMT values"),
    ],
)
def test_the_last_dose_is_refused_where_it_cannot_be_read(structure, message):
    def whole(t, doses, k):
        return nl.solve(lambda t, x: {"x": -k * x}, t, **structure(doses))

    with pytest.raises(ValueError, match=message):
        model_of(whole, "x", k=1)


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (OWN, "TIME AMT CMT;0 100 3", "CMT=3; the model takes CMT 1, 2.*doses.only"),
        (OWN, "TIME AMT RATE SS II;0 0 5 1 0", "constant infusion has no amount"),
        (SAVIC, "TIME AMT RATE;0 100 50", "set the rate themselves"),
        (SAVIC, "TIME AMT CMT EVID;0 100 1 1;1 0 -1 2", "no compartment there"),
        (at(SAVIC, Ntr=-0.5), "TIME AMT;0 100", "time or shape"),
        (at(WEIBULL, Td=-1), "TIME AMT;0 100", "time or shape"),
    ],
)
def test_doses_that_cannot_be_honoured_are_refused(model, rows, message):
    with pytest.raises(ValueError, match=message):
        predict(model, study(rows))


@pytest.mark.parametrize("shape", [0.3, 0.7, 1.0, 1.5, 40])
def test_weibull_doses_that_overlap_add_up(shape):
    curve, (rows, doses) = stats.weibull_min(shape, scale=9), REGIMENS["addl"]
    expected = sum(absorbed(curve, TIMES - time - 0.3) for time, _ in doses)
    check(at(WEIBULL, sigmoidicity=shape), study(rows), expected)


@pytest.mark.parametrize(("shape", "start"), [(0.2, 0), (0.3, 20000), (0.5, 0), (3, 0)])
def test_a_long_tail_loses_nothing_at_steady_state(shape, start):
    model = at(WEIBULL, sigmoidicity=shape)
    data = study(f"TIME AMT SS II;{start} 100 1 12", start + TIMES)
    assert nl.exposure(model, data).AUC.item() == pytest.approx(100 / (V * K), rel=1e-6)


def test_a_dose_keeps_the_profile_that_it_began_with():
    data = study("TIME AMT;0 100;12 100", FED=lambda t: 1.0 * (t > 3))
    model = WEIBULL.with_effects(Td=nl.linear("FED", ref=0)).with_values(beta_Td_FED=-5)
    first, second = (stats.weibull_min(1.5, scale=scale) for scale in (9, 4))
    check(model, data, absorbed(first, TIMES - 0.3) + absorbed(second, TIMES - 12.3))


@pytest.mark.parametrize("ka", [0.8, 3000])
@pytest.mark.parametrize("regimen", REGIMENS)
def test_a_whole_number_of_compartments_is_a_transit_chain(regimen, ka):
    shared, data = {"V": V, "CL": 1, "ka": ka, "F": 0.7, "Tlag": 14}, study(REGIMENS[regimen][0])
    rest = (pk.linear, pk.one_compartment)
    chain = model_of(nl.compose(pk.transit(3), *rest), MTT=15, **shared)
    check(
        model_of(nl.compose(pk.savic, *rest), MTTa=15, Ntr=2, **shared), data, predict(chain, data)
    )


@pytest.mark.parametrize("model", [OWN, SAVIC], ids=["own", "library"])
def test_exposure_at_steady_state(model):
    rows, doses = REGIMENS["steady"]
    grid = np.linspace(0, 12, 24001)
    curve = sum(through_chain(4.5, 1.0, grid - time - 0.3) for time, _ in doses)
    found = nl.exposure(model, study(rows)).iloc[0]
    assert [found.AUC, found.Cmax, found.trough] == pytest.approx([100, curve.max(), curve[-1]])
    assert found.Tmax == pytest.approx(grid[curve.argmax()], abs=1e-3)


def test_the_pymc_model_has_the_same_likelihood():
    model = OWN.fix(**{name: x for name, x in OWN.values.items() if name.endswith("_pop")})
    built = nl.to_pymc(model, study(REGIMENS["addl"][0]))
    graphs = [built.observedlogp, *built.replace_rvs_by_values([built["sigma_add_cp"]])]
    found, sigma = built.compile_fn(graphs)(built.initial_point())
    curve = sum(through_chain(4.5, 1.0, TIMES - 12 * k - 0.3) for k in range(4))
    assert found == pytest.approx(stats.norm.logpdf(1, curve, sigma).sum(), rel=1e-4)


def test_a_fit_recovers_the_number_of_compartments(tmp_path):
    rng, count = np.random.default_rng(1), 30
    times = np.array([0.5, 1, 1.5, 2, 3, 4, 8, 16])
    curves = [through_chain(5.5, 2 * np.exp(0.2 * z), times) for z in rng.normal(size=count)]
    values = np.column_stack([np.full(count, np.nan), curves + rng.normal(0, 0.2, (count, 8))])
    frame = pd.DataFrame({"ID": np.repeat(range(count), 9), "TIME": np.tile([0, *times], count)})
    data = nl.Data(frame.assign(AMT=100.0 * (frame.TIME == 0), DV=values.ravel()))
    parameters = {name: nl.lognormal(x, omega=0) for name, x in {"V": 8, "CL": 2, "Ntr": 2}.items()}
    parameters |= {"MTTa": nl.lognormal(1.5, omega=0.3), "Tlag": nl.fixed(0)}
    fit = studies.fit(nl.Model(SAVIC.structure, parameters, {"cp": nl.error(add=1)}), data)
    found = fit.summary().loc["Ntr_pop"]
    assert fit.converged and abs(found.estimate - 5.5) < 3 * found.se < 1.5
    nl.save(fit, tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(nl.load(tmp_path / "fit.nc").predictions(), fit.predictions())


PERIPHERY = {"V1": 10, "CL": 1, "Q2": 2, "V2": 20, "Q3": 1, "V3": 40}
QSS = {"V1": 10, "CL": 1, "Q": 2, "V2": 20, "kint": 0.5, "kdeg": 0.2, "CLm": 2, "Vm": 5}


@pytest.mark.parametrize(
    ("structure", "output", "values", "concentrations"),
    [
        (pk.oral_3cpt, "cp", PERIPHERY | {"ka": 1}, {}),
        (
            nl.compose(pk.intravenous, pk.michaelis_menten, pk.one_compartment),
            "cp", {"V": 10, "CL": 0.2}, {"Vmax": 4, "Km": 2},
        ),
        (
            nl.compose(pk.intravenous, pk.target_mediated_qss, pk.two_compartments, pk.metabolite),
            "cm", QSS, {"Kss": 0.3, "R0": 2},
        ),
    ],
)  # fmt: skip
def test_a_unit_scale_changes_only_the_unit(structure, output, values, concentrations):
    data, scaled = study(REGIMENS["addl"][0]), {k: 1000 * x for k, x in concentrations.items()}
    plain = predict(model_of(structure, output, **values, **concentrations), data)
    found = predict(model_of(structure, output, **values, **scaled, unit_scale=1000), data)
    np.testing.assert_allclose(found, 1000 * plain, rtol=1e-6)


def test_the_command_takes_a_unit_scale_and_the_weibull_absorption():
    def model(*flags):
        command = ["fit", "study.csv", "--out", "out", "--model", "weibull+linear+one_compartment"]
        starts = ["--start", "V=10", "CL=1", "Td=9", "sigmoidicity=1.5"]
        return inputs.model(parser().parse_args([*command, *starts, *flags]), data)

    data = study("TIME AMT;0 100")
    scaled = model("--unit-scale", "1000").with_values(sigma_add_cp=1, sigma_prop_cp=0.1)
    expected = 1000 * absorbed(stats.weibull_min(1.5, scale=9), TIMES)
    np.testing.assert_allclose(predict(scaled, data), expected, rtol=3e-6)
    assert "unit_scale_pop" in scaled.fixed
    with pytest.raises(ValueError, match="--unit-scale"):
        model("unit_scale=1000")
