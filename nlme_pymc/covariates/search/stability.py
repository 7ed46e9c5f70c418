"""How often a search selects each relation when the subjects are resampled."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nlme_pymc.covariates.search.journal import Journal
from nlme_pymc.covariates.search.judge import Judge
from nlme_pymc.covariates.search.methods import STRATEGIES
from nlme_pymc.covariates.search.scoring import FitScorer, Scorer
from nlme_pymc.covariates.search.settings import Settings
from nlme_pymc.covariates.search.space import Key, Space
from nlme_pymc.covariates.search.tasks import Score
from nlme_pymc.inference.checks import NUMERICAL_FAILURES, ConvergenceWarning
from nlme_pymc.inference.surrogate import Surrogate
from nlme_pymc.inference.workers import Workers
from nlme_pymc.model.population import Population
from nlme_pymc.results.fit import Fit
from nlme_pymc.results.fitting import refit_resample


class _OutOfReach(Exception):
    """A model's optimum is too far from the fit for the surrogate to tell."""


class ResampleScorer:
    """Scores every model on a resample of one fit's subjects, with no solving."""

    def __init__(self, fit: Fit, space: Space, subjects: np.ndarray) -> None:
        whole = Surrogate.at_optimum(
            fit.population, fit.solution.theta, fit.approximation.expansion
        )
        self.subjects, self._space, self._surrogate = subjects, space, whole.take(subjects)
        self._populations: dict[Key, Population] = {}
        theta = self.population(space.start).borrow(fit.population, fit.solution.theta)
        self.scores = {space.start: (first := self._score(space.start, theta))}
        assert first.theta is not None
        self._variances: np.ndarray = (
            self.population(space.start).covariance.matrix(first.theta).diagonal()
        )

    def population(self, key: Key) -> Population:
        if key not in self._populations:
            self._populations[key] = self._space.population(key).take(self.subjects)
        return self._populations[key]

    def screen(self, parent: Key, keys: Sequence[Key]) -> None:
        theta = self.scores[parent].theta
        assert theta is not None
        for key in keys:
            if key not in self.scores:
                self.scores[key] = self._score(
                    key, self.population(key).borrow(self.population(parent), theta)
                )

    def confirm(self, parent: Key, keys: Sequence[Key]) -> None:
        """Its scores are final."""

    def refine(self, keys: Sequence[Key]) -> None:
        """Its scores are final."""

    def _score(self, key: Key, theta: np.ndarray) -> Score:
        population = self.population(key)
        optimum = self._surrogate.optimum(population, theta)
        # Relations that halve an omega have moved subjects too far for a normal approximation.
        before, after = (
            each.distribution.covariance.diagonal()
            for each in (self._surrogate.origin, optimum.expansion)
        )
        if optimum.damped or (
            key != self._space.start and (4 * after < np.minimum(before, self._variances)).any()
        ):
            raise _OutOfReach
        value = self._surrogate.change(population, optimum)
        return Score(
            "refined",
            value,
            np.zeros(1),
            0.0,
            "",
            optimum.theta,
            *optimum.expansion.moments,
            None,
            optimum.expansion.responsibilities,
        )


class _UnrefinedScorer(FitScorer):
    def refine(self, keys: Sequence[Key]) -> None:
        """A close call goes either way about equally, which leaves the frequencies as they are."""
        self.scores |= {key: replace(self.scores[key], how="refined") for key in keys}


def _end(space: Space, scorer: Scorer, settings: Settings) -> Key:
    judge = Judge(space, scorer, settings)
    STRATEGIES[settings.method](judge)
    return judge.current


def _refitted(
    fit: Fit, space: Space, settings: Settings, subjects: np.ndarray, *, weighable: bool
) -> Key:
    """Refit the base model, and search on its own points or, failing that, with full fits."""
    base = refit_resample(fit, subjects, settings.cores)
    space = space.over(base.data, subjects)
    if weighable:
        with suppress(_OutOfReach):
            return _end(space, ResampleScorer(base, space, np.arange(len(subjects))), settings)
    scorer = _UnrefinedScorer(
        base, space, settings, Workers(None), Journal(None), lambda message: None
    )
    return _end(space, scorer, settings)


def selections(
    fit: Fit, space: Space, settings: Settings, draws: int, rng: np.random.Generator,
    report: Callable[[str], None],
) -> list[Key]:  # fmt: skip
    """The model that each resample's search ends on.

    The resamples share the base fit's surrogate. A resample that it cannot follow, because it
    lies too far off or a candidate varies over time, is refitted. One on which the base model
    cannot be estimated is left out, with a warning.
    """
    steady = not any(
        relation.term.varies(fit.data) and not relation.individual for relation in space.relations
    )
    weighable = steady and space.population(space.start).slots == fit.population.slots
    keys, failures = [], []
    for number, subjects in enumerate(
        rng.integers(fit.data.n_subjects, size=(draws, fit.data.n_subjects))
    ):
        report(f"resample {number + 1} of {draws}")
        if weighable:
            with suppress(_OutOfReach):
                keys.append(_end(space, ResampleScorer(fit, space, subjects), settings))
                continue
        try:
            keys.append(_refitted(fit, space, settings, subjects, weighable=weighable))
        except NUMERICAL_FAILURES as error:
            failures.append(error)
    if not keys:
        raise failures[0]
    if failures:
        message = f"{len(failures)} of {draws} resamples failed, the first as: {failures[0]}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return keys
