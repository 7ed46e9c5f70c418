"""nl.sample beside NUTS on the joint model, with their defaults, on one core. The time has all the
compiling of one call, and ESS is the least over the population's numbers."""

import sys
import time

import arviz as az
import pymc as pm

import nlme_pymc as nl
from tests import studies
from tests.benchmarks.cases import CASES

QUIET = {"cores": 1, "progressbar": False}


def show(label, sample, names):
    start = time.perf_counter()
    idata = sample()
    seconds, ess = time.perf_counter() - start, az.ess(idata, var_names=names).to_dataset()
    least, divergences = (
        min(float(v.min()) for v in ess.values()),
        int(idata.sample_stats.diverging.sum()),
    )
    rate = f"ESS {least:.0f}, {least / seconds:.1f} a second"
    print(f"{label}: {seconds:.1f} s, {rate}, {divergences} divergences", flush=True)
    return idata


def fit_of(name):
    if name == "warfarin":
        return studies.fit(studies.warfarin_model(), nl.datasets.warfarin().select("cp"))
    case = CASES["phenobarbital" if name == "frem" else name]()
    fit = studies.fit(case.model, case.data)
    covariates = [nl.power("WT"), nl.linear("APGR")]
    return nl.frem(fit, covariates, random_seed=1, **QUIET) if name == "frem" else fit


def main(name, seeds=3, joint=1):
    source = fit_of(name)
    names = [
        variable.name for variable in nl.to_pymc(source, quiet=True).free_RVs if variable.ndim < 2
    ]
    for seed in range(1, int(seeds) + 1):
        idata = show(
            f"{name}, seed {seed}", lambda s=seed: nl.sample(source, random_seed=s, **QUIET), names
        )
        if name == "warfarin":
            late = idata.posterior.Tlag.sel(subject=9).values > 1.1
            sigma = idata.posterior.sigma_add_cp.values
            print(f"  subject 9's lag above 1.1: {late.mean():.3f} ± {az.mcse(1.0 * late):.3f}")
            print(f"  sigma_add: {sigma.mean():.4f} ± {az.mcse(sigma):.4f}, SD {sigma.std():.4f}")
    for seed in range(1, int(joint) + 1):

        def nuts(seed=seed):
            return pm.sample(
                chains=4,
                model=nl.to_pymc(source, quiet=True),
                random_seed=seed,
                quiet=True,
                **QUIET,
            )

        show(f"{name}, joint NUTS", nuts, names)


if __name__ == "__main__":
    for arguments in (
        [sys.argv[1:]]
        if sys.argv[1:]
        else [["warfarin", 10], ["phenobarbital"], ["turnover"], ["frem"]]
    ):
        main(*arguments)
