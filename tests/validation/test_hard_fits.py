"""Mavoglurant, with the starts and the models that a newcomer tried; and a paediatric study."""

import pytensor.tensor as pt
import pytest

import nlme_pymc as nl
from tests import reference, studies

FILE = "other/mavoglurant.csv"


@pytest.mark.parametrize("seed", [1, 5])
def test_starts_in_the_wrong_unit_reach_the_same_optimum(seed):
    def fit(unit):
        starts = {"V1": 60, "CL": 30, "Q": 30, "V2": 150}
        parameters = {name: nl.lognormal(value * unit) for name, value in starts.items()}
        model = nl.Model(nl.pk.iv_2cpt, parameters, {"cp": nl.error(add=1, prop=0.2)})
        return studies.fit(model, reference.data(FILE), seed).likelihood()

    right, wrong = fit(1e-3), fit(1)
    assert abs(wrong.minus2ll - right.minus2ll) < 3 * (right.mc_error + wrong.mc_error)


def test_a_long_ridge_is_followed_to_its_end():
    parameters = {name: nl.lognormal() for name in ("V1", "CL", "Q2", "V2", "Q3", "V3")}
    model = nl.Model(nl.pk.iv_3cpt, parameters, {"cp": nl.log_error(0.2)})
    fit = studies.fit(model.with_values(iov_V1=0.1, iov_CL=0.1), reference.data(FILE))
    again = studies.fit(fit.model, fit.data, seed=2)
    first, second = fit.likelihood(), again.likelihood()
    assert first.minus2ll - second.minus2ll < 3 * (first.mc_error + second.mc_error)
    # SAEM's first run leaves V2 near 55 litres, 25 points of -2LL short.
    assert 1000 * fit.estimates.V2_pop < 30


def clearance(CLr, CLnr, TM50, hill, PMA, RF):
    return CLr * RF + CLnr * PMA**hill / (PMA**hill + TM50**hill)


def by_assay(cp, noise, ASSAY, ratio):
    return noise * pt.switch(pt.eq(ASSAY, 1), 1, ratio) * cp


def paediatric():
    starts = {"V2": 30, "Q": 4, "CLr": 3, "CLnr": 5, "TM50": 55, "hill": 2.5, "ratio": 1}
    parameters = {
        "ka": nl.lognormal(1, omega=0.5),
        "V1": nl.lognormal(20, omega=0.5),
        "CL": nl.lognormal(clearance, omega=0.5),
        "F": nl.lognormal(nl.fixed(1), omega=0, iov=0.3),
        "noise": nl.lognormal(0.2, omega=0.3),
    } | {name: nl.lognormal(value, omega=0) for name, value in starts.items()}
    model = nl.Model(
        nl.pk.oral_2cpt,
        parameters,
        {"cp": nl.error(sd=by_assay)},
        regressors=["PMA", "RF", "ASSAY"],
    )
    flow, volume = nl.power("WT", ref=70, shared="flow"), nl.power("WT", ref=70)
    model = model.with_effects(CL=flow, Q=flow, V1=volume, V2=volume).fix(
        beta_V1_WT=1, beta_V2_WT=1
    )
    return model.with_values(beta_flow=0.7), reference.data("../hard/paediatric.csv")


def test_a_paediatric_model_needs_no_dummy_parameter():
    fit = studies.fit(*paediatric())
    assert fit.converged and fit.likelihood().minus2ll < 1525.0 + 1
    rows = fit.predictions()
    assert (rows.IWRES.notna().to_numpy() == (fit.data.observations.cens == 0).to_numpy()).all()
    forest = nl.covariate_effects(fit, random_seed=1).loc["CL"]
    for column in ("PMA", "RF"):
        assert forest.loc[column].upper.iloc[0] < 1 < forest.loc[column].lower.iloc[1]
