"""Doses that have arrived on a route with a profile, and are being released.

A release is four duals: its start, its height, and the scale and shape that were in force then. So
all of a dose is released, whatever changes later. Its route's profile, spread and end follow.
"""

import math

import numpy as np

from nlme_pymc.compiler.native import address_of, helper, inlined
from nlme_pymc.compiler.pointers import FLOAT, FLOATS, INTEGER, Pointer, at, call, integers
from nlme_pymc.dynamics.solver.clock import clock
from nlme_pymc.dynamics.solver.duals import add_product, add_scaled, clear, copy, scale
from nlme_pymc.dynamics.solver.layout import (
    BAD_DOSE,
    RELEASE_DUALS,
    TOO_MANY_DOSES,
    Solver,
    release,
    release_size,
    resume,
)
from nlme_pymc.dynamics.solver.queue import route_of

_START, _HEIGHT, _SCALE, _SHAPE = range(RELEASE_DUALS)
_PROFILE, _SPREAD, _END = range(3)
# A profile's coefficients are the height, the scale, the shape, the spread and the end.
_PROFILE_SIZE = 5
_ONE_BY_ONE, _NODES, _BLOCKS = 32, 8, 55


def _endless_series() -> np.ndarray:
    """Ages, in intervals, and weights that stand for all the doses of a steady state.

    A long tail changes slowly, so the older doses are summed in blocks that double in length, each
    by Gauss's rule for evenly spaced points (the recurrence is that of Gram's polynomials).
    """
    parts, k = [np.array([np.arange(_ONE_BY_ONE), np.ones(_ONE_BY_ONE)])], np.arange(1, _NODES)
    for count in _ONE_BY_ONE * 2.0 ** np.arange(_BLOCKS):
        couplings = k / 2 * np.sqrt((count**2 - k**2) / (4 * k**2 - 1))
        nodes, vectors = np.linalg.eigh(np.diag(couplings, -1))
        parts.append(np.array([count + (count - 1) / 2 + nodes, count * vectors[0] ** 2]))
    return np.hstack(parts)


_AGES, _WEIGHTS = _endless_series()
SERIES_LENGTH = len(_AGES)


@inlined
def _notes(solver: Solver, entry: Pointer) -> Pointer:
    return at(entry, RELEASE_DUALS * solver.width)


@helper
def _drop_finished(solver: Solver, replaced: int) -> None:
    """Those of the profile ``replaced`` go too."""
    status, kept = solver.status, solver.status.first_release
    for k in range(status.first_release, status.n_releases):
        entry = release(solver, k)
        notes = _notes(solver, entry)
        if status.time - entry[_START] <= notes[_END] and notes[_PROFILE] != replaced:
            copy(release(solver, kept), entry, release_size(solver), 1)
            kept += 1
    status.n_releases = kept


@helper
def _add_earlier_doses(solver: Solver, latest: Pointer) -> None:
    status, width, notes = solver.status, solver.width, _notes(solver, latest)
    interval, centre = status.settling_interval, latest[_SCALE * width]
    is_late_pulse = centre > max(_ONE_BY_ONE / 2 * interval, 2.0 * notes[_SPREAD])
    if is_late_pulse or notes[_END] > _AGES[-1] * interval:
        status.failure = TOO_MANY_DOSES
    for k in range(1, SERIES_LENGTH):
        if _AGES[k] * interval > notes[_END]:
            return
        entry = release(solver, status.n_releases)
        status.n_releases += 1
        copy(entry, latest, release_size(solver), 1)
        entry[_START] -= _AGES[k] * interval
        scale(at(entry, _HEIGHT * width), _WEIGHTS[k], at(latest, _HEIGHT * width), 1, width)


def begin_release(work: Pointer, arrival: Pointer, amount: Pointer) -> float:
    """On the way to a steady state, a dose brings all those before it along."""
    solver = resume(work)
    plan, status, width = solver.plan, solver.status, solver.width
    profile = route_of(solver, arrival) - (plan.n_routes - plan.n_profiles)
    values = at(solver.coefficients, (plan.first_profile + profile * _PROFILE_SIZE) * width)
    spread, end = values[3 * width], values[4 * width]
    if not (0.0 < values[0] < math.inf and values[2 * width] >= 0.0 and 0.0 < spread < math.inf):
        status.failure = BAD_DOSE
        return 0.0
    _drop_finished(solver, profile if status.settling_interval > 0.0 else -1)
    entry = release(solver, status.n_releases)
    status.n_releases += 1
    copy(entry, arrival, 1, width)
    # Rounding may have put the arrival just after the present time.
    entry[_START] = status.time
    clear(at(entry, _HEIGHT * width), 1, width)
    add_product(at(entry, _HEIGHT * width), amount, values, width)
    copy(at(entry, _SCALE * width), at(values, width), 2, width)
    notes = _notes(solver, entry)
    notes[_PROFILE], notes[_SPREAD], notes[_END] = profile, spread, end
    if status.settling_interval > 0.0:
        _add_earlier_doses(solver, entry)
    status.step, status.least_size = 0.01 * spread, max(status.least_size, amount[0])
    return 0.0


def add_up_releases(work: Pointer, time: float, changes: int) -> float:
    """Write each profile's flow among the coefficients and, with ``changes``, its rate of change."""
    solver = resume(work)
    plan, width = solver.plan, solver.width
    flows = at(
        solver.coefficients, (plan.n_coefficients - plan.n_last - 2 * plan.n_profiles) * width
    )
    clear(flows, 2 * plan.n_profiles, width)
    for k in range(solver.status.first_release, solver.status.n_releases):
        entry = release(solver, k)
        notes = _notes(solver, entry)
        if time - entry[_START] <= notes[_END]:
            profile = int(notes[_PROFILE])
            arguments = (time, entry, clock(solver), changes, solver.one_flow, width)
            call(integers(plan.profiles)[profile], arguments)
            add_scaled(at(flows, 2 * profile * width), 1.0, solver.one_flow, 1 + changes, width)
    return 0.0


def release_step(work: Pointer, time: float) -> float:
    """The longest step that cannot pass over a pulse: half of the way to it, or its spread."""
    solver, longest = resume(work), math.inf
    for k in range(solver.status.first_release, solver.status.n_releases):
        entry = release(solver, k)
        ahead = entry[_START] + entry[_SCALE * solver.width] - time
        if ahead > 0.0:
            longest = min(longest, max(0.5 * ahead, _notes(solver, entry)[_SPREAD]))
    return longest


def compile_releases() -> dict[str, int]:
    return {
        "begin_release": address_of(begin_release, (FLOATS, FLOATS, FLOATS)),
        "add_up_releases": address_of(add_up_releases, (FLOATS, FLOAT, INTEGER)),
        "release_step": address_of(release_step, (FLOATS, FLOAT)),
    }
