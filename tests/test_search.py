import numpy as np
import pytest
from scipy import stats

import nlme_pymc as nl
from nlme_pymc.compiler.native import loaded_functions
from nlme_pymc.covariates.correlation import log_p_value
from nlme_pymc.covariates.criteria import Gap
from tests import studies

FRAME = studies.line_frame(corr=0.0)
TERMS = [nl.linear("X", ref=0), nl.linear("Z", ref=0), nl.categorical("G")]
QUIET = {"random_seed": 1, "progressbar": False}


@pytest.fixture(scope="module")
def base():
    return studies.fit(studies.line_model(), nl.Data(FRAME))


def test_correlation_tests_are_pearson_and_anova():
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=30), np.arange(30) % 3
    y = 0.3 * x + rng.normal(size=30)
    assert np.exp(log_p_value(y, x[:, None])) == pytest.approx(stats.pearsonr(x, y).pvalue)
    anova = stats.f_oneway(*(y[group == k] for k in range(3)))
    assert np.exp(log_p_value(y, np.eye(3)[group, 1:])) == pytest.approx(anova.pvalue)


def test_p_values_have_the_right_degrees_of_freedom_and_never_underflow():
    assert np.exp(Gap(5.0, 3, 0).log_p) == pytest.approx(0.172, abs=5e-4)
    assert Gap(3000.0, 2, 0).log_p == pytest.approx(-1500)
    x = np.arange(5000.0)[:, None]
    noise = np.random.default_rng(0).normal(size=5000)
    assert -np.inf < log_p_value(x[:, 0] + noise, x) < log_p_value(x[:, 0] + 9 * noise, x) < -1000


@pytest.mark.parametrize("likelihood", ["importance", "linearization"])
@pytest.mark.parametrize("reweight", [True, False])
def test_cossac_finds_the_relation_and_scores_it_exactly(base, likelihood, reweight):
    compiled = loaded_functions()
    search = nl.cossac(base, TERMS, likelihood=likelihood, reweight=reweight, **QUIET)
    assert loaded_functions() == compiled
    assert search.relations == {("a", "X")}
    before, after = (
        studies.optimum(lambda v: studies.line_minus2ll(FRAME, v), fit.estimates)[1]
        for fit in (base, search.best)
    )
    step = search.steps[search.steps.best].iloc[0]
    assert abs(step.delta - (after - before)) < 4 * step.mc_error + 0.01
    assert search.model(step.name).values == search.best.model.values


def test_cossac_starts_by_removing_what_is_not_needed():
    model = studies.line_model().with_effects(a=TERMS[0], b=TERMS[1])
    search = nl.cossac(studies.fit(model, nl.Data(FRAME)), TERMS, **QUIET)
    assert search.steps.action[1] == "- Z on b"
    assert search.relations == {("a", "X")}
