"""The result of any covariate search."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from nlme_pymc.covariates.search.criteria import BICc
from nlme_pymc.covariates.search.judge import Entry, Judge
from nlme_pymc.covariates.search.settings import Settings
from nlme_pymc.covariates.search.space import Key, Space
from nlme_pymc.covariates.search.stability import selections
from nlme_pymc.covariates.search.tasks import Score
from nlme_pymc.data.display import html_view
from nlme_pymc.inference.checks import check_counts
from nlme_pymc.inference.progress import progress
from nlme_pymc.inference.solution import Seed, Stream, generator, whole_seed
from nlme_pymc.model.model import Model
from nlme_pymc.results.fit import Fit
from nlme_pymc.results.saving import Saving


@dataclass(frozen=True, eq=False, repr=False)
class Search(Saving):
    """Every model that a search tried, and the one that it ended on.

    Attributes
    ----------
    best : Fit
    steps : pandas.DataFrame
        One row for each model tried, the base first. ``delta`` is its change in -2LL from the
        model of row ``parent``, ``mc_error`` the Monte Carlo error of that, and ``scored`` how it
        was found. ``repeat`` marks a model that was tried before, and ``close`` a call that is
        within three errors of its threshold.
    tests : pandas.DataFrame
        The p-values of the correlation tests, with a row for each step.
    """

    base: Fit
    best: Fit
    steps: pd.DataFrame
    tests: pd.DataFrame
    settings: Settings
    space: Space
    keys: list[Key]
    thetas: list[np.ndarray | None]

    @property
    def idata(self) -> xr.DataTree:
        """That of the best model."""
        return self.best.idata

    @property
    def relations(self) -> set[tuple[str, str]]:
        """The ``(parameter, column)`` pairs of the best model."""
        return self.best.start.relations

    @property
    def selected(self) -> set[tuple[str, str]]:
        """Those of `relations` that the search chose, and was free to leave out."""
        return {self.space.relations[k].pair for k in self._best_key}

    @property
    def _best_key(self) -> Key:
        return self.keys[int(self.steps.best.idxmax())]

    @property
    def n_models(self) -> int:
        """Distinct models scored, the base not counted."""
        return len(set(self.keys)) - 1

    @property
    def skipped(self) -> dict[tuple[str, str], str]:
        """The candidates that could not be tried, with the reason."""
        return dict(self.space.skipped)

    def model(self, row: int) -> Model:
        """The model in a row of ``steps``, holding its estimates if it has any."""
        population, theta = self.space.population(self.keys[row]), self.thetas[row]
        return population.model if theta is None else population.model_at(theta)

    def stability(
        self, draws: int = 200, *, random_seed: Seed = None, progressbar: bool = True
    ) -> pd.DataFrame:
        """How often each candidate is selected when this search runs on resampled subjects.

        The resamples are scored on the importance-sampled likelihood, whichever the search used.
        """
        check_counts(draws=draws)
        seed = self.settings.seed if random_seed is None else whole_seed(random_seed)
        rng, space = generator(seed, Stream.RESAMPLING), self.space
        with progress("Stability", progressbar) as report:
            keys = selections(self.base, space, self.settings, draws, rng, report)
        indices, best = range(len(space.relations)), self._best_key
        shares = np.array([np.mean([k in key for key in keys]) for k in indices])
        columns = {
            "frequency": shares,
            "mc_error": np.sqrt(shares * (1 - shares) / len(keys)),
            "selected": [k in best for k in indices],
        }
        table = pd.DataFrame(columns, pd.Index(map(space.label, indices), name="relation"))
        return table.sort_values("frequency", ascending=False, kind="stable")

    @property
    def headlines(self) -> list[str]:
        settings = self.settings
        selected, kept = (
            "; ".join(f"{column} on {name}" for name, column in sorted(pairs))
            for pairs in (self.selected, self.space.root.relations)
        )
        return [
            f"{settings.method} by {settings.criterion} and {settings.likelihood}: "
            f"{self.n_models} models besides the base. Selected: {selected or 'no covariate'}",
            *[f"In every model, untested: {kept}"] * bool(kept),
            *[
                "Models are compared by -2LL plus the priors' penalty; delta is the change in that sum"
            ]
            * bool(self.base.start.priors),
            *(f"Skipped {column} on {name}: {why}" for (name, column), why in self.skipped.items()),
        ]

    @property
    def _brief(self) -> pd.DataFrame:
        shown = ["step", "action", "minus2ll", "delta", "mc_error", "p_value", "scored", "accepted"]
        shown[5:5] = ["bicc"] * isinstance(self.settings.criterion, BICc)
        shown[3:3] = ["penalty"] * ("penalty" in self.steps)
        table = self.steps[shown + ["note"] * bool(self.steps.note.any())]
        return table if len(table) <= 40 else table[self.steps.accepted | (self.steps.note != "")]

    def __repr__(self) -> str:
        formats: Any = dict.fromkeys(
            ["minus2ll", "penalty", "delta", "mc_error", "bicc"], "{:.2f}".format
        )
        table = self._brief.to_string(
            formatters=formats | {"p_value": "{:.2g}".format}, na_rep="", index_names=False
        )
        return "\n".join([*self.headlines, table])

    def _repr_html_(self) -> str:
        return html_view(self.headlines, self._brief)


def _model_columns(judge: Judge, key: Key, score: Score) -> dict[str, Any]:
    penalty = np.nan if score.theta is None else judge.space.population(key).penalty(score.theta)
    return {
        "model": judge.space.describe(key),
        "minus2ll": score.minus2ll - penalty,
        "penalty": penalty,
        "bicc": score.minus2ll - penalty + judge.size(key)[1],
        "scored": score.how,
    }


def _row(judge: Judge, entry: Entry, parent: int) -> dict[str, Any]:
    trial, label = entry.trial, judge.space.label
    changes = [f"+ {label(k)}" for k in trial.move.added] + [
        f"- {label(k)}" for k in trial.move.removed
    ]
    nested = trial.gap.df > 0 and not (trial.move.added and trial.move.removed and len(changes) > 2)
    close = trial.close and trial.score.how == "refined"
    return {
        "step": entry.step,
        "phase": entry.phase,
        "action": ", ".join(changes),
        **_model_columns(judge, trial.move.key, trial.score),
        "parent": parent,
        "delta": trial.change,
        "mc_error": trial.error,
        "df": trial.gap.df,
        "p_value": np.exp(trial.gap.log_p) if trial.usable and nested else np.nan,
        "correlation_p": np.exp(entry.log_p),
        "accepted": entry.accepted,
        "repeat": entry.repeat,
        "close": close,
        "note": trial.score.doubt or "close call" * close,
    }


def conclude(judge: Judge, base: Fit, best: Fit, first: Score) -> Search:
    start, space = judge.visited[0], judge.space
    flags = {"accepted": True, "repeat": False, "close": False, "note": ""}
    rows = [
        {"step": 0, "phase": "base", "action": "base", "parent": -1, "df": 0}
        | _model_columns(judge, start, first)
        | flags
    ]
    parent_of_step = {1: 0}
    for entry in judge.entries:
        rows.append(_row(judge, entry, parent_of_step[entry.step]))
        if entry.accepted:
            parent_of_step[entry.step + 1] = len(rows) - 1
    order = "step phase action model parent minus2ll bicc delta mc_error df p_value correlation_p"
    steps = pd.DataFrame(rows, columns=[*order.split(), "scored", *flags]).rename_axis("row")
    if base.start.priors:
        steps.insert(6, "penalty", [row["penalty"] for row in rows])
    steps["best"] = steps.index == parent_of_step[judge.step]
    tests = pd.Series(judge.tests, dtype=float)
    table = np.exp(tests).unstack().rename(columns=space.label) if len(tests) else pd.DataFrame()
    return Search(
        base,
        best,
        steps,
        table.rename_axis("step"),
        judge.settings,
        space,
        [start, *(entry.trial.move.key for entry in judge.entries)],
        [first.theta, *(entry.trial.score.theta for entry in judge.entries)],
    )
