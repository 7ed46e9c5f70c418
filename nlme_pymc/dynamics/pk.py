"""Pharmacokinetic models, ready-made or composed from an absorption and a disposition.

Each is an ordinary structural function: pass it to ``nl.Model``, or call it from your own. Boluses,
infusions, ADDL and steady state come from the data. Declaring an optional argument as a parameter
switches it on: ``Tlag``, ``F``, ``duration`` (for RATE=-2) and ``rate`` (for RATE=-1).
"""

from collections.abc import Callable
from typing import NamedTuple

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.dynamics.equations import Doses, Routes, solve

type Outputs = dict[str, Tensor]
type Elimination = Callable[[Tensor], Tensor]


class Supply(NamedTuple):
    """What reaches the central compartment: a flow from other states, and doses sent straight in."""

    flow: Tensor
    routes: Routes


def intravenous(
    doses: Doses, Tlag: Tensor = 0, F: Tensor = 1, duration: Tensor = None, rate: Tensor = None
) -> Outputs:
    """Boluses and infusions into the central compartment."""
    routes = doses.into("central", lag=Tlag, bioavailability=F, duration=duration, rate=rate)
    return {"supply": Supply(0.0, routes)}


def first_order(
    t: Tensor, doses: Doses, ka: Tensor, Tlag: Tensor = 0, F: Tensor = 1,
    duration: Tensor = None, rate: Tensor = None,
) -> Outputs:  # fmt: skip
    """Absorption from a depot (CMT 1). Doses with CMT 2 go straight to the central compartment."""
    oral = doses.into("depot", cmt=1, lag=Tlag, bioavailability=F, duration=duration, rate=rate)
    direct = doses.into("central", cmt=2, duration=duration, rate=rate)
    return {"supply": Supply(_drain(t, oral, ka), direct)}


def _drain(t: Tensor, routes: Routes, ka: Tensor, inflow: Tensor = 0.0) -> Tensor:
    """The flow out of a depot."""
    return ka * solve(lambda t, depot: {"depot": inflow - ka * depot}, t, routes)["depot"]


def linear(CL: Tensor) -> Outputs:
    """Elimination at ``CL * cp``."""
    return {"elimination": lambda cp: CL * cp}


def one_compartment(t: Tensor, supply: Supply, elimination: Elimination, V: Tensor) -> Outputs:
    def rhs(t: Tensor, central: Tensor) -> Outputs:
        return {"central": supply.flow - elimination(central / V)}

    return {"cp": solve(rhs, t, supply.routes)["central"] / V}


def iv_1cpt(
    t: Tensor, doses: Doses, V: Tensor, CL: Tensor, duration: Tensor = None, rate: Tensor = None
) -> Outputs:
    """One compartment, dosed directly."""
    supply = intravenous(doses, duration=duration, rate=rate)
    return one_compartment(t, **supply, **linear(CL), V=V)


def oral_1cpt(
    t: Tensor, doses: Doses, V: Tensor, CL: Tensor, ka: Tensor, Tlag: Tensor = 0, F: Tensor = 1,
    duration: Tensor = None, rate: Tensor = None,
) -> Outputs:  # fmt: skip
    """One compartment with first-order absorption."""
    supply = first_order(t, doses, ka, Tlag, F, duration, rate)
    return one_compartment(t, **supply, **linear(CL), V=V)
