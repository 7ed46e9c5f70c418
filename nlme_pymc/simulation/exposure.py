"""AUC, Cmax and trough."""

from dataclasses import replace

import numpy as np
import pandas as pd

from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.data.records import Data
from nlme_pymc.dynamics.equations import solve
from nlme_pymc.dynamics.generation import StructureGraph
from nlme_pymc.dynamics.system import gather
from nlme_pymc.engine.compiled import REPORTING_TOLERANCE, CompiledModel
from nlme_pymc.engine.replication import replicated_channels
from nlme_pymc.inference.checks import check_counts
from nlme_pymc.inference.solution import Seed
from nlme_pymc.inference.start import refuse_failures
from nlme_pymc.model.model import Model
from nlme_pymc.model.population import Population
from nlme_pymc.results.fit import Fit
from nlme_pymc.results.replicates import check_size, draw_subjects
from nlme_pymc.simulation.sources import (
    Source,
    Uncertain,
    draw_thetas,
    model_and_data,
    with_posterior,
)

MEASURES = ["AUC", "Cmax", "Tmax", "trough"]


@double_precision()
def _graph(model: Model, output: str | None) -> StructureGraph:
    """The channels are the output, its integral, its peak, and the time of that."""
    output, outputs = output or model.trace.channels[0], model.trace.outputs
    if output not in outputs:
        raise ValueError(f"output must be one of {', '.join(outputs)}, not {output!r}.")
    graph, value = model.trace.structure, outputs[output]
    channels = [value, solve(lambda t, area: {"area": value}, graph.time)["area"]]
    # The integrator finds the peak, so it must have the area to integrate, linear or not.
    system = gather(channels, graph.time, integrating=channels[1:])
    return replace(graph, outputs=channels, system=system, followed=value)


def _next_resets(data: Data) -> np.ndarray:
    """For each period with an observation, when a reset on the same clock ends it, or infinity."""
    records, clock = data.records, data.stretches
    opens = (records.evid.to_numpy() >= 3) | (np.diff(records.subject, prepend=-1) > 0)
    times = np.where(np.diff(clock, prepend=-1) == 0, records.time, np.inf)[opens]
    observed = np.bincount(np.cumsum(opens) - 1, records.observed) > 0
    return np.asarray(np.append(times[1:], np.inf)[observed])


def _windows(
    data: Data, owners: np.ndarray, resets: np.ndarray, start: float | None, end: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """The periods that have a window, and those windows: the last dosing interval, if there is
    one; else from the first record to the last. A given window is divided at the ``resets``."""
    if not np.isfinite([start or 0, end or 0]).all():
        raise ValueError("start= and end= must be finite. For a whole AUC, give a late end=.")
    records = data.records
    opens, closes = records.groupby("subject").time.agg(["first", "last"]).to_numpy().T
    doses = records[records.evid.isin([1, 4])]
    last = doses.groupby("subject").last().reindex(range(data.n_subjects))
    opening, followed = last.time + last.addl * last.ii, np.diff(owners, append=-1) == 0
    # A reset cancels the doses that are still to come.
    lasts_until = np.where(np.isfinite(resets), resets, np.where(followed, closes, np.inf))
    regular = (last.ii > 0) & (opening < lasts_until) & (start is None and end is None)
    first = np.where(regular, opening, opens if start is None else start)
    has_begun = opens[np.searchsorted(owners, owners)] <= first
    first = np.where(has_begun, np.maximum(first, opens), first)
    final = np.where(regular, opening + last.ii, closes if end is None else np.minimum(end, resets))
    kept = (opens <= first) & (first < np.minimum(final, lasts_until))
    if not (covered := np.isin(owners, owners[kept])).all():
        raise ValueError(
            f"Subject {data.subjects[np.argmin(covered)]} has no time between start and end, or "
            "starts later. Give start= and end= within its records."
        )
    return np.flatnonzero(kept), np.column_stack([first, final])[kept]


def _solve(
    population: Population, sampled: Data, graph: StructureGraph, x: np.ndarray, thetas: np.ndarray
) -> np.ndarray:
    """The channels at each window's two ends, for ``x`` by draw and by subject of ``sampled``."""
    own = Population(population.model, sampled.varying_like(population.data))
    compiled = CompiledModel(own, None, REPORTING_TOLERANCE, graph)
    p = own.n_structural - len(own.slots)
    x = x[..., [*range(p), *(p + population.slots.index(slot) for slot in own.slots)]]
    tables = []
    # Only a curved term on a changing covariate makes the segments differ between draws.
    for draws in [slice(None)] if own.is_linear else np.arange(len(x))[:, None]:
        table, failures = replicated_channels(
            compiled, x[draws], own.distribution(thetas[draws][0]).segments, 0
        )
        refuse_failures(compiled, failures)
        tables.append(table)
    return np.concatenate(tables).reshape(-1, 2, graph.n_channels)


def measure(
    population: Population, x: np.ndarray, thetas: np.ndarray, output: str | None,
    start: float | None, end: float | None,
) -> pd.DataFrame:  # fmt: skip
    """Exposures for ``x`` (draws, subjects, entries), with a row of ``thetas`` for each draw."""
    periods, owners = population.data.split_at_resets()
    kept, window = _windows(periods, owners, _next_resets(population.data), start, end)
    # The last point comes just before any dose at the window's end: by more than the rounding
    # within which two times count as one, however late the window is.
    margin = np.maximum(1e-10 * np.diff(window), 1e-12 * abs(window[:, 1:]))
    sampled = periods.resample(kept).sampled_at(window - margin * [0, 1], "exposure")
    sampled.subjects = periods.subjects[kept]
    graph = _graph(population.model, output)
    opening, closing = _solve(population, sampled, graph, x[:, owners[kept]], thetas).swapaxes(0, 1)
    trough, area, peak, peak_time = closing.T

    draw, row = np.divmod(np.arange(len(trough)), len(kept))
    levels = {"draw": draw, "ID": sampled.subjects[row]}
    if len(kept) > population.n_subjects:
        levels["period"] = 1 + (kept - np.searchsorted(owners, owners[kept]))[row]
    columns = dict(zip(MEASURES, (area - opening[:, 1], peak, peak_time, trough)))
    columns |= {"start": window[row, 0], "end": window[row, 1]}
    for name, values in sampled.covariates[sampled.records.observed][::2].items():
        columns[f"{name}_covariate" if name in columns | levels else name] = values.to_numpy()[row]
    return pd.DataFrame(columns, pd.MultiIndex.from_arrays([*levels.values()], names=[*levels]))


def exposure(
    source: Source,
    data: Data | None = None,
    *,
    output: str | None = None,
    start: float | None = None,
    end: float | None = None,
    draws: int = 1,
    uncertainty: Uncertain = None,
    variability: bool = True,
    conditional: bool = False,
    random_seed: Seed = None,
) -> pd.DataFrame:
    """AUC, Cmax, Tmax and trough for each draw and subject, and each ``period`` between resets.

    They cover ``start`` to ``end``. The default is the last dosing interval if the last dose has
    one, as at steady state, and else all of the records. Each row shows its window, and the
    covariates at the start of it, a design's ARM among them. With ``conditional``, a fit's own
    subjects are at their conditional modes. The other options are those of `simulate`.
    """
    check_counts(draws=draws)
    if conditional and (data is not None or not isinstance(source, Fit)):
        raise ValueError("conditional=True is for a fit and its own subjects. Leave out the data.")
    if conditional and ((uncertainty is not None and uncertainty is not False) or not variability):
        raise ValueError(
            "conditional=True takes each subject's mode under the estimates. "
            "Leave out uncertainty= and variability=."
        )
    source, uncertainty = with_posterior(source, False if conditional else uncertainty)
    population, rng = Population(*model_and_data(source, data)), np.random.default_rng(random_seed)
    check_size(draws, population.n_subjects * population.size)
    thetas = draw_thetas(source, population, draws, uncertainty, rng)
    distributions = map(population.distribution, thetas)
    x = np.array(
        [
            draw_subjects(distribution, rng if variability else None)[0]
            for distribution in distributions
        ]
    )
    if conditional and isinstance(source, Fit):
        x[:] = source.individuals.x
    return measure(population, x, thetas, output, start, end)
