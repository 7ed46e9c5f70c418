"""What a user's own PyMC model and a mixture cost, beside the plain model; and whether a mixture's
fits find the optimum. CPU seconds on one thread, warm, with ``summary()``."""

import time

import numpy as np

import nlme_pymc as nl
from tests import own_models, studies

SEEDS = range(1, 21)


def timed(model, data, seeds=SEEDS):
    studies.fit(model, data, cores=1).summary()
    seconds, fits = [], []
    for seed in seeds:
        began = time.process_time()
        fits.append(studies.fit(model, data, seed, cores=1))
        fits[-1].summary()
        seconds.append(time.process_time() - began)
    return np.array(seconds), fits


def show(title, seconds, plain):
    ratio = np.median(seconds) / np.median(plain)
    print(
        f"{title}: median {np.median(seconds):.3f} s, worst {seconds.max():.3f} s, {ratio:.2f} times"
    )


def twins():
    own, data, _ = own_models.pharmacokinetic()
    twin = studies.bolus_model(7.4, 0.05, nl.error(prop=0.3)).with_effects(CL=nl.power("WT", ref=1))
    show(
        "pm.Model, one compartment", timed(own, data)[0], timed(twin.fix(beta_CL_WT=0.75), data)[0]
    )
    own, data, _ = own_models.sleep_non_centred()
    twin = studies.line_model(a=nl.normal(0, omega=10), b=nl.normal(0, omega=10)).with_correlation(
        "a", "b"
    )
    show(
        "pm.Model, sleep study",
        timed(own, data)[0],
        timed(twin.with_values(sigma_add_y=10), data)[0],
    )


def poor_metabolisers(ratio, count, times):
    parameters = {
        "ka": nl.lognormal(1.2, omega=0.4),
        "V": nl.lognormal(30, omega=0.25),
        "CL": nl.lognormal(5, omega=0.25),
    }
    truth = nl.Model(nl.pk.oral_1cpt, parameters, {"cp": nl.error(prop=0.15)}).with_effects(
        CL=nl.latent("group")
    )
    truth = truth.with_values(beta_CL_group_2=np.log(ratio), share_group_2=0.25)
    design = nl.design(nl.Dose(100), times=times, subjects=count)
    data = design.with_observations(nl.simulate(truth, design, random_seed=0).DV.to_numpy())
    plain = nl.Model(
        nl.pk.oral_1cpt,
        {"ka": nl.lognormal(1), "V": nl.lognormal(20), "CL": nl.lognormal(3)},
        {"cp": nl.error(prop=0.3)},
    )
    seconds, fits = timed(plain.with_effects(CL=nl.latent("group")), data)
    best = studies.fit(truth, data, precision=8).likelihood().minus2ll
    gaps = np.array([fit.likelihood().minus2ll - best for fit in fits])
    found = sum(fit.converged and gap < 0.5 for fit, gap in zip(fits, gaps))
    title = f"mixture, CL x {ratio}, {count} subjects by {len(times)}"
    show(
        f"{title}; {found} of {len(fits)} within 0.5, worst {gaps.max():.2f}",
        seconds,
        timed(plain, data)[0],
    )


def main():
    twins()
    poor_metabolisers(0.25, 100, [0.5, 1, 2, 4, 8, 12, 24])
    poor_metabolisers(0.4, 200, [1, 4, 12])
    poor_metabolisers(0.2, 32, [0.5, 1, 2, 4, 8, 12, 24])


if __name__ == "__main__":
    main()
