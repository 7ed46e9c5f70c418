"""Fits of the larger structural models."""

import numpy as np
import pytest

import nlme_pymc as nl
from nlme_pymc import pk
from tests import reference, studies
from tests.benchmarks import cases

ACOP = {
    "Bolus_1CPT": pk.iv_1cpt,
    "Oral_2CPT": pk.oral_2cpt,
    "Oral_1CPTMM": nl.compose(pk.first_order, pk.michaelis_menten, pk.one_compartment),
    "Infusion_2CPTMM": nl.compose(pk.intravenous, pk.michaelis_menten, pk.two_compartments),
}


@pytest.mark.parametrize("name", ACOP)
def test_the_simulated_truth_is_recovered(name):
    names = {"KA": "ka", "VM": "Vmax", "KM": "Km"} | ({"V": "V1"} if "2CPT" in name else {})
    realised = reference.result("acop_truth")["realised_from_individual_columns"][name]
    truth = {names.get(key, key): value for key, value in realised.items()}
    frame = reference.frame(f"acop/{name}.csv")
    frame = frame[
        [c for c in frame if c in ("ID", "TIME", "DV", "MDV", "AMT", "RATE", "EVID", "CMT")]
    ]
    starts = {
        k: nl.lognormal(v["geomean"] * 2.0 ** (-1) ** j) for j, (k, v) in enumerate(truth.items())
    }
    fit = studies.fit(nl.Model(ACOP[name], starts, {"cp": nl.error(prop=0.3)}), nl.Data(frame))
    expected = {f"{k}_pop": v["geomean"] for k, v in truth.items()} | {"sigma_prop_cp": 0.2}
    expected |= {f"omega_{k}": v["sd_log"] for k, v in truth.items()}
    z = {k: (fit.estimates[k] - value) / fit.standard_errors[k] for k, value in expected.items()}
    assert fit.converged
    assert np.abs(list(z.values())).max() < 3, z


@pytest.mark.parametrize(("case", "target"), [(cases.remifentanil, 7088), (cases.turnover, 2063)])
def test_the_best_likelihood_of_the_peers_is_reached(case, target):
    fit = studies.fit(*case()[:2])
    assert fit.converged
    assert fit.likelihood().minus2ll <= target


def paclitaxel(t, doses, V1I, V2I, CLI, CIRC0, MTT, SLOPU, GAMMA):
    cp = pk.iv_2cpt(t, doses, V1I, CLI, 204, V2I)["cp"]
    return nl.pd.friberg(t, cp, CIRC0, MTT, SLOPU, GAMMA)


def friberg_model(values, omegas, error):
    parameters = {k: nl.lognormal(v, omega=omegas.get(k, 0)) for k, v in values.items()}
    observations = {"circulating": nl.error(prop=error)}
    return nl.Model(paclitaxel, parameters, observations, regressors=["V1I", "V2I", "CLI"])


@pytest.mark.parametrize("signs", [(1, -1, 1, -1), (-1, 1, -1, 1), (1, 1, 1, 1), (-1, -1, -1, -1)])
def test_friberg_from_starts_twofold_off_is_no_worse_than_nonmem(signs):
    nonmem, data = (
        reference.result("ddmore186_wbc")["nonmem"],
        reference.data("other/wbc_paclitaxel_ddmore186.csv"),
    )
    values = {name: nonmem[name] for name in ("CIRC0", "MTT", "SLOPU", "GAMMA")}
    omegas = {name: variance**0.5 for name, variance in nonmem["omega2"].items()}
    theirs = studies.evaluate(friberg_model(values, omegas, nonmem["prop_sd"]), data)
    starts = {name: value * 2.0**sign for (name, value), sign in zip(values.items(), signs)}
    ours = studies.fit(
        friberg_model(starts, dict.fromkeys(omegas, 1.0), 2 * nonmem["prop_sd"]), data
    )
    assert ours.converged
    assert ours.likelihood().minus2ll <= theirs.likelihood().minus2ll
