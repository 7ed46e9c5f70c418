"""One subject's log-likelihood and gradient, and the loops that tabulate them."""

import math

import numpy as np

from nlme_pymc.compiler.native import helper, kernel
from nlme_pymc.compiler.pointers import (
    Pointer,
    Record,
    allocate,
    at,
    call,
    first_of,
    floats,
    integers,
    record,
    release,
)
from nlme_pymc.engine.kernels.cursor import following

_FIELDS = (
    "walk", "solver", "likelihood", "observations", "starts",
    "n_parameters", "n_slots", "n_sigmas", "n_channels", "table_size", "work_size",
)  # fmt: skip
PLAN = np.dtype([(name, "i8") for name in _FIELDS])
# An observation is its case (endpoint and kind of censoring), its value and its limit. Then comes
# the one that it is linked to: how many rows back, whether it exists, its value, its time, and the gap.
OBSERVATION_SIZE = 8


@helper
def log_likelihood(
    plan: Record, subject: int, x: Pointer, segments: Pointer, structural: bool,
    gradient: Pointer, work: Pointer,
) -> float:  # fmt: skip
    """The log-likelihood at ``x``: NaN if the solver failed, and -inf if it is not finite.

    ``gradient`` gets the derivatives in the residual errors and, if ``structural``, in all of x.
    """
    n_structural = plan.n_parameters + plan.n_slots
    first = integers(plan.starts)[subject]
    count = integers(plan.starts)[subject + 1] - first
    rows, derivatives = (
        at(floats(plan.observations), first * OBSERVATION_SIZE),
        np.int64(structural),
    )
    table, memory = first_of(work, plan.table_size), at(work, plan.table_size)
    if call(plan.walk, (plan.solver, subject, x, segments, derivatives, table, memory)) != 0.0:
        return math.nan
    width = 1 + n_structural * derivatives
    total = call(plan.likelihood, (rows, count, table, width, x, n_structural, gradient))
    check = total
    for k in range(n_structural + plan.n_sigmas):
        check += gradient[k]
    return total if math.isfinite(check) else -math.inf


@kernel
def evaluate(
    cursor: np.ndarray, plan_address: int, segments: np.ndarray, subjects: np.ndarray,
    x: np.ndarray, structural: bool, values: np.ndarray, gradients: np.ndarray,
) -> None:  # fmt: skip
    """Each row of ``x`` for the subject on the same row of ``subjects``."""
    plan, size = record(plan_address, PLAN), x.shape[1]
    work = allocate(plan.work_size)
    k = following(integers(cursor), -1)
    while k < len(subjects):
        point, gradient = at(floats(x), k * size), at(floats(gradients), k * size)
        values[k] = log_likelihood(
            plan, subjects[k], point, floats(segments), structural, gradient, work
        )
        k = following(integers(cursor), k)
    release(work)


@kernel
def tabulate(
    cursor: np.ndarray, plan_address: int, segments: np.ndarray, x: np.ndarray,
    table: np.ndarray, scores: np.ndarray, failures: np.ndarray,
) -> None:  # fmt: skip
    """For each observation: its channels, with as many derivatives as ``table`` has room for, and
    its log-likelihood with its derivatives. ``x`` has a row for each subject."""
    plan, width = record(plan_address, PLAN), table.shape[2]
    work, derivatives = allocate(plan.work_size), np.int64(width > 1)
    n_structural = plan.n_parameters + plan.n_slots
    subject = following(integers(cursor), -1)
    while subject < len(x):
        point, start = at(floats(x), subject * x.shape[1]), integers(plan.starts)[subject]
        channels = at(floats(table), start * plan.n_channels * width)
        arguments = (plan.solver, subject, point, floats(segments), derivatives, channels, work)
        failures[subject] = call(plan.walk, arguments)
        for j in range(start, min(integers(plan.starts)[subject + 1], len(scores))):
            row = at(floats(plan.observations), j * OBSERVATION_SIZE)
            out = at(floats(scores), j * scores.shape[1])
            channels = at(floats(table), j * plan.n_channels * width)
            inputs = (row, np.int64(1), channels, width, point, n_structural, at(out, 1))
            out[0] = call(plan.likelihood, inputs)
        subject = following(integers(cursor), subject)
    release(work)
