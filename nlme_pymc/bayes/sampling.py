"""The exact posterior, by the engine's own knowledge of each subject."""

import warnings
from collections.abc import Mapping
from itertools import islice
from typing import Any

import arviz as az
import numpy as np
import xarray as xr

from nlme_pymc.bayes.groups import Draws, posterior_groups
from nlme_pymc.bayes.hamiltonian import transitions
from nlme_pymc.bayes.hierarchy import Hierarchy, declare_hierarchy
from nlme_pymc.bayes.particles import Particles
from nlme_pymc.bayes.target import Posterior
from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.covariates.frem.result import Frem
from nlme_pymc.covariates.search.space import Candidates
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.inference.checks import ConvergenceWarning, EstimationError, check_counts
from nlme_pymc.inference.importance.objective import ImportanceSampler, Sampled
from nlme_pymc.inference.importance.proposal import Proposal
from nlme_pymc.inference.progress import progress
from nlme_pymc.inference.solution import Seed
from nlme_pymc.results.fit import Fit
from nlme_pymc.results.posterior import chain_doubts

# For each subject. More of them cost more, and make a step more like one on the marginal likelihood.
_POINTS = 6
# Over the root of the number of subjects, about the upper end of an omega's posterior, as a share of it.
_WIDENING = 3.0


def _particles(hierarchy: Hierarchy, cores: int | None, rng: np.random.Generator) -> Particles:
    guide = hierarchy.guide
    assert guide is not None
    population = hierarchy.by_class
    sampler = ImportanceSampler(population, CompiledModel(population, cores), rng, rng)
    theta = population.borrow(guide.population, guide.solution.theta)
    values, spreads = population.natural(theta), population.covariance.pivots
    factors = 1 + population.free[spreads] * _WIDENING / np.sqrt(population.study.n_subjects)

    def widened(proposal: Proposal, power: int) -> Sampled:
        wider = values.copy()
        wider[spreads] *= factors**power
        estimate = sampler.survey(population.nearest(dict(zip(population.names, wider))), proposal)
        for _ in range(2):
            estimate = sampler.at(estimate.theta, sampler.tuned(estimate)) or estimate
        state: Sampled = estimate.state
        return state

    # The proposals have to serve where the variances are largest, since that is where chains stick.
    near = widened(guide.solution.proposal, 1)
    return Particles(near, widened(near.proposal, 3).proposal)


def sample(
    source: Fit | Frem,
    *,
    priors: Mapping[str, Any] | None = None,
    select: Candidates | None = None,
    expected_relations: float | None = None,
    draws: int = 500,
    tune: int = 150,
    chains: int = 8,
    cores: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """The posterior of a fit's model or of a FREM, with the names and the priors of `to_pymc`.

    Parameters
    ----------
    priors, select, expected_relations
        As for `to_pymc`.
    draws, tune, chains
        The chains run in step, so more of them cost less than longer ones.
    """
    check_counts(draws=draws, tune=tune, chains=chains)
    if not isinstance(source, Fit | Frem):
        raise TypeError("nl.sample starts from a fit or a FREM. Pass nl.fit(model, data).")
    with double_precision():
        hierarchy = declare_hierarchy(
            source, None, priors, select, expected_relations, quiet=not progressbar
        )
    if not hierarchy.model.free_RVs:
        raise ValueError("Every number is fixed. For the subjects' draws, use fit.idata.")
    rng, kept, statistics = np.random.default_rng(random_seed), [], []
    with progress("Sampling", progressbar) as report, np.errstate(all="ignore"):
        points = _POINTS if len(hierarchy.population.random) else 1
        target = Posterior(hierarchy, _particles(hierarchy, cores, rng), chains, points, rng)
        start = target.at(target.start + target.scales * rng.uniform(-1, 1, target.start.shape))
        start = start.unless(start.log_density == -np.inf, target.at(target.start))
        steps = transitions(target, start, target.scales, tune, rng)
        for number, (state, latest) in enumerate(islice(steps, tune + draws), -tune):
            report(f"draw {number + 1}" if number >= 0 else "tuning")
            if number >= 0:
                if not np.isfinite(state.log_density).all():
                    raise EstimationError(
                        "A chain found no point with a posterior density. Check that the priors allow "
                        "values near the estimates."
                    )
                kept.append((state.position, *target.subjects(state)))
                statistics.append(latest)
        position, x, classes = (np.concatenate(np.stack(each, axis=1)) for each in zip(*kept))
        found = Draws(chains, target.split(position), x, classes)
        groups = posterior_groups(hierarchy, found, cores, rng)
    columns = {
        name: np.stack([each[name] for each in statistics], axis=1) for name in statistics[0]
    }
    idata = xr.DataTree.from_dict(groups | {"sample_stats": az.dict_to_dataset(columns)})
    if doubts := chain_doubts(idata, [variable.name for variable in hierarchy.model.free_RVs]):
        message = f"The chains have not converged: {doubts}. Raise draws= and tune=."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return idata
