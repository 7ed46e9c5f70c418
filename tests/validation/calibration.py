"""Simulation-based calibration of nl.sample (Talts and others 2018), on a model with a lag and a
number with no random effect: python -m tests.validation.calibration [studies]"""

import sys
import warnings

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import nlme_pymc as nl
from tests import studies

MEDIANS = {"Tlag_pop": 0.8, "ka_pop": 1.2, "V_pop": 10, "CL_pop": 1, "omega_Tlag": 0.4}
MEDIANS |= {"omega_CL": 0.3, "sigma_add_cp": 0.4}
PRIORS = {name: pm.LogNormal.dist(np.log(median), 0.3) for name, median in MEDIANS.items()}
MODEL = nl.Model(
    nl.pk.oral_1cpt,
    {name: nl.lognormal(1, omega=0) for name in ("ka", "V")}
    | {name: nl.lognormal(1) for name in ("Tlag", "CL")},
    {"cp": nl.error(add=1)},
).with_values(**MEDIANS)
DESIGN = nl.design(nl.Dose(100), times=[0.5, 1, 2, 6, 16], subjects=10)


def ranks(seed):
    """The share of the draws below each true value, with ties broken at random."""
    rng = np.random.default_rng(seed)
    truth = {name: median * rng.lognormal(0, 0.3) for name, median in MEDIANS.items()}
    drawn = nl.simulate(MODEL.with_values(**truth), DESIGN, random_seed=rng)
    fit = studies.fit(MODEL, DESIGN.with_observations(drawn.DV.to_numpy()), seed, cores=1)
    options = {"draws": 50, "tune": 60, "cores": 1, "progressbar": False}
    draws = nl.sample(fit, priors=PRIORS, random_seed=rng, **options).posterior.to_dataset()
    draws = draws.isel(draw=slice(None, None, 5))
    return {
        k: (int((draws[k] < v).sum()) + rng.random()) / (draws[k].size + 1)
        for k, v in truth.items()
    }


def main(count=200):
    warnings.simplefilter("ignore", nl.ConvergenceWarning)
    table = pd.DataFrame(map(ranks, range(count)))
    for name, column in table.items():
        counts = np.histogram(column, 10, (0, 1))[0]
        print(f"{name}: {counts}, p = {stats.kstest(column, 'uniform').pvalue:.2f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
