"""Predictions and residuals beside NONMEM's and Monolix's tables."""

import numpy as np
import pytensor.tensor as pt

import nlme_pymc as nl
from tests import reference, studies
from tests.validation.test_warfarin import at_monolix_estimates


def assert_same(ours, theirs):
    """NONMEM prints five digits."""
    np.testing.assert_allclose(ours[["PRED", "IPRED"]], theirs[["PRED", "IPRED"]], rtol=1e-4)
    np.testing.assert_allclose(ours.CWRES, theirs.CWRES, atol=2e-4)


def test_nonmem_on_phenobarbital():
    frame = reference.frame("other/phenobarbital.csv")
    data = nl.Data(frame.assign(LOW=(frame.APGR < 5) * 1))
    weight = nl.power("WT", ref=1)
    model = studies.bolus_model().with_effects(CL=weight, V=[weight, nl.categorical("LOW", ref=0)])
    result = reference.result("nonmem_pheno_final")
    CL, V, low, *variances = result["estimates"].values()
    spreads = dict(zip(["sigma_prop_cp", "omega_CL", "omega_V"], np.sqrt(variances)))
    model = model.resolve(data).with_values(
        CL_pop=CL, V_pop=V, beta_CL_WT=1, beta_V_WT=1, beta_V_LOW_1=np.log1p(low), **spreads
    )
    ours = studies.evaluate(model, data).predictions()
    assert_same(ours, reference.frame(result["tables"]["table"]).loc[ours.index])


def test_nonmem_on_wangs_example():
    def decay(t, ke):
        return {"y": 10 * pt.exp(-ke * t)}

    model = nl.Model(decay, {"ke": nl.lognormal(0.5, omega=0.2)}, {"y": nl.error(prop=0.1**0.5)})
    ours = studies.evaluate(model, reference.data("other/wang2007.csv")).predictions()
    theirs = reference.frame("reference/tables/nonmem_wang2007_table.csv")
    assert_same(ours, theirs.rename(columns={"IPRE": "IPRED"}))


def test_monolix_on_warfarin():
    ours = at_monolix_estimates().predictions()
    theirs = reference.frame(reference.result("monolix_warfarin_wt")["tables"]["predictions"])
    np.testing.assert_allclose(ours.PRED, theirs.popPred, rtol=1e-5)
    np.testing.assert_allclose(ours.IPRED, theirs.indivPred_mode, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(ours.IWRES, theirs.indWRes_mode, atol=5e-3)
