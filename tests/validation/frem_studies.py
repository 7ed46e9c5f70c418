"""The FREM paper's re-estimation studies, on a closed-form model; and missing covariates.

python -m tests.validation.frem_studies
"""

import numpy as np
import pandas as pd

import nlme_pymc as nl
from tests import studies

TYPICAL = {"BASE": 5.0, "DROP": 1.5, "RATE": 0.25}
TIMES = np.array([0, 1, 3, 6, 12, 24])
QUIET = {"cores": 1, "progressbar": False}


def recovery(t, BASE, DROP, RATE):
    return {"count": BASE * np.exp(-DROP * (t > 0) * np.exp(-RATE * t))}


MODEL = nl.Model(
    recovery,
    {k: nl.lognormal(v, omega=0.3) for k, v in TYPICAL.items()},
    {"count": nl.log_error(0.15)},
)


def covariates(rng, n, columns):
    perf, aag = rng.choice(3, n, p=[0.35, 0.5, 0.15]), 1.35 * np.exp(rng.normal(0, 0.35, n))
    known = {
        "AGE": rng.normal(5.6, 1, n),
        "AAG": aag,
        "AAGHI": aag > 1.35,
        "PERF01": perf > 0,
        "PERF12": perf > 1,
    }
    known["KIDNEY"] = 0.6 * known["AGE"] + rng.normal(0, 0.8, n)
    return pd.DataFrame({c: known.get(c, rng.random(n) < 0.5) for c in columns}).astype(float)


def simulate(seed, columns, n=200):
    """A study, and its true coefficients by parameter and column."""
    rng = np.random.default_rng(seed)
    table = covariates(rng, n, columns)
    truth = np.resize([0.3, -0.1, 0.15, 0.0, -0.25, 0.05, 0.1], (3, len(columns)))
    logs = np.log(list(TYPICAL.values())) + rng.normal(0, [0.3, 0.2, 0.25], (n, 3))
    logs += (table - table.median()).to_numpy() @ truth.T
    values = recovery(TIMES, *np.exp(logs).T[:, :, None])["count"] * np.exp(
        rng.normal(0, 0.15, (n, 6))
    )
    frame = (
        table.loc[table.index.repeat(6)]
        .reset_index(names="ID")
        .assign(TIME=np.tile(TIMES, n), DV=values.ravel())
    )
    return frame, truth.ravel()


def ffem_table(ffem, columns):
    return ffem.summary(ci_prob=0.9).loc[[f"beta_{p}_{c}" for p in TYPICAL for c in columns]]


def reestimation(count, columns):
    errors, covered = {"FREM": [], "FFEM": []}, {"FREM": [], "FFEM": []}
    terms = [nl.linear(column) for column in columns]
    for seed in range(count):
        frame, truth = simulate(seed, columns)
        base = studies.evaluate(MODEL, nl.Data(frame), seed, cores=1)
        tables = {
            "FREM": nl.frem(base, terms, random_seed=seed, **QUIET).full.summary(),
            "FFEM": ffem_table(nl.ffem(base, terms, random_seed=seed + count, **QUIET), columns),
        }
        for method, table in tables.items():
            errors[method].append(table.estimate.to_numpy() - truth)
            covered[method].append(
                (table.lower.to_numpy() < truth) & (truth < table.upper.to_numpy())
            )
    for method, values in errors.items():
        rmse, coverage = (
            np.sqrt(np.square(values).mean(axis=0)).mean(),
            100 * np.mean(covered[method]),
        )
        print(
            f"{count} studies of {columns}, {method}: RMSE {rmse:.5f}, coverage {coverage:.1f}%",
            flush=True,
        )


def missing_at_random(count=100):
    """KIDNEY is missing in 30% of subjects, more often in the old."""
    columns, errors = ["AGE", "KIDNEY"], {"FREM": [], "median filling": []}
    for seed in range(count):
        frame, truth = simulate(seed, columns)
        risk = frame.AGE + np.random.default_rng([seed, 1]).normal(size=200)[frame.ID]
        frame["KIDNEY"] = frame.KIDNEY.mask(risk > risk.quantile(0.7))
        base, options = (
            studies.evaluate(MODEL, nl.Data(frame), seed, cores=1),
            QUIET | {"random_seed": seed},
        )
        frem = nl.frem(base, [nl.linear(c) for c in columns], **options).full.summary()
        filled = ffem_table(
            nl.ffem(base, [nl.linear(c, fill="ref") for c in columns], **options), columns
        )
        errors["FREM"].append(frem.estimate - truth)
        errors["median filling"].append(filled.estimate.set_axis(frem.index) - truth)
    tables = {
        method: pd.DataFrame(values).agg(["mean", "sem"]).T for method, values in errors.items()
    }
    print("bias\n", pd.concat(tables, axis=1).round(4))


if __name__ == "__main__":
    missing_at_random()
    reestimation(150, ["AGE", "AAG", "SEX", "PERF01", "PERF12", "PC"])
    reestimation(228, ["AAG", "AAGHI"])
