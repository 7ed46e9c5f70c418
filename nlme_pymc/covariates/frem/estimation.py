"""The calls that users make to estimate a FREM, or its fixed-effects counterpart."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from nlme_pymc.covariates.frem.covariates import Covariates, gather
from nlme_pymc.covariates.frem.normal import (
    Completion,
    Normal,
    complete_covariates,
    estimate_normal,
    sampling_draws,
)
from nlme_pymc.covariates.frem.population import JointPopulation, full_model
from nlme_pymc.covariates.frem.result import Frem, JointEstimate
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.inference.deadline import Deadline
from nlme_pymc.inference.estimator import Estimator
from nlme_pymc.inference.progress import progress
from nlme_pymc.inference.solution import Seed, Stream, generator, whole_seed
from nlme_pymc.inference.surrogate import Surrogate
from nlme_pymc.model.model import Model
from nlme_pymc.model.terms import Term
from nlme_pymc.results import fitting
from nlme_pymc.results.assessment import UncertaintyMethod
from nlme_pymc.results.fit import Fit

_ALTERNATIONS = 25


def prepare(
    fit: Fit, covariates: Term | Iterable[Term], parameters: Sequence[str] | None,
    time_varying: str, errors: Mapping[str, float] | None,
) -> tuple[Model, Covariates, list[str]]:  # fmt: skip
    if not isinstance(fit, Fit):
        raise TypeError("This starts from a fit of the base model: nl.fit(model, data).")
    if fit.start.latent:
        raise ValueError(
            "FREM is one joint normal, which a mixture is not. Use a search, or fit the model "
            "without its latent class."
        )
    table = gather(fit.data, covariates, time_varying, {} if errors is None else dict(errors))
    if len(table.owners) + 2 > fit.data.n_subjects:
        raise ValueError(
            f"{len(table.owners)} covariates are too many for {fit.data.n_subjects} subjects."
        )
    for column, reason in table.skipped.items():
        warnings.warn(f"{column} is left out: {reason}.", stacklevel=3)
    for names in table.collinear:
        message = (
            f"{', '.join(names)} are collinear. Each has its own effect alone, but not together."
        )
        warnings.warn(message, stacklevel=3)
    model, chosen = full_model(fit.start, table, parameters)
    return model, table, chosen


def _alternate(joint: Fit) -> tuple[Normal, Completion, np.ndarray]:
    """Let the observations speak about the missing covariates: EM for their distribution, on the
    surrogate. Gives that, what it says of each subject alone, and theta."""
    population, theta, near = joint.population, joint.solution.theta, joint.approximation
    assert isinstance(population, JointPopulation)
    table, surrogate = (
        population.covariates,
        Surrogate.at_optimum(population, theta, near.expansion),
    )
    expansion, last = near.expansion, np.inf
    for _ in range(_ALTERNATIONS):
        normal = population.informed(theta, expansion).moments()
        completion = complete_covariates(
            normal, table.values[:, table.kept], table.noise[table.kept]
        )
        population = population.given(completion)
        theta, expansion, _ = optimum = surrogate.optimum(population, theta)
        if last - (total := surrogate.change(population, optimum) + completion.minus2ll) < 2e-3:
            break
        last = total
    return normal, completion, theta


def _joint(population: JointPopulation, theta: np.ndarray, covariates: Normal) -> Normal:
    """Over the parameters and every column, from theta and the kept columns' distribution."""
    rows = population.rows
    residual = population.covariance.matrix(theta)[..., rows[:, None], rows]
    intercepts = np.broadcast_arrays(*population.intercepts(theta), theta[..., 0])
    intercept = np.stack([intercepts[k] for k in population.entries], axis=-1)
    joint = covariates.behind(intercept, theta[..., population.slope_places], residual)
    return population.covariates.with_dependent_columns(joint)


def _refuse_confounded(population: JointPopulation, unidentified: list[str]) -> None:
    """The equations may hold a covariate's effect already, in a form that only the likelihood shows."""
    model = population.model
    read = {getattr(model.columns.get(column), "source", column) for column in model.regressors}
    for effect in population.effects:
        names = {population.names[k] for k in effect.places}
        if effect.term.column in read and not names.isdisjoint(unidentified):
            raise ValueError(
                f"The model's equations already estimate an effect of {effect.term.column}, so FREM "
                "could not tell the two apart. Fix its coefficient, or leave that covariate out."
            )


def frem(
    fit: Fit,
    covariates: Term | Iterable[Term],
    *,
    parameters: Sequence[str] | None = None,
    time_varying: Literal["baseline", "mean"] = "baseline",
    errors: Mapping[str, float] | None = None,
    draws: int = 1000,
    method: UncertaintyMethod = "importance",
    cores: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Frem:
    """Estimate the full random effects model: one joint normal over parameters and covariates.

    Observed covariates are conditioned on exactly, and missing ones are integrated out.

    Parameters
    ----------
    covariates
        Terms. On a log-normal parameter ``nl.linear`` gives the exponential relation and
        ``nl.power`` the power; on a normal one, the linear and the log-linear.
    parameters
        Those that join the covariates. The default is all that have a random effect.
    time_varying
        Which value of a changing covariate to use, where its term does not say.
    errors
        Known standard deviations of measurement, by column, on the scale of the term.
    draws, method
        Every interval comes from so many draws of the estimates' sampling distribution, which is found
        by ``"importance"``, ``"sandwich"``, ``"profile"`` or ``"sir"``, as for a fit.
    """
    fitting.check_counts(draws=draws)
    if method not in (exact := ("importance", "sandwich", "profile", "sir")):
        raise ValueError(f"A FREM's method is one of {', '.join(exact)}, not {method!r}.")
    model, table, chosen = prepare(fit, covariates, parameters, time_varying, errors)
    observed, seed = (table.values[:, table.kept], table.noise[table.kept]), whole_seed(random_seed)
    normal = estimate_normal(*observed)
    completion, rng = complete_covariates(normal, *observed), generator(seed, Stream.SEARCH)
    population = JointPopulation(model, table, chosen).given(completion)
    theta = population.within_priors(
        population.unconstrained(population.model.values | fit.model.values)
    )
    with progress("FREM", progressbar) as report:
        compiled = CompiledModel(population, fit.cores if cores is None else cores)
        estimator = Estimator(population, compiled, seed, fit.solution.precision, Deadline(report))
        # A converged base fit has found every subject already, and that is all that SAEM is for.
        proposal, centres = fit.solution.proposal, fit.distribution.centres
        solution = estimator.finish(theta, proposal, rng, centres) if fit.converged else None
        if solution is None or solution.problem:
            solution = estimator.estimate(rng, theta=theta)
        joint = Fit.of(estimator, solution)
        if population.completion is not None:
            normal, completion, theta = _alternate(joint)
            estimator.population = population = population.given(completion)
            solution = estimator.finish(theta, solution.proposal, rng, joint.distribution.centres)
            joint = Fit.of(estimator, solution)
            completion = population.informed(solution.theta, joint.approximation.expansion)
    if solution.problem:
        message = f"The FREM did not converge: {solution.problem}."
        warnings.warn(message, fitting.ConvergenceWarning, stacklevel=2)
    uncertainty = joint.uncertainty(method)
    _refuse_confounded(population, uncertainty.unidentified)
    thetas = uncertainty.draw(draws, rng)
    reliability = normal.covariance.diagonal() / (normal.covariance.diagonal() + observed[1])
    counts = (~np.isnan(observed[0])).sum(axis=0) * reliability**2
    estimate = JointEstimate(
        _joint(population, solution.theta, normal),
        _joint(population, thetas, sampling_draws(normal, counts, draws, rng)),
        completion.means @ table.spanning[:, :-1].T + table.spanning[:, -1],
        np.sqrt(
            abs(np.vecdot(table.spanning[:, :-1] @ completion.covariances, table.spanning[:, :-1]))
        ),
        population.natural(solution.theta),
        population.natural(thetas),
        np.isin(population.names, uncertainty.unidentified),
        -2 * float(solution.log_likelihoods.sum()),
        float(np.linalg.norm(solution.block_errors)),
        completion.minus2ll,
        solution.problem,
        seed,
    )
    return Frem(model, table, chosen, estimate)


def ffem(
    fit: Fit,
    covariates: Term | Iterable[Term],
    *,
    parameters: Sequence[str] | None = None,
    time_varying: Literal["baseline", "mean"] = "baseline",
    **options: Any,
) -> Fit:
    """Fit the full fixed-effects model: every covariate on every parameter, and one full block.

    A missing covariate needs ``fill=`` in its term. The other options are those of `fit`.
    """
    model = prepare(fit, covariates, parameters, time_varying, None)[0]
    result = fitting.fit(model.with_values(**fit.model.values), fit.data, **options)
    return replace(result, start=model)
