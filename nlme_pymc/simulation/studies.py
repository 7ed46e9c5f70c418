"""New observations, of any kind."""

import numpy as np
import pandas as pd

from nlme_pymc.data.records import Data
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.inference.checks import check_counts
from nlme_pymc.inference.solution import Seed
from nlme_pymc.model.events import TimeToEvent
from nlme_pymc.model.population import Population
from nlme_pymc.results.prediction import labelled_rows
from nlme_pymc.results.replicates import check_size, draw_batches, replicate
from nlme_pymc.results.sampling import Sampler
from nlme_pymc.simulation.event_times import Hazard, event_rows
from nlme_pymc.simulation.sources import (
    Source,
    Uncertain,
    draw_thetas,
    model_and_data,
    with_posterior,
)


def simulate(
    source: Source,
    data: Data | None = None,
    *,
    draws: int = 1,
    uncertainty: Uncertain = None,
    variability: bool = True,
    residual: bool = True,
    random_seed: Seed = None,
) -> pd.DataFrame:
    """Simulate a study: ``DV`` before any censoring, and ``IPRED``, for each ``draw``.

    Rows keep the index of their source rows. Event times are new rows, with the index -1. A mixture
    has a column with each subject's class.

    Parameters
    ----------
    source
        A model, a fit, a FREM, or ``frem.given(...)``.
    data
        The design, by default the source's own study. See `design` for new ones.
    uncertainty
        Whether each draw has its own population values: True draws them from the estimates'
        sampling distribution, a method of ``fit.uncertainty`` from that method's, a bootstrap from its
        resamples, and the result of ``pm.sample`` from that posterior. By default only a
        fit ``with_posterior`` does.
    variability, residual
        Whether there are random effects, and whether there is residual error.
    """
    check_counts(draws=draws)
    source, uncertainty = with_posterior(source, uncertainty)
    population, rng = Population(*model_and_data(source, data)), np.random.default_rng(random_seed)
    check_size(draws, population.data.n_observations)
    thetas = draw_thetas(source, population, draws, uncertainty, rng)
    return _simulated(population, thetas, rng, variability=variability, residual=residual)


def _simulated(
    population: Population, thetas: np.ndarray, rng: np.random.Generator, *, variability: bool,
    residual: bool,
) -> pd.DataFrame:  # fmt: skip
    compiled, draws = CompiledModel(population, None), len(thetas)
    endpoints = [endpoint for endpoint in compiled.endpoints if len(endpoint.rows)]
    events = [e for e in endpoints if residual and isinstance(e.observation, TimeToEvent)]
    hazards = [Hazard(population, endpoint) for endpoint in events]
    measured = [e for e in endpoints if not (residual and isinstance(e.observation, TimeToEvent))]
    sampler, classes = Sampler(compiled, rng), np.empty((draws, population.n_subjects), int)
    is_drawn = residual or any(endpoint.observation.feeds_back for endpoint in endpoints)
    values, new_rows = np.empty((2, draws, len(compiled.subject))), []
    size = len(compiled.subject) + sum(hazard.values_each for hazard in hazards)
    for batch in draw_batches(population, thetas, rng if variability else None, size):
        replicates = replicate(compiled, batch.x, batch.segments)
        drawn, classes[batch.draws] = sampler(replicates) if is_drawn else None, batch.classes
        for endpoint in measured:
            values[:, batch.draws, endpoint.rows] = replicates.expected(endpoint, drawn).T
        if residual and drawn is not None:
            values[0, batch.draws] = drawn.T
        new_rows += [event_rows(hazard, batch, draws, rng) for hazard in hazards]
    kept = np.ones(len(compiled.subject), bool)
    for endpoint in events:
        kept[endpoint.rows] = False
    table = labelled_rows(compiled).iloc[np.tile(np.flatnonzero(kept), draws)]
    table = table.assign(DV=values[0][:, kept].ravel(), IPRED=values[1][:, kept].ravel())
    table.insert(0, "draw", np.repeat(np.arange(draws), kept.sum()))
    table = pd.concat([table, *new_rows]).sort_values("draw", kind="stable") if events else table
    if (latent := population.model.latent) and latent.column not in table:
        table[latent.column] = (
            classes[table.draw, population.data.subjects.get_indexer(table.ID)] + 1
        )
    return table
