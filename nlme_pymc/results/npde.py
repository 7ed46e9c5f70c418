"""Normalised prediction distribution errors, in time and memory linear in a subject's samples.

A subject's observations are decorrelated by the Cholesky factor of their covariance, and each is
ranked among replicates that were treated alike. The covariance comes from a pilot simulation, and
the ranked replicates from another, so under the true model they and the observations are
exchangeable, and the ranks uniform, however rough the pilot is.

Observations are independent given the subject, so the covariance is diagonal plus that of the
subject's curve, which has a low rank. Each simulated subject is observed twice to tell them apart.
"""

from collections.abc import Iterator

import numpy as np
from scipy import special

from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.model.distribution import PopulationDistribution
from nlme_pymc.results.censoring import censor, censored_observations, quantification_limits
from nlme_pymc.results.linearization import by_size
from nlme_pymc.results.replicates import CHUNK, chunks, draw_subjects, replicate
from nlme_pymc.results.sampling import Sampler

# Simulated subjects, in the pilot and again for the ranks.
_SUBJECTS = 500
# Rows of the Cholesky factor that are found at once. This affects the speed only.
_BLOCK = 64


def _loadings(curves: np.ndarray) -> np.ndarray:
    """``U`` such that ``U U' + I / 2`` is the covariance of ``curves``, which are centred and have
    the axes subject, row and replicate."""
    n, count = curves.shape[1:]
    values, axes = np.linalg.eigh(
        (curves @ curves.mT if n <= count else curves.mT @ curves) / count
    )
    # Marchenko and Pastur's edge: noise alone gives sample eigenvalues up to here.
    real = values > (1 + np.sqrt(n / count)) ** 2 / 2
    kept = real.any(axis=0)
    values, axes, real = values[:, None, kept], axes[..., kept], real[:, None, kept]
    if n > count:
        axes = curves @ axes / np.sqrt(count * np.where(real, values, 1))
    return np.asarray(axes * np.sqrt(np.where(real, values - 0.5, 0)))


class Decorrelation:
    """The inverse Cholesky factor of ``D + U U'``, for subjects with equally many rows.

    Each block of rows is predicted from those before it, through the few factors in ``U``.
    """

    def __init__(self, first: np.ndarray, second: np.ndarray) -> None:
        curves = (first + second) / 2
        self._centre = curves.mean(axis=2, keepdims=True)
        curves -= self._centre
        gaps = first - second
        # The floor keeps the blocks positive definite where there is next to no residual error.
        noise = np.maximum(np.vecdot(gaps, gaps) / 2, 1e-9 * np.vecdot(curves, curves))
        self._varies = (noise > 0)[..., None]
        self._weights = np.where(noise > 0, noise / first.shape[2], np.inf)[..., None] ** -0.5
        loadings = _loadings(curves * self._weights)
        precision, self._blocks = np.eye(loadings.shape[2]), []
        for start in range(0, loadings.shape[1], _BLOCK):
            own = loadings[:, start : start + _BLOCK]
            gain = np.linalg.solve(precision, own.mT).mT
            root = np.linalg.cholesky(gain @ own.mT + np.eye(own.shape[1]))
            self._blocks.append((slice(start, start + _BLOCK), own, gain, np.linalg.inv(root)))
            precision = precision + own.mT @ own

    def __call__(self, values: np.ndarray) -> np.ndarray:
        scaled, seen = (values - self._centre) * self._weights, None
        for rows, own, gain, inverse in self._blocks:
            block = scaled[:, rows]
            surprise = block if seen is None else block - gain @ seen
            seen = own.mT @ block + (0 if seen is None else seen)
            scaled[:, rows] = inverse @ surprise
        return scaled if self._varies.all() else np.where(self._varies, scaled, values)


class Imputation:
    """Redraws each censored value from those of its row's ``pool`` that lie beyond the same limit."""

    def __init__(self, pool: np.ndarray, limits: np.ndarray, rng: np.random.Generator) -> None:
        self._rows, self._rng = np.flatnonzero(np.isfinite(limits).any(axis=0)), rng
        self._limits, self._pool = limits[:, self._rows], np.sort(pool[self._rows])
        censored = censor(self._pool, self._limits)
        self._counts = np.array([(censored == end).sum(axis=1) for end in (-np.inf, np.inf)])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        own = censor(values[self._rows], self._limits)
        row, column = np.nonzero(np.isinf(own))
        above = (own[row, column] > 0).astype(int)
        counts = self._counts[above, row]
        picks = (self._rng.random(len(row)) * counts).astype(int)
        redrawn = self._pool[row, np.where(above, -1 - picks, picks)]
        values[self._rows[row], column] = np.where(counts > 0, redrawn, self._limits[above, row])
        return values


class _Ranking:
    """Ranks the observations of a run of subjects among their replicates."""

    def __init__(
        self, compiled: CompiledModel, distribution: PopulationDistribution, rng: np.random.Generator
    ) -> None:  # fmt: skip
        self._compiled, self._distribution, self._rng = compiled, distribution, rng
        count = len(compiled.subject)
        self._observed, self._smooth = np.full((count, 1), np.nan), np.zeros(count, bool)
        self._limits = np.repeat([[-np.inf], [np.inf]], count, axis=1)
        self.sampler = Sampler(compiled, rng)
        for _, model, own, *_ in self.sampler.endpoints:
            rows = compiled.data.observations.iloc[own]
            self._limits[:, own] = quantification_limits(rows, discrete=model.is_discrete)
            self._observed[own] = censored_observations(rows, self._limits[:, own])
            self._smooth[own] = not model.is_discrete

    def _simulate(self, subjects: slice, rows: slice) -> Iterator[np.ndarray]:
        """Chunks with the axes row, simulated subject, and its two sets of observations."""
        distribution, count = self._distribution, rows.stop - rows.start
        distribution = distribution.take(subjects)
        for draws in chunks(_SUBJECTS, 2 * count):
            x = draw_subjects(distribution, self._rng, draws.stop - draws.start)
            replicates = replicate(self._compiled, x, distribution.segments, subjects.start)
            values = np.stack([self.sampler(replicates, rows.start) for _ in range(2)], axis=2)
            values[np.isinf(values)] = np.nan
            yield values

    def shares(self, subjects: slice) -> np.ndarray:
        """The share of replicates below each observation, with ties broken at random."""
        rows = slice(*self._compiled.starts[[subjects.start, subjects.stop]])
        count, smooth = rows.stop - rows.start, np.flatnonzero(self._smooth[rows])
        pilot = np.hstack(list(self._simulate(subjects, rows))).reshape(count, -1)
        if (absent := np.isnan(pilot)).any():
            # The pilot only has to be finite. Undefined replicates are left out of the ranks.
            means = np.nansum(pilot, axis=1) / np.maximum((~absent).sum(axis=1), 1)
            pilot = np.where(absent, means[:, None], pilot)
        impute = Imputation(pilot, self._limits[:, rows], self._rng)
        pilot = impute(pilot)
        groups = [smooth[own] for own in by_size(self._compiled.subject[rows][smooth])]
        factors = [Decorrelation(pilot[own, ::2], pilot[own, 1::2]) for own in groups]

        def decorrelated(values: np.ndarray) -> np.ndarray:
            values = impute(values.reshape(count, -1))
            for own, factor in zip(groups, factors):
                values[own] = factor(values[own])
            return values

        observed, tie = decorrelated(self._observed[rows].copy()), self._rng.random(count)
        below, total = np.zeros((2, count))
        for values in map(decorrelated, self._simulate(subjects, rows)):
            below += (values < observed).sum(axis=1) + tie * (values == observed).sum(axis=1)
            total += (~np.isnan(values)).sum(axis=1)
        total[(total == 0) | np.isnan(observed[:, 0])] = np.nan
        return np.asarray(np.clip(below, 0.5, total - 0.5) / total)


def npde(
    compiled: CompiledModel,
    distribution: PopulationDistribution,
    rng: np.random.Generator,
) -> np.ndarray:
    """Discrete outcomes are not decorrelated, and events have no NPDE."""
    ranking = _Ranking(compiled, distribution, rng)
    if not ranking.sampler.endpoints:
        return np.full(len(compiled.subject), np.nan)
    # A run is the subjects whose first rows fall in one chunk.
    chunk = compiled.starts[:-1] * 2 * _SUBJECTS // (CHUNK // 2)
    firsts = np.flatnonzero(np.diff(chunk, prepend=-1)).tolist()
    runs = map(slice, firsts, [*firsts[1:], len(chunk)])
    return np.asarray(special.ndtri(np.concatenate([ranking.shares(run) for run in runs])))
