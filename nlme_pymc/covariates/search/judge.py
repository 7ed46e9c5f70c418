"""Decide between models, surely, and keep the record of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nlme_pymc.covariates.search.criteria import Gap
from nlme_pymc.covariates.search.scoring import Scorer
from nlme_pymc.covariates.search.settings import Settings
from nlme_pymc.covariates.search.space import Key, Move, Space
from nlme_pymc.covariates.search.tasks import Score
from nlme_pymc.inference.surrogate import SURE
from nlme_pymc.results.likelihood import bicc_penalty

# What reweighting may miss besides, by its second-order view of the residual error.
_SCREENING_ALLOWANCE = 0.5


@dataclass(frozen=True)
class Trial:
    """A move as it was scored. It passes if ``margin``, in units of -2LL, is positive."""

    move: Move
    score: Score
    change: float
    error: float
    gap: Gap
    margin: float
    strength: float

    @property
    def usable(self) -> bool:
        return not self.score.doubt

    @property
    def slack(self) -> float:
        return SURE * self.error + _SCREENING_ALLOWANCE * (self.score.how == "reweighted")

    @property
    def close(self) -> bool:
        return self.usable and bool(abs(self.margin) < self.slack)


@dataclass(frozen=True)
class Entry:
    step: int
    phase: str
    trial: Trial
    accepted: bool
    repeat: bool
    log_p: float


class Judge:
    """Holds the present model. ``step`` counts the accepted moves, from 1."""

    def __init__(self, space: Space, scorer: Scorer, settings: Settings) -> None:
        self.space, self.scorer, self.settings = space, scorer, settings
        self.current, self.visited = space.start, [space.start]
        self._sizes: dict[Key, tuple[int, float]] = {}
        self.entries: list[Entry] = []
        self.tests: dict[tuple[int, int], float] = {}

    @property
    def step(self) -> int:
        return len(self.visited)

    def additions(self) -> list[Move]:
        """Going forward never returns to a model that was left, so no search can cycle."""
        return [m for m in self.space.additions(self.current) if m.key not in self.visited]

    def size(self, key: Key) -> tuple[int, float]:
        if key not in self._sizes:
            population = self.space.population(key)
            self._sizes[key] = int(population.free.sum()), bicc_penalty(population)
        return self._sizes[key]

    def price(self, index: int, *, adding: bool) -> float:
        """The fall in -2LL that one relation must bring."""
        df = self.space.relations[index].basis.shape[1]
        gap = Gap(0.0, df, df * float(np.log(len(self.scorer.subjects))))
        return self.settings.criterion.threshold(gap, adding=adding)

    def trial(self, move: Move) -> Trial:
        criterion, scores = self.settings.criterion, self.scorer.scores
        old, new = scores[move.source], scores[move.key]
        change, error = new.minus2ll - old.minus2ll, new.error_against(old)
        df, penalty = np.subtract(self.size(move.key), self.size(move.source))
        sign = 1 if df >= 0 else -1
        gap = Gap(-sign * change, sign * int(df), sign * penalty)
        margin = sign * (gap.drop - criterion.threshold(gap, adding=sign > 0))
        if len({self.space.relations[k].pair for k in move.key ^ move.source}) > 1:
            margin = -change - sum(self.price(k, adding=True) for k in move.added)
            margin += sum(self.price(k, adding=False) for k in move.removed)
        strength = sign * criterion.strength(gap) if not new.doubt else -np.inf
        return Trial(move, new, change, error, gap, margin, strength)

    def choose(
        self, moves: Sequence[Move], phase: str, log_p: Mapping[Move, float] | None = None
    ) -> tuple[bool, list[Trial]]:
        """Make the best of ``moves`` that passes. Say whether there was one, and how each did."""
        scorer, known = self.scorer, set(self.scorer.scores)
        scorer.screen(self.current, [move.key for move in moves])
        while True:
            trials = [self.trial(move) for move in moves]
            passing = [trial for trial in trials if trial.usable and trial.margin > 0]
            best = max(passing, key=lambda trial: trial.strength, default=None)
            decisive = [t for t in trials if t.usable and _could_win(t, best)]
            unsure = decisive + [trial for trial in trials if not trial.usable]
            if keys := [t.move.key for t in unsure if t.score.how == "reweighted"]:
                scorer.confirm(self.current, keys)
                continue
            close = [t.move.key for t in decisive if t.close]
            keys = [k for k in [*close, self.current] if scorer.scores[k].how == "fitted"]
            if not (close and keys):
                break
            scorer.refine(keys)
        for trial in trials:
            p = (log_p or {}).get(trial.move, np.nan)
            self.entries.append(
                Entry(self.step, phase, trial, trial is best, trial.move.key in known, p)
            )
        if best is not None:
            self.current = best.move.key
            self.visited.append(self.current)
        return best is not None, trials


def _could_win(trial: Trial, best: Trial | None) -> bool:
    """Whether a trial's error leaves room for it to pass and to be the best."""
    if trial.margin + trial.slack < 0:
        return False
    if best is None or best.close:
        return True
    return trial.strength + trial.slack + best.slack >= best.strength
