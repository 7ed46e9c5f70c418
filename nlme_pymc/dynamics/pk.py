"""Pharmacokinetic models: six ready-made ones, and the parts from which `compose` builds others.

A model is an absorption, an elimination and a number of compartments, in that order::

    nl.compose(nl.pk.zero_order, nl.pk.michaelis_menten, nl.pk.two_compartments)

Boluses, infusions, ADDL and steady state come from the data. Declaring an optional argument as a
parameter switches it on: ``Tlag``, ``F``, ``duration`` (for RATE=-2) and ``rate`` (for RATE=-1).
With any absorption but `intravenous`, CMT 1 is absorbed and CMT 2 goes straight to the centre.

``unit_scale`` sets the concentration's unit: ``cp = unit_scale * amount / V``. With doses in mg and
``V`` in L, ``nl.fixed(1000)`` gives ng/mL, while volumes and clearances stay in L. ``Km``, ``Kss``,
``R0`` and ``cm`` are in the unit of ``cp``. An elimination sees amounts in that unit times a volume,
so ``Vmax`` is then in ng/mL * L, or micrograms, per unit of time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pytensor.tensor as pt

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.dynamics.equations import Doses, Routes, solve
from nlme_pymc.dynamics.profiles import released, transit_profile, weibull_profile
from nlme_pymc.dynamics.switches import unwatched

type Outputs = dict[str, Tensor]


class Supply(NamedTuple):
    """What reaches a compartment: a flow from other states, and doses that are sent straight in."""

    flow: Tensor
    routes: Routes = Routes()


# An elimination maps the central amount and volume to its flow, and to outputs that include cp.
type Elimination = Callable[[Tensor, Tensor], tuple[Tensor, Outputs]]


def _drain(t: Tensor, name: str, k: Tensor, supply: Supply) -> Tensor:
    """The flow out of a depot that empties at the rate ``k``."""
    depot = solve(lambda t, depot: {"depot": supply.flow - k * depot}, t, supply.routes)["depot"]
    depot.name = name
    return k * depot


def _into_depot(doses: Doses, **options: Tensor) -> Supply:
    return Supply(0.0, doses.into("depot", cmt=1, **options))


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
    """Absorption from a depot at the rate ``ka``."""
    oral = _into_depot(doses, lag=Tlag, bioavailability=F, duration=duration, rate=rate)
    direct = doses.into("central", cmt=2, duration=duration, rate=rate)
    return {"supply": Supply(_drain(t, "depot", ka, oral), direct)}


def zero_order(doses: Doses, Tk0: Tensor, Tlag: Tensor = 0, F: Tensor = 1) -> Outputs:
    """Absorption at a constant rate over the time ``Tk0``."""
    oral = doses.into("central", cmt=1, lag=Tlag, bioavailability=F, zero_order=Tk0)
    return {"supply": Supply(0.0, oral + doses.into("central", cmt=2))}


def sequential(
    t: Tensor, doses: Doses, Tk0: Tensor, ka: Tensor, Tlag: Tensor = 0, F: Tensor = 1
) -> Outputs:
    """Release into a depot over the time ``Tk0``, and absorption from it at the rate ``ka``."""
    oral = _into_depot(doses, lag=Tlag, bioavailability=F, zero_order=Tk0)
    return {"supply": Supply(_drain(t, "depot", ka, oral), doses.into("central", cmt=2))}


def double(
    t: Tensor, doses: Doses, ka1: Tensor, ka2: Tensor, F1: Tensor,
    Tlag1: Tensor = 0, Tlag2: Tensor = 0, F: Tensor = 1,
) -> Outputs:  # fmt: skip
    """Two first-order depots side by side. The first takes the fraction ``F1`` of each dose."""
    first = _drain(t, "depot1", ka1, _into_depot(doses, lag=Tlag1, bioavailability=F * F1))
    second = _drain(t, "depot2", ka2, _into_depot(doses, lag=Tlag2, bioavailability=F * (1 - F1)))
    return {"supply": Supply(first + second, doses.into("central", cmt=2))}


@dataclass(frozen=True)
class transit:
    """A chain of ``n`` compartments with the mean transit time ``MTT``: ``nl.pk.transit(3)``.

    With ``ka`` the chain ends in a depot; without it, in the central compartment.
    """

    n: int

    def __post_init__(self) -> None:
        if not isinstance(self.n, int) or not 1 <= self.n <= 50:
            raise ValueError(f"transit takes 1 to 50 compartments, as in transit(3), not {self.n}.")

    def __repr__(self) -> str:
        return f"transit({self.n})"

    def __call__(
        self,
        t: Tensor,
        doses: Doses,
        MTT: Tensor,
        ka: Tensor = None,
        Tlag: Tensor = 0,
        F: Tensor = 1,
    ) -> Outputs:
        supply, ktr = _into_depot(doses, lag=Tlag, bioavailability=F), self.n / MTT
        for k in range(self.n):
            supply = Supply(_drain(t, f"transit{k + 1}", ktr, supply))
        flow = supply.flow if ka is None else _drain(t, "depot", ka, supply)
        return {"supply": Supply(flow, doses.into("central", cmt=2))}


def savic(
    t: Tensor, doses: Doses, MTTa: Tensor, Ntr: Tensor,
    ka: Tensor = None, Tlag: Tensor = 0, F: Tensor = 1,
) -> Outputs:  # fmt: skip
    """Savic et al. (2007): ``Ntr`` transit compartments, which need not be a whole number, with the
    mean transit time ``MTTa``.

    A dose flows at ``F * AMT * ktr * (ktr * s) ** Ntr * exp(-ktr * s) / gamma(Ntr + 1)`` a time ``s``
    after it, where ``ktr = (Ntr + 1) / MTTa``. So ``Ntr = 3`` is ``transit(4)``. Doses that overlap
    add up. With ``ka`` the chain ends in a depot; without it, in the central compartment.
    """
    oral = doses.into("depot", cmt=1, lag=Tlag, bioavailability=F)
    flow = released(oral, transit_profile(MTTa, Ntr))
    flow = flow if ka is None else _drain(t, "depot", ka, Supply(flow))
    return {"supply": Supply(flow, doses.into("central", cmt=2))}


def weibull(
    doses: Doses, Td: Tensor, sigmoidicity: Tensor, Tlag: Tensor = 0, F: Tensor = 1
) -> Outputs:
    """A time ``s`` after a dose, the share ``1 - exp(-(s / Td) ** sigmoidicity)`` is absorbed.

    Each dose has its own clock, so doses that overlap add up.
    """
    oral = doses.into("depot", cmt=1, lag=Tlag, bioavailability=F)
    flow = released(oral, weibull_profile(Td, sigmoidicity))
    return {"supply": Supply(flow, doses.into("central", cmt=2))}


def linear(CL: Tensor) -> Outputs:
    """Elimination at ``CL * cp``."""
    return {"elimination": lambda central, V: (CL * central / V, {"cp": central / V})}


def michaelis_menten(Vmax: Tensor, Km: Tensor, CL: Tensor = 0) -> Outputs:
    """Elimination at ``Vmax * cp / (Km + cp) + CL * cp``.

    ``Vmax`` is in the unit of ``cp`` times a volume, per unit of time. That is the doses' unit per
    unit of time, unless there is a ``unit_scale``.
    """

    def elimination(central: Tensor, V: Tensor) -> tuple[Tensor, Outputs]:
        cp = central / V
        return Vmax * cp / (Km + cp) + CL * cp, {"cp": cp}

    return {"elimination": elimination}


def target_mediated(
    t: Tensor, CL: Tensor, kon: Tensor, koff: Tensor, kint: Tensor, R0: Tensor, kdeg: Tensor
) -> Outputs:
    """Linear clearance, and binding to a target that turns over around ``R0``.

    The outputs are concentrations, in one unit: free drug ``cp``, ``total_drug``, free ``target``
    and ``total_target``.
    """

    def elimination(central: Tensor, V: Tensor) -> tuple[Tensor, Outputs]:
        cp = central / V

        def rhs(t: Tensor, target: Tensor, bound: Tensor) -> Outputs:
            binding = kon * cp * target - koff * bound
            return {"target": kdeg * (R0 - target) - binding, "bound": binding - kint * bound}

        target, bound = solve(rhs, t, initial={"target": R0}).values()
        totals = {"total_drug": cp + bound, "total_target": target + bound}
        return CL * cp + V * (kon * cp * target - koff * bound), {
            "cp": cp,
            "target": target,
        } | totals

    return {"elimination": elimination}


def target_mediated_qss(
    t: Tensor, CL: Tensor, Kss: Tensor, kint: Tensor, R0: Tensor, kdeg: Tensor
) -> Outputs:
    """`target_mediated` with binding at quasi-steady state: ``Kss = (koff + kint) / kon``."""

    def elimination(central: Tensor, V: Tensor) -> tuple[Tensor, Outputs]:
        total = central / V

        def split(total_target: Tensor) -> tuple[Tensor, Tensor]:
            excess = total - total_target - Kss
            root = pt.sqrt(excess**2 + 4 * Kss * total)
            # Two forms of one root, each free of cancellation on its side.
            positive = unwatched(excess > 0)
            cp = pt.switch(positive, (excess + root) / 2, 2 * Kss * total / (root - excess))
            return cp, total_target * cp / (Kss + cp)

        def rhs(t: Tensor, total_target: Tensor) -> Outputs:
            bound = split(total_target)[1]
            return {"total_target": kdeg * (R0 - total_target + bound) - kint * bound}

        (total_target,) = solve(rhs, t, initial={"total_target": R0}).values()
        cp, bound = split(total_target)
        totals = {"total_drug": total, "total_target": total_target}
        return CL * cp + V * kint * bound, {"cp": cp, "target": total_target - bound} | totals

    return {"elimination": elimination}


def _exchange(t: Tensor, name: str, cp: Tensor, Q: Tensor, V: Tensor) -> Tensor:
    """The net flow into a peripheral compartment."""
    amount = solve(lambda t, amount: {"amount": Q * (cp - amount / V)}, t)["amount"]
    amount.name = name
    return Q * (cp - amount / V)


def _compartments(
    t: Tensor, supply: Supply, elimination: Elimination, V: Tensor, unit_scale: Tensor,
    **others: tuple[Tensor, Tensor],
) -> Outputs:  # fmt: skip
    """The states are in the doses' unit. Other parts see amounts in that of ``cp`` times ``V``."""
    results: Outputs = {}
    # Without a scale, the printed equations have no factors of 1.
    is_scaled = not (isinstance(unit_scale, int) and unit_scale == 1)

    def unscaled(value: Tensor) -> Tensor:
        return value / unit_scale if is_scaled else value

    def rhs(t: Tensor, central: Tensor) -> Outputs:
        flow, outputs = elimination(unit_scale * central if is_scaled else central, V)
        results.update(outputs, eliminated=Supply(flow))
        slope = supply.flow - unscaled(flow)
        for name, (Q, volume) in others.items():
            slope = slope - _exchange(t, name, unscaled(outputs["cp"]), Q, volume)
        return {"central": slope}

    solve(rhs, t, supply.routes)
    return results


def one_compartment(
    t: Tensor, supply: Supply, elimination: Elimination, V: Tensor, unit_scale: Tensor = 1
) -> Outputs:
    return _compartments(t, supply, elimination, V, unit_scale)


def two_compartments(
    t: Tensor, supply: Supply, elimination: Elimination, V1: Tensor, Q: Tensor, V2: Tensor,
    unit_scale: Tensor = 1,
) -> Outputs:  # fmt: skip
    return _compartments(t, supply, elimination, V1, unit_scale, peripheral=(Q, V2))


def three_compartments(
    t: Tensor, supply: Supply, elimination: Elimination,
    V1: Tensor, Q2: Tensor, V2: Tensor, Q3: Tensor, V3: Tensor, unit_scale: Tensor = 1,
) -> Outputs:  # fmt: skip
    others = {"peripheral2": (Q2, V2), "peripheral3": (Q3, V3)}
    return _compartments(t, supply, elimination, V1, unit_scale, **others)


def metabolite(t: Tensor, eliminated: Supply, CLm: Tensor, Vm: Tensor, Fm: Tensor = 1) -> Outputs:
    """The concentration ``cm`` of a metabolite that the fraction ``Fm`` of elimination forms."""

    def rhs(t: Tensor, metabolite: Tensor) -> Outputs:
        return {"metabolite": Fm * eliminated.flow - CLm * metabolite / Vm}

    return {"cm": solve(rhs, t)["metabolite"] / Vm}


def _concentration(
    compartments: Callable[..., Outputs], t: Tensor, absorption: Outputs, CL: Tensor, *rest: Tensor
) -> Outputs:
    return {"cp": compartments(t, absorption["supply"], linear(CL)["elimination"], *rest)["cp"]}


def iv_1cpt(
    t: Tensor, doses: Doses, V: Tensor, CL: Tensor,
    duration: Tensor = None, rate: Tensor = None, unit_scale: Tensor = 1,
) -> Outputs:  # fmt: skip
    """One compartment, dosed directly."""
    absorption = intravenous(doses, duration=duration, rate=rate)
    return _concentration(one_compartment, t, absorption, CL, V, unit_scale)


def iv_2cpt(
    t: Tensor, doses: Doses, V1: Tensor, CL: Tensor, Q: Tensor, V2: Tensor,
    duration: Tensor = None, rate: Tensor = None, unit_scale: Tensor = 1,
) -> Outputs:  # fmt: skip
    """Two compartments, dosed directly."""
    absorption = intravenous(doses, duration=duration, rate=rate)
    return _concentration(two_compartments, t, absorption, CL, V1, Q, V2, unit_scale)


def iv_3cpt(
    t: Tensor, doses: Doses, V1: Tensor, CL: Tensor, Q2: Tensor, V2: Tensor, Q3: Tensor, V3: Tensor,
    duration: Tensor = None, rate: Tensor = None, unit_scale: Tensor = 1,
) -> Outputs:  # fmt: skip
    """Three compartments, dosed directly."""
    absorption = intravenous(doses, duration=duration, rate=rate)
    return _concentration(three_compartments, t, absorption, CL, V1, Q2, V2, Q3, V3, unit_scale)


def oral_1cpt(
    t: Tensor, doses: Doses, V: Tensor, CL: Tensor,
    ka: Tensor, Tlag: Tensor = 0, F: Tensor = 1, duration: Tensor = None, rate: Tensor = None,
    unit_scale: Tensor = 1,
) -> Outputs:  # fmt: skip
    """One compartment, with first-order absorption."""
    absorption = first_order(t, doses, ka, Tlag, F, duration, rate)
    return _concentration(one_compartment, t, absorption, CL, V, unit_scale)


def oral_2cpt(
    t: Tensor, doses: Doses, V1: Tensor, CL: Tensor, Q: Tensor, V2: Tensor,
    ka: Tensor, Tlag: Tensor = 0, F: Tensor = 1, duration: Tensor = None, rate: Tensor = None,
    unit_scale: Tensor = 1,
) -> Outputs:  # fmt: skip
    """Two compartments, with first-order absorption."""
    absorption = first_order(t, doses, ka, Tlag, F, duration, rate)
    return _concentration(two_compartments, t, absorption, CL, V1, Q, V2, unit_scale)


def oral_3cpt(
    t: Tensor, doses: Doses, V1: Tensor, CL: Tensor, Q2: Tensor, V2: Tensor, Q3: Tensor, V3: Tensor,
    ka: Tensor, Tlag: Tensor = 0, F: Tensor = 1, duration: Tensor = None, rate: Tensor = None,
    unit_scale: Tensor = 1,
) -> Outputs:  # fmt: skip
    """Three compartments, with first-order absorption."""
    absorption = first_order(t, doses, ka, Tlag, F, duration, rate)
    return _concentration(three_compartments, t, absorption, CL, V1, Q2, V2, Q3, V3, unit_scale)
