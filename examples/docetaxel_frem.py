"""The FREM paper's docetaxel study, rebuilt by simulation: these are not its patients' data.

596 subjects get one infusion, and their neutrophils follow Friberg's model. FREM is set beside
separately fitted fixed-effects models (FFEM), as in the paper's Tables 2 and 3. The full study
takes a while; give a smaller number of subjects as an argument for a quick look.
"""

import sys

import numpy as np
import pandas as pd

import nlme_pymc as nl

N = int(sys.argv[1]) if sys.argv[1:] else 596
TYPICAL = {"BASE": 5.22, "MTT": 84.2, "SLOPE": 19.3}
UNEXPLAINED = [[0.106, -0.0036, -0.019], [-0.0036, 0.0224, 0.015], [-0.019, 0.015, 0.145]]
OPTIONS = {"random_seed": 1, "progressbar": False}


def neutrophils(t, doses, CL, V1, BASE, MTT, SLOPE):
    cp = nl.pk.iv_3cpt(t, doses, V1, CL, Q2=5.58, V2=7.39, Q3=12.5, V3=225)["cp"]
    return nl.pd.friberg(t, cp, BASE, MTT, SLOPE, gamma=0.154)


def model_with(parameters):
    """Each subject's pharmacokinetics are known, as is whatever ``parameters`` leaves out."""
    known = ["CL", "V1", *(name for name in TYPICAL if name not in parameters)]
    return nl.Model(neutrophils, parameters, {"circulating": nl.log_error(0.4)}, regressors=known)


def simulate_study(rng):
    subjects = pd.DataFrame(
        {
            "ID": np.arange(N) + 1,
            "AGE": rng.normal(56, 10, N),
            "AAG": 1.35 * np.exp(rng.normal(0, 0.35, N)),
            "SEX": rng.choice(["female", "male"], N),
            "PERF": rng.choice(3, N, p=[0.35, 0.5, 0.15]),
            "PC": rng.choice(["no", "yes"], N),
            "CL": 35.7 * np.exp(rng.normal(0, 0.4, N)),
            "V1": 6.94 * np.exp(rng.normal(0, 0.26, N)),
        }
    )
    logs = rng.multivariate_normal(np.log(list(TYPICAL.values())), UNEXPLAINED, N)
    logs += np.outer(subjects.AAG - 1.35, [0.29, -0.025, -0.48])
    logs += np.outer(subjects.AGE - 56, [0.0038, -0.001, -0.0059])
    flags = np.column_stack([subjects.SEX == "female", subjects.PERF > 0, subjects.PC == "yes"])
    logs[:, 0] += flags @ np.log([0.88, 1.13, 0.85])
    subjects[list(TYPICAL)] = np.exp(logs)
    schedule = pd.DataFrame(
        {"TIME": 24 * np.array([0, 0, 5, 8, 11, 15, 21]), "AMT": [0, 180, *[0] * 5]}
    )
    rows = subjects.merge(schedule.assign(RATE=schedule.AMT), how="cross")
    true = nl.predict(model_with({}), nl.Data(rows, dv=False)).PRED
    rows["DV"] = true * np.exp(rng.normal(0, 0.424, len(true)))
    return nl.Data(rows.drop(columns=list(TYPICAL)))


def beside_ffem(fit, frem, terms, shown):
    """Print both methods' coefficients and covariance; give their largest gap, in standard errors."""
    subset, ffem = frem.given(terms), nl.ffem(fit, terms, **OPTIONS)
    tables = {}
    for method, values in {"FREM": subset.model.values, "FFEM": ffem.estimates}.items():
        table = pd.DataFrame({c: {p: values[f"beta_{p}_{c}"] for p in TYPICAL} for c in shown})
        for b in TYPICAL:
            correlations = {
                a: values.get(f"corr_{a}_{b}", 1.0 if a == b else np.nan) for a in TYPICAL
            }
            table[f"UPV {b}"] = {
                a: r * values[f"omega_{a}"] * values[f"omega_{b}"] for a, r in correlations.items()
            }
        tables[method] = table
    gaps = (pd.Series(subset.model.values) - ffem.estimates) / ffem.standard_errors
    largest = gaps.filter(like="beta_").abs().max()
    print(pd.concat(tables).to_string(float_format="{:.3g}".format, na_rep=""))
    print(f"Largest gap in a coefficient: {largest:.3f} standard errors\n", flush=True)
    return largest


data = simulate_study(np.random.default_rng(1))
age, aag, perf = nl.linear("AGE"), nl.linear("AAG"), nl.categorical("PERF", ref=0, ordered=True)
everything = [age, aag, nl.categorical("SEX"), perf, nl.categorical("PC")]
lognormal = nl.fit(model_with({k: nl.lognormal(v) for k, v in TYPICAL.items()}), data, **OPTIONS)

print(f"Table 2, on {N} simulated subjects: three subsets from one FREM\n")
frem, gaps = nl.frem(lognormal, everything, **OPTIONS), {}
for name, terms in {"full set": everything, "AAG and PERF": [aag, perf], "AAG": [aag]}.items():
    print(name)
    gaps[name] = beside_ffem(lognormal, frem, terms, ["AAG"])

print("Table 3: four relations\n")
starts = {name: nl.normal(value, omega=0.2 * value) for name, value in TYPICAL.items()}
normal = nl.fit(model_with(starts), data, **OPTIONS)
logarithms = [nl.power("AGE"), nl.power("AAG")]
relations = {
    "linear": (normal, [age, aag]),
    "log-linear": (normal, logarithms),
    "exponential": (lognormal, [age, aag]),
    "power": (lognormal, logarithms),
}
for name, (fit, terms) in relations.items():
    print(name)
    gaps[name] = beside_ffem(fit, nl.frem(fit, terms, **OPTIONS), terms, ["AGE", "AAG"])
