"""Fits from starts between a fifth of and five times the estimates.

python -m tests.validation.starts [case ...]
"""

import sys
import warnings

import numpy as np

import nlme_pymc as nl
from tests import outcomes, reference, studies
from tests.benchmarks import cases


def tobramycin():
    return studies.bolus_model(20, 4), reference.data("cossac/tobramycin.csv")


CASES = {
    case.__name__: case
    for case in (
        cases.warfarin,
        cases.theophylline,
        cases.phenobarbital,
        tobramycin,
        outcomes.toenail,
    )
}


def from_scattered_starts(name, count=20):
    model, data = CASES[name]()[:2]
    estimated, rng, fits = studies.fit(model, data).model, np.random.default_rng(0), []
    for seed in range(count):
        starts = {key: value * 5 ** rng.uniform(-1, 1) for key, value in estimated.values.items()}
        with warnings.catch_warnings(category=nl.ConvergenceWarning, action="ignore"):
            fits.append(studies.fit(estimated.with_values(**starts), data, seed))
    scores = np.array([fit.likelihood().minus2ll for fit in fits])
    return scores - scores.min(), np.array([fit.converged for fit in fits])


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        gaps, converged = from_scattered_starts(name)
        far = gaps > 1
        print(
            f"{name}: {(~far).sum()} of 20 within 1 (largest gap {gaps.max():.2f}), "
            f"{converged.sum()} converged, {(far & converged).sum()} of them elsewhere"
        )
