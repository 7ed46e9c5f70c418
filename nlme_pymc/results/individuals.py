"""A fit's subjects at their conditional modes, and in a mixture in their most probable classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from nlme_pymc.data.joining import with_courses
from nlme_pymc.dynamics.schedule import time_after_dose
from nlme_pymc.engine.compiled import REPORTING_TOLERANCE, CompiledModel
from nlme_pymc.inference.importance.proposal import Proposal
from nlme_pymc.inference.modes import conditional_modes
from nlme_pymc.inference.solution import Solution
from nlme_pymc.model.distribution import PopulationDistribution
from nlme_pymc.model.individual import by_record
from nlme_pymc.model.population import Population
from nlme_pymc.results import residuals
from nlme_pymc.results.draws import individual_values
from nlme_pymc.results.linearization import Linearization, obstacle
from nlme_pymc.results.npde import npde
from nlme_pymc.results.prediction import expected_values, labelled_rows, typical_values
from nlme_pymc.results.tabulation import record_table


@dataclass(frozen=True, eq=False)
class Individuals:
    """``population`` has a row for each subject, and ``rows`` says which of the solution's that is."""

    population: Population
    compiled: CompiledModel
    solution: Solution
    rows: np.ndarray

    @classmethod
    def of(
        cls, population: Population, compiled: CompiledModel, solution: Solution
    ) -> "Individuals":
        rows = np.arange(population.study.n_subjects) * population.n_classes
        if solution.class_probabilities is None:
            return cls(population, compiled, solution, rows)
        classes = solution.class_probabilities.argmax(axis=1)
        assigned = Population(population.model, population.study).assigned(classes)
        return cls(
            assigned, CompiledModel(assigned, compiled.threads.cores), solution, rows + classes
        )

    @cached_property
    def distribution(self) -> PopulationDistribution:
        return self.population.distribution(self.solution.theta)

    @cached_property
    def proposal(self) -> Proposal:
        return self.solution.proposal.take(self.rows)

    @cached_property
    def positions(self) -> np.ndarray:
        return conditional_modes(self.compiled, self.distribution, self.proposal)

    @property
    def x(self) -> np.ndarray:
        return self.distribution.complete(self.positions)

    @cached_property
    def linearization(self) -> Linearization:
        return Linearization(self.population, self.compiled, self.solution.theta, self.positions)

    @cached_property
    def _values(self) -> dict[str, np.ndarray]:
        values = individual_values(self.population, self.solution.theta, self.positions)
        if latent := self.population.model.latent:
            values.setdefault(latent.column, self.rows % latent.levels + 1)
        return values

    @cached_property
    def modes(self) -> pd.DataFrame:
        columns: dict[str, np.ndarray] = {}
        for name, values in self._values.items():
            if values.ndim == 2:
                columns |= {f"{name}_{k + 1}": column for k, column in enumerate(values.T)}
            else:
                columns[name] = values
        data, courses = (
            self.population.data,
            by_record(self.population, self.solution.theta, self.x),
        )
        return with_courses(pd.DataFrame(columns, data.subjects), data, courses)

    def table(self, names: Sequence[str]) -> pd.DataFrame:
        theta, subject = self.solution.theta, self.population.data.records.subject
        individual = {name: column.to_numpy()[subject] for name, column in self.modes.items()}
        individual |= by_record(self.population, theta, self.x)
        return record_table(self.population, theta, self.x, individual, names)

    @property
    def shrinkage(self) -> pd.Series:
        model, records = self.population.model_at(self.solution.theta), self.population.data.records
        omegas = {name: p.omega for name, p in model.parameters.items() if p.omega > 0}
        values = {name: 1 - self.modes[f"eta_{name}"].std() / omegas[name] for name in omegas}
        for name, parameter in model.parameters.items():
            if parameter.iov > 0:
                own, last = self._values[f"kappa_{name}"], records.groupby("subject").occasion.max()
                own = own[np.arange(own.shape[1]) <= last.to_numpy()[:, None]]
                values[model.flat_name(name, "iov")] = 1 - own.std(ddof=1) / parameter.iov
        return pd.Series(values, name="shrinkage", dtype=float)

    def predictions(self, rng: np.random.Generator) -> pd.DataFrame:
        population, distribution = self.population, self.distribution
        compiled = CompiledModel(population, self.compiled.threads.cores, REPORTING_TOLERANCE)
        # PRED and NPDE know nothing of a subject's own data, and so nothing of its class.
        anyone = distribution
        if population.model.latent:
            anyone = Population(population.model, population.data).distribution(self.solution.theta)
        table = labelled_rows(compiled).assign(
            TAD=time_after_dose(population.data),
            PRED=typical_values(compiled, anyone),
            IPRED=expected_values(compiled, self.x, distribution.segments),
            IWRES=residuals.individual_residuals(compiled, self.x, distribution.segments),
            CWRES=np.nan,
        )
        if not obstacle(population):
            table["CWRES"] = residuals.conditional_residuals(
                self.linearization, compiled.subject, population.random, distribution.covariance
            )
        can_rank = all(each.can_be_drawn for each in population.model.observations.values())
        return table.assign(NPDE=npde(self.compiled, anyone, rng) if can_rank else np.nan)
