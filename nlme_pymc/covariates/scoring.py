"""The one way in which every search scores models: screen, confirm, refine, and never repeat."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Protocol

import numpy as np

from nlme_pymc.covariates.settings import Settings
from nlme_pymc.covariates.space import Key, Space
from nlme_pymc.covariates.tasks import Score, fit_model, reweight_models, score_of
from nlme_pymc.estimation.result import Fit
from nlme_pymc.estimation.solution import Solution
from nlme_pymc.estimation.workers import Workers
from nlme_pymc.model.population import Population

_REFINEMENT = 8
_BATCH = 8


class Scorer(Protocol):
    """``subjects`` are the rows of the study that the scores are about."""

    scores: dict[Key, Score]
    subjects: np.ndarray

    def population(self, key: Key) -> Population: ...
    def screen(self, parent: Key, keys: Sequence[Key]) -> None: ...
    def confirm(self, parent: Key, keys: Sequence[Key]) -> None: ...
    def refine(self, keys: Sequence[Key]) -> None: ...


class FitScorer:
    def __init__(
        self,
        fit: Fit,
        space: Space,
        settings: Settings,
        workers: Workers,
        report: Callable[[str], None],
    ) -> None:
        self.base, self.space, self.settings = fit, space, settings
        self.subjects, self.population = np.arange(fit.data.n_subjects), space.population
        self._workers, self._report = workers, report
        self._parent: tuple[Score, Fit] | None = None
        self._repaired: set[Key] = set()
        self.scores: dict[Key, Score] = {}
        population = space.population(space.start)
        if fit.converged and population.model.effects == fit.start.effects:
            first = score_of(fit, settings.likelihood)
        else:
            theta = population.borrow(fit.population, fit.solution.theta)
            (first,) = self._run({space.start: self._fit_task(space.start, theta, None)})
            if first.doubt:
                raise ValueError(f"The search's base model cannot be fitted: {first.doubt}.")
        self.scores[space.start] = first

    def fit(self, key: Key) -> Fit:
        solution = self.scores[key].solution
        assert solution is not None
        return replace(
            self.base, start=self.space.model(key), solution=solution, cores=self.settings.cores
        )

    def screen(self, parent: Key, keys: Sequence[Key]) -> None:
        """Score the models that have no score: by weights if they can be, else by a fit."""
        new, score = [key for key in keys if key not in self.scores], self.scores[parent]
        individual = {k for k, relation in enumerate(self.space.relations) if relation.individual}
        cheap = [key for key in new if self.settings.reweight and key ^ parent <= individual]
        if self._parent is None or self._parent[0] is not score:
            self._parent = (score, self.fit(parent))
        batches = list(batched(cheap, _BATCH))
        tasks = [
            partial(
                reweight_models,
                self._parent[1],
                [*map(self.population, batch)],
                score,
                self.settings.likelihood,
            )
            for batch in batches
        ]
        for batch, scores in zip(batches, self._workers.run(tasks), strict=True):
            self.scores |= zip(batch, scores, strict=True)
            self._progress(parent)
        self.confirm(parent, [key for key in new if key not in cheap])

    def confirm(self, parent: Key, keys: Sequence[Key]) -> None:
        """Give each model a full fit. One that goes badly is tried again by the other route."""
        warm = self.settings.reweight
        tasks = {
            key: self._from_screen(key, parent) if warm else self._from(parent, key, warm)
            for key in keys
        }
        self.scores |= zip(tasks, self._run(tasks), strict=True)
        again = {key: self._from(parent, key, not warm) for key in keys if self.scores[key].doubt}
        for key in keys:
            smaller, larger = sorted([key, parent], key=len)
            if smaller < larger and larger not in self._repaired and self._beats(smaller, larger):
                self._repaired.add(larger)
                again[larger] = self._from(smaller, larger, True)
        for key, score in zip(again, self._run(again), strict=True):
            if self._rank(score) < self._rank(self.scores[key]):
                self.scores[key] = score

    def refine(self, keys: Sequence[Key]) -> None:
        """Carry fits on with more points."""
        tasks = {key: self._from(key, key, True, _REFINEMENT) for key in keys}
        for key, score in zip(tasks, self._run(tasks), strict=True):
            self.scores[key] = replace(self.scores[key] if score.doubt else score, how="refined")

    def _beats(self, smaller: Key, larger: Key) -> bool:
        """Whether a model scores better than one that contains it, which a true optimum cannot."""
        small, large = self.scores[smaller].solution, self.scores[larger].solution
        if small is None or large is None:
            return False
        gain = 2 * (small.log_likelihoods - large.log_likelihoods).sum()
        return bool(gain > 0.1 + 3 * np.linalg.norm(small.block_errors - large.block_errors))

    @staticmethod
    def _rank(score: Score) -> tuple[bool, float]:
        return bool(
            score.doubt
        ), -score.solution.log_likelihoods.sum() if score.solution else np.inf

    def _from(self, source: Key, key: Key, warm: bool, precision: int = 1) -> partial[Score]:
        solution = self.scores[source].solution
        assert solution is not None
        theta = self.population(key).borrow(self.population(source), solution.theta)
        return self._fit_task(key, theta, solution if warm else None, key == source, precision)

    def _from_screen(self, key: Key, parent: Key) -> partial[Score]:
        score, solution = self.scores.get(key), self.scores[parent].solution
        if score is None or score.theta is None or solution is None:
            return self._from(parent, key, True)
        return self._fit_task(key, score.theta, solution, near=not score.doubt)

    def _fit_task(
        self,
        key: Key,
        theta: np.ndarray,
        source: Solution | None,
        near: bool = False,
        precision: int = 1,
    ) -> partial[Score]:
        settings, solution = self.settings, self.base.solution
        return partial(
            fit_model, self.population(key), theta, source, near=near,
            seeds=(solution.seed, settings.seed, *sorted(key)), precision=solution.precision * precision,
            method=settings.likelihood, cores=settings.cores,
        )  # fmt: skip

    def _run(self, tasks: dict[Key, partial[Score]]) -> list[Score]:
        scores = []
        for key, score in zip(tasks, self._workers.run(list(tasks.values())), strict=True):
            scores.append(score)
            self._progress(key)
        return scores

    def _progress(self, key: Key) -> None:
        self._report(f"{len(self.scores)} models; at {self.space.describe(key)}")
