"""Mixtures of subpopulations, against the closed form of straight lines."""

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import nlme_pymc as nl
from tests import studies

GROUP = nl.latent("group")


def mixed_lines(shifts, shares, seed=0, n=120, omega=(1.0, 0.3)):
    """``shifts`` has each class's change in the intercept and the slope."""
    frame = studies.line_frame(seed, n, omega, corr=0, effect=0)
    classes = np.random.default_rng(seed + 1).choice(len(shares), n, p=shares)
    a, b = np.array(shifts)[classes[frame.ID - 1]].T
    return frame.assign(DV=frame.DV + a + b * frame.TIME)


def log_joint(frame, values, levels=2):
    """By subject and class."""
    values = dict(values)
    means, omega, design = studies.line_moments(frame, values)
    normal = stats.multivariate_normal(
        cov=design @ omega @ design.T + values["sigma_add_y"] ** 2 * np.eye(4)
    )
    shifts = [[values.get(f"beta_{p}_group_{k}", 0.0) for p in "ab"] for k in range(1, levels + 1)]
    shares = [values[f"share_group_{k}"] for k in range(2, levels + 1)]
    observed = frame.DV.to_numpy().reshape(-1, 4)
    densities = [normal.logpdf(observed - (means + shift) @ design.T) for shift in shifts]
    return np.transpose(densities) + np.log([1 - sum(shares), *shares])


def minus2ll(frame, values, levels=2):
    return -2 * special.logsumexp(log_joint(frame, values, levels), axis=1).sum()


FRAME = mixed_lines([[0, 0], [4, 0]], [0.7, 0.3])
MODEL = studies.line_model().with_effects(a=GROUP)
TRUTH = {"a_pop": 10, "b_pop": 2, "omega_a": 1, "omega_b": 0.3, "sigma_add_y": 0.8}


@pytest.fixture(scope="module")
def fit():
    return studies.fit(MODEL, nl.Data(FRAME))


@pytest.mark.parametrize(
    ("model", "shifts", "shares"),
    [
        (MODEL, [[0, 0], [4, 0]], [0.7, 0.3]),
        (MODEL.with_effects(b=GROUP), [[0, 0], [-2, 1]], [0.6, 0.4]),
        (
            studies.line_model(b=nl.normal(1, omega=0)).with_effects(b=GROUP),
            [[0, 0], [0, -2]],
            [0.8, 0.2],
        ),
        (
            studies.line_model().with_effects(a=nl.latent("group", 3)),
            [[0, 0], [-5, 0], [5, 0]],
            [0.5, 0.3, 0.2],
        ),
        (MODEL.fix(share_group_2=0.3), [[0, 0], [4, 0]], [0.7, 0.3]),
    ],
)
def test_a_mixture_reaches_the_optimum_near_the_truth(model, shifts, shares):
    frame, levels = mixed_lines(shifts, shares), len(shares)
    fit = studies.fit(model, nl.Data(frame))
    truth = TRUTH | {f"share_group_{k + 1}": share for k, share in enumerate(shares)}
    truth |= {
        f"beta_{p}_group_{k + 1}": x for k, row in enumerate(shifts) for p, x in zip("ab", row)
    }
    held = {name: model.values[name] for name in model.fixed}
    start = {name: truth[name] for name in fit.standard_errors.index}
    best = studies.optimum(lambda values: minus2ll(frame, values | held, levels), start)[1]
    assert fit.converged and fit.likelihood().mc_error < 0.05
    assert fit.likelihood().minus2ll == pytest.approx(
        minus2ll(frame, fit.estimates, levels), abs=0.15
    )
    assert minus2ll(frame, fit.estimates, levels) < best + 0.05


def test_a_fixed_share_finds_the_class_that_it_suits():
    frame = mixed_lines([[0, 0], [5, 0], [-5, 0]], [0.5, 0.35, 0.15])
    model = studies.line_model().with_effects(a=nl.latent("group", 3))
    for level in (2, 3):
        fit = studies.fit(model.fix(**{f"share_group_{level}": 0.35}), nl.Data(frame))
        assert fit.estimates[f"beta_a_group_{level}"] == pytest.approx(5, abs=1)
    shares = studies.fit(model, nl.Data(frame)).class_probabilities.mean()
    assert shares.is_monotonic_decreasing


def test_class_probabilities_are_bayes_rule(fit):
    exact = special.softmax(log_joint(FRAME, fit.estimates), axis=1)
    pd.testing.assert_index_equal(fit.class_probabilities.index, fit.data.subjects)
    np.testing.assert_allclose(fit.class_probabilities[[1, 2]], exact, atol=0.005)
    assert (fit.modes.group == exact.argmax(axis=1) + 1).all()
    drawn = (fit.idata.posterior["group"] == 2).mean(["chain", "draw"])
    np.testing.assert_allclose(drawn, exact[:, 1], atol=4 * 0.5 / np.sqrt(1000))
    assert fit.estimates["share_group_2"] < 0.5


def test_standard_errors_are_those_of_the_closed_form(fit):
    names, steps = fit.estimates.index, np.diag(fit.standard_errors / 20)

    def at(step):
        return minus2ll(FRAME, fit.estimates + step)

    hessian = [[at(a + b) - at(a - b) - at(b - a) + at(-a - b) for a in steps] for b in steps]
    exact = np.sqrt(np.diagonal(np.linalg.inv(np.array(hessian) / 8))) * steps.diagonal()
    np.testing.assert_allclose(fit.standard_errors[names], exact, rtol=0.03)


def test_the_given_start_decides_which_class_is_the_second():
    fit = studies.fit(MODEL.with_values(beta_a_group_2=-3, share_group_2=0.6), nl.Data(FRAME))
    assert fit.estimates["beta_a_group_2"] < -3 and fit.estimates["share_group_2"] > 0.6


def test_simulated_subjects_have_the_classes_shares_and_means():
    model = MODEL.with_values(**TRUTH, beta_a_group_2=4, share_group_2=0.3)
    rows = nl.simulate(model, nl.Data(FRAME), draws=100, random_seed=1).query("TIME == 0")
    assert (rows.group == 2).mean() == pytest.approx(0.3, abs=4 * np.sqrt(0.21 / len(rows)))
    means = rows.groupby("group").DV.mean()
    np.testing.assert_allclose(means, [10, 14], atol=4 * np.sqrt(1.64 / (0.3 * len(rows))))
    assert nl.predict(model, nl.Data(FRAME)).PRED.iloc[0] == pytest.approx(11.2)


def test_a_search_finds_a_covariate_within_the_classes():
    frame = FRAME.assign(DV=FRAME.DV + 0.3 * FRAME.X * FRAME.TIME)
    fit = studies.fit(MODEL, nl.Data(frame))
    search = nl.cossac(
        fit, [nl.linear("X", ref=0), nl.linear("Z", ref=0)], random_seed=1, progressbar=False
    )
    assert search.selected == {("b", "X")}
    assert search.steps.minus2ll[search.steps.best].item() == pytest.approx(
        minus2ll(frame, search.best.estimates), abs=0.15
    )


def in_the_structure(t, a, b, z):
    return {"y": a + pt.switch(z > 0, 4, 0) + b * t}


@pytest.mark.parametrize(
    "model",
    [
        nl.Model(in_the_structure, {**MODEL.parameters, "z": nl.normal(0)}, MODEL.observations),
        studies.line_model(b=nl.normal(lambda z: pt.floor(z) + 2), z=nl.normal(0)),
    ],
)
def test_a_jump_with_a_random_effect_is_refused_with_the_remedy(model):
    with pytest.raises(ValueError, match=r"random effect of z.*nl\.latent"):
        studies.fit(model, nl.Data(FRAME))


def test_a_corner_with_a_random_effect_is_no_jump():
    model = studies.line_model(
        b=nl.normal(lambda z: pt.switch(z > 2, z, 2), omega=0), z=nl.normal(2)
    )
    assert studies.evaluate(model, nl.Data(FRAME)).likelihood().minus2ll < np.inf


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nl.latent("group", 1), "from 2 to 10"),
        (lambda: MODEL.with_values(share_group_2=1.0), "leave some of 1"),
        (lambda: MODEL.with_effects(b=nl.latent("other")), "one latent class"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
