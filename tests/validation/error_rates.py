"""False inclusion and power of each search: python -m tests.validation.error_rates [design ...]

WT acts on CL; two other covariates act on nothing, which leaves five false relations a study.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd

import nlme_pymc as nl
from tests import studies

DESIGNS = {
    "rich": {"n": 40, "times": (0.5, 2, 4, 8, 16, 24)},
    "sparse": {"n": 60, "times": (2, 12), "prop": 0.25},
}
METHODS = {
    "COSSAC": nl.cossac,
    "SCM": nl.scm,
    "SCM, scope reduced": partial(nl.scm, scope_reduction=True),
    "SAMBA": nl.samba,
    "SAMBA-COSSAC": partial(nl.samba, then_cossac=True),
}
CANDIDATES = [studies.WT, nl.linear("X"), nl.categorical("G")]


def one_study(design, seed):
    frame, rng = studies.bolus_frame(seed, effect=0.5, **design), np.random.default_rng([seed, 1])
    subject = frame.ID.to_numpy() - 1
    frame = frame.assign(
        X=rng.normal(size=design["n"])[subject], G=rng.integers(2, size=design["n"])[subject]
    )
    fit = studies.fit(studies.bolus_model(10, 1), nl.Data(frame), seed, cores=1)
    options = {
        "criterion": nl.LRT(forward=0.05, backward=0.05),
        "random_seed": seed,
        "progressbar": False,
    }
    searches = {name: method(fit, CANDIDATES, **options) for name, method in METHODS.items()}
    rows = {
        name: {
            "power %": 100 * (("CL", "WT") in search.relations),
            "false inclusion %": 100 * len(search.relations - {("CL", "WT")}) / 5,
            "models": search.n_models,
        }
        for name, search in searches.items()
    }
    first = searches["COSSAC"].tests.iloc[0]
    return pd.DataFrame(rows).T, first[~first.index.str.startswith("WT")].tolist()


def main(names, count=250):
    for name in names or DESIGNS:
        tables, p_values = zip(*(one_study(DESIGNS[name], seed) for seed in range(count)))
        print(f"{name}, {count} studies\n{(sum(tables) / count).round(1)}")
        rejected = 100 * np.mean(np.less(p_values, 0.05))
        print(f"correlation test: {rejected:.2f}% of {np.size(p_values)} rejected")


if __name__ == "__main__":
    main(sys.argv[1:])
