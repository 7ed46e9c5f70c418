"""PyMC models in the styles that people write them, each with its likelihood worked out apart.

Each function gives the model, its data, and -2LL as a function of the user's own names.
"""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

import nlme_pymc as nl
from tests import studies


def normal_minus2ll(frame, mean, loadings, spread):
    """A linear mixed model: DV is ``mean + loadings @ z + spread * error`` within each subject."""
    total, residuals = 0.0, frame.DV.to_numpy() - np.asarray(mean)
    loadings = np.broadcast_to(loadings, (len(frame), np.shape(loadings)[-1]))
    variances = np.broadcast_to(spread, len(frame)) ** 2
    for rows in frame.groupby("ID").indices.values():
        covariance = loadings[rows] @ loadings[rows].T + np.diag(variances[rows])
        total += residuals[rows] @ np.linalg.solve(covariance, residuals[rows])
        total += np.linalg.slogdet(2 * np.pi * covariance)[1]
    return total


def by_quadrature(frame, log_density, log_prior=stats.norm.logpdf, width=6, nodes=241):
    """One effect. ``log_density(z)`` has a row for each observation and a column for each z."""
    z, firsts = np.linspace(-width, width, nodes), np.flatnonzero(frame.ID.shift() != frame.ID)
    joint = np.add.reduceat(log_density(z), firsts) + log_prior(z) + np.log(z[1] - z[0])
    return -2 * special.logsumexp(joint, axis=1).sum()


def root_of(first, second, correlation):
    return np.array([[first, 0], [second * correlation, second * np.sqrt(1 - correlation**2)]])


def radon_frame():
    rng = np.random.default_rng(0)
    county = np.repeat(np.arange(60), rng.integers(1, 14, 60))
    uranium, floor = rng.normal(0, 0.4, 60), rng.random(len(county)) < 0.2
    level = (1.4 + 0.7 * uranium + rng.normal(0, 0.3, 60))[county] - 0.65 * floor
    columns = {
        "TIME": 0,
        "DV": rng.normal(level, 0.7),
        "floor": 1 * floor,
        "uranium": uranium[county],
    }
    return pd.DataFrame({"ID": [f"c{k}" for k in county]} | columns), county, uranium


def radon_centred():
    frame, county, uranium = radon_frame()
    with pm.Model(coords={"county": frame.ID.unique()}) as model:
        floor, index = pm.Data("floor", frame.floor), pm.Data("county_index", county)
        gamma = pm.Normal("gamma", 0, 10, shape=2)
        mean = pm.Deterministic("mu_a", gamma[0] + gamma[1] * uranium, dims="county")
        a = pm.Normal("a", mean, pm.Exponential("sigma_a", 1), dims="county")
        level = a[index] + pm.Normal("b", 0, 10) * floor
        pm.Normal("y", level, pm.Exponential("sigma_y", 1), observed=frame.DV)

    def minus2ll(v):
        mean = v["gamma[0]"] + v["gamma[1]"] * frame.uranium + v["b"] * frame.floor
        return normal_minus2ll(frame, mean, [v["sigma_a"]], v["sigma_y"])

    return model, nl.Data(frame), minus2ll


def radon_in_precisions():
    """As in BUGS, with bounded uniform priors."""
    frame, county, _ = radon_frame()
    with pm.Model() as model:
        a = pm.Normal("a", pm.Uniform("mu", -20, 20), tau=pm.Gamma("precision", 1, 1), shape=60)
        level = a[county] + pm.Flat("b") * frame.floor.to_numpy()
        pm.Normal("y", level, pm.Uniform("sigma", 0, 10), observed=frame.DV)

    def minus2ll(v):
        mean = v["mu"] + v["b"] * frame.floor
        return normal_minus2ll(frame, mean, [v["precision"] ** -0.5], v["sigma"])

    return model, nl.Data(frame), minus2ll


def sleep_frame():
    rng = np.random.default_rng(1)
    i, days = np.repeat(np.arange(18), 10), np.tile(np.arange(10.0), 18)
    a, b = ([251, 10.5] + rng.normal(size=(18, 2)) @ root_of(24, 6, 0.1).T).T
    return pd.DataFrame({"ID": 300 + i, "TIME": days, "DV": rng.normal(a[i] + b[i] * days, 25)}), i


def _sleep_minus2ll(frame, means, root, sigma):
    design = np.column_stack([np.ones(len(frame)), frame.TIME])
    return normal_minus2ll(frame, design @ means, design @ root, sigma)


def _with_lkj(frame, v):
    root = root_of(v["chol_stds[0]"], v["chol_stds[1]"], v["chol_corr[0, 1]"])
    return _sleep_minus2ll(frame, [v["beta[start]"], v["beta[slope]"]], root, v["sigma"])


def sleep_multivariate():
    frame, i = sleep_frame()
    with pm.Model(coords={"subject": frame.ID.unique(), "effect": ["start", "slope"]}) as model:
        beta = pm.Normal("beta", [200, 0], 100, dims="effect")
        chol = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist(50))[0]
        b = pm.MvNormal("b", beta, chol=chol, dims=("subject", "effect"))
        mean = b[i, 0] + b[i, 1] * frame.TIME.to_numpy()
        pm.Normal("reaction", mean, pm.HalfNormal("sigma", 50), observed=frame.DV)
    return model, nl.Data(frame), lambda v: _with_lkj(frame, v)


def sleep_non_centred():
    frame, i = sleep_frame()
    design = np.column_stack([np.ones(len(frame)), frame.TIME])
    with pm.Model(coords={"effect": ["start", "slope"]}) as model:
        beta = pm.Normal("beta", 0, 500, dims="effect")
        chol = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(0.1, shape=2))[0]
        u = pm.Deterministic("u", pt.dot(chol, pm.Normal("z", shape=(2, 18))).T)
        mean = design @ beta + (design * u[i]).sum(axis=1)
        pm.Normal("reaction", mean, pm.HalfCauchy("sigma", 10), observed=frame.DV)
    return model, nl.Data(frame), lambda v: _with_lkj(frame, v)


def sleep_correlated_by_hand():
    """With the observations in a matrix, and no index."""
    frame, _ = sleep_frame()
    with pm.Model() as model:
        z, w = (pm.Normal(name, shape=18) for name in "zw")
        rho, days = pm.Uniform("rho", -1, 1), np.arange(10)
        a = pm.Normal("a0", 250, 50) + pm.HalfNormal("sd_a", 30) * z
        b = pm.Normal("b0", 0, 10) + pm.HalfNormal("sd_b", 5) * (rho * z + pt.sqrt(1 - rho**2) * w)
        observed = frame.DV.to_numpy().reshape(18, 10).T
        pm.Normal("y", a + b * days[:, None], pm.HalfNormal("sigma", 30), observed=observed)

    def minus2ll(v):
        root = root_of(v["sd_a"], v["sd_b"], v["rho"])
        return _sleep_minus2ll(frame, [v["a0"], v["b0"]], root, v["sigma"])

    return model, nl.Data(frame), minus2ll


def design_matrices():
    """Both the fixed and the random effects, with a category of text and a scaled covariate."""
    frame = studies.line_frame(omega=(2.0, 1e-9))
    scaled = (frame.X - frame.X.mean()) / frame.X.std()
    X = np.column_stack([pd.get_dummies(frame.G), scaled, frame.TIME, frame.TIME * frame.Z]).astype(
        float
    )
    Z = pd.get_dummies(frame.ID).to_numpy(float)
    with pm.Model() as model:
        u = pm.Normal("u", 0, pt.exp(pm.Normal("log_tau")), shape=Z.shape[1])
        mean = pm.math.dot(X, pm.Normal("beta", 0, 10, shape=6)) + Z @ u
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=frame.DV)

    def minus2ll(v):
        mean = X @ [v[f"beta[{k}]"] for k in range(6)]
        return normal_minus2ll(frame, mean, [np.exp(v["log_tau"])], v["sigma"])

    return model, nl.Data(frame), minus2ll


def growth_curve():
    rng = np.random.default_rng(2)
    i, age, sex = (
        np.repeat(np.arange(30), 7),
        np.tile(np.linspace(100, 1600, 7), 30),
        np.arange(30) % 2,
    )
    sizes = np.array([180, 220])[sex] * np.exp(rng.normal(0, 0.15, 30))
    heights = rng.normal(sizes[i] * special.expit((age - 720) / 350), 8)
    frame = pd.DataFrame({"ID": i, "TIME": age, "DV": heights, "SEX": np.array(["f", "m"])[sex[i]]})
    with pm.Model(coords={"subject": range(30), "sex": ["f", "m"]}) as model:
        typical = pm.Normal("log_size", 5, 1, dims="sex")
        size = pm.LogNormal("size", typical[sex], pm.HalfNormal("tau"), dims="subject")
        phase = (age - pm.Normal("middle", 600, 200)) / pm.Gamma("width", mu=300, sigma=100)
        pm.Normal("y", size[i] / (1 + pt.exp(-phase)), pm.HalfNormal("sigma", 20), observed=heights)

    def minus2ll(v):
        typical = np.array([v["log_size[f]"], v["log_size[m]"]])[sex[i], None]
        shape = special.expit((age[:, None] - v["middle"]) / v["width"])

        def log_density(z):
            curves = np.exp(typical + v["tau"] * z) * shape
            return stats.norm.logpdf(heights[:, None], curves, v["sigma"])

        return by_quadrature(frame, log_density)

    return model, nl.Data(frame), minus2ll


def pharmacokinetic():
    frame = studies.bolus_frame(0, effect=0.75)
    data = nl.Data(frame)
    with pm.Model(coords={"subject": data.subjects}) as model:
        WT = pm.Data("WT", data.baseline.WT, dims="subject")
        centre = pm.Normal("mu", -3, 2) + 0.75 * pt.log(WT)
        log_CL = pm.Normal("log_CL", centre, pm.HalfNormal("tau"), dims="subject")
        spread = pt.exp(pm.HalfNormal("s") * pm.Normal("z", dims="subject"))
        V = pm.Deterministic("V", pm.LogNormal("V0", 2) * spread, dims="subject")
        cp = nl.outputs(nl.pk.iv_1cpt, data, V=V, CL=pt.exp(log_CL))["cp"]
        pm.Normal("cp", cp, pm.HalfNormal("sigma", 0.3) * cp, observed=data.observations.dv)
    rows = frame[frame.AMT == 0]
    time, weight, observed = (rows[k].to_numpy()[:, None] for k in ("TIME", "WT", "DV"))

    def minus2ll(v):
        def log_likelihood(eta):
            V, CL = v["V0"] * np.exp(eta[:, 0]), weight**0.75 * np.exp(v["mu"] + eta[:, 1])
            f = 100 / V * np.exp(-CL / V * time) + 1e-100
            terms = -0.5 * ((observed / f - 1) / v["sigma"]) ** 2 - np.log(
                v["sigma"] * f * (2 * np.pi) ** 0.5
            )
            return terms.reshape(100, 3, -1).sum(axis=1)

        return studies.quadrature(log_likelihood, np.diag([v["s"], v["tau"]]) ** 2, 51)

    return model, data, minus2ll


def _visits(seed, n=80, visits=6):
    rng, i = np.random.default_rng(seed), np.repeat(np.arange(n), visits)
    return rng, i, pd.DataFrame({"ID": i, "TIME": np.tile(np.arange(visits), n), "ARM": i % 2})


def student_effects():
    rng, i, frame = _visits(3)
    frame["DV"] = rng.normal(5 + 1.5 * rng.standard_t(3, 80)[i], 1.0)
    with pm.Model() as model:
        nu, mu, tau = pm.Gamma("nu", 2, 0.2), pm.Normal("mu", 0, 10), pm.HalfNormal("tau", 2)
        a = pm.StudentT("a", nu=nu, mu=mu, sigma=tau, shape=80)
        pm.Normal("y", a[i], pm.HalfNormal("sigma", 2), observed=frame.DV)

    def minus2ll(v):
        def log_density(t):
            return stats.norm.logpdf(
                frame.DV.to_numpy()[:, None], v["mu"] + v["tau"] * t, v["sigma"]
            )

        return by_quadrature(frame, log_density, stats.t(v["nu"]).logpdf, 25, 501)

    return model, nl.Data(frame), minus2ll


def logistic():
    rng, i, frame = _visits(4)
    odds = -1 + 0.3 * frame.TIME + frame.ARM + rng.normal(0, 1.2, 80)[i]
    frame["DV"] = 1 * (rng.random(len(i)) < special.expit(odds))
    X = np.column_stack([np.ones(len(i)), frame.TIME, frame.ARM])
    with pm.Model() as model:
        u = pm.HalfNormal("tau") * pm.Normal("z", shape=80)
        pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", shape=3) + u[i], observed=frame.DV)

    def minus2ll(v):
        odds, sign = X @ [v[f"beta[{k}]"] for k in range(3)], 2 * frame.DV.to_numpy()[:, None] - 1
        return by_quadrature(
            frame, lambda z: special.log_expit(sign * (odds[:, None] + v["tau"] * z))
        )

    return model, nl.Data(frame), minus2ll


def zero_inflated_counts():
    rng, i, frame = _visits(5)
    frame["DV"] = rng.poisson(6 * np.exp(rng.normal(0, 0.4, 80))[i]) * (rng.random(len(i)) < 0.8)
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, 0.5) * pt.exp(
            pm.Normal("eta", 0, pm.HalfNormal("tau"), shape=80)
        )
        pm.ZeroInflatedPoisson("y", psi=pm.Beta("psi", 2, 2), mu=rate[i], observed=frame.DV)

    def minus2ll(v):
        def log_density(z):
            y = frame.DV.to_numpy()[:, None]
            counted = stats.poisson.pmf(y, v["rate"] * np.exp(v["tau"] * z))
            return np.log(v["psi"] * counted + (1 - v["psi"]) * (y == 0) + 1e-300)

        return by_quadrature(frame, log_density)

    return model, nl.Data(frame), minus2ll


def own_density():
    rng, i, frame = _visits(6)
    frame["DV"] = rng.logistic(2 + rng.normal(0, 1, 80)[i], 0.5)

    def logp(value, centre, scale):
        return -(value - centre) / scale - 2 * pt.softplus((centre - value) / scale) - pt.log(scale)

    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu"), pm.HalfNormal("tau"), shape=80)
        pm.CustomDist("y", a[i], pm.HalfNormal("scale"), logp=logp, observed=frame.DV)

    def minus2ll(v):
        y = frame.DV.to_numpy()[:, None]
        return by_quadrature(
            frame, lambda z: stats.logistic.logpdf(y, v["mu"] + v["tau"] * z, v["scale"])
        )

    return model, nl.Data(frame), minus2ll


def ordered_scores():
    rng, i, frame = _visits(7)
    latent = rng.logistic(0.3 * frame.TIME + rng.normal(0, 1, 80)[i])
    frame["DV"] = np.searchsorted([-0.5, 1, 2], latent)
    with pm.Model() as model:
        cuts = pm.Normal("cuts", [-1, 0, 1], 3, transform=pm.distributions.transforms.ordered)
        u = pm.Normal("u", 0, pm.HalfNormal("tau"), shape=80)
        eta = u[i] + pm.Normal("slope") * frame.TIME.to_numpy()
        pm.OrderedLogistic("y", eta, cuts, observed=frame.DV, compute_p=False)

    def minus2ll(v):
        cuts, y = (
            np.array([-np.inf, *(v[f"cuts[{k}]"] for k in range(3)), np.inf]),
            frame.DV.to_numpy(),
        )

        def log_density(z):
            eta = v["slope"] * frame.TIME.to_numpy()[:, None] + v["tau"] * z
            return np.log(
                special.expit(cuts[y + 1, None] - eta) - special.expit(cuts[y, None] - eta)
            )

        return by_quadrature(frame, log_density)

    return model, nl.Data(frame), minus2ll


STYLES = [
    radon_centred, radon_in_precisions, sleep_multivariate, sleep_non_centred,
    sleep_correlated_by_hand, design_matrices, growth_curve, pharmacokinetic, student_effects, logistic,
    zero_inflated_counts, own_density, ordered_scores,
]  # fmt: skip
