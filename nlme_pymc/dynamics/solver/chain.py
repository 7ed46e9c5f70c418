"""Derivatives in the slots, at a cost that hardly depends on how many there are.

Over one segment the parameters are constant. A first pass through its events differentiates in
them. A second, which reuses the coefficients and their eigenvectors, differentiates in what the
segment was handed: the states, and the duals of the queue and the releases. It is repeated if those
outnumber the parameters. The chain rule joins these to the derivatives that the segment before left.
"""

from nlme_pymc.compiler.native import helper, inlined
from nlme_pymc.compiler.pointers import Pointer, Record, at, call, integers, pointers, select
from nlme_pymc.compiler.simd import combine_derivatives
from nlme_pymc.dynamics.solver.duals import add_derivatives, copy
from nlme_pymc.dynamics.solver.last_dose import last_doses
from nlme_pymc.dynamics.solver.layout import (
    OBSERVE,
    RELEASE_DUALS,
    RESET,
    SEGMENTS,
    SETTLE,
    STATUS_SIZE,
    Solver,
    event_at,
    release,
    release_size,
    resume,
)
from nlme_pymc.dynamics.solver.queue import entry_size, pending


@inlined
def setting(event: Record) -> int:
    """A number that is the same for events that have the same coefficients."""
    return int(2 * event.own + (event.kind == SETTLE))


@inlined
def segment_row(solver: Solver, event: Record) -> Pointer:
    """The regressors, an offset for each parameter, and a weight for each slot."""
    plan = solver.plan
    size = plan.n_regressors + plan.n_parameters + plan.n_slots
    return at(pointers(solver.arguments)[SEGMENTS], event.own * size)


@inlined
def _n_carried(solver: Solver) -> int:
    dosing = 2 * solver.status.n_pending + RELEASE_DUALS * solver.status.n_releases
    return int(solver.n_exact + solver.n_integrated + dosing)


@inlined
def _forgets(solver: Solver, event: Record) -> bool:
    """Whether nothing after ``event`` depends on the states and the queue before it."""
    replaces = event.kind == SETTLE and event.steady == 1
    for i in range((solver.n_exact + solver.n_integrated) * replaces):
        replaces &= integers(solver.plan.held)[i] == 0
    return bool(replaces or event.kind == RESET)


@inlined
def _carried(solver: Solver, index: int) -> Pointer:
    beyond = index - solver.n_exact - solver.n_integrated
    if beyond < 0:
        return at(solver.states, index * solver.width)
    if beyond < 2 * solver.status.n_pending:
        return at(pending(solver, beyond // 2), beyond % 2 * solver.width)
    beyond -= 2 * solver.status.n_pending
    return at(release(solver, beyond // RELEASE_DUALS), beyond % RELEASE_DUALS * solver.width)


@inlined
def _exchange(own: Pointer, kept: Pointer, count: int, width: int, saving: bool) -> None:
    copy(select(saving, kept, own), select(saving, own, kept), count, width)


@helper
def _checkpoint(solver: Solver, saving: bool) -> None:
    count, width, kept = solver.n_exact + solver.n_integrated, solver.width, solver.checkpoint
    # The status holds integers, which no arithmetic may touch.
    source, target = select(saving, solver.header, kept), select(saving, kept, solver.header)
    for k in range(STATUS_SIZE):
        target[k] = source[k]
    _exchange(solver.states, at(kept, STATUS_SIZE), count, width, saving)
    queue, kept = entry_size(solver), at(kept, STATUS_SIZE + count * width)
    _exchange(solver.queue, kept, solver.status.n_pending, queue, saving)
    if solver.reads_doses:
        kept = at(kept, solver.status.n_pending * queue)
        _exchange(last_doses(solver), kept, solver.plan.n_last, width, saving)
        kept = at(kept, solver.plan.n_last * width)
        _exchange(solver.releases, kept, solver.status.n_releases, release_size(solver), saving)


@helper
def _drop_derivatives(duals: Pointer, count: int, width: int) -> None:
    for k in range(count):
        combine_derivatives(at(duals, k * width), (), width)


@inlined
def _start_again(solver: Solver) -> None:
    """Go back to the checkpoint, but keep the coefficients and their eigenvectors as constants."""
    n, width, status, dense = solver.n_exact, solver.width, solver.status, solver.status.dense
    _checkpoint(solver, False)
    status.repeating, status.dense, status.rungs = True, dense, 0
    _drop_derivatives(solver.coefficients, solver.plan.n_coefficients, width)
    _drop_derivatives(solver.eigenvalues, n, width)
    _drop_derivatives(solver.vectors, n * n, width)
    _drop_derivatives(solver.inverse, n * n, width)


@inlined
def _list_active_slots(solver: Solver, weights: Pointer) -> int:
    count = 0
    for slot in range(solver.plan.n_slots):
        if weights[slot] != 0.0:
            integers(solver.active)[count] = slot
            count += 1
    return count


@inlined
def _from_parameters(
    solver: Solver, weights: Pointer, n_active: int, local: Pointer, out: Pointer
) -> None:
    plan, p = solver.plan, solver.plan.n_parameters
    copy(out, local, 1, 1 + p)
    combine_derivatives(at(out, p), (), 1 + plan.n_slots)
    for k in range(n_active):
        slot = integers(solver.active)[k]
        out[1 + p + slot] = weights[slot] * local[1 + integers(plan.slot_parameters)[slot]]


@inlined
def _from_carried(local: Pointer, earlier: Pointer, count: int, out: Pointer, size: int) -> None:
    for k in range(count):
        if local[1 + k] != 0.0:
            add_derivatives(out, local[1 + k], at(earlier, k * size), size)


@helper
def _segment(
    solver: Solver, first: int, last: int, cells: int, table: Pointer, earlier: Pointer,
    later: Pointer,
) -> None:  # fmt: skip
    """``earlier`` has what is carried in, as duals in all of x, and ``later`` gets what goes out."""
    plan, status, width = solver.plan, solver.status, solver.width
    p, size = plan.n_parameters, 1 + plan.n_parameters + plan.n_slots
    event = event_at(solver, first)
    weights = at(segment_row(solver, event), plan.n_regressors + p)
    n_active = _list_active_slots(solver, weights)
    n_handed = 0 if _forgets(solver, event) else _n_carried(solver)
    for k in range(n_handed):
        combine_derivatives(_carried(solver, k), (), width)
    status.repeating = False
    if n_handed:
        _checkpoint(solver, True)
    for offset in range(-p, n_handed, p):
        count = min(p, n_handed - offset)
        if offset >= 0:
            _start_again(solver)
            for k in range(count):
                _carried(solver, offset + k)[1 + k] = 1.0
        call(plan.run, (solver.work, first, last, solver.local_table))
        if status.failure:
            return
        for k in range(cells + _n_carried(solver)):
            if k < cells:
                local, out = at(solver.local_table, k * width), at(table, k * size)
            else:
                local, out = _carried(solver, k - cells), at(later, (k - cells) * size)
            if offset < 0:
                _from_parameters(solver, weights, n_active, local, out)
            else:
                _from_carried(local, at(earlier, offset * size), count, out, size)


def chain(work: Pointer, first: int, last: int, table: Pointer) -> float:
    solver = resume(work)
    plan, size = solver.plan, 1 + solver.plan.n_parameters + solver.plan.n_slots
    most_carried = solver.n_exact + solver.n_integrated + 2 * plan.most_pending
    most_carried += RELEASE_DUALS * plan.most_releases
    earlier, later = solver.jacobians, at(solver.jacobians, most_carried * size)
    while first < last and not solver.status.failure:
        end, cells = first, 0
        while end < last and setting(event_at(solver, end)) == setting(event_at(solver, first)):
            cells += plan.n_channels * (event_at(solver, end).kind == OBSERVE)
            end += 1
        _segment(solver, first, end, cells, table, earlier, later)
        first, table, earlier, later = end, at(table, cells * size), later, earlier
    return 0.0
