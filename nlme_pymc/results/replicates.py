"""Replicates of a study's observations, as arrays, a chunk at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.engine.endpoints import Endpoint
from nlme_pymc.engine.replication import replicated_channels
from nlme_pymc.inference.start import refuse_failures
from nlme_pymc.model.distribution import PopulationDistribution
from nlme_pymc.model.population import Population

# The values in a result, which has to be held whole; and those that are worked on at one time.
MAX_VALUES, CHUNK = 100_000_000, 1_000_000


def check_size(draws: int, rows: int) -> None:
    if int(draws) * int(rows) > MAX_VALUES:
        raise ValueError(
            f"{draws:,} draws of {rows:,} rows is past the limit of {MAX_VALUES:,} simulated values. "
            "Ask for fewer, or simulate in parts with different seeds."
        )


def chunks(count: int, values_each: int) -> Iterator[slice]:
    """Runs of ``count`` items that fill a chunk, with one item at least."""
    size = max(CHUNK // max(values_each, 1), 1)
    return (slice(k, min(k + size, count)) for k in range(0, count, size))


def draw_classes(
    distribution: PopulationDistribution, rng: np.random.Generator | None, draws: int
) -> np.ndarray:
    """By draw and subject, counted from 0; without a generator, the commonest."""
    shape = (draws, len(distribution.means))
    shares = distribution.mixing.shares if distribution.mixing else np.ones(1)
    if rng is None or len(shares) == 1:
        return np.full(shape, shares.argmax())
    return rng.choice(len(shares), shape, p=shares)


def draw_subjects(
    distribution: PopulationDistribution, rng: np.random.Generator | None, draws: int = 1,
    classes: np.ndarray | None = None,
) -> np.ndarray:  # fmt: skip
    """``x`` by draw and subject; without a generator, the typical one."""
    x, random = np.tile(distribution.means, (draws, 1, 1)), distribution.random
    if distribution.mixing:
        classes = draw_classes(distribution, rng, draws) if classes is None else classes
        x += distribution.mixing.shifts[classes]
    if rng is not None:
        noise = rng.standard_normal((*x.shape[:-1], len(random)))
        x[..., random] += noise @ np.linalg.cholesky(distribution.covariance).T
    return x


class Batch(NamedTuple):
    """The subjects' ``x`` in some draws, by draw, with a segment table that serves them all and
    the theta that it came from; and their classes, in a mixture."""

    draws: slice
    x: np.ndarray
    segments: np.ndarray
    theta: np.ndarray
    classes: np.ndarray


def draw_batches(
    population: Population, thetas: np.ndarray, rng: np.random.Generator | None, values_each: int
) -> Iterator[Batch]:
    """New subjects under each row of ``thetas``, where working on one draw takes ``values_each``."""

    def batch(first: int, count: int) -> Batch:
        distribution = population.distribution(thetas[first])
        classes = draw_classes(distribution, rng, count)
        x = draw_subjects(distribution, rng, count, classes)
        return Batch(slice(first, first + count), x, distribution.segments, thetas[first], classes)

    for draws in chunks(len(thetas), values_each + population.n_subjects * population.size):
        if (thetas[draws] == thetas[draws.start]).all():
            yield batch(draws.start, draws.stop - draws.start)
            continue
        singles = (batch(k, 1) for k in range(draws.start, draws.stop))
        if all(effect.term.is_linear for effect in population.varying_effects):
            _, x, segments, own, classes = zip(*singles)
            yield Batch(draws, np.concatenate(x), segments[0], own[0], np.concatenate(classes))
        else:
            yield from singles


class Replicates(NamedTuple):
    """``channels`` has the axes observation, channel and replicate. ``entries`` has the first
    subject's ``x``, for its residual errors, by entry and replicate."""

    channels: np.ndarray
    entries: np.ndarray

    def flat(
        self, endpoint: Endpoint, values: np.ndarray
    ) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        """The distribution's inputs and sigmas, over rows and then replicates. ``values`` are those
        of all the observations, by row and replicate, on which it may depend."""
        shape = (len(endpoint.rows), self.entries.shape[1])

        def spread(column: np.ndarray) -> np.ndarray:
            return np.broadcast_to(column, shape).astype(float).ravel()

        with np.errstate(all="ignore"):
            inputs = endpoint.conditional_inputs(self.channels, self.entries, values)
        return [*map(spread, inputs)], {
            k: spread(v) for k, v in endpoint.sigmas(self.entries).items()
        }

    def expected(self, endpoint: Endpoint, values: np.ndarray | None = None) -> np.ndarray:
        """Rows by replicates."""
        values = np.full((len(self.channels), 1), np.nan) if values is None else values
        expected = endpoint.observation.prediction(*self.flat(endpoint, values))
        return expected.reshape(len(endpoint.rows), self.entries.shape[1])


def replicate(
    compiled: CompiledModel, x: np.ndarray, segments: np.ndarray, first: int = 0
) -> Replicates:
    """Solve the model at ``x``, by replicate and subject, for the subjects from ``first`` on."""
    channels, failures = replicated_channels(compiled, x, segments, first)
    refuse_failures(compiled, failures)
    return Replicates(np.ascontiguousarray(np.moveaxis(channels, 0, -1)), x[:, 0].T)


def solve_all(
    compiled: CompiledModel, points: Sequence[tuple[np.ndarray, np.ndarray]]
) -> Replicates:
    """Solve the model for each pair of the subjects' ``x`` and a segment table."""
    parts = [replicate(compiled, x[None], segments) for x, segments in points]
    return Replicates(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts)))
