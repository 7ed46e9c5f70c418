"""Compartments that the records switch off and on, as when urine is collected.

A compartment is emptied when it is switched off. While it is off nothing may gather in it, so it is
emptied again when it is switched on.
"""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.data.cells import label, refuse
from nlme_pymc.data.doses import is_negative, unsigned
from nlme_pymc.dynamics.routing import mask_of, routes_of
from nlme_pymc.dynamics.system import System, states_in


def _is_zero(expression: Tensor) -> bool:
    return bool(getattr(rewrite_graph(expression, clone=True), "data", 1) == 0)


def _is_fed(state: Tensor) -> bool:
    """Whether anything but doses can flow into the state when it is empty."""
    empty = {state: pt.constant(0.0, dtype=state.dtype)}
    return not _is_zero(graph_replace(state.tag.equation.slope, empty, strict=False))


def _readers(system: System, state: Tensor) -> set[Tensor]:
    """The states whose rates depend on this one."""
    equations = {other: other.tag.equation for other in system.states}
    return {k for k, e in equations.items() if not e.is_clock and state in states_in([e.slope])}


def _latest(values: np.ndarray, where: np.ndarray, epoch: np.ndarray) -> np.ndarray:
    """For each record, the value at the last earlier one that is flagged, since the last reset."""
    flagged = pd.Series(values, dtype=float).where(where)
    return np.asarray(flagged.groupby(epoch).ffill().groupby(epoch).shift())


def _refuse_cut_doses(
    records: pd.DataFrame, doses: np.ndarray, off: np.ndarray, epoch: np.ndarray
) -> None:
    """A compartment may not be switched off in the middle of an infusion, or of a series."""
    length = (records.amt / records.rate.where(records.rate > 0)).fillna(records.dur).to_numpy()
    time, interval, more = (records[name].to_numpy() for name in ("time", "ii", "addl"))
    lasting = np.flatnonzero(doses & ((length > 0) | (more > 0)))
    stretch = epoch + np.cumsum(records.ss.to_numpy() == 1)
    starts, (running, pending) = stretch[lasting], np.zeros((2, len(records)), bool)
    for k in np.flatnonzero(off) if len(lasting) else ():
        own = lasting[np.searchsorted(starts, stretch[k]) : np.searchsorted(lasting, k)]
        since = (time[k] - time[own]) * (1 + 1e-9)
        number = np.minimum(more[own], since // np.where(interval[own] > 0, interval[own], np.inf))
        running[k] = (since - number * interval[own] < length[own]).any()
        # Only nlmixr2 has compartments by name, so there its rule holds.
        pending[k] = (number < more[own]).any() and not isinstance(records.cmt.iloc[k], str)
    refuse(
        records,
        running,
        "a negative CMT switches off a compartment while an infusion runs into it. End the "
        "infusion by then, with the amount that was given.",
    )
    refuse(
        records,
        pending,
        "a negative CMT switches off a compartment that has ADDL doses to come, which NONMEM "
        "cancels and nlmixr2 gives. Lower ADDL to end the series by this row, and start a new one "
        "after it for any doses that were given.",
    )


def _refuse_baseline(records: pd.DataFrame, state: Tensor, off: np.ndarray) -> None:
    """nlmixr2 returns a compartment that it switches off by name to its initial value."""
    if not pd.api.types.is_numeric_dtype(records.cmt) and not _is_zero(state.tag.equation.initial):
        refuse(
            records,
            off & [isinstance(compartment, str) for compartment in records.cmt],
            f"switching off {state.name!r} would empty it, where nlmixr2 restores its initial "
            "value. Model its difference from that value as the state. To empty it, use a CMT "
            "number that a route ties to it.",
        )


def _emptied_again(
    system: System,
    state: Tensor,
    records: pd.DataFrame,
    names_it: np.ndarray,
    epoch: np.ndarray,
) -> np.ndarray:
    """The rows that switch the state on after a time in which it should have stayed empty."""
    evid, time = records.evid.to_numpy(), records.time.to_numpy()
    negative, readers = is_negative(records.cmt), _readers(system, state)
    # A running total of it, such as the area behind an exposure, leaves it a mere collector.
    collects = not any(_readers(system, reader) for reader in readers)
    was_off = _latest(negative, names_it, epoch)
    is_dose = names_it & np.isin(evid, (1, 4))
    switches_on = names_it & (evid == 2) & ~negative
    # Like NONMEM's output compartment, one that only collects is off until it is switched on.
    opens = switches_on & np.isnan(was_off) & (collects and not is_dose.any())
    stays_off = (was_off == 1) & (time > _latest(time, names_it, epoch))
    if not stays_off.any() or not _is_fed(state):
        return np.asarray(opens)
    if readers - {state} and not collects:
        # An observation of the compartment itself shows that it was only meant to be emptied.
        observed_next = _latest((evid == 0)[::-1], names_it[::-1], epoch[::-1])[::-1] == 1
        elsewhere = (evid == 0) & ~names_it & (records.cmt != 0).to_numpy() & ~observed_next
        refuse(
            records,
            stays_off & (switches_on | is_dose | elsewhere),
            f"{state.name!r} has been off since a row with a negative CMT, but it exchanges with "
            "other states, so it cannot be held empty. To empty it once, follow that row with "
            "one at the same time that has EVID 2 and the positive CMT.",
        )
    return np.asarray(opens | (stays_off & (switches_on | is_dose)))


def _refuse_unknown(records: pd.DataFrame, rows: np.ndarray, compartment: Any) -> None:
    tie = (
        repr(compartment) if isinstance(compartment, str) else f"'urine', cmt={label(compartment)}"
    )
    refuse(
        records,
        rows,
        f"CMT=-{label(compartment)} empties a compartment, but no route says which state that is. "
        f"Add one, as in doses.into({tie}), or leave out its rows if the model has no such state.",
    )


def emptied(
    system: System, records: pd.DataFrame, is_dose: np.ndarray, epoch: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Route masks by record, of what is emptied before its dose and observation, and after."""
    before, after = np.zeros((2, len(records)), np.int64)
    negative = is_negative(records.cmt)
    switches = negative | ((records.evid == 2) & (records.cmt != 0)).to_numpy()
    if not switches.any():
        return before, after
    codes, written = pd.factorize(records.cmt)
    dosed = list(records.cmt[is_dose].unique())
    found = [routes_of(system, unsigned(compartment), dosed) for compartment in written]
    for k, compartment in enumerate(written):
        if not found[k]:
            _refuse_unknown(records, negative & (codes == k), unsigned(compartment))
    masks = np.array([mask_of(system, positions) for positions in found], np.int64)[codes]
    releasing = mask_of(system, [k for k, (_, route) in enumerate(system.routes) if route.profile])
    refuse(
        records,
        negative & ((masks & releasing) > 0),
        "a negative CMT empties the site of absorption, but nl.pk.weibull and nl.pk.savic have no "
        "compartment there. Leave out the row, and lower the dose's AMT to what was absorbed.",
    )
    for position, state in enumerate(system.states):
        own = mask_of(system, [k for k, (into, _) in enumerate(system.routes) if into == position])
        names_it = (masks & own) > 0
        if (names_it & switches).any():
            _refuse_cut_doses(records, names_it & is_dose, names_it & negative, epoch)
            _refuse_baseline(records, state, names_it & negative)
            before[_emptied_again(system, state, records, names_it, epoch)] |= own
            after[names_it & negative] |= own
    return before, after
