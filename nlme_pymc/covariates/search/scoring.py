"""The one way in which every search scores models: screen, confirm, refine, and never repeat."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import NamedTuple, Protocol

import numpy as np

from nlme_pymc.covariates.search.journal import Journal
from nlme_pymc.covariates.search.settings import Settings
from nlme_pymc.covariates.search.space import Key, Space
from nlme_pymc.covariates.search.tasks import Score, fit_model, reweight_models, score_of
from nlme_pymc.inference.checks import EstimationError
from nlme_pymc.inference.solution import Solution
from nlme_pymc.inference.workers import Workers
from nlme_pymc.model.population import Population
from nlme_pymc.results.fit import Fit

_REFINEMENT = 4
_BATCH = 8


class Scorer(Protocol):
    """``subjects`` are the rows of the study that the scores are about."""

    scores: dict[Key, Score]
    subjects: np.ndarray

    def population(self, key: Key) -> Population: ...
    def screen(self, parent: Key, keys: Sequence[Key]) -> None: ...
    def confirm(self, parent: Key, keys: Sequence[Key]) -> None: ...
    def refine(self, keys: Sequence[Key]) -> None: ...


class _Task(NamedTuple):
    kind: str
    keys: Sequence[Key]
    run: Callable[[], list[Score]]


class FitScorer:
    def __init__(
        self,
        fit: Fit,
        space: Space,
        settings: Settings,
        workers: Workers,
        journal: Journal,
        report: Callable[[str], None],
    ) -> None:
        self.base, self.space, self.settings = fit, space, settings
        self.subjects = np.arange(fit.data.n_subjects)
        self._workers, self._journal, self._report = workers, journal, report
        self._parent: tuple[Score, Fit] | None = None
        self._repaired: set[Key] = set()
        self.scores: dict[Key, Score] = {}
        population = space.population(space.start)
        if fit.converged and population.model.effects == fit.start.effects:
            self.scores[space.start] = score_of(fit, settings.likelihood)
            return
        theta = population.borrow(fit.population, fit.solution.theta)
        self.scores |= self._run([self._fit_task(space.start, theta, None)])
        if doubt := self.scores[space.start].doubt:
            raise EstimationError(f"The search's base model cannot be fitted: {doubt}.")

    def population(self, key: Key) -> Population:
        return self.space.population(key)

    def fit(self, key: Key) -> Fit:
        model, cores = self.population(key).model, self.settings.cores
        return replace(
            self.base, start=model, solution=self._solution(key), cores=cores, posterior=None
        )

    def screen(self, parent: Key, keys: Sequence[Key]) -> None:
        """Score the models that have no score: by weights if they can be, else by a fit."""
        new, score = [key for key in keys if key not in self.scores], self.scores[parent]
        if self._parent is None or self._parent[0] is not score:
            self._parent = (score, self.fit(parent))
        fit, method = self._parent[1], self.settings.likelihood
        blind = self.space.collapsed(fit.population, fit.solution.theta, fit.solution.covariance)
        weighable = {k for k, r in enumerate(self.space.relations) if r.individual} - blind
        cheap = [key for key in new if self.settings.reweight and key ^ parent <= weighable]
        self.scores |= self._run(
            [
                _Task(
                    "screen",
                    batch,
                    partial(reweight_models, fit, [*map(self.population, batch)], score, method),
                )
                for batch in batched(cheap, _BATCH)
            ]
        )
        self.confirm(parent, [key for key in new if key not in cheap])

    def confirm(self, parent: Key, keys: Sequence[Key]) -> None:
        """Give each model a full fit. One that goes badly is tried again by the other route."""
        warm = self.settings.reweight
        self.scores |= self._run([self._from(parent, key, warm=warm) for key in keys])
        again = {k: self._from(parent, k, warm=not warm) for k in keys if self.scores[k].doubt}
        for key in keys:
            smaller, larger = sorted([key, parent], key=len)
            if smaller < larger and larger not in self._repaired and self._beats(smaller, larger):
                self._repaired.add(larger)
                again[larger] = self._from(smaller, larger, warm=True)
        for key, score in self._run(list(again.values())):
            self.scores[key] = min(self.scores[key], score, key=_badness)

    def refine(self, keys: Sequence[Key]) -> None:
        """Carry fits on with more points."""
        tasks = [self._fit_task(key, self._solution(key).theta, key, _REFINEMENT) for key in keys]
        for key, score in self._run(tasks):
            self.scores[key] = replace(self.scores[key] if score.doubt else score, how="refined")

    def _solution(self, key: Key) -> Solution:
        solution = self.scores[key].solution
        assert solution is not None
        return solution

    def _beats(self, smaller: Key, larger: Key) -> bool:
        """Whether a model scores better than one that contains it, which a true optimum cannot."""
        small, large = self.scores[smaller].solution, self.scores[larger].solution
        if small is None or large is None:
            return False
        gain = large.minus2ll - small.minus2ll
        return bool(gain > 0.1 + 3 * np.linalg.norm(small.block_errors - large.block_errors))

    def _from(self, source: Key, key: Key, *, warm: bool) -> _Task:
        """A fit that starts at a relative's, or where screening from that relative ended."""
        solution, known = self._solution(source), self.scores.get(key)
        if known is not None and known.how == "reweighted" and known.theta is not None:
            return self._fit_task(key, known.theta, source)
        theta = self.population(key).borrow(self.population(source), solution.theta)
        return self._fit_task(key, theta, source if warm else None)

    def _fit_task(
        self,
        key: Key,
        theta: np.ndarray,
        source: Key | None,
        precision: int = 1,
    ) -> _Task:
        settings, base = self.settings, self.base.solution
        warm = None
        if source is not None:
            solution = self._solution(source)
            warm = solution.proposal, self.population(source).distribution(solution.theta).centres
        run = partial(
            fit_model, self.population(key), theta, warm,
            seeds=(base.seed, settings.seed, *sorted(key)), precision=base.precision * precision,
            method=settings.likelihood, cores=settings.cores,
        )  # fmt: skip
        return _Task(f"fit {precision}", [key], run)

    def _run(self, tasks: list[_Task]) -> Iterator[tuple[Key, Score]]:
        names = [self._journal.name(f"{t.kind} {[sorted(key) for key in t.keys]}") for t in tasks]
        recalled = [
            self._journal.recall(name, map(self.population, task.keys))
            for name, task in zip(names, tasks)
        ]
        fresh = self._workers.run(
            [task.run for task, known in zip(tasks, recalled) if known is None]
        )
        for task, name, scores in zip(tasks, names, recalled):
            if scores is None:
                scores = next(fresh)
                self._journal.keep(name, scores)
            self._report(f"{len(self.scores)} models; {self.space.describe(task.keys[-1])}")
            yield from zip(task.keys, scores, strict=True)


def _badness(score: Score) -> tuple[bool, float]:
    return bool(score.doubt), score.solution.minus2ll if score.solution else np.inf
