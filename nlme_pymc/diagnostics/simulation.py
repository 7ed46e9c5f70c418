"""New observations, of any kind."""

import numpy as np
import pandas as pd
import xarray as xr

from nlme_pymc.data.records import Data
from nlme_pymc.diagnostics.sources import Source, draw_thetas, model_and_data
from nlme_pymc.engine.study import Endpoint, Study
from nlme_pymc.estimation.fitting import check_counts
from nlme_pymc.estimation.prediction import labelled_rows
from nlme_pymc.estimation.replicates import check_size, draw_subjects, solve_all
from nlme_pymc.estimation.solution import Seed
from nlme_pymc.model.events import ENTRY, TimeToEvent
from nlme_pymc.model.population import Population

_HAZARD_STEPS = 200


class HazardCurves:
    """One endpoint's cumulative hazard on a grid, from each subject's entry to ``ends``."""

    def __init__(
        self, population: Population, endpoint: Endpoint, ends: float | None = None
    ) -> None:
        data = population.data
        rows = data.observations.iloc[endpoint.rows]
        rows = rows.assign(entry=rows.time * (endpoint.observation.kinds(rows) == ENTRY))
        first, last = rows.groupby("subject").first(), rows.groupby("subject").last()
        # A subject that had its one event would otherwise have been followed to the study's end.
        stopped = (last.dv > 0) & (not getattr(endpoint.observation, "repeated", False))
        end = np.where(stopped, rows.time.max(), last.time) if ends is None else ends
        self.subjects, entry = first.index.to_numpy(), first.entry.to_numpy()[:, None]
        self.times = (
            entry
            + np.reshape(end - entry[:, 0], (-1, 1)) * np.linspace(0, 1, _HAZARD_STEPS + 1) ** 2
        )
        everyone = np.tile(self.times[0], (data.n_subjects, 1))
        everyone[self.subjects] = self.times
        self._population = Population(population.model, data.sampled_at(everyone, endpoint.name))
        self._study, self._channel = Study(self._population), endpoint.channels[1]

    def cumulative(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Subjects by grid times."""
        channels = solve_all(self._study, [(x, self._population.prior(theta).segments)]).channels
        curves = channels[:, self._channel, 0].reshape(len(x), -1)[self.subjects]
        return np.asarray(curves - curves[:, :1])


def _events(
    hazards: HazardCurves, curves: np.ndarray, model: TimeToEvent, visits: pd.DataFrame,
    rng: np.random.Generator,
) -> pd.DataFrame:  # fmt: skip
    """Rows of subject, time and DV, in the form that the model is fitted to."""
    tables = []
    by_subject = dict(list(visits.groupby("subject").time)) if model.interval else {}
    for subject, times, curve in zip(hazards.subjects, hazards.times, curves, strict=True):
        levels = (
            np.sort(rng.uniform(0, curve[-1], rng.poisson(curve[-1])))
            if model.repeated
            else rng.exponential(size=1)
        )
        events = np.interp(levels[levels < curve[-1]], curve, times)
        when = np.unique([times[0], *events, *[times[-1]] * (model.repeated or not len(events))])
        if model.interval:
            when = np.unique([times[0], *by_subject[subject], times[-1]])
        counts = np.diff(np.searchsorted(events, when, side="right"), prepend=0)
        kept = len(when) if model.repeated or not len(events) else counts.argmax() + 1
        tables.append(np.column_stack([np.full(len(when), subject), when, counts])[:kept])
    return pd.DataFrame(np.concatenate(tables), columns=["subject", "TIME", "DV"])


def simulate(
    source: Source,
    data: Data | None = None,
    *,
    draws: int = 1,
    uncertainty: bool | xr.DataTree = False,
    variability: bool = True,
    residual: bool = True,
    random_seed: Seed = None,
) -> pd.DataFrame:
    """Simulate a study: ``DV`` before any censoring, and ``IPRED``, for each ``draw``.

    Rows keep the index of their source rows. Event times are new rows, with the index -1.

    Parameters
    ----------
    source
        A model, a fit, a FREM, or ``frem.given(...)``.
    data
        The design, by default the source's own study. See `design` for new ones.
    uncertainty
        Whether each draw has its own population values: True draws them from the estimates'
        sampling distribution, and the result of ``pm.sample`` from that posterior.
    variability, residual
        Whether there are random effects, and whether there is residual error.
    """
    check_counts(draws=draws)
    population, rng = Population(*model_and_data(source, data)), np.random.default_rng(random_seed)
    check_size(draws, population.data.n_observations)
    study, thetas = (
        Study(population, None),
        draw_thetas(source, population, draws, uncertainty, rng),
    )
    priors = map(population.prior, thetas)
    points = [
        (draw_subjects(population, p, rng if variability else None), p.segments) for p in priors
    ]
    replicates, values = solve_all(study, points), np.empty((2, len(study.subject), draws))
    kept, events = np.ones(len(study.subject), bool), []
    for endpoint in filter(lambda endpoint: len(endpoint.rows), study.endpoints):
        values[:, endpoint.rows] = replicates.expected(endpoint)
        if residual and isinstance(model := endpoint.observation, TimeToEvent):
            kept[endpoint.rows], hazards = False, HazardCurves(population, endpoint)
            for k, ((x, _), theta) in enumerate(zip(points, thetas)):
                visits = population.data.observations.iloc[endpoint.rows]
                rows = _events(hazards, hazards.cumulative(x, theta), model, visits, rng)
                labels = population.data.subjects[rows.pop("subject").astype(int)]
                events.append(
                    rows.assign(draw=k, ID=labels, endpoint=endpoint.name).set_axis(
                        [-1] * len(rows)
                    )
                )
        elif residual:
            values[0, endpoint.rows] = replicates.observed(endpoint, rng)
    table = labelled_rows(study).iloc[np.tile(np.flatnonzero(kept), draws)]
    table = table.assign(DV=values[0, kept].T.ravel(), IPRED=values[1, kept].T.ravel())
    table.insert(0, "draw", np.repeat(np.arange(draws), kept.sum()))
    return pd.concat([table, *events]).sort_values("draw", kind="stable") if events else table
