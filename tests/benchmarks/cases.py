"""The fits that the peers' scripts define, from the same starting values."""

from typing import NamedTuple

import nlme_pymc as nl
from tests import reference


class Case(NamedTuple):
    model: nl.Model
    data: nl.Data
    peers: dict[str, list[str]]


def lognormals(**starts):
    return {name: nl.lognormal(value, omega=0.5) for name, value in starts.items()}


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


def phenobarbital():
    file = "other/phenobarbital.csv"
    model = nl.Model(nl.pk.iv_1cpt, lognormals(V=1, CL=0.01), {"cp": nl.error(add=3)})
    arguments = peer_arguments("pheno", file)
    peers = {f"nlmixr2 {method}": [*arguments, method] for method in ("saem", "focei")}
    return Case(model, reference.data(file), peers)


CASES = {case.__name__: case for case in (theophylline, warfarin, phenobarbital)}
