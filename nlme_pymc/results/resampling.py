"""The bootstrap, and each subject's influence."""

import warnings
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np
import pandas as pd

from nlme_pymc.data.strata import strata_of
from nlme_pymc.inference.checks import (
    NUMERICAL_FAILURES,
    ConvergenceWarning,
    check_counts,
    interval_ends,
)
from nlme_pymc.inference.progress import progress
from nlme_pymc.inference.solution import Seed, Stream, generator, whole_seed
from nlme_pymc.inference.surrogate import Surrogate
from nlme_pymc.inference.workers import Workers, cores_for_each
from nlme_pymc.results.fit import Fit
from nlme_pymc.results.fitting import refit_resample
from nlme_pymc.results.saving import Saving
from nlme_pymc.results.uncertainty import Sampled, Uncertainty

_BATCH = 5
_MOST_CLIMBED = 100


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Saving):
    """``estimates`` has a row for each resample that converged, and ``failures`` the others' causes."""

    fit: Fit
    estimates: pd.DataFrame
    failures: pd.Series

    def uncertainty(self) -> Uncertainty:
        """The resamples' estimates as a distribution, which simulations can draw from."""
        population = self.fit.population
        if len(self.estimates) < 2:
            raise ValueError(
                "Fewer than two resamples converged. Run the bootstrap with more draws."
            )
        thetas = np.array([population.nearest(row) for row in self.estimates.to_dict("records")])
        size = population.free.sum()
        like = Uncertainty(
            "", population, self.fit.solution.theta, np.eye(size), np.zeros(size, bool)
        )
        return Sampled.of("bootstrap", like, thetas, len(thetas))

    def summary(self, *, ci_prob: float = 0.95) -> pd.DataFrame:
        """The fit's estimates, with the resamples' median, standard deviation and percentiles."""
        lower, upper, median = map(self.estimates.quantile, [*interval_ends(ci_prob), 0.5])
        columns = {"median": median, "se": self.estimates.std(), "lower": lower, "upper": upper}
        return self.fit.estimates.to_frame().assign(**columns)

    def __repr__(self) -> str:
        counts = f"{len(self.estimates)} resamples, and {len(self.failures)} more that failed"
        return f"Bootstrap of {counts}\n{self.summary().to_string(float_format='{:.4g}'.format)}"


def _refit(
    fit: Fit, resamples: tuple[np.ndarray, ...], cores: int | None
) -> list[np.ndarray | str]:
    results: list[np.ndarray | str] = []
    for subjects in resamples:
        try:
            refit = refit_resample(fit, subjects, cores)
            results.append(refit.solution.problem or fit.population.natural(refit.solution.theta))
        except NUMERICAL_FAILURES as error:
            results.append(str(error))
    return results


def bootstrap(
    fit: Fit,
    *,
    draws: int = 200,
    stratify: str | None = None,
    executor: Executor | None = None,
    cores: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Bootstrap:
    """Refit on subjects drawn with replacement, within the strata of a covariate if one is named.

    Each refit starts at the estimates. ``executor`` is as for a search.
    """
    check_counts(draws=draws)
    rng, strata = (
        generator(whole_seed(random_seed), Stream.RESAMPLING),
        strata_of(fit.data, stratify),
    )
    strata, resamples = strata[fit.data.first_records], np.empty((draws, fit.data.n_subjects), int)
    for stratum in sorted(set(strata)):
        members = np.flatnonzero(strata == stratum)
        resamples[:, members] = rng.choice(members, (draws, len(members)))
    cores, results = cores_for_each(executor, cores, fit.cores), []
    with progress("Bootstrap", progressbar) as report:
        for batch in Workers(executor).run(
            [partial(_refit, fit, b, cores) for b in batched(resamples, _BATCH)]
        ):
            results += batch
            report(f"{len(results)} of {draws}")
    failures = {k: result for k, result in enumerate(results) if isinstance(result, str)}
    if failures:
        first = next(iter(failures.values()))
        message = f"{len(failures)} of {draws} resamples failed, the first as: {first}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    rows = {k: result for k, result in enumerate(results) if k not in failures}
    estimates = pd.DataFrame(list(rows.values()), list(rows), fit.population.names, dtype=float)
    return Bootstrap(fit, estimates, pd.Series(failures, dtype=object))


def influence(fit: Fit) -> pd.DataFrame:
    """The change in each estimate, in standard errors, when each subject is left out.

    The likelihood around the estimates is maximised again without that subject. Beyond 100
    subjects, one Newton step is as good.
    """
    population, theta, near = fit.population, fit.solution.theta, fit.approximation
    everyone = np.arange(fit.data.n_subjects)
    if len(everyone) > _MOST_CLIMBED:
        scores = near.derivatives.subject_scores(near.expansion)
        inverse = fit.assessment.exact.unconstrained
        thetas = np.tile(theta, (len(everyone), 1))
        thetas[:, population.free] -= (scores - scores.mean(axis=0)) @ inverse
    else:
        surrogate = Surrogate.at_optimum(population, theta, near.expansion)
        rests = (np.delete(everyone, k) for k in everyone)
        thetas = np.array(
            [surrogate.take(rest).optimum(population.take(rest), theta).theta for rest in rests]
        )
    changes = pd.DataFrame(
        population.natural(thetas) - population.natural(theta), fit.data.subjects, population.names
    )
    return changes[fit.standard_errors.index] / fit.standard_errors
