"""Which of a model's routes each dose record takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nlme_pymc.data.cells import label, listing, refuse
from nlme_pymc.dynamics.equations import Reading, Route
from nlme_pymc.dynamics.solver.layout import MODELLED_DURATION, MODELLED_RATE
from nlme_pymc.dynamics.system import System

MAX_ROUTES = 62


def all_routes(system: System) -> list[Route]:
    """The solver's routes in its order, then those into states that no output depends on."""
    return [*(route for _, route in system.routes), *system.unobserved_routes]


def routes_of(system: System, compartment: Any, dosed: Sequence[Any]) -> list[int]:
    """The positions in ``all_routes`` that a CMT stands for. ``dosed`` are the doses' CMT values."""
    routes = all_routes(system)
    if isinstance(compartment, str):
        found = [k for k, route in enumerate(routes) if route.state == compartment]
        states = [system.states[k].name for k, route in system.routes if not route.profile]
        return found or [k for k, state in enumerate(states) if state == compartment]
    return [
        k
        for k, route in enumerate(routes)
        if compartment in (dosed if route.compartments is None else route.compartments)
    ]


def mask_of(system: System, positions: Sequence[int]) -> int:
    return sum(1 << k for k in positions if k < len(system.routes))


def _readers(system: System, compartment: Any, taken: list[Route]) -> dict[int, Reading]:
    """The symbols of the last dose that a CMT sets, by their bits. A state's name stands for the
    numbers of its routes too."""
    names = {compartment}
    if isinstance(compartment, str):
        names.update(number for route in taken for number in route.compartments or ())
    readings = enumerate((x.tag.reading for x in system.last_doses), len(system.routes))
    return {k: r for k, r in readings if r.compartments is None or names & set(r.compartments)}


def _refuse_unless_read(
    system: System, records: pd.DataFrame, rows: np.ndarray, cmt: Any, readers: list[Reading]
) -> None:
    """A dose needs no route if the equations make their own input from it. A mere time since any
    dose, beside routes, does not show that they do."""
    routes = all_routes(system)
    if not any(reader.is_amount or reader.compartments or not routes for reader in readers):
        named = {c for x in system.last_doses for c in x.tag.reading.compartments or ()}
        if not named:
            _refuse_unrouted(records, rows, routes, cmt)
        named.update(c for route in routes for c in route.compartments or ())
        refuse(
            records,
            rows,
            f"nothing takes a dose with CMT={label(cmt)}; the model takes CMT "
            f"{listing(sorted(map(label, named)))}. Correct CMT, or add this one in doses.only "
            "or doses.into.",
        )
    refuse(
        records,
        rows & (records.amt.to_numpy() == 0),
        "a constant infusion has no amount for doses.last_amount, and no route takes it. Send it "
        f"into a state, with doses.into(..., cmt={label(cmt)}).",
    )


def _refuse_unrouted(
    records: pd.DataFrame, rows: np.ndarray, routes: list[Route], cmt: Any
) -> None:
    if isinstance(cmt, str):
        known = listing(sorted({route.state for route in routes}))
        remedy = f"go into {known}. Write one of those, or add doses.into({cmt!r})."
    else:
        known = listing(sorted({label(c) for route in routes for c in route.compartments or ()}))
        remedy = f"take CMT {known}. Correct CMT, or add doses.into(..., cmt={label(cmt)})."
    refuse(
        records, rows, f"no route takes a dose with CMT={label(cmt)}; the model's routes {remedy}"
    )


def _refuse_merged(routes: list[Route], dosed: Sequence[Any]) -> None:
    """A route without ``cmt=`` takes every number, which is only safe if there is one."""
    numbers = sorted(compartment for compartment in dosed if not isinstance(compartment, str))
    for route in routes:
        if route.compartments is None and len(numbers) > 1:
            raise ValueError(
                f"The doses have CMT {listing(map(label, numbers))}, but the model sends them all "
                f"into {route.state!r}. Give each its route, with cmt= in doses.into, or use a "
                "library model with a depot, which takes CMT 1 there and CMT 2 into the centre. "
                "If they are all given alike, write one CMT on all the doses."
            )


def _honoured_rates(records: pd.DataFrame, rows: np.ndarray, routes: list[Route]) -> np.ndarray:
    """RATE on these rows, once it is known that their routes can honour it."""
    rate = records.rate.to_numpy()
    # NONMEM's way to give a duration in the data is RATE=-2, with a model that reads the column.
    given = rows & (rate == MODELLED_DURATION) & (records.dur.to_numpy() > 0)
    if any(route.duration is not None for route in routes):
        refuse(
            records,
            given,
            "RATE=-2 asks for the model's duration, but DUR gives one too. Clear RATE on the rows "
            "where DUR holds, or pass dur=False when reading the data if the model's holds on all.",
        )
    rate = np.where(given, 0.0, rate)
    if any(route.profile for route in routes):
        refuse(
            records,
            rows & ((rate != 0) | (records.dur.to_numpy() > 0)),
            "this dose is an infusion, but nl.pk.weibull and nl.pk.savic set the rate themselves. "
            "Give it CMT 2 if it goes straight to the centre, or else clear its RATE and DUR.",
        )
    for route in routes:
        for code, option in ((MODELLED_RATE, "rate"), (MODELLED_DURATION, "duration")):
            overridden = (route.zero_order is not None) & (records.amt.to_numpy() > 0)
            refuse(
                records,
                rows & (rate == code) & ~overridden & (getattr(route, option) is None),
                f"RATE={code:g} asks for a modelled {option}, but the route into {route.state!r} "
                f"has none. Give it one: {option}= in doses.into, or a parameter named {option} "
                "in a library model.",
            )
    return rate[rows]


def route_doses(
    system: System, records: pd.DataFrame, is_dose: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each record, a bit for each route that its dose takes, and then for each symbol of the
    last dose that it sets; and its rate."""
    routes, count = all_routes(system), len(system.routes) + len(system.last_doses)
    if count > MAX_ROUTES:
        raise ValueError(f"A model can have at most {MAX_ROUTES} routes; this has {count}.")
    masks, rates = np.zeros(len(records), np.int64), records.rate.to_numpy().copy()
    if not count:
        return masks, rates
    if not is_dose.any():
        raise ValueError(
            "The model takes doses, but the data have none. Each dose needs a row at the time it "
            "was given, with its amount in AMT, or in the column named with amt='...'. A column "
            "that repeats the dose beside each sample does not say when it was given."
        )
    dosed = list(records.cmt[is_dose].unique())
    _refuse_merged(routes, dosed)
    for compartment in dosed:
        rows = is_dose & (records.cmt == compartment).to_numpy()
        found = routes_of(system, compartment, dosed)
        taken = [routes[k] for k in found]
        readers = _readers(system, compartment, taken)
        if not found:
            _refuse_unless_read(system, records, rows, compartment, list(readers.values()))
        if isinstance(compartment, str) and len({route.compartments for route in taken}) > 1:
            numbers = listing(label(c) for route in taken for c in route.compartments or ())
            problem = f"the routes for CMT {numbers} all go into {compartment!r}"
            refuse(records, rows, f"{problem}. Write the number of this dose's route in CMT.")
        masks[rows] = mask_of(system, found) + sum(1 << bit for bit in readers)
        rates[rows] = _honoured_rates(records, rows, taken)
    return masks, rates
