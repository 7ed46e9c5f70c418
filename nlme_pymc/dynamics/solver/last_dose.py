"""The times and amounts of the last doses, which the equations read among the coefficients.

Each has a bit in an event's ``routes``, after those of the routes.
"""

from nlme_pymc.compiler.native import helper, inlined
from nlme_pymc.compiler.pointers import Pointer, Record, at, integers
from nlme_pymc.dynamics.solver.duals import clear
from nlme_pymc.dynamics.solver.layout import Solver


@inlined
def last_doses(solver: Solver) -> Pointer:
    return at(solver.coefficients, (solver.plan.n_coefficients - solver.plan.n_last) * solver.width)


@helper
def forget_doses(solver: Solver) -> None:
    """As if a dose of nothing were given now."""
    for k in range(solver.plan.n_last):
        own = at(last_doses(solver), k * solver.width)
        clear(own, 1, solver.width)
        own[0] = 0.0 if integers(solver.plan.is_amount)[k] else solver.status.time


@helper
def remember_dose(solver: Solver, event: Record, time: float) -> None:
    plan, status = solver.plan, solver.status
    for k in range(plan.n_last):
        if event.routes >> (plan.n_routes + k) & 1:
            is_amount = integers(plan.is_amount)[k]
            last_doses(solver)[k * solver.width] = event.amount if is_amount else time
            status.least_size = max(status.least_size, event.amount * is_amount)
            # Steps start short again, or one could pass over the pulse that the dose sets off.
            status.longest_step, status.disturbed = 0.0, True
