"""From a data file to a covariate model: COSSAC on warfarin concentrations.

Give the path of your own records to use those instead of the bundled study.
"""

import sys

import nlme_pymc as nl

data = nl.read_data(sys.argv[1]) if sys.argv[1:] else nl.datasets.warfarin().select("cp")

model = nl.Model(
    nl.pk.oral_1cpt,
    parameters={
        "Tlag": nl.lognormal(0.8),
        "ka": nl.lognormal(1.0),
        "V": nl.lognormal(8.0, omega=0.3),
        "CL": nl.lognormal(0.13, omega=0.3),
    },
    observations={"cp": nl.error(add=0.3, prop=0.1, form="sum")},
)
fit = nl.fit(model, data, random_seed=1)
print(fit, end="\n\n")

candidates = [nl.power("WT", ref=70), nl.power("AGE"), nl.categorical("SEX")]
search = nl.cossac(fit, candidates, random_seed=1)
print(search, search.best, sep="\n\n")
print("Report:", nl.report(search, "warfarin_report.html"))
