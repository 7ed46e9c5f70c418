"""Other outcomes at their quadrature optima, and other tools' estimates under our likelihood."""

import numpy as np
import pytest

import nlme_pymc as nl
from tests import outcomes, reference, studies


@pytest.mark.parametrize(
    ("case", "optimum"),
    [
        (outcomes.toenail, 1250.87),
        (outcomes.knee, 859.18),
        (outcomes.rapi, 21454.27),
        (outcomes.lung, 2268.99),
    ],
)
def test_the_quadrature_optimum_is_reached(case, optimum):
    fit = studies.fit(*case())
    likelihood = fit.likelihood()
    print(likelihood)
    assert fit.converged
    assert abs(likelihood.minus2ll - optimum) < max(0.3, 3 * likelihood.mc_error)


def assert_no_worse(model, data, theirs):
    """Within the Monte Carlo error of the difference, since both may be at the same optimum."""
    fits = [studies.evaluate(model.with_values(**theirs), data), studies.fit(model, data)]
    ours = nl.compare(fits).iloc[1]
    print(ours.minus2ll, ours.delta, ours.delta_mc_error)
    assert ours.converged
    assert ours.delta < 2 * ours.delta_mc_error


def test_censored_parent_and_metabolite_against_monolix():
    names = {
        "a1_Cp": "sigma_add_Cp",
        "b1_Cp": "sigma_prop_Cp",
        "a2_Cm": "sigma_add_Cm",
        "b2_Cm": "sigma_prop_Cm",
    }
    theirs = reference.result("monolix_parent_metabolite")["estimates"]
    assert_no_worse(
        *outcomes.parent_and_metabolite(), {names.get(k, k): v for k, v in theirs.items()}
    )


def test_phenobarbital_against_nonmem():
    theirs = reference.result("nonmem_pheno_base")["estimates"]
    names = ["CL_pop", "V_pop", "sigma_prop_cp", "omega_CL", "omega_V"]
    values = np.array(list(theirs.values())) ** [1, 1, 0.5, 0.5, 0.5]
    assert_no_worse(
        studies.bolus_model(), reference.data("other/phenobarbital.csv"), dict(zip(names, values))
    )


def test_mavoglurant_fits_with_occasions():
    model, data = outcomes.mavoglurant()
    fits = [studies.fit(model.with_values(iov_CL=0), data), studies.fit(model, data)]
    print(fits[1], nl.compare(fits).T)
    assert fits[1].converged
    assert not fits[1].unidentified
    assert nl.compare(fits).delta_bicc[1] < 0


def test_phenobarbital_with_a_block_against_monolix():
    names = ["CL_pop", "V_pop", "omega_CL", "omega_V", "corr_V_CL", "sigma_add_cp"]
    theirs = dict(zip(names, reference.result("monolix_pheno_corr")["estimates"].values()))
    model = studies.bolus_model(error=nl.error(add=3)).with_correlation("V", "CL")
    assert_no_worse(model, reference.data("other/phenobarbital.csv"), theirs)


def test_theophylline_against_monolix():
    names = [
        "ka_pop",
        "V_pop",
        "CL_pop",
        "omega_ka",
        "omega_V",
        "omega_CL",
        "sigma_add_cp",
        "sigma_prop_cp",
    ]
    theirs = dict(zip(names, reference.result("monolix_theophylline")["estimates"].values()))
    model = nl.Model(nl.pk.oral_1cpt, observations={"cp": nl.error(form="sum")})
    assert_no_worse(model, reference.data("cossac/theophylline.csv"), theirs)


def test_theophylline_against_nonmem():
    def structure(t, doses, ka, V, k):
        return nl.pk.oral_1cpt(t, doses, V, k * V, ka)

    starts = {"ka": nl.lognormal(1), "V": nl.lognormal(20), "k": nl.lognormal(0.1)}
    model = nl.Model(structure, starts, {"cp": nl.error(add=0.5, prop=0.2)}).with_correlation(
        *starts
    )
    nonmem = reference.result("nonmem_theophylline")["FOCEI"]
    sd = np.sqrt([row[-1] for row in nonmem["omega_lower"]])
    correlations = [
        nonmem["omega_lower"][j][i] / sd[i] / sd[j] for i, j in [(0, 1), (0, 2), (1, 2)]
    ]
    values = [*nonmem["theta"], *sd, *correlations, *np.sqrt(nonmem["sigma"][::-1])]
    frame = reference.frame("other/theophylline_132.csv")
    assert_no_worse(
        model, nl.Data(frame.assign(AMT=320 * frame.EVID)), dict(zip(model.values, values))
    )
