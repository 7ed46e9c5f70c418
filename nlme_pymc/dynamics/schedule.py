"""From a study's records to the solver's table of events."""

import numpy as np
import pandas as pd

from nlme_pymc.data.cells import refuse
from nlme_pymc.data.records import Data
from nlme_pymc.dynamics.emptying import emptied
from nlme_pymc.dynamics.routing import route_doses
from nlme_pymc.dynamics.solver.layout import DOSE, EMPTY, EVENT, OBSERVE, PASS, RESET
from nlme_pymc.dynamics.system import System

# Fewer equal doses than this are as quick to give one by one.
_SHORTEST_TRAIN = 16


def _epochs(records: pd.DataFrame) -> np.ndarray:
    """For each record, the number of its run of one subject's records between resets."""
    return np.cumsum((records.evid.to_numpy() >= 3) | (np.diff(records.subject, prepend=-1) > 0))


def _additional_doses(
    records: pd.DataFrame, is_dose: np.ndarray, epoch: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The source record and the time of each ADDL dose that comes before it is cancelled."""
    time, interval = records.time.to_numpy(), records.ii.to_numpy()
    sources = np.flatnonzero(is_dose & (records.addl.to_numpy() > 0))
    # A reset or SS=1 cancels what is pending, and nothing after the last record matters.
    stretch = epoch + np.cumsum(records.ss.to_numpy() == 1)
    last = np.searchsorted(stretch, stretch[sources], side="right") - 1
    fitting = np.floor((time[last] - time[sources]) / interval[sources] + 1e-9)
    # A state that does not go to steady state keeps what the doses before an SS row did to it.
    following = np.minimum(last + 1, len(time) - 1)
    until_steady = np.ceil((time[following] - time[sources]) / interval[sources] - 1e-9) - 1
    fitting = np.where(epoch[following] == epoch[sources], np.fmax(fitting, until_steady), fitting)
    counts = np.minimum(records.addl.to_numpy()[sources], fitting).astype(int)
    source = np.repeat(sources, counts)
    number = np.arange(len(source)) - np.repeat(np.cumsum(counts) - counts, counts) + 1
    times = time[source] + number * interval[source]
    # 3 * 0.1 must tie with a record at 0.3.
    known = np.unique(time)
    nearest = known[np.minimum(np.searchsorted(known, times - 1e-13 * abs(times)), len(known) - 1)]
    return source, np.where(np.isclose(times, nearest, rtol=1e-13, atol=0), nearest, times)


def time_after_dose(data: Data) -> np.ndarray:
    """For each observation, since the latest dose, ADDL doses included; NaN before the first."""
    records, count = data.records, len(data.records)
    is_dose = records.evid.isin([1, 4]).to_numpy()
    epoch = _epochs(records)
    extra, extra_time = _additional_doses(records, is_dose, epoch)
    times, epochs = np.append(extra_time, records.time), np.append(epoch[extra], epoch)
    order = np.lexsort((times, epochs))
    given = pd.Series(times).where(np.append(np.ones(len(extra), bool), is_dose))
    latest = given[order].groupby(epochs[order]).ffill().sort_index().to_numpy()
    return np.asarray((times - latest)[-count:][records.observed])


def _fold_trains(events: np.ndarray) -> np.ndarray:
    """Let the first of many equal, evenly spaced doses stand for all but the last, and say which
    events are still needed."""
    gaps, times = np.diff(events["time"]), events["time"]
    plain = (events["kind"] == DOSE) & (events["steady"] == 0)
    alike = plain[1:] & plain[:-1] & (gaps > 0)
    for field in ("own", "span", "declared", "routes", "amount", "rate", "duration"):
        alike &= events[field][1:] == events[field][:-1]
    inner = alike[1:] & alike[:-1] & (abs(np.diff(gaps)) <= 1e-14 * abs(times[2:]))
    firsts, ends = np.flatnonzero(np.diff(inner, prepend=False, append=False)).reshape(-1, 2).T
    long = ends - firsts + 2 >= _SHORTEST_TRAIN
    firsts, lasts = firsts[long], ends[long] + 1
    events["repeats"][firsts] = lasts - firsts
    events["interval"][firsts] = (times[lasts] - times[firsts]) / (lasts - firsts)
    edges = np.bincount(firsts + 1, minlength=len(events)) - np.bincount(
        lasts, minlength=len(events)
    )
    return np.asarray(np.cumsum(edges) == 0)


def _happenings(
    system: System, records: pd.DataFrame, segment: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The events in order, without their segments; each one's record; and which are ADDL doses."""
    amount, steady, interval = (records[name].to_numpy() for name in ("amt", "ss", "ii"))
    constant = (steady > 0) & (records.rate.to_numpy() != 0)
    is_dose = records.evid.isin([1, 4]).to_numpy() & ((amount > 0) | constant)
    epoch = _epochs(records)
    masks, rates = route_doses(system, records, is_dose)
    before, after = emptied(system, records, is_dose, epoch)
    # A placebo at steady state still clears what came before.
    given = ((masks > 0) | (steady == 1) & (interval > 0)) & system.takes_doses
    observed, changes = records.observed.to_numpy(), np.diff(segment, prepend=-1) != 0
    extra, extra_time = _additional_doses(records, masks > 0, epoch)
    # What a record does, in the order in which it does it.
    steps = [
        (DOSE, extra, masks),
        (RESET, np.flatnonzero(np.diff(epoch, prepend=0)), masks),
        (EMPTY, np.flatnonzero(before), before),
        (DOSE, np.flatnonzero(given), masks),
        (OBSERVE, np.flatnonzero(observed), masks),
        (EMPTY, np.flatnonzero(after), after),
        (PASS, np.flatnonzero((changes | np.roll(changes, -1)) & ~(given | observed)), masks),
    ]
    row = np.concatenate([rows for _, rows, _ in steps])
    implied, events = np.arange(len(row)) < len(extra), np.zeros(len(row), EVENT)
    events["kind"] = np.concatenate([np.full(len(rows), kind) for kind, rows, _ in steps])
    events["routes"] = np.concatenate([routes[rows] for _, rows, routes in steps])
    events["time"] = np.concatenate([extra_time, records.time.to_numpy()[row[~implied]]])
    events["steady"] = steady[row] * (~implied & (events["kind"] == DOSE))
    events["amount"], events["rate"], events["interval"] = amount[row], rates[row], interval[row]
    events["duration"] = records.dur.to_numpy()[row]
    order = np.lexsort((row, ~implied, events["time"], epoch[row]))
    return events[order], row[order], implied[order]


def schedule(
    system: System, data: Data, segment: np.ndarray, *, from_zero: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The events in the order in which they happen, and where each subject's events start.

    ``segment`` numbers the covariate values of each record. Records at one time keep their file
    order. An ADDL dose comes before them, as in NONMEM. It has the lag of the row that declared
    it, and otherwise the values in force when it is given. With ``from_zero``, as for a hazard,
    time runs from 0 even if the first record is later.
    """
    records = data.records
    events, row, implied = _happenings(system, records, segment)
    subject, kind = records.subject.to_numpy(), events["kind"]
    if from_zero:
        refuse(
            records,
            (records.evid.to_numpy() >= 3) & (np.diff(subject, prepend=-1) == 0),
            "a reset (EVID 3 or 4, or an occasion with a new clock) would restart the hazard. Put "
            "the subject's rows on one clock, without the reset.",
        )
        events["time"][kind == RESET] = np.minimum(events["time"][kind == RESET], 0.0)
    following = np.minimum.accumulate(np.where(implied, len(records) - 1, row)[::-1])[::-1]
    previous = np.roll(np.maximum.accumulate(np.where(implied, 0, row)), 1)
    in_force = following if data.carry == "backward" else previous
    events["declared"] = segment[row]
    events["span"] = segment[np.where(kind == RESET, row, in_force)]
    # Where a covariate changes at the very time of an ADDL dose, the dose has the new value.
    tied = records.time.to_numpy()[following] == events["time"]
    events["own"] = np.where(implied & ~tied, events["span"], segment[following])

    last_observation = np.zeros(data.n_subjects, int)
    last_observation[subject[row[kind == OBSERVE]]] = np.flatnonzero(kind == OBSERVE)
    matters = np.arange(len(row)) <= last_observation[subject[row]]
    if not (system.integrated or system.flows):
        matters &= _fold_trains(events)
    return events[matters], np.searchsorted(subject[row[matters]], np.arange(data.n_subjects + 1))
