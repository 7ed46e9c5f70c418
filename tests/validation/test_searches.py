"""PsN's stepwise search, and agreement between seeds."""

from collections import Counter

import pytest

import nlme_pymc as nl
from tests import reference, studies
from tests.studies import AGE, SEX, WT
from tests.validation import table1_models


def test_psn_scm_on_phenobarbital():
    fit = studies.fit(
        studies.bolus_model(error=nl.error(add=3)), reference.data("other/phenobarbital_scm.csv")
    )
    candidates = {
        "CL": [nl.categorical("APGR"), nl.proportional("CV1"), nl.proportional("WT")],
        "V": [nl.proportional("CV2"), nl.categorical("CVD1"), nl.proportional("WT")],
    }
    search = nl.scm(
        fit,
        candidates,
        criterion=nl.LRT(forward=0.4, backward=0.001),
        random_seed=1,
        progressbar=False,
    )
    assert search.steps.action[search.steps.accepted].tolist()[1:3] == ["+ WT on V", "+ WT on CL"]
    assert search.relations == {("V", "WT"), ("CL", "WT")}
    psn, best = reference.result("psn_scm_pheno")["final"], search.best
    for ours, theirs in {
        "beta_V_WT": "V_WT",
        "beta_CL_WT": "CL_WT",
        "V_pop": "V",
        "CL_pop": "CL",
    }.items():
        assert abs(best.estimates[ours] - psn[theirs]) < best.standard_errors[ours]


@pytest.mark.parametrize("name", ["warfarin", "tobramycin"])
def test_seeds_agree(name):
    if name == "warfarin":
        model, data, candidates = (
            studies.warfarin_model(),
            reference.data("cossac/warfarin_pk.csv"),
            [WT, AGE, SEX],
        )
    else:
        _, model, data, candidates, _ = table1_models.tobramycin()
    searches = (
        nl.cossac(studies.fit(model, data, s), candidates, random_seed=s, progressbar=False)
        for s in range(20)
    )
    assert max(Counter(frozenset(search.relations) for search in searches).values()) >= 19
