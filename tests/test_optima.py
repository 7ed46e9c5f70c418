"""What a fit says of boundaries, twins and other optima, and what it keeps when it is stopped."""

import signal

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
from scipy import stats

import nlme_pymc as nl
from nlme_pymc.inference import saem
from tests import studies

TIMES = np.array([0.5, 1, 2, 4, 8, 12, 24])


def oral_data(typical, omega, seed=0, n=30, prop=0.1):
    rng = np.random.default_rng(seed)
    ka, V, CL = np.exp(np.log(typical) + rng.normal(size=(n, 3)) * omega).T[..., None]
    f = 100 / V * ka / (ka - CL / V) * (np.exp(-CL / V * TIMES) - np.exp(-ka * TIMES))
    dv = np.column_stack([np.full(n, np.nan), f * (1 + prop * rng.normal(size=f.shape))]).ravel()
    ids, times = np.repeat(np.arange(n), len(TIMES) + 1), np.tile([0, *TIMES], n)
    return nl.Data(pd.DataFrame({"ID": ids, "TIME": times, "AMT": 100 * np.isnan(dv), "DV": dv}))


def oral_model(ka=1.0, V=10.0, CL=1.0):
    parameters = {"ka": nl.lognormal(ka), "V": nl.lognormal(V), "CL": nl.lognormal(CL)}
    return nl.Model(nl.pk.oral_1cpt, parameters, {"cp": nl.error(prop=0.2)})


DATA = oral_data([1.2, 10, 1], [0.5, 0.25, 0.3])


def test_with_a_full_block_the_twin_is_the_mirror_image_and_is_reported(tmp_path):
    fit = studies.fit(oral_model().with_correlation("ka", "V", "CL"), DATA)
    own, twin = (row for _, row in fit.optima.iterrows())
    assert "flip-flop twin fits as well" in str(fit) and twin.note == "flip-flop twin"
    assert own.ka_pop > 1 and twin.minus2ll == pytest.approx(own.minus2ll, abs=0.3)
    mirrored = [own.CL_pop / own.V_pop, own.CL_pop / own.ka_pop, own.CL_pop]
    np.testing.assert_allclose([twin.ka_pop, twin.V_pop, twin.CL_pop], mirrored, rtol=0.02)
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(nl.load(tmp_path / "fit.nc").optima, fit.optima)


def test_a_start_on_the_wrong_side_of_a_flip_flop_is_brought_back():
    right, flipped = studies.fit(oral_model(), DATA), studies.fit(oral_model(0.1, 0.8, 1), DATA)
    assert "twin" not in str(right) and len(right.optima) == 1
    assert flipped.likelihood().minus2ll == pytest.approx(right.likelihood().minus2ll, abs=0.3)
    assert list(flipped.optima.note) == ["", "flip-flop twin"]


@pytest.mark.parametrize("factors", [(1e3, 1, 1), (1, 1e-3, 1e3), (1e-3, 1e3, 1e-3), (1, 1e3, 1e3)])
def test_starts_in_the_wrong_units_reach_the_same_optimum(factors):
    fit = studies.fit(oral_model(*np.multiply(factors, [1, 10, 1])), DATA)
    best = studies.fit(oral_model(), DATA).likelihood().minus2ll
    assert fit.converged and fit.likelihood().minus2ll == pytest.approx(best, abs=0.3)


def test_scattered_starts_find_and_list_a_better_optimum(tmp_path):
    """A frequency has a peak of the likelihood at the truth, and lesser ones beside it."""

    def wave(t, level, rate):
        return {"y": level + pt.sin(rate * t)}

    rng, t = np.random.default_rng(0), np.tile(np.linspace(0, 6, 13), 12)
    y = np.repeat(rng.normal(size=12), 13) + np.sin(t) + 0.2 * rng.normal(size=len(t))
    data = nl.Data(pd.DataFrame({"ID": np.repeat(range(12), 13), "TIME": t, "DV": y}))
    parameters = {"level": nl.normal(0.0, omega=1), "rate": nl.normal(2.3, omega=0)}
    model = nl.Model(wave, parameters, {"y": nl.error(add=1)})
    one, many = studies.fit(model, data), studies.fit(model, data, starts=16)
    assert one.estimates.rate_pop > 2 and many.estimates.rate_pop == pytest.approx(1, abs=0.03)
    optima = many.optima
    assert optima.starts.sum() == 16 and optima.minus2ll.is_monotonic_increasing
    assert (abs(optima.minus2ll - one.likelihood().minus2ll) < 0.2).sum() == 1
    many.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(nl.load(tmp_path / "fit.nc", wave).optima, optima)


def test_a_subjects_twin_is_weighed_and_visited():
    """With ka near CL / V each subject has two modes, and a grid over the three effects sees both."""
    data, sd = (
        oral_data([0.15, 10, 1], [0.4, 0.25, 0.3], n=8, prop=0.08),
        np.array([0.4, 0.25, 0.3]),
    )
    values = dict(zip(["omega_ka", "omega_V", "omega_CL"], sd), sigma_prop_cp=0.08)
    fit, y = (
        studies.evaluate(oral_model(0.15).with_values(**values), data),
        data.observations.dv.to_numpy(),
    )
    axis = np.linspace(-4.5, 4.5, 110)
    z = np.stack(np.meshgrid(axis, axis + 1e-3, axis), axis=-1).reshape(-1, 3)
    ka, V, CL = (np.exp(z * sd) * [0.15, 10, 1]).T[..., None]
    f = 100 / V * ka / (ka - CL / V) * (np.exp(-CL / V * TIMES) - np.exp(-ka * TIMES))
    prior = (
        np.exp(-0.5 * (z**2).sum(axis=1) - np.log(f * 0.08).sum(axis=1))
        * (axis[1] - axis[0]) ** 3
        / (2 * np.pi) ** 5
    )
    weights = np.array(
        [
            prior * np.exp(-0.5 * ((own / f - 1) ** 2).sum(axis=1) / 0.08**2)
            for own in y.reshape(8, -1)
        ]
    )
    likelihood = fit.likelihood()
    assert (
        abs(likelihood.minus2ll + 2 * np.log(weights.sum(axis=1)).sum())
        < 4 * likelihood.mc_error + 0.02
        < 0.5
    )
    shares, draws = weights @ (ka < CL / V).ravel() / weights.sum(axis=1), fit.idata.posterior
    assert ((shares > 0.1) & (shares < 0.9)).any()
    by_chain = (draws.ka < draws.CL / draws.V).mean("draw").values
    assert abs(by_chain - shares).max() < 4.5 * np.sqrt(0.25 / 250)


def test_a_variance_of_0_is_named(tmp_path):
    frame = studies.line_frame(omega=(2.0, 0.0), corr=0.0, effect=0.0, n=40)
    slopes = np.polyfit([0, 1, 2, 4], frame.DV.to_numpy().reshape(40, 4).T, 1)[0]
    frame["DV"] -= frame.TIME * np.repeat(slopes - slopes.mean(), 4) / 2
    fit = studies.fit(studies.line_model(), nl.Data(frame))
    assert fit.converged and fit.boundary == ["omega_b"] and "At a boundary: omega_b" in str(fit)
    assert fit.summary().note.omega_b == "at boundary" and not fit.unidentified
    without = studies.fit(studies.line_model(b=nl.normal(1.0, omega=0)), fit.data)
    assert fit.likelihood().minus2ll == pytest.approx(without.likelihood().minus2ll, abs=0.1)
    fit.save(tmp_path / "fit.nc")
    assert str(nl.load(tmp_path / "fit.nc", studies.line)) == str(fit)


def test_a_design_that_cannot_tell_v_from_cl_gives_no_tight_interval():
    frame = studies.bolus_frame(0, times=(12,), omega=(0.3, 0.3))
    fit = studies.fit(studies.bolus_model(10, 1), nl.Data(frame))
    assert fit.uncertainty().method == "importance"
    assert (
        not fit.standard_errors.V_pop < 2 * fit.uncertainty("linearization").standard_errors.V_pop
    )


def test_a_time_limit_keeps_a_result_to_go_on_from(tmp_path):
    with pytest.warns(nl.ConvergenceWarning, match="max_seconds=1e-06"):
        fit = studies.fit(oral_model(), DATA, max_seconds=1e-6, starts=3)
    assert not fit.converged and "max_seconds" in str(fit) and len(fit.history) < 6
    fit.save(tmp_path / "fit.nc")
    assert studies.fit(fit.model, DATA).converged
    with pytest.raises(ValueError, match="max_seconds must be above 0"):
        studies.fit(oral_model(), DATA, max_seconds=0)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_keeps_the_best_so_far_and_a_second_raises(presses, monkeypatch):
    iterate, calls = saem._iterate, []

    def interrupted(*arguments):
        calls.append(None)
        for _ in range(presses * (len(calls) == 12)):
            signal.raise_signal(signal.SIGINT)
        return iterate(*arguments)

    monkeypatch.setattr(saem, "_iterate", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if presses == 2:
            with pytest.raises(KeyboardInterrupt):
                studies.fit(oral_model(), DATA)
        else:
            with pytest.warns(nl.ConvergenceWarning, match="interrupted"):
                fit = studies.fit(oral_model(0.5, 20), DATA)
            assert len(calls) == 12 and fit.estimates.V_pop == pytest.approx(10, rel=0.2)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_fit_leaves_the_plateau_where_a_shape_and_a_frailty_trade_off(seed):
    rng = np.random.default_rng(0)
    times = 300 * rng.weibull(1.3, 200)
    data = nl.Data(pd.DataFrame({"ID": range(200), "TIME": times, "DV": 1}))
    parameters = {"Te": nl.lognormal(220, omega=1), "shape": nl.lognormal(5, omega=0)}
    model = nl.Model(nl.survival.weibull, parameters, {"death": nl.time_to_event()})
    shape, _, scale = stats.weibull_min.fit(times, floc=0)
    without_frailty = -2 * stats.weibull_min.logpdf(times, shape, scale=scale).sum()
    fit = studies.fit(model, data, seed)
    assert fit.converged and fit.likelihood().mc_error < 0.2
    assert fit.likelihood().minus2ll < without_frailty + 0.6
