"""Time moving through the queue: doses arrive, and infusions start and end."""

import math

from nlme_pymc.compiler.native import inlined
from nlme_pymc.compiler.pointers import Pointer, Record, at, call, integers
from nlme_pymc.dynamics.solver.clock import clock, set_clock
from nlme_pymc.dynamics.solver.duals import add_product, add_scaled, clear, copy, divide, scale
from nlme_pymc.dynamics.solver.last_dose import remember_dose
from nlme_pymc.dynamics.solver.layout import (
    BAD_DOSE,
    DURATION,
    FRACTION,
    LAG,
    MODELLED_DURATION,
    MODELLED_RATE,
    NO_STATE,
    RATE,
    ROUTE_SIZE,
    ZERO_ORDER,
    Solver,
    event_at,
)
from nlme_pymc.dynamics.solver.linear import flow, refresh_inputs
from nlme_pymc.dynamics.solver.queue import (
    RUNNING,
    dequeue,
    enqueue,
    pending,
    route_of,
    set_running,
    source_of,
)


@inlined
def route_values(solver: Solver, route: int) -> Pointer:
    first = solver.n_exact * (solver.n_exact + 2) + solver.n_integrated
    return at(solver.coefficients, (first + route * ROUTE_SIZE) * solver.width)


@inlined
def give(solver: Solver, index: int, time: float) -> None:
    """Queue the arrival of the dose of event ``index`` along each of its routes."""
    if solver.reads_doses:
        remember_dose(solver, event_at(solver, index), time)
    for route in range(solver.plan.n_routes):
        if event_at(solver, index).routes >> route & 1:
            lag = at(route_values(solver, route), LAG * solver.width)
            add_scaled(enqueue(solver, time, route, index), 1.0, lag, 1, solver.width)
            if not 0.0 <= lag[0] < math.inf:
                solver.status.failure = BAD_DOSE


@inlined
def _duration(event: Record, route: Pointer, amount: Pointer, out: Pointer, width: int) -> None:
    """How long a dose runs. A given rate is kept, so bioavailability then changes the duration."""
    clear(out, 1, width)
    if route[ZERO_ORDER * width] != 0.0:
        copy(out, at(route, ZERO_ORDER * width), 1, width)
    elif event.rate > 0.0:
        scale(out, 1.0 / event.rate, amount, 1, width)
    elif event.rate == MODELLED_RATE:
        divide(out, amount, at(route, RATE * width), width)
    elif event.rate == MODELLED_DURATION:
        copy(out, at(route, DURATION * width), 1, width)
    else:
        out[0] = event.duration


@inlined
def _add_bolus(solver: Solver, target: int, amount: Pointer) -> None:
    n, width = solver.n_exact, solver.width
    if target >= n:
        add_scaled(at(solver.states, target * width), 1.0, amount, 1, width)
        return
    for i in range(n):
        weight = at(solver.inverse, (i * n + target) * width)
        add_product(at(solver.modes, i * width), weight, amount, width)


@inlined
def _happen(solver: Solver, entry: Pointer) -> None:
    """A dose takes the bioavailability, duration and rate that are in force when it arrives."""
    n, width, status = solver.n_exact, solver.width, solver.status
    amount, duration, rate = solver.scratch, at(solver.scratch, width), at(entry, width)
    route, source = route_of(solver, entry), source_of(solver, entry)
    if source == RUNNING:
        dequeue(solver, entry)
        refresh_inputs(solver)
    else:
        event, values = event_at(solver, source), route_values(solver, route)
        scale(amount, event.amount, at(values, FRACTION * width), 1, width)
        _duration(event, values, amount, duration, width)
        if not (min(amount[0], duration[0]) >= 0.0 and amount[0] + duration[0] < math.inf):
            status.failure = BAD_DOSE
        elif entry[0] + duration[0] > entry[0]:
            divide(rate, amount, duration, width)
            add_scaled(entry, 1.0, duration, 1, width)
            set_running(solver, entry)
            refresh_inputs(solver)
        elif solver.reads_doses and integers(solver.plan.targets)[route] == NO_STATE:
            call(solver.plan.begin_release, (solver.work, entry, amount))
            dequeue(solver, entry)
        else:
            _add_bolus(solver, integers(solver.plan.targets)[route], amount)
            dequeue(solver, entry)
    if solver.n_integrated > 0:
        # A long step could pass over the pulse that this event sends down the linear states.
        status.disturbed = n + solver.reads_doses > 0
        for i in range(n):
            status.step = min(status.step, 1.0 / abs(solver.coefficients[(i * n + i) * width]))


@inlined
def advance(solver: Solver, end: float) -> None:
    """Move to ``end`` through every event that is due by then, those at ``end`` included."""
    status = solver.status
    while not status.failure:
        # The slack lets a lagged dose that rounding puts just after a record count as a tie.
        earliest, time = -1, end + 1e-14 * abs(end)
        for k in range(status.first_pending, status.n_pending):
            if pending(solver, k)[0] <= time:
                earliest, time = k, pending(solver, k)[0]
        time = min(time, end)
        if time > status.time:
            if solver.n_integrated > 0:
                call(solver.plan.integrate, (solver.work, time))
            flow(solver, time - status.time, solver.modes)
            status.time = time
        # The caller reads the states at a time that does not move.
        due = pending(solver, earliest) if earliest >= 0 else clock(solver)
        set_clock(solver, due, 1.0 * (earliest >= 0))
        if earliest < 0:
            return
        _happen(solver, pending(solver, earliest))


@inlined
def restart(solver: Solver) -> None:
    """Return to the initial values, and cancel every dose that is under way."""
    n, width, status = solver.n_exact, solver.width, solver.status
    initial = at(solver.coefficients, (n * n + n) * width)
    copy(solver.states, initial, n + solver.n_integrated, width)
    clear(clock(solver), 1, width)
    status.n_pending, status.n_releases = status.first_pending, status.first_release
    status.step, status.longest_step, status.stiff = math.inf, 0.0, False
    status.disturbed, status.least_size = True, 1e-280
