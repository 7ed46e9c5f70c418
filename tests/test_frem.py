import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import nlme_pymc as nl
from nlme_pymc.compiler.native import loaded_functions
from tests import studies

X, Z, G = nl.linear("X", ref=0), nl.linear("Z", ref=0), nl.categorical("G")
QUIET = {"random_seed": 1, "progressbar": False}
FRAME = studies.line_frame(n=120).assign(Z=lambda frame: frame.Z + 0.7 * frame.X)


def base_fit(frame, model=None):
    return studies.fit(model or studies.line_model(), nl.Data(frame))


@pytest.fixture(scope="module")
def base():
    return base_fit(FRAME)


@pytest.fixture(scope="module")
def frem(base):
    return nl.frem(base, [X, Z, G], **QUIET)


def closed_form(frame, noise):
    """-2LL of DV, X and Z together, as a function of the joint mean, its Cholesky factor and sigma."""
    rows = np.column_stack(
        [frame.DV.to_numpy().reshape(-1, 4), frame.groupby("ID")[["X", "Z"]].first()]
    )
    design = np.zeros((6, 4))
    design[:4, :2], design[4:, 2:] = np.column_stack([np.ones(4), [0, 1, 2, 4]]), np.eye(2)
    patterns, which = np.unique(~np.isnan(rows), axis=0, return_inverse=True)

    def unpack(v):
        root = np.zeros((4, 4))
        root[np.tril_indices(4)] = v[4:14]
        return (
            v[:4],
            root @ root.T,
            design @ v[:4],
            design @ root @ root.T @ design.T + np.diag([v[14] ** 2] * 4 + noise),
        )

    def minus2ll(v):
        _, _, mean, covariance = unpack(v)
        return -2 * sum(
            stats.multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)])
            .logpdf(rows[which == k][:, seen])
            .sum()
            for k, seen in enumerate(patterns)
        )

    return rows, unpack, minus2ll


@pytest.mark.parametrize("error", [0.0, 0.5])
def test_missing_and_noisy_covariates_reach_the_closed_form_optimum(error):
    frame = FRAME.assign(X=FRAME.X.mask(FRAME.ID % 3 == 0), Z=FRAME.Z.mask(FRAME.ID % 4 == 0))
    fit = base_fit(frame)
    compiled = loaded_functions()
    frem = nl.frem(fit, [X, Z], errors={"Z": error}, draws=4000, **QUIET)
    assert loaded_functions() == compiled
    rows, unpack, minus2ll = closed_form(frame, [0, error**2])
    sigma = frem.full.model.values["sigma_add_y"]
    ours = np.array([*frem.mean, *np.linalg.cholesky(frem.covariance)[np.tril_indices(4)], sigma])
    best = optimize.minimize(minus2ll, ours)
    assert minus2ll(ours) - best.fun < 0.02
    assert abs(frem.minus2ll + frem.covariate_minus2ll - best.fun) < 4 * frem.mc_error + 0.02
    np.testing.assert_allclose(frem.covariance, unpack(best.x)[1], atol=0.02)

    steps = 1e-3 * np.eye(15)
    hessian = [
        [
            minus2ll(best.x + a + b)
            - minus2ll(best.x + a - b)
            - minus2ll(best.x - a + b)
            + minus2ll(best.x - a - b)
            for a in steps
        ]
        for b in steps
    ]
    slope = optimize.approx_fprime(best.x, lambda v: unpack(v)[1][0, 2] / unpack(v)[1][2, 2])
    exact = np.sqrt(slope @ np.linalg.solve(np.array(hessian) / 8e-6, slope))
    assert frem.given(X).summary().se["a", "X"] == pytest.approx(exact, rel=0.1)

    _, _, mean, covariance = unpack(ours)
    seen = [0, 1, 2, 3, 5]
    weights = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[seen, 4])
    expected = (
        mean[4] + weights @ (rows[2, seen] - mean[seen]),
        np.sqrt(covariance[4, 4] - weights @ covariance[seen, 4]),
    )
    np.testing.assert_allclose(frem.missing().loc[(3, "X"), ["mean", "sd"]], expected, atol=0.01)


def test_the_full_set_is_the_fixed_effects_model_and_subsets_are_near_theirs(base, frem):
    for terms, allowed in (([X, Z, G], 0.05), ([Z], 0.2)):
        theirs, ours = nl.ffem(base, terms, **QUIET), frem.given(terms)
        assert (
            abs(pd.Series(ours.model.values) - theirs.estimates) < allowed * theirs.standard_errors
        ).all()
        assert ours.summary().se["a", "Z"] == pytest.approx(
            theirs.standard_errors.beta_a_Z, rel=0.1
        )
    assert list(frem.given(Z, X).coefficients.columns) == ["Z", "X"]
    assert len(frem.covariates.names) == 4
    assert not frem.given().model.relations
    np.testing.assert_allclose(frem.given().omega, frem.covariance.iloc[:2, :2])


def test_variability_adds_up_and_the_best_subsets_are_found(frem):
    table = frem.variability().estimate.unstack("part")
    np.testing.assert_allclose(table.total, table.explained + table.unexplained)
    best = frem.best_subsets().loc["a"]
    assert best.covariates[1] == "X"
    assert best.share.is_monotonic_increasing
    assert best.share[3] == pytest.approx(table.share["a", "all"])
    assert (best.lower < best.upper).all()
    assert "Share of variance explained" in repr(frem)


def test_effects_already_in_the_model_stay():
    model = studies.line_model().with_effects(a=X).fix(beta_a_X=1.0)
    frem = nl.frem(base_fit(FRAME, model), [X], parameters=["a"], **QUIET)
    values, free = frem.full.model.values, base_fit(FRAME, studies.line_model().with_effects(a=X))
    assert (values["beta_a_X"], frem.full.model.fixed) == (1.0, {"beta_a_X"})
    assert (
        abs(1 + values["beta_a_X_frem"] - free.estimates.beta_a_X)
        < 0.05 * free.standard_errors.beta_a_X
    )
    with pytest.raises(ValueError, match="already estimates this effect"):
        nl.frem(free, [X])


def test_collinear_constant_and_missing_covariates_are_named_and_the_rest_is_computed(frem):
    fit = base_fit(FRAME.assign(SUM=FRAME.X - 2 * FRAME.Z + 5, K=1, NONE=np.nan))
    terms = [X, Z, nl.linear("SUM"), G, nl.linear("K"), nl.linear("NONE")]
    with pytest.warns(UserWarning, match="left out|collinear"):
        result = nl.frem(fit, terms, **QUIET)
    assert (result.collinear, set(result.skipped)) == ([["X", "Z", "SUM"]], {"K", "NONE"})
    assert result.alone().notna().all(axis=None)
    assert result.full.coefficients.isna().all().tolist() == [True, True, True, False, False]
    np.testing.assert_allclose(result.given("X", "SUM", "G").omega, frem.full.omega, atol=0.01)
    assert np.linalg.eigvalsh(result.full.draws[1]).min() > 0
    assert np.linalg.eigvalsh(frem.estimate.draws.covariance).min() > 0
    with pytest.raises(ValueError, match="K is not in this FREM: it does not vary"):
        result.given("K")


def test_a_binary_covariate_with_a_missing_value_has_one_contrast():
    sex = (FRAME.ID % 3 == 0).astype(float)
    frame = FRAME.assign(DV=FRAME.DV + 5 * sex, SEX=sex.mask(FRAME.ID == 1))
    frem = nl.frem(base_fit(frame), [nl.categorical("SEX")], **QUIET)
    row = frem.alone().loc[("a", "SEX_1")]
    assert abs(row.estimate - 5) < 3 * row.se
    assert frem.effects().loc["a"].index.tolist() == [("SEX", "1")]


def test_ordered_levels_are_steps_between_neighbours(base, frem):
    ordered = nl.frem(base, [nl.categorical("G", ref="p", ordered=True)], **QUIET).full.coefficients
    nominal = nl.frem(base, [nl.categorical("G", ref="p")], **QUIET).full.coefficients
    np.testing.assert_allclose(ordered.cumsum(axis=1), nominal, atol=0.02)


@pytest.mark.parametrize("at", ["baseline", "mean"])
def test_a_changing_covariate_enters_by_its_baseline_or_its_mean(at):
    frame = FRAME.assign(W=FRAME.X + FRAME.TIME * FRAME.Z)
    frem = nl.frem(base_fit(frame), [nl.linear("W", ref=0)], time_varying=at, **QUIET)
    values = frame.groupby("ID").W.agg("first" if at == "baseline" else "mean")
    assert frem.covariance.W["W"] == pytest.approx(values.var(ddof=0))
    predictions = nl.predict(frem.full.model, frem.data).query("TIME == 0").PRED
    np.testing.assert_allclose(np.polyfit(values, predictions, 1)[0], frem.full.coefficients.W["a"])


def test_plots_have_a_panel_for_each_parameter(frem):
    assert len(nl.plot.frem_effects(frem).axes) == len(nl.plot.frem_variability(frem).axes) == 2
    assert len(nl.plot.frem_correlation(frem).axes[0].texts) == 36
