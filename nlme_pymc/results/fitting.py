"""The calls that users make to estimate a model."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from nlme_pymc.data.records import Data
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.inference.checks import (
    ConvergenceWarning,
    EstimationError,
    check_counts,
    require_estimable,
)
from nlme_pymc.inference.deadline import Deadline
from nlme_pymc.inference.estimator import MAX_ITERATIONS, Estimator
from nlme_pymc.inference.guessing import with_guesses
from nlme_pymc.inference.jumps import refuse_jumps
from nlme_pymc.inference.optima import best_optimum
from nlme_pymc.inference.progress import progress
from nlme_pymc.inference.solution import Seed, Stream, generator, whole_seed
from nlme_pymc.model.distribution import rows_of
from nlme_pymc.model.endpoints import observed_by
from nlme_pymc.model.mixture import for_estimation
from nlme_pymc.model.model import Model
from nlme_pymc.results.fit import Fit
from nlme_pymc.splitting.assembly import as_model

# A resample's Monte Carlo error need only be small beside the spread between resamples.
_RESAMPLE_PRECISION = 0.25


def fit(
    model: Model | pm.Model,
    data: Data,
    *,
    draws: int | None = None,
    chains: int = 4,
    starts: int = 1,
    max_iterations: int = MAX_ITERATIONS,
    max_seconds: float | None = None,
    precision: int = 1,
    cores: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Fit:
    """Estimate a model by maximum likelihood: SAEM, finished by importance sampling.

    A ``pm.Model`` is taken as by `from_pymc`. With priors, the estimates are the posterior's mode.

    Parameters
    ----------
    draws, chains
        The conditional draws in ``fit.idata``: by default 4 chains of 250, or of 50 beyond 1,000
        subjects. They are made when first asked for.
    starts
        How many fits to run: one from the model's values, and the rest from typical values that are
        scattered ever more widely. The best is returned, and ``fit.optima`` lists those that differ.
    max_seconds
        Stop after about this long, as Ctrl-C does, with the best so far.
    max_iterations
        The budget for SAEM's exploration. That of the finish grows with it.
    precision
        A factor on the number of importance points; 4 at least halves the Monte Carlo error.
    cores
        Threads to use; all by default. The result for a seed is the same for any number.
    """
    check_counts(
        draws=draws,
        chains=chains,
        starts=starts,
        max_iterations=max_iterations,
        precision=precision,
    )
    model = as_model(model, data)
    data, seed = observed_by(model, data), whole_seed(random_seed)
    population = for_estimation(with_guesses(model, data), data)
    require_estimable(population)
    with (
        progress("Fitting", progressbar) as report,
        (deadline := Deadline(report, max_seconds)).catching_interrupts(),
    ):
        estimator = Estimator(
            population, CompiledModel(population, cores), seed, precision, deadline
        )
        refuse_jumps(population, estimator.compiled)
        solution = best_optimum(estimator, starts, max_iterations, generator(seed, Stream.SEARCH))
    if solution.problem:
        remedy = f"Try nl.fit(fit.model, data, precision={4 * precision})."
        if deadline.reason:
            solution, remedy = (
                replace(solution, problem=deadline.reason),
                "nl.fit(fit.model, data) goes on from there.",
            )
        message = f"The fit did not converge: {solution.problem}. {remedy}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    elif deadline.reason:
        message = f"The fit converged, but was {deadline.reason} before its other work was done."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return Fit.of(estimator, solution, draws=draws, chains=chains, cores=cores)


def evaluate(
    model: Model | pm.Model,
    data: Data,
    *,
    draws: int | None = None,
    chains: int = 4,
    precision: int = 1,
    cores: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Fit:
    """A fit at the model's own values, with nothing estimated. The options are those of `fit`."""
    check_counts(draws=draws, chains=chains, precision=precision)
    model = as_model(model, data)
    population, seed = for_estimation(model, observed_by(model, data)), whole_seed(random_seed)
    with progress("Evaluating", progressbar) as report:
        estimator = Estimator(
            population, CompiledModel(population, cores), seed, precision, Deadline(report)
        )
        refuse_jumps(population, estimator.compiled)
        solution = estimator.evaluate(generator(seed, Stream.SEARCH))
    return Fit.of(estimator, solution, draws=draws, chains=chains, cores=cores)


def sample_conditional(model: Model, data: Data, **options: Any) -> xr.DataTree:
    """Draw the parameters of new subjects, given their data and a model such as ``fit.model``.

    The options are those of `evaluate`.
    """
    return xr.DataTree.from_dict(evaluate(model, data, **options).conditional_groups)


def refit_resample(fit: Fit, subjects: np.ndarray, cores: int | None) -> Fit:
    """The fit carried over to the subjects at these positions, by the finish alone."""
    population = for_estimation(fit.start, fit.data.resample(subjects))
    require_estimable(population)
    if population.random_labels != fit.population.random_labels:
        raise EstimationError(
            "The resample lacks the last occasion. Join a covariate that holds each subject's "
            "number of occasions, and name it in stratify=."
        )
    rng = np.random.default_rng([fit.random_seed, *subjects])
    estimator = Estimator(
        population, CompiledModel(population, cores), whole_seed(rng), _RESAMPLE_PRECISION
    )
    proposal = fit.solution.proposal.take(rows_of(subjects, population.n_classes))
    solution = estimator.finish(fit.solution.theta, proposal, rng)
    return replace(fit, data=population.study, solution=solution, posterior=None)
