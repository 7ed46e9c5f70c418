"""Steady state: the end of an infinite series of doses, found from the map over one interval.

The states that are held out of it have no slopes and take no doses under these coefficients.
"""

import math

from nlme_pymc.compiler.native import helper
from nlme_pymc.compiler.pointers import Pointer, at, integers
from nlme_pymc.dynamics.solver.dosing import advance, give, restart, route_values
from nlme_pymc.dynamics.solver.duals import add_scaled, clear, copy
from nlme_pymc.dynamics.solver.last_dose import forget_doses, last_doses
from nlme_pymc.dynamics.solver.layout import (
    BAD_DOSE,
    MAX_OVERLAP,
    MODELLED_RATE,
    NO_STEADY_STATE,
    NOT_ADDITIVE,
    RATE,
    TOO_MANY_DOSES,
    Solver,
    event_at,
    release,
    resume,
    saved_vector,
)
from nlme_pymc.dynamics.solver.linear import flow, read_states, refresh_inputs, write_states
from nlme_pymc.dynamics.solver.queue import RUNNING, enqueue, pending, source_of
from nlme_pymc.dynamics.solver.stepping import PEAK_SHARE, evaluate, stage

_START, _TERM, _BEFORE, _BASELINE, _DOSED, _SLOPES, _SUM = range(7)
_MAX_INTERVALS = 5000


@helper
def _all_states(solver: Solver, out: Pointer) -> None:
    read_states(solver, solver.modes, solver.states, -1)
    copy(out, solver.states, solver.n_exact + solver.n_integrated, solver.width)


@helper
def _set_modes(solver: Solver) -> None:
    write_states(solver)


@helper
def _origin(solver: Solver, index: int) -> float:
    """The record's time during the search. It is 0 unless the equations can tell, since rounding on
    a late clock would make the intervals differ."""
    return float(event_at(solver, index).time if solver.plan.timed else 0.0)


@helper
def _shift_doses(solver: Solver, shift: float) -> None:
    status = solver.status
    for k in range(status.first_pending, status.n_pending):
        pending(solver, k)[0] += shift
    for k in range(status.first_release, status.n_releases):
        release(solver, k)[0] += shift


@helper
def _intervals(solver: Solver, index: int, interval: float, count: int, dosed: bool) -> None:
    """Live through the ``count`` intervals that end at the record, from the present states."""
    status, end = solver.status, _origin(solver, index)
    _shift_doses(solver, -count * interval)
    status.time, status.settling_interval = end - count * interval, interval
    forget_doses(solver)
    for left in range(count - 1, -1, -1):
        if dosed and not status.failure:
            give(solver, index, status.time)
        advance(solver, end - left * interval)
    status.settling_interval = 0.0


@helper
def _fill_queue(solver: Solver, index: int, interval: float) -> None:
    """Earlier doses may still be arriving or running: give doses until the queue repeats."""
    status, last = solver.status, -1
    for _ in range(MAX_OVERLAP + 1):
        # Until its first dose has come and gone, the queue grows or that dose starts running.
        weight = 0
        for k in range(status.first_pending, status.n_pending):
            weight += 1 + (source_of(solver, pending(solver, k)) == RUNNING)
        if weight == last:
            return
        _intervals(solver, index, interval, 1, True)
        last = weight
    status.failure = status.failure or TOO_MANY_DOSES


@helper
def _settle_exact(solver: Solver, index: int, interval: float, dosed: bool) -> None:
    """Sum the geometric series of the linear states by doubling the number of its terms."""
    n, width, status = solver.n_exact, solver.width, solver.status
    start, term = saved_vector(solver, _START), saved_vector(solver, _TERM)
    copy(start, solver.modes, n, width)
    _intervals(solver, index, interval, 1, dosed)
    add_scaled(solver.modes, -1.0, start, n, width)
    clear(solver.inputs, n, width)
    settled = False
    for doubling in range(40):
        flow(solver, interval * 2.0**doubling, term)
        add_scaled(solver.modes, 1.0, term, n, width)
        settled = True
        for k in range(0, n * width, width):
            settled &= abs(term[k]) <= 1e-9 * abs(solver.modes[k]) < math.inf
        if settled:
            break
    add_scaled(solver.modes, 1.0, start, n, width)
    refresh_inputs(solver)
    if not (settled or status.failure):
        status.failure = NO_STEADY_STATE


@helper
def _settle_integrated(solver: Solver, index: int, interval: float, dosed: bool) -> None:
    """Repeat the interval until what is still to come, judged by the rate of approach, is nil.

    Equations that read the time differ between intervals, so they start ever further back instead.
    """
    width, offset = solver.width, solver.n_exact * solver.width
    states, before = at(solver.states, offset), saved_vector(solver, _START)
    last_change, count, total = math.inf, 1, 0
    # Runs from different starts take different steps, so they differ by the sum of many errors.
    tolerance = solver.plan.tolerance * (100.0 if solver.plan.timed else 1.0)
    while total < _MAX_INTERVALS:
        copy(before, states, solver.n_integrated, width)
        _intervals(solver, index, interval, count, dosed)
        change, total = 0.0, total + count
        for i in range(solver.n_integrated):
            size = max(abs(states[i * width]), PEAK_SHARE * solver.peaks[i], 1e-280)
            change = max(change, abs(states[i * width] - before[i * width]) / size)
        approach = max(1.0 - change / last_change, 0.01) if last_change < math.inf else 0.0
        if solver.status.failure or change <= tolerance * approach:
            return
        last_change = change
        if not dosed:
            interval = min(2.0 * interval, 1e9)
        elif solver.plan.timed:
            count *= 2
    solver.status.failure = NO_STEADY_STATE


@helper
def _start_constant_infusion(solver: Solver, index: int) -> None:
    """Bioavailability does not apply to it."""
    event, plan, width = event_at(solver, index), solver.plan, solver.width
    for route in range(plan.n_routes):
        if event.routes >> route & 1 and not integers(plan.held)[integers(plan.targets)[route]]:
            rate = at(enqueue(solver, math.inf, route, RUNNING), width)
            rate[0] = event.rate
            if event.rate == MODELLED_RATE:
                copy(rate, at(route_values(solver, route), RATE * width), 1, width)
            if not 0.0 <= rate[0] < math.inf:
                solver.status.failure = BAD_DOSE


@helper
def _settle(solver: Solver, index: int, dosed: bool) -> None:
    status, width, interval = solver.status, solver.width, event_at(solver, index).interval
    restart(solver)
    for i in range(solver.n_exact + solver.n_integrated):
        if integers(solver.plan.held)[i]:
            before = at(saved_vector(solver, _BEFORE), i * width)
            copy(at(solver.states, i * width), before, 1, width)
    constant = interval == 0.0
    if dosed and constant:
        _start_constant_infusion(solver, index)
    interval, dosed = (1.0, False) if constant else (interval, dosed)
    _set_modes(solver)
    if dosed:
        _fill_queue(solver, index, interval)
    _settle_exact(solver, index, interval, dosed)
    if solver.n_integrated > 0:
        _settle_integrated(solver, index, interval, dosed)
    if constant:
        status.n_pending = status.first_pending
    status.time = event_at(solver, index).time
    _shift_doses(solver, status.time - _origin(solver, index))


@helper
def _additive(solver: Solver) -> bool:
    """Whether the slopes at the sum of two solutions are the sum of their slopes."""
    width, size = solver.width, solver.n_integrated * solver.width
    slopes, extent = saved_vector(solver, _SLOPES), saved_vector(solver, _TERM)
    total = stage(solver, 0)
    clear(total, size, 1)
    clear(extent, size, 1)
    for index, sign in ((_BEFORE, 1.0), (_DOSED, 1.0), (_BASELINE, -1.0), (_SUM, -1.0)):
        states = saved_vector(solver, index)
        evaluate(solver, solver.plan.slopes, solver.status.time, states, slopes)
        for k in range(size):
            total[k] += sign * slopes[k]
            extent[k] += abs(slopes[k])
    additive = True
    for k in range(0, size, width):
        additive &= abs(total[k]) <= 1e-8 * extent[k]
    return additive


def steady_state(work: Pointer, index: int) -> float:
    """Leave the states and the queue as they are just before the own dose of event ``index``."""
    solver = resume(work)
    status, count, width = solver.status, solver.n_exact + solver.n_integrated, solver.width
    before, adds = saved_vector(solver, _BEFORE), event_at(solver, index).steady == 2
    _all_states(solver, before)
    status.first_pending = status.n_pending if adds else 0
    status.first_release = status.n_releases if adds else 0
    copy(solver.saved_doses, last_doses(solver), solver.plan.n_last, width)
    # The imagined doses have no part in an exposure.
    following, status.following = status.following, False
    for vector in range(_BASELINE if adds else _DOSED, _DOSED + 1):
        _settle(solver, index, vector == _DOSED)
        _all_states(solver, saved_vector(solver, vector))
    forget_doses(solver)
    if adds:
        copy(last_doses(solver), solver.saved_doses, solver.plan.n_last, width)
        add_scaled(solver.states, 1.0, before, count, width)
        add_scaled(solver.states, -1.0, saved_vector(solver, _BASELINE), count, width)
        status.first_pending = status.first_release = 0
        copy(saved_vector(solver, _SUM), solver.states, count, width)
        if solver.n_integrated > 0 and not status.failure and not _additive(solver):
            status.failure = NOT_ADDITIVE
    _set_modes(solver)
    status.following = following
    return 0.0
