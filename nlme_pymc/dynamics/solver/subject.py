"""The walk through one subject's events."""

import math
from typing import NamedTuple

from nlme_pymc.compiler.native import address_of, inlined
from nlme_pymc.compiler.pointers import (
    FLOAT,
    FLOATS,
    INTEGER,
    Pointer,
    Record,
    at,
    call,
    integers,
    pointers,
    record,
)
from nlme_pymc.dynamics.solver import watching
from nlme_pymc.dynamics.solver.chain import chain, segment_row, setting
from nlme_pymc.dynamics.solver.dense import affine, dense_flow
from nlme_pymc.dynamics.solver.dosing import advance, give, restart
from nlme_pymc.dynamics.solver.duals import clear, multiply
from nlme_pymc.dynamics.solver.integration import integrate
from nlme_pymc.dynamics.solver.last_dose import forget_doses
from nlme_pymc.dynamics.solver.layout import (
    DOSE,
    EMPTY,
    OBSERVE,
    PLAN,
    RESET,
    SEGMENTS,
    SETTLE,
    STATUS,
    Solver,
    X,
    event_at,
    lay_out,
    resume,
)
from nlme_pymc.dynamics.solver.linear import choose_coordinates, read_states, write_states
from nlme_pymc.dynamics.solver.rosenbrock import rodas
from nlme_pymc.dynamics.solver.steady import steady_state
from nlme_pymc.dynamics.solver.stepping import evaluate
from nlme_pymc.dynamics.solver.trains import dose_train


class Shape(NamedTuple):
    """The sizes for which the hot loops are unrolled. Models of one shape share that code."""

    n_parameters: int
    n_exact: int
    n_integrated: int
    needed: int
    reads_doses: int


@inlined
def _load_coefficients(solver: Solver, event: Record, n_parameters: int) -> None:
    """A slot is a number in ``x``, after the parameters, that acts on one of them in some
    segments: an occasion's effect or a time-varying covariate's."""
    plan, x, row = solver.plan, pointers(solver.arguments)[X], segment_row(solver, event)
    offsets = at(row, plan.n_regressors)
    for k in range(n_parameters):
        solver.phi[k] = x[k] + offsets[k]
    for k in range(n_parameters, n_parameters + plan.n_slots):
        if offsets[k] != 0.0:
            solver.phi[integers(plan.slot_parameters)[k - n_parameters]] += offsets[k] * x[k]
    settling = 1.0 * (event.kind == SETTLE)
    call(plan.coefficients, (solver.phi, row, settling, solver.coefficients, solver.width))


@inlined
def _empty(solver: Solver, routes: int) -> None:
    width = solver.width
    read_states(solver, solver.modes, solver.states, -1)
    for route in range(solver.plan.n_routes):
        if routes >> route & 1:
            clear(at(solver.states, integers(solver.plan.targets)[route] * width), 1, width)
    multiply(solver.modes, solver.inverse, solver.states, solver.n_exact, width)


@inlined
def _run(solver: Solver, first: int, last: int, table: Pointer, n_parameters: int) -> None:
    """Live through some events, from the states and the queue as they stand."""
    plan, status, loaded = solver.plan, solver.status, -1
    for index in range(first, last):
        event = event_at(solver, index)
        if setting(event) != loaded or event.kind == RESET:
            if loaded >= 0:
                read_states(solver, solver.modes, solver.states, -1)
            loaded = setting(event)
            if not status.repeating:
                _load_coefficients(solver, event, n_parameters)
                choose_coordinates(solver)
            if event.kind == RESET:
                restart(solver)
                status.time = event.time
                if solver.reads_doses:
                    forget_doses(solver)
                clear(solver.peaks, solver.n_integrated, 1)
                watching.forget(solver)
            write_states(solver)
        advance(solver, event.time)
        if status.failure:
            return
        if event.kind == OBSERVE:
            read_states(solver, solver.modes, solver.states, solver.needed)
            evaluate(solver, plan.channels, event.time, solver.states, table)
            table = at(table, plan.n_channels * solver.width)
            if solver.n_integrated > 0 and plan.follows_peak:
                table[-2 * solver.width], table[-solver.width] = status.peak, status.peak_time
                status.following, status.peak, status.peak_margin = True, -math.inf, 0.0
        elif event.kind == SETTLE:
            call(plan.steady_state, (solver.work, index))
        elif event.kind == DOSE and event.repeats:
            call(plan.dose_train, (solver.work, index))
        elif event.kind == DOSE and event.amount > 0.0:
            give(solver, index, event.time)
        elif event.kind == EMPTY:
            _empty(solver, event.routes)
    if solver.width > 1 and plan.n_slots > 0:
        read_states(solver, solver.modes, solver.states, -1)


def walk(
    plan_address: int, subject: int, x: Pointer, segments: Pointer, derivatives: int,
    table: Pointer, work: Pointer,
) -> float:  # fmt: skip
    """Fill ``table``: observations by channels by the value and, with ``derivatives``, those in
    the structural entries of ``x``. Give 0, or a key of ``FAILURES``."""
    plan, status = record(plan_address, PLAN), record(work, STATUS)
    status.plan = plan_address
    status.width, status.repeating = 1 + plan.n_parameters * derivatives, False
    status.failure = status.following = status.first_pending = status.n_pending = 0
    status.first_release, status.n_releases, status.settling_interval = 0, 0, 0.0
    arguments = pointers(resume(work).arguments)
    arguments[X], arguments[SEGMENTS] = x, segments
    first, last = integers(plan.starts)[subject], integers(plan.starts)[subject + 1]
    call(plan.chain if derivatives and plan.n_slots else plan.run, (work, first, last, table))
    return float(status.failure)


def compile_walk() -> int:
    return address_of(walk, (INTEGER, INTEGER, FLOATS, FLOATS, INTEGER, FLOATS, FLOATS))


def compile_stiff_step(shape: Shape) -> int:
    p, n, m, needed, reads_doses = shape

    def stiff_step(work: Pointer, time: float, step: float) -> float:
        if record(work, STATUS).width == 1:
            return float(rodas(lay_out(work, n, m, 1, needed, reads_doses), time, step))
        return float(rodas(lay_out(work, n, m, 1 + p, needed, reads_doses), time, step))

    return address_of(stiff_step, (FLOATS, FLOAT, FLOAT), repr(shape))


def compile_solver(shape: Shape, *, watches: bool, steady: bool, trains: bool) -> dict[str, int]:
    """The parts of the solver that one shape of model, and these kinds of event, need."""
    p, n, m, needed, reads_doses = shape

    def run(work: Pointer, first: int, last: int, table: Pointer) -> float:
        if record(work, STATUS).width == 1:
            _run(lay_out(work, n, m, 1, needed, reads_doses), first, last, table, p)
        else:
            _run(lay_out(work, n, m, 1 + p, needed, reads_doses), first, last, table, p)
        return 0.0

    def sized_integrate(work: Pointer, end: float) -> float:
        if record(work, STATUS).width == 1:
            integrate(lay_out(work, n, m, 1, needed, reads_doses), end, watches)
        else:
            integrate(lay_out(work, n, m, 1 + p, needed, reads_doses), end, watches)
        return 0.0

    def sized_affine(
        out: Pointer, weight: float, offset: Pointer, matrix: Pointer, x: Pointer, columns: int,
        width: int,
    ) -> float:  # fmt: skip
        if width == 1 and columns == 1:
            affine(out, weight, offset, matrix, x, n, 1, 1)
        elif width == 1:
            affine(out, weight, offset, matrix, x, n, n, 1)
        else:
            affine(out, weight, offset, matrix, x, n, columns, 1 + p)
        return 0.0

    over_events = (FLOATS, INTEGER, INTEGER, FLOATS)
    parts = {"run": address_of(run, over_events, repr(shape))}
    if n:
        types = (FLOATS, FLOAT, FLOATS, FLOATS, FLOATS, INTEGER, INTEGER)
        parts["affine"] = address_of(sized_affine, types, repr((p, n)))
        parts["dense_flow"] = address_of(dense_flow, (FLOATS, FLOAT, FLOATS))
    if m:
        parts["integrate"] = address_of(sized_integrate, (FLOATS, FLOAT), repr((shape, watches)))
    if steady:
        parts["steady_state"] = address_of(steady_state, (FLOATS, INTEGER))
    if trains:
        parts["dose_train"] = address_of(dose_train, (FLOATS, INTEGER))
    # Even without slots, so that a search never compiles for a covariate that changes.
    parts["chain"] = address_of(chain, over_events)
    return parts
