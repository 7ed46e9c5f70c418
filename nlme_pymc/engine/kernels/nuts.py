"""The No-U-Turn sampler on one subject's random effects.

This is the multinomial variant (Betancourt 2017), with the recursion unrolled. It moves in
coordinates that the subject's own metric has whitened, so the momentum is standard normal.
"""

import math
from typing import NamedTuple

import numpy as np

from nlme_pymc.compiler.native import helper, kernel
from nlme_pymc.compiler.pointers import Pointer, Record, at, floats, integers, keep, record
from nlme_pymc.engine.kernels.likelihood import PLAN, log_likelihood

STATISTICS = ("lp", "energy", "n_steps", "acceptance_rate", "diverging", "failed_solves")
_LP, _ENERGY, _STEPS, _ACCEPTANCE, _DIVERGING, _FAILED = range(6)
_N_STATISTICS = len(STATISTICS)
_MAX_ENERGY_ERROR = 1000.0


class _Target(NamedTuple):
    """A subject's conditional density. A point on it is its random effects, the whitened momentum
    and the whitened gradient (``size`` numbers each), and then the log density."""

    plan: Record
    subject: int
    size: int
    segments: Pointer
    random: Pointer
    mean: Pointer
    precision: Pointer
    root: Pointer
    x: Pointer
    gradient: Pointer
    work: Pointer


@helper
def _uniform(state: Pointer) -> float:
    """SplitMix64. Each chain has its own state, which makes it independent of the threads."""
    z = np.uint64(state[0]) + np.uint64(0x9E3779B97F4A7C15)
    state[0] = np.int64(z)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (float((z ^ (z >> np.uint64(31))) >> np.uint64(12)) + 0.5) * 2.0**-52


@helper
def _copy(out: Pointer, source: Pointer, size: int) -> None:
    for k in range(size):
        out[k] = source[k]


@helper
def _evaluate(target: _Target, point: Pointer) -> None:
    n, x, random = target.size, target.x, target.random
    for i in range(n):
        x[random[i]] = point[i]
        point[2 * n + i] = 0.0
    density = log_likelihood(
        target.plan, target.subject, x, target.segments, True, target.gradient, target.work
    )
    for i in range(n):
        pull = 0.0
        for j in range(n):
            pull += target.precision[i * n + j] * (point[j] - target.mean[random[j]])
        density -= 0.5 * pull * (point[i] - target.mean[random[i]])
        for j in range(n):
            point[2 * n + j] += target.root[i * n + j] * (target.gradient[random[i]] - pull)
    point[3 * n] = density


@helper
def _leapfrog(target: _Target, point: Pointer, step: float) -> float:
    """Move ``point`` one step, and give its energy."""
    n = target.size
    for j in range(n):
        point[n + j] += 0.5 * step * point[2 * n + j]
        for i in range(n):
            point[i] += step * target.root[i * n + j] * point[n + j]
    _evaluate(target, point)
    energy = -point[3 * n]
    for j in range(n):
        point[n + j] += 0.5 * step * point[2 * n + j]
        energy += 0.5 * point[n + j] ** 2
    return float(energy)


@helper
def _turned(total: Pointer, before: Pointer, first: Pointer, last: Pointer, n: int) -> bool:
    """Whether the momenta summed since ``before`` point against either end's."""
    at_first, at_last = 0.0, 0.0
    for i in range(n):
        at_first += (total[i] - before[i]) * first[i]
        at_last += (total[i] - before[i]) * last[i]
    return at_first <= 0.0 or at_last <= 0.0


@helper
def _subtree(
    target: _Target, edge: Pointer, step: float, depth: int, chosen: Pointer, total: Pointer,
    marks: Pointer, state: Pointer, statistics: Pointer,
) -> float:  # fmt: skip
    """Extend ``edge`` by 2**depth steps. Give their weight, or -1 if they turn or diverge."""
    n, weight = target.size, 0.0
    for leaf in range(1 << depth):
        error = _leapfrog(target, edge, step) - statistics[_ENERGY]
        statistics[_STEPS] += 1.0
        if not error < _MAX_ENERGY_ERROR:
            statistics[_FAILED if math.isnan(edge[3 * n]) else _DIVERGING] = 1.0
            return -1.0
        share = math.exp(min(-error, 600.0))
        statistics[_ACCEPTANCE] += min(share, 1.0)
        weight += share
        if _uniform(state) * weight <= share:
            _copy(chosen, edge, 3 * n + 1)
        for level in range(1, depth + 1):
            if leaf % (1 << level) == 0:
                _copy(at(marks, 2 * n * level), total, n)
                _copy(at(marks, 2 * n * level + n), at(edge, n), n)
        for i in range(n):
            total[i] += edge[n + i]
        for level in range(1, depth + 1):
            mark = at(marks, 2 * n * level)
            if (leaf + 1) % (1 << level) == 0 and _turned(total, mark, at(mark, n), at(edge, n), n):
                return -1.0
    return weight


@helper
def _transition(
    target: _Target, point: Pointer, step: float, max_depth: int, scratch: Pointer, state: Pointer,
    statistics: Pointer,
) -> None:  # fmt: skip
    n = target.size
    size = 3 * n + 1
    left, right, chosen = scratch, at(scratch, size), at(scratch, 2 * size)
    total, marks = at(scratch, 3 * size), at(scratch, 4 * size)
    for k in range(_N_STATISTICS):
        statistics[k] = 0.0
    statistics[_ENERGY] = -point[3 * n]
    for i in range(n):
        radius = math.sqrt(-2.0 * math.log(_uniform(state)))
        point[n + i] = total[i] = radius * math.cos(2.0 * math.pi * _uniform(state))
        statistics[_ENERGY] += 0.5 * total[i] ** 2
        marks[i] = 0.0
    _copy(left, point, size)
    _copy(right, point, size)
    # A fixed step can resonate with a Gaussian, so that no U-turn is ever seen.
    step *= 0.8 + 0.4 * _uniform(state)
    weight = 1.0
    for depth in range(max_depth):
        edge, signed = (right, step) if _uniform(state) < 0.5 else (left, -step)
        added = _subtree(target, edge, signed, depth, chosen, total, marks, state, statistics)
        if added < 0.0:
            break
        if _uniform(state) * weight < added:
            _copy(point, chosen, size)
        weight += added
        if _turned(total, marks, at(left, n), at(right, n), n):
            break
    statistics[_ACCEPTANCE] /= statistics[_STEPS]
    statistics[_LP], statistics[_ENERGY] = point[3 * n], -point[3 * n]
    for i in range(n):
        statistics[_ENERGY] += 0.5 * point[n + i] ** 2


@kernel
def sample(
    first: int, stride: int, plan_address: int, segments: np.ndarray, random: np.ndarray,
    means: np.ndarray, precisions: np.ndarray, roots: np.ndarray, positions: np.ndarray,
    steps: np.ndarray, states: np.ndarray, max_depth: int, adaptation: float, acceptance: float,
    draws: np.ndarray, statistics: np.ndarray,
) -> None:  # fmt: skip
    """Fill ``draws`` (subjects, chains, draws, random effects), starting from ``positions``.

    After each draw a subject's step size moves towards ``acceptance`` at the rate ``adaptation``.
    """
    plan, n, size = record(plan_address, PLAN), len(random), means.shape[1]
    n_chains, n_draws = draws.shape[1], draws.shape[2]
    memory = np.empty(2 * size + (3 * n + 1) * (6 + max_depth) + plan.work_size)
    x, point = floats(memory), at(floats(memory), 2 * size)
    scratch, work = at(point, 3 * n + 1), at(point, (3 * n + 1) * (6 + max_depth))
    for subject in range(first, len(means), stride):
        mean = at(floats(means), subject * size)
        precision = at(floats(precisions), subject % len(precisions) * n * n)
        root = at(floats(roots), subject * n * n)
        target = _Target(
            plan, subject, n, floats(segments), integers(random), mean, precision, root,
            x, at(x, size), work,
        )  # fmt: skip
        _copy(x, mean, size)
        for chain in range(subject * n_chains, (subject + 1) * n_chains):
            _copy(point, at(floats(positions), chain * n), n)
            _evaluate(target, point)
            for draw in range(chain * n_draws, (chain + 1) * n_draws):
                out, state = (
                    at(floats(statistics), draw * _N_STATISTICS),
                    at(integers(states), chain),
                )
                _transition(target, point, steps[subject], max_depth, scratch, state, out)
                _copy(at(floats(draws), draw * n), point, n)
                change = math.exp(adaptation * (out[_ACCEPTANCE] - acceptance))
                steps[subject] = min(max(steps[subject] * change, 1e-6), 3.0)
    keep(memory)
