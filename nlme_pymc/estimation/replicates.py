"""Replicates of a study's observations, as arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from nlme_pymc.engine.study import Endpoint, Study
from nlme_pymc.estimation.start import refuse_failures
from nlme_pymc.model.population import Population, Prior

MAX_VALUES = 100_000_000


def check_size(draws: int, rows: int) -> None:
    if draws * rows > MAX_VALUES:
        raise ValueError(
            f"{draws:,} draws of {rows:,} rows is past the limit of {MAX_VALUES:,} simulated values. "
            "Ask for fewer, or simulate in parts with different seeds."
        )


def draw_subjects(
    population: Population, prior: Prior, rng: np.random.Generator | None
) -> np.ndarray:
    """One ``x`` for each subject; without a generator, the typical one."""
    x = prior.means.copy()
    if rng is not None:
        noise = rng.standard_normal((len(x), len(population.random)))
        x[:, population.random] += noise @ np.linalg.cholesky(prior.covariance).T
    return x


class Replicates(NamedTuple):
    """``channels`` has the axes observation, channel and replicate. ``entries`` has the first
    subject's ``x``, for its residual errors, by entry and replicate."""

    channels: np.ndarray
    entries: np.ndarray

    def flat(self, endpoint: Endpoint) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        inputs = [column.ravel() for column in endpoint.inputs(self.channels)]
        sigmas = {
            k: np.tile(v, len(endpoint.rows)) for k, v in endpoint.sigmas(self.entries).items()
        }
        return inputs, sigmas

    def expected(self, endpoint: Endpoint) -> np.ndarray:
        """Rows by replicates."""
        return endpoint.observation.prediction(*self.flat(endpoint)).reshape(len(endpoint.rows), -1)

    def observed(self, endpoint: Endpoint, rng: np.random.Generator) -> np.ndarray:
        """Rows by replicates, drawn from the observation model's own distribution, uncensored."""
        inputs, sigmas = self.flat(endpoint)
        distribution = endpoint.observation.over_rows([*map(pt.as_tensor, inputs)], sigmas)
        values = pm.draw(distribution, random_seed=rng, mode="FAST_COMPILE")
        return np.asarray(endpoint.observation.decode(values), float).reshape(
            len(endpoint.rows), -1
        )


def solve_all(study: Study, points: Sequence[tuple[np.ndarray, np.ndarray]]) -> Replicates:
    """Solve the model for each pair of the subjects' ``x`` and a segment table."""
    channels = np.empty((len(study.subject), len(study.model.trace.channels), len(points)))
    for k, (x, segments) in enumerate(points):
        table = study.tabulate(x, segments, slopes=False)
        refuse_failures(study, table.failures)
        channels[..., k] = table.channels[..., 0]
    return Replicates(channels, np.array([x[0] for x, _ in points]).T)


def replicate(
    population: Population, study: Study, thetas: np.ndarray, rng: np.random.Generator | None
) -> Replicates:
    """New subjects under each row of ``thetas``; without a generator, typical ones."""
    check_size(len(thetas), len(study.subject))
    same = population.prior(thetas[0]) if (thetas == thetas[0]).all() else None
    priors = (same or population.prior(theta) for theta in thetas)
    return solve_all(
        study, [(draw_subjects(population, prior, rng), prior.segments) for prior in priors]
    )
