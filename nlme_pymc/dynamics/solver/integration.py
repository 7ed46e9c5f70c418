"""Step the integrated states through an interval: error control, stiffness and switches."""

import math

import numpy as np

from nlme_pymc.compiler.native import inlined
from nlme_pymc.compiler.pointers import at, call
from nlme_pymc.dynamics.solver import watching
from nlme_pymc.dynamics.solver.clock import move_clock
from nlme_pymc.dynamics.solver.duals import copy, scale
from nlme_pymc.dynamics.solver.explicit import dormand_prince
from nlme_pymc.dynamics.solver.layout import CHATTER, NOT_INTEGRABLE, Solver
from nlme_pymc.dynamics.solver.stepping import END_SLOPES, TRIAL, fill_exact, slopes, stage

# Between two events. Only a solution that is blowing up comes near it.
MAX_STEPS = 100_000
# As shares of the time: a step too short to divide, and how closely a switch is located.
_INSTANT, _SWITCH_PRECISION = 1e-14, 1e-12
# The explicit method is stable up to 3.3 for a step times the fastest rate. It hands over when it
# nears that edge, if staying there would take more steps than the implicit method is worth.
_STABILITY_EDGE, _WORTH_SWITCHING = 2.0, 30.0
# It keeps the steps that are this short, on which it is as accurate at half the cost.
_SHORT_STEP = 0.5
# Steps start short and grow slowly, or one could span whole periods of a level unnoticed.
_FIRST_SHARE, _GROWTH = 1e-4, 2.0
# An input that the equations make from the last dose could be over long before the next record.
_FIRST_SHARE_AFTER_DOSE = 1e-8
# The error estimate gives a step's start a seventieth of its true weight, so it would miss what a
# dose or a switch sets off there.
_FIRST_STEP_CAUTION = 70.0
# So many hops with no real step between them are a state that is caught on a switch.
_MOST_HOPS, _CLEAR_OF_SWITCH = 50, 1e6
_BITS_OF_ONE = int(np.float64(1).view(np.int64))


@inlined
def _ideal_step(step: float, ratio: float) -> float:
    """The step that would have met the tolerance with a little to spare.

    A float's bits are nearly its logarithm, so dividing them gives the fifth root of ``1 / ratio``,
    at most 8% too large. A true power would take an eighth of the solver's time.
    """
    if not ratio < math.inf:
        return 0.1 * step
    bits = _BITS_OF_ONE + (_BITS_OF_ONE - np.float64(ratio).view(np.int64)) // 5
    return step * max(0.1, 0.86 * float(np.int64(bits).view(np.float64)))


@inlined
def _next_step(
    step: float, wanted: float, ideal: float, earlier: float, watches: bool
) -> tuple[float, float]:
    """The step after an accepted one, and the ``earlier`` ideal step for the next call, or 0.

    A fall in the ideal step is carried on, since each step of a sharpening bend would otherwise be
    rejected first. A step that was cut short of the ``wanted`` one says little about the next.
    """
    trend = max(ideal / earlier, 0.5) if ideal < earlier else 1.0
    proposal = min(trend * ideal, 10.0 * step)
    if step < wanted < math.inf:
        return max(proposal, wanted if watches else min(wanted, 2.0 * ideal)), 0.0
    return proposal, ideal


@inlined
def _accept_trial(solver: Solver) -> None:
    m, width, offset = solver.n_integrated, solver.width, solver.n_exact * solver.width
    copy(at(solver.states, offset), at(stage(solver, TRIAL), offset), m, width)
    copy(stage(solver, 0), stage(solver, END_SLOPES), m, width)


@inlined
def _hop(solver: Solver, time: float, after: float, switch: int) -> None:
    """Cross a switch by a tiny Euler step, on a clock that moves as the switch does."""
    width, states = solver.width, at(solver.states, solver.n_exact * solver.width)
    for k in range(0, solver.n_integrated * width, width):
        states[k] += (after - time) * stage(solver, 0)[k]
    level, drift = watching.level(solver, switch, 0), watching.drift(solver, switch, 0)
    scale(solver.scratch, -1.0 / drift, level, 1, width)
    move_clock(solver, solver.scratch)


@inlined
def _try_step(solver: Solver, time: float, step: float, end: float) -> float:
    """Take a step by the method that suits it, and give the error ratio."""
    status, plan = solver.status, solver.plan
    if status.stiff and step * status.fastest_rate > _SHORT_STEP:
        if plan.stiff_step == 0:
            call(plan.compile_stiff_step, ())
        return call(plan.stiff_step, (solver.work, time, step)) if plan.stiff_step else math.nan
    ratio = dormand_prince(solver, time, step)
    rate = status.fastest_rate
    if ratio <= 1.0 and step * rate > _STABILITY_EDGE and (end - time) * rate > _WORTH_SWITCHING:
        status.stiff = True
    return ratio


@inlined
def _set_out(solver: Solver, horizon: float, clock: float) -> float:
    """The time to start from. A power of the time since a dose may be infinite at the dose itself,
    so that instant is left out."""
    status = solver.status
    if status.longest_step > 0.0:
        return float(status.time)
    if solver.plan.n_last:
        status.longest_step = _FIRST_SHARE_AFTER_DOSE * horizon
        return float(status.time + min(_INSTANT * clock, horizon))
    status.longest_step = _FIRST_SHARE * horizon
    return float(status.time)


@inlined
def _longest_step(solver: Solver, time: float, end: float, wanted: float, clock: float) -> float:
    step = end - time if 1.1 * wanted >= end - time else wanted
    if solver.reads_doses and solver.plan.n_profiles:
        return min(step, max(call(solver.plan.release_step, (solver.work, time)), _INSTANT * clock))
    return step


@inlined
def integrate(solver: Solver, end: float, watches: bool) -> None:
    """Move the integrated states from the solver's time to ``end``.

    Steps close in on a switch from the near side, so that none has a stage beyond it.
    """
    status = solver.status
    if solver.plan.follows_peak and solver.n_integrated == 1 and not status.following:
        # The only state is an exposure's area, and its window has not begun.
        return
    horizon, clock = end - status.time, max(abs(status.time), abs(end))
    time, earlier = _set_out(solver, horizon, clock), 0.0
    precision, limit, known, hops = _SWITCH_PRECISION * clock, math.inf, False, 0
    for _ in range(MAX_STEPS):
        if not known and (time < end or watches):
            fill_exact(solver, time, solver.states, solver.needed)
            slopes(solver, time, solver.states, stage(solver, 0))
            if watches:
                watching.read_start(solver, time)
            known = True
        if time >= end:
            return
        wanted = max(status.step, _INSTANT * clock)
        step = _longest_step(solver, time, end, wanted, clock)
        if watches:
            switch, gap = watching.nearest_switch(solver, horizon)
            if gap <= precision:
                after = min(time + gap + precision, end)
                _hop(solver, time, after, switch)
                time, known, hops, status.disturbed = after, False, hops + 1, True
                precision, limit = _SWITCH_PRECISION * clock, math.inf
                if hops > _MOST_HOPS:
                    status.failure = CHATTER
                    return
                continue
            step = min(step, gap - 0.5 * precision, max(min(limit, status.longest_step), precision))
        ratio = _try_step(solver, time, step, end)
        if watches and step > precision:
            share, crosses = watching.safe_share(solver, time, step, horizon)
            if share < 1.0:
                # Rounding in a level can hide where it turns, so each near miss asks for less.
                precision *= 2.0 if crosses and step < _CLEAR_OF_SWITCH * precision else 1.0
                limit = share * step
                continue
        ratio *= _FIRST_STEP_CAUTION if status.disturbed else 1.0
        proposal = _ideal_step(step, ratio)
        # A state that starts from 0 as a fractional power has the same relative error on any step.
        if ratio <= 1.0 or (step <= _INSTANT * clock and ratio < math.inf):
            time, status.disturbed = end if step == end - time else time + step, False
            _accept_trial(solver)
            proposal, earlier = _next_step(step, wanted, proposal, earlier, watches)
            if watches:
                known = step > precision
                if known:
                    watching.move_on(solver, time)
                hops *= step < _CLEAR_OF_SWITCH * precision
                limit, status.longest_step = math.inf, max(status.longest_step, _GROWTH * step)
        elif step <= _INSTANT * clock:
            break
        status.step = proposal
    status.failure = NOT_INTEGRABLE
