"""The solver, set up for one structure and one study's events."""

import numpy as np
from pytensor.graph.traversal import ancestors

from nlme_pymc.compiler.deferred import Deferred
from nlme_pymc.compiler.pointers import address, filled_record
from nlme_pymc.dynamics.generation import CompiledStructure, StructureGraph, compile_structure
from nlme_pymc.dynamics.settling import refuse_ambiguous_states
from nlme_pymc.dynamics.solver import layout
from nlme_pymc.dynamics.solver.layout import DOSE, OBSERVE, PASS, RESET, SETTLE
from nlme_pymc.dynamics.solver.releases import SERIES_LENGTH, compile_releases
from nlme_pymc.dynamics.solver.subject import compile_solver, compile_stiff_step, compile_walk


def _lag_can_change(graph: StructureGraph, slot_parameters: np.ndarray) -> bool:
    changing = {*graph.regressors, *(graph.phi[k] for k in slot_parameters)}
    read = set(ancestors([route.lag for _, route in graph.system.routes]))
    read.update(ancestors([value for name, value in graph.parameters.items() if name in read]))
    return not changing.isdisjoint(read)


def _unfolded(events: np.ndarray, trains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The doses of ``trains`` one by one, and the position that each event had."""
    counts = np.where(trains, events["repeats"], 1)
    source = np.repeat(np.arange(len(events)), counts)
    events = events[source]
    events["time"] += events["interval"] * (
        np.arange(len(source)) - (counts.cumsum() - counts)[source]
    )
    events["repeats"][trains[source]] = 0
    return events, source


def _in_one_segment_each(events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split events so that each, and the way to it, has the covariates of its ``own`` segment.

    The parts are the way there, a steady state, the event itself, and a dose's arrival.
    """
    is_dose = events["kind"] == DOSE
    wanted = [events["kind"] != RESET, events["steady"] > 0, np.ones(len(events), bool), is_dose]
    source, part = np.nonzero(np.column_stack(wanted))
    parts = events[source]
    acting = np.where(parts["kind"] == DOSE, parts["declared"], parts["own"])
    parts["own"] = np.choose(part, [parts["span"], parts["own"], acting, parts["own"]])
    parts["kind"] = np.choose(part, [PASS, SETTLE, parts["kind"], PASS])
    after = np.roll(parts, -1)
    covered = (after["own"] == parts["own"]) & (after["kind"] != SETTLE) | (after["kind"] == RESET)
    needed = (parts["kind"] != PASS) | ~covered
    return parts[needed], source[needed]


class SolverPlan:
    """``address`` is what ``walk`` takes first. It is valid for as long as this object lives.

    Parameters
    ----------
    events, starts
        A schedule: the events, and where each subject's begin.
    slot_parameters
        The entry of ``phi`` that each slot acts on.
    """

    def __init__(
        self, graph: StructureGraph, events: np.ndarray, starts: np.ndarray,
        slot_parameters: np.ndarray, tolerance: float,
    ) -> None:  # fmt: skip
        system, compiled = graph.system, compile_structure(graph)
        steady = np.add.reduceat(events["steady"] > 0, starts[:-1], dtype=int)
        if steady.any():
            refuse_ambiguous_states(system)
        doses = np.add.reduceat((events["kind"] == DOSE) + events["repeats"], starts[:-1])
        observations = np.add.reduceat(events["kind"] == OBSERVE, starts[:-1], dtype=int)
        if not _lag_can_change(graph, slot_parameters):
            events["declared"] = events["own"]
        trains = (events["repeats"] > 0) & (events["declared"] != events["own"])
        events, unfolded_from = _unfolded(events, trains)
        events, split_from = _in_one_segment_each(events)
        self._tables = {
            "events": events,
            "starts": np.searchsorted(unfolded_from[split_from], starts),
            "targets": np.array([target for target, _ in system.routes], dtype=int),
            "held": np.array(compiled.held, dtype=int),
            "slot_parameters": slot_parameters,
            "profiles": np.array(compiled.profiles, dtype=int),
            "is_amount": np.array([x.tag.reading.is_amount for x in system.last_doses], dtype=int),
        }
        parts = compile_solver(
            compiled.shape,
            watches=compiled.n_switches > 0,
            steady=bool(steady.any()),
            trains=bool(events["repeats"].any()),
        )
        parts |= compile_releases() if system.flows else {}
        plan = self._plan = filled_record(
            layout.PLAN,
            **{name: address(table) for name, table in self._tables.items()},
            **parts | compiled.functions | compiled.shape._asdict(),
            n_routes=len(system.routes),
            n_coefficients=compiled.n_coefficients,
            n_regressors=len(graph.regressors),
            n_slots=len(slot_parameters),
            n_channels=graph.n_channels,
            n_clocks=sum(state.tag.equation.is_clock for state in system.integrated),
            n_switches=compiled.n_switches,
            most_pending=len(system.routes) * (doses + steady * (layout.MAX_OVERLAP + 3)).max(),
            n_last=len(system.last_doses),
            n_profiles=len(system.flows),
            first_profile=compiled.first_profile,
            most_releases=len(system.flows) * (doses + steady * SERIES_LENGTH).max(),
            most_observations=observations.max(),
            follows_peak=graph.followed is not None,
            timed=compiled.timed,
            tolerance=tolerance,
        )
        self._defer_stiff_step(compiled)
        self.walk, self.address = compile_walk(), address(plan)
        self.work_size = layout.work_size(plan)

    def _defer_stiff_step(self, compiled: CompiledStructure) -> None:
        plan = self._plan

        def prepare_for_stiffness() -> None:
            plan["linearization"] = compiled.linearization
            plan["stiff_step"] = compile_stiff_step(compiled.shape)

        self._deferred = Deferred(prepare_for_stiffness)
        plan["compile_stiff_step"] = self._deferred.address
