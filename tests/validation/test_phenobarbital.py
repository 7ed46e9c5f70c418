"""The exact optimum, from quadrature."""

import numpy as np
import pytest

import nlme_pymc as nl
from tests import reference, studies

WT = nl.power("WT", ref=1.3)
EFFECTS = {"base": {}, "WT on V": {"V": WT}, "WT on CL and V": {"V": WT, "CL": WT}}


@pytest.mark.parametrize("name", EFFECTS)
def test_every_seed_reaches_the_quadrature_optimum(name):
    exact = reference.result("quadrature_pheno")["fits"][name]["minus2LL"]
    model = studies.bolus_model().with_effects(**EFFECTS[name])
    data = reference.data("other/phenobarbital.csv")
    results = [studies.fit(model, data, seed).likelihood() for seed in range(10)]
    gaps = np.array([result.minus2ll - exact for result in results])
    errors = np.array([result.mc_error for result in results])
    assert abs(gaps).max() < 0.3
    assert (abs(gaps) < 3 * errors).all()
