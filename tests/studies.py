"""Models and simulated studies that several tests share, and their independent likelihoods."""

import io

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

import nlme_pymc as nl

WT, AGE, SEX = nl.power("WT", ref=70), nl.power("AGE"), nl.categorical("SEX")


def fit(model, data, seed=1, **options):
    return nl.fit(model, data, random_seed=seed, progressbar=False, **options)


def evaluate(model, data, seed=1, **options):
    return nl.evaluate(model, data, random_seed=seed, progressbar=False, **options)


def table(text):
    """A frame from rows that are separated by semicolons."""
    return pd.read_csv(io.StringIO(text.replace(";", "\n")), sep=r"\s+", dtype=str, na_filter=False)


def warfarin_model():
    return nl.Model(
        nl.pk.oral_1cpt,
        parameters={
            "Tlag": nl.lognormal(0.8),
            "ka": nl.lognormal(1.0),
            "V": nl.lognormal(8.0, omega=0.3),
            "CL": nl.lognormal(0.13, omega=0.3),
        },
        observations={"cp": nl.error(add=0.3, prop=0.1, form="sum")},
    )


def bolus_model(V=1.0, CL=0.01, error=None):
    parameters = {"V": nl.lognormal(V), "CL": nl.lognormal(CL)}
    return nl.Model(nl.pk.iv_1cpt, parameters, {"cp": error or nl.error(prop=0.2)})


def line(t, a, b):
    return {"y": a + b * t}


def line_model(**changes):
    parameters = {"a": nl.normal(8.0), "b": nl.normal(1.0)} | changes
    return nl.Model(line, parameters, {"y": nl.error(add=1.0)})


def line_frame(seed=0, n=60, omega=(2.0, 0.5), corr=0.4, effect=1.5, times=(0, 1, 2, 4)):
    """Straight lines around 10 + 2 t. X acts on the intercept; Z and G act on nothing."""
    rng = np.random.default_rng(seed)
    x, z, group = rng.normal(size=n), rng.normal(size=n), rng.choice(list("pqr"), n)
    covariance = np.outer(omega, omega) * np.array([[1, corr], [corr, 1]])
    a, b = rng.multivariate_normal([10, 2], covariance, n).T
    i, t = np.repeat(np.arange(n), len(times)), np.tile(times, n)
    y = (a + effect * x)[i] + b[i] * t + rng.normal(0, 0.8, len(t))
    return pd.DataFrame({"ID": i + 1, "TIME": t, "DV": y, "X": x[i], "Z": z[i], "G": group[i]})


def line_moments(frame, values):
    """Subjects' mean (a, b), their covariance, and the design of a balanced straight-line study."""
    first = frame.groupby("ID").first()
    get = dict(values).get
    means = np.column_stack(
        [
            get(f"{p}_pop") + sum(get(f"beta_{p}_{c}", 0.0) * first[c].fillna(0) for c in "XZ")
            for p in "ab"
        ]
    )
    sd, corr = np.array([get("omega_a", 0.0), get("omega_b", 0.0)]), get("corr_a_b", 0.0)
    times = frame.TIME[frame.ID.iloc[0] == frame.ID].to_numpy()
    design = np.column_stack([np.ones(len(times)), times])
    return means, np.outer(sd, sd) * np.array([[1, corr], [corr, 1]]), design


def line_minus2ll(frame, values):
    means, omega, design = line_moments(frame, values)
    covariance = design @ omega @ design.T + values["sigma_add_y"] ** 2 * np.eye(len(design))
    residuals = frame.DV.to_numpy().reshape(len(means), -1) - means @ design.T
    return -2 * stats.multivariate_normal(cov=covariance).logpdf(residuals).sum()


def optimum(minus2ll, start):
    """The minimum of a function of named values, by SciPy alone."""
    names = list(start.keys())

    def objective(x):
        values = dict(zip(names, x))
        if any(abs(v) >= 1 for k, v in values.items() if k.startswith("corr")):
            return 1e12
        with np.errstate(all="ignore"):
            return np.nan_to_num(minus2ll(values), nan=1e12, posinf=1e12)

    result = optimize.minimize(objective, [start[k] for k in names], method="BFGS")
    return pd.Series(result.x, names), result.fun


def bolus_frame(seed, n=100, times=(1, 6, 16), omega=(0.25, 0.3), prop=0.15, effect=0.0):
    """A dose of 100 with V = 10 and CL = 1; WT acts on CL with the exponent ``effect``."""
    rng = np.random.default_rng(seed)
    wt = 70 * np.exp(rng.normal(0, 0.25, n))
    V, CL = (np.array([10, 1]) * np.exp(rng.normal(0, omega, (n, 2)))).T
    CL = CL * (wt / 70) ** effect
    i, t = np.repeat(np.arange(n), len(times) + 1), np.tile([0, *times], n).astype(float)
    y = 100 / V[i] * np.exp(-CL[i] / V[i] * t) * (1 + prop * rng.normal(size=len(t)))
    dose = t == 0
    return pd.DataFrame(
        {"ID": i + 1, "TIME": t, "AMT": 100.0 * dose, "DV": np.where(dose, np.nan, y), "WT": wt[i]}
    )


def quadrature(log_likelihood, covariance, nodes=61):
    """-2LL on a grid. ``log_likelihood(eta)`` maps (points, effects) to (subjects, points)."""
    axis = np.linspace(-5.5, 5.5, nodes)
    z = np.stack(np.meshgrid(*[axis] * len(covariance)), axis=-1).reshape(-1, len(covariance))
    log_weights = stats.norm.logpdf(z).sum(axis=1) + len(covariance) * np.log(axis[1] - axis[0])
    values = log_likelihood(z @ np.linalg.cholesky(covariance).T)
    return -2 * special.logsumexp(values + log_weights, axis=1).sum()


def bolus_minus2ll(frame, values, density=None, nodes=61):
    """By quadrature. ``density(rows, prediction)`` replaces the proportional normal error."""
    rows = frame[frame.AMT == 0]
    sd, corr = np.array([values["omega_V"], values["omega_CL"]]), dict(values).get("corr_V_CL", 0.0)

    def log_likelihood(eta):
        V, CL = values["V_pop"] * np.exp(eta[:, 0]), values["CL_pop"] * np.exp(eta[:, 1])
        f = 100 / V * np.exp(-CL / V * rows.TIME.to_numpy()[:, None]) + 1e-100
        if density is None:
            terms = stats.norm.logpdf(rows.DV.to_numpy()[:, None], f, values["sigma_prop_cp"] * f)
        else:
            terms = density(rows, f)
        return np.add.reduceat(terms, np.flatnonzero(np.diff(rows.ID, prepend=-1)))

    return quadrature(log_likelihood, np.outer(sd, sd) * np.array([[1, corr], [corr, 1]]), nodes)
