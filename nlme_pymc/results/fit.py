"""A fit: the estimates, and everything that follows from them, computed when it is first asked for."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from nlme_pymc.data.display import html_view
from nlme_pymc.data.records import Data
from nlme_pymc.dynamics.composition import name_of
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.inference.estimator import Estimator
from nlme_pymc.inference.importance.cloud import Weighted, draw_cloud
from nlme_pymc.inference.importance.objective import ImportanceSampler
from nlme_pymc.inference.optima import AS_WELL, TWIN, with_twin
from nlme_pymc.inference.solution import LocalOptimum, Solution, Stream, generator
from nlme_pymc.inference.trust_region import Estimate
from nlme_pymc.model.distribution import PopulationDistribution
from nlme_pymc.model.mixture import for_estimation
from nlme_pymc.model.model import Model
from nlme_pymc.model.names import variable_name
from nlme_pymc.model.population import Population
from nlme_pymc.results.assessment import Assessment, UncertaintyMethod
from nlme_pymc.results.draws import conditional_draws
from nlme_pymc.results.fingerprint import fingerprint
from nlme_pymc.results.individuals import Individuals
from nlme_pymc.results.likelihood import Likelihood, Method, check_method, summarise
from nlme_pymc.results.linearization import (
    Linearization,
    require_linear,
)
from nlme_pymc.results.posterior import (
    central_theta,
    chain_doubts,
    require_same_subjects,
    sampled_values,
    with_sampled_terms,
)
from nlme_pymc.results.predictive import observation_groups
from nlme_pymc.results.saving import Saving
from nlme_pymc.results.uncertainty import Uncertainty


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Saving):
    """The result of ``nl.fit`` or ``nl.evaluate``.

    Attributes
    ----------
    start : Model
        The model as it was given, with its terms' references and levels taken from the data.
    data : Data
    posterior : DataTree or None
        The draws that it was given by `with_posterior`.
    """

    start: Model
    data: Data
    solution: Solution
    draws: int | None = None
    chains: int = 4
    cores: int | None = None
    posterior: xr.DataTree | None = None

    @classmethod
    def of(cls, estimator: Estimator, solution: Solution, **options: Any) -> Self:
        """A fit that keeps the estimator's population and study, so as not to build them again."""
        fit = cls(estimator.population.model, estimator.population.study, solution, **options)
        vars(fit).update(population=estimator.population, compiled=estimator.compiled)
        return fit

    @cached_property
    def model(self) -> Model:
        """The model, holding the estimates."""
        is_moved = self.solution.estimated or self.posterior is not None
        return self.population.model_at(self.solution.theta) if is_moved else self.start

    @property
    def estimates(self) -> pd.Series:
        """Every number of the model by flat name, fixed ones included."""
        return pd.Series(self.model.values, name="estimate", dtype=float).rename_axis("parameter")

    @property
    def converged(self) -> bool | None:
        """Whether the estimates are at a maximum of the likelihood; None if nothing was estimated."""
        return not self.solution.problem if self.solution.estimated else None

    @property
    def boundary(self) -> list[str]:
        """The numbers whose estimates are at the edge of their range, as a variance of 0 is."""
        return list(self.solution.boundary)

    @property
    def optima(self) -> pd.DataFrame:
        """The distinct optima that were found, this fit's first: -2LL, how many ``starts`` reached each,
        and the estimates. ``note`` marks a flip-flop twin, or says why a start did not converge."""
        found = self._optima
        table = pd.DataFrame(found).drop(columns="theta")
        values = self.population.natural(np.array([optimum.theta for optimum in found]))
        if self.start.priors:
            table.insert(1, "penalty", [self.population.penalty(each.theta) for each in found])
            table["minus2ll"] -= table.penalty
        return table.join(pd.DataFrame(values, columns=self.population.names)).rename_axis(
            "optimum"
        )

    @cached_property
    def _optima(self) -> list[LocalOptimum]:
        estimator = Estimator(
            self.population, self.compiled, self.random_seed, self.solution.precision
        )
        return with_twin(estimator, self.solution, lambda: self.approximation)

    @property
    def random_seed(self) -> int:
        return self.solution.seed

    @property
    def failed_solves(self) -> int:
        """Proposals that were rejected because the equations could not be solved there."""
        return self.solution.failed_solves

    def likelihood(self, method: Method = "importance") -> Likelihood:
        """-2LL, AIC, BIC and BICc, by ``"importance"`` sampling or by ``"linearization"``."""
        check_method(method)
        if method == "linearization":
            return summarise(
                self.population,
                method,
                self.linearization.minus2ll_by_subject,
                0.0,
                self.solution.penalty,
            )
        error = float(np.linalg.norm(self.solution.block_errors))
        return summarise(
            self.population,
            method,
            -2 * self.solution.log_likelihoods,
            error,
            self.solution.penalty,
        )

    def uncertainty(self, method: UncertaintyMethod | None = None) -> Uncertainty:
        """Standard errors, intervals, the estimates' correlations and what is unidentified.

        The default is ``"importance"``, the observed information of the exact likelihood; or
        ``"linearization"`` where that agrees with it. ``"sandwich"`` does not rely on the model's
        distributions. ``"profile"`` and ``"sir"`` follow the likelihood's own shape.
        """
        return self.assessment(method)

    @cached_property
    def assessment(self) -> Assessment:
        return Assessment(self)

    @property
    def standard_errors(self) -> pd.Series:
        return self.uncertainty().standard_errors

    @property
    def unidentified(self) -> list[str]:
        """The numbers that the data cannot determine, which therefore have no standard error."""
        return self.uncertainty().unidentified

    @property
    def modes(self) -> pd.DataFrame:
        """Each subject's most probable parameters and random effects: the EBEs.

        A parameter is at the subject's first record, without the occasions' effects. `table` has
        it at every record, and ``data.join`` of these columns follows it there too.
        """
        return self.individuals.modes.copy()

    @property
    def class_probabilities(self) -> pd.DataFrame:
        """In a mixture, each subject's probability of each level of the class, given its data."""
        if (latent := self.start.latent) is None:
            raise ValueError(
                "This model is no mixture. For one, give a parameter nl.latent('group')."
            )
        levels = pd.RangeIndex(1, latent.levels + 1, name=latent.column)
        return pd.DataFrame(
            self.solution.class_probabilities, self.data.subjects, levels, copy=True
        )

    def table(self, *names: str) -> pd.DataFrame:
        """Any parameters, outputs and columns at every record, with the subjects at their modes.

        Rows keep the index of their source rows, and begin with ``ID`` and ``TIME``. Parameters
        follow the covariates and the occasions. With no names, the table has all of them.
        """
        return self.individuals.table(names or [*self.start.parameters])

    @property
    def shrinkage(self) -> pd.Series:
        """``1 - sd(eta at the modes) / omega``, by parameter, and the same for each ``iov_<name>``."""
        return self.individuals.shrinkage

    def summary(
        self, *, ci_prob: float = 0.95, method: UncertaintyMethod | None = None
    ) -> pd.DataFrame:
        """Estimates, standard errors, relative errors (%), intervals and shrinkage (%)."""
        uncertainty, table = self.uncertainty(method), self.estimates.to_frame()
        table["se"] = uncertainty.standard_errors
        if uncertainty.relative_errors is not None:
            table["se_mc_error"] = uncertainty.mc_errors
        table["rse"] = 100 * table.se / table.estimate.abs()
        table = table.join(uncertainty.intervals(ci_prob))
        table["shrinkage"] = 100 * self.shrinkage.rename(
            {name: self.start.flat_name(name, "omega") for name in self.start.parameters}
        )
        notes = dict.fromkeys(self.model.fixed, "fixed") | dict.fromkeys(self.start.priors, "prior")
        notes |= dict.fromkeys(uncertainty.unidentified, "not identified")
        notes |= dict.fromkeys(self.boundary, "at boundary")
        return table.assign(note=[notes.get(name, "") for name in table.index])

    def predictions(self) -> pd.DataFrame:
        """One row for each observation, in file order, indexed by its source row.

        ``IPRED`` and ``IWRES`` are at the conditional modes, and ``TAD`` is the time after dose.
        ``CWRES`` needs a model that can be linearised, and ``IWRES`` a residual error and an
        uncensored row; elsewhere they are NaN.
        """
        return self._predictions.copy()

    @cached_property
    def _predictions(self) -> pd.DataFrame:
        return self.individuals.predictions(generator(self.random_seed, Stream.SIMULATION))

    @cached_property
    def history(self) -> pd.DataFrame:
        """The estimates at the start, after each SAEM iteration and after each finishing round."""
        values = self.population.natural(self.solution.history)
        return pd.DataFrame(values, columns=self.population.names).rename_axis("iteration")

    @cached_property
    def idata(self) -> xr.DataTree:
        """Conditional draws given the estimates, in ``posterior``; the rest in other groups."""
        if self.posterior is not None:
            return self.posterior
        groups, x = self.main_groups, self._conditional[1]
        taken = {*map(str, groups["observed_data"].variables), "observation", "chain", "draw"}
        names = {name: variable_name(name, taken) for name in self.start.observations}
        individuals, rng = self.individuals, generator(self.solution.seed, Stream.DRAWS, 1)
        table = individuals.distribution.segments
        segments = np.broadcast_to(table, (*x.shape[:2], *table.shape))
        found = observation_groups(individuals.compiled, x, segments, names, rng)
        found["observed_data"] = found["observed_data"].assign_coords(
            groups["observed_data"].variables
        )
        return xr.DataTree.from_dict(groups | found)

    @property
    def main_groups(self) -> dict[str, xr.Dataset]:
        """Those of `idata` that a file holds. The others follow from them, and are far larger."""
        if self.posterior is not None:
            groups = {name: node.to_dataset() for name, node in self.posterior.children.items()}
            return {
                k: groups[k] for k in ("posterior", "sample_stats", "observed_data") if k in groups
            }
        rows = self.data.observations
        observed = rows[["dv", "time", "endpoint"]].assign(subject=self.data.subjects[rows.subject])
        tables = {
            "estimates": self.summary(),
            "conditional_modes": self.modes,
            "saem_history": self.history,
            "observed_data": observed.reset_index(names="row").rename_axis("observation"),
        }
        if self.start.latent:
            tables["class_probabilities"] = self.class_probabilities.rename(columns=str)
        return self.conditional_groups | {name: as_dataset(t) for name, t in tables.items()}

    @property
    def conditional_groups(self) -> dict[str, xr.Dataset]:
        return self._conditional[0]

    @cached_property
    def _conditional(self) -> tuple[dict[str, xr.Dataset], np.ndarray]:
        count = self.draws or (250 if self.data.n_subjects <= 1000 else 50)
        rng, cloud = generator(self.solution.seed, Stream.DRAWS), self.cloud(4, count * self.chains)
        return conditional_draws(
            self.population, self.compiled, self.solution.theta, cloud, count, self.chains, rng
        )

    def with_posterior(self, idata: xr.DataTree) -> Self:
        """The result that the draws of ``nl.sample`` or ``pm.sample`` give: its estimates are their
        medians, and its intervals, predictive checks and simulations come from them."""
        population = for_estimation(with_sampled_terms(self.start, idata), self.data)
        require_same_subjects(idata, self.data)
        values = sampled_values(idata, population)
        middle = population.under(population.model_at(central_theta(values, population)))
        estimator = Estimator(
            middle, CompiledModel(middle, self.cores), self.random_seed, self.solution.precision
        )
        solution = estimator.evaluate(generator(self.random_seed, Stream.SEARCH))
        return replace(self, start=population.model, solution=solution, posterior=idata)

    @cached_property
    def population(self) -> Population:
        return for_estimation(self.start, self.data)

    @cached_property
    def distribution(self) -> PopulationDistribution:
        return self.population.distribution(self.solution.theta)

    @cached_property
    def compiled(self) -> CompiledModel:
        return CompiledModel(self.population, self.cores)

    @cached_property
    def individuals(self) -> Individuals:
        return Individuals.of(self.population, self.compiled, self.solution)

    @cached_property
    def fingerprint(self) -> np.ndarray:
        return fingerprint(self.population, self.distribution, *self.solution.proposal.main)

    def sampler(self) -> ImportanceSampler:
        rng, precision = (
            generator(self.random_seed, Stream.POINTS, 1),
            max(self.solution.precision, 1),
        )
        return ImportanceSampler(self.population, self.compiled, rng, rng, precision)

    def cloud(self, thinning: int, least: int = 0) -> Weighted:
        """A fraction of the usual importance points, or ``least`` a subject, at the estimates."""
        sampler, proposal = self.sampler(), self.solution.proposal
        size = max(sampler.thinned(thinning, proposal), least)
        return draw_cloud(self.compiled, self.distribution, proposal, size, sampler.rng)

    @cached_property
    def approximation(self) -> Estimate:
        """The likelihood around the estimates, from which related models are scored."""
        return self.sampler().survey(self.solution.theta, self.solution.proposal)

    @property
    def linearization(self) -> Linearization:
        require_linear(self.population)
        return self.individuals.linearization

    @property
    def verdict(self) -> str:
        if self.posterior is not None:
            doubt = chain_doubts(self.posterior, [*map(variable_name, self.uncertainty().names)])
            return f"NOT CONVERGED: {doubt}" if doubt else "at the posterior's medians"
        if self.converged is None:
            return "evaluated at the model's own values"
        return "converged" if self.converged else f"NOT CONVERGED: {self.solution.problem}"

    def __getstate__(self) -> dict[str, Any]:
        # The study holds addresses, which mean nothing in another process.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def headlines(self) -> list[str]:
        likelihood, uncertainty = self.likelihood(), self.uncertainty()
        noise = (uncertainty.mc_errors / uncertainty.standard_errors).max()
        lines = [
            f"{name_of(self.start.structure)} on {self.data.n_subjects} subjects and "
            f"{self.data.n_observations} observations: {self.verdict}",
            f"-2LL {likelihood.minus2ll:.2f} (Monte Carlo error {likelihood.mc_error:.2f}), "
            f"AIC {likelihood.aic:.2f}, BIC {likelihood.bic:.2f}, BICc {likelihood.bicc:.2f}",
            f"Standard errors and 95% intervals by {uncertainty.method}"
            f"{f', with Monte Carlo errors up to {noise:.0%}' * bool(noise > 0)}; "
            f"condition number {uncertainty.condition_number:.3g}",
        ]
        if note := getattr(self.start.structure, "note", ""):
            lines.append(note)
        if self.start.priors:
            lines.append(
                f"Priors on {', '.join(self.start.priors)} add a penalty of {likelihood.penalty:.2f}, "
                "which is not in -2LL. The estimates minimise the sum"
            )
        if self.boundary:
            lines.append(f"At a boundary: {', '.join(self.boundary)}")
        if rivals := [o for o in self._optima[1:] if o.minus2ll < self.solution.minus2ll + AS_WELL]:
            rival = f"The {TWIN}" if rivals[0].note == TWIN else "Another optimum"
            how = "better" if rivals[0].minus2ll < self.solution.minus2ll - AS_WELL else "as well"
            value = rivals[0].minus2ll - self.population.penalty(rivals[0].theta)
            lines.append(f"{rival} fits {how}, with -2LL {value:.2f}: see fit.optima")
        changing = {
            c for c in self.start.regressors if self.data.varies(c)
        } | self.population.segments.varying
        if changing:
            lines.append(f"Carried {self.data.carry} between rows: {', '.join(sorted(changing))}")
        if self.failed_solves:
            lines.append(f"{self.failed_solves} proposals were rejected as unsolvable")
        return lines

    def __repr__(self) -> str:
        table = self.summary().drop(columns="se_mc_error", errors="ignore")
        formats = dict.fromkeys(["estimate", "se", "lower", "upper"], "{:.4g}".format)
        formats |= dict.fromkeys(["rse", "shrinkage"], "{:.0f}%".format)
        text = table.loc[:, (table != "").any()].to_string(
            formatters=formats, na_rep="", index_names=False
        )
        return "\n".join([*self.headlines, text])

    def _repr_html_(self) -> str:
        return html_view(self.headlines, self.summary())


def as_dataset(table: pd.DataFrame) -> xr.Dataset:
    """A table with plain NumPy columns, which every netCDF engine can write."""
    dim = str(table.index.name)
    columns = {variable_name(name, [dim]): (dim, table[name].to_numpy()) for name in table}
    return xr.Dataset(columns, {dim: table.index.to_numpy()})
