"""The fits that the peers' scripts define, from the same starting values."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import nlme_pymc as nl
from tests import reference


class Case(NamedTuple):
    model: nl.Model
    data: nl.Data
    peers: dict[str, list[str]]


def lognormals(**starts):
    return {name: nl.lognormal(value, omega=0.5) for name, value in starts.items()}


def simulated(truth, design):
    return design.with_observations(nl.simulate(truth, design, random_seed=0).DV)


def peer_arguments(name, file):
    return [name, str(reference.path(file))]


def theophylline():
    file = "cossac/theophylline.csv"
    parameters = lognormals(ka=1, V=0.5, CL=0.04)
    model = nl.Model(nl.pk.oral_1cpt, parameters, {"cp": nl.error(add=1)})
    return Case(model, reference.data(file), {"pynlme": peer_arguments("theo", file)})


def warfarin():
    file = "cossac/warfarin_pk.csv"
    parameters = lognormals(Tlag=0.8, ka=1, V=8, CL=0.1)
    model = nl.Model(nl.pk.oral_1cpt, parameters, {"cp": nl.error(add=0.5, prop=0.1, form="sum")})
    return Case(model, reference.data(file), {"pynlme": peer_arguments("warf_pk", file)})


def nlmixr2(name, path, methods=("saem", "focei")):
    options = {"saem": [], "focei": ["ctl.outerOpt=bobyqa"] * name.startswith("warf")}
    return {f"nlmixr2 {method}": [name, str(path), method, *options[method]] for method in methods}


def phenobarbital():
    file = "other/phenobarbital.csv"
    model = nl.Model(nl.pk.iv_1cpt, lognormals(V=1, CL=0.01), {"cp": nl.error(add=3)})
    return Case(model, reference.data(file), nlmixr2("pheno", reference.path(file)))


def remifentanil(structure=nl.pk.iv_3cpt):
    file = "cossac/remifentanil_pk.csv"
    parameters = lognormals(CL=2.5, V1=5, Q2=1.5, V2=8, Q3=0.1, V3=5)
    model = nl.Model(structure, parameters, {"cp": nl.error(prop=0.2)})
    return Case(model, reference.data(file), {"pynlme": peer_arguments("remi", file)})


def own_equations():
    """Remifentanil again, with the equations as a user would write them."""

    def structure(t, doses, CL, V1, Q2, V2, Q3, V3):
        def rhs(t, a1, a2, a3):
            to2, to3 = Q2 * (a1 / V1 - a2 / V2), Q3 * (a1 / V1 - a3 / V3)
            return {"a1": -CL * a1 / V1 - to2 - to3, "a2": to2, "a3": to3}

        return {"cp": nl.solve(rhs, t, doses.into("a1"))["a1"] / V1}

    return remifentanil(structure)._replace(peers={})


def turnover():
    file = "cossac/warfarin_pkpd.csv"
    parameters = lognormals(Tlag=0.8, ka=1, V=8, CL=0.1, R0=100, kout=0.05, IC50=1)
    model = nl.Model(
        nl.compose(nl.pk.oral_1cpt, nl.pd.inhibited_production),
        parameters | {"Imax": nl.logitnormal(0.9, omega=0.5)},
        {"cp": nl.error(add=0.5, prop=0.1, form="sum"), "pca": nl.error(add=5, output="response")},
    )
    data = reference.data(file, endpoints={1: "cp", 2: "pca"})
    return Case(model, data, nlmixr2("warf_pkpd_formula", reference.path(file), ["saem"]))


def michaelis_menten():
    frame = reference.frame("acop/Oral_1CPTMM.csv").query("SD == 1 and EVID != 2")
    frame = frame[["ID", "TIME", "DV", "AMT", "EVID"]]
    path = Path(tempfile.gettempdir()) / "nlme_pymc_single_doses.csv"
    frame.to_csv(path, index=False)
    model = nl.Model(
        nl.compose(nl.pk.first_order, nl.pk.michaelis_menten, nl.pk.one_compartment),
        lognormals(ka=1.5, V=50, Vmax=700, Km=150),
        {"cp": nl.error(prop=0.3)},
    )
    return Case(model, nl.Data(frame), nlmixr2("mm", path, ["focei"]))


_ALL = (
    theophylline,
    warfarin,
    phenobarbital,
    remifentanil,
    own_equations,
    turnover,
    michaelis_menten,
)
CASES = {case.__name__: case for case in _ALL}
