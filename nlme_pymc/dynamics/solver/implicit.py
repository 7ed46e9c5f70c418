"""An L-stable, singly diagonally implicit Runge-Kutta pair of order 4(3), for stiff stretches.

The coefficients are those of SDIRK4 in Hairer and Wanner, Solving Ordinary Differential Equations
II, section IV.6. Each stage's derivatives solve a linear system with that stage's own Jacobian.
"""

import numpy as np

from nlme_pymc.compiler.native import helper
from nlme_pymc.compiler.pointers import Pointer, at, call
from nlme_pymc.dynamics.solver.duals import add_scaled, clear, scale
from nlme_pymc.dynamics.solver.layout import NOT_INTEGRABLE, STAGE_VECTORS, Solver, resume
from nlme_pymc.dynamics.solver.stepping import (
    ERROR,
    MAX_STEPS,
    SPARE,
    TRIAL,
    error_ratio,
    fill_exact,
    next_step,
    slopes,
    stage,
)

_DIAGONAL = 1 / 4
_WEIGHTS = np.array(
    [
        [0, 0, 0, 0, 0],
        [1 / 2, 0, 0, 0, 0],
        [17 / 50, -1 / 25, 0, 0, 0],
        [371 / 1360, -137 / 2720, 15 / 544, 0, 0],
        [25 / 24, -49 / 48, 125 / 16, -85 / 12, 0],
    ]
) + _DIAGONAL * np.eye(5)
_NODES = _WEIGHTS.sum(axis=1)
_ERROR_WEIGHTS = _WEIGHTS[4] - np.array([59 / 48, -17 / 96, 225 / 32, -85 / 12, 0])
_NEWTON_STEPS = 8


@helper
def _solve_newton_system(solver: Solver, time: float, step: float, right: Pointer) -> float:
    """Replace ``right`` by ``(I - h gamma J)^-1 right`` at the trial states; give J's fastest rate."""
    m, width = solver.n_integrated, solver.width
    matrix = stage(solver, STAGE_VECTORS)
    call(solver.plan.jacobian, (time, stage(solver, TRIAL), solver.span, matrix, width))
    fastest = 0.0
    scale(matrix, -step * _DIAGONAL, matrix, m * m)
    for i in range(m):
        fastest += abs(matrix[i * m + i]) / (step * _DIAGONAL)
        matrix[i * m + i] += 1.0
    for i in range(m):
        row, values = at(matrix, i * m), at(right, i * width)
        for k in range(i + 1, m):
            if abs(matrix[k * m + i]) > abs(row[i]):
                for j in range(m):
                    row[j], matrix[k * m + j] = matrix[k * m + j], row[j]
                for w in range(width):
                    values[w], right[k * width + w] = right[k * width + w], values[w]
        scale(values, 1.0 / row[i], values, width)
        scale(row, 1.0 / row[i], row, m)
        for k in range(m):
            factor = matrix[k * m + i]
            if k != i and factor != 0.0:
                add_scaled(at(matrix, k * m), -factor, row, m)
                add_scaled(at(right, k * width), -factor, values, width)
    return fastest


@helper
def _solve_stage(solver: Solver, s: int, time: float, step: float) -> bool:
    """Find stage ``s`` by Newton's method, leaving its states in the trial vector."""
    size, offset = solver.n_integrated * solver.width, solver.n_exact * solver.width
    trial, known, correction = stage(solver, TRIAL), stage(solver, SPARE), stage(solver, ERROR)
    unknown = at(trial, offset)
    fill_exact(solver, time, trial)
    scale(known, 1.0, at(solver.states, offset), size)
    for j in range(s):
        add_scaled(known, step * _WEIGHTS[s, j], stage(solver, j), size)
    for _ in range(_NEWTON_STEPS):
        slopes(solver, time, trial, correction)
        for k in range(size):
            correction[k] = known[k] + step * _DIAGONAL * correction[k] - unknown[k]
        _solve_newton_system(solver, time, step, correction)
        add_scaled(unknown, 1.0, correction, size)
        if error_ratio(solver, correction, trial) < 1.0:
            for k in range(size):
                stage(solver, s)[k] = (unknown[k] - known[k]) / (step * _DIAGONAL)
            return True
    return False


def implicit(work: Pointer, time: float, end: float) -> float:
    """Integrate towards ``end`` while the system stays stiff, and give the time reached."""
    solver = resume(work)
    status, size = solver.status, solver.n_integrated * solver.width
    offset = solver.n_exact * solver.width
    trial, error = stage(solver, TRIAL), stage(solver, ERROR)
    for _ in range(MAX_STEPS):
        if time >= end or status.stiffness == 0:
            return time
        last = 1.1 * status.step >= end - time
        step = end - time if last else status.step
        scale(at(trial, offset), 1.0, at(solver.states, offset), size)
        solved, ratio, fastest = True, np.inf, np.inf
        for s in range(5):
            solved = solved and _solve_stage(solver, s, time + _NODES[s] * step, step)
        if solved:
            clear(error, size)
            for s in range(5):
                add_scaled(error, step * _ERROR_WEIGHTS[s], stage(solver, s), size)
            fastest = _solve_newton_system(solver, time + step, step, error)
            ratio = error_ratio(solver, error, trial)
        status.step = next_step(step, ratio, 4)
        if ratio <= 1.0:
            time = end if last else time + step
            scale(at(solver.states, offset), 1.0, at(trial, offset), size)
            if status.step * fastest < 1.0 and not last:
                status.stiffness = 0
        elif time + status.step == time:
            break
    status.failure = NOT_INTEGRABLE
    return end
