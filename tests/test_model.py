import math

import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nlme_pymc as nl
from nlme_pymc.model.population import Population
from tests.studies import AGE, SEX, WT, table, warfarin_model

MODEL = warfarin_model()
DATA = nl.datasets.warfarin().select("cp")


def test_edits_leave_the_original_alone():
    edited = MODEL.with_effects(V=WT, CL=[WT, SEX]).with_correlation("CL", "V")
    edited = edited.with_values(ka_pop=1.5, corr_V_CL=0.3).fix(beta_CL_WT=0.75).resolve(DATA)
    expected = {"ka_pop": 1.5, "corr_CL_V": 0.3, "beta_CL_WT": 0.75, "beta_CL_SEX_0": 0}
    assert edited.values.items() >= expected.items()
    assert edited.fixed == {"beta_CL_WT"}
    assert edited.without_effects(CL="WT").relations == {("V", "WT"), ("CL", "SEX")}
    assert not edited.without_effects().fixed
    assert MODEL.values["ka_pop"] == 1
    assert not MODEL.relations
    with pytest.raises(AttributeError):
        MODEL.regressors = ("WT",)


def test_references_come_from_subjects_and_are_kept():
    data = nl.Data(table("ID TIME DV WT G;1 0 1 50 a;1 1 1 50 a;1 2 1 50 a;2 0 1 60 b;3 0 1 90 b"))
    model = MODEL.with_effects(V=[nl.power("WT"), nl.categorical("G")]).resolve(data)
    assert [term.ref for term in model.effects["V"]] == [60, "b"]
    other = nl.Data(table("ID TIME DV WT G;1 0 1 120 a"))
    means = Population(model.with_values(beta_V_WT=1, beta_V_G_a=0.5), other)
    assert means.distribution(means.start).means[0, 2] == pytest.approx(np.log(8 * 2) + 0.5)


def test_overlapping_blocks_merge():
    model = MODEL.with_correlation("V", "CL").with_correlation("ka", "V")
    assert model.blocks == [["ka", "V", "CL"]]
    assert len(model.correlations) == 3


def test_print_shows_the_equations():
    text = str(MODEL.with_effects(V=WT).fix("ka_pop"))
    assert "d central/dt = ka * depot - CL * central / V" in text
    assert "log(V) = log(V_pop) + beta_V_WT * log(WT / 70) + eta_V" in text
    assert "cp ~ Normal(cp, sigma_add_cp + sigma_prop_cp * cp)" in text
    assert "ka_pop = 1 (fixed)" in text


@pytest.mark.parametrize(
    ("parameter", "at_one"),
    [
        (nl.normal(0.3), 1.0),
        (nl.lognormal(0.3), np.e),
        (nl.logitnormal(0.3), 0.7310585786),
        (nl.probitnormal(0.3), 0.8413447461),
        (nl.logitnormal(0.3, lower=-1, upper=3), 4 * 0.7310585786 - 1),
    ],
)
def test_families_agree_on_arrays_and_tensors(parameter, at_one):
    scale, symbol = parameter.scale, pt.dscalar()
    assert scale.natural(1.0) == pytest.approx(at_one)
    assert scale.natural(symbol).eval({symbol: 1.0}, mode="FAST_COMPILE") == pytest.approx(at_one)
    assert scale.transformed(at_one) == pytest.approx(1.0)


BLOCK = Population(MODEL.with_correlation("Tlag", "ka", "V", "CL"), DATA)


@given(st.lists(st.floats(-2, 2), min_size=len(BLOCK.names), max_size=len(BLOCK.names)))
def test_any_theta_is_a_valid_model_and_comes_back(numbers):
    theta = BLOCK.covariance.with_least_pivots(np.array(numbers), 0.1)
    assert np.linalg.eigvalsh(BLOCK.distribution(theta).covariance)[0] > 0
    np.testing.assert_allclose(BLOCK.unconstrained(BLOCK.model_at(theta).values), theta, atol=1e-7)


def build(structure=nl.pk.iv_1cpt, observations=None, **parameters):
    parameters = {"V": nl.lognormal(1), "CL": nl.lognormal(1)} | parameters
    return nl.Model(structure, parameters, observations or {"cp": nl.error(add=1)})


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: build(nl.pk.oral_1cpt), "oral_1cpt needs 'ka'. Declare it"),
        (lambda: build(Cl=nl.lognormal(1)), "'Cl' has no effect.*takes t, doses, V, CL"),
        (lambda: build(lambda t, V, CL: {"cp": V * t}), "'CL' has no effect"),
        (lambda: build(lambda t, V, CL: V * CL), "outputs in a dict"),
        (lambda: build(observations={"y": nl.error(add=1)}), "reads 'y', which is not an output"),
        (lambda: build(V=8.0), "Declare it with nl.lognormal"),
        (lambda: nl.lognormal(0), "cannot be 0"),
        (lambda: nl.lognormal(1, omega=-1), "standard deviations"),
        (lambda: nl.error(add=1, form="both"), "'squares' or 'sum'"),
        (lambda: MODEL.with_effects(Vc=WT), "'Vc' is not a parameter"),
        (lambda: MODEL.with_effects(V="WT"), "not a covariate term"),
        (lambda: MODEL.with_effects(V=[WT, nl.power("WT")]), "already has an effect of WT"),
        (lambda: MODEL.without_effects(V=AGE), "no effect of AGE"),
        (lambda: MODEL.with_values(V=3), "no 'V'.*V_pop"),
        (lambda: MODEL.with_values(omega_V=0).with_correlation("V", "CL"), "no random effect"),
        (lambda: MODEL.with_effects(V=nl.power("BMI")).resolve(DATA), "no covariate 'BMI'"),
        (lambda: MODEL.with_effects(V=SEX).fix(beta_V_SEX_7=1).resolve(DATA), "matches no level"),
        (lambda: Population(MODEL.with_effects(V=nl.power("SEX")), DATA), "undefined for subject"),
    ],
)
def test_mistakes_are_named(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()


def test_a_value_that_is_still_to_be_guessed_cannot_be_fixed():
    model = nl.Model(nl.pk.iv_1cpt)
    assert "V_pop = auto" in str(model)
    with pytest.raises(ValueError, match="no value to fix"):
        model.fix("V_pop")


def test_rounding_keeps_a_number_fixed_and_a_conversion_says_what_to_do():
    assert repr(round(nl.fixed(2.22), 1)) == "fixed(2.2)"
    assert repr(round(nl.fixed(2.22))) == "fixed(2.0)"
    for convert in (int, math.trunc, math.floor):
        with pytest.raises(ValueError, match="Compute with plain numbers"):
            convert(nl.fixed(2))
    with pytest.raises(ValueError, match="no value to compute with"):
        round(nl.auto, 1)
