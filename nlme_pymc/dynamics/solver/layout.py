"""What the solver is told, and how it divides its working memory."""

from typing import Any, NamedTuple

import numpy as np

from nlme_pymc.compiler.bounds import POINTER_SIZE
from nlme_pymc.compiler.native import inlined
from nlme_pymc.compiler.pointers import Pointer, Record, at, record
from nlme_pymc.compiler.workspace import Workspace

OBSERVE, DOSE, RESET, PASS, EMPTY, SETTLE = range(6)
MODELLED_RATE, MODELLED_DURATION = -1.0, -2.0
# The target of a route with a profile, whose flow the equations read.
NO_STATE = -1

# A segment is one set of covariate values. `span` holds on the way to an event, `own` at it, and a
# dose has the lag of `declared`.
EVENT = np.dtype(
    [(name, "i8") for name in ("kind", "own", "span", "declared", "routes", "steady", "repeats")]
    + [(name, "f8") for name in ("time", "amount", "rate", "duration", "interval")]
)
EVENT_BYTES = EVENT.itemsize

# The duals that each route adds to the coefficients.
LAG, FRACTION, DURATION, RATE, ZERO_ORDER, ROUTE_SIZE = range(6)

_TABLES = ("events", "starts", "targets", "held", "slot_parameters", "profiles", "is_amount")
_SIZES = (
    *("n_parameters", "n_routes", "n_coefficients", "n_regressors", "n_slots", "n_channels"),
    *("n_clocks", "n_switches", "most_pending", "most_observations"),
    *("n_last", "n_profiles", "first_profile", "most_releases"),
)
_SHAPE = ("n_exact", "n_integrated", "needed", "reads_doses")
_MODEL_FUNCTIONS = ("coefficients", "channels", "slopes", "switches", "linearization")
_SOLVER_FUNCTIONS = (
    *("run", "affine", "dense_flow", "integrate", "stiff_step", "compile_stiff_step"),
    *("steady_state", "dose_train", "chain", "begin_release", "add_up_releases", "release_step"),
)
# `timed` says that a state which goes to steady state has an equation that reads the time.
PLAN = np.dtype(
    [(name, "i8") for name in (*_TABLES, *_SIZES, *_SHAPE, *_MODEL_FUNCTIONS, *_SOLVER_FUNCTIONS)]
    + [("follows_peak", "i8"), ("timed", "i8"), ("tolerance", "f8")]
)

# `repeating` says that a segment is being run again, with the coefficients that are in place.
# `least_size` stands in for the doses that no state holds, where errors are set against the states.
_TASK = ("plan", "width", "repeating", "failure")
_LINEAR = ("dense", "forced", "rungs", "rungs_forced")
STATUS = np.dtype(
    [
        (name, "i8")
        for name in (*_TASK, *_LINEAR, "first_pending", "n_pending", "stiff", "disturbed")
    ]
    + [(name, "f8") for name in ("time", "step", "longest_step", "fastest_rate", "rung_time")]
    + [("following", "i8"), ("peak", "f8"), ("peak_time", "f8"), ("peak_margin", "f8")]
    + [("first_release", "i8"), ("n_releases", "i8")]
    + [("settling_interval", "f8"), ("least_size", "f8")]
)
STATUS_SIZE = STATUS.itemsize // 8

BAD_DOSE, NOT_INTEGRABLE, NO_STEADY_STATE, NOT_ADDITIVE, TOO_MANY_DOSES, CHATTER = range(1, 7)
FAILURES = {
    BAD_DOSE: "a lag, bioavailability, duration or rate is negative or not finite, or an "
    "absorption's time or shape is",
    NOT_INTEGRABLE: "the equations blow up, or give NaN, or need too many steps",
    NO_STEADY_STATE: "a row asks for steady state (SS), but a state grows without bound",
    NOT_ADDITIVE: "SS=2 adds steady states, but these equations are not linear; use ADDL",
    TOO_MANY_DOSES: "at steady state (SS), the lag or the infusion lasts too many intervals, or "
    "the absorption does",
    CHATTER: "a state reaches a switch that sends it straight back from either side; make that "
    "switch gradual, as x / (x + 1e-6) does for x > 0",
}

# The pointers in `Solver.arguments`.
X, SEGMENTS = range(2)

MAX_RUNGS = 64
MAX_OVERLAP = 64
RELEASE_DUALS, _RELEASE_NOTES = 4, 3
# Vectors of all states that the integrators, and the steady state, keep at one time.
STAGE_VECTORS, SAVED_VECTORS = 14, 7


def _parts(
    n: Any, m: Any, width: Any, coefficients: Any, switches: Any, pending: Any, cells: Any,
    entries: Any, last: Any, releases: Any,
) -> dict[str, Any]:  # fmt: skip
    """For ``n`` linear and ``m`` integrated states, a table of ``cells``, and ``entries`` in x."""
    vector, matrix, states = n * width, n * n * width, (n + m) * width
    queue, carried = pending * (2 * width + 2), n + m + 2 * pending + RELEASE_DUALS * releases
    releasing = releases * (RELEASE_DUALS * width + _RELEASE_NOTES)
    return {
        "header": STATUS_SIZE,
        "arguments": 2 * POINTER_SIZE,
        "modes": vector,
        "inputs": vector,
        "eigenvalues": vector,
        "vectors": matrix,
        "inverse": matrix,
        "states": states,
        "rates": states + width,
        "scratch": 6 * matrix + 2 * width,
        "stages": STAGE_VECTORS * states,
        "peaks": m,
        "linearization": m * (m + 1) * width + 2 * m * m,
        "saved": SAVED_VECTORS * states,
        "coefficients": coefficients * width,
        "phi": entries,
        "watched": 2 * (switches * (width + 1) + 1) + switches,
        "queue": queue,
        "rungs": 2 * MAX_RUNGS * matrix,
        "checkpoint": STATUS_SIZE + states + queue + last * width + releasing,
        "local_table": cells * width,
        "active": entries,
        "jacobians": 2 * carried * (1 + entries),
        "saved_doses": last * width,
        "one_flow": 2 * width,
        "releases": releasing,
    }


WORKSPACE = Workspace(_parts)
_divide = WORKSPACE.divide


class Solver(NamedTuple):
    """Sizes, and pointers to the parts of the working memory.

    ``header`` holds the status. The first ``n_exact`` states are linear and live in ``modes``, the
    coordinates in which their rate matrix is diagonal. ``states`` holds the integrated states after
    a copy of the linear ones that is refreshed when it is read. ``coefficients`` are the rate matrix,
    the constant inputs, the initial values, the routes and their profiles, and then whatever the
    generated code needs. ``reads_doses`` is whether the equations read a last dose or a profile's
    flow. Like the sizes it is a constant in the hot loops, so other models pay nothing for those.
    """

    n_exact: int
    n_integrated: int
    width: int
    needed: int
    reads_doses: int
    status: Record
    plan: Record
    work: Pointer
    header: Pointer
    arguments: Pointer
    modes: Pointer
    inputs: Pointer
    eigenvalues: Pointer
    vectors: Pointer
    inverse: Pointer
    states: Pointer
    rates: Pointer
    scratch: Pointer
    stages: Pointer
    peaks: Pointer
    linearization: Pointer
    saved: Pointer
    coefficients: Pointer
    phi: Pointer
    watched: Pointer
    queue: Pointer
    rungs: Pointer
    checkpoint: Pointer
    local_table: Pointer
    active: Pointer
    jacobians: Pointer
    saved_doses: Pointer
    one_flow: Pointer
    releases: Pointer


def _dimensions(plan: Any, n_exact: int, n_integrated: int, width: int) -> tuple[int, ...]:
    cells, entries = plan.most_observations * plan.n_channels, plan.n_parameters + plan.n_slots
    sizes = (plan.n_coefficients, plan.n_switches, plan.most_pending, cells, entries)
    return (n_exact, n_integrated, width) + sizes + (plan.n_last, plan.most_releases)  # noqa: RUF005


_compiled_dimensions = inlined(_dimensions)


def work_size(plan: np.ndarray) -> int:
    """Floats of working memory for one subject of a plan."""
    own: Any = plan.view(np.recarray)[0]
    return WORKSPACE.size(*_dimensions(own, own.n_exact, own.n_integrated, 1 + own.n_parameters))


@inlined
def lay_out(
    work: Pointer, n_exact: int, n_integrated: int, width: int, needed: int, reads_doses: int
) -> Solver:
    status = record(work, STATUS)
    plan = record(status.plan, PLAN)
    parts = _divide(work, _compiled_dimensions(plan, n_exact, n_integrated, width))
    return Solver(n_exact, n_integrated, width, needed, reads_doses, status, plan, work, *parts)


@inlined
def resume(work: Pointer) -> Solver:
    """The solver that is at work in this memory, for code that is compiled once for all sizes."""
    status = record(work, STATUS)
    plan = record(status.plan, PLAN)
    return lay_out(
        work, plan.n_exact, plan.n_integrated, status.width, plan.needed, plan.reads_doses
    )


@inlined
def event_at(solver: Solver, index: int) -> Record:
    return record(solver.plan.events + index * EVENT_BYTES, EVENT)


@inlined
def saved_vector(solver: Solver, index: int) -> Pointer:
    return at(solver.saved, index * (solver.n_exact + solver.n_integrated) * solver.width)


@inlined
def release_size(solver: Solver) -> int:
    return RELEASE_DUALS * solver.width + _RELEASE_NOTES


@inlined
def release(solver: Solver, index: int) -> Pointer:
    return at(solver.releases, index * release_size(solver))


@inlined
def rung(solver: Solver, index: int) -> Pointer:
    return at(solver.rungs, index * 2 * solver.n_exact * solver.n_exact * solver.width)
