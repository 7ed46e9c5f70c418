"""What the two integrators share: slopes, and the measure of a step's error."""

import math

from nlme_pymc.compiler.native import inlined
from nlme_pymc.compiler.pointers import Pointer, at, call
from nlme_pymc.compiler.simd import largest_derivative
from nlme_pymc.dynamics.solver.layout import Solver
from nlme_pymc.dynamics.solver.linear import flow, read_states

# Places in `Solver.stages`. The slopes at a step's start are first, and a method's own follow.
END_SLOPES, TRIAL, SPARE, ERROR, MODES = range(9, 14)
# Below this share of its peak, a state's error no longer has to be small beside the state.
PEAK_SHARE = 1e-5
# Derivatives steer and give standard errors, so they need a digit less than values.
_DERIVATIVE_ALLOWANCE = 10.0


@inlined
def stage(solver: Solver, index: int) -> Pointer:
    return at(solver.stages, index * (solver.n_exact + solver.n_integrated) * solver.width)


@inlined
def evaluate(solver: Solver, function: int, time: float, states: Pointer, out: Pointer) -> None:
    """Call one of the model's generated functions of the time and the states."""
    if solver.reads_doses and solver.plan.n_profiles:
        call(solver.plan.add_up_releases, (solver.work, time, int(function != solver.plan.slopes)))
    call(function, (time, states, solver.coefficients, solver.rates, out, solver.width))


@inlined
def fill_exact(solver: Solver, time: float, states: Pointer, needed: int) -> None:
    """Put the linear states at ``time`` in front of the integrated ones."""
    modes = stage(solver, MODES)
    flow(solver, time - solver.status.time, modes)
    read_states(solver, modes, states, needed)


@inlined
def slopes(solver: Solver, time: float, states: Pointer, out: Pointer) -> None:
    """The rates of change of the integrated states, infusions included."""
    evaluate(solver, solver.plan.slopes, time, states, out)


@inlined
def error_ratio(solver: Solver, error: Pointer) -> float:
    """The trial's largest error as a multiple of what the tolerance allows, or NaN.

    Errors are relative, so units do not matter. A state is excused once it falls far below its own
    peak, or while it is a vanishing part of the largest state.
    """
    n, width, trial = solver.n_exact, solver.width, stage(solver, TRIAL)
    largest = solver.status.least_size
    for i in range(n + solver.n_integrated):
        if i >= n or solver.needed >> min(i, 63) & 1:
            largest = max(largest, abs(trial[i * width]), abs(solver.states[i * width]))
    worst, total = 0.0, 0.0
    for i in range(solver.n_integrated):
        k = (n + i) * width
        solver.peaks[i] = max(solver.peaks[i], abs(solver.states[k]))
        size = max(
            abs(solver.states[k]), abs(trial[k]), PEAK_SHARE * solver.peaks[i], 1e-12 * largest
        )
        if i >= solver.n_integrated - solver.plan.n_clocks:
            # A cumulative hazard enters the log-likelihood as it is, so its scale is absolute.
            size = max(size, 0.01)
        worst, total = max(worst, abs(error[i * width]) / size), total + error[i * width]
        derivative = largest_derivative(at(error, i * width), at(trial, k), size, width)
        worst = max(worst, derivative / _DERIVATIVE_ALLOWANCE)
    return worst / solver.plan.tolerance if math.isfinite(total) else math.nan
