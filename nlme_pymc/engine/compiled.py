"""A model's compiled code, joined to one study's records."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from nlme_pymc.compiler.pointers import address, filled_record
from nlme_pymc.dynamics.generation import StructureGraph
from nlme_pymc.dynamics.plan import SolverPlan
from nlme_pymc.dynamics.schedule import schedule
from nlme_pymc.engine.densities import Case, compile_densities
from nlme_pymc.engine.endpoints import Endpoint, lay_out
from nlme_pymc.engine.kernels import likelihood
from nlme_pymc.engine.threads import Threads
from nlme_pymc.model.errors import Error
from nlme_pymc.model.events import TimeToEvent
from nlme_pymc.model.population import Population

# Relative error of one integration step, for estimation and for numbers that users read.
FITTING_TOLERANCE, REPORTING_TOLERANCE = 1e-5, 1e-9


class Table(NamedTuple):
    """By observation: the channels, and the log-likelihood. Each has a last axis with the value
    and then its derivatives in ``x``. ``failures`` holds each subject's solver failure, or 0."""

    channels: np.ndarray
    scores: np.ndarray
    failures: np.ndarray


class CompiledModel:
    """Evaluates subjects. It serves every population that has the same slots and segments.

    Another ``graph`` of the same parameters tabulates other outputs than the model's own.
    """

    def __init__(
        self,
        population: Population,
        cores: int | None = 1,
        tolerance: float = FITTING_TOLERANCE,
        graph: StructureGraph | None = None,
    ) -> None:
        self.model, self.data, self.threads = population.model, population.data, Threads(cores)
        self.size, self.n_parameters = population.size, len(self.model.parameters)
        self.n_structural = population.n_structural
        rows, names = self.data.observations, list(self.model.observations)
        self.subject = rows.subject.to_numpy()
        self.starts = np.searchsorted(self.subject, np.arange(self.data.n_subjects + 1))
        found = rows.endpoint.map({name: k for k, name in enumerate(names)})
        self.endpoint = found.fillna(0).to_numpy(int)
        self.graph = graph or self.model.trace.structure
        self._plan = self._make_plan(population, tolerance)
        self.values_plan = address(self._plan)

    @cached_property
    def endpoints(self) -> list[Endpoint]:
        return lay_out(self.model, self.data, self.endpoint, self.n_structural)

    @cached_property
    def normal_endpoints(self) -> list[Endpoint]:
        """Those with an independent normal residual error, with only their uncensored rows."""
        measured = self.data.observations.cens.to_numpy() == 0
        return [
            endpoint._replace(rows=endpoint.rows[measured[endpoint.rows]])
            for endpoint in self.endpoints
            if isinstance(endpoint.observation, Error)
            and endpoint.observation.is_normal
            and endpoint.link is None
        ]

    @cached_property
    def plan(self) -> int:
        """The plan's address, once it has the observation models too, which predictions skip."""
        rows = self.data.observations
        kinds, values = np.zeros(len(rows), int), np.zeros(len(rows))
        for _, observation, own, *_ in self.endpoints:
            kinds[own] = observation.kinds(rows.iloc[own])
            values[own] = observation.encode(rows.iloc[own])
        links = np.zeros((len(rows), 5))
        for endpoint in self.endpoints:
            if link := endpoint.link:
                endpoint.require_known_history(rows)
                back, value = endpoint.rows - link.rows, endpoint.linked_values(rows.dv.to_numpy())
                links[endpoint.rows] = np.transpose(
                    [back, link.exists, value, link.time, link.elapsed]
                )
        case, codes = pd.factorize(self.endpoint * (base := kinds.max() + 1) + kinds, sort=True)
        found = [divmod(code, base) for code in codes]
        names = list(self.model.observations)
        self._observations = np.column_stack([case, values, rows.limit, links])
        self._plan["observations"] = address(self._observations)
        cases = tuple(Case(names[k], int(kind)) for k, kind in found)
        self._plan["likelihood"] = compile_densities(self.model, cases)
        return self.values_plan

    def evaluate(
        self, x: np.ndarray, subjects: np.ndarray, segments: np.ndarray, *, structural: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Log-likelihoods and gradients at points of any shape; ``subjects`` broadcasts to it."""
        points = np.ascontiguousarray(x).reshape(-1, self.size)
        owners = np.array(np.broadcast_to(subjects, x.shape[:-1]), order="C").ravel()
        values, gradients = np.empty(len(points)), np.zeros(points.shape)
        arguments = (segments, owners, points, structural, values, gradients)
        self.threads.run(likelihood.evaluate, len(points), self.plan, *arguments)
        failed = ~np.isfinite(values)
        values[failed], gradients[failed] = -np.inf, 0.0
        return values.reshape(x.shape[:-1]), gradients.reshape(x.shape)

    def tabulate(
        self, x: np.ndarray, segments: np.ndarray, *, slopes: bool = True, scores: bool = False
    ) -> Table:
        """Every observation's channels, and its ``scores`` if asked, with one ``x`` a subject."""
        count, failures = len(self.subject), np.zeros(len(x))
        channels = np.full((count, self.graph.n_channels, 1 + self.n_structural * slopes), np.nan)
        totals, plan = (
            np.empty((count * scores, 1 + self.size)),
            self.plan if scores else self.values_plan,
        )
        arguments = (plan, segments, np.ascontiguousarray(x), channels, totals, failures)
        self.threads.run(likelihood.tabulate, len(x), *arguments)
        return Table(channels, totals, failures.astype(int))

    def by_subject(self, values: np.ndarray) -> np.ndarray:
        """Sum over each subject's observations."""
        return np.add.reduceat(values, self.starts[:-1], axis=0)

    def _make_plan(self, population: Population, tolerance: float) -> np.ndarray:
        graph, observations = self.graph, self.model.observations.values()
        hazard = any(state.tag.equation.is_clock for state in graph.system.integrated)
        hazard &= any(isinstance(observation, TimeToEvent) for observation in observations)
        events = schedule(graph.system, self.data, population.segments.of_record, from_zero=hazard)
        slot_parameters = np.array([slot.parameter for slot in population.slots], dtype=int)
        self._solver = SolverPlan(graph, *events, slot_parameters, tolerance)
        table_size = np.diff(self.starts).max() * graph.n_channels * (1 + self.n_structural)
        return filled_record(
            likelihood.PLAN,
            walk=self._solver.walk,
            solver=self._solver.address,
            starts=address(self.starts),
            n_parameters=self.n_parameters,
            n_slots=len(slot_parameters),
            n_sigmas=len(population.sigmas),
            n_channels=graph.n_channels,
            table_size=table_size,
            work_size=table_size + self._solver.work_size,
        )
