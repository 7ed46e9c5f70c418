"""How often 95% intervals hold the truth: python -m tests.validation.coverage [design ...]"""

import sys
import warnings

import numpy as np
import pandas as pd

import nlme_pymc as nl

STUDIES, SUBJECTS = 300, 100
MODEL = (
    nl.Model(
        nl.pk.oral_1cpt,
        {
            "ka": nl.lognormal(1.2, omega=0.5),
            "V": nl.lognormal(30, omega=0.25),
            "CL": nl.lognormal(3, omega=0.3),
        },
        {"cp": nl.error(prop=0.15)},
    )
    .with_effects(CL=nl.power("WT", ref=70))
    .with_values(beta_CL_WT=0.75)
)
# Troughs show neither the absorption nor how volumes vary.
TROUGH_MODEL = MODEL.with_values(omega_ka=0, omega_V=0).fix("ka_pop")
RICH = np.array([0.25, 0.5, 1, 2, 4, 8, 12, 24])


def design(rng, times, doses=1):
    """``times`` gives a subject's sampling times."""
    rows = []
    for subject in range(SUBJECTS):
        weight = 70 * np.exp(rng.normal(0, 0.2))
        rows += [(subject, 12.0 * k, 100.0, np.nan, weight) for k in range(doses)]
        rows += [(subject, time, np.nan, 1.0, weight) for time in times()]
    frame = pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV", "WT"])
    return frame.sort_values(["ID", "TIME"], ignore_index=True)


def simulated(model, frame, rng):
    drawn = nl.simulate(model, nl.Data(frame), random_seed=rng)
    frame.loc[frame.DV.notna(), "DV"] = drawn.DV.dropna().to_numpy()
    return frame


def rich(rng):
    return MODEL, simulated(MODEL, design(rng, lambda: RICH), rng)


def sparse(rng):
    frame = design(rng, lambda: np.sort(rng.choice(RICH, 2, replace=False)))
    return MODEL, simulated(MODEL, frame, rng)


def troughs(rng):
    frame = design(rng, lambda: [11.9, 35.9, 71.9], doses=6)
    return TROUGH_MODEL, simulated(TROUGH_MODEL, frame, rng)


def censored(rng):
    model, frame = rich(rng)
    limit = 1.1
    return model, frame.assign(CENS=(limit > frame.DV).astype(int), DV=frame.DV.clip(lower=limit))


def skewed(rng):
    """Random effects from a gamma distribution with a skewness of 1.4."""
    frame, values = design(rng, lambda: RICH), MODEL.values
    ka, V, CL = (
        values[f"{name}_pop"]
        * np.exp(values[f"omega_{name}"] * (rng.gamma(2, size=SUBJECTS) - 2) / np.sqrt(2))[frame.ID]
        for name in ("ka", "V", "CL")
    )
    k = CL * (frame.WT / 70) ** values["beta_CL_WT"] / V
    cp = 100 * ka / (V * (ka - k)) * (np.exp(-k * frame.TIME) - np.exp(-ka * frame.TIME))
    return MODEL, frame.assign(DV=frame.DV * cp * rng.normal(1, 0.15, len(frame)))


def coverage(study, methods=(None,)):
    """A number with no interval counts as missed."""
    hits = {method: [] for method in methods}
    for seed in range(STUDIES):
        model, frame = study(np.random.default_rng(seed))
        fit = nl.fit(model, nl.Data(frame), random_seed=seed, cores=1, progressbar=False)
        for method in methods:
            ends = fit.uncertainty(method).intervals()
            truth = pd.Series(model.values)[ends.index]
            hits[method].append((ends.lower <= truth) & (truth <= ends.upper))
    shares = {method or "default": pd.DataFrame(found).mean() for method, found in hits.items()}
    return (100 * pd.DataFrame(shares).T).round(1)


def main(names=()):
    warnings.simplefilter("ignore", nl.ConvergenceWarning)
    for study in (rich, sparse, troughs, censored, skewed):
        if not names or study.__name__ in names:
            methods = (None, "sandwich") if study is skewed else (None,)
            print(study.__name__, coverage(study, methods).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
