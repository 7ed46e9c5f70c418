"""Base models for the ten data sets of the COSSAC paper's Table 1 that are public.

The paper gives each one's parameters and covariates, but not its error model or starting values.
Every parameter here is log-normal and independent unless it says otherwise.
"""

from typing import NamedTuple

import nlme_pymc as nl
from tests import reference, studies
from tests.benchmarks import cases

COMBINED = {"cp": nl.error(form="sum")}
BODY = ("AGE", "BSA", "HT", "LBM", "WT")
HEART = ("AGE", "HT", "WT", "DIABP", "SYSBP")


class Row(NamedTuple):
    """``paper`` is its name in the table, and ``selected`` the model that its COSSAC chose."""

    paper: str
    model: nl.Model
    data: nl.Data
    candidates: list
    selected: dict[str, str]


def terms(categories, powers):
    return [*map(nl.categorical, categories), *map(nl.power, powers)]


def remifentanil():
    selected = {"SEX": "V3", "AGE": "CL Q2 V2 V3", "BSA": "CL", "LBM": "V1 V2"}
    return Row("Remifentanil PK", *cases.remifentanil()[:2], terms(["SEX"], BODY), selected)


def theophylline():
    model, data = (
        nl.Model(nl.pk.oral_1cpt, observations=COMBINED),
        reference.data("cossac/theophylline.csv"),
    )
    return Row("Theophylline PK", model, data, terms(["SEX"], ["WT"]), {})


def _two_compartments(name):
    """Amounts are scaled to the unit of the concentrations."""
    frame = reference.frame(f"cossac/{name}.csv")
    parameters = {key: nl.lognormal() for key in ("Tlag", "ka", "CL", "V1", "Q", "V2")}
    return nl.Model(nl.pk.oral_2cpt, parameters, COMBINED), frame.assign(AMT=1000 * frame.AMT)


def verapamil():
    model, frame = _two_compartments("verapamil_pk")
    selected = {"SEX": "CL V1 ka", "AGE": "ka", "WT": "Q V2"}
    return Row("Verapamil PK", model, nl.Data(frame), terms(["SEX", "RACE"], HEART), selected)


def quinidine():
    model, frame = _two_compartments("quinidine_dense_pk")
    return Row(
        "Quinidine PK", model, nl.Data(frame), terms(["SEX", "RACE"], HEART), {"SEX": "CL V1"}
    )


def tobramycin():
    model, data = (
        nl.Model(nl.pk.iv_1cpt, observations=COMBINED),
        reference.data("cossac/tobramycin.csv"),
    )
    candidates = terms(["SEX"], ["AGE", "CLCR", "WT"])
    return Row("Tobramycin sp. PK", model, data, candidates, {"CLCR": "CL", "WT": "V"})


def remifentanil_pd():
    kinetics = studies.fit(*cases.remifentanil()[:2])
    names = list(kinetics.model.parameters)
    data = reference.data("cossac/remifentanil_pkpd.csv", endpoints={1: "cp", 2: "effect"})
    parameters = cases.lognormals(ke0=0.5, E0=20, IC50=12, hill=2) | {"Imax": nl.logitnormal(0.7)}
    structure = nl.compose(nl.pk.iv_3cpt, nl.pd.effect_compartment, nl.pd.imax)
    model = nl.Model(structure, parameters, {"effect": nl.error(add=2)}, regressors=names)
    data, selected = (
        data.join(kinetics.modes[names]),
        {"SEX": "hill", "AGE": "IC50 hill ke0", "HT": "hill"},
    )
    return Row("Remifentanil seqPD", model, data, terms(["SEX"], BODY), selected)


def dofetilide():
    def interval(cp, intercept, slope):
        return {"qtc": intercept + slope * cp}

    kinetics, frame = _two_compartments("dofetilide_pkpd")
    # The paper's BICc difference fits an intercept with no variability.
    effect = {"intercept": nl.lognormal(390, omega=0), "slope": nl.lognormal(0.025)}
    errors = COMBINED | {"qtc": nl.error(add=15)}
    model = nl.Model(
        nl.compose(nl.pk.oral_2cpt, interval), {**kinetics.parameters, **effect}, errors
    )
    data, selected = (
        nl.Data(frame, endpoints={1: "cp", 2: "qtc"}),
        {"RACE": "intercept ka", "WT": "V1"},
    )
    return Row("Dofetilide PK/PD", model, data, terms(["SEX", "RACE"], HEART), selected)


def warfarin():
    return Row("Warfarin PK/PD", *cases.turnover()[:2], terms(["SEX"], ["AGE", "WT"]), {"WT": "V"})


def cholesterol():
    def progression(t, Chol0, slope):
        return {"y": Chol0 + slope * t}

    model = nl.Model(
        progression, {"Chol0": nl.lognormal(200), "slope": nl.normal(2)}, {"y": nl.error(add=20)}
    )
    data, selected = (
        reference.data("cossac/cholesterol.csv"),
        {"AGE": "Chol0 slope", "SEX": "slope"},
    )
    return Row("Cholesterol", model, data, terms(["SEX"], ["AGE"]), selected)


def lung():
    model = nl.Model(
        nl.survival.gompertz, cases.lognormals(Te=700, k=1), {"death": nl.time_to_event()}
    )
    scores = [nl.linear(name, fill="ref") for name in ("ECOG_PH", "KARNO_PAT", "KARNO_PH", "AGE")]
    data, selected = (
        reference.data("cossac/lung_survival.csv"),
        {"AGE": "k", "ECOG_PH": "Te", "SEX": "Te"},
    )
    return Row("Lung cancer survival", model, data, [nl.categorical("SEX"), *scores], selected)


_ALL = (theophylline, tobramycin, cholesterol, lung, quinidine, verapamil)
ROWS = {row.__name__: row for row in (*_ALL, remifentanil, remifentanil_pd, dofetilide, warfarin)}
