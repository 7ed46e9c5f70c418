"""``to_pymc`` beside hand-written non-centred models with the same priors, under pm.sample's defaults.

    python -m tests.benchmarks.bayes [case ...]

Times are of sampling, tuning included and compilation left out.
"""

import sys

import arviz as az
import numpy as np
import pymc as pm

import nlme_pymc as nl
from tests import studies
from tests.benchmarks import cases


def oral(since, V, CL, ka, Tlag=0.0):
    since, k = pm.math.maximum(since - Tlag, 0), CL / V
    return ka / V / (ka - k) * (pm.math.exp(-k * since) - pm.math.exp(-ka * since))


def bolus(since, V, CL):
    return pm.math.exp(-CL / V * since) / V


def by_hand(fit, unit_response):
    """Superposition over every pair of an observation and an earlier dose."""
    start, rows = fit.start.values, fit.data.observations.reset_index(drop=True)
    doses = fit.data.records.query("evid == 1")[["subject", "time", "amt"]]
    pairs = (
        rows[["subject", "time"]].reset_index().merge(doses, on="subject").query("time_y <= time_x")
    )
    with pm.Model() as model:
        individual = {}
        for name in fit.start.parameters:
            typical = pm.LogNormal(f"{name}_pop", np.log(start[f"{name}_pop"]), 2.5)
            eta = pm.HalfNormal(f"omega_{name}", 1) * pm.Normal(
                f"z_{name}", shape=fit.data.n_subjects
            )
            individual[name] = (typical * pm.math.exp(eta))[pairs.subject.to_numpy()]
        f = pairs.amt.to_numpy() * unit_response(
            (pairs.time_x - pairs.time_y).to_numpy(), **individual
        )
        if len(pairs) > len(rows):
            f = pm.math.zeros(len(rows))[pairs["index"].to_numpy()].inc(f)
        sigmas = {
            k: pm.LogNormal(k, np.log(v), 2.5) for k, v in start.items() if k.startswith("sigma")
        }
        pm.Normal(
            "cp", f, sigmas["sigma_add_cp"] + sigmas.get("sigma_prop_cp", 0) * f, observed=rows.dv
        )
    return model


def sample(title, model, names):
    idata = pm.sample(model=model, chains=4, random_seed=1, quiet=True)
    least = min(float(az.ess(idata, var_names=names)[name]) for name in names)
    worst = max(float(az.rhat(idata, var_names=names)[name]) for name in names)
    seconds, divergences = (
        idata.posterior.attrs["sampling_time"],
        int(idata.sample_stats.diverging.sum()),
    )
    print(
        f"  {title}: {seconds:.1f} s, ESS {least:.0f}, R-hat {worst:.3f}, {divergences} divergences",
        flush=True,
    )
    return least / seconds


RESPONSES = {"phenobarbital": bolus, "theophylline": oral, "warfarin": oral, "turnover": None}

if __name__ == "__main__":
    for case in sys.argv[1:] or RESPONSES:
        print(case)
        fit = studies.fit(*cases.CASES[case]()[:2])
        ours = sample("to_pymc", nl.to_pymc(fit, quiet=True), list(fit.estimates.index))
        if RESPONSES[case]:
            theirs = sample("by hand", by_hand(fit, RESPONSES[case]), list(fit.estimates.index))
            print(f"  least ESS a second: {ours / theirs:.1f} times the hand-written model's")
