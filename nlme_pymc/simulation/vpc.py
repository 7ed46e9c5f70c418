"""Visual predictive checks, as tables: observed statistics beside their simulated intervals."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from nlme_pymc.data.cells import label
from nlme_pymc.data.kinds import MOST_LEVELS
from nlme_pymc.data.records import Data
from nlme_pymc.data.strata import strata_of
from nlme_pymc.dynamics.schedule import time_after_dose
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.engine.endpoints import Endpoint
from nlme_pymc.inference.checks import check_counts, interval_ends
from nlme_pymc.inference.solution import Seed
from nlme_pymc.model.discrete import Binary, Ordinal
from nlme_pymc.model.events import TimeToEvent
from nlme_pymc.model.population import Population
from nlme_pymc.results.censoring import censor, censored_observations, quantification_limits
from nlme_pymc.results.prediction import typical_values
from nlme_pymc.results.replicates import check_size, draw_batches, replicate
from nlme_pymc.results.sampling import Sampler
from nlme_pymc.simulation.correction import Correction, choose_correction, corrected
from nlme_pymc.simulation.sources import Source, draw_thetas, model_and_data
from nlme_pymc.simulation.survival import Statistics, survival_curves


class Settings(NamedTuple):
    draws: int
    against: str
    bins: int | Sequence[float] | None
    percentiles: Sequence[float]
    prediction_corrected: bool | str

    def check(self) -> None:
        check_counts(draws=self.draws, bins=None if np.iterable(self.bins) else self.bins)
        if np.iterable(self.bins) and not (np.size(self.bins) and not np.isnan(self.bins).any()):
            raise ValueError(f"bins must be a count, or edges such as [0, 6, 24], not {self.bins}.")
        if not len(self.percentiles) or not all(0 <= p <= 100 for p in self.percentiles):
            raise ValueError(f"percentiles must lie between 0 and 100, not {self.percentiles}.")
        if self.against not in ("TIME", "TAD"):
            raise ValueError(f"against must be 'TIME' or 'TAD', not {self.against!r}.")
        if self.prediction_corrected not in (False, True, "proportional", "additive"):
            raise ValueError(
                "prediction_corrected must be True, False, 'proportional' or 'additive', not "
                f"{self.prediction_corrected!r}."
            )


def _bin_of(x: np.ndarray, bins: int | Sequence[float] | None) -> np.ndarray:
    """Bins of about equal counts that never split a sampling time, unless edges are given.
    What lies beyond the edges has a bin of its own on either side."""
    if bins is not None and not isinstance(bins, int | np.integer):
        return np.asarray(np.digitize(x, sorted(bins)[:-1]) + (x > max(bins)))
    _, which, counts = np.unique(x, return_inverse=True, return_counts=True)
    wanted, numbers, filled = len(x) / (bins or np.clip(len(x) // 15, 1, 12)), [], 0
    number = 0
    for count, left in zip(counts, len(x) - np.cumsum(counts) + counts):
        if filled >= wanted / 2 and filled + count / 2 > wanted and left >= wanted / 2:
            number, filled = number + 1, 0
        numbers.append(number)
        filled += count
    return np.array(numbers)[which]


def _bins(
    times: np.ndarray, x: np.ndarray, strata: np.ndarray, flat: np.ndarray, settings: Settings
) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    """Each bin's description and rows. Every row is in one.

    Rows with no time after dose, and the ``flat`` ones that no ratio can correct, form strata.
    """
    keys = pd.DataFrame({"stratum": strata, "undosed": np.isnan(x), "flat": flat})
    groups: Any = keys.groupby(list(keys)).indices
    for (stratum, undosed, zero), members in sorted(groups.items()):
        at, bins = (times, None) if undosed else (x, settings.bins)
        name = stratum + (", before any dose" if undosed else "") + (", PRED = 0" if zero else "")
        numbers = _bin_of(at[members], bins)
        for own in (members[numbers == k] for k in np.unique(numbers)):
            where = {"stratum": name, "x": np.median(at[own]), "n": len(own)}
            where |= {"first": at[own].min(), "last": at[own].max()}
            yield where | {"against": "TIME" if undosed else settings.against}, own


class Binned:
    """One endpoint's statistics by bin, in the study and then in each replicate that is added."""

    def __init__(
        self, compiled: CompiledModel, endpoint: Endpoint, x: np.ndarray, strata: np.ndarray,
        pred: np.ndarray, settings: Settings,
    ) -> None:  # fmt: skip
        rows, model = compiled.data.observations.iloc[endpoint.rows], endpoint.observation
        self.endpoint, self._pred, self._percentiles = endpoint, pred, settings.percentiles
        self.correction: Correction = choose_correction(
            compiled, endpoint, pred, settings.prediction_corrected
        )
        flat = (pred <= 0) & (self.correction == "proportional")
        self._bins = list(_bins(rows.time.to_numpy(), x, strata, flat, settings))
        self._limits = quantification_limits(rows, discrete=model.is_discrete)
        observed = censored_observations(rows, self._limits)
        self._censored = bool(np.isinf(observed).any())
        self._levels = _levels(endpoint, observed) if self.correction == "none" else []
        self._names = [(f"DV = {label(level)}", "proportion") for level in self._levels]
        self._names = self._names or [(f"{p:g}%", "percentile") for p in self._percentiles]
        self._names += [("censored", "censored")] * self._censored
        check_size(settings.draws, len(self._bins) * len(self._names))
        self._found = [self._summarise(observed)]

    def add(self, simulated: np.ndarray) -> None:
        if np.isnan(simulated).any():
            raise ValueError(
                f"A simulated value of {self.endpoint.name!r} is not a number. Look in the model "
                "for a logarithm or a root of something that can be negative."
            )
        self._found.append(self._summarise(censor(simulated, self._limits)))

    def statistics(self) -> Statistics:
        for (where, _), columns in zip(self._bins, np.concatenate(self._found, axis=2)):
            for (statistic, panel), column in zip(self._names, columns):
                names = {"statistic": statistic, "panel": panel, "correction": self.correction}
                yield where | names, column

    def _summarise(self, values: np.ndarray) -> np.ndarray:
        """From rows by replicates, to bins by statistics by replicates."""
        table, values = [], np.ascontiguousarray(values.T)
        for _, rows in self._bins:
            own = corrected(values.take(rows, axis=1), self._pred[rows], self.correction)
            found = [(own == level).mean(axis=1) for level in self._levels]
            if not found:
                # An order statistic needs no arithmetic on the censored values, which are infinite.
                ranks = [round(percent / 100 * (len(rows) - 1)) for percent in self._percentiles]
                found = list(np.sort(own)[:, ranks].T)
            table.append([*found, np.isinf(own).mean(axis=1)] if self._censored else found)
        return np.array(table)


def _levels(endpoint: Endpoint, observed: np.ndarray) -> list[float]:
    """The values whose proportions are shown, if they are few enough to show each."""
    model, levels = endpoint.observation, np.unique(observed[np.isfinite(observed)]).tolist()
    if isinstance(model, Binary | Ordinal):
        levels = sorted(getattr(model, "levels", (0.0, 1.0)))
    return levels if model.is_discrete and len(levels) <= MOST_LEVELS else []


def _statistics(
    population: Population, thetas: np.ndarray, strata: np.ndarray, settings: Settings,
    rng: np.random.Generator,
) -> Statistics:  # fmt: skip
    data, compiled, distribution = (
        population.data,
        CompiledModel(population, None),
        population.distribution(population.start),
    )
    x = data.observations.time.to_numpy() if settings.against == "TIME" else time_after_dose(data)
    groups, pred = (
        strata[data.records.observed],
        typical_values(compiled, distribution),
    )
    endpoints = [endpoint for endpoint in compiled.endpoints if len(endpoint.rows)]
    binned = {
        e.name: Binned(compiled, e, x[e.rows], groups[e.rows], pred[e.rows], settings)
        for e in endpoints
        if not isinstance(e.observation, TimeToEvent)
    }
    if settings.prediction_corrected and all(b.correction == "none" for b in binned.values()):
        raise ValueError(
            "Categories and events cannot be corrected by PRED. Leave out prediction_corrected=, "
            "and stratify instead."
        )
    sampler = Sampler(compiled, rng)
    for batch in draw_batches(population, thetas, rng, len(x)) if binned else ():
        values = sampler(replicate(compiled, batch.x, batch.segments))
        for own in binned.values():
            own.add(values[own.endpoint.rows])
    for endpoint in endpoints:
        if endpoint.name in binned:
            found = binned[endpoint.name].statistics()
        else:
            found = survival_curves(population, endpoint, strata, thetas, rng)
        yield from (({"endpoint": endpoint.name} | names, column) for names, column in found)


def vpc(
    source: Source,
    data: Data | None = None,
    *,
    draws: int = 1000,
    against: Literal["TIME", "TAD"] = "TIME",
    bins: int | Sequence[float] | None = None,
    stratify: str | None = None,
    prediction_corrected: bool | Literal["proportional", "additive"] = False,
    percentiles: Sequence[float] = (5, 50, 95),
    ci_prob: float = 0.95,
    random_seed: Seed = None,
) -> pd.DataFrame:
    """For each endpoint, stratum and bin: an observed statistic, and its interval over replicates.

    The statistics are percentiles and the censored fraction; each level's proportion, for a
    categorical outcome; or survival. Simulated values are censored like the observed ones, before
    any correction, and a percentile that falls among the censored values is infinite.

    Parameters
    ----------
    against
        Time, or time after dose. Rows before any dose then form a stratum, against time.
    bins
        How many, or their edges. By default up to 12 with about equal counts.
    stratify
        A covariate. One with many values is cut in three.
    prediction_corrected
        Bring each value from its own PRED to its bin's median PRED: by their ratio
        (``"proportional"``) or their difference (``"additive"``). True takes the difference for
        an output that is a logarithm or has a negative PRED, and otherwise the ratio.
    """
    quantiles = np.insert(interval_ends(ci_prob), 1, 0.5)
    settings = Settings(draws, against, bins, percentiles, prediction_corrected)
    settings.check()
    population, rng = Population(*model_and_data(source, data)), np.random.default_rng(random_seed)
    thetas = draw_thetas(source, population, draws, None, rng)
    names, columns = zip(
        *_statistics(population, thetas, strata_of(population.data, stratify), settings, rng)
    )
    values, frame = np.array(columns), pd.DataFrame(names)
    if population.data.observations.dv.isna().all():
        values[:, 0] = np.nan
    ends = np.quantile(values[:, 1:], quantiles, axis=1, method="closest_observation")
    frame[["observed", "lower", "median", "upper"]] = np.column_stack([values[:, 0], *ends])
    frame.attrs |= {
        "against": against,
        "ci_prob": ci_prob,
        "prediction_corrected": prediction_corrected,
    }
    return frame
